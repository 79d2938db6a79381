"""The activations in plain NumPy. They share no code with the graphs or the kernels, and are the judge of both.

Each function works in a wider type than its input (float64, or long double for float64) and rounds at the end.
With `exact=True` it returns the wide result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .special import logistic, normal_density, normal_distribution, pi
from .widening import against, reference, summed, wide_type

Array = np.ndarray
ALPHA, GAMMA = 1.6732632423543772, 1.0507009873554805


@reference(rounds_once=True)
def relu(x: Array) -> Array:
    return np.where(x < 0, 0, x)


@reference(rounds_once=True)
def relu_backward(dy: Array, x: Array) -> Array:
    return np.where(x > 0, dy, 0)


@reference(rounds_once=True)
def leaky_relu(x: Array, alpha: float = 0.1) -> Array:
    return np.where(x < 0, alpha * x, x)


@reference(rounds_once=True)
def leaky_relu_backward(dy: Array, x: Array, alpha: float = 0.1) -> Array:
    return np.where(x > 0, dy, alpha * dy)


@reference(rounds_once=True)
def prelu(x: Array, slope: Array, axis: int | None = None) -> Array:
    return np.where(x < 0, against(slope, x, axis) * x, x)


@reference(rounds_once=True)
def prelu_backward(dy: Array, x: Array, slope: Array, axis: int | None = None) -> tuple[Array, Array]:
    placed = against(slope, x, axis)
    terms = np.where(x > 0, 0, dy.astype(wide_type(x.dtype)) * x)
    return np.where(x > 0, dy, placed * dy), summed(terms, placed, slope.shape)


@reference()
def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@reference()
def elu_backward(dy: Array, x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, dy, alpha * np.exp(x) * dy)


@reference()
def selu(x: Array, alpha: float = ALPHA, gamma: float = GAMMA) -> Array:
    return np.where(x < 0, gamma * alpha * np.expm1(x), gamma * x)


@reference()
def selu_backward(dy: Array, x: Array, alpha: float = ALPHA, gamma: float = GAMMA) -> Array:
    return np.where(x > 0, gamma * dy, gamma * alpha * np.exp(x) * dy)


@reference(rounds_once=True)
def clip(x: Array, min: float = 0.0, max: float = 6.0) -> Array:
    return np.minimum(np.maximum(x, min), max)


@reference(rounds_once=True)
def clip_backward(dy: Array, x: Array, min: float = 0.0, max: float = 6.0) -> Array:
    return np.where((min < x) & (x < max), dy, 0)


@reference(rounds_once=True)
def thresholded_relu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@reference(rounds_once=True)
def thresholded_relu_backward(dy: Array, x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, dy, 0)


@reference(rounds_once=True)
def shrink(x: Array, lambd: float = 0.5, bias: float = 0.0) -> Array:
    return np.select([x < -lambd, x > lambd], [x + bias, x - bias], 0)


@reference(rounds_once=True)
def shrink_backward(dy: Array, x: Array, lambd: float = 0.5, bias: float = 0.0) -> Array:
    return np.where(np.abs(x) > lambd, dy, 0)


@reference()
def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@reference(rounds_once=True)
def hard_sigmoid_backward(dy: Array, x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.where((alpha * x + beta > 0) & (alpha * x + beta < 1), alpha * dy, 0)


@reference()
def hard_swish(x: Array) -> Array:
    return _product(x, np.clip(x + 3, 0, 6) / 6)


@reference()
def hard_swish_backward(dy: Array, x: Array) -> Array:
    return np.select([x <= -3, x >= 3], [0, dy], dy * (2 * x + 3) / 6)


@reference()
def softsign(x: Array) -> Array:
    return np.where(np.isinf(x), np.sign(x), x / (1 + np.abs(x)))


@reference()
def softsign_backward(dy: Array, x: Array) -> Array:
    return dy / (1 + np.abs(x)) ** 2


@reference()
def celu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@reference()
def celu_backward(dy: Array, x: Array, alpha: float = 1.0) -> Array:
    return np.where(x >= 0, dy, dy * np.exp(x / alpha))


@reference()
def sigmoid(x: Array) -> Array:
    return logistic(x)


@reference()
def sigmoid_backward(dy: Array, x: Array) -> Array:
    return dy * (logistic(x) * logistic(-x))


@reference()
def tanh(x: Array) -> Array:
    return np.tanh(x)


@reference()
def tanh_backward(dy: Array, x: Array) -> Array:
    return dy / np.cosh(x) ** 2


@reference()
def softplus(x: Array) -> Array:
    return _softplus(x)


@reference()
def softplus_backward(dy: Array, x: Array) -> Array:
    return dy * logistic(x)


@reference()
def silu(x: Array, alpha: float = 1.0) -> Array:
    return _product(x, logistic(alpha * x))


@reference()
def silu_backward(dy: Array, x: Array, alpha: float = 1.0) -> Array:
    return dy * _silu_slope(alpha * x)


@reference()
def mish(x: Array) -> Array:
    return _product(x, np.tanh(_softplus(x)))


@reference()
def mish_backward(dy: Array, x: Array) -> Array:
    soft = _softplus(x)
    return dy * (np.tanh(soft) + _product(x, logistic(x) / np.cosh(soft) ** 2))


@reference()
def gelu(x: Array) -> Array:
    return _product(x, normal_distribution(x))


@reference()
def gelu_backward(dy: Array, x: Array) -> Array:
    return dy * _gelu_slope(x)


@reference()
def gelu_tanh(x: Array) -> Array:
    """(1 + tanh(u))/2 is the logistic function of 2u."""
    return _product(x, logistic(np.sqrt(8 / pi(x)) * (x + _cubic_factor(x) * x * x * x)))


@reference()
def gelu_tanh_backward(dy: Array, x: Array) -> Array:
    scale, cubic = np.sqrt(8 / pi(x)), _cubic_factor(x) * x * x * x
    z = scale * (x + cubic)
    return dy * (logistic(z) + _product(scale * (x + 3 * cubic), logistic(z) * logistic(-z)))


@reference()
def snake(x: Array, alpha: Array, axis: int | None = None) -> Array:
    placed = against(alpha, x, axis)
    is_x_itself = (placed == 0) | (np.isinf(x) & np.isfinite(placed))
    return x + np.where(is_x_itself, 0, np.sin(placed * x) ** 2 / placed)


@reference()
def snake_backward(dy: Array, x: Array, alpha: Array, axis: int | None = None) -> tuple[Array, Array]:
    placed = against(alpha, x, axis)
    phase = placed * x
    terms = np.where(placed == 0, x * x, x * np.sin(2 * phase) / placed - (np.sin(phase) / placed) ** 2)
    return dy * (np.sin(phase) + np.cos(phase)) ** 2, summed(dy * terms, placed, alpha.shape)


@reference()
def swiglu(x: Array, value: Array, alpha: float = 1.0) -> Array:
    return _product(x, logistic(alpha * x)) * value


@reference()
def swiglu_backward(dy: Array, x: Array, value: Array, alpha: float = 1.0) -> tuple[Array, Array]:
    return dy * value * _silu_slope(alpha * x), dy * _product(x, logistic(alpha * x))


@reference()
def geglu(x: Array, value: Array) -> Array:
    return _product(x, normal_distribution(x)) * value


@reference()
def geglu_backward(dy: Array, x: Array, value: Array) -> tuple[Array, Array]:
    return dy * value * _gelu_slope(x), dy * _product(x, normal_distribution(x))


def quantized(
    name: str | Callable[..., Array],
    x: Array,
    x_scale: float,
    x_zero_point: int,
    y_scale: float,
    y_zero_point: int,
    **given: Any,
) -> Array:
    """DequantizeLinear, the activation in float32, QuantizeLinear. NaN gives the lowest code.

    `name` may also be a reference function. A further input of codes, such as `value`, comes with its `value_scale`
    and `value_zero_point`.
    """
    given |= {"x": x, "x_scale": x_scale, "x_zero_point": x_zero_point}
    with np.errstate(all="ignore"):
        for codes in [key for key in given if f"{key}_scale" in given and f"{key}_zero_point" in given]:
            steps = given[codes].astype(np.float32) - np.float32(given.pop(f"{codes}_zero_point"))
            given[codes] = steps * np.float32(given.pop(f"{codes}_scale"))
        y = (globals()[name] if isinstance(name, str) else name)(**given)
        steps = np.rint(y / np.float32(y_scale)) + np.float32(y_zero_point)
        return np.minimum(np.fmax(steps, np.iinfo(x.dtype).min), np.iinfo(x.dtype).max).astype(x.dtype)


def _product(growing: Array, vanishing: Array) -> Array:
    """The second factor falls faster than the first grows, so the limit at an infinity is zero."""
    return np.where(vanishing == 0, 0, growing * vanishing)


def _softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _silu_slope(z: Array) -> Array:
    return logistic(z) + _product(z, logistic(z) * logistic(-z))


def _gelu_slope(x: Array) -> Array:
    return normal_distribution(x) + _product(x, normal_density(x))


def _cubic_factor(x: Array) -> Array:
    return x.dtype.type(44715) / 1_000_000
