"""One forward or backward pass on tensors.

A kernel leaves the caches cold, and each PyTorch call from Python then costs several microseconds. So the usual
tensors go to the kernel by their addresses, with as few calls as can be.
"""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import channels_last, empty_like, get_num_threads

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.host import Launcher

from ..arrays import strides
from ..arrays.gpu_calls import GpuCalls
from ..arrays.torch_tensors import OPENMP, TORCH
from ..build import host
from ..definitions import broadcasting
from ..definitions.activation import Activation, Entry
from ..definitions.catalogue import ACTIVATIONS

Tensor = Any
DTYPES = {getattr(torch, name): name for name in FLOAT_TYPES}
CHANNEL_AXIS = 1
_address = torch.Tensor.data_ptr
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


class _Pass:
    """One entry, with what each of its calls would otherwise look up."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.computing = entry, getattr(torch, entry.computing)
        self.element_count, self.has_broadcasts = len(entry.signature.elements), bool(entry.signature.broadcasts)
        self.further_outputs = entry.signature.element_outputs[1:]
        self.on_gpu = GpuCalls(TORCH, entry.activation, entry.direction, [entry.dtype])

    @cached_property
    def launch(self) -> Launcher:
        return host.launcher(self.entry)


@cache
def _pass(key: str, direction: str, dtype: Any) -> _Pass:
    return _Pass(Entry(KNOWN[key], direction, DTYPES[dtype]))


def run(
    settings: Settings, tensors: Sequence[Tensor], dy: Tensor | None = None, in_place: bool = False
) -> list[Tensor]:
    """y or, given `dy`, each tensor's gradient. The first has the strides of `torch.empty_like(x)`."""
    (key, params, axis), x = settings, tensors[0]
    inputs = tensors if dy is None else (dy, *tensors)
    chosen = _pass(key, "forward" if dy is None else "backward", x.dtype)
    if x.is_cuda and (results := chosen.on_gpu.run(inputs, params, x if in_place else None, axis)):
        return results
    outputs = [x if in_place else empty_like(x)]
    sizes = _sizes(chosen, x, inputs, axis)
    if sizes is None:
        return strides.run(TORCH, chosen.entry, inputs, tuple(params), axis, outputs[0])
    for _ in chosen.further_outputs:
        outputs.append(empty_like(x))
    if chosen.has_broadcasts and dy is not None:
        outputs += map(empty_like, inputs[chosen.element_count :])
    sources, targets = tuple(map(_address, inputs)), tuple(map(_address, outputs))
    chosen.launch(sources, targets, tuple(params), sizes, get_num_threads(), OPENMP)
    return outputs


def _sizes(chosen: _Pass, x: Tensor, inputs: Sequence[Tensor], axis: int | None) -> tuple | None:
    """Outer, channels and inner, if the tensors can go to the CPU kernel as they are."""
    n = x.numel()
    if not (n and x.is_cpu and (x.is_contiguous() or x.is_contiguous(memory_format=channels_last))):
        return None
    for other in inputs[: chosen.element_count]:
        if other is not x and (other.stride() != x.stride() or other.shape != x.shape or other.dtype is not x.dtype):
            return None
    if not chosen.has_broadcasts:
        return 1, 1, n
    channels = inputs[-1].numel()
    for weight in inputs[chosen.element_count :]:
        if weight.dtype is not chosen.computing or weight.numel() != channels or not weight.is_contiguous():
            return None
        if not _lies_on_channels(weight.shape, x.shape, axis):
            return None
    inner = x.stride(CHANNEL_AXIS) if channels > 1 else n
    return n // (channels * inner), channels, inner


@lru_cache(maxsize=1024)
def _lies_on_channels(shape: tuple[int, ...], x_shape: tuple[int, ...], axis: int | None) -> bool:
    """Whether a weight has one value, or one for each index of axis 1."""
    aligned = broadcasting.aligned_shape("weight", shape, x_shape, axis)
    return all(size == 1 for at, size in enumerate(aligned) if at != CHANNEL_AXIS)
