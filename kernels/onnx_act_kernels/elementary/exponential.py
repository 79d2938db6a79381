"""exp, expm1, tanh and exp(−x²/2).

Each writes its argument as n·ln 2 + r, with a whole n and |r| ≤ ln(2)/2, and approximates expm1(r) by a polynomial.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from ..dtypes import DTYPES
from .basic import exact_product, fraction_bits, polynomial, rounding_shift
from .coefficients import EXPM1

if TYPE_CHECKING:
    from ..vector import Vector


class Format(NamedTuple):
    bias: int
    ln2_head: float
    """Short enough that any exponent times it is exact."""
    ln2_tail: float
    expm1_saturation: float
    """At and below this, expm1 rounds to −1."""
    exp_underflow: float
    """At and below this, exp rounds to zero."""
    exp_overflow: float


FORMATS = {
    "float32": Format(127, 0.693145751953125, 1.4286068203094173e-06, -18.0, -104.0, 89.0),
    "float64": Format(1023, 0.6931471803691238, 1.9082149292705877e-10, -38.0, -746.0, 710.0),
}
SUBNORMAL_LIFT = 64
"""For a subnormal result 2ⁿ is out of range, but 2ⁿ times 2 to the power of this is not."""


class _Exponent:
    """The whole number n that is nearest to x/ln 2."""

    def __init__(self, x: Vector, lift: Vector | int = 0) -> None:
        shift = x.like(rounding_shift(x) + FORMATS[x.element_type].bias) + lift
        self._shifted = x.mul_add(1 / math.log(2), shift)
        self.n = self._shifted - shift

    def lifted_power(self) -> Vector:
        """2 to the power of n + lift."""
        return (self._shifted.bits << fraction_bits(self.n)).as_float()

    def remainder(self, x: Vector) -> Vector:
        """x − n·ln 2."""
        if DTYPES[x.precision].size == 2:
            return self.rough_remainder(x)
        form = FORMATS[x.element_type]
        return self.n.mul_add(-form.ln2_tail, self.n.mul_add(-form.ln2_head, x))

    def rough_remainder(self, x: Vector) -> Vector:
        return self.n.mul_add(-math.log(2), x)


def _exp_of_remainder(r: Vector, factor: float = 1.0) -> Vector:
    return polynomial(r, [factor * coefficient for coefficient in (1, 1, *EXPM1[r.precision])])


def _expm1_of_remainder(r: Vector) -> Vector:
    return (r * r).mul_add(polynomial(r, EXPM1[r.precision]), r)


def _not_above_one(exponent: _Exponent, r: Vector) -> Vector:
    """2ⁿ·exp(r), for an exponent that was lifted by `SUBNORMAL_LIFT`."""
    if r.arithmetic.has_avx512:
        return _exp_of_remainder(r).scaled_by_avx512(exponent.n)
    return _exp_of_remainder(r, 2.0**-SUBNORMAL_LIFT) * exponent.lifted_power()


def exp_up_to_zero(x: Vector) -> Vector:
    """For x ≤ 0 and NaN. Elsewhere the result is meaningless, but it never traps."""
    x = x.at_least(FORMATS[x.element_type].exp_underflow)
    exponent = _Exponent(x, SUBNORMAL_LIFT)
    return _not_above_one(exponent, exponent.remainder(x))


def exp(x: Vector, tail: Vector | None = None) -> Vector:
    """`tail` is a finite correction to x that is smaller than its spacing."""
    form = FORMATS[x.element_type]
    x = x.at_least(form.exp_underflow).at_most(form.exp_overflow)
    is_positive = x > 0
    # Just below the overflow 2ⁿ is out of range too, so there it is halved.
    exponent = _Exponent(x, 0 if x.arithmetic.has_avx512 else is_positive.choose(-1, x.like(SUBNORMAL_LIFT)))
    r = exponent.remainder(x)
    near_one = _exp_of_remainder(r if tail is None else r + tail)
    if x.arithmetic.has_avx512:
        return near_one.scaled_by_avx512(exponent.n)
    return near_one * is_positive.choose(2, x.like(2.0**-SUBNORMAL_LIFT)) * exponent.lifted_power()


def gaussian(x: Vector) -> Vector:
    """exp(−x²/2). Rounding the square first would cost up to 100 ULP."""
    size = abs(x).at_most(math.sqrt(-2 * FORMATS[x.element_type].exp_underflow))
    argument, dropped = exact_product(size * -0.5, size)
    exponent = _Exponent(argument, SUBNORMAL_LIFT)
    r = exponent.remainder(argument)
    return _not_above_one(exponent, r if DTYPES[x.precision].size == 2 else r + dropped)


def expm1_below_zero(x: Vector) -> Vector:
    """For x < 0. Elsewhere the result is meaningless, but it never traps."""
    # Among negative floats the larger bit pattern is the lower value, and an integer minimum is cheapest.
    saturation = x.like(FORMATS[x.element_type].expm1_saturation)
    return _expm1_of_clamped(x.bits.smaller_integer(saturation.bits).as_float())


def _expm1_of_clamped(x: Vector) -> Vector:
    """For x from the saturation up to zero."""
    exponent = _Exponent(x)
    # With float32's ln 2 the error n·2ⁿ·2e-9 stays below 0.04 ULP, so one term is enough.
    r = exponent.rough_remainder(x) if x.element_type == "float32" else exponent.remainder(x)
    power = exponent.lifted_power()
    return power.mul_add(_expm1_of_remainder(r), power - 1)


def expm1(x: Vector) -> Vector:
    form = FORMATS[x.element_type]
    clamped = x.at_least(form.expm1_saturation).at_most(form.exp_overflow)
    # Just below the overflow 2ⁿ is out of range, so large results are computed at half their size.
    is_large = x > 1
    exponent = _Exponent(clamped, is_large.choose(-1, x.like(0)))
    power, one = exponent.lifted_power(), is_large.choose(0.5, x.like(1))
    result = power.mul_add(_expm1_of_remainder(exponent.remainder(clamped)), power - one)
    return x.equals(0).choose(x, is_large.choose(result + result, result))


def tanh(x: Vector) -> Vector:
    t = _expm1_of_clamped((abs(x) * -2).at_least(FORMATS[x.element_type].expm1_saturation))
    return abs(t / (t + 2)).with_sign_flipped_by(x)
