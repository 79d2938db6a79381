"""Edits that change only the shapes in which values pass from node to node."""

from collections.abc import Sequence

import numpy as np
from onnx import helper

from ..models import elementwise
from ..models.forms import Nodes
from ..models.scope import Node, Scope, Type, attributes, is_standard
from .unblocking import block_size

CHANNELS_PER_TASK = 4
"""In blocks. ONNX Runtime splits a blocked convolution by rows, and by so many output channels."""
LEAST_THREAD_USE = 0.85
HEIGHT_AXIS = 2


def remove_idle_reshapes(root: Scope) -> bool:
    """Those that are proven to change nothing, as around Snake. They would end a region, and the blocked layout."""
    if "QuantizeLinear" in root.operators_in_model:  # ONNX Runtime moves quantisers across a Reshape, and relies on it
        return False
    is_edited = False
    for scope in root.walk():
        sources: dict[str, str] = {}
        for node in scope.nodes:
            if not sources.keys().isdisjoint(node.input):
                node.input[:] = [sources.get(name, name) for name in node.input]
                is_edited = True
            if is_standard(node, "Reshape") and _is_idle(scope, node):
                sources[node.output[0]] = node.input[0]
    return is_edited


def _is_idle(scope: Scope, reshape: Node) -> bool:
    before, after = (scope.type(name).shape for name in (reshape.input[0], reshape.output[0]))
    if before is None or after is None or len(before) != len(after) or scope.constant(reshape.input[0]) is not None:
        return False
    # The number of elements stays, so if all dimensions but one are the same, that one is too.
    unproven = [(old, new) for old, new in zip(before, after, strict=True) if old is None or old != new]
    return not unproven or (len(unproven) == 1 and not all(isinstance(dim, int) for dim in unproven[0]))


def can_lift(root: Scope, threads: int) -> bool:
    return any(
        _Lifting(scope, threads).gains(node) for scope in root.walk() for node in scope.nodes if node.op_type == "Conv"
    )


def lift_convolutions(root: Scope, threads: int) -> bool:
    """ONNX Runtime blocks only 2-D convolutions. So 1-D ones, and the element-wise nodes after them, get a height."""
    lifted = [_Lifting(scope, threads).run() for scope in root.walk()]
    return any(lifted)


class _Lifting:
    """Each lifted result is followed by a Squeeze back to its own name, which is dropped if nothing reads it."""

    def __init__(self, scope: Scope, threads: int) -> None:
        self.scope, self.threads = scope, threads
        self.twins: dict[str, str] = {}
        self.lifted: set[str] = set()

    def run(self) -> bool:
        for node in self.scope.nodes:
            if is_standard(node, "Conv") and self.gains(node):
                self._lift(node, node.input[:2])
                _add_height(node)
            elif not self.lifted.isdisjoint(node.input) and self._can_follow(node):
                self._lift(node, node.input[:1] if node.op_type == "BatchNormalization" else node.input)
        return bool(self.lifted)

    def gains(self, conv: Node) -> bool:
        dtype, shape = self.scope.type(conv.input[1])
        if dtype != "float32" or shape is None or len(shape) != 3 or not all(isinstance(dim, int) for dim in shape):
            return False
        if not all(map(self.scope.is_stored, filter(None, conv.input[1:]))):
            return False
        outputs, inputs, groups = int(shape[0] or 0), int(shape[1] or 0), attributes(conv).get("group", 1)
        if groups > 1:
            return inputs == 1 and outputs == groups and outputs % 4 == 0
        if outputs < block_size() or (inputs >= block_size() and inputs % 4):
            return False
        tasks = -(-outputs // (CHANNELS_PER_TASK * block_size()))
        rounds = -(-tasks // self.threads)
        return tasks / (rounds * self.threads) >= LEAST_THREAD_USE

    def _can_follow(self, node: Node) -> bool:
        if not is_standard(node, *elementwise.OP_TYPES, "BatchNormalization") or len(node.output) != 1:
            return False
        shapes = [self.scope.type(name).shape for name in (*node.input, *node.output) if name]
        return all(shape is not None and len(shape) <= 3 for shape in shapes)

    def _lift(self, node: Node, tensors: Sequence[str]) -> None:
        """The node is changed in place."""
        scope, y, nodes = self.scope, node.output[0], []
        for at, name in enumerate(list(tensors)):
            rank = 3 if node.op_type == "Conv" else len(scope.type(name).shape or ())
            if name not in self.twins and rank > 1:
                self.twins[name] = scope.fresh(f"{name}_2d")
                nodes += self._change_rank("Unsqueeze", name, self.twins[name], axis=rank - 1)
                self._set_twin_type(name)
            node.input[at] = self.twins.get(name, name)
        node.name = node.name or scope.fresh(y)
        node.output[0] = self.twins[y] = scope.fresh(f"{y}_2d")
        self.lifted.add(y)
        self._set_twin_type(y)
        scope.replace(node, [*nodes, node, *self._change_rank("Squeeze", self.twins[y], y, HEIGHT_AXIS)])

    def _set_twin_type(self, name: str) -> None:
        dtype, shape = self.scope.type(name)
        self.scope.set_type(self.twins[name], Type(dtype, (*shape[:-1], 1, shape[-1]) if shape else None))

    def _change_rank(self, op_type: str, source: str, target: str, axis: int) -> Nodes:
        if self.scope.opset < 13:
            return [helper.make_node(op_type, [source], [target], axes=[axis])]
        return [helper.make_node(op_type, [source, self.scope.add_constant("axes", np.array([axis]))], [target])]


def _add_height(conv: Node) -> None:
    for attribute in conv.attribute:
        if attribute.name in ("kernel_shape", "strides", "dilations") and attribute.ints:
            attribute.ints.insert(0, 1)
        elif attribute.name == "pads" and attribute.ints:
            before, after = attribute.ints
            attribute.ints[:] = [0, before, 0, after]
