"""Polynomials, rounding to whole numbers, and sums and products without rounding error."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..dtypes import DTYPES

if TYPE_CHECKING:
    from ..expression import Expression
    from ..vector import Vector


def polynomial[Value: (Vector, Expression)](t: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The lowest power comes first."""
    total = t.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.mul_add(t, coefficient)
    return total


def fraction_bits(x: Vector) -> int:
    return DTYPES[x.element_type].fraction_bits


def rounding_shift(x: Vector) -> float:
    """Adding this to a much smaller number rounds that to a whole one, and leaves it in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x)


def round_to_even(x: Vector) -> Vector:
    """Exact."""
    if x.arithmetic.has_rounding:
        return x.rounded_by_instruction()
    all_whole_from = 2.0 ** fraction_bits(x)
    size = abs(x)
    rounded = (size + all_whole_from) - all_whole_from
    return (size < all_whole_from).choose(rounded.with_sign_flipped_by(x), x)


def floor(x: Vector) -> Vector:
    nearest = round_to_even(x)
    return (nearest > x).choose(nearest - 1, nearest)


def sign(x: Vector) -> Vector:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def minimum(a: Vector, b: Vector) -> Vector:
    """NaN if either is."""
    return b.is_nan().choose(b, a.at_most(b))


def maximum(a: Vector, b: Vector) -> Vector:
    return b.is_nan().choose(b, a.at_least(b))


def exact_sum(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The rounded sum, and what the rounding dropped (Knuth's two-sum)."""
    total = a + b
    taken = total - a
    return total, (a - (total - taken)) + (b - taken)


def halves(x: Vector) -> tuple[Vector, Vector]:
    """Two numbers that add up to x, each with half of its digits, so that their products are exact."""
    dropped = fraction_bits(x) // 2 + 1
    head = (x.bits >> dropped << dropped).as_float()
    return head, x - head


def exact_product(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The rounded product, and what the rounding dropped."""
    product = a * b
    if a.arithmetic.has_fma:
        return product, a.mul_add(b, -product)
    (a_head, a_tail), (b_head, b_tail) = halves(a), halves(b)
    return product, (((a_head * b_head - product) + a_head * b_tail) + a_tail * b_head) + a_tail * b_tail


def exact_mul_add(a: Vector, b: Vector, c: Vector) -> Vector:
    if a.arithmetic.has_fma:
        return a.mul_add(b, c)
    product, dropped = exact_product(a, b)
    return (product + c) + dropped
