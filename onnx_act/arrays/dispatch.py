"""Sends a call to the library that its arrays belong to, with a short way for the usual NumPy case."""

import sys
from collections.abc import Mapping
from functools import cache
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
        self._is_plain = not signature.broadcasts and len(signature.outputs) == 1
        self._launchers: dict[np.dtype, Launcher] = {}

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
                elif (outputs := self._run_usual(launch, tensors, params, result, axis)) is not None:
                    return outputs
            except TypeError:
                pass  # the long way names the cause
        x = tensors[self._signature.elements.index("x")]
        library = library_of(x)
        x = library.array("x", x)
        entry = self._entry(library.dtype(x))
        outputs = strides.run(library, entry, tensors, params, axis if self._signature.broadcasts else None, out)
        if library is NUMPY:
            self._launchers[x.dtype] = host.launcher(entry)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _entry(self, dtype: str) -> Entry:
        if dtype not in self._dtypes:
            raise InputTypeError(f"{self._activation.name} takes arrays of {', '.join(self._dtypes)}, not {dtype}")
        return Entry(self._activation, self._direction, dtype)

    def _run_usual(self, launch: Launcher, tensors: tuple, params: tuple, out: Any, axis: int | None) -> Any:
        """For several outputs, or for one broadcast input. None if the arrays need the long way."""
        names, x = self._signature.broadcasts, tensors[0]
        if not names:
            outputs = (out, *(empty_like(x) for _ in self._signature.element_outputs[1:]))
            return outputs if launch(tensors, outputs, params, None, numpy_arrays.threads, OWN_THREADS) else None
        given = values = tensors[-1]
        if len(names) > 1 or len(self._signature.element_outputs) > 1 or type(given) is not ndarray:
            return None
        if given.dtype is x.dtype and x.itemsize == 2:
            values = given.astype(FLOAT32)
            tensors = (*tensors[:-1], values)
        elif given.dtype is not (FLOAT64 if x.itemsize == 8 else FLOAT32):
            return None
        plan = broadcasting.plan(names, (given.shape,), x.shape, axis)
        outputs = (out, empty_like(values)) if self._signature.summed_outputs else (out,)
        if plan.needs_expanding or not launch(tensors, outputs, params, plan.sizes, numpy_arrays.threads, OWN_THREADS):
            return None
        if len(outputs) == 1:
            return out
        return outputs if values is given else (out, NUMPY.convert(outputs[1], given.dtype))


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
