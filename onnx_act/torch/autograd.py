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
    def forward(ctx: Any, x: Tensor, settings: kernels.Settings, in_place: bool, *others: Tensor) -> Tensor:
        ctx.settings = settings
        if in_place:
            with torch.enable_grad():  # a second derivative flows back through the copy
                ctx.save_for_backward(x.clone(), *others)
            ctx.mark_dirty(x)
        else:
            ctx.save_for_backward(x, *others)
        return kernels.run(settings, (x, *others), in_place=in_place)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        tensors = ctx.saved_tensors
        if tensors[0].dtype is not dy.dtype:  # a hook on saved tensors may hand back another type
            count = len(kernels.KNOWN[ctx.settings.key].elements)
            tensors = (*(tensor.to(dy.dtype) for tensor in tensors[:count]), *tensors[count:])
        if torch.is_grad_enabled() or not _suit_backward_kernel(dy, tensors):
            dx, *others = stock.gradients(ctx.settings, tensors, dy)
        else:
            dx, *others = kernels.run(ctx.settings, tensors, dy)
        return dx, None, None, *others


def _suit_backward_kernel(dy: Tensor, tensors: tuple) -> bool:
    if torch.compiler.is_compiling():  # compiled autograd traces the backward pass of an eager forward pass
        return False
    return suits_kernels(dy, *tensors) and tensors[0].is_cpu == dy.is_cpu


# `Function.apply` first looks for `torch.func` transforms, which the caller has already ruled out.
saving_input = super(Function, SavingInput).apply
