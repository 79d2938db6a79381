"""The short way to a CUDA kernel. What a call needs follows from its arrays' layouts, and is worked out once."""

import struct
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ..cuda import launcher
from ..definitions import broadcasting
from ..definitions.activation import Activation, Entry
from .strides import Array, Library, memory_order

MOST_PLANS = 1024


class GpuLibrary(Library):
    """PyTorch or CuPy."""

    @abstractmethod
    def layout(self, array: Array) -> tuple:
        """All that decides how a kernel can take the array. Anything but this library's arrays may raise an error."""

    @abstractmethod
    def gpu_of(self, array: Any) -> int | None:
        """The device's number, if this is one of the library's arrays and its values lie in a GPU's memory."""

    @abstractmethod
    def stream(self, gpu: int) -> int:
        """The caller's current one."""

    @abstractmethod
    def empty_like(self, array: Array) -> Array:
        """With the same strides. The array has no gaps."""

    def note_writing(self, array: Array) -> None:
        """Tell the library that the array is changed behind its back."""

    def launch_on_gpu(self, entry: Entry, arrays: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        gpu = self.gpu_of(arrays[0])
        assert gpu is not None
        job = launcher.prepare(entry, sizes, gpu)
        if job.partial_sums:
            arrays += (self.empty((job.partial_sums,), "float64", arrays[0]),)
        job.run(list(map(self.address, arrays)), params, self.stream(gpu))


@dataclass(frozen=True, slots=True)
class _Plan:
    job: launcher.Job
    gpu: int
    input_bytes: tuple[int, ...]
    further_outputs: tuple[int, ...]
    """For each output after the first, the position of an input that it is like."""


class GpuCalls:
    """One activation in one direction, on the arrays of one library."""

    def __init__(self, library: GpuLibrary, activation: Activation, direction: str, dtypes: Sequence[str]) -> None:
        self._library = library
        self._entries = {dtype: Entry(activation, direction, dtype) for dtype in dtypes}
        self._element_count = len(self._entries[dtypes[0]].signature.elements)
        self._plans: dict[tuple, _Plan | None] = {}

    def run(self, tensors: Sequence[Array], params: Sequence[float], out: Array, axis: Any) -> list[Array] | None:
        """The outputs. None means that nothing was done: `strides.run` must copy the arrays, or name what is wrong."""
        library, addresses = self._library, []
        key: tuple = (launcher.choices_made, axis)
        try:
            for tensor in tensors:  # quicker than `map`, for so few
                key += library.layout(tensor)
                addresses.append(library.address(tensor))
            if out is not None:
                key += library.layout(out)
            plan = self._plans[key]
        except AttributeError, TypeError, RuntimeError:
            return None
        except KeyError:
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(tensors, out, axis)
        if plan is None:
            return None
        if out is None:
            out = library.empty_like(tensors[0])
            target = library.address(out)
        else:
            target = library.address(out)
            if self._overlaps(target, addresses, plan.input_bytes):
                return None
            library.note_writing(out)
        addresses.append(target)
        outputs, job = [out], plan.job
        for at in plan.further_outputs:
            outputs.append(library.empty_like(tensors[at]))
            addresses.append(library.address(outputs[-1]))
        if job.partial_sums:
            # Its allocator keeps it for the work that is queued on this stream.
            partials = library.empty((job.partial_sums,), "float64", out)
            addresses.append(library.address(partials))
        try:
            job.run(addresses, params, library.stream(plan.gpu))
        except struct.error, TypeError, OverflowError:  # from a parameter
            return None
        return outputs

    def _overlaps(self, target: int, sources: list[int], input_bytes: tuple[int, ...]) -> bool:
        """The output may be an element input itself."""
        for at, source in enumerate(sources):
            is_shared = -input_bytes[0] < target - source < input_bytes[at]
            if is_shared and (source != target or at >= self._element_count):
                return True
        return False

    def _plan(self, tensors: Sequence[Array], out: Array, axis: Any) -> _Plan | None:
        library, x, count = self._library, tensors[0], self._element_count
        outs = [] if out is None else [out]
        gpu = library.gpu_of(x)
        if gpu is None or any(library.gpu_of(array) != gpu for array in (*tensors, *outs)):
            return None
        entry = self._entries.get(library.dtype(x))
        if entry is None or any(library.layout(twin) != library.layout(x) for twin in (*tensors[1:count], *outs)):
            return None
        order, _ = memory_order(library.byte_strides(x))
        if 0 in x.shape or not library.is_dense(library.permute(x, order)):
            return None
        weights = tensors[count:]
        types = set(map(library.dtype, weights))
        is_narrow = x.itemsize == 2 and types == {entry.dtype}
        sizes = self._sizes(entry, x, weights, axis, order) if weights else (1, 1, prod(x.shape))
        if sizes is None or not (is_narrow or types <= {entry.computing}):
            return None
        further_outputs = [0] * (len(entry.signature.element_outputs) - 1)
        if entry.signature.summed_outputs:
            further_outputs += range(count, len(tensors))
        job = launcher.prepare(entry, sizes, gpu, is_narrow)
        return _Plan(job, gpu, tuple(array.nbytes for array in tensors), tuple(further_outputs))

    def _sizes(
        self, entry: Entry, x: Array, weights: Sequence[Array], axis: Any, order: tuple[int, ...]
    ) -> tuple[int, int, int] | None:
        """Outer, channels and inner, with the axes in the order of x's memory."""
        library, names = self._library, entry.signature.broadcasts
        aligned = broadcasting.plan(names, tuple(tuple(each.shape) for each in weights), tuple(x.shape), axis).aligned
        moved = [library.permute(each.reshape(shape), order) for each, shape in zip(weights, aligned, strict=True)]
        plan = broadcasting.plan(names, tuple(tuple(each.shape) for each in moved), tuple(x.shape[at] for at in order))
        return plan.sizes if all(map(library.is_dense, moved)) and not plan.needs_expanding else None
