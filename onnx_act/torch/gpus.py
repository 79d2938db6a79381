"""Decides whether a call on a GPU can go to our kernels, and whether it gains by that."""

import warnings
from typing import Any

import torch

from ..cuda import launcher
from ..definitions.activation import Entry
from . import kernels

Tensor = Any
FEWEST_ELEMENTS = 1 << 23
"""Below this the host limits the speed, and PyTorch's few operators cost it less than one kernel behind Python."""
MANY_OPERATORS = ("snake",)
"""In PyTorch, these take so many launches that our kernel gains at any size. So does a user's own activation."""


def serves(settings: kernels.Settings, x: Tensor, compiling: bool) -> bool:
    key = settings.key
    has_many_operators = key in MANY_OPERATORS or kernels.KNOWN[key].user_graph is not None
    if not compiling and not has_many_operators and x.numel() < FEWEST_ELEMENTS:
        return False
    return _can_run(key, x.dtype, x.device.index)


@torch.compiler.assume_constant_result
def _can_run(key: str, dtype: Any, gpu: int) -> bool:
    if torch.version.hip:
        return False
    obstacle = launcher.obstacle(Entry(kernels.KNOWN[key], "forward", kernels.DTYPES[dtype]), gpu)
    if obstacle:
        warnings.warn(f"onnx-act leaves this GPU to PyTorch's operators: {obstacle}", stacklevel=1)
    return obstacle is None
