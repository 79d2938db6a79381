"""The activations in plain NumPy. They share no code with the graphs or the kernels, and are the judge of both.

Each function works in a wider type than its input (float64, or long double for float64) and rounds at the end.
With `exact=True` it returns the wide result.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray
ALPHA, GAMMA = 1.6732632423543772, 1.0507009873554805


def _reference(single_product: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A single product is already rounded correctly in the computing type; widening it would round twice."""

    def decorate(formula: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(formula)

        @functools.wraps(formula)
        def rounded(*args: Any, exact: bool = False, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            dtype = np.asarray(call.arguments["x"]).dtype
            if "float" not in dtype.name:
                raise TypeError(f"{formula.__name__} takes float arrays, not {dtype}")
            computing, wide = (np.float64, np.longdouble) if dtype == np.float64 else (np.float32, np.float64)
            working = computing if single_product and not exact else wide
            with np.errstate(all="ignore"):
                for name in call.arguments.keys() - {"axis"}:
                    call.arguments[name] = np.asarray(call.arguments[name]).astype(computing).astype(working)
                result = formula(**call.arguments)
                if exact:
                    return result
                return tuple(part.astype(dtype) for part in result) if type(result) is tuple else result.astype(dtype)

        return rounded

    return decorate


@_reference(single_product=True)
def relu(x: Array) -> Array:
    return np.where(x < 0, 0, x)


@_reference(single_product=True)
def relu_backward(dy: Array, x: Array) -> Array:
    return np.where(x > 0, dy, 0)


@_reference(single_product=True)
def leaky_relu(x: Array, alpha: float = 0.1) -> Array:
    return np.where(x < 0, alpha * x, x)


@_reference(single_product=True)
def leaky_relu_backward(dy: Array, x: Array, alpha: float = 0.1) -> Array:
    return np.where(x > 0, dy, alpha * dy)


@_reference(single_product=True)
def prelu(x: Array, slope: Array, axis: int | None = None) -> Array:
    return np.where(x < 0, _against(slope, x, axis) * x, x)


@_reference(single_product=True)
def prelu_backward(dy: Array, x: Array, slope: Array, axis: int | None = None) -> tuple[Array, Array]:
    placed = _against(slope, x, axis)
    wide = np.float64 if x.dtype == np.float32 else np.longdouble
    shared = tuple(at for at, size in enumerate(placed.shape) if size == 1)
    dslope = np.where(x > 0, 0, dy.astype(wide) * x).sum(shared, keepdims=True)
    return np.where(x > 0, dy, placed * dy), np.reshape(dslope, slope.shape)


@_reference()
def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@_reference()
def elu_backward(dy: Array, x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, dy, alpha * np.exp(x) * dy)


@_reference()
def selu(x: Array, alpha: float = ALPHA, gamma: float = GAMMA) -> Array:
    return np.where(x < 0, gamma * alpha * np.expm1(x), gamma * x)


@_reference()
def selu_backward(dy: Array, x: Array, alpha: float = ALPHA, gamma: float = GAMMA) -> Array:
    return np.where(x > 0, gamma * dy, gamma * alpha * np.exp(x) * dy)


def quantized(
    name: str, x: Array, x_scale: float, x_zero_point: int, y_scale: float, y_zero_point: int, **params: Any
) -> Array:
    """DequantizeLinear, the named activation in float32, QuantizeLinear."""
    with np.errstate(all="ignore"):
        y = globals()[name]((x.astype(np.float32) - np.float32(x_zero_point)) * np.float32(x_scale), **params)
        codes = np.rint(y / np.float32(y_scale)) + np.float32(y_zero_point)
        return np.clip(codes, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)


def _against(slope: Array, x: Array, axis: int | None) -> Array:
    if axis is not None:
        slope = np.moveaxis(slope.reshape((-1,) + (1,) * (x.ndim - 1)), 0, axis)
    np.broadcast_to(slope, x.shape)  # raises if the slope would enlarge x
    return slope.reshape((1,) * (x.ndim - slope.ndim) + slope.shape)
