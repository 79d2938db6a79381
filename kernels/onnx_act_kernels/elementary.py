"""exp and expm1 for arguments up to zero, in plain arithmetic that vectorises on every target.

Both write x = n·ln 2 + r with |r| ≤ ln(2)/2 and approximate p = expm1(r), so that exp(x) = 2ⁿ·p + 2ⁿ and
expm1(x) = 2ⁿ·p + (2ⁿ − 1), each rounded once. Above about +88 the results are meaningless, but never trap:
formulas select the other branch there. `docs/accuracy.md` has the worst errors and their inputs.
"""

import math
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from .dtypes import DTYPES
from .tir import Expr, bits, element_type, fma, like, view

# q in expm1(r) ≈ r + r²·q(r), lowest power first, by the type of the result. From tools/fit_coefficients.py.
COEFFICIENTS = {
    "bfloat16": (0.5034282803535461, 0.16613467037677765),  # relative error 4.4e-04
    "float16": (0.500103235244751, 0.16754496097564697, 0.04085369035601616),  # relative error 1.2e-05
    "float32": (
        0.4999998211860657,
        0.16666516661643982,
        0.04167068749666214,
        0.008369099348783493,
        0.0013702200958505273,
    ),  # relative error 6.8e-09
    "float64": (
        0.5,
        0.16666666666665944,
        0.04166666666660156,
        0.008333333333767417,
        0.0013888888927770056,
        0.0001984126896159861,
        2.4801507468892942e-05,
        2.755804014968602e-06,
        2.7625662923896437e-07,
        2.4864957202732006e-08,
    ),  # relative error 1.2e-17
}


class Format(NamedTuple):
    bias: int
    ln2_head: float
    """Short enough that n times it is exact."""
    ln2_tail: float
    saturation: float
    """At and below this, expm1 rounds to −1."""


FORMATS = {
    "float32": Format(127, 0.693145751953125, 1.4286068203094173e-06, -18.0),
    "float64": Format(1023, 0.6931471803691238, 1.9082149292705877e-10, -38.0),
}


def expm1(x: Expr, result_type: str) -> Expr:
    """Within 1 ULP for x < 0. Zero loses its sign and NaN is not kept: formulas select x itself for those."""
    computing = element_type(x)
    # Among negative floats the larger bit pattern is the lower value, and an integer minimum is cheapest.
    clamped = T.Bind(view(computing, tirx.Min(bits(x), bits(like(x, FORMATS[computing].saturation)))))
    # With float32's ln 2 the error n·2ⁿ·2e-9 stays below 0.04 ULP, so one term is enough.
    scale, p = _reduce(clamped, result_type, split_ln2=computing == "float64")
    return fma(scale, p, tirx.Sub(scale, like(x, 1)))


def exp(x: Expr, result_type: str) -> Expr:
    """Within 1 ULP while the result is normal; below that it may be zero. NaN gives NaN."""
    lowest = like(x, -FORMATS[element_type(x)].bias * math.log(2))
    clamped = T.Bind(tirx.Select(tirx.GT(lowest, x), lowest, x))
    scale, p = _reduce(clamped, result_type, split_ln2=DTYPES[result_type].size > 2)
    return fma(scale, p, scale)


def _reduce(x: Expr, result_type: str, split_ln2: bool) -> tuple[Expr, Expr]:
    """2ⁿ and expm1(r)."""
    computing = element_type(x)
    form, fraction_bits = FORMATS[computing], DTYPES[computing].fraction_bits
    # Adding this rounds to an integer, and leaves n + bias in the low bits.
    magic = like(x, 1.5 * 2.0**fraction_bits + form.bias)
    shifted = fma(x, like(x, 1 / math.log(2)), magic)
    scale = T.Bind(view(computing, bits(shifted) << like(bits(x), fraction_bits)))
    n = T.Bind(tirx.Sub(shifted, magic))
    r = x
    for term in (form.ln2_head, form.ln2_tail) if split_ln2 else (math.log(2),):
        r = fma(n, like(x, -term), r)
    *lower, highest = COEFFICIENTS[result_type]
    q = like(x, highest)
    for coefficient in reversed(lower):
        q = fma(q, r, like(x, coefficient))
    return scale, fma(T.Bind(tirx.Mul(r, r)), q, r)
