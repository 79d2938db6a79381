"""Primitives that are written in simpler ones: for the kernels, or for runtimes that lack an accurate operator."""

import math

from ..expression import Expression
from .basic import polynomial
from .coefficients import ERF, NORMAL_TAIL, SINE_SQUARED

HALF_PI_HEAD, HALF_PI_TAIL = 1.5707963705062866, -4.3711390001862426e-08
"""The first is exact in float32."""
TAIL_END = 40.0
"""Past this, exp(−a²/2) is zero in every type."""


def sigmoid(x: Expression) -> Expression:
    small = (-abs(x)).apply("Exp")
    return (x < 0).choose(small, 1) / (small + 1)


def sigmoid_slope(x: Expression) -> Expression:
    """σ(x)·(1 − σ(x)). Taken from σ(x) itself, it would lose every digit for large x."""
    small = (-abs(x)).apply("Exp")
    return small / ((small + 1) * (small + 1))


def normal_tail_ratio(a: Expression) -> Expression:
    """Φ(−a)·exp(a²/2), for a from 0 to `TAIL_END`. The numerator's rounding errors mostly cancel."""
    leading, slope, rest = NORMAL_TAIL[a.builder.precision]
    numerator = polynomial(a, leading)
    return numerator / (a * slope).mul_add(numerator, polynomial(a, rest))


def sine_squared_excess(r: Expression) -> Expression:
    """sin²(r)/r − r, for |r| ≤ π/2."""
    square = r * r
    return (square * r) * polynomial(square, SINE_SQUARED[r.builder.precision])


def erf(x: Expression) -> Expression:
    near_zero = x.mul_add(polynomial(x * x, ERF[x.builder.precision]), x)
    a = (abs(x) * math.sqrt(2)).apply("Min", TAIL_END)
    size = (a.apply("Gaussian") * a.apply("NormalTailRatio")).mul_add(-2, 1)
    return (abs(x) < 1).choose(near_zero, (x < 0).choose(-size, size))


def tanh_in_onnx(x: Expression) -> Expression:
    """ONNX Runtime's loses digits near the smallest normal number."""
    return (abs(x) < 1e-20).choose(x, x.apply("Tanh"))


def expm1_in_onnx(x: Expression) -> Expression:
    """ONNX has an Expm1 only from opset 29, and exp(x) − 1 loses every digit near zero."""
    t = (x * 0.5).apply("Tanh")
    return (abs(x) < 5.5e-17).choose(x, (x > 0.5).choose(x.apply("Exp") - 1, (t + t) / (1 - t)))


def log1p_in_onnx(x: Expression) -> Expression:
    """The same holds for Log1p. The second term makes up for the rounding of 1 + x."""
    rounded = x + 1
    is_usual = (rounded > 0) & (rounded < math.inf)
    return rounded.apply("Log") + is_usual.choose((x - (rounded - 1)) / rounded, 0)


def gaussian_in_onnx(x: Expression) -> Expression:
    """The head has so few digits that its square is exact."""
    size = (abs(x) > TAIL_END).choose(TAIL_END, abs(x))
    head = (size * 64).apply("Floor") * (1 / 64)
    return (head * head * -0.5).apply("Exp") * ((head - size) * (head + size) * 0.5).apply("Exp")


def small_cos_in_onnx(x: Expression) -> Expression:
    """As a sine, since older releases of ONNX Runtime have no Cos in float64."""
    return ((HALF_PI_HEAD - abs(x)) + HALF_PI_TAIL).apply("Sin")
