"""Carries ONNX Runtime's blocked NCHWc layout across our operators, in a graph that it has already optimised.

ONNX Runtime leaves the layout before an operator that it does not know, and enters it again after. Each step here
moves that exit down past one node, which changes no value; an exit that meets an entry cancels it.
"""

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..models.forms import Nodes
from ..models.scope import Node, Scope, attributes, is_standard
from ..models.site import Site
from . import rewrites, runtime
from .padding import are_per_channel

NCHWC = "com.microsoft.nchwc"
PATTERN = 16
"""A broadcast input's values per block that the kernel reads; a narrower block repeats its own."""


class Blocked(NamedTuple):
    name: str
    channels: int

    @property
    def padded(self) -> int:
        return -(-self.channels // block_size()) * block_size()


@cache
def block_size() -> int:
    """Read off the padding that ONNX Runtime gives a one-channel convolution."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1, 1, 1]) for name in "xy")
    weights = numpy_helper.from_array(np.ones((1, 1, 1, 1), np.float32), "w")
    graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "probe", [x], [y], [weights])
    with tempfile.TemporaryDirectory() as folder:
        settings = runtime.options(threads=1)
        settings.optimized_model_filepath = str(Path(folder, "probe.onnx"))
        runtime.session(runtime.probe_model(graph).SerializeToString(), settings)
        return max(tensor.dims[0] for tensor in onnx.load(settings.optimized_model_filepath).graph.initializer)


def _is_reorder(node: Node, *sides: str) -> bool:
    is_one = node.domain == NCHWC and node.op_type.removeprefix("Reorder") in sides
    return is_one and not attributes(node).get("channels_last")


def _is_convolution(node: Node) -> bool:
    return (node.domain, node.op_type) == (NCHWC, "Conv")


def _views(padded: int) -> tuple[list[int], list[int]]:
    """The shapes that give the block an axis of its own, and take it back."""
    return [0, padded // block_size(), 0, 0, block_size()], [0, padded, 0, 0]


def _in_blocks(values: np.ndarray, source: Blocked) -> np.ndarray:
    padded = np.zeros(source.padded, np.float32)
    padded[: source.channels] = values.ravel()
    return np.tile(padded.reshape(-1, block_size()), PATTERN // block_size())


def swap_in(scope: Scope, sites: list[Site]) -> None:
    """Replace each site of this scope by our operator, in the blocked layout wherever its input is."""
    _Pass(scope).run({id(site.nodes[-1]): site for site in sites if site.scope is scope})


class _Pass:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.blocked: dict[str, Blocked] = {}
        self.extents: dict[str, str] = {}
        """For a value, an earlier one that has the same batch, height and width, whatever those turn out to be."""

    def run(self, sites: dict[int, Site]) -> None:
        renamed: dict[str, str] = {}
        for node in self.scope.nodes:
            if not renamed.keys().isdisjoint(node.input):
                node.input[:] = [renamed.get(name, name) for name in node.input]
            if id(node) in sites or self._keeps_extent(node):
                self.extents[node.output[0]] = self._extent(sites[id(node)].x if id(node) in sites else node.input[0])
            if site := sites.get(id(node)):
                site.replace_with(self._activation(site) or rewrites.as_custom(site))
            elif _is_reorder(node, "Output"):
                self.blocked[node.output[0]] = Blocked(node.input[0], attributes(node)["channels"])
            elif _is_reorder(node, "Input") and node.input[0] in self.blocked:
                renamed[node.output[0]] = self.blocked[node.input[0]].name
            elif nodes := self._follow(node):
                self.scope.replace(node, nodes)

    def _follow(self, node: Node) -> Nodes | None:
        if is_standard(node, "Reshape"):
            return self._undo_broadcast(node)
        follows = is_standard(node, *FOLLOWERS) and node.input[0] in self.blocked and len(node.output) == 1
        return FOLLOWERS[node.op_type](self, node) if follows else None

    def _extent(self, name: str) -> str:
        return self.extents.get(name, name)

    def _keeps_extent(self, node: Node) -> bool:
        if not _is_convolution(node):
            return _is_reorder(node, "Input", "Output") or is_standard(node, "Relu", "BatchNormalization")
        settings = attributes(node)
        steps, pads = {*settings.get("strides", ()), *settings.get("dilations", ())}, settings.get("pads", [0] * 4)
        kernel = (self.scope.type(node.input[1]).shape or ())[2:]
        return steps <= {1} and kernel == (pads[0] + pads[2] + 1, pads[1] + pads[3] + 1)

    def _undo_broadcast(self, last: Node) -> Nodes | None:
        """Past an activation ONNX Runtime loses track of dynamic sizes, and adds through a five-dimensional view."""
        scope = self.scope
        add, merge = scope.producers.get(last.input[0]), scope.constant(last.input[-1])
        if not add or not is_standard(add, "Add") or merge is None or merge.size != 4:
            return None
        views = [scope.producers[name] for name in add.input if is_standard(scope.producers.get(name), "Reshape")]
        shapes = [np.ravel(scope.constant(node.input[1])).tolist() for node in (*views, last)]  # type: ignore[arg-type]
        names, (split, merged) = [view.input[0] for view in views], _views(int(merge[1]))
        if shapes != [split, split, merged] or self._extent(names[0]) != self._extent(names[1]):
            return None
        conv = self._into_convolution(names, add.input) if scope.sole_consumer(add.output[0]) else None
        if conv is None:
            return None
        conv.output[0], self.extents[last.output[0]] = last.output[0], self._extent(names[0])
        return [conv]

    def _leaving(self, nodes: Nodes, planar: str, channels: int) -> Nodes:
        """The last node's output becomes blocked. The exit after it is dropped if nothing needs it."""
        name = nodes[-1].output[0] = self.scope.fresh(f"{planar}_blocked")
        self.blocked[planar], self.extents[name] = Blocked(name, channels), self._extent(planar)
        return [*nodes, helper.make_node("ReorderOutput", [name], [planar], domain=NCHWC, channels=channels)]

    def _activation(self, site: Site) -> Nodes | None:
        source = self.blocked.get(site.x)
        if source is None or not site.has_only_constant_operands:
            return None
        if any(value.size > 1 for value in site.constants.values()):
            if not are_per_channel(site.constants.values(), source.channels) or PATTERN % block_size():
                return None
            site.operands = {role: _in_blocks(value, source) for role, value in site.constants.items()}
        site.x = source.name
        nodes = rewrites.as_custom(site)
        layout = {"block": block_size(), "channels": source.channels}
        nodes[-1].attribute.extend(helper.make_attribute(*item) for item in layout.items())
        return self._leaving(nodes, site.y, source.channels)

    def unary(self, node: Node) -> Nodes:
        source = self.blocked[node.input[0]]
        moved = Node(op_type=node.op_type, input=[source.name], output=node.output, attribute=node.attribute)
        moved.domain = NCHWC if node.op_type.startswith("Global") else ""
        return self._leaving([moved], node.output[0], source.channels)

    def concat(self, node: Node) -> Nodes | None:
        parts = [self.blocked[name] for name in node.input if name in self.blocked]
        if (
            attributes(node)["axis"] not in (1, -3)
            or len(parts) < len(node.input)
            or any(p.channels != p.padded for p in parts)
        ):
            return None
        moved = helper.make_node("Concat", [part.name for part in parts], node.output, axis=1)
        return self._leaving([moved], node.output[0], sum(part.channels for part in parts))

    def binary(self, node: Node) -> Nodes | None:
        operands = [self.blocked[name] for name in node.input if name in self.blocked]
        if not len(node.input) == len(operands) == 2 or operands[0].channels != operands[1].channels:
            return None
        names, channels = [operand.name for operand in operands], operands[0].channels
        if (
            channels != operands[0].padded
        ):  # an infinity leaves NaN in the padding, and only an exit or our kernel clears it
            return None
        left, right = (self.scope.type(name).shape for name in node.input)
        if self._extent(names[0]) == self._extent(names[1]) or (
            left is not None and None not in left and left == right
        ):
            self.extents[node.output[0]] = self._extent(names[0])
            summed = self._into_convolution(names, node.input) if node.op_type == "Add" else None
            return self._leaving(
                [summed or helper.make_node(node.op_type, names, node.output)], node.output[0], channels
            )
        # The shapes may differ, and broadcasting is right only with the block as an axis of its own.
        split, merge = (self.scope.add_constant("view", np.array(shape)) for shape in _views(channels))
        *inputs, result = (self.scope.fresh(node.output[0]) for _ in range(3))
        nodes = [
            helper.make_node("Reshape", [name, split], [target]) for name, target in zip(names, inputs, strict=True)
        ]
        nodes += [helper.make_node(node.op_type, inputs, [result]), helper.make_node("Reshape", [result, merge], [""])]
        return self._leaving(nodes, node.output[0], channels)

    def _into_convolution(self, names: Sequence[str], seen_as: Sequence[str]) -> Node | None:
        """A blocked convolution can add a tensor as it writes its result. The Add read `names` as `seen_as`."""
        for name, view, other in zip(names, seen_as, names[::-1], strict=True):
            conv = self.scope.producers.get(name)
            alone = self.scope.sole_consumer(view) and self.scope.sole_consumer(name)
            if (
                alone
                and conv
                and _is_convolution(conv)
                and len(conv.input) < 4
                and "activation" not in attributes(conv)
            ):
                x, weights, bias = [*conv.input, ""][:3]
                return Node(
                    op_type="Conv", domain=NCHWC, input=[x, weights, bias, other], output=[""], attribute=conv.attribute
                )
        return None

    def batch_normalization(self, node: Node) -> Nodes | None:
        """As a depthwise convolution, which is what ONNX Runtime makes of one inside the layout."""
        source, values = self.blocked[node.input[0]], [self.scope.constant(name) for name in node.input[1:]]
        known = [
            value for value in values if value is not None and value.shape == (source.channels,) and value.dtype == "f4"
        ]
        settings = attributes(node)
        if len(known) != 4 or settings.get("training_mode") or not settings.get("spatial", 1):
            return None
        scale, shift, mean, variance = known
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + np.float32(settings.get("epsilon", 1e-5)))
            weights, bias = (
                np.pad(part, (0, source.padded - source.channels)) for part in (factor, shift - mean * factor)
            )
        constants = [
            self.scope.add_constant("weights", weights.reshape(-1, 1, 1, 1)),
            self.scope.add_constant("bias", bias),
        ]
        conv = helper.make_node("Conv", [source.name, *constants], node.output, domain=NCHWC, group=source.padded)
        return self._leaving([conv], node.output[0], source.channels)


FOLLOWERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "GlobalAveragePool", "GlobalMaxPool"), _Pass.unary),
    **dict.fromkeys(("Add", "Mul", "Sum"), _Pass.binary),
    "Concat": _Pass.concat,
    "BatchNormalization": _Pass.batch_normalization,
}
