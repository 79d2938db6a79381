"""NumPy arrays on the host kernels."""

import operator
from functools import cache
from typing import Any

import numpy as np

from onnx_act_kernels import processors
from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError, InputTypeError

from ..build import host
from ..definitions.activation import Entry
from .strides import Array, Library

MAX_THREADS = 256
OWN_THREADS = 0
"""In place of the address of OpenMP's entry point."""
threads = min(processors.usable(), MAX_THREADS)


def set_num_threads(count: int) -> None:
    """Set how many threads a large array may use. Results do not depend on it."""
    global threads
    if not hasattr(count, "__index__") or not 1 <= operator.index(count) <= MAX_THREADS:
        raise InputError(f"the thread count must be a whole number from 1 to {MAX_THREADS}, not {count!r}")
    threads = operator.index(count)


def get_num_threads() -> int:
    """At first, the number of processors that this process may use, within its CPU quota."""
    return threads


@cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy spends microseconds on this


class NumPy(Library):
    xp: Any = np

    def array(self, name: str, value: Any, x: Array = None) -> Array:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise InputTypeError(f"{name} is not an array in host memory: {error}") from None
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def broadcast_input(self, name: str, value: Any, x: Array) -> Array:
        array = self.array(name, value, x)
        if hasattr(value, "dtype") and _name(array.dtype) in FLOAT_TYPES:
            return array
        if array.dtype.kind not in "iuf":
            raise InputTypeError(f"the {name} must hold real numbers, not {array.dtype if array.ndim else repr(value)}")
        return self.convert(array, "float64" if x.itemsize == 8 else "float32")

    def dtype(self, array: Array) -> str:
        return _name(array.dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return array.strides

    def is_dense(self, array: Array) -> bool:
        flags = array.flags
        return flags.c_contiguous and flags.aligned

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def empty(self, shape: tuple[int, ...], dtype: str, x: Array) -> Array:
        return self.xp.empty(shape, dtype)

    def convert(self, array: Array, dtype: Any, shape: tuple[int, ...] | None = None) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return (self.xp.broadcast_to(array, shape) if shape else array).astype(dtype, order="C")

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return array.sum(axes, np.longdouble if self.xp is np else float, keepdims=True).astype(float)

    def launch(self, entry: Entry, inputs: tuple, outputs: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        launch = host.launcher(entry)
        # It declines a subclass, or an equal type that is another object. An address is slower to get.
        if not launch(inputs, outputs, params, sizes, threads, OWN_THREADS):
            launch(
                tuple(map(self.address, inputs)), tuple(map(self.address, outputs)), params, sizes, threads, OWN_THREADS
            )

    def may_overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)

    def overlaps(self, a: Array, b: Array) -> bool:
        return bool(self.xp.shares_memory(a, b))

    def check_writable(self, out: Any, x: Array) -> None:
        if not isinstance(out, np.ndarray):
            raise InputTypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise InputError("out is read-only")


NUMPY = NumPy()
