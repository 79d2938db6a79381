"""Takes the layout changes out of a graph that ONNX Runtime has optimised, so that regions can grow across them.

On x86, ONNX Runtime convolves in a *blocked* layout, NCHWc, which keeps each 8 or 16 channels of a pixel together.
The plain NCHW layout is called *planar* here. Afterwards every name stands for a planar tensor, and the graph cannot
run until `blocked.py` has chosen a layout for each node again.
"""

import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..models.forms import Nodes
from ..models.scope import Node, Scope, attributes, is_standard
from . import runtime

NCHWC = "com.microsoft.nchwc"


@dataclass
class Layout:
    """What ONNX Runtime had done in one graph."""

    stock_nodes: dict[str, Nodes] = field(default_factory=dict)
    """By a value's planar name, the nodes that made it from blocked tensors or as one."""
    planar_names: dict[str, str] = field(default_factory=dict)
    """By the names of the blocked tensors that those nodes read and write."""
    channels: dict[str, int] = field(default_factory=dict)
    """By planar name. Where the graph does not say, the padding up to a whole block counts as channels."""


@cache
def block_size() -> int:
    """Read off the padding that ONNX Runtime gives a one-channel convolution. It is 1 if there is no such layout."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1, 1, 1]) for name in "xy")
    weights = numpy_helper.from_array(np.ones((1, 1, 1, 1), np.float32), "w")
    graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "probe", [x], [y], [weights])
    with tempfile.TemporaryDirectory() as folder:
        settings = runtime.options(threads=1)
        settings.optimized_model_filepath = str(Path(folder, "probe.onnx"))
        runtime.session(runtime.probe_model(graph).SerializeToString(), settings)
        return max(tensor.dims[0] for tensor in onnx.load(settings.optimized_model_filepath).graph.initializer)


def padded(channels: int) -> int:
    return -(-channels // block_size()) * block_size()


def is_convolution(node: Node | None) -> bool:
    return node is not None and (node.domain, node.op_type) == (NCHWC, "Conv")


def unblock(root: Scope) -> list[Layout]:
    """One layout for each scope, in the order of `walk`. The scopes cannot be used afterwards."""
    # Inner graphs first, since writing a graph's nodes copies the graphs in them.
    return [_Unblocking(scope).run() for scope in reversed(list(root.walk()))][::-1]


def _is_reorder(node: Node, op_type: str) -> bool:
    return node.domain == NCHWC and node.op_type == op_type and not attributes(node).get("channels_last")


class _Unblocking:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.layout = scope, Layout()
        self.names = self.layout.planar_names
        self.exits = {node.input[0]: node for node in scope.nodes if _is_reorder(node, "ReorderOutput")}
        self.same_channels: list[list[str]] = []
        self.blocked: set[str] = set()
        for node in scope.nodes:
            if node.op_type != "ReorderOutput" and (node.domain == NCHWC or not self.blocked.isdisjoint(node.input)):
                self.blocked.update(node.output)

    def run(self) -> Layout:
        scope = self.scope
        if not self.blocked:
            return self.layout
        views = {node.output[0]: nodes for node in scope.nodes if (nodes := self._through_views(node))}
        inside_views = {id(node) for nodes in views.values() for node in nodes[:-1]}
        kept = []
        for node in scope.nodes:
            if _is_reorder(node, "ReorderInput"):
                self.names[node.output[0]] = node.input[0]
            elif _is_reorder(node, "ReorderOutput") and self.names[node.input[0]] == node.output[0]:
                self.layout.channels[node.output[0]] = attributes(node)["channels"]
            elif id(node) in inside_views:
                continue
            elif node.output[0] in views:
                *splits, operation, merge = views[node.output[0]]
                sources = [split.input[0] for split in splits]
                plain = helper.make_node(operation.op_type, sources, merge.output, operation.name)
                kept.append(self._planar(plain, views[node.output[0]]))
            elif node.domain == NCHWC or node.output[0] in self.blocked:
                kept.append(self._planar(node, [node]))
            else:
                kept.append(node)
        self._spread_channels()
        kept = [self._as_scale(node) if is_convolution(node) else node for node in kept]
        del scope.graph.node[:]
        scope.graph.node.extend(kept)
        return self.layout

    def _planar(self, node: Node, stock_nodes: Nodes) -> Node:
        """A copy on planar names."""
        copy = Node()
        copy.CopyFrom(node)
        copy.input[:] = [self.names.get(name, name) for name in node.input]
        if node.op_type != "ReorderOutput":  # one that is left here writes channels last
            for at, name in enumerate(node.output):
                leaving = self.exits.get(name)
                copy.output[at] = self.names[name] = leaving.output[0] if leaving else self.scope.fresh(name)
        self.layout.stock_nodes[copy.output[0]] = stock_nodes
        sources = [self.names[name] for name in node.input if name in self.names]
        if is_convolution(node):
            weights = self.scope.type(node.input[1]).shape or (0, 0)
            is_depthwise = weights[1] == 1 and attributes(node).get("group", 1) > 1
            sources = [*copy.input[3:], copy.input[0]] if is_depthwise else copy.input[3:]
        if node.op_type not in ("Concat", "Reshape", "ReorderOutput"):
            self.same_channels.append([copy.output[0], *sources])
        return copy

    def _spread_channels(self) -> None:
        """Only an exit from the layout states a number of channels, but that holds for all that is added to it."""
        neighbours: dict[str, list[str]] = {}
        for names in self.same_channels:
            for name in names:
                neighbours.setdefault(name, []).extend(names)
        channels = self.layout.channels
        waiting = list(channels)
        while waiting:
            name = waiting.pop()
            for other in neighbours.get(name, ()):
                if other not in channels:
                    channels[other] = channels[name]
                    waiting.append(other)

    def _through_views(self, merge: Node) -> Nodes | None:
        """To broadcast in the layout, ONNX Runtime reshapes each operand so that the block is an axis of its own."""
        scope = self.scope
        operation = scope.producers.get(merge.input[0]) if is_standard(merge, "Reshape") else None
        if operation is None or not is_standard(operation, "Add", "Sum", "Mul"):
            return None
        splits = [scope.producers.get(name, Node()) for name in operation.input]
        if not all(is_standard(node, "Reshape") and scope.sole_consumer(node.output[0]) for node in splits):
            return None
        shapes = [np.ravel(scope.constant(node.input[-1])).tolist() for node in (merge, *splits)]  # type: ignore[arg-type]
        channels = shapes[0][1] if len(shapes[0]) == 4 else 0
        split_shape = [0, channels // block_size(), 0, 0, block_size()]
        if shapes != [[0, channels, 0, 0], *[split_shape] * len(splits)] or not scope.sole_consumer(merge.input[0]):
            return None
        return [*splits, operation, merge] if all(node.input[0] in self.blocked for node in splits) else None

    def _as_scale(self, conv: Node) -> Node:
        """In the layout, a product with a constant or a BatchNormalization has become a convolution of size 1."""
        scope, settings, shape = self.scope, attributes(conv), self.scope.type(conv.input[1]).shape or ()
        groups = settings.get("group", 1)
        is_pointwise = groups > 1 and shape == (groups, 1, 1, 1)
        moves = any(settings.get("pads", ())) or set(settings.get("strides", ())) - {1}
        if not is_pointwise or moves or "activation" in settings or len(conv.input) > 3:
            return conv
        values = [value for name in conv.input[1:] if (value := scope.constant(name)) is not None]
        if len(values) < len(conv.input) - 1:
            return conv
        channels = self.layout.channels.setdefault(conv.output[0], values[0].size)
        scale, *shift = (value.ravel()[:channels] for value in values)
        if not shift:
            factor = scope.add_constant("scale", scale.reshape(-1, 1, 1))
            return helper.make_node("Mul", [conv.input[0], factor], conv.output, conv.name)
        constants = (scale, shift[0], np.zeros_like(scale), np.ones_like(scale))
        inputs = [conv.input[0], *(scope.add_constant("normalization", value) for value in constants)]
        return helper.make_node("BatchNormalization", inputs, conv.output, conv.name, epsilon=0.0)
