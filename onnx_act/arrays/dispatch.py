"""Sends a call to the library that its arrays belong to, with a short way for the usual NumPy case."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import empty_like, ndarray

from onnx_act_kernels.dtypes import FLOAT_TYPES, QUANTIZED_TYPES
from onnx_act_kernels.errors import InputTypeError

from ..build import host
from ..definitions import broadcasting
from ..definitions.catalogue import Activation, Entry
from . import numpy_arrays, strides
from .numpy_arrays import NUMPY


class Operation:
    """One activation in one direction, on arrays of any supported type."""

    def __init__(self, activation: Activation, direction: str, quantized: bool = False) -> None:
        self.name, self.backward, self.has_slope = activation.name, direction == "backward", activation.has_slope
        self.entries = {
            name: Entry(activation, direction, name) for name in (QUANTIZED_TYPES if quantized else FLOAT_TYPES)
        }
        self._seen: dict[Any, tuple[Callable[..., bool], np.dtype]] = {}

    def run(self, x: Any, dy: Any, out: Any, params: tuple = (), slope: Any = None, axis: int | None = None) -> Any:
        # The kernel takes contiguous arrays of a type that has been seen as they are, and declines any others.
        if type(x) is ndarray and (seen := self._seen.get(x.dtype)) and (dy is not None or not self.backward):
            result = empty_like(x) if out is None else out
            try:
                if not self.has_slope:
                    if seen[0](x, dy, None, result, None, 1, 1, x.size, numpy_arrays.threads, 0, *params):
                        return result
                elif outputs := _run_sloped(seen, x, dy, result, params, slope, axis):
                    return outputs if self.backward else result
            except TypeError:
                pass  # the long way names the cause
        library = library_of(x)
        x = library.array("x", x)
        entry = self.entry(library.dtype(x))
        result = strides.run(library, entry, x, dy, out, params, slope, axis)
        if library is NUMPY:
            self._seen[x.dtype] = (host.kernel(entry), np.dtype(entry.computing))
        return result

    def entry(self, dtype: str) -> Entry:
        if dtype not in self.entries:
            raise InputTypeError(f"{self.name} takes arrays of {', '.join(self.entries)}, not {dtype}")
        return self.entries[dtype]


def library_of(x: Any) -> strides.Library:
    """A library that has not been imported cannot have made x."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        from .torch_tensors import TORCH

        return TORCH
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        from .cupy_arrays import CUPY

        return CUPY
    return NUMPY


def _run_sloped(
    seen: tuple, x: ndarray, dy: Any, out: Any, params: tuple, slope: Any, axis: int | None
) -> tuple | None:
    kernel, computing = seen
    if type(slope) is not ndarray or not (slope.dtype is computing or (slope.dtype is x.dtype and x.itemsize == 2)):
        return None
    sizes, expanded = broadcasting.plan(slope.shape, x.shape, axis)[1]
    values = slope if slope.dtype is computing else slope.astype(computing)
    dslope = None if dy is None else empty_like(values)
    if expanded or not kernel(x, dy, values, out, dslope, *sizes, numpy_arrays.threads, 0, *params):
        return None
    return out, dslope if dslope is None or values is slope else NUMPY.convert(dslope, slope.dtype)
