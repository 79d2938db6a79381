"""The activations as differentiable functions, with the arguments of `torch.nn.functional`."""

from typing import Any

import torch
from torch.autograd import forward_ad

from onnx_act_kernels.errors import InputError

from ..catalogue import ACTIVATIONS, SELU_ALPHA, SELU_GAMMA
from . import kernels, operators, stock
from .autograd import is_plain, saving_input, saving_signs

Tensor = Any


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return apply("relu", input, None, (), inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.1, inplace: bool = False) -> Tensor:
    """The default slope is this package's 0.1, and not PyTorch's 0.01."""
    return apply("leaky_relu", input, None, (negative_slope,), inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`weight` holds one slope, or one for each channel on axis 1."""
    return apply("prelu", input, weight, (), False)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return apply("elu", input, None, (alpha,), inplace)


def selu(input: Tensor, inplace: bool = False, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return apply("selu", input, None, (alpha, gamma), inplace)


def apply(name: str, x: Tensor, weight: Tensor | None, params: tuple[float, ...], in_place: bool) -> Tensor:
    """Any activation of the catalogue, by name."""
    compiling = torch.compiler.is_compiling()
    if not _suits_kernels(x, compiling) or (weight is not None and not _suits_kernels(weight, compiling)):
        y = stock.apply(name, x.clone() if in_place else x, weight, params)
        return x.copy_(y) if in_place and not _is_exporting() else y
    if weight is not None:
        x = _prepared_for_prelu(x, weight)
        weight = weight.reshape(()) if not x.ndim else weight
    if compiling:
        y = operators.forward(x.clone() if in_place else x, weight, name, params)
        return x.copy_(y) if in_place else y

    if not (torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))):
        if in_place:
            torch.autograd.graph.increment_version(x)
        return kernels.run(name, x, None, weight, params, in_place)
    if in_place and (x if x._base is None else x._base).is_leaf:  # autograd would object only after x is overwritten
        raise RuntimeError("a leaf tensor that requires grad, or a view of one, is being used in an in-place operation")
    signs_suffice = weight is None and not ACTIVATIONS[name].exponential
    if signs_suffice and (kernels.is_dense_on_cpu(x) or not params or (in_place and params[0] >= 0)):
        return saving_signs(x, name, params, in_place)
    return saving_input(x, weight, x.clone() if in_place else None, name, params)


def _is_exporting() -> bool:
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())


def _suits_kernels(x: Tensor, compiling: bool) -> bool:
    """Otherwise PyTorch's own operators take over: in an export, under `torch.func`, on other devices and types."""
    if compiling:
        usable = not torch.compiler.is_exporting()
    else:
        transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        usable = is_plain(x) and not transformed and not torch._C._is_tracing()
    return (
        usable
        and x.dtype in kernels.DTYPES
        and (x.is_cpu or x.is_cuda)
        and x.layout == torch.strided
        and not x.is_nested
    )


def _prepared_for_prelu(x: Tensor, weight: Tensor) -> Tensor:
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or (weight.numel() != 1 and weight.numel() != channels):
        raise InputError(f"a weight of shape {tuple(weight.shape)} does not fit {channels} channels on axis 1")
    if weight.device != x.device:
        raise InputError(f"the weight is on {weight.device}, but the input is on {x.device}")
    device = "cpu" if x.is_cpu else "cuda"
    # PyTorch's PReLU follows autocast too. Our weight stays in float32.
    return (
        x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) and x.dtype != torch.float64 else x
    )
