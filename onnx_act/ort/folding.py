"""Folds the scales and shifts around activations into the weights of the convolutions beside them.

Runtimes do that for a BatchNormalization after a convolution, but for few other spellings, and for none before one.
"""

from typing import NamedTuple

import numpy as np
from onnx import helper

from ..models import elementwise
from ..models.scope import Node, Scope, attributes, is_standard
from ..models.site import Site

FOLDED_BY_RUNTIMES = ("BatchNormalization", "Add", "Identity")
EPSILON = 2.0**-16
"""Some runtimes refuse a BatchNormalization without one. With a variance of 1 less this, it has no effect."""


class _Affine(NamedTuple):
    """Nodes that compute y = scale·x + shift, with a scale and a shift for each channel."""

    nodes: list[Node]
    y: str
    scale: np.ndarray
    shift: np.ndarray


def fold_into_weights(root: Scope, sites: list[Site]) -> list[Site]:
    """Returns the sites that something was folded around."""
    changed = []
    for scope in root.walk():
        own = [site for site in sites if site.scope is scope and site.entry.dtype == "float32"]
        folding = _Folding(scope, inside_sites={id(node) for site in own for node in site.nodes})
        by_input = {site.x: site for site in own}
        for conv in filter(folding.is_foldable, scope.nodes):
            affine = folding.affine_after(conv.output[0])
            if affine.y in by_input and folding.into_convolution_before(conv, affine):
                changed.append(by_input[affine.y])
        changed += [site for site in own if folding.into_convolutions_after(site.y)]
    return changed


class _Folding:
    def __init__(self, scope: Scope, inside_sites: set[int]) -> None:
        self._scope, self._inside_sites = scope, inside_sites
        self._shared = {name for name, readers in scope.consumers.items() if len(readers) > 1}
        """Weights that several nodes read stay, or the file would grow."""

    def is_foldable(self, node: Node) -> bool:
        if not is_standard(node, "Conv") or len(node.input) < 2 or node.input[1] in self._shared:
            return False
        are_stored = all(map(self._scope.is_stored, filter(None, node.input[1:])))
        return are_stored and self._scope.type(node.input[1]).dtype == "float32"

    def affine_after(self, x: str) -> _Affine:
        """The longest run of scales and shifts that nothing else reads from."""
        shape = self._scope.type(x).shape or ()
        channels = shape[1] if len(shape) > 2 and isinstance(shape[1], int) else 0
        affine = _Affine([], x, np.ones(channels), np.zeros(channels))
        while channels and (node := self._scope.sole_consumer(affine.y)) and id(node) not in self._inside_sites:
            step = _scale_and_shift(self._scope, node, affine.y, channels, rank=len(shape))
            if step is None:
                break
            scale, shift = step
            affine = _Affine([*affine.nodes, node], node.output[0], affine.scale * scale, affine.shift * scale + shift)
        return affine

    def into_convolution_before(self, conv: Node, affine: _Affine) -> bool:
        if all(node.op_type in FOLDED_BY_RUNTIMES for node in affine.nodes) or not (given := self._weights(conv)):
            return False
        weights, bias = given
        per_output = affine.scale.reshape(-1, *[1] * (weights.ndim - 1))
        folded = weights * per_output, bias * affine.scale + affine.shift
        if not _fit_float32(*folded):
            return False
        self._store(conv, *folded)
        self._scope.forget_shape(conv.output[0])
        conv.output[0] = affine.y
        for node in affine.nodes:
            self._scope.replace(node, [])
        return True

    def into_convolutions_after(self, x: str) -> bool:
        """Where that is not exact, as for a shift before zero padding, the nodes at least become one."""
        scope, affine = self._scope, self.affine_after(x)
        readers = scope.consumers[affine.y]
        passes = len([node for node in affine.nodes if node.op_type != "Identity"])
        if passes == 0 or not readers or affine.y in scope.outputs:
            return False
        folded = [self._with_affine_input(reader, affine) for reader in readers]
        if all(folded):
            for conv, weights_and_bias in zip(readers, folded, strict=True):
                self._store(conv, *weights_and_bias or ())
                conv.input[0] = x
            return True
        if passes == 1 or not _fit_float32(affine.scale, affine.shift):
            return False
        values = affine.scale, affine.shift, np.zeros_like(affine.scale), np.full_like(affine.scale, 1 - EPSILON)
        inputs = [scope.add_constant(f"{affine.y}_constant", value.astype(np.float32)) for value in values]
        scope.replace(
            affine.nodes[-1], [helper.make_node("BatchNormalization", [x, *inputs], [affine.y], epsilon=EPSILON)]
        )
        return True

    def _with_affine_input(self, conv: Node, affine: _Affine) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.is_foldable(conv) or not (given := self._weights(conv)):
            return None
        (weights, bias), settings = given, attributes(conv)
        groups = settings.get("group", 1)
        is_padded = any(settings.get("pads", ())) or settings.get("auto_pad", b"").startswith(b"SAME")
        if (is_padded and affine.shift.any()) or groups * weights.shape[1] != affine.scale.size:
            return None
        by_group = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        scale, shift = (values.reshape(groups, 1, -1, 1) for values in (affine.scale, affine.shift))
        folded = (by_group * scale).reshape(weights.shape), bias + (by_group * shift).sum(axis=(2, 3)).ravel()
        return folded if _fit_float32(*folded) else None

    def _weights(self, conv: Node) -> tuple[np.ndarray, np.ndarray] | None:
        """And the bias, in float64."""
        weights = self._scope.constant(conv.input[1])
        if weights is None:
            return None
        has_bias = len(conv.input) > 2 and conv.input[2]
        bias = self._scope.constant(conv.input[2]) if has_bias else np.zeros(len(weights))
        if bias is None or bias.shape != weights.shape[:1] or not _fit_float32(weights, bias):
            return None
        return weights.astype(np.float64), bias.astype(np.float64)

    def _store(self, conv: Node, *weights_and_bias: np.ndarray) -> None:
        stem = conv.input[1]
        conv.input[1:] = [self._scope.add_constant(stem, value.astype(np.float32)) for value in weights_and_bias]


def _scale_and_shift(
    scope: Scope, node: Node, x: str, channels: int, rank: int
) -> tuple[np.ndarray, np.ndarray] | None:
    one, zero = np.array(1.0), np.array(0.0)
    if is_standard(node, "Identity"):
        return one, zero
    if is_standard(node, "BatchNormalization") and node.input[0] == x:
        values = elementwise.scale_and_shift(scope, node)
        return values if values and values[0].size == channels else None
    if not is_standard(node, "Add", "Sub", "Mul", "Div") or len(node.input) != 2:
        return None
    is_x_first = node.input[0] == x
    value = scope.constant(node.input[1] if is_x_first else node.input[0])
    if value is None or not _fit_float32(value):
        return None
    aligned = (1,) * (rank - value.ndim) + value.shape
    if aligned not in ((1,) * rank, (1, channels, *[1] * (rank - 2))):
        return None
    number = value.astype(np.float64).ravel()
    if node.op_type == "Add":
        return one, number
    if node.op_type == "Sub":
        return (one, -number) if is_x_first else (-one, number)
    if node.op_type == "Mul":
        return number, zero
    return (1 / number, zero) if is_x_first and number.all() else None


def _fit_float32(*values: np.ndarray) -> bool:
    return all((abs(value) <= np.finfo(np.float32).max).all() for value in values)
