"""Gradients in eager mode, where this costs several times less per call than the registered operators."""

from typing import Any

import torch
from torch.autograd import Function

from . import kernels, stock
from .eligibility import suits_kernels

Tensor = Any


class SavingInput(Function):
    """A gradient taken from the output would lose its digits, so the input is saved: in place, a copy of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, name: str, params: tuple, in_place: bool) -> Tensor:
        ctx.settings = name, params
        if in_place:
            with torch.enable_grad():  # a second derivative flows back through the copy
                ctx.save_for_backward(x.clone(), weight)
            ctx.mark_dirty(x)
        else:
            ctx.save_for_backward(x, weight)
        return kernels.run(name, x, None, weight, params, in_place)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        (x, weight), (name, params) = ctx.saved_tensors, ctx.settings
        if x.dtype is not dy.dtype:  # a hook on saved tensors may hand back another type
            x = x.to(dy.dtype)
        if torch.is_grad_enabled() or not _suit_backward_kernel(dy, x, weight):
            dx, dweight = stock.gradients(name, dy, x, weight, params)
        elif weight is None:
            dx, dweight = kernels.run(name, x, dy, None, params), None
        else:
            dx, dweight = kernels.run(name, x, dy, weight, params)
        return dx, dweight, None, None, None


def _suit_backward_kernel(dy: Tensor, x: Tensor, weight: Tensor | None) -> bool:
    if torch.compiler.is_compiling():  # compiled autograd traces the backward pass of an eager forward pass
        return False
    return suits_kernels(dy, x, weight) and x.is_cpu == dy.is_cpu


# `Function.apply` first looks for `torch.func` transforms, which the caller has already ruled out.
saving_input = super(Function, SavingInput).apply
