"""The same activations in PyTorch's own operators, for every call that our kernels do not serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..definitions.catalogue import SELU_ALPHA, SELU_GAMMA


def selu(
    x: Tensor,
    alpha: float,
    gamma: float,
    inplace: bool = False,
    usual_alpha: float = SELU_ALPHA,  # these two are arguments because TorchScript cannot read globals
    usual_gamma: float = SELU_GAMMA,
) -> Tensor:
    if alpha == usual_alpha and gamma == usual_gamma:
        return functional.selu(x, inplace)
    if inplace:
        return x.copy_(functional.elu(x.clone(), alpha) * gamma)
    return functional.elu(x, alpha) * gamma


def apply(name: str, x: Tensor, weight: Tensor | None, params: Sequence[float], in_place: bool) -> Tensor:
    if weight is None:
        function: Callable[..., Tensor] = selu if name == "selu" else getattr(functional, name)
        return function(x, *params, inplace=in_place)
    # Our kernels take a float32 weight beside a 16-bit x. Under `torch.fx`, x is no tensor and its type is unknown.
    if isinstance(x, Tensor) and x.is_floating_point() and weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
    return getattr(functional, name)(x, weight)


def gradients(
    name: str, dy: Tensor, x: Tensor, weight: Tensor | None, params: Sequence[float]
) -> tuple[Tensor, Tensor | None]:
    """dx and dweight. Where gradients are enabled, autograd can differentiate them again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x = _differentiable(x)
        if weight is None:
            y = apply(name, x, None, params, in_place=False)
            return torch.autograd.grad(y, x, dy, create_graph=create_graph)[0], None
        weight = _differentiable(weight)
        y = apply(name, x, weight, params, in_place=False)
        return torch.autograd.grad(y, (x, weight), dy, create_graph=create_graph)


def _differentiable(tensor: Tensor) -> Tensor:
    """A view, so that the hooks on the tensor itself do not see this inner backward pass."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
