"""What outputs are held to, and what is found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnx_act_kernels.targets import Target

from ..definitions.activation import Entry


@dataclass(frozen=True)
class Standard:
    """The default is the bounds of our kernels."""

    max_ulp: float | None = None
    """In place of any other bound."""
    least_ulp: float = 0
    factor: float = 1
    """On our own bound."""
    flushes_subnormals: bool = False
    allows_stock_error: bool = False
    """Allow for the usual formulas, such as exp(x) − 1, which are accurate only in absolute terms."""
    foreign: bool = False
    """Another runtime's: a zero may have either sign, and a quantised tie may go either way."""

    @classmethod
    def of_target(cls, target: Target) -> Standard:
        return cls(flushes_subnormals=target.flushes_subnormals)

    def held_to(self, max_ulp: float | None) -> Standard:
        return self if max_ulp is None else replace(self, max_ulp=max_ulp, allows_stock_error=False)

    def bound(self, entry: Entry, params: Mapping[str, float] | None = None) -> float | None:
        """In ULP, or in codes. None if it must be worked out for each element, from the steps of a user's graph."""
        if entry.quantized:
            codes = 1 if self.foreign else 0
            return codes if self.max_ulp is None else min(self.max_ulp, codes)
        if self.max_ulp is not None:
            return self.max_ulp
        own = entry.bound(params)
        return None if own is None else max(self.least_ulp, self.factor * own.of(entry.dtype))


OUR_BOUNDS = Standard()
GRAPH_FORM = Standard(least_ulp=8, factor=2, foreign=True)
STOCK = Standard(least_ulp=4, flushes_subnormals=True, allows_stock_error=True, foreign=True)
FUNCTION_BODY = replace(STOCK, least_ulp=8, factor=2)
"""It may be the standard operator or the graph form."""


class Witness(NamedTuple):
    """The element that shows a verdict best."""

    output: str
    position: tuple[int, ...]
    inputs: dict[str, float]
    expected: float
    actual: float


class Verdict(NamedTuple):
    ok: bool
    worst_ulp: float
    bound: float
    elements: int
    """How many expected values were not NaN. Agreement on NaN alone proves nothing."""
    witness: Witness | None = None
    overflows_at: float = math.inf
    """The x nearest to zero at which a user's graph left the range on the way to a finite result."""

    def merge(self, other: Verdict) -> Verdict:
        worse = max(self, other, key=lambda verdict: (not verdict.ok, verdict.worst_ulp, verdict.elements > 0))
        overflows_at = min(self.overflows_at, other.overflows_at, key=abs)
        return worse._replace(elements=self.elements + other.elements, overflows_at=overflows_at)


NOTHING = Verdict(ok=True, worst_ulp=0, bound=0, elements=0)
