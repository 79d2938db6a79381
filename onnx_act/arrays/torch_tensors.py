"""PyTorch tensors on our kernels, without autograd."""

import ctypes
from typing import Any

import numpy as np
import torch

from onnx_act_kernels.errors import InputError, InputTypeError

from ..build import host
from ..definitions.activation import Entry
from .gpu_calls import GpuLibrary
from .numpy_arrays import NUMPY, OWN_THREADS
from .strides import Array

_NAMES = {value: str(value).removeprefix("torch.") for value in vars(torch).values() if type(value) is torch.dtype}


def _openmp_address() -> int:
    """On PyTorch's own OpenMP threads, ours and theirs never compete for the cores."""
    entry_point = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry_point is None:
        return OWN_THREADS
    address = ctypes.cast(entry_point, ctypes.c_void_p).value
    assert address is not None
    return address


OPENMP = _openmp_address()


class Torch(GpuLibrary):
    # Methods around these would add a tenth to a small call on a GPU.
    address, empty_like = staticmethod(torch.Tensor.data_ptr), staticmethod(torch.empty_like)

    def array(self, name: str, value: Any, x: Array = None) -> Array:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            raise InputTypeError(f"{name} must be a dense tensor, not {type(value).__name__}")
        if not (value.is_cpu or value.is_cuda):
            raise InputError(f"{name} is on {value.device}, but the kernels are for the CPU and CUDA")
        if value.is_cuda and torch.version.hip:
            raise InputError(f"{name} is on an AMD GPU, but the kernels are for the CPU and NVIDIA's GPUs")
        if x is not None and value.get_device() != x.get_device():
            raise InputError(f"{name} is on {value.device}, but x is on {x.device}")
        return value.resolve_neg() if value.is_neg() else value

    def broadcast_input(self, name: str, value: Any, x: Array) -> Array:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return self.array(name, value, x).detach()
        host = NUMPY.broadcast_input(name, value, x)
        if not host.ndim:  # filling needs no copy from the host, which graph capture forbids
            return x.new_full((), float(host), dtype=getattr(torch, host.dtype.name))
        return torch.tensor(host, device=x.device)

    def dtype(self, array: Array) -> str:
        return _NAMES[array.dtype]

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride * array.itemsize for stride in array.stride())

    def is_dense(self, array: Array) -> bool:
        return array.is_contiguous()

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.detach().permute(order)

    def empty(self, shape: tuple[int, ...], dtype: str, x: Array) -> Array:
        return x.new_empty(shape, dtype=getattr(torch, dtype))

    def convert(self, array: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        return self.empty(shape or array.shape, dtype, array).copy_(array.detach())

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        return array.sum(axes, keepdim=True, dtype=torch.float64)

    def layout(self, array: Array) -> tuple:
        return array.dtype, array.shape, array.stride(), array.device, array.is_neg()

    def gpu_of(self, array: Any) -> int | None:
        is_on_nvidia = isinstance(array, torch.Tensor) and array.is_cuda and not torch.version.hip
        return array.get_device() if is_on_nvidia and array.layout == torch.strided and not array.is_neg() else None

    def stream(self, gpu: int) -> int:
        return torch._C._cuda_getCurrentRawStream(gpu)  # the public way builds an object, at several microseconds

    def note_writing(self, array: Array) -> None:
        torch._C._increment_version((array,))  # so that autograd notices, if it saved this tensor

    def launch(self, entry: Entry, inputs: tuple, outputs: tuple, sizes: tuple[int, int, int], params: tuple) -> None:
        if not outputs[0].is_cpu:
            self.launch_on_gpu(entry, (*inputs, *outputs), sizes, params)
            return
        sources, targets = tuple(map(self.address, inputs)), tuple(map(self.address, outputs))
        host.launcher(entry)(sources, targets, params, sizes, torch.get_num_threads(), OPENMP)

    def check_writable(self, out: Any, x: Array) -> None:
        if self.array("out", out, x) is not out:
            raise InputError("out is a negated view, which cannot be written")
        self.note_writing(out)


TORCH = Torch()


def from_numpy(array: np.ndarray) -> Any:
    """The same memory as a tensor. PyTorch's own conversions lack bfloat16."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(_NAMES[tensor.dtype])
