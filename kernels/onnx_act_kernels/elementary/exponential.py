"""exp, expm1, tanh, the logistic function and exp(−x²/2).

Each writes its argument as n·ln 2 + r, with a whole n and |r| ≤ ln(2)/2, and approximates expm1(r) by a polynomial.
With AVX-512, n may be in sixteenths, whose powers of two come from a table; r and the polynomial are then smaller.
For a 16-bit result on a GPU, an instruction takes the place of all that.
"""

import math
from array import array
from typing import TYPE_CHECKING, NamedTuple

from ..dtypes import DTYPES
from .basic import exact_mul_add, fraction_bits, polynomial, rounding_shift
from .coefficients import EXPM1, EXPM1_IN_SIXTEENTHS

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
    "float32": Format(127, 0.693359375, -2.1219444005469057e-04, -18.0, -104.0, 89.0),
    "float64": Format(1023, 0.6931471803691238, 1.9082149292705877e-10, -38.0, -746.0, 710.0),
}
LN2 = math.log(2)
TABLE_SIZE = 16
SUBNORMAL_LIFT = 64
"""For a subnormal result 2ⁿ is out of range, but 2ⁿ times 2 to the power of this is not."""


class _Exponent:
    """The whole number n that is nearest to x/unit, for a clamped x."""

    def __init__(self, x: Vector, lift: Vector | int = 0, unit: float = LN2) -> None:
        shift = x.like(rounding_shift(x) + FORMATS[x.element_type].bias) + lift
        self._shifted = x.mul_add(1 / unit, shift)
        self.n = self._shifted - shift

    def lifted_power(self) -> Vector:
        """2 to the power of n + lift."""
        return (self._shifted.bits << fraction_bits(self.n)).as_float()


class _Avx512Exponent:
    """The n that is nearest to x/unit, where the unit is ln 2 times a power of two. x needs no clamping."""

    def __init__(self, x: Vector, unit: float) -> None:
        self._uses_table = x.precision == "float32"
        shift = rounding_shift(x) / TABLE_SIZE if self._uses_table else rounding_shift(x)
        self._shifted = x.mul_add(1 / unit, shift)
        self.n = self._shifted - shift

    def power(self, r: Vector, rate: float = 1.0, factor: float = 1.0, precise: bool = False) -> Vector:
        """factor·2ⁿ·exp(rate·r). Both numbers are powers of two, of either sign, and so cost nothing.

        With `precise`, a second table makes up for the first one's rounding: 0.6 ULP in place of 1.1.
        """
        if not self._uses_table:
            return _exp_of_remainder(r, rate, factor).scaled_by_avx512(self.n)
        powers = [factor * 2 ** (at / TABLE_SIZE) for at in range(TABLE_SIZE)]
        entry = self._shifted.looked_up_by_avx512(powers)
        if precise:
            dropped = [(power - rounded) / rate for power, rounded in zip(powers, array("f", powers), strict=True)]
            first_term = entry.mul_add(r, self._shifted.looked_up_by_avx512(dropped))
        else:
            first_term = entry * r
        series = [coefficient * rate**power for power, coefficient in enumerate((1, *EXPM1_IN_SIXTEENTHS), 1)]
        return first_term.mul_add(polynomial(r, series), entry).scaled_by_avx512(self.n)


def _less_multiples(x: Vector, n: Vector, rate: float = 1.0) -> Vector:
    """x − n·ln(2)/rate."""
    if DTYPES[x.precision].size == 2:
        return n.mul_add(-LN2 / rate, x)
    form = FORMATS[x.element_type]
    return n.mul_add(-form.ln2_tail / rate, n.mul_add(-form.ln2_head / rate, x))


def _exp_of_remainder(r: Vector, rate: float = 1.0, factor: float = 1.0) -> Vector:
    """factor·exp(rate·r)."""
    series = (1, 1, *EXPM1[r.precision])
    return polynomial(r, [factor * coefficient * rate**power for power, coefficient in enumerate(series)])


def _expm1_of_remainder(r: Vector) -> Vector:
    return (r * r).mul_add(polynomial(r, EXPM1[r.precision]), r)


def _reduced_by_avx512(x: Vector, rate: float = 1.0) -> tuple[_Avx512Exponent, Vector]:
    """n and r for exp(rate·x), for every x. Far out of range r is meaningless, and n alone decides, NaN too."""
    exponent = _Avx512Exponent(x, LN2 / rate)
    return exponent, _less_multiples(x, exponent.n, rate).limited_by_avx512(0.5)


def _quick_exp(x: Vector, rate: float = 1.0) -> Vector:
    """exp(rate·x) as the square of its root, which the instruction does not flush where the result is subnormal."""
    root = (x * (rate / LN2 / 2)).quick_exp2()
    return root * root


def exp_up_to_zero(x: Vector) -> Vector:
    """For x ≤ 0 and NaN. Elsewhere the result is meaningless, but it never traps."""
    if x.arithmetic.has_avx512 or x.arithmetic.approximates:
        return exp(x)
    x = x.at_least(FORMATS[x.element_type].exp_underflow)
    exponent = _Exponent(x, SUBNORMAL_LIFT)
    return _exp_of_remainder(_less_multiples(x, exponent.n), factor=2.0**-SUBNORMAL_LIFT) * exponent.lifted_power()


def exp(x: Vector, tail: Vector | None = None) -> Vector:
    """`tail` is a finite correction to x that is smaller than its spacing."""
    if x.arithmetic.approximates:
        return _quick_exp(x)
    if x.arithmetic.has_avx512:
        unlifted, r = _reduced_by_avx512(x)
        return unlifted.power(r if tail is None else r + tail)
    form = FORMATS[x.element_type]
    x = x.at_least(form.exp_underflow).at_most(form.exp_overflow)
    is_positive = x > 0
    # Just below the overflow 2ⁿ is out of range too, so there it is halved.
    exponent = _Exponent(x, is_positive.choose(-1, x.like(SUBNORMAL_LIFT)))
    r = _less_multiples(x, exponent.n)
    near_one = _exp_of_remainder(r if tail is None else r + tail)
    return near_one * is_positive.choose(2, x.like(2.0**-SUBNORMAL_LIFT)) * exponent.lifted_power()


def sigmoid(x: Vector) -> Vector:
    """1/(1 + exp(−x)), with every term scaled down, so that exp(−x) stays in range while the result is above zero."""
    one, form = 2.0**-SUBNORMAL_LIFT, FORMATS[x.element_type]
    if x.arithmetic.approximates:
        return (x.mul_add(-1 / LN2, -SUBNORMAL_LIFT).quick_exp2() + one).quick_reciprocal() * one
    if x.arithmetic.has_avx512:
        unlifted, r = _reduced_by_avx512(x, rate=-1)
        power = unlifted.power(r, rate=-1, factor=one, precise=True)
    else:
        x = x.at_least(form.exp_underflow - 1).at_most(-form.expm1_saturation)
        exponent = _Exponent(x, -SUBNORMAL_LIFT, unit=-LN2)
        power = _exp_of_remainder(_less_multiples(x, exponent.n, rate=-1), rate=-1) * exponent.lifted_power()
    return x.like(one) / (power + one)


def gaussian(x: Vector) -> Vector:
    """exp(−x²/2), for x from 0 to 40. Rounding the square first would cost up to 100 ULP."""
    form, rate = FORMATS[x.element_type], -0.5
    if x.arithmetic.approximates:
        return _quick_exp(x * x, rate)
    if x.arithmetic.has_avx512:
        unlifted = _Avx512Exponent(x * x, LN2 / rate)
        return unlifted.power(_square_less_multiples(x, unlifted.n, rate), rate)
    x = x.at_most(math.sqrt(form.exp_underflow / rate))
    exponent = _Exponent(x * x, SUBNORMAL_LIFT, unit=LN2 / rate)
    r = _square_less_multiples(x, exponent.n, rate)
    return _exp_of_remainder(r, rate, factor=2.0**-SUBNORMAL_LIFT) * exponent.lifted_power()


def _square_less_multiples(x: Vector, n: Vector, rate: float) -> Vector:
    if DTYPES[x.precision].size == 2:
        return _less_multiples(x * x, n, rate)
    form = FORMATS[x.element_type]
    return n.mul_add(-form.ln2_tail / rate, exact_mul_add(x, x, n * (-form.ln2_head / rate)))


def expm1_below_zero(x: Vector) -> Vector:
    """For x < 0. Elsewhere the result is meaningless, but it never traps."""
    # Among negative floats the larger bit pattern is the lower value, and an integer minimum is cheapest.
    saturation = x.like(FORMATS[x.element_type].expm1_saturation)
    return _expm1_of_clamped(x.bits.smaller_integer(saturation.bits).as_float())


def _expm1_of_clamped(x: Vector) -> Vector:
    """For x from the saturation up to zero."""
    exponent = _Exponent(x)
    # With float32's ln 2 the error n·2ⁿ·2e-9 stays below 0.04 ULP, so one term is enough.
    r = exponent.n.mul_add(-LN2, x) if x.element_type == "float32" else _less_multiples(x, exponent.n)
    power = exponent.lifted_power()
    return power.mul_add(_expm1_of_remainder(r), power - 1)


def expm1(x: Vector) -> Vector:
    form = FORMATS[x.element_type]
    clamped = x.at_least(form.expm1_saturation).at_most(form.exp_overflow)
    # Just below the overflow 2ⁿ is out of range, so large results are computed at half their size.
    is_large = x > 1
    exponent = _Exponent(clamped, is_large.choose(-1, x.like(0)))
    power, one = exponent.lifted_power(), is_large.choose(0.5, x.like(1))
    result = power.mul_add(_expm1_of_remainder(_less_multiples(clamped, exponent.n)), power - one)
    return x.equals(0).choose(x, is_large.choose(result + result, result))


def tanh(x: Vector) -> Vector:
    t = _expm1_of_clamped((abs(x) * -2).at_least(FORMATS[x.element_type].expm1_saturation))
    return abs(t / (t + 2)).with_sign_flipped_by(x)
