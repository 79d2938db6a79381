"""The activations on NumPy arrays, and on CUDA arrays from PyTorch and CuPy.

Each takes float32, float64, float16 or bfloat16, of any shape and strides. `out` may be an input itself.
"""

from typing import Any

from ..definitions.catalogue import ROWS, SELU_ALPHA, SELU_GAMMA
from .dispatch import operation

Array = Any
_FORWARD = {row.name: operation(row, "forward").run for row in ROWS}
_BACKWARD = {row.name: operation(row, "backward").run for row in ROWS}


def relu(x: Array, out: Array = None) -> Array:
    """0 where x < 0, else x.

    >>> relu([-1.0, 2.0])
    array([0., 2.])
    """
    return _FORWARD["relu"]((x,), (), out)


def leaky_relu(x: Array, alpha: float = 0.1, out: Array = None) -> Array:
    """α·x where x < 0, else x."""
    return _FORWARD["leaky_relu"]((x,), (alpha,), out)


def prelu(x: Array, slope: Array, axis: int | None = None, out: Array = None) -> Array:
    """slope·x where x < 0, else x. The slope broadcasts against the trailing axes, or lies along `axis`.

    >>> prelu([[-1.0, -1.0], [-1.0, 4.0]], [2.0, 3.0], axis=0)
    array([[-2., -2.],
           [-3.,  4.]])
    """
    return _FORWARD["prelu"]((x, slope), (), out, axis)


def elu(x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """α·expm1(x) where x < 0, else x."""
    return _FORWARD["elu"]((x,), (alpha,), out)


def selu(x: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA, out: Array = None) -> Array:
    """γ·elu(x, α)."""
    return _FORWARD["selu"]((x,), (alpha, gamma), out)


def clip(x: Array, min: float = 0.0, max: float = 6.0, out: Array = None) -> Array:
    """min(max(x, `min`), `max`). The defaults make it ReLU6."""
    return _FORWARD["clip"]((x,), (min, max), out)


def thresholded_relu(x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """x where x > α, else 0."""
    return _FORWARD["thresholded_relu"]((x,), (alpha,), out)


def shrink(x: Array, lambd: float = 0.5, bias: float = 0.0, out: Array = None) -> Array:
    """x + bias where x < −λ, x − bias where x > λ, else 0."""
    return _FORWARD["shrink"]((x,), (lambd, bias), out)


def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5, out: Array = None) -> Array:
    """clip(α·x + β, 0, 1). PyTorch's has α = 1/6."""
    return _FORWARD["hard_sigmoid"]((x,), (alpha, beta), out)


def hard_swish(x: Array, out: Array = None) -> Array:
    """x·clip(x + 3, 0, 6)/6."""
    return _FORWARD["hard_swish"]((x,), (), out)


def softsign(x: Array, out: Array = None) -> Array:
    """x/(1 + |x|)."""
    return _FORWARD["softsign"]((x,), (), out)


def celu(x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """α·expm1(x/α) where x < 0, else x."""
    return _FORWARD["celu"]((x,), (alpha,), out)


def sigmoid(x: Array, out: Array = None) -> Array:
    """σ(x) = 1/(1 + exp(−x))."""
    return _FORWARD["sigmoid"]((x,), (), out)


def tanh(x: Array, out: Array = None) -> Array:
    """tanh(x)."""
    return _FORWARD["tanh"]((x,), (), out)


def softplus(x: Array, out: Array = None) -> Array:
    """log(1 + exp(x))."""
    return _FORWARD["softplus"]((x,), (), out)


def silu(x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """x·σ(α·x), also called Swish."""
    return _FORWARD["silu"]((x,), (alpha,), out)


def mish(x: Array, out: Array = None) -> Array:
    """x·tanh(softplus(x))."""
    return _FORWARD["mish"]((x,), (), out)


def gelu(x: Array, out: Array = None) -> Array:
    """x·Φ(x), where Φ is the normal distribution function."""
    return _FORWARD["gelu"]((x,), (), out)


def gelu_tanh(x: Array, out: Array = None) -> Array:
    """GELU's approximation, x·(1 + tanh(√(2/π)·(x + 0.044715·x³)))/2."""
    return _FORWARD["gelu_tanh"]((x,), (), out)


def snake(x: Array, alpha: Array, axis: int | None = None, out: Array = None) -> Array:
    """x + sin²(α·x)/α, and x where α = 0. α broadcasts as PReLU's slope does."""
    return _FORWARD["snake"]((x, alpha), (), out, axis)


def swiglu(x: Array, value: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """silu(x, α)·value. Both arrays have one shape and type."""
    return _FORWARD["swiglu"]((x, value), (alpha,), out)


def geglu(x: Array, value: Array, out: Array = None) -> Array:
    """gelu(x)·value. Both arrays have one shape and type."""
    return _FORWARD["geglu"]((x, value), (), out)


def relu_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """dy where x > 0, else 0."""
    return _BACKWARD["relu"]((dy, x), (), out)


def leaky_relu_backward(dy: Array, x: Array, alpha: float = 0.1, out: Array = None) -> Array:
    """dy where x > 0, else α·dy."""
    return _BACKWARD["leaky_relu"]((dy, x), (alpha,), out)


def prelu_backward(
    dy: Array, x: Array, slope: Array, axis: int | None = None, out: Array = None
) -> tuple[Array, Array]:
    """`(dx, dslope)` in one pass. `dslope` has the slope's shape, and the same bits at every thread count.

    >>> prelu_backward([1.0, 1.0], [-3.0, 2.0], 0.25)
    (array([0.25, 1.  ]), array(-3.))
    """
    return _BACKWARD["prelu"]((dy, x, slope), (), out, axis)


def elu_backward(dy: Array, x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """dy where x > 0, else α·exp(x)·dy."""
    return _BACKWARD["elu"]((dy, x), (alpha,), out)


def selu_backward(
    dy: Array, x: Array, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA, out: Array = None
) -> Array:
    """γ·elu_backward(dy, x, α)."""
    return _BACKWARD["selu"]((dy, x), (alpha, gamma), out)


def clip_backward(dy: Array, x: Array, min: float = 0.0, max: float = 6.0, out: Array = None) -> Array:
    """dy where `min` < x < `max`, else 0."""
    return _BACKWARD["clip"]((dy, x), (min, max), out)


def thresholded_relu_backward(dy: Array, x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """dy where x > α, else 0."""
    return _BACKWARD["thresholded_relu"]((dy, x), (alpha,), out)


def shrink_backward(dy: Array, x: Array, lambd: float = 0.5, bias: float = 0.0, out: Array = None) -> Array:
    """dy where |x| > λ, else 0."""
    return _BACKWARD["shrink"]((dy, x), (lambd, bias), out)


def hard_sigmoid_backward(dy: Array, x: Array, alpha: float = 0.2, beta: float = 0.5, out: Array = None) -> Array:
    """α·dy where 0 < α·x + β < 1, else 0."""
    return _BACKWARD["hard_sigmoid"]((dy, x), (alpha, beta), out)


def hard_swish_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """0 where x ≤ −3, dy where x ≥ 3, else dy·(x/3 + 1/2)."""
    return _BACKWARD["hard_swish"]((dy, x), (), out)


def softsign_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """dy/(1 + |x|)²."""
    return _BACKWARD["softsign"]((dy, x), (), out)


def celu_backward(dy: Array, x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """dy where x ≥ 0, else exp(x/α)·dy."""
    return _BACKWARD["celu"]((dy, x), (alpha,), out)


def sigmoid_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """σ(x)·σ(−x)·dy. It takes the input x, and not the output."""
    return _BACKWARD["sigmoid"]((dy, x), (), out)


def tanh_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """dy/cosh²(x). It takes the input x, and not the output."""
    return _BACKWARD["tanh"]((dy, x), (), out)


def softplus_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """σ(x)·dy."""
    return _BACKWARD["softplus"]((dy, x), (), out)


def silu_backward(dy: Array, x: Array, alpha: float = 1.0, out: Array = None) -> Array:
    """The gradient of `silu`."""
    return _BACKWARD["silu"]((dy, x), (alpha,), out)


def mish_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """The gradient of `mish`."""
    return _BACKWARD["mish"]((dy, x), (), out)


def gelu_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """(Φ(x) + x·Φ′(x))·dy."""
    return _BACKWARD["gelu"]((dy, x), (), out)


def gelu_tanh_backward(dy: Array, x: Array, out: Array = None) -> Array:
    """The gradient of `gelu_tanh`."""
    return _BACKWARD["gelu_tanh"]((dy, x), (), out)


def snake_backward(
    dy: Array, x: Array, alpha: Array, axis: int | None = None, out: Array = None
) -> tuple[Array, Array]:
    """`(dx, dalpha)` in one pass. `dalpha` has the shape of α."""
    return _BACKWARD["snake"]((dy, x, alpha), (), out, axis)


def swiglu_backward(dy: Array, x: Array, value: Array, alpha: float = 1.0, out: Array = None) -> tuple[Array, Array]:
    """`(dx, dvalue)` in one pass."""
    return _BACKWARD["swiglu"]((dy, x, value), (alpha,), out)


def geglu_backward(dy: Array, x: Array, value: Array, out: Array = None) -> tuple[Array, Array]:
    """`(dx, dvalue)` in one pass."""
    return _BACKWARD["geglu"]((dy, x, value), (), out)
