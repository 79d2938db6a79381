"""Running sums in float64 for the gradients of broadcast inputs."""

from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from .tir import Expr, cast, lane_count, local, pieces


class Sums(NamedTuple):
    totals: Any
    carries: Any | None
    """What rounding dropped from the totals. Only float64 data needs it to keep its bound at any length."""

    @classmethod
    def zeros(cls, count: int, with_carries: bool) -> Sums:
        """In local variables."""
        sums = cls(local(count, "float64"), local(count, "float64") if with_carries else None)
        for buffer in (sums.totals, sums.carries):
            if buffer is not None:
                for index in range(count):
                    T.buffer_store(buffer, tirx.const(0, "float64"), [index])
        return sums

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
