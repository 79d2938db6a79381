"""The activations as differentiable functions, with the arguments of `torch.nn.functional`.

TorchScript cannot compile our kernels' path, and skips whatever follows a return under `is_scripting()`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from onnx_act_kernels.errors import InputError

from ..definitions.catalogue import SELU_ALPHA, SELU_GAMMA
from . import eligibility, kernels, operators, stock
from .autograd import saving_input

# PyTorch's ReLU and LeakyReLU already run as fast as a copy, so a kernel behind Python's autograd gains nothing.
relu = functional.relu


def leaky_relu(input: Tensor, negative_slope: float = 0.1, inplace: bool = False) -> Tensor:
    """The default slope is this package's 0.1, and not PyTorch's 0.01."""
    if inplace and negative_slope < 0:  # PyTorch's takes its gradient from the output, which has lost the sign
        return input.copy_(functional.leaky_relu(input.clone(), negative_slope))
    return functional.leaky_relu(input, negative_slope, inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`weight` holds one slope, or one for each channel on axis 1."""
    if torch.jit.is_scripting():
        return functional.prelu(input, weight)
    return apply("prelu", input, weight, params=(), in_place=False)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if torch.jit.is_scripting():
        return functional.elu(input, alpha, inplace)
    return apply("elu", input, weight=None, params=(alpha,), in_place=inplace)


def selu(input: Tensor, inplace: bool = False, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    if torch.jit.is_scripting():
        return stock.selu(input, alpha, gamma, inplace)
    return apply("selu", input, weight=None, params=(alpha, gamma), in_place=inplace)


def apply(name: str, x: Tensor, weight: Tensor | None, params: tuple[float, ...], in_place: bool) -> Tensor:
    """Any activation of the catalogue, by name."""
    compiling = torch.compiler.is_compiling()
    if compiling:
        served = eligibility.suits_registered_operators(x, weight)
    else:
        served = eligibility.suits_kernels(x, weight) and (not in_place or eligibility.can_overwrite(x))
    if not served:
        return stock.apply(name, x, weight, params, in_place)
    if weight is not None:
        x = _prepared_for_prelu(x, weight)
        weight = weight.reshape(()) if not x.ndim else weight
    if compiling:
        y = operators.forward(x.clone() if in_place else x, weight, name, params)
        return x.copy_(y) if in_place else y
    if torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad)):
        return saving_input(x, weight, name, params, in_place)
    if in_place:
        torch.autograd.graph.increment_version(x)
    return kernels.run(name, x, None, weight, params, in_place)


class _UnfitWeightError(InputError, RuntimeError):
    """Also a RuntimeError, which is what PyTorch raises."""


def _prepared_for_prelu(x: Tensor, weight: Tensor) -> Tensor:
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or (weight.numel() != 1 and weight.numel() != channels):
        raise _UnfitWeightError(f"a weight of shape {tuple(weight.shape)} does not fit {channels} channels on axis 1")
    if weight.device != x.device:
        raise _UnfitWeightError(f"the weight is on {weight.device}, but the input is on {x.device}")
    device = "cpu" if x.is_cpu else "cuda"
    # PyTorch's PReLU follows autocast too. Our weight stays in float32.
    return (
        x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) and x.dtype != torch.float64 else x
    )
