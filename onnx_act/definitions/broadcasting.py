"""How broadcast inputs, such as a PReLU slope, lie against x."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from onnx_act_kernels.errors import InputError, InputTypeError

Shape = tuple[int, ...]


def aligned_shape(name: str, shape: Sequence[int], x: Sequence[int | str | None], axis: int | None = None) -> Shape:
    """An input's shape at the rank of x. Dimensions of x that are not numbers fit anything."""
    shape, x = tuple(shape), tuple(x)
    aligned = shape
    if axis is not None:
        try:
            axis = operator.index(axis)
        except TypeError:
            raise InputTypeError(f"axis must be an integer, not {axis!r}") from None
        if not -len(x) <= axis < len(x):
            raise InputError(f"axis {axis} is out of range for x of shape {x}")
        if len(shape) > 1:
            raise InputError(f"axis needs a one-dimensional {name}, not one of shape {shape}")
        aligned = _on_axis(shape, axis % len(x), len(x))
    aligned = (1,) * (len(x) - len(aligned)) + aligned
    fits = (dim in (1, size) or not isinstance(size, int) for dim, size in zip(aligned, x, strict=True))
    if len(aligned) == len(x) and all(fits):
        return aligned
    message = f"the {name} of shape {shape} does not broadcast to x of shape {x}"
    if len(shape) == 1 and shape[0] in x:
        found = 1 if x[1:2] == shape else x.index(shape[0])
        message += f"; for axis {found}, give it the shape {_on_axis(shape, found, len(x))}"
    raise InputError(message)


def _on_axis(shape: Shape, axis: int, rank: int) -> Shape:
    return shape + (1,) * (rank - 1 - axis)


class Plan(NamedTuple):
    """A contiguous x as [outer][channels][inner], with one value of each broadcast input per channel."""

    sizes: tuple[int, int, int]
    channel_shape: Shape
    """The channels, at the rank of x: every axis from the first to the last along which some input varies."""
    aligned: tuple[Shape, ...]
    """Each input's shape at the rank of x. If that is not `channel_shape`, the input must be expanded first."""
    needs_expanding: bool

    def repeated_axes(self, aligned: Shape) -> tuple[int, ...]:
        return tuple(axis for axis, dim in enumerate(aligned) if dim != self.channel_shape[axis])


@lru_cache(maxsize=1024, typed=True)
def plan(names: tuple[str, ...], shapes: tuple[Shape, ...], x: Shape, axis: int | None = None) -> Plan:
    aligned = tuple(aligned_shape(name, shape, x, axis) for name, shape in zip(names, shapes, strict=True))
    varying = [at for at in range(len(x)) if any(shape[at] != 1 for shape in aligned)]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    channel_shape = (1,) * first + x[first:end] + (1,) * (len(x) - end)
    sizes = (prod(x[:first]), prod(x[first:end]), prod(x[end:]))
    return Plan(sizes, channel_shape, aligned, needs_expanding=any(shape != channel_shape for shape in aligned))
