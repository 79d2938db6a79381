"""Brings arrays of any library, shape and strides into the contiguous form that the kernels take."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

from onnx_act_kernels.errors import InputError, InputTypeError

from ..definitions import broadcasting
from ..definitions.catalogue import Entry

Array = Any


class Library(ABC):
    """The little that is needed of NumPy, CuPy or PyTorch."""

    @abstractmethod
    def array(self, name: str, value: Any, x: Array = None) -> Array:
        """The value as this library's array, on the device of x."""

    @abstractmethod
    def slope(self, value: Any, x: Array) -> Array:
        """A float array keeps its type, which is also its gradient's. Anything else takes the computing type."""

    @abstractmethod
    def dtype(self, array: Array) -> str: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def byte_strides(self, array: Array) -> tuple[int, ...]: ...

    @abstractmethod
    def is_dense(self, array: Array) -> bool: ...

    @abstractmethod
    def permute(self, array: Array, order: tuple[int, ...]) -> Array: ...

    @abstractmethod
    def empty(self, shape: broadcasting.Shape, dtype: str, x: Array) -> Array: ...

    @abstractmethod
    def convert(self, array: Array, dtype: str, shape: broadcasting.Shape | None = None) -> Array:
        """A dense copy, broadcast to the shape."""

    @abstractmethod
    def sum(self, array: Array, axes: tuple[int, ...]) -> Array: ...

    @abstractmethod
    def launch(self, entry: Entry, arrays: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        """Run the kernel on x, dy, slope, out and dslope, each dense or None."""

    def may_overlap(self, a: Array, b: Array) -> bool:
        (a_low, a_high), (b_low, b_high) = self._bounds(a), self._bounds(b)
        return a_low < b_high and b_low < a_high

    def overlaps(self, a: Array, b: Array) -> bool:
        return self.may_overlap(a, b)

    def check_writable(self, out: Any, x: Array) -> None:
        self.array("out", out, x)

    def _bounds(self, array: Array) -> tuple[int, int]:
        start = self.address(array)
        if 0 in array.shape:
            return start, start
        reach = [(size - 1) * stride for size, stride in zip(array.shape, self.byte_strides(array), strict=True)]
        return start + sum(min(r, 0) for r in reach), start + sum(max(r, 0) for r in reach) + array.itemsize


def run(library: Library, entry: Entry, x: Array, dy: Array, out: Array, params: tuple, slope: Any, axis: Any) -> Any:
    """Everything is checked before anything is written."""
    params = real_numbers(params)
    if entry.backward:
        _check_twin("dy", dy := library.array("dy", dy, x), x)
    if out is not None:
        _check_out(library, out, x, dy)
    slope = library.slope(slope, x) if entry.activation.has_slope else None
    if library.is_dense(x) and (dy is None or library.is_dense(dy)) and (out is None or library.is_dense(out)):
        out = library.empty(x.shape, entry.dtype, x) if out is None else out
        return run_dense(library, entry, x, dy, out, params, slope, axis)

    # In the order of its memory, a transposed or channels-last array is dense.
    (order, back), given_slope = _memory_order(library.byte_strides(x)), slope
    if slope is not None:
        slope = library.permute(slope.reshape(broadcasting.plan(slope.shape, x.shape, axis)[0]), order)
    x, dy, target = (array if array is None else library.permute(array, order) for array in (x, dy, out))
    scratch = target if target is not None and library.is_dense(target) else library.empty(x.shape, entry.dtype, x)
    if not library.is_dense(x):
        if any(other is not None and library.may_overlap(other, scratch) for other in (dy, slope)):
            x = library.convert(x, entry.dtype)
        else:  # the copy is then worked on in place
            scratch[...] = x
            x = scratch
    if dy is not None and not library.is_dense(dy):
        dy = library.convert(dy, entry.dtype)
    outputs = run_dense(library, entry, x, dy, scratch, params, slope, None)
    if target is None:
        out = library.permute(scratch, back)
    elif scratch is not target:
        target[...] = scratch
    return (out, library.permute(outputs[1], back).reshape(given_slope.shape)) if entry.reduces else out


def run_dense(
    library: Library, entry: Entry, x: Array, dy: Array, out: Array, params: tuple, slope: Any, axis: Any
) -> Any:
    if slope is None:
        library.launch(entry, (x, dy, None, out, None), (1, 1, x.nbytes // x.itemsize), params)
        return out
    aligned, (sizes, expanded) = broadcasting.plan(slope.shape, x.shape, axis)
    values, computing, slope_type = slope, entry.computing, library.dtype(slope)
    if expanded:
        values = library.convert(slope.reshape(aligned), computing, expanded)
    elif slope_type != computing or not library.is_dense(slope) or library.may_overlap(slope, out):
        values = library.convert(slope, computing)
    dslope = None if dy is None else library.empty(values.shape, computing, x)
    library.launch(entry, (x, dy, values, out, dslope), sizes, params)
    if dslope is None:
        return out
    if expanded:
        dslope = library.sum(dslope, broadcasting.expanded_axes(aligned, expanded)).reshape(slope.shape)
    return out, dslope if library.dtype(dslope) == slope_type else library.convert(dslope, slope_type)


def real_numbers(params: tuple) -> tuple[float, ...]:
    if not all(hasattr(value, "__float__") and not getattr(value, "shape", ()) for value in params):
        raise InputTypeError(f"the parameters must be real numbers, not {params!r}")
    return tuple(map(float, params))


@lru_cache(maxsize=1024)
def _memory_order(strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes from the slowest to the fastest, and the permutation back."""
    order = tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))
    return order, tuple(map(order.index, range(len(order))))


def _check_twin(name: str, array: Array, x: Array) -> None:
    if array.dtype != x.dtype:
        raise InputTypeError(f"{name} is {array.dtype}, but x is {x.dtype}")
    if array.shape != x.shape:
        raise InputError(f"{name} has shape {tuple(array.shape)}, but x has {tuple(x.shape)}")


def _check_out(library: Library, out: Array, x: Array, dy: Array) -> None:
    def placement(array: Array) -> list[int]:
        strides = zip(library.byte_strides(array), array.shape, strict=True)
        return [library.address(array), *(stride for stride, size in strides if size > 1)]

    library.check_writable(out, x)
    _check_twin("out", out, x)
    if 0 in library.byte_strides(out) and 0 in placement(out)[1:] and 0 not in out.shape:
        raise InputError("out is a broadcast view, so its elements overlap each other")
    for name, source in (("x", x), ("dy", dy)):
        suspect = source is not None and source is not out and library.may_overlap(out, source)
        if suspect and placement(out) != placement(source) and library.overlaps(out, source):
            raise InputError(f"out partly overlaps {name}; it must be {name} itself or apart from it")
