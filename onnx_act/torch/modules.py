"""The activations as layers. One that PyTorch has is a subclass of that, with the same settings and `state_dict`."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..definitions.catalogue import INITIAL_SLOPE, SELU_ALPHA, SELU_GAMMA
from . import functional

ReLU = nn.ReLU


class LeakyReLU(nn.LeakyReLU):
    """The default slope is this package's 0.1, and not PyTorch's 0.01."""

    def __init__(self, negative_slope: float = 0.1, inplace: bool = False) -> None:
        super().__init__(negative_slope, inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(nn.PReLU):
    """A new slope starts at this package's 0.1, and not PyTorch's 0.25."""

    def __init__(
        self, num_parameters: int = 1, init: float = INITIAL_SLOPE, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(num_parameters, init, device, dtype)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.prelu(input, self.weight)


class ELU(nn.ELU):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha, inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


class SELU(nn.SELU):
    __constants__ = ("inplace", "alpha", "gamma")
    alpha, gamma = SELU_ALPHA, SELU_GAMMA  # for converted layers, which had no such settings

    def __init__(self, inplace: bool = False, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> None:
        super().__init__(inplace)
        _mark_as_leaf(self)
        self.alpha, self.gamma = alpha, gamma

    def forward(self, input: Tensor) -> Tensor:
        return functional.selu(input, self.inplace, alpha=self.alpha, gamma=self.gamma)


class Hardsigmoid(nn.Hardsigmoid):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.hard_sigmoid(input, alpha=1 / 6, beta=0.5, inplace=self.inplace)


class Hardswish(nn.Hardswish):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.hard_swish(input, self.inplace)


class Softsign(nn.Softsign):
    def __init__(self) -> None:
        super().__init__()
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.softsign(input)


class CELU(nn.CELU):
    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha, inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.celu(input, self.alpha, self.inplace)


class Sigmoid(nn.Sigmoid):
    def __init__(self) -> None:
        super().__init__()
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.sigmoid(input)


class Tanh(nn.Tanh):
    def __init__(self) -> None:
        super().__init__()
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.tanh(input)


class Softplus(nn.Softplus):
    """With other settings than the defaults, it runs PyTorch's operator."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(beta, threshold)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        if self.beta != 1.0 or self.threshold != 20.0:
            return nn.functional.softplus(input, self.beta, self.threshold)
        return functional.softplus(input)


class SiLU(nn.SiLU):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(input, self.inplace)


class Mish(nn.Mish):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.mish(input, self.inplace)


class GELU(nn.GELU):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate)
        _mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, self.approximate)


class Clip(nn.Module):
    def __init__(self, min: float = 0.0, max: float = 6.0) -> None:
        super().__init__()
        self.min, self.max = float(min), float(max)

    def forward(self, input: Tensor) -> Tensor:
        return functional.clip(input, self.min, self.max)


class ThresholdedReLU(nn.Module):
    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = float(alpha)

    def forward(self, input: Tensor) -> Tensor:
        return functional.thresholded_relu(input, self.alpha)


class Shrink(nn.Module):
    def __init__(self, lambd: float = 0.5, bias: float = 0.0) -> None:
        super().__init__()
        self.lambd, self.bias = float(lambd), float(bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.shrink(input, self.lambd, self.bias)


class SwiGLU(nn.Module):
    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = float(alpha)

    def forward(self, input: Tensor, value: Tensor) -> Tensor:
        return functional.swiglu(input, value, self.alpha)


class GeGLU(nn.Module):
    def forward(self, input: Tensor, value: Tensor) -> Tensor:
        return functional.geglu(input, value)


class Snake(nn.Module):
    """With one learnable α, or one for each channel on axis 1."""

    def __init__(self, num_parameters: int = 1, init: float = 1.0, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full((num_parameters,), float(init), device=device, dtype=dtype))

    def forward(self, input: Tensor) -> Tensor:
        return functional.snake(input, self.alpha)


_FASTER = {nn.PReLU: PReLU, nn.ELU: ELU, nn.SELU: SELU}


def convert[Module: nn.Module](model: Module) -> Module:
    """Put the model's PReLU, ELU and SELU layers on our kernels, in place, and return it.

    Each layer stays the same object, so its parameters, hooks and place in an optimiser are kept.
    ReLU and LeakyReLU would gain nothing, and are left alone, as are subclasses of PyTorch's layers.
    """
    for module in model.modules():
        if type(module) in _FASTER:
            module.__class__ = _FASTER[type(module)]
            _mark_as_leaf(module)
    return model


def _mark_as_leaf(layer: nn.Module) -> None:
    """`torch.fx` keeps a layer whole, with its name and hooks, only if the instance says that it is from `torch.nn`."""
    if type(layer).__module__ == __name__:  # it traces through a user's subclass, as for PyTorch's layers
        layer.__module__ = nn.ReLU.__module__


def _register_for_quantization() -> None:
    """Eager quantisation looks a layer up by its exact class, so each of ours needs the row of its base class."""
    mappings = sys.modules.get("torch.ao.quantization.quantization_mappings")  # `import torch` loads it, if it exists
    table = getattr(mappings, "DEFAULT_STATIC_QUANT_MODULE_MAPPINGS", {})
    for layer in (LeakyReLU, Hardswish, *_FASTER.values()):
        if layer.__base__ in table:
            table[layer] = table[layer.__base__]


_register_for_quantization()
