"""Rewrites an exported graph into one that ONNX Runtime runs sooner, with the same outputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
ELEMENTWISE = ARITHMETIC | {"Exp", "Reciprocal", "Relu", "Softplus", "Sqrt"}
VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze"})
# Above this, softplus(x) is x in float32.
LINEAR_FROM = 20
# log(1 + exp(x)) is off by up to 6e-8, which is nothing once a floor of this size is added.
LEAST_FLOOR = 9e-5

Shape = tuple[int | str, ...]


def simplify(model: onnx.ModelProto) -> None:
    """It needs the exporter's `value_info`, and leaves none."""
    graph = _Graph(model.graph)
    for rewrite in (_skip_views, _expand_softplus, _match_ranks_of_scalars):
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            if node.domain or node.output[0] not in graph.shapes or not rewrite(graph, node):
                graph.nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(graph.nodes)
    remove_unused_nodes(model)
    del model.graph.value_info[:]


class _Graph:
    """A rewrite adds nodes that end in the old node's output, and says whether it did."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph, self._added = graph, 0
        self.nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.shapes: dict[str, Shape] = {n: tuple(c.dims) for n, c in self.constants.items()}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            shape = tuple(size.dim_param or size.dim_value for size in tensor.shape.dim)
            if tensor.HasField("shape") and all(shape):
                self.shapes[value.name] = shape

    def add(self, op: str, inputs: Sequence[str], shape: Shape, name: str = "", **rest: Any) -> str:
        node = helper.make_node(op, inputs, [name := name or self._new_name()], **rest)
        self.nodes.append(node)
        self.producers[name], self.shapes[name] = node, shape
        return name

    def constant(self, values: np.ndarray) -> str:
        tensor = numpy_helper.from_array(values, self._new_name())
        self._graph.initializer.append(tensor)
        self.constants[tensor.name], self.shapes[tensor.name] = tensor, values.shape
        return tensor.name

    def values(self, constant: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[constant])

    def made_by(self, name: str, op: str) -> onnx.NodeProto | None:
        node = self.producers.get(name)
        return node if node is not None and node.op_type == op else None

    def source(self, name: str) -> str:
        """The same values, from before any axes of 1 were added at their end or taken from it."""
        while (node := self.producers.get(name)) and node.op_type in VIEWS | {"Identity"}:
            before = self.shapes.get(node.input[0])
            if before is None or _trimmed(before) != _trimmed(self.shapes[name]):
                break
            name = node.input[0]
        return name

    def view(self, of: str, rank: int, name: str = "") -> str:
        """With as many axes of 1 at its end as make this rank."""
        shape = self.shapes[of := self.source(of)]
        wanted = (*shape, *[1] * rank)[:rank]
        if rank == len(shape):
            return self.add("Identity", [of], shape, name) if name else of
        if of in self.constants and not name:
            return self.constant(self.values(of).reshape(tuple(map(int, wanted))))
        axes = self.constant(np.arange(*sorted((rank, len(shape))), dtype=np.int64))
        return self.add("Unsqueeze" if rank > len(shape) else "Squeeze", [of, axes], wanted, name)

    def _new_name(self) -> str:
        self._added += 1
        return f"simplified_{self._added}"


def _skip_views(graph: _Graph, node: onnx.NodeProto) -> bool:
    """A head treats a target's variance as a 1 x 1 matrix, and each change of shape is a node."""
    output, inputs = node.output[0], list(node.input)
    shape = graph.shapes[output]
    if node.op_type in VIEWS:
        return graph.source(output) != output and bool(graph.view(output, len(shape), output))
    if not all(name in graph.shapes for name in inputs):
        return False
    # One axis after the rows stays, as the targets' axis does in the outputs.
    rows = max((at for at, size in enumerate(shape) if isinstance(size, str)), default=len(shape))
    spare = max(0, len(shape) - max(len(_trimmed(shape)), rows + 2))
    if node.op_type in ELEMENTWISE:
        viewed = len(inputs)
    elif node.op_type == "ReduceMean" and inputs[-1] in graph.constants:
        if graph.values(inputs[-1]).tolist() != [0]:
            return False
        viewed = 1
    else:
        return False
    inputs[:viewed] = [graph.view(n, max(0, len(graph.shapes[n]) - spare)) for n in inputs[:viewed]]
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    kept = shape[: len(shape) - spare]
    result = graph.add(node.op_type, inputs, kept, "" if spare else output, **attributes)
    return not spare or bool(graph.view(result, len(shape), output))


def _expand_softplus(graph: _Graph, node: onnx.NodeProto) -> bool:
    """ONNX Runtime's Softplus takes one element at a time, and its Exp and Log take many."""
    softplus = graph.made_by(node.input[0], "Softplus") if node.op_type == "Add" else None
    if softplus is None or node.input[1] not in graph.constants:
        return False
    floor = graph.values(node.input[1])
    if floor.dtype == np.float32 and floor.min() >= LEAST_FLOOR:
        raw, shape = softplus.input[0], graph.shapes[node.input[0]]
        most, one = (np.full([1] * len(shape), value, floor.dtype) for value in (LINEAR_FROM, 1))
        grown = graph.add("Exp", [graph.add("Min", [raw, graph.constant(most)], shape)], shape)
        curved = graph.add("Log", [graph.add("Add", [grown, graph.constant(one)], shape)], shape)
        node.input[0] = graph.add("Max", [curved, raw], shape)
    return False


def _match_ranks_of_scalars(graph: _Graph, node: onnx.NodeProto) -> bool:
    """ONNX Runtime adds a scalar to a tensor whose last axis is 1 one element at a time.

    With axes of 1 in front of the scalar, it takes the whole tensor at once.
    """
    for at, name in enumerate(node.input if node.op_type in ARITHMETIC else ()):
        if name in graph.constants and math.prod(graph.constants[name].dims) == 1:
            node.input[at] = graph.view(name, len(graph.shapes[node.output[0]]))
    return False


def _trimmed(shape: Shape) -> Shape:
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape
