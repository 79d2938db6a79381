"""The activations on NumPy arrays, and on CUDA arrays from PyTorch and CuPy.

Each takes float32, float64, float16 or bfloat16, of any shape and strides. `out` may be an input itself.
"""

from typing import Any

from onnx_act_kernels.errors import InputError

from ..definitions.catalogue import ACTIVATIONS, SELU_ALPHA, SELU_GAMMA, find
from .dispatch import Operation
from .strides import real_numbers

Array = Any
_FORWARD = {name: Operation(activation, "forward").run for name, activation in ACTIVATIONS.items()}
_BACKWARD = {name: Operation(activation, "backward").run for name, activation in ACTIVATIONS.items()}
_QUANTIZED = {name: Operation(activation, "forward", quantized=True).run for name, activation in ACTIVATIONS.items()}


def relu(x: Array, out: Array = None) -> Array:
    """0 where x < 0, else x.

    >>> relu([-1.0, 2.0])
    array([0., 2.])
    """
    return _FORWARD["relu"](x, None, out)


def leaky_relu(x: Array, alpha: float = 0.1, out: Array = None) -> Array:
    """α·x where x < 0, else x."""
    return _FORWARD["leaky_relu"](x, None, out, (alpha,))


def prelu(x: Array, slope: Array, axis: int | None = None, out: Array = None) -> Array:
    """slope·x where x < 0, else x. The slope broadcasts against the trailing axes, or lies along `axis`.

    >>> prelu([[-1.0, -1.0], [-1.0, 4.0]], [2.0, 3.0], axis=0)
    array([[-2., -2.],
           [-3.,  4.]])
    """
    return _FORWARD["prelu"](x, None, out, (), slope, axis)


def elu(x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """α·expm1(x) where x < 0, else x."""
    return _FORWARD["elu"](x, None, out, (alpha,))


def selu(x: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA, out: Array = None) -> Array:
    """γ·elu(x, α)."""
    return _FORWARD["selu"](x, None, out, (alpha, gamma))


def relu_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """dy where x > 0, else 0."""
    return _BACKWARD["relu"](x, dy, out)


def leaky_relu_backward(dy: Array, x: Array, alpha: float = 0.1, out: Array = None) -> Array:
    """dy where x > 0, else α·dy."""
    return _BACKWARD["leaky_relu"](x, dy, out, (alpha,))


def prelu_backward(
    dy: Array, x: Array, slope: Array, axis: int | None = None, out: Array = None
) -> tuple[Array, Array]:
    """`(dx, dslope)` in one pass. `dslope` has the slope's shape, and the same bits at every thread count.

    >>> prelu_backward([1.0, 1.0], [-3.0, 2.0], 0.25)
    (array([0.25, 1.  ]), array(-3.))
    """
    return _BACKWARD["prelu"](x, dy, out, (), slope, axis)


def elu_backward(dy: Array, x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """dy where x > 0, else α·exp(x)·dy."""
    return _BACKWARD["elu"](x, dy, out, (alpha,))


def selu_backward(
    dy: Array, x: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA, out: Array = None
) -> Array:
    """γ·elu_backward(dy, x, α)."""
    return _BACKWARD["selu"](x, dy, out, (alpha, gamma))


def forward(name: str, x: Array, slope: Array = None, axis: int | None = None, out: Array = None, **params: Any) -> Any:
    """Any activation of the catalogue, by name."""
    values = _values(name, slope, params)
    return _FORWARD[name](x, None, out, values, slope, axis)


def backward(
    name: str, dy: Array, x: Array, slope: Array = None, axis: int | None = None, out: Array = None, **params: Any
) -> Any:
    """The gradient of any activation of the catalogue, by name."""
    values = _values(name, slope, params)
    return _BACKWARD[name](x, dy, out, values, slope, axis)


def quantized(
    name: str,
    x: Array,
    x_scale: float,
    x_zero_point: int,
    y_scale: float,
    y_zero_point: int,
    slope: Array = None,
    axis: int | None = None,
    out: Array = None,
    **params: Any,
) -> Array:
    """DequantizeLinear, the activation and QuantizeLinear in one step, on int8 or uint8 codes."""
    values = real_numbers((x_scale, x_zero_point, y_scale, y_zero_point, *_values(name, slope, params)))
    lowest = -128 if getattr(x, "dtype", None) == "int8" else 0
    if not all(point.is_integer() and lowest <= point <= lowest + 255 for point in values[1:4:2]):
        raise InputError(f"the zero points must be codes of x's type, not {x_zero_point} and {y_zero_point}")
    return _QUANTIZED[name](x, None, out, values, slope, axis)


def _values(name: str, slope: Array, params: dict[str, Any]) -> tuple:
    activation = find(name)
    if slope is not None and not activation.has_slope:
        raise InputError(f"{name} has no slope")
    return tuple(activation.params(**params).values())
