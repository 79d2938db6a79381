"""Chooses a layout for each node of a graph that `unblocking.py` has stripped, and writes the nodes in it.

Each value has its planar name, and perhaps a blocked twin. An exit from the layout follows every blocked result, and
is dropped if nothing reads it. An entry is made for the first node that needs one.
"""

from collections.abc import Callable, Iterable

import numpy as np
from onnx import helper

from ..build.session_library import MOST_JOINED
from ..definitions.element_types import element_code
from ..models.forms import Nodes
from ..models.regions import Region
from ..models.scope import Node, Scope, Type, attributes, is_standard
from . import blocked_operators
from .blocked_operators import channels_of
from .kernel_nodes import KernelNodes
from .unblocking import NCHWC, Layout, block_size, padded

ENTRY_MULTIPLE = 4
"""ONNX Runtime can only enter the layout with a multiple of so many channels."""


def can_block(region: Region) -> bool:
    """Whether all of its tensors have the same channels, and its broadcast inputs one value for each."""
    scope, inputs = region.scope, region.inputs
    channels = channels_of(scope, region.y)
    if channels is None or any(channels_of(scope, name) != channels for name in inputs.elements):
        return False
    for operand in inputs.broadcasts:
        if isinstance(operand, str):
            if channels_of(scope, operand) != channels or (scope.type(operand).shape or ())[2:] != (1, 1):
                return False
        elif (1,) * (4 - operand.ndim) + operand.shape not in ((1, channels, 1, 1), (1, 1, 1, 1)):
            return False
    return region.dtype == "float32"


class LayoutPass:
    def __init__(self, scope: Scope, layout: Layout, kernels: KernelNodes) -> None:
        self.scope, self.layout, self.kernels = scope, layout, kernels
        self.twins: dict[str, str] = {}
        self.made_blocked: set[str] = set()
        self.cleared: set[str] = set()
        """Values whose twins have zeros in their padding. A convolution turns an infinity into NaN there."""
        self.wanted: set[str] = set()
        """Values that reach a blocked operator through nothing but nodes that can run in either layout."""
        self.entered_anyway: set[str] = set()
        self._entries: Nodes = []

    def run(self, regions: Iterable[Region], is_optional: Callable[[Region], bool]) -> list[Region]:
        """Returns the regions that got a kernel. An optional one gets it only to keep the layout."""
        by_result = {region.y: region for region in regions}
        self._find_wanted(by_result)
        written = []
        for node in self.scope.nodes:
            region, nodes = by_result.get(node.output[0]), None
            if region and self._should_block(region):
                nodes = self._blocked_region(region)
            elif region and not is_optional(region):
                nodes = self.kernels.planar(region)
            if region and nodes:
                written.append(region)
            elif node.output[0] in self.layout.stock_nodes:
                nodes = self._as_stock_had_it(node)
            elif self.layout.stock_nodes:
                nodes = self._follow(node) or self._join_inside_blocks(node)
            if nodes:
                self.scope.replace(node, [*self._entries, *nodes])
                self._entries = []
        return written

    def value_infos(self, regions: Iterable[Region]) -> dict[str, Type]:
        """ONNX Runtime lets a node work in place, or reuse a buffer, only where it knows the shapes to be equal."""
        names = {name for region in regions for name in (region.y, *region.inputs.elements)} | self.twins.keys()
        types = {name: self.scope.type(name) for name in sorted(names) if name in self.scope.producers}
        for name, twin in self.twins.items():
            if (channels := channels_of(self.scope, name)) and (shape := self.scope.type(name).shape):
                types[twin] = Type("float32", (shape[0], padded(channels), *shape[2:]))
        return types

    def _find_wanted(self, regions: dict[str, Region]) -> None:
        layout = self.layout
        inside = {id(node) for region in regions.values() for node in region.nodes}
        for node in reversed(self.scope.nodes if layout.stock_nodes else ()):
            y = node.output[0]
            if region := regions.get(y):
                if y in self.wanted and can_block(region):
                    self.wanted.update(_tensors(region))
            elif id(node) in inside:
                continue
            elif y in layout.stock_nodes:
                read = (name for stock in layout.stock_nodes[y] for name in stock.input)
                sources = {layout.planar_names[name] for name in read if name in layout.planar_names}
                self.wanted.update(sources)
                self.entered_anyway.update(sources)
            elif node.op_type in blocked_operators.MOVABLE and not self.wanted.isdisjoint(node.output):
                self.wanted.update(node.input)

    def _should_block(self, region: Region) -> bool:
        if not self.layout.stock_nodes or not can_block(region):
            return False
        if region.y in self.layout.stock_nodes:
            return True
        elements, channels = region.inputs.elements, channels_of(self.scope, region.y) or 0
        if channels % ENTRY_MULTIPLE and not self.twins.keys() >= set(_tensors(region)):
            return False
        if region.y in self.wanted:
            return any(name in self.twins or name in self.entered_anyway for name in elements)
        return self.made_blocked.issuperset(elements) and 2 * channels > padded(channels)

    def _twin(self, name: str) -> str:
        if name not in self.twins:
            self.twins[name] = self.scope.fresh(f"{name}_blocked")
            self._entries.append(helper.make_node("ReorderInput", [name], [self.twins[name]], domain=NCHWC))
            self.cleared.add(name)
        return self.twins[name]

    def _leaving(self, nodes: Nodes, planar_names: Iterable[str]) -> Nodes:
        """The last node's outputs become twins."""
        exits = []
        for at, name in enumerate(planar_names):
            nodes[-1].output[at] = self.twins[name] = self.scope.fresh(f"{name}_blocked")
            self.made_blocked.add(name)
            if channels := self.layout.channels.get(name) or channels_of(self.scope, name):
                exits.append(
                    helper.make_node("ReorderOutput", [self.twins[name]], [name], domain=NCHWC, channels=channels)
                )
        return [*nodes, *exits]

    def _blocked_region(self, region: Region) -> Nodes:
        inputs, channels = region.inputs, channels_of(self.scope, region.y) or 0
        names = [self._twin(name) for name in inputs.elements]
        for operand in inputs.broadcasts:
            if isinstance(operand, str):
                names.append(self._twin(operand))
            else:
                values = np.zeros((1, padded(channels), 1, 1), np.float32)
                values[0, :channels, 0, 0] = operand.ravel()
                names.append(self.scope.add_constant(f"{region.y}_per_channel", values))
        self.cleared.add(region.y)
        return self._leaving([self.kernels.blocked(region, names, block_size(), channels)], [region.y])

    def _as_stock_had_it(self, planar: Node) -> Nodes:
        nodes, planar_names = self.layout.stock_nodes[planar.output[0]], self.layout.planar_names
        for node in nodes:
            node.input[:] = [self._twin(planar_names[name]) if name in planar_names else name for name in node.input]
        return nodes if planar.op_type == "ReorderOutput" else self._leaving(nodes, planar.output)

    def _follow(self, node: Node) -> Nodes | None:
        """Runs a standard operator in the layout, if its inputs are there."""
        if not node.input or node.input[0] not in self.made_blocked:
            return None
        moved = blocked_operators.in_layout(self.scope, node)
        if moved is None or (node.op_type == "Resize" and node.output[0] not in self.wanted):
            return None
        sources = list(node.input) if node.op_type == "Concat" else [node.input[0]]
        is_wanted = node.output[0] in self.wanted
        is_cleared = True
        for name in sources:
            channels = channels_of(self.scope, name) or 0
            if name not in self.twins and (channels % ENTRY_MULTIPLE or not is_wanted):
                return None
            if name in self.twins and channels % block_size() and name not in self.cleared:
                is_cleared = False
        if not is_cleared and not self._only_feeds_concat(node):
            return None
        moved.nodes[0].input[: len(sources)] = map(self._twin, sources)
        if not moved.is_blocked:
            return moved.nodes
        if is_cleared:
            self.cleared.update(node.output)
        return self._leaving(moved.nodes, node.output)

    def _only_feeds_concat(self, node: Node) -> bool:
        """A Concat never reads padding that is not cleared, so a node before it may pass that on."""
        readers = [reader for name in node.output for reader in self.scope.consumers[name]]
        return node.op_type != "Concat" and all(is_standard(reader, "Concat") for reader in readers)

    def _join_inside_blocks(self, node: Node) -> Nodes | None:
        """For a Concat of channels whose inputs are not whole blocks, which ONNX Runtime cannot do in the layout."""
        if not is_standard(node, "Concat") or attributes(node)["axis"] not in (1, -3) or len(node.input) > MOST_JOINED:
            return None
        if node.output[0] not in self.wanted or not self.made_blocked.issuperset(node.input):
            return None
        channels = [channels_of(self.scope, name) or 0 for name in node.input]
        if not all(count > 0 and count % ENTRY_MULTIPLE == 0 for count in channels):
            return None
        if channels_of(self.scope, node.output[0]) != sum(channels):
            return None
        joined = self.kernels.blocked_concat(node, block_size(), channels)
        joined.input[:] = map(self._twin, node.input)
        self.cleared.update(node.output)
        return self._leaving([joined], node.output)


def declare(scope: Scope, types: dict[str, Type]) -> None:
    """Write into the graph the types of its inner values. Those that an edit drops are dropped with it."""
    graph = scope.graph
    declared = {value.name: value for value in graph.value_info}
    for name, (dtype, shape) in types.items():
        if dtype and shape is not None and name not in scope.outputs:
            value = declared.get(name) or graph.value_info.add()
            value.CopyFrom(helper.make_tensor_value_info(name, element_code(dtype), shape))


def _tensors(region: Region) -> list[str]:
    return [name for name in (*region.inputs.elements, *region.inputs.broadcasts) if isinstance(name, str)]
