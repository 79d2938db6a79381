"""Brings arrays of any library, shape and strides into the contiguous form that the kernels take."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

from onnx_act_kernels.errors import InputError, InputTypeError

from ..definitions import broadcasting
from ..definitions.activation import Entry

Array = Any


class Library(ABC):
    """The little that is needed of NumPy, CuPy or PyTorch."""

    @abstractmethod
    def array(self, name: str, value: Any, x: Array = None) -> Array:
        """The value as this library's array, on the device of x."""

    @abstractmethod
    def broadcast_input(self, name: str, value: Any, x: Array) -> Array:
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
    def launch(self, entry: Entry, inputs: tuple, outputs: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        """Run the kernel on dense arrays, in the order of the entry's signature."""

    def on_device_of(self, x: Array) -> AbstractContextManager:
        """Within it, the library's own copies and sums run on that device."""
        return nullcontext()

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


def run(library: Library, entry: Entry, tensors: Sequence, params: tuple, axis: Any, out: Array) -> list[Array]:
    """All of the entry's outputs; the first goes into `out`. Everything is checked before anything is written."""
    given = dict(zip(entry.signature.tensors, tensors, strict=True))
    given["x"] = library.array("x", given["x"])
    with library.on_device_of(given["x"]):
        return _run(library, entry, given, real_numbers(params), axis, out)


def _run(library: Library, entry: Entry, given: dict[str, Any], params: tuple, axis: Any, out: Array) -> list[Array]:
    signature, x = entry.signature, given["x"]
    elements = [
        x if name == "x" else _twin(name, library.array(name, given[name], x), x) for name in signature.elements
    ]
    if out is not None:
        _check_out(library, out, x, dict(zip(signature.elements, elements, strict=True)))
    broadcasts = [library.broadcast_input(name, given[name], x) for name in signature.broadcasts]
    if all(map(library.is_dense, elements)) and (out is None or library.is_dense(out)):
        return _run_dense(library, entry, elements, broadcasts, params, axis, out)

    # In the order of its memory, a transposed or channels-last array is dense.
    order, back = memory_order(library.byte_strides(x))
    aligned = _plan(entry, broadcasts, x, axis).aligned if broadcasts else ()
    moved = [library.permute(array.reshape(shape), order) for array, shape in zip(broadcasts, aligned, strict=True)]
    elements = [library.permute(array, order) for array in elements]
    target = None if out is None else library.permute(out, order)
    is_usable = target is not None and library.is_dense(target)
    scratch = target if is_usable else library.empty(elements[0].shape, entry.dtype, x)
    outputs = _run_dense(library, entry, _dense(library, elements, moved, scratch), moved, params, None, scratch)
    if target is not None and scratch is not target:
        target[...] = scratch
    if out is not None and len(outputs) == 1:
        return [out]
    outputs = [library.permute(output, back) for output in outputs]
    count = len(signature.element_outputs)
    sums = [total.reshape(array.shape) for total, array in zip(outputs[count:], broadcasts, strict=False)]
    return [outputs[0] if out is None else out, *outputs[1:count], *sums]


def _dense(library: Library, elements: list[Array], broadcasts: list[Array], scratch: Array) -> list[Array]:
    """Dense copies of those that need one. One copy can go into the output, which is then worked on in place."""
    dense = list(elements)
    for at, array in enumerate(elements):
        if library.is_dense(array):
            continue
        if any(library.may_overlap(other, scratch) for other in (*dense[:at], *dense[at + 1 :], *broadcasts)):
            dense[at] = library.convert(array, library.dtype(array))
        else:
            scratch[...] = array
            dense[at] = scratch
    return dense


def _plan(entry: Entry, broadcasts: list[Array], x: Array, axis: Any) -> broadcasting.Plan:
    shapes = tuple(tuple(array.shape) for array in broadcasts)
    return broadcasting.plan(entry.signature.broadcasts, shapes, tuple(x.shape), axis)


def _run_dense(
    library: Library, entry: Entry, elements: list[Array], broadcasts: list[Array], params: tuple, axis: Any, out: Array
) -> list[Array]:
    x, signature, computing = elements[0], entry.signature, entry.computing
    outputs = [library.empty(x.shape, entry.dtype, x) if out is None else out]
    outputs += [library.empty(x.shape, entry.dtype, x) for _ in signature.element_outputs[1:]]
    if not broadcasts:
        library.launch(entry, tuple(elements), tuple(outputs), (1, 1, x.nbytes // x.itemsize), params)
        return outputs
    plan, values = _plan(entry, broadcasts, x, axis), []
    for array, aligned in zip(broadcasts, plan.aligned, strict=True):
        if aligned != plan.channel_shape:
            values.append(library.convert(array.reshape(aligned), computing, plan.channel_shape))
        elif library.dtype(array) != computing or not library.is_dense(array) or library.may_overlap(array, outputs[0]):
            values.append(library.convert(array, computing))
        else:
            values.append(array)
    sums = [library.empty(array.shape, computing, x) for array in values] if signature.summed_outputs else []
    library.launch(entry, (*elements, *values), (*outputs, *sums), plan.sizes, params)
    for total, array, aligned in zip(sums, broadcasts, plan.aligned, strict=False):
        if aligned != plan.channel_shape:
            total = library.sum(total, plan.repeated_axes(aligned)).reshape(array.shape)
        own_type = library.dtype(array)
        outputs.append(total if library.dtype(total) == own_type else library.convert(total, own_type))
    return outputs


def real_numbers(params: tuple) -> tuple[float, ...]:
    if not params:
        return ()
    if not all(hasattr(value, "__float__") and not getattr(value, "shape", ()) for value in params):
        raise InputTypeError(f"the parameters must be real numbers, not {params!r}")
    return tuple(map(float, params))


@lru_cache(maxsize=1024)
def memory_order(strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes from the slowest to the fastest, and the permutation back."""
    order = tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))
    return order, tuple(map(order.index, range(len(order))))


def _twin(name: str, array: Array, x: Array) -> Array:
    """The array, if it has the type and shape of x."""
    if array.dtype != x.dtype:
        raise InputTypeError(f"{name} is {array.dtype}, but x is {x.dtype}")
    if array.shape != x.shape:
        raise InputError(f"{name} has shape {tuple(array.shape)}, but x has {tuple(x.shape)}")
    return array


def _check_out(library: Library, out: Array, x: Array, elements: dict[str, Array]) -> None:
    def placement(array: Array) -> list[int]:
        strides = zip(library.byte_strides(array), array.shape, strict=True)
        return [library.address(array), *(stride for stride, size in strides if size > 1)]

    library.check_writable(out, x)
    _twin("out", out, x)
    if 0 in library.byte_strides(out) and 0 in placement(out)[1:] and 0 not in out.shape:
        raise InputError("out is a broadcast view, so its elements overlap each other")
    for name, source in elements.items():
        suspect = source is not out and library.may_overlap(out, source)
        if suspect and placement(out) != placement(source) and library.overlaps(out, source):
            raise InputError(f"out partly overlaps {name}; it must be {name} itself or apart from it")
