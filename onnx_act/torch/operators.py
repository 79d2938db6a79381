"""The kernels as registered operators, which `torch.compile` can trace. The last arguments are a `Settings`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import kernels, stock
from .kernels import Settings


@torch.library.custom_op("onnx_act::forward", mutates_args=())
def forward(tensors: Sequence[Tensor], key: str, params: Sequence[float], axis: int | None) -> Tensor:
    return kernels.run(Settings(key, params, axis), tensors)[0]


@torch.library.custom_op("onnx_act::backward", mutates_args=())
def backward(
    dy: Tensor, tensors: Sequence[Tensor], key: str, params: Sequence[float], axis: int | None
) -> list[Tensor]:
    x = tensors[0]
    torch._check((dy.shape, dy.dtype, dy.device) == (x.shape, x.dtype, x.device), lambda: "dy does not match x")
    dx, *others = kernels.run(Settings(key, params, axis), tensors, dy)
    promised = _empty_gradients(dy, tensors, key)[1:]
    return [
        dx,
        *(
            each if each.stride() == like.stride() else like.copy_(each)
            for each, like in zip(others, promised, strict=True)
        ),
    ]


@forward.register_fake
def _empty_output(tensors: Sequence[Tensor], *settings: Any) -> Tensor:
    return torch.empty_like(tensors[0])


@backward.register_fake
def _empty_gradients(dy: Tensor, tensors: Sequence[Tensor], key: str, *settings: Any) -> list[Tensor]:
    count = len(kernels.KNOWN[key].elements)
    gradients = [torch.empty_like(tensors[0]) for _ in range(count)]
    return gradients + [weight.new_empty(weight.shape) for weight in tensors[count:]]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.settings = Settings(*inputs[1:])


def _gradients(ctx: Any, dy: Tensor) -> tuple:
    if torch.is_grad_enabled():
        gradients = stock.gradients(ctx.settings, ctx.saved_tensors, dy)
    else:
        gradients = backward(dy, list(ctx.saved_tensors), *ctx.settings)
    return list(gradients), None, None if ctx.settings.params else [], None


forward.register_autograd(_gradients, setup_context=_save)
