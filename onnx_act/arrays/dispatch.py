"""Sends a call to the library that its arrays belong to, with short ways for the usual cases."""

import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy import empty_like, ndarray

from onnx_act_kernels.dtypes import FLOAT_TYPES, QUANTIZED_TYPES
from onnx_act_kernels.errors import InputTypeError
from onnx_act_kernels.host import Launcher

from ..build import host
from ..definitions import broadcasting
from ..definitions.activation import Activation, Entry
from . import numpy_arrays, strides
from .numpy_arrays import NUMPY, OWN_THREADS

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")


class Operation:
    """One activation in one direction, on arrays of any supported type."""

    def __init__(self, activation: Activation, direction: str, dtypes: tuple[str, ...]) -> None:
        self._activation, self._direction, self._dtypes = activation, direction, dtypes
        self._signature = signature = Entry(activation, direction, dtypes[0]).signature
        self._launchers: dict[np.dtype, Launcher] = {}
        self._gpu_calls: dict[type, Any] = {}
        """The `run` of a `GpuCalls`, by the type of the first tensor."""
        self._broadcasts, self._has_sum = signature.broadcasts, bool(signature.summed_outputs)
        self._is_plain = not signature.broadcasts and len(signature.outputs) == 1
        self._has_one_broadcast = len(signature.broadcasts) == len(signature.element_outputs) == 1

    def run(self, tensors: tuple, params: tuple, out: Any, axis: int | None = None) -> Any:
        """The tensors and parameters are in the signature's order. A lone output is not in a tuple."""
        # The kernel takes contiguous arrays of a type that has been seen as they are, and declines any others.
        first = tensors[0]
        if type(first) is ndarray and (launch := self._launchers.get(first.dtype)):
            result = empty_like(first) if out is None else out
            try:
                if self._is_plain:
                    if launch(tensors, (result,), params, None, numpy_arrays.threads, OWN_THREADS):
                        return result
                elif self._has_one_broadcast:
                    if outputs := self._run_with_broadcast(launch, tensors, params, result, axis):
                        return outputs if self._has_sum else result
                elif not self._broadcasts:
                    outputs = (result, *[empty_like(first) for _ in self._signature.element_outputs[1:]])
                    if launch(tensors, outputs, params, None, numpy_arrays.threads, OWN_THREADS):
                        return outputs
            except TypeError:
                pass  # the long way names the cause
        elif (run_on_gpu := self._gpu_calls.get(type(first))) and (outputs := run_on_gpu(tensors, params, out, axis)):
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return self._run_any(tensors, params, out, axis)

    def _run_any(self, tensors: tuple, params: tuple, out: Any, axis: int | None) -> Any:
        x = tensors[self._signature.elements.index("x")]
        library = library_of(x)
        x = library.array("x", x)
        entry = self._entry(library.dtype(x))
        outputs = strides.run(library, entry, tensors, params, axis if self._signature.broadcasts else None, out)
        if library is NUMPY:
            self._launchers[x.dtype] = host.launcher(entry)
        elif type(tensors[0]) not in self._gpu_calls:
            self._open_short_way(library, tensors[0])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _open_short_way(self, library: strides.Library, first: Any) -> None:
        from .gpu_calls import GpuCalls, GpuLibrary

        if isinstance(library, GpuLibrary) and library.gpu_of(first) is not None:
            self._gpu_calls[type(first)] = GpuCalls(library, self._activation, self._direction, self._dtypes).run

    def _entry(self, dtype: str) -> Entry:
        if dtype not in self._dtypes:
            raise InputTypeError(f"{self._activation.name} takes arrays of {', '.join(self._dtypes)}, not {dtype}")
        return Entry(self._activation, self._direction, dtype)

    def _run_with_broadcast(self, launch: Launcher, tensors: tuple, params: tuple, out: Any, axis: Any) -> tuple | None:
        """None if the arrays need the long way."""
        x, given = tensors[0], tensors[-1]
        if type(given) is not ndarray:
            return None
        dtype, item_size = given.dtype, x.itemsize
        is_narrow = item_size == 2 and dtype is x.dtype
        if is_narrow:
            tensors = (*tensors[:-1], given.astype(FLOAT32))
        elif dtype is not (FLOAT64 if item_size == 8 else FLOAT32):
            return None
        sizes = _sizes_of_one(self._broadcasts[0], given.shape, x.shape, axis)
        outputs: tuple = (out, empty_like(tensors[-1])) if self._has_sum else (out,)
        if sizes is None or not launch(tensors, outputs, params, sizes, numpy_arrays.threads, OWN_THREADS):
            return None
        return (out, NUMPY.convert(outputs[1], dtype)) if is_narrow and self._has_sum else outputs


@lru_cache(maxsize=1024, typed=True)
def _sizes_of_one(name: str, shape: tuple, x_shape: tuple, axis: int | None) -> tuple[int, int, int] | None:
    plan = broadcasting.plan((name,), (shape,), x_shape, axis)
    return None if plan.needs_expanding else plan.sizes


@cache
def operation(activation: Activation, direction: str, quantized: bool = False) -> Operation:
    return Operation(activation, direction, QUANTIZED_TYPES if quantized else FLOAT_TYPES)


def call(entry: Entry, given: Mapping[str, Any], out: Any = None) -> list[Any]:
    """With every tensor and parameter by its name. The outputs are always in a list."""
    tensors, params = (tuple(given[name] for name in names) for names in (entry.inputs, entry.params))
    result = operation(entry.activation, entry.direction, entry.quantized).run(tensors, params, out)
    return list(result) if len(entry.outputs) > 1 else [result]


def library_of(x: Any) -> strides.Library:
    """A library that has not been imported cannot have made x."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        from .torch_tensors import TORCH

        return TORCH
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        from .cupy_arrays import CUPY

        return CUPY
    return NUMPY
