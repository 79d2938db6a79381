"""One forward or backward pass on tensors. PReLU's weight lies along axis 1, as in PyTorch.

A kernel leaves the caches cold, and each PyTorch call from Python then costs several microseconds. So the usual
tensors go to the kernel by their addresses, with as few calls as can be.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import channels_last, empty_like, get_num_threads

from ..arrays import strides
from ..arrays.torch_tensors import OPENMP, TORCH
from ..build import host
from ..definitions.catalogue import FLOAT_TYPES, entries

Tensor = Any
DTYPES = {getattr(torch, name) for name in FLOAT_TYPES}
ENTRIES = {(e.activation.name, e.backward, getattr(torch, e.dtype)): e for e in entries(dtypes=FLOAT_TYPES)}


@cache
def _kernel(name: str, backward: bool, dtype: Any) -> Callable[..., bool]:
    return host.kernel(ENTRIES[name, backward, dtype])


def _is_dense_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and (x.is_contiguous() or x.is_contiguous(memory_format=channels_last))


def run(
    name: str, x: Tensor, dy: Tensor | None, weight: Tensor | None, params: Sequence[float], in_place: bool = False
) -> Any:
    """The result has the strides of `torch.empty_like(x)`."""
    out, backward, n = x if in_place else empty_like(x), dy is not None, x.numel()
    if _is_dense_on_cpu(x) and n and (dy is None or (dy.stride() == x.stride() and dy.shape == x.shape)):
        kernel, source = _kernel(name, backward, x.dtype), None if dy is None else dy.data_ptr()
        if weight is None:
            kernel(x.data_ptr(), source, None, out.data_ptr(), None, 1, 1, n, get_num_threads(), OPENMP, *params)
            return out
        if weight.dtype is (torch.float64 if x.dtype is torch.float64 else torch.float32) and weight.is_contiguous():
            channels, dweight = weight.numel(), empty_like(weight) if backward else None
            inner = x.stride(1) if channels > 1 else n
            arrays = (
                x.data_ptr(),
                source,
                weight.data_ptr(),
                out.data_ptr(),
                None if dweight is None else dweight.data_ptr(),
            )
            kernel(*arrays, n // (channels * inner), channels, inner, get_num_threads(), OPENMP, *params)
            return (out, dweight) if backward else out
    axis = 1 if weight is not None and x.ndim > 1 else None
    return strides.run(TORCH, ENTRIES[name, backward, x.dtype], x, dy, out, tuple(params), weight, axis)
