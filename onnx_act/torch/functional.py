"""The activations as differentiable functions, with the arguments of `torch.nn.functional`.

TorchScript cannot compile our kernels' path, and skips whatever follows a return under `is_scripting()`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..definitions.catalogue import SELU_ALPHA, SELU_GAMMA
from . import stock
from .calls import apply
from .kernels import CHANNEL_AXIS, Settings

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
    return apply(Settings("prelu", axis=CHANNEL_AXIS), input, weight, autocast=True)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if torch.jit.is_scripting():
        return functional.elu(input, alpha, inplace)
    return apply(Settings("elu", (alpha,)), input, in_place=inplace)


def selu(input: Tensor, inplace: bool = False, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    if torch.jit.is_scripting():
        return stock.selu(input, alpha, gamma, inplace)
    return apply(Settings("selu", (alpha, gamma)), input, in_place=inplace)


def clip(input: Tensor, min: float = 0.0, max: float = 6.0) -> Tensor:
    if torch.jit.is_scripting():
        return torch.clamp(input, min, max)
    return apply(Settings("clip", (min, max)), input)


def thresholded_relu(input: Tensor, alpha: float = 1.0) -> Tensor:
    if torch.jit.is_scripting():
        return torch.where(input > alpha, input, 0.0)
    return apply(Settings("thresholded_relu", (alpha,)), input)


def shrink(input: Tensor, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    """With no bias it is `hardshrink`, and with a bias of λ `softshrink`."""
    if torch.jit.is_scripting():
        return stock.shrink(input, lambd, bias)
    return apply(Settings("shrink", (lambd, bias)), input)


def hard_sigmoid(input: Tensor, alpha: float = 0.2, beta: float = 0.5, inplace: bool = False) -> Tensor:
    """The default α is ONNX's 0.2, and not PyTorch's 1/6."""
    if torch.jit.is_scripting():
        return stock.hard_sigmoid(input, alpha, beta, inplace)
    return apply(Settings("hard_sigmoid", (alpha, beta)), input, in_place=inplace)


def hard_swish(input: Tensor, inplace: bool = False) -> Tensor:
    if torch.jit.is_scripting():
        return functional.hardswish(input, inplace)
    return apply(Settings("hard_swish"), input, in_place=inplace)


def softsign(input: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return functional.softsign(input)
    return apply(Settings("softsign"), input)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if torch.jit.is_scripting():
        return functional.celu(input, alpha, inplace)
    return apply(Settings("celu", (alpha,)), input, in_place=inplace)


def sigmoid(input: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return torch.sigmoid(input)
    return apply(Settings("sigmoid"), input)


def tanh(input: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return torch.tanh(input)
    return apply(Settings("tanh"), input)


def softplus(input: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return functional.softplus(input)
    return apply(Settings("softplus"), input)


def silu(input: Tensor, inplace: bool = False, alpha: float = 1.0) -> Tensor:
    if torch.jit.is_scripting():
        return stock.silu(input, alpha, inplace)
    return apply(Settings("silu", (alpha,)), input, in_place=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    if torch.jit.is_scripting():
        return functional.mish(input, inplace)
    return apply(Settings("mish"), input, in_place=inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return gelu_tanh(input)
    if torch.jit.is_scripting():
        return functional.gelu(input, approximate=approximate)
    if approximate != "none":
        return functional.gelu(input, approximate=approximate)  # for PyTorch's own error
    return apply(Settings("gelu"), input)


def gelu_tanh(input: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return functional.gelu(input, approximate="tanh")
    return apply(Settings("gelu_tanh"), input)


def snake(input: Tensor, alpha: Tensor) -> Tensor:
    """`alpha` holds one value, or one for each channel on axis 1."""
    if torch.jit.is_scripting():
        return stock.snake(input, alpha.reshape([-1] + [1] * (input.ndim - 2)))
    return apply(Settings("snake", axis=CHANNEL_AXIS), input, alpha)


def swiglu(input: Tensor, value: Tensor, alpha: float = 1.0) -> Tensor:
    if torch.jit.is_scripting():
        return stock.silu(input, alpha) * value
    return apply(Settings("swiglu", (alpha,)), input, value)


def geglu(input: Tensor, value: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return functional.gelu(input) * value
    return apply(Settings("geglu"), input, value)
