"""CuPy arrays on the CUDA kernels."""

from contextlib import AbstractContextManager
from typing import Any

import cupy

from onnx_act_kernels.errors import InputError, InputTypeError

from ..definitions.activation import Entry
from .gpu_calls import GpuLibrary
from .numpy_arrays import NUMPY, NumPy
from .strides import Array, Library


class CuPy(NumPy, GpuLibrary):
    xp = cupy
    may_overlap = Library.may_overlap
    check_writable = Library.check_writable

    def array(self, name: str, value: Any, x: Array = None) -> Array:
        if not isinstance(value, cupy.ndarray):
            raise InputTypeError(f"{name} must be a CuPy array, not {type(value).__name__}")
        if x is not None and value.device != x.device:
            raise InputError(f"{name} is on {value.device}, but x is on {x.device}")
        return value

    def broadcast_input(self, name: str, value: Any, x: Array) -> Array:
        if isinstance(value, cupy.ndarray):
            return super().broadcast_input(name, value, x)
        host = NUMPY.broadcast_input(name, value, x)
        # Filling needs no copy from the host, which graph capture forbids.
        return cupy.asarray(host) if host.ndim else cupy.full((), host.item(), host.dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous and array.data.ptr % array.itemsize == 0

    def empty(self, shape: tuple[int, ...], dtype: str, x: Array) -> Array:
        with x.device:
            return cupy.empty(shape, dtype)

    def empty_like(self, array: Array) -> Array:
        with array.device:
            return cupy.ndarray(array.shape, array.dtype, strides=array.strides, memptr=cupy.cuda.alloc(array.nbytes))

    def on_device_of(self, x: Array) -> AbstractContextManager:
        return x.device

    def layout(self, array: Array) -> tuple:
        memory = array.data
        return array.dtype, array.shape, array.strides, memory.device_id, memory.ptr % array.itemsize

    def gpu_of(self, array: Any) -> int | None:
        return array.data.device_id if isinstance(array, cupy.ndarray) else None

    def stream(self, gpu: int) -> int:
        return cupy.cuda.get_current_stream(gpu).ptr

    def launch(self, entry: Entry, inputs: tuple, outputs: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        self.launch_on_gpu(entry, (*inputs, *outputs), sizes, params)


CUPY = CuPy()
