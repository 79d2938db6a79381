"""How a PReLU slope lies against x."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from onnx_act_kernels.errors import InputError, InputTypeError

Shape = tuple[int, ...]


def aligned_shape(slope: Sequence[int], x: Sequence[int | str | None], axis: int | None = None) -> Shape:
    """The slope's shape at the rank of x. Dimensions of x that are not numbers fit anything."""
    slope, x = tuple(slope), tuple(x)
    if axis is not None:
        try:
            axis = operator.index(axis)
        except TypeError:
            raise InputTypeError(f"axis must be an integer, not {axis!r}") from None
        if not -len(x) <= axis < len(x):
            raise InputError(f"axis {axis} is out of range for x of shape {x}")
        if len(slope) > 1:
            raise InputError(f"axis needs a one-dimensional slope, not one of shape {slope}")
    aligned = slope + (1,) * (0 if axis is None else len(x) - 1 - axis % len(x))
    aligned = (1,) * (len(x) - len(aligned)) + aligned
    fits = (dim in (1, size) or not isinstance(size, int) for dim, size in zip(aligned, x, strict=True))
    if len(aligned) == len(x) and all(fits):
        return aligned
    message = f"a slope of shape {slope} does not broadcast to x of shape {x}"
    if len(slope) == 1 and slope[0] in x:
        found = 1 if x[1:2] == slope else x.index(slope[0])
        message += f"; for axis {found}, give it the shape {slope + (1,) * (len(x) - 1 - found)}"
    raise InputError(message)


class Layout(NamedTuple):
    """A contiguous x as [outer][channels][inner], with one slope per channel."""

    sizes: tuple[int, int, int]
    expanded: Shape | None
    """If the slope skips an axis between two of its own, the shape to which it must be broadcast first."""


@lru_cache(maxsize=1024, typed=True)
def plan(slope: Shape, x: Shape, axis: int | None = None) -> tuple[Shape, Layout]:
    """The aligned shape and the layout."""
    aligned = aligned_shape(slope, x, axis)
    varying = [axis for axis, dim in enumerate(aligned) if dim != 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    spanned = aligned[:first] + x[first:end] + aligned[end:]
    sizes = (prod(x[:first]), prod(x[first:end]), prod(x[end:]))
    return aligned, Layout(sizes, None if spanned == aligned else spanned)


def expanded_axes(aligned: Shape, expanded: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(aligned) if dim != expanded[axis])
