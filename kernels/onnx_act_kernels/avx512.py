"""AVX-512's own instructions for the elementary functions, on any whole number of registers."""

from collections.abc import Sequence

from tvm import tirx

from .tir import Expr, element_type, join, like, pieces, view

REGISTER_BITS = 512
CURRENT_ROUNDING = 4
SMALLER_SIZE_WITH_FIRST_SIGN = 2


def scale(x: Expr, exponent: Expr) -> Expr:
    """x times 2 to the power of the exponent rounded down. It may overflow or become subnormal, and rounds once."""
    return _masked("scalef", x, exponent)


def limit(x: Expr, size: Expr) -> Expr:
    """x, clamped to ±size. NaN becomes one of the two ends."""
    return _masked("range", x, size, tirx.const(SMALLER_SIZE_WITH_FIRST_SIGN, "int32"))


def look_up(table: Sequence[float], index: Expr) -> Expr:
    """One of 16 float32 values, by the low four bits of each float32 lane."""
    values = join([like(tirx.const(0, "float32"), value) for value in table])
    name, parts = "llvm.x86.avx512.permvar.sf.512", pieces(view("int32", index), len(table))
    return join([tirx.call_llvm_pure_intrin(str(values.ty.dtype), name, values, part) for part in parts])


def _masked(instruction: str, a: Expr, b: Expr, *settings: Expr) -> Expr:
    lanes = REGISTER_BITS // a.ty.dtype.bits
    name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if element_type(a) == 'float32' else 'pd'}.512"
    every_lane, rounding = tirx.const(-1, f"int{lanes}"), tirx.const(CURRENT_ROUNDING, "int32")
    pairs = zip(pieces(a, lanes), pieces(b, lanes), strict=True)
    return join(
        [tirx.call_llvm_pure_intrin(str(x.ty.dtype), name, x, y, *settings, x, every_lane, rounding) for x, y in pairs]
    )
