"""One forward or backward pass on tensors. PReLU's weight lies along axis 1, as in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import layouts, native
from ..catalogue import FLOAT_TYPES, Entry, entries
from .tensors import OPENMP, TORCH

Tensor = Any
DTYPES = {getattr(torch, name) for name in FLOAT_TYPES}
ENTRIES = {(e.activation.name, e.backward, getattr(torch, e.dtype)): e for e in entries(dtypes=FLOAT_TYPES)}


def run(name: str, x: Tensor, dy: Tensor | None, weight: Tensor | None, params: Sequence[float], in_place: bool = False) -> Any:
    """The result has the strides of `torch.empty_like(x)`."""
    entry, out = ENTRIES[name, dy is not None, x.dtype], x if in_place else torch.empty_like(x)
    axis = 1 if weight is not None and x.ndim > 1 else None
    if x.is_contiguous() and (dy is None or dy.is_contiguous()):
        return layouts.run_dense(TORCH, entry, x, dy, out, tuple(params), weight, axis)
    return layouts.run(TORCH, entry, x, dy, out, tuple(params), weight, axis)


def can_mask(x: Tensor) -> bool:
    return x.is_cpu and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))


def forward_masked(name: str, x: Tensor, params: Sequence[float], in_place: bool) -> tuple[Tensor, Tensor]:
    """y, and one bit per element in the order of x's memory."""
    y, mask = x if in_place else torch.empty_like(x), torch.empty((x.numel() + 31) // 32, dtype=torch.int32, device="cpu")
    _launch_masked(ENTRIES[name, False, x.dtype], x.data_ptr(), None, y, mask, params)
    return y, mask


def backward_masked(name: str, dy: Tensor, mask: Tensor, strides: tuple[int, ...], params: Sequence[float]) -> Tensor:
    dx = dy.new_empty_strided(dy.shape, strides)
    source = dy if dy.stride() == strides else dx.copy_(dy)
    _launch_masked(ENTRIES[name, True, dy.dtype], None, source.data_ptr(), dx, mask, params)
    return dx


def _launch_masked(entry: Entry, x: int | None, dy: int | None, out: Tensor, mask: Tensor, params: Sequence[float]) -> None:
    native.kernel(entry)(x, dy, None, out.data_ptr(), mask.data_ptr(), 1, 1, out.numel(), torch.get_num_threads(), OPENMP, *params)
