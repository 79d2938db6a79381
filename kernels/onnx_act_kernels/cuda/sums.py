"""The gradients of broadcast inputs: each thread's running sums, and their sum over a block."""

from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from ..lowering import Factors
from ..summation import Sums
from ..tir import Expr, cast, fma, like, local, when
from .vectors import Window

LIFT = 2.0**64
"""Terms are scaled by this, so that none that could count in a float32 result underflows."""
LARGEST_LIFTED = 2.0**100
"""Below this, a thread's total cannot overflow."""


class RunningSums:
    """One sum for a whole vector, or one for each of its lanes.

    Most GPUs do float64 at a 64th of float32's speed. So unless the data is float64, the terms are multiplied and
    added in float32, with Kahan's compensation. Only a vector with a huge term, an infinity or NaN takes float64.
    """

    def __init__(self, count: int, computing: str) -> None:
        self.count, self.is_float64 = count, computing == "float64"
        self.wide = Sums.zeros(count, with_carries=self.is_float64)
        if not self.is_float64:
            self.lifted, self.excess = _zeros(count), _zeros(count)

    def add(self, window: Window, terms: list[Factors]) -> None:
        terms = _zero_outside(window, terms)
        groups = [terms] if self.count == 1 else [[term] for term in terms]
        if self.is_float64:
            self._add_in_float64(groups)
            return
        lifted = [_lifted_sum(group) for group in groups]
        size = _size(lifted[0])
        for value in lifted[1:]:
            size = T.Bind(tirx.Add(size, _size(value)))
        with T.If(tirx.LT(size, like(size, LARGEST_LIFTED))):
            with T.Then():
                for at, value in enumerate(lifted):
                    self._add_compensated(at, value)
            with T.Else():
                self._add_in_float64(groups)

    def total(self, at: int) -> Expr:
        """In float64."""
        if self.is_float64:
            return corrected_total(self.wide, at)
        lifted = T.Bind(cast("float64", tirx.Sub(self.lifted[at], self.excess[at])))
        return fma(lifted, like(lifted, 1 / LIFT), self.wide.totals[at])

    def _add_compensated(self, at: int, value: Expr) -> None:
        before, corrected = T.Bind(self.lifted[at]), T.Bind(tirx.Sub(value, self.excess[at]))
        after = T.Bind(tirx.Add(before, corrected))
        T.buffer_store(self.excess, tirx.Sub(tirx.Sub(after, before), corrected), [at])
        T.buffer_store(self.lifted, after, [at])

    def _add_in_float64(self, groups: list[list[Factors]]) -> None:
        for at, group in enumerate(groups):
            for a, b in group:
                self.wide.add(at, tirx.Mul(cast("float64", a), cast("float64", b)))


def corrected_total(sums: Sums, at: int) -> Expr:
    if sums.carries is None:
        return sums.totals[at]
    corrected = T.Bind(tirx.Add(sums.totals[at], sums.carries[at]))
    return tirx.Select(tirx.EQ(corrected, corrected), corrected, sums.totals[at])  # an infinity makes a NaN carry


class BlockSums:
    """float64 values in shared memory, which a block adds in a fixed tree, so that every run has the same bits."""

    def __init__(self, length: int, thread: Expr, threads: int) -> None:
        self.length, self.thread, self.threads = length, thread, threads
        self.values = T.alloc_buffer((length,), "float64", scope="shared", layout=None)

    def fold(self, used: Expr, period: Expr) -> None:
        """Of the first `used` values, add each to the one at its place modulo the period."""
        levels = self.length.bit_length() - 1
        with T.serial(0, levels) as level:
            distance = T.Bind(period << (levels - 1 - level))
            synchronise()
            with T.serial(self.thread, tirx.Min(distance, used - distance), step=self.threads) as at:
                T.buffer_store(self.values, tirx.Add(self.values[at], self.values[at + distance]), [at])
        synchronise()


def synchronise() -> None:
    T.evaluate(tirx.call_extern("void", "__syncthreads"))


def _zeros(count: int) -> Any:
    values = local(count, "float32")
    for at in range(count):
        T.buffer_store(values, tirx.const(0, "float32"), [at])
    return values


def _size(value: Expr) -> Expr:
    return tirx.call_pure_extern("float32", "fabsf", value)


def _lifted_sum(terms: list[Factors]) -> Expr:
    (a, b), *others = terms
    total = T.Bind(tirx.Mul(tirx.Mul(a, like(a, LIFT)), b))
    for a, b in others:
        total = T.Bind(fma(tirx.Mul(a, like(a, LIFT)), b, total))
    return total


def _zero_outside(window: Window, terms: list[Factors]) -> list[Factors]:
    """Both factors, since the other may be infinite."""
    factors = [factor for term in terms for factor in term]
    kept = local(len(factors), str(factors[0].ty.dtype))
    for at, factor in enumerate(factors):
        T.buffer_store(kept, factor, [at])
    with when(tirx.Not(window.is_whole())):
        held = window.held_lanes()
        for at, factor in enumerate(factors):
            T.buffer_store(kept, tirx.Select(held[at // 2], factor, like(factor, 0)), [at])
    return [(T.Bind(kept[at]), T.Bind(kept[at + 1])) for at in range(0, len(factors), 2)]
