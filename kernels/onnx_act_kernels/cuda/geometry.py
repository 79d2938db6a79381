"""Which kernels one call launches, with what arguments and on what grid.

The same functions give numbers to the Python launcher and, fed with a `CExpression`, C source to the header.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..formula import Signature

THREADS = 128
FINISH_THREADS = 512
VECTOR_BYTES = 16
PLANAR_VECTORS, PACKED_VECTORS = 2, 4
"""Vectors per thread and input that are loaded before any is used."""
SHORT_ROW, LONGEST_PACKED_PERIOD, FEWEST_PACKED_ROWS = 64, 131072, 16
PARTIALS = "partials"
PACKED_THREADS, PLANAR_BLOCKS = 65536, 8192
"""These depend on no device, so neither does the order of a sum."""

Size = Any
"""An int or a `CExpression`."""


@dataclass(frozen=True)
class CExpression:
    """Of the type int64_t."""

    source: str

    def __str__(self) -> str:
        return self.source

    def __add__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} + {other})")

    def __mul__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} * {other})")

    def __rmul__(self, other: int) -> "CExpression":
        return CExpression(f"({other} * {self})")

    def __floordiv__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} / {other})")

    def __rfloordiv__(self, other: int) -> "CExpression":
        return CExpression(f"({other} / {self})")

    def __mod__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} % {other})")

    def __lt__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} < {other})")

    def __le__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} <= {other})")

    def __gt__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} > {other})")

    def __ge__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} >= {other})")

    def __and__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} & {other})")

    def __or__(self, other: Size) -> "CExpression":
        return CExpression(f"({self} | {other})")


def _choose(condition: Size, yes: Size, no: Size) -> Size:
    if isinstance(condition, CExpression):
        return CExpression(f"({condition} ? {yes} : {no})")
    return yes if condition else no


def _least(a: Size, b: Size) -> Size:
    return CExpression(f"onnx_act_min({a}, {b})") if CExpression in (type(a), type(b)) else min(a, b)


def _positive(a: Size) -> Size:
    return CExpression(f"onnx_act_positive({a})") if isinstance(a, CExpression) else max(a, 1)


def _ceil(a: Size, b: int) -> Size:
    return (a + (b - 1)) // b


class Launch(NamedTuple):
    layout: str
    blocks: Size
    """Nothing is launched if this is 0."""
    threads: int
    sizes: dict[str, Size]


def pointers(layout: str, signature: Signature) -> tuple[str, ...]:
    """A kernel's arguments are these pointers, then its launch's sizes, then the parameters."""
    if layout == "finish":
        return (PARTIALS, *signature.summed_outputs)
    if layout == "flat":
        return (*signature.tensors, *signature.element_outputs)
    return (*signature.tensors, *signature.element_outputs, PARTIALS)


def flat_vectors(signature: Signature) -> int:
    """Per thread and input."""
    return 4 if len(signature.elements) == 1 else 2


def plan(signature: Signature, item_size: int, outer: Size, channels: Size, inner: Size) -> tuple[list[Launch], Size]:
    """The launches in order, and how many float64 partial sums they need room for. Those of several sums alternate."""
    lanes, period = VECTOR_BYTES // item_size, channels * inner
    n = outer * period
    if not signature.summed_outputs:
        tile = THREADS * lanes * flat_vectors(signature)
        sizes = {"n": n} | ({"channels": channels, "inner": inner} if signature.broadcasts else {})
        # The first vector starts before the data if that aligns the output.
        return [Launch("flat", _choose(n > 0, _ceil(n + (lanes - 1), tile), 0), THREADS, sizes)], 0

    # Short or ragged rows: each thread keeps the same few channels and strides over the whole tensor.
    is_ragged = inner % lanes > 0
    packed = (inner < SHORT_ROW) | (is_ragged & (period <= LONGEST_PACKED_PERIOD) & (outer >= FEWEST_PACKED_ROWS))
    unit = _positive(_choose(period % lanes > 0, period * lanes, period))
    width = unit * _positive(_least(PACKED_THREADS * lanes, n // PACKED_VECTORS) // unit)
    # Long rows: each block works on one channel.
    passes = _ceil(outer * _ceil(inner, lanes), THREADS * PLANAR_VECTORS)
    splits = _least(_ceil(passes, 2), _positive(PLANAR_BLOCKS // _positive(channels)))
    count, shape = _choose(packed, _least(width, n), channels * splits), {"channels": channels, "inner": inner}
    run = _positive(_choose(packed, inner, splits))
    return [
        Launch("packed", _choose(packed, _ceil(count, lanes * THREADS), 0), THREADS, {"n": n, **shape, "width": width}),
        Launch("planar", _choose(packed, 0, count), THREADS, {"outer": outer, **shape, "splits": splits}),
        Launch("finish", channels, FINISH_THREADS, {"count": count, "channels": channels, "run": run}),
    ], count * len(signature.summed_outputs)


def symbolic_plan(signature: Signature, item_size: int) -> tuple[list[Launch], Size]:
    sizes = map(CExpression, ("outer", "channels", "inner")) if signature.broadcasts else (1, 1, CExpression("n"))
    return plan(signature, item_size, *sizes)


def symbol(name: str, layout: str) -> str:
    return f"onnx_act_{name}_{layout}"
