"""The activations as layers. Each is a subclass of PyTorch's, with the same settings and `state_dict`."""

from typing import Any, TypeVar

from torch import nn

from ..catalogue import INITIAL_SLOPE, SELU_ALPHA, SELU_GAMMA
from . import functional

Tensor = Any
Module = TypeVar("Module", bound=nn.Module)


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """The default slope is this package's 0.1, and not PyTorch's 0.01."""

    def __init__(self, negative_slope: float = 0.1, inplace: bool = False) -> None:
        super().__init__(negative_slope, inplace)

    def forward(self, input: Tensor) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(nn.PReLU):
    """A new slope starts at this package's 0.1, and not PyTorch's 0.25."""

    def __init__(
        self, num_parameters: int = 1, init: float = INITIAL_SLOPE, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(num_parameters, init, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functional.prelu(input, self.weight)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


class SELU(nn.SELU):
    alpha, gamma = SELU_ALPHA, SELU_GAMMA  # for converted layers, which had no such settings

    def __init__(self, inplace: bool = False, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> None:
        super().__init__(inplace)
        self.alpha, self.gamma = alpha, gamma

    def forward(self, input: Tensor) -> Tensor:
        return functional.selu(input, self.inplace, alpha=self.alpha, gamma=self.gamma)


_OURS = {layer.__base__: layer for layer in (ReLU, LeakyReLU, PReLU, ELU, SELU)}


def convert(model: Module) -> Module:
    """Put the model's activation layers on our kernels, in place, and return it.

    Each layer stays the same object, so its parameters, hooks and place in an optimiser are kept.
    Subclasses of PyTorch's layers are left alone.
    """
    for module in model.modules():
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
    return model
