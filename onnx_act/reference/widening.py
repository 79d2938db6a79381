"""Takes a reference's arguments into a wider type, and rounds its results."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray


def computing_type(dtype: np.dtype) -> type:
    return np.float64 if dtype == np.float64 else np.float32


def wide_type(dtype: np.dtype) -> type:
    return np.longdouble if dtype == np.float64 else np.float64


def widened(value: Any, dtype: np.dtype) -> Array:
    """As a kernel for arrays of `dtype` receives the value, and then in the wide type."""
    return np.asarray(value).astype(computing_type(dtype), copy=False).astype(wide_type(dtype))


def float_type_of(x: Any, function_name: str) -> np.dtype:
    dtype = np.asarray(x).dtype
    if "float" not in dtype.name:
        raise TypeError(f"{function_name} takes float arrays, not {dtype}")
    return dtype


def rounded(result: Any, dtype: np.dtype) -> Any:
    return tuple(part.astype(dtype) for part in result) if type(result) is tuple else result.astype(dtype)


def reference(rounds_once: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A single product or sum is already rounded correctly in the computing type; widening it would round twice.

    The plain function, which takes and gives wide arrays, stays available as `__wrapped__`.
    """

    def decorate(formula: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(formula)

        @functools.wraps(formula)
        def call(*args: Any, exact: bool = False, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            dtype = float_type_of(given.arguments["x"], formula.__name__)
            working = computing_type(dtype) if rounds_once and not exact else wide_type(dtype)
            with np.errstate(all="ignore"):
                for name in given.arguments.keys() - {"axis"}:
                    given.arguments[name] = widened(given.arguments[name], dtype).astype(working, copy=False)
                result = formula(**given.arguments)
                return result if exact else rounded(result, dtype)

        return call

    return decorate


def against(values: Array, x: Array, axis: int | None) -> Array:
    """A broadcast input at the rank of x."""
    if axis is not None:
        values = np.moveaxis(values.reshape((-1,) + (1,) * (x.ndim - 1)), 0, axis)
    np.broadcast_to(values, x.shape)  # raises if it would enlarge x
    return values.reshape((1,) * (x.ndim - values.ndim) + values.shape)


def summed(terms: Array, placed: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of a broadcast input, which has `shape`, and is `placed` against x."""
    shared = tuple(at for at, size in enumerate(placed.shape) if size == 1)
    return np.reshape(terms.astype(wide_type(terms.dtype)).sum(shared, keepdims=True), shape)
