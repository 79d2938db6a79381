"""The kernels as registered operators, which `torch.compile` can trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import kernels, stock


@torch.library.custom_op("onnx_act::forward", mutates_args=())
def forward(x: Tensor, weight: Tensor | None, name: str, params: Sequence[float]) -> Tensor:
    return kernels.run(name, x, None, weight, params)


@torch.library.custom_op("onnx_act::backward", mutates_args=())
def backward(dy: Tensor, x: Tensor, weight: Tensor | None, name: str, params: Sequence[float]) -> tuple[Tensor, Tensor]:
    """dx and dweight, which is empty if there is no weight."""
    torch._check((dy.shape, dy.dtype, dy.device) == (x.shape, x.dtype, x.device), lambda: "dy does not match x")
    result = kernels.run(name, x, dy, weight, params)
    return (result, x.new_empty(0)) if weight is None else (result[0], result[1].contiguous())


@forward.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)


@backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


def _gradients(ctx: Any, dy: Tensor) -> tuple:
    (x, weight), (name, params) = ctx.saved_tensors, ctx.settings
    dx, dweight = (
        stock.gradients(name, dy, x, weight, params)
        if torch.is_grad_enabled()
        else backward(dy, x, weight, name, params)
    )
    return dx, None if weight is None else dweight, None, None


forward.register_autograd(_gradients, setup_context=_save)
