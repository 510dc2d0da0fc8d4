"""A torch network to an ONNX graph that has been checked against it."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import opset20

from demur.errors import DemurError, errors_at, one_line
from demur.inputs.base import GRAPH_INPUT
from demur.models.folding import with_biases_folded
from demur.models.network import Network
from demur.models.trunks import Inputs, each
from demur.runtime import devices
from demur.training.simplify import simplify


def export(network: Network, inputs: Inputs) -> onnx.ModelProto:
    """The `inputs` are real ones, on which the graph must agree with torch. None is stored."""
    named = inputs if isinstance(inputs, dict) else {GRAPH_INPUT: inputs}
    examples = {name: tensor.numpy() for name, tensor in named.items()}
    batch: Any = {0: torch.export.Dim("batch")}
    with torch.no_grad():
        expected = network.eval()(inputs)
    names, wanted = list(expected), [output.numpy() for output in expected.values()]
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), _without_stack_traces():
            program: Any = torch.onnx.export(
                with_biases_folded(network),
                kwargs={"inputs": each(inputs, lambda tensor: tensor[:3])},
                dynamo=True,
                input_names=list(named),
                output_names=names,
                dynamic_shapes={"inputs": each(inputs, lambda tensor: batch)},
                # torch's own translation adds three nodes for a guard that ONNX Runtime has anyway.
                custom_translation_table={torch.ops.aten.softplus.default: _softplus},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        why = one_line(error.__cause__ or error)
        raise DemurError(f"torch cannot export this network to ONNX: {why}") from error
    model: onnx.ModelProto = program.model_proto
    simplify(model)
    strip_notes(model.graph)

    session = devices.cpu_session(model.SerializeToString())
    actual = session.run(names, examples)
    with errors_at("the exported model is faulty, so it was not saved"):
        devices.check_parity(max(examples.values(), key=np.ndim), names, wanted, actual, "torch's")
    return model


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Noting one for each node takes a tenth of an export, and they are stripped anyway."""
    config = torch.fx.config
    before, config.do_not_emit_stack_traces = config.do_not_emit_stack_traces, True
    try:
        yield
    finally:
        config.do_not_emit_stack_traces = before


def strip_notes(graph: onnx.GraphProto) -> None:
    """The exporter notes source paths and stack traces, in the branches of an If as well."""
    tensors = *graph.input, *graph.output, *graph.initializer, *graph.value_info
    for part in (graph, *graph.node, *tensors):
        del part.metadata_props[:]
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        strip_notes(attribute.g)


def _softplus(values: Any) -> Any:
    return opset20.Softplus(values)
