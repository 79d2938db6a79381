"""Carries ONNX Runtime's blocked NCHWc layout across our operators, in a graph that it has already optimised.

ONNX Runtime leaves the layout before an operator that it does not know, and enters it again after. Each step here
moves that exit down past one node, which changes no value; an exit that meets an entry cancels it.
"""

import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..forms import Nodes
from ..models.scope import Node, Scope, attributes, is_standard
from ..models.sites import Site
from . import rewrites, runtime

NCHWC = "com.microsoft.nchwc"
PATTERN = 16
"""Slopes per block that the kernel reads; a narrower block repeats its own."""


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
    probe = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    with tempfile.TemporaryDirectory() as folder:
        settings = runtime.options(threads=1)
        settings.optimized_model_filepath = str(Path(folder, "probe.onnx"))
        runtime.session(probe.SerializeToString(), settings)
        return max(tensor.dims[0] for tensor in onnx.load(settings.optimized_model_filepath).graph.initializer)


def swap_in(scope: Scope, sites: list[Site]) -> None:
    """Replace each site of this scope by our operator, in the blocked layout wherever its input is."""
    _Pass(scope).run({id(site.nodes[-1]): site for site in sites if site.scope is scope})


class _Pass:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.blocked: dict[str, Blocked] = {}

    def run(self, sites: dict[int, Site]) -> None:
        renamed: dict[str, str] = {}
        for node in self.scope.nodes:
            if not renamed.keys().isdisjoint(node.input):
                node.input[:] = [renamed.get(name, name) for name in node.input]
            if site := sites.get(id(node)):
                site.replace_with(self._activation(site) or rewrites.as_custom(site))
            elif node.domain == NCHWC:
                settings = attributes(node) if node.op_type.startswith("Reorder") else {"channels_last": 1}
                if node.op_type == "ReorderOutput" and not settings.get("channels_last"):
                    self.blocked[node.output[0]] = Blocked(node.input[0], settings["channels"])
                elif not settings.get("channels_last") and node.input[0] in self.blocked:
                    renamed[node.output[0]] = self.blocked[node.input[0]].name
            elif is_standard(node, *FOLLOWERS) and node.input[0] in self.blocked and len(node.output) == 1:
                if nodes := FOLLOWERS[node.op_type](self, node):
                    self.scope.replace(node, nodes)

    def _leaving(self, nodes: Nodes, planar: str, channels: int) -> Nodes:
        """The last node's output becomes blocked. The exit after it is dropped if nothing needs it."""
        name = nodes[-1].output[0] = self.scope.fresh(f"{planar}_blocked")
        self.blocked[planar] = Blocked(name, channels)
        return [*nodes, helper.make_node("ReorderOutput", [name], [planar], domain=NCHWC, channels=channels)]

    def _activation(self, site: Site) -> Nodes | None:
        source, slope = self.blocked.get(site.x), site.slope
        if source is None or isinstance(slope, str) or site.dy:
            return None
        per_channel = slope is not None and slope.size > 1
        if slope is not None and per_channel:
            if slope.shape not in ((source.channels, 1, 1), (1, source.channels, 1, 1)) or PATTERN % block_size():
                return None
            blocks = np.zeros(source.padded, np.float32)
            blocks[: source.channels] = slope.ravel()
            site.slope = np.tile(blocks.reshape(-1, block_size()), PATTERN // block_size())
        site.x = source.name
        nodes = rewrites.as_custom(site)
        if per_channel:
            nodes[-1].attribute.append(helper.make_attribute("block", block_size()))
        return self._leaving(nodes, site.y, source.channels)

    def unary(self, node: Node) -> Nodes:
        source = self.blocked[node.input[0]]
        moved = Node(op_type=node.op_type, input=[source.name], output=node.output, attribute=node.attribute)
        moved.domain = NCHWC if node.op_type.startswith("Global") else ""
        return self._leaving([moved], node.output[0], source.channels)

    def concat(self, node: Node) -> Nodes | None:
        parts = [self.blocked[name] for name in node.input if name in self.blocked]
        if attributes(node)["axis"] not in (1, -3) or len(parts) < len(node.input) or any(p.channels != p.padded for p in parts):
            return None
        moved = helper.make_node("Concat", [part.name for part in parts], node.output, axis=1)
        return self._leaving([moved], node.output[0], sum(part.channels for part in parts))

    def binary(self, node: Node) -> Nodes | None:
        operands = [self.blocked[name] for name in node.input if name in self.blocked]
        if not len(node.input) == len(operands) == 2 or operands[0].channels != operands[1].channels:
            return None
        names, (channels, padded) = [operand.name for operand in operands], (operands[0].channels, operands[0].padded)
        left, right = (self.scope.type(name).shape for name in node.input)
        if left is not None and None not in left and left == right:
            summed = self._into_convolution(node) if node.op_type == "Add" else None
            return self._leaving([summed or helper.make_node(node.op_type, names, node.output)], node.output[0], channels)
        # The shapes may differ, and broadcasting is right only with the block as an axis of its own.
        split = self.scope.add_constant("blocks", np.array([0, padded // block_size(), 0, 0, block_size()]))
        merge = self.scope.add_constant("channels", np.array([0, padded, 0, 0]))
        *inputs, result = (self.scope.fresh(node.output[0]) for _ in range(3))
        nodes = [helper.make_node("Reshape", [name, split], [target]) for name, target in zip(names, inputs, strict=True)]
        nodes += [helper.make_node(node.op_type, inputs, [result]), helper.make_node("Reshape", [result, merge], [""])]
        return self._leaving(nodes, node.output[0], channels)

    def _into_convolution(self, add: Node) -> Node | None:
        """A blocked convolution can add a tensor as it writes its result."""
        for own, other in (add.input, add.input[::-1]):
            name = self.blocked[own].name
            conv = self.scope.producers.get(name)
            alone = self.scope.sole_consumer(own) and self.scope.sole_consumer(name)
            if alone and conv and conv.op_type == "Conv" and len(conv.input) < 4 and "activation" not in attributes(conv):
                inputs = [*conv.input, ""][:3] + [self.blocked[other].name]
                return Node(op_type="Conv", domain=NCHWC, input=inputs, output=[""], attribute=conv.attribute)
        return None

    def batch_normalization(self, node: Node) -> Nodes | None:
        """As a depthwise convolution, which is what ONNX Runtime makes of one inside the layout."""
        source, values = self.blocked[node.input[0]], [self.scope.constant(name) for name in node.input[1:]]
        known = [value for value in values if value is not None and value.shape == (source.channels,) and value.dtype == "f4"]
        if len(known) != 4:
            return None
        scale, shift, mean, variance = known
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + np.float32(attributes(node).get("epsilon", 1e-5)))
            weights, bias = (np.pad(part, (0, source.padded - source.channels)) for part in (factor, shift - mean * factor))
        constants = [self.scope.add_constant("weights", weights.reshape(-1, 1, 1, 1)), self.scope.add_constant("bias", bias)]
        conv = helper.make_node("Conv", [source.name, *constants], node.output, domain=NCHWC, group=source.padded)
        return self._leaving([conv], node.output[0], source.channels)


FOLLOWERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "GlobalAveragePool", "GlobalMaxPool"), _Pass.unary),
    **dict.fromkeys(("Add", "Mul", "Sum"), _Pass.binary),
    "Concat": _Pass.concat,
    "BatchNormalization": _Pass.batch_normalization,
}
