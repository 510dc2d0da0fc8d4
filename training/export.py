"""A torch network to an ONNX graph that has been checked against it."""

import logging
import warnings

import onnx
import torch

from demur import devices
from demur.arrays import Singles
from demur.errors import DemurError
from demur.models.network import Network


def export(network: Network, examples: Singles) -> onnx.ModelProto:
    """`examples` are real inputs, on which the graph must agree with torch. None is stored."""
    inputs = torch.from_numpy(examples)
    with torch.no_grad():
        expected = network.eval()(inputs)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (inputs[:3],),
            dynamo=True,
            input_names=["inputs"],
            output_names=list(expected),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    if program is None:
        raise DemurError("torch could not export the network")
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The exporter notes source paths and stack traces here.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    del graph.value_info[:]

    session = devices.cpu_session(model.SerializeToString())
    actual = session.run(list(expected), {"inputs": examples})
    try:
        devices.check_parity(
            list(expected), [t.numpy() for t in expected.values()], actual, "torch's"
        )
    except DemurError as error:
        raise DemurError(f"the exported model is faulty, so it was not saved: {error}") from error
    return model
