"""sin and cos. Each subtracts whole half turns from its argument, and takes the sine of the angle that is left."""

import math
from typing import TYPE_CHECKING

from .basic import exact_sum, fraction_bits, halves, polynomial, round_to_even, rounding_shift
from .coefficients import INVERSE_PI_HEX, SIN

if TYPE_CHECKING:
    from ..vector import Vector

# π as a sum of floats.
PI_TERMS = {
    "float32": (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
    "float64": (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33),
}
# The same with 30-bit terms, whose products with a count of half turns are exact in float64.
SHORT_PI_TERMS = (3.1415926553308964, -1.7411031384001463e-09, -7.006868793909636e-19, -2.2702237215044403e-28)
QUICK_UP_TO = 2.0**20
"""Larger arguments take a slow path."""
CHUNK_DIGITS = 6
CHUNK_COUNTS = {"float32": 8, "float64": 49}
"""Enough of 1/π for the largest argument, and for the one that lies closest to a multiple of π/2."""


def _sine_of_angle(r: Vector) -> Vector:
    """For |r| ≤ π/2."""
    square = r * r
    return (square * r).mul_add(polynomial(square, SIN[r.precision]), r)


def _angle(x: Vector, is_cosine: bool, pi_terms: tuple[float, ...]) -> Vector:
    """The angle within ±π/2 whose sine is sin(x) or cos(x)."""
    shift = rounding_shift(x)
    shifted = x.mul_add(1 / math.pi, 0.5) + shift if is_cosine else x.mul_add(1 / math.pi, shift)
    half_turns = (shifted - shift) - 0.5 if is_cosine else shifted - shift
    for term in pi_terms:
        x = half_turns.mul_add(-term, x)
    sign_if_odd = shifted.bits << (x.expr.ty.dtype.bits - 1)
    return (x.bits ^ sign_if_odd).as_float()


def _angle_of_large(size: Vector, is_cosine: bool, chunk_count: int) -> Vector:
    """`_angle` for any positive float64, by Payne and Hanek's method.

    The argument is multiplied by 1/π in exact pieces. Whole turns are dropped from each, and the rest is summed.
    """
    chunks = [int(INVERSE_PI_HEX[at * CHUNK_DIGITS : (at + 1) * CHUNK_DIGITS], 16) for at in range(chunk_count)]

    def add_chunk(chunk: Vector, scaled: Vector, half_turns: Vector, head: Vector, tail: Vector) -> list[Vector]:
        scaled = scaled * 16.0**-CHUNK_DIGITS
        for half in halves(scaled):
            piece = half * chunk
            head, dropped = exact_sum(head, piece - round_to_even(piece * 0.5) * 2)
            whole = round_to_even(head)
            half_turns = half_turns + whole
            head, tail = exact_sum(head - whole, tail + dropped)
        return [scaled, half_turns, head, tail]

    zero = size.like(0)
    _, half_turns, head, tail = size.loop(chunks, [size, zero, size.like(0.5) if is_cosine else zero, zero], add_chunk)
    angle = head.mul_add(math.pi, tail.mul_add(math.pi, head * PI_TERMS["float64"][1]))
    return round_to_even(half_turns * 0.5).equals(half_turns * 0.5).choose(angle, -angle)


def _sine_or_cosine(x: Vector, is_cosine: bool) -> Vector:
    size, own_type = abs(x), x.element_type
    if x.arithmetic.has_fma:
        quick = _angle(size, is_cosine, PI_TERMS[own_type])
    else:
        quick = _angle(size.converted("float64"), is_cosine, SHORT_PI_TERMS).converted(own_type)

    def slow() -> Vector:
        return _angle_of_large(size.converted("float64"), is_cosine, CHUNK_COUNTS[own_type]).converted(own_type)

    return _sine_of_angle((size > QUICK_UP_TO).rarely(slow, quick))


def sin(x: Vector) -> Vector:
    return _sine_or_cosine(x, is_cosine=False).with_sign_flipped_by(x)


def cos(x: Vector) -> Vector:
    rounds_to_one = abs(x) < 2.0 ** -(fraction_bits(x) // 2 + 1)  # the polynomial may miss 1 by its last digit
    return rounds_to_one.choose(1, _sine_or_cosine(x, is_cosine=True))


def small_sin(x: Vector) -> Vector:
    """For |x| ≤ 2, where every product in the reduction is exact."""
    return _sine_of_angle(_angle(x, is_cosine=False, pi_terms=PI_TERMS[x.element_type][:2]))


def small_cos(x: Vector) -> Vector:
    return _sine_of_angle(_angle(x, is_cosine=True, pi_terms=PI_TERMS[x.element_type][:2]))
