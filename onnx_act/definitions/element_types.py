"""Element types, between their names and ONNX's codes."""

from functools import cache

import ml_dtypes  # noqa: F401  (registers the name bfloat16 with NumPy)
import numpy as np
from onnx import helper


def element_code(dtype: str | np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@cache
def element_name(code: int) -> str | None:
    return helper.tensor_dtype_to_np_dtype(code).name if code in helper.get_all_tensor_dtypes() else None
