"""log, log1p and pow.

Each writes its argument as 2ⁿ·(1 + f), with 1 + f from √½ to √2. With s = f/(2 + f), log(1 + f) = 2s + 2s³/3 + ….
"""

import math
from array import array
from typing import TYPE_CHECKING

from .basic import exact_product, exact_sum, fraction_bits, polynomial, round_to_even
from .coefficients import LOG
from .exponential import FORMATS, SUBNORMAL_LIFT, exp

if TYPE_CHECKING:
    from ..vector import Vector

SERIES_TERMS = {"float32": 5, "float64": 12}
"""After the first two, for the logarithm inside pow."""
LARGEST_POWER = 2.0**70
"""Any base but 1 has left the range by then, and a product with this cannot overflow."""


def _split(size: Vector) -> tuple[Vector, Vector]:
    """n and f, for a positive, finite number."""
    bias, fraction = FORMATS[size.element_type].bias, fraction_bits(size)
    is_subnormal = size < 2.0 ** (1 - bias)
    normal = is_subnormal.choose(size * 2.0**SUBNORMAL_LIFT, size)
    # Moved so that the exponent field steps at √2, and not at 2.
    lowest = size.like(math.sqrt(0.5)).bits
    moved = normal.bits + (size.like(1).bits - lowest)
    fraction_mask = (1 << fraction) - 1
    mantissa = ((moved & fraction_mask) + lowest).as_float()
    # Few targets convert integer vectors to float64, so the field is put into the low bits of a float.
    offset = size.like(2.0**fraction)
    field = ((moved >> fraction) | offset.bits).as_float() - offset
    return field - is_subnormal.choose(bias + SUBNORMAL_LIFT, size.like(bias)), mantissa - 1


def _shortfall(f: Vector) -> Vector:
    """f − log(1 + f), for f from −1/2 to 1. It is small beside f, so its rounding errors count for little."""
    s = f / (f + 2)
    square = s * s
    return s * (-square).mul_add(polynomial(square, LOG[f.precision]), f)


def log1p_up_to_one(x: Vector) -> Vector:
    """For x from 0 to 1, and NaN."""
    return x - _shortfall(x)


def _log(x: Vector, correction: Vector) -> Vector:
    form = FORMATS[x.element_type]
    n, f = _split(abs(x))
    result = n.mul_add(form.ln2_head, f - (_shortfall(f) - n.mul_add(form.ln2_tail, correction)))
    result = x.equals(0).choose(-math.inf, (x < math.inf).choose(result, x))
    return (x < 0).choose(math.nan, result)


def log(x: Vector) -> Vector:
    return _log(x, x.like(0))


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    dropped = x - (rounded - 1)
    return x.equals(0).choose(x, _log(rounded, dropped / rounded))


def _long_log(size: Vector) -> tuple[Vector, Vector]:
    """The logarithm as a sum of two floats. pow multiplies its error by up to 745."""
    form = FORMATS[size.element_type]
    n, f = _split(size)
    divisor, divisor_tail = exact_sum(f, f.like(2))
    s = f / divisor
    product, product_tail = exact_product(s, divisor)
    s_tail = (((f - product) - product_tail) - s * divisor_tail) / divisor

    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    two_thirds = array("f" if size.element_type == "float32" else "d", [2 / 3])[0]
    numerator, denominator = two_thirds.as_integer_ratio()
    two_thirds_tail = (2 * denominator - 3 * numerator) / (3 * denominator)
    second, second_tail = exact_product(cube, s.like(two_thirds))
    second_tail = second_tail + square_tail.mul_add(s, cube_tail) * two_thirds + cube * two_thirds_tail
    series = [2 / (2 * term + 5) for term in range(SERIES_TERMS[size.element_type])]
    rest = cube * square * polynomial(square, series)

    head, first_dropped = exact_sum(n * form.ln2_head, s + s)
    head, second_dropped = exact_sum(head, second)
    change_by_s_tail = (s_tail + s_tail) * polynomial(square, (1, 1, 1))
    tail = first_dropped + second_dropped + second_tail + change_by_s_tail + n * form.ln2_tail + rest
    return exact_sum(head, tail)


def power(base: Vector, exponent: Vector) -> Vector:
    """With the special cases of C's pow."""
    size, clamped = abs(base), exponent.at_most(LARGEST_POWER).at_least(-LARGEST_POWER)
    logarithm, logarithm_tail = _long_log(size)
    argument, dropped = exact_product(clamped, logarithm)
    tail = clamped.mul_add(logarithm_tail, dropped).at_most(0.01).at_least(-0.01)  # larger only far out of range
    result = exp(argument, tail)

    grows = ~((size > 1) ^ (exponent > 0))
    # Where arithmetic flushes subnormals, this product is zero for them, as it was in the logarithm.
    is_zero_or_infinite = (size * 2.0**SUBNORMAL_LIFT).equals(0) | size.equals(math.inf)
    result = is_zero_or_infinite.choose(grows.choose(math.inf, size.like(0)), result)
    is_whole = round_to_even(clamped).equals(clamped)
    is_odd = is_whole & ~round_to_even(clamped * 0.5).equals(clamped * 0.5)
    result = is_odd.choose(result.with_sign_flipped_by(base), result)
    has_no_real_value = (base < 0) & ~is_whole & ~is_zero_or_infinite
    result = (has_no_real_value | base.is_nan() | exponent.is_nan()).choose(math.nan, result)
    return (exponent.equals(0) | base.equals(1)).choose(1, result)
