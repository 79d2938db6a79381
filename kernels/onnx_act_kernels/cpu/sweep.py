"""The loop that covers one row with vectors, whatever its length and alignment."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from ..tir import Expr, cast, like, pick, ramp, splat, when
from .machine import Machine
from .order import passes

ALIGN_FROM_VECTORS = 16


class Span(NamedTuple):
    """The elements of a row that one vector holds."""

    offset: Expr
    lanes: int
    fresh: Expr | None = None
    """The lanes that no other span covers, if there can be others."""
    last: Expr | None = None
    """In a row shorter than the vector, the element that the spare lanes repeat."""

    def indices(self, base: Expr) -> Expr:
        if self.last is None:
            return ramp(base + self.offset, self.lanes)
        lanes = tirx.Min(lane_numbers(self.lanes), splat(cast("int32", self.last), self.lanes))
        return splat(base + self.offset, self.lanes) + cast(str(base.ty.dtype), lanes)

    def store(self, buffer: Any, base: Expr, value: Expr) -> None:
        if self.last is None:
            T.buffer_store(buffer, value, [self.indices(base)])
            return
        value = T.Bind(value)
        for lane in reversed(range(self.lanes)):  # downwards, so that the real last element is written last
            T.buffer_store(buffer, pick(value, [lane]), [base + self.offset + tirx.Min(like(base, lane), self.last)])


def lane_numbers(lanes: int) -> Expr:
    return ramp(tirx.const(0, "int32"), lanes)


def short_span(offset: Expr, count: Expr, lanes: int) -> Span:
    return Span(offset, lanes, lane_numbers(lanes) < splat(cast("int32", count), lanes), count - 1)


class Sweep(NamedTuple):
    """Every element goes through the same vector code, so its result cannot depend on where it lies.

    The ends of a row are whole vectors that overlap the loop's. They are computed before the loop and stored after
    it, which makes the overlap harmless in place too.
    """

    machine: Machine
    inputs: list[Any]
    out: Any
    item_size: int
    lanes: int
    unroll: int
    aligns: bool
    stream: Expr | None
    is_only_row: bool
    """The glue aligns such a row for streaming. Others start where they must, and stream in smaller pieces."""
    direction: Expr

    def row(self, base: Expr, length: Expr, compute: Callable[[Span], Expr]) -> None:
        with T.If(length >= self.lanes):
            with T.Then():
                self._long_row(base, length, compute)
            with T.Else():
                span = short_span(like(base, 0), length, self.lanes)
                span.store(self.out, base, compute(span))

    def _long_row(self, base: Expr, length: Expr, compute: Callable[[Span], Expr]) -> None:
        lanes, wide, zero = self.lanes, self.lanes * self.unroll, like(base, 0)
        address = T.Bind(self.machine.address(self.out, base))
        target, streams = self.machine.target, None
        alignment = lanes * self.item_size if self.is_only_row else 16
        if self.stream is not None:
            streams = T.Bind(tirx.all(self.stream != 0, address & alignment - 1 == 0, length & lanes - 1 == 0))

        def prefetch(span: Span) -> None:
            for buffer in self.inputs if span.lanes == wide else ():
                self.machine.prefetch(buffer, base + span.offset, wide * self.item_size, self.direction)

        def store(span: Span, value: Expr) -> None:
            if streams is None:
                span.store(self.out, base, value)
                return
            with T.If(streams):
                with T.Then():
                    self.machine.stream(self.out, base + span.offset, value, alignment)
                    if not (target.always_prefetches or self.is_only_row):
                        prefetch(span)
                with T.Else():
                    span.store(self.out, base, value)

        start = zero
        if self.aligns:
            worthwhile = length >= ALIGN_FROM_VECTORS * lanes
            worthwhile = worthwhile if streams is None else tirx.all(worthwhile, tirx.Not(streams))
            start = T.Bind(tirx.Select(worthwhile, zero - tirx.truncdiv(address, self.item_size) & lanes - 1, zero))
            head = T.alloc_buffer((lanes,), self.out.ty.dtype, scope="local", layout=None)
            with when(start > 0):
                Span(zero, lanes).store(head, zero, compute(Span(zero, lanes)))
        end = T.Bind(start + (length - start - 1 & -lanes))
        covered = splat(cast("int32", end - (length - lanes)), lanes)
        tail = Span(length - lanes, lanes, fresh=lane_numbers(lanes) >= covered)
        tail_value = T.Bind(compute(tail))
        self.machine.barrier()

        middle = T.Bind(start + (end - start & -wide))
        loops = (start, middle, wide, self.direction), (middle, end, lanes, like(base, 1))
        for first, stop, width, direction in loops[: 1 + (wide > lanes)]:
            with passes(self.machine, first, stop, width, direction) as offset:
                span = Span(offset, width)
                if target.always_prefetches:
                    prefetch(span)
                store(span, T.Bind(compute(span)))
        store(tail, tail_value)
        if self.aligns:
            with when(start > 0):
                Span(zero, lanes).store(self.out, base, head[ramp(zero, lanes)])
