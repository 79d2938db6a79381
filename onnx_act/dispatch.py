"""Sends a call to the library that its arrays belong to, with a short way for the usual NumPy case."""

import sys
from collections.abc import Callable
from typing import Any

from numpy import empty, may_share_memory, ndarray

from onnx_act_kernels.dtypes import FLOAT_TYPES, QUANTIZED_TYPES
from onnx_act_kernels.errors import InputTypeError

from . import arrays, layouts, native
from .arrays import NUMPY
from .catalogue import Activation, Entry


class Operation:
    """One activation in one direction, on arrays of any supported type."""

    def __init__(self, activation: Activation, direction: str, quantized: bool = False) -> None:
        self.name, self.backward, self.has_slope = activation.name, direction == "backward", activation.has_slope
        self.entries = {name: Entry(activation, direction, name) for name in (QUANTIZED_TYPES if quantized else FLOAT_TYPES)}
        self._seen: dict[Any, tuple[Entry, Callable[..., None]]] = {}

    def run(self, x: Any, dy: Any, out: Any, params: tuple = (), slope: Any = None, axis: int | None = None) -> Any:
        # Contiguous arrays of a type that has been seen need nothing more than these checks.
        if (
            type(x) is ndarray
            and (seen := self._seen.get(x.dtype))
            and x.flags.carray
            and (not self.backward or _is_twin(dy, x))
            and (out is None or (_is_twin(out, x) and _is_or_is_apart(out, x) and _is_or_is_apart(out, dy)))
        ):
            out = empty(x.shape, x.dtype) if out is None else out
            if self.has_slope:
                return layouts.run_dense(NUMPY, seen[0], x, dy, out, params, NUMPY.slope(slope, x), axis)
            try:
                seen[1](x, dy, None, out, None, 1, 1, x.size, arrays.threads, 0, *params)
            except TypeError:
                layouts.real_numbers(params)
                raise
            return out
        library = library_of(x)
        x = library.array("x", x)
        entry = self.entry(library.dtype(x))
        result = layouts.run(library, entry, x, dy, out, params, slope, axis)
        if library is NUMPY:
            self._seen[x.dtype] = (entry, native.kernel(entry))
        return result

    def entry(self, dtype: str) -> Entry:
        if dtype not in self.entries:
            raise InputTypeError(f"{self.name} takes arrays of {', '.join(self.entries)}, not {dtype}")
        return self.entries[dtype]


def library_of(x: Any) -> layouts.Library:
    """A library that has not been imported cannot have made x."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        from .torch.tensors import TORCH

        return TORCH
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        from .cuda.cupy_arrays import CUPY

        return CUPY
    return NUMPY


def _is_twin(array: Any, x: ndarray) -> bool:
    return type(array) is ndarray and array.dtype is x.dtype and array.shape == x.shape and array.flags.carray


def _is_or_is_apart(out: ndarray, source: ndarray | None) -> bool:
    return source is None or out is source or not may_share_memory(out, source)
