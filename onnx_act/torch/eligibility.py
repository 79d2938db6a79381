"""Decides whether a call can go to our kernels. If not, PyTorch's own operator serves it.

A kernel reads and writes memory behind PyTorch's back, so whatever records or changes operators would miss it.
"""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from . import kernels

Tensor = Any
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def suits_kernels(*tensors: Tensor) -> bool:
    """In eager mode."""
    if _is_transformed() or _is_watched():
        return False
    return all(map(_is_plain_memory, tensors))


def suits_registered_operators(*tensors: Tensor) -> bool:
    """Under `torch.compile`. An exported program must run without this package, so it never holds our operators."""
    if torch.compiler.is_exporting() or _is_transformed():
        return False
    return all(_is_ordinary(tensor) for tensor in tensors)


def can_overwrite(x: Tensor) -> bool:
    """Whether our kernel may work in place. PyTorch refuses some tensors, and it does so before it writes."""
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if 0 in x.stride():  # expanded
        return False
    if not (x.requires_grad and torch.is_grad_enabled()):
        return True
    if x.is_leaf:
        return False
    if x._base is not None:
        is_usual_view = torch._C._autograd._get_creation_meta(x) == torch._C._autograd.CreationMeta.DEFAULT
        if x._base.is_leaf or not is_usual_view:
            return False
    # We would save a copy of the input where PyTorch saves the output, and hooks on saved tensors could tell.
    also_while_tracing = False
    return torch._C._autograd._top_saved_tensors_default_hooks(also_while_tracing) is None


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in kernels.DTYPES
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _is_plain_memory(tensor: Tensor) -> bool:
    """A batched tensor has no storage, a negated view has a lazy sign, and a tensor of known zeros has no data."""
    return (
        _is_ordinary(tensor) and torch._C._has_storage(tensor) and not tensor.is_neg() and not tensor._is_zerotensor()
    )


def _is_transformed() -> bool:
    """By `torch.func`, or by forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_watched() -> bool:
    """By `torch.jit.trace`, or by a mode such as that of `make_fx` or the FLOP counter."""
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        return True
    if not torch._C._is_torch_function_mode_enabled():
        return False
    # A default device is a mode too, but it concerns only the functions that make new tensors.
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())
