"""Running sums in float64 for the slope gradient."""

from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from .tir import Expr, cast, lane_count, pieces


class Sums(NamedTuple):
    totals: Any
    carries: Any | None
    """What rounding dropped from the totals. Only float64 data needs it to keep its bound at any length."""

    def add(self, index: Expr, term: Expr, carry: Expr | None = None) -> None:
        term = T.Bind(cast("float64", term))
        before = T.Bind(self.totals[index])
        after = T.Bind(tirx.Add(before, term))
        T.buffer_store(self.totals, after, [index])
        if self.carries is not None:
            taken = T.Bind(tirx.Sub(after, before))  # Knuth's two-sum
            lost = tirx.Add(tirx.Sub(before, tirx.Sub(after, taken)), tirx.Sub(term, taken))
            lost = lost if carry is None else tirx.Add(lost, carry)
            T.buffer_store(self.carries, tirx.Add(self.carries[index], lost), [index])


def fold(value: Expr, lanes: int = 1) -> Expr:
    """Add halves of a vector until `lanes` are left."""
    while lane_count(value) > lanes:
        value = T.Bind(tirx.Add(*pieces(value, lane_count(value) // 2)))
    return value
