"""Sends one call to our kernels, through autograd or `torch.compile` if need be, or else to PyTorch's operators."""

import torch
from torch import Tensor

from onnx_act_kernels.errors import InputError

from . import eligibility, gpus, kernels, operators, stock
from .autograd import saving_input
from .kernels import CHANNEL_AXIS, Settings


class _UnfitWeightError(InputError, RuntimeError):
    """Also a RuntimeError, which is what PyTorch raises."""


def apply(settings: Settings, x: Tensor, *others: Tensor, in_place: bool = False, autocast: bool = False) -> Tensor:
    """With `autocast`, x follows it as it does in PyTorch's own operator."""
    compiling = torch.compiler.is_compiling()
    if compiling:
        served = eligibility.suits_registered_operators(x, *others)
    else:
        served = eligibility.suits_kernels(x, *others) and (not in_place or eligibility.can_overwrite(x))
    if served and x.is_cuda:
        served = gpus.serves(settings, x, compiling)
    if not served or (others and not _are_like_x(settings.key, x, others)):
        return stock.apply(settings, (x, *others), in_place)
    if others:
        settings, others = _checked(settings, x, others)
    if autocast:
        x = _autocast(x)
    if compiling:
        y = operators.forward([x.clone() if in_place else x, *others], settings.key, settings.params, settings.axis)
        return x.copy_(y) if in_place else y
    if torch.is_grad_enabled() and (x.requires_grad or any(other.requires_grad for other in others)):
        return saving_input(x, settings, in_place, *others)
    if in_place:
        torch.autograd.graph.increment_version(x)
    return kernels.run(settings, (x, *others), in_place=in_place)[0]


def _are_like_x(key: str, x: Tensor, others: tuple[Tensor, ...]) -> bool:
    """Whether the further element inputs have its shape and type. PyTorch's operators broadcast and promote them."""
    for other in others[: len(kernels.KNOWN[key].elements) - 1]:
        if other.shape != x.shape or other.dtype != x.dtype:
            return False
    return True


def _checked(settings: Settings, x: Tensor, others: tuple[Tensor, ...]) -> tuple[Settings, tuple[Tensor, ...]]:
    for other in others:
        if other.device != x.device:
            raise _UnfitWeightError(f"the weight is on {other.device}, but the input is on {x.device}")
    if settings.axis != CHANNEL_AXIS:
        return settings, others
    count = len(kernels.KNOWN[settings.key].elements) - 1
    channels = x.shape[CHANNEL_AXIS] if x.ndim > 1 else 1
    for weight in others[count:]:
        if weight.ndim > 1 or (weight.numel() != 1 and weight.numel() != channels):
            raise _UnfitWeightError(
                f"a weight of shape {tuple(weight.shape)} does not fit {channels} channels on axis 1"
            )
    if x.ndim > 1:
        return settings, others
    return Settings(settings.key, settings.params), (
        *others[:count],
        *[weight.reshape(()) for weight in others[count:]],
    )


def _autocast(x: Tensor) -> Tensor:
    device = "cpu" if x.is_cpu else "cuda"
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
