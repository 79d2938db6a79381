"""The same activations in PyTorch's own operators: for export, for higher derivatives and for other devices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from ..catalogue import SELU_ALPHA, SELU_GAMMA

Tensor = Any


def _selu(x: Tensor, alpha: float, gamma: float) -> Tensor:
    return functional.selu(x) if (alpha, gamma) == (SELU_ALPHA, SELU_GAMMA) else functional.elu(x, alpha) * gamma


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return functional.prelu(x, weight.to(x.dtype))


_ADAPTED: dict[str, Callable[..., Tensor]] = {"selu": _selu, "prelu": _prelu}


def apply(name: str, x: Tensor, weight: Tensor | None, params: Sequence[float]) -> Tensor:
    function = _ADAPTED.get(name) or getattr(functional, name)
    return function(x, *params) if weight is None else function(x, weight)


def gradients(
    name: str, dy: Tensor, x: Tensor, weight: Tensor | None, params: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """dx and dweight as a graph that autograd can differentiate again."""
    inputs = [
        tensor if tensor.requires_grad else tensor.detach().requires_grad_()
        for tensor in (x, weight)
        if tensor is not None
    ]
    y = apply(name, inputs[0], inputs[1] if weight is not None else None, params)
    found = torch.autograd.grad(y, inputs, dy, create_graph=True)
    return found[0], None if weight is None else found[1]
