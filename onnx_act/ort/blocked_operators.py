"""How standard operators run in the blocked layout, where ONNX Runtime has not put them there itself."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper

from ..models.forms import Nodes
from ..models.scope import Node, Scope, attributes, is_standard
from .unblocking import NCHWC, Layout, block_size, is_convolution

POOL_SETTINGS = ("kernel_shape", "pads", "strides", "auto_pad", "count_include_pad")
HALF_PIXEL = (b"half_pixel", b"pytorch_half_pixel")


class Moved(NamedTuple):
    nodes: Nodes
    """The first reads the operator's inputs, and the last makes its outputs."""
    is_blocked: bool = True
    """Whether the outputs are."""


def channels_of(scope: Scope, name: str) -> int | None:
    """Of a value that the layout can hold."""
    dtype, shape = scope.type(name)
    if dtype != "float32" or shape is None or len(shape) != 4 or not isinstance(shape[1], int):
        return None
    return shape[1] or None


def in_layout(scope: Scope, node: Node) -> Moved | None:
    if not is_standard(node, *MOVABLE) or not channels_of(scope, node.input[0]):
        return None
    moved = MOVABLE[node.op_type](scope, node)
    if moved is None or (moved.is_blocked and not all(channels_of(scope, name) for name in node.output)):
        return None
    return moved


def sum_in_convolutions(scope: Scope, layout: Layout, besides: set[int]) -> set[int]:
    """A blocked convolution can add a tensor as it writes its result. Returns the Adds that one now stands for."""
    found = set()
    for add in (node for node in scope.nodes if is_standard(node, "Add", "Sum") and len(node.input) == 2):
        y, channels = add.output[0], channels_of(scope, add.output[0])
        # In a padded block, the sum would pass on NaN that a layout change or a kernel clears.
        if id(add) in besides or not channels or (channels % block_size() and y not in layout.stock_nodes):
            continue
        if any(scope.type(name) != scope.type(y) or scope.constant(name) is not None for name in add.input):
            continue
        for own, other in (add.input, add.input[::-1]):
            conv = scope.producers.get(own)
            is_plain = conv and is_convolution(conv) and len(conv.input) < 4 and "activation" not in attributes(conv)
            if conv and is_plain and scope.sole_consumer(own):
                _add_sum(layout, conv, other, y)
                found.add(id(add))
                break
    return found


def _add_sum(layout: Layout, conv: Node, other: str, y: str) -> None:
    (stock,) = layout.stock_nodes.pop(conv.output[0])  # nothing reads the convolution's own result any more
    stand_in = f"{other}\nblocked"
    layout.planar_names[stand_in] = other
    inputs = [*[*stock.input, ""][:3], stand_in]
    layout.stock_nodes[y] = [Node(op_type="Conv", domain=NCHWC, input=inputs, output=[y], attribute=stock.attribute)]


def _copy(node: Node) -> Node:
    copy = Node()
    copy.CopyFrom(node)
    return copy


def _global_pool(scope: Scope, node: Node) -> Moved:
    return Moved([helper.make_node(node.op_type, node.input, node.output, domain=NCHWC)])


def _mean(scope: Scope, node: Node) -> Moved | None:
    """Over the height and the width."""
    settings, x, y = attributes(node), node.input[0], node.output[0]
    axes = scope.constant(node.input[1]) if len(node.input) > 1 else settings.get("axes")
    if axes is None or sorted(int(axis) % 4 for axis in np.ravel(axes)) != [2, 3]:
        return None
    pool = helper.make_node("GlobalAveragePool", [x], [y], domain=NCHWC)
    if settings.get("keepdims", 1):
        return Moved([pool])
    pool.output[0], planar = scope.fresh(y), scope.fresh(y)
    leaving = helper.make_node("ReorderOutput", pool.output, [planar], domain=NCHWC, channels=channels_of(scope, x))
    return Moved([pool, leaving, helper.make_node("Flatten", [planar], [y], axis=1)], is_blocked=False)


def _pool(scope: Scope, node: Node) -> Moved | None:
    settings = attributes(node)
    if len(node.output) > 1 or settings.get("ceil_mode") or set(settings.get("dilations", ())) - {1}:
        return None
    moved = helper.make_node(node.op_type, node.input, node.output, domain=NCHWC)
    moved.attribute.extend(attribute for attribute in node.attribute if attribute.name in POOL_SETTINGS)
    return Moved([moved])


def _resize(scope: Scope, node: Node) -> Moved | None:
    """Only one that repeats each pixel a whole number of times."""
    settings, factors = attributes(node), _resize_factors(scope, node)
    if factors is None or settings.get("mode", b"nearest") != b"nearest" or scope.opset < 11 or "axes" in settings:
        return None
    transformation = settings.get("coordinate_transformation_mode", b"half_pixel")
    rounding = settings.get("nearest_mode", b"round_prefer_floor")
    is_floored = transformation == b"asymmetric" and rounding == b"floor"
    if not is_floored and not (transformation in HALF_PIXEL and rounding.startswith(b"round")):
        return None
    if factors[:2] != [1, 1] or not all(factor >= 1 and factor % 1 == 0 for factor in factors):
        return None
    return Moved(
        [helper.make_node("Upsample", node.input[:1], node.output, domain=NCHWC, scales=list(map(int, factors)))]
    )


def _resize_factors(scope: Scope, node: Node) -> list[float] | None:
    scales = scope.constant(node.input[2]) if len(node.input) > 2 and node.input[2] else None
    if scales is not None and scales.shape == (4,):
        return scales.tolist()
    factors = []
    before, after = (scope.type(name).shape or () for name in (node.input[0], node.output[0]))
    for old, new in zip(before, after, strict=False):
        if old == new:
            factors.append(1.0)
        elif isinstance(old, int) and isinstance(new, int) and old:
            factors.append(new / old)
    return factors if len(factors) == 4 else None


def _are_whole_blocks(scope: Scope, names: list[str]) -> bool:
    return all((channels := channels_of(scope, name)) and channels % block_size() == 0 for name in names)


def _concat(scope: Scope, node: Node) -> Moved | None:
    *first, last = node.input
    fits = attributes(node)["axis"] in (1, -3) and _are_whole_blocks(scope, first) and channels_of(scope, last)
    return Moved([_copy(node)]) if fits else None


def _split(scope: Scope, node: Node) -> Moved | None:
    fits = attributes(node).get("axis") in (1, -3) and _are_whole_blocks(scope, list(node.output))
    return Moved([_copy(node)]) if fits else None


def _slice(scope: Scope, node: Node) -> Moved | None:
    """Of whole blocks of channels."""
    settings = [scope.constant(name) for name in node.input[1:]]
    values = [value.item() for value in settings if value is not None and value.size == 1]
    if len(values) < max(len(settings), 3) or not _are_whole_blocks(scope, [node.input[0], node.output[0]]):
        return None
    start, _, axis, *steps = values
    return Moved([_copy(node)]) if start % block_size() == 0 and axis in (1, -3) and steps in ([], [1]) else None


MOVABLE: dict[str, Callable[[Scope, Node], Moved | None]] = {
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "ReduceMean": _mean,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Resize": _resize,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
}
