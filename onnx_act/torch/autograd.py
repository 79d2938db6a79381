"""Gradients in eager mode, where these cost several times less per call than the registered operators."""

from typing import Any

import torch
from torch.autograd import Function

from . import kernels, stock

Tensor = Any


class SavingInput(Function):
    """A gradient taken from the output would lose its digits, so in place, `original` is a copy of x to save."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, original: Tensor | None, name: str, params: tuple
    ) -> Tensor:
        ctx.settings = name, params
        ctx.save_for_backward(x if original is None else original, weight)
        if original is not None:
            ctx.mark_dirty(x)
        return kernels.run(name, x, None, weight, params, in_place=original is not None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        (x, weight), (name, params) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled() or not is_plain(dy):
            with torch.enable_grad():
                return *stock.gradients(name, dy, x, weight, params), None, None, None
        result = kernels.run(name, x, dy, weight, params)
        return (result, None, None, None, None) if weight is None else (*result, None, None, None)


class SavingSigns(Function):
    """For ReLU and LeakyReLU: one bit per element on the CPU, else the output if that keeps x's sign."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, params: tuple, in_place: bool) -> Tensor:
        if kernels.is_dense_on_cpu(x):
            y, signs = kernels.forward_masked(name, x, params, in_place)
            ctx.settings = name, params, y.stride()
        else:
            y = signs = kernels.run(name, x, None, None, params, in_place)
            ctx.settings = name, params, None
        ctx.save_for_backward(signs)
        if in_place:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        (signs,) = ctx.saved_tensors
        if not is_plain(dy):  # batched or traced: PyTorch's own product with the derivative
            return (
                dy * _through_signs(torch.ones(dy.shape, dtype=dy.dtype, device=signs.device), signs, ctx.settings),
                None,
                None,
                None,
            )
        dx = (
            _Linear.apply(dy, signs.detach(), ctx.settings)
            if torch.is_grad_enabled()
            else _through_signs(dy, signs, ctx.settings)
        )
        return dx, None, None, None


class _Linear(Function):
    """With the signs fixed the gradient is linear in dy, so it is its own derivative."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, signs: Tensor, settings: tuple) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(signs)
        return _through_signs(dy, signs, settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        return _Linear.apply(dy, *ctx.saved_tensors, ctx.settings), None, None


def _through_signs(dy: Tensor, signs: Tensor, settings: tuple) -> Tensor:
    name, params, strides = settings
    if strides is None:
        return kernels.run(name, signs, dy, None, params)
    return kernels.backward_masked(name, dy, signs, strides, params)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is nothing but its memory: no subclass, batch, lazy sign or missing storage."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor) and not tensor.is_neg()


# `Function.apply` first looks for `torch.func` transforms, which the caller has already ruled out.
saving_input, saving_signs = super(Function, SavingInput).apply, super(Function, SavingSigns).apply
