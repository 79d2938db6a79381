"""Fast, validated ReLU, LeakyReLU, PReLU, ELU and SELU for ONNX models, NumPy, PyTorch and C."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, when it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from onnx_act_kernels.errors import InputError, MismatchError, MissingToolError, OnnxActError

from .arrays.functions import (
    backward,
    elu,
    elu_backward,
    forward,
    leaky_relu,
    leaky_relu_backward,
    prelu,
    prelu_backward,
    quantized,
    relu,
    relu_backward,
    selu,
    selu_backward,
)
from .arrays.numpy_arrays import get_num_threads, set_num_threads
from .build.host import get_library_path

if TYPE_CHECKING:
    from . import reference, testing
    from .models.exporting import export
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
    "elu",
    "elu_backward",
    "export",
    "forward",
    "get_library_path",
    "get_num_threads",
    "leaky_relu",
    "leaky_relu_backward",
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
    "testing",
    "validate",
]

# These load ONNX or ONNX Runtime, which callers of the array functions should not wait for.
_LAZY = {
    "InferenceSession": "ort.session",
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
