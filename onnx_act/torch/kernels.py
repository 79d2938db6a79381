"""One forward or backward pass on tensors.

A kernel leaves the caches cold, and each PyTorch call from Python then costs several microseconds. So the usual
tensors go to the kernel by their addresses, with as few calls as can be.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import channels_last, empty_like, get_num_threads

from onnx_act_kernels.dtypes import FLOAT_TYPES

from ..arrays import strides
from ..arrays.torch_tensors import OPENMP, TORCH
from ..build import host
from ..definitions.activation import Activation, Entry
from ..definitions.catalogue import ACTIVATIONS

Tensor = Any
DTYPES = {getattr(torch, name): name for name in FLOAT_TYPES}
CHANNEL_AXIS = 1
KNOWN: dict[str, Activation] = dict(ACTIVATIONS)
"""By a key, since a registered operator's arguments can hold text but no objects."""


def key_of(activation: Activation) -> str:
    key = activation.op_type if activation.user_graph else activation.name
    KNOWN[key] = activation
    return key


class Settings(NamedTuple):
    """All of a call but its tensors."""

    key: str
    params: Sequence[float] = ()
    axis: int | None = None
    """Of one-dimensional broadcast inputs. With None, they broadcast against the trailing axes."""


@cache
def _prepared(key: str, direction: str, dtype: Any) -> tuple:
    entry = Entry(KNOWN[key], direction, DTYPES[dtype])
    return entry, len(entry.signature.elements), len(entry.signature.element_outputs), getattr(torch, entry.computing)


def run(
    settings: Settings, tensors: Sequence[Tensor], dy: Tensor | None = None, in_place: bool = False
) -> list[Tensor]:
    """y or, given `dy`, each tensor's gradient. The first has the strides of `torch.empty_like(x)`."""
    x = tensors[0]
    inputs = tensors if dy is None else (dy, *tensors)
    entry, element_count, output_count, computing = _prepared(
        settings.key, "forward" if dy is None else "backward", x.dtype
    )
    outputs = [x if in_place else empty_like(x)]
    sizes = _sizes(x, inputs, element_count, settings.axis, computing)
    if sizes is None:
        return strides.run(TORCH, entry, inputs, tuple(settings.params), settings.axis, outputs[0])
    for _ in range(1, output_count):
        outputs.append(empty_like(x))
    if dy is not None:
        outputs += map(empty_like, inputs[element_count:])
    sources, targets = tuple(map(_address, inputs)), tuple(map(_address, outputs))
    host.launcher(entry)(sources, targets, tuple(settings.params), sizes, get_num_threads(), OPENMP)
    return outputs


_address = torch.Tensor.data_ptr


def _sizes(x: Tensor, inputs: Sequence[Tensor], element_count: int, axis: int | None, computing: Any) -> tuple | None:
    """Outer, channels and inner, if the tensors can go to the CPU kernel as they are."""
    n = x.numel()
    if not (n and x.is_cpu and (x.is_contiguous() or x.is_contiguous(memory_format=channels_last))):
        return None
    for other in inputs[:element_count]:
        if other is not x and (other.stride() != x.stride() or other.shape != x.shape or other.dtype is not x.dtype):
            return None
    if len(inputs) == element_count:
        return 1, 1, n
    channels = inputs[-1].numel()
    for weight in inputs[element_count:]:
        if weight.dtype is not computing or weight.numel() != channels or not weight.is_contiguous():
            return None
        if not _lies_on_channels(weight, x, axis):
            return None
    inner = x.stride(CHANNEL_AXIS) if channels > 1 else n
    return n // (channels * inner), channels, inner


def _lies_on_channels(weight: Tensor, x: Tensor, axis: int | None) -> bool:
    """Whether it has one value, or one for each index of axis 1."""
    if weight.ndim > (x.ndim if axis is None else 1):
        return False
    if weight.numel() == 1:
        return True
    if axis is not None:
        return axis == CHANNEL_AXIS and x.ndim > 1 and weight.numel() == x.shape[CHANNEL_AXIS]
    return 1 < x.ndim <= weight.ndim + 1 and weight.numel() == weight.shape[1 - x.ndim] == x.shape[CHANNEL_AXIS]
