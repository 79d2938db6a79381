"""The one way of counting ULP: an error in the spacing of the output's type around the exact result."""

import numpy as np

from onnx_act_kernels.dtypes import DTYPES

FLOAT64_EXPONENT = 0x7FF << 52


def epsilon(dtype: str) -> float:
    return 2.0 ** -DTYPES[dtype].fraction_bits


def largest(dtype: str) -> float:
    return (2 - epsilon(dtype)) * (2 / smallest_normal(dtype))


def smallest_normal(dtype: str) -> float:
    return 2.0 ** {"float16": -14, "float64": -1022}.get(dtype, -126)  # bfloat16 has float32's range


def spacing(exact: np.ndarray, dtype: str) -> np.ndarray:
    """The distance between neighbouring values of `dtype` around each exact value."""
    if exact.dtype == np.float64:
        power = (exact.view(np.int64) & FLOAT64_EXPONENT).view(np.float64)
    else:
        power = np.where(exact == 0, 0, np.ldexp(exact.dtype.type(0.5), np.frexp(exact)[1]))
    return np.maximum(power, smallest_normal(dtype)) * epsilon(dtype)


def ulp_error(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The error of each element in the spacing of its own type. A NaN or infinity must be met exactly."""
    dtype = actual.dtype.name
    with np.errstate(all="ignore"):
        wide = actual.astype(exact.dtype)
        error = np.abs(wide - exact) / spacing(exact, dtype)
        if (odd := ~np.isfinite(error)).any():
            # A result that overflowed stands for the first power of two past the range.
            limit = exact.dtype.type(4) / smallest_normal(dtype)
            got, wanted = wide[odd], exact[odd]
            clipped = np.clip(wanted, -limit, limit)
            distance = np.abs(np.clip(got, -limit, limit) - clipped) / spacing(clipped, dtype)
            same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            error[odd] = np.where(same, 0, np.where(np.isfinite(wanted) & ~np.isnan(got), distance, np.inf))
        return error.astype(np.float64, copy=False)
