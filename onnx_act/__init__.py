"""Fast, validated activations, forward and backward, for ONNX models, NumPy, PyTorch and C."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, when it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from onnx_act_kernels.errors import InputError, MismatchError, MissingToolError, OnnxActError

from .arrays.by_name import backward, forward, quantized
from .arrays.functions import (
    celu,
    celu_backward,
    clip,
    clip_backward,
    elu,
    elu_backward,
    geglu,
    geglu_backward,
    gelu,
    gelu_backward,
    gelu_tanh,
    gelu_tanh_backward,
    hard_sigmoid,
    hard_sigmoid_backward,
    hard_swish,
    hard_swish_backward,
    leaky_relu,
    leaky_relu_backward,
    mish,
    mish_backward,
    prelu,
    prelu_backward,
    relu,
    relu_backward,
    selu,
    selu_backward,
    shrink,
    shrink_backward,
    sigmoid,
    sigmoid_backward,
    silu,
    silu_backward,
    snake,
    snake_backward,
    softplus,
    softplus_backward,
    softsign,
    softsign_backward,
    swiglu,
    swiglu_backward,
    tanh,
    tanh_backward,
    thresholded_relu,
    thresholded_relu_backward,
)
from .arrays.numpy_arrays import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from . import reference, testing
    from .defining import define
    from .models.exporting import export
    from .ort.library import get_library_path
    from .ort.optimizing import optimize
    from .ort.patching import patch_onnxruntime
    from .ort.session import InferenceSession
    from .validation.api import validate

__all__ = [
    "InferenceSession",
    "InputError",
    "MismatchError",
    "MissingToolError",
    "OnnxActError",
    "backward",
    "celu",
    "celu_backward",
    "clip",
    "clip_backward",
    "define",
    "elu",
    "elu_backward",
    "export",
    "forward",
    "geglu",
    "geglu_backward",
    "gelu",
    "gelu_backward",
    "gelu_tanh",
    "gelu_tanh_backward",
    "get_library_path",
    "get_num_threads",
    "hard_sigmoid",
    "hard_sigmoid_backward",
    "hard_swish",
    "hard_swish_backward",
    "leaky_relu",
    "leaky_relu_backward",
    "mish",
    "mish_backward",
    "optimize",
    "patch_onnxruntime",
    "prelu",
    "prelu_backward",
    "quantized",
    "reference",
    "relu",
    "relu_backward",
    "selu",
    "selu_backward",
    "set_num_threads",
    "shrink",
    "shrink_backward",
    "sigmoid",
    "sigmoid_backward",
    "silu",
    "silu_backward",
    "snake",
    "snake_backward",
    "softplus",
    "softplus_backward",
    "softsign",
    "softsign_backward",
    "swiglu",
    "swiglu_backward",
    "tanh",
    "tanh_backward",
    "testing",
    "thresholded_relu",
    "thresholded_relu_backward",
    "validate",
]

# These load ONNX or ONNX Runtime, which callers of the array functions should not wait for.
_LAZY = {
    "InferenceSession": "ort.session",
    "define": "defining",
    "get_library_path": "ort.library",
    "export": "models.exporting",
    "optimize": "ort.optimizing",
    "patch_onnxruntime": "ort.patching",
    "validate": "validation.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    if name in ("reference", "testing"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
