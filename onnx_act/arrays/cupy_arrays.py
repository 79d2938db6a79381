"""CuPy arrays on the CUDA kernels."""

from functools import partial
from typing import Any

import cupy

from onnx_act_kernels.errors import InputError, InputTypeError

from ..cuda import launcher
from ..definitions.activation import Entry
from .numpy_arrays import NUMPY, NumPy
from .strides import Array, Library


class CuPy(NumPy):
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
        with x.device:  # filling needs no copy from the host, which graph capture forbids
            return cupy.asarray(host) if host.ndim else cupy.full((), host.item(), host.dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous and array.data.ptr % array.itemsize == 0

    def empty(self, shape: tuple[int, ...], dtype: str, x: Array) -> Array:
        with x.device:
            return cupy.empty(shape, dtype)

    def convert(self, array: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        with array.device:
            return super().convert(array, dtype, shape)

    def launch(self, entry: Entry, inputs: tuple, outputs: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        addresses, device = [array.data.ptr for array in (*inputs, *outputs)], outputs[0].data.device_id
        queue = launcher.Queue(device, cupy.cuda.get_current_stream(device).ptr)
        launcher.launch(entry, addresses, sizes, params, queue, partial(self.scratch, outputs[0]))


CUPY = CuPy()
