"""The loop that covers one row with vectors, whatever its length and alignment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from ..tir import Expr, cast, like, local, pick, ramp, splat, when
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
        for lane in reversed(range(self.lanes)):  # downwards, so that the real last element is written last
            T.buffer_store(buffer, pick(value, [lane]), [base + self.offset + tirx.Min(like(base, lane), self.last)])


def lane_numbers(lanes: int) -> Expr:
    return ramp(tirx.const(0, "int32"), lanes)


def short_span(offset: Expr, count: Expr, lanes: int) -> Span:
    return Span(offset, lanes, lane_numbers(lanes) < splat(cast("int32", count), lanes), count - 1)


Compute = Callable[[Span], list[Expr]]
"""Emits the code for one span, and gives the vector to store in each output."""


@dataclass
class Sweep:
    """Every element goes through the same vector code, so its result cannot depend on where it lies.

    The ends of a row are whole vectors that overlap the loop's. They are computed before the loop and stored after
    it, which makes the overlap harmless in place too.
    """

    machine: Machine
    inputs: list[Any]
    outputs: list[Any]
    item_size: int
    lanes: int
    unroll: int
    aligns: bool
    """Whether the loop may start a few elements into the row, so that the first output's stores are aligned."""
    stream: Expr | None
    """Nonzero if the caller wants the stores to go past the cache. None if they cannot."""
    is_only_row: bool
    """The glue aligns such a row for streaming. Others start where they must, and stream in smaller pieces."""
    direction: Expr

    def row(self, base: Expr, length: Expr, compute: Compute) -> None:
        with T.If(length >= self.lanes):
            with T.Then():
                self._long_row(base, length, compute)
            with T.Else():
                span = short_span(like(base, 0), length, self.lanes)
                self._store(span, base, compute(span))

    def _long_row(self, base: Expr, length: Expr, compute: Compute) -> None:
        lanes, wide, zero = self.lanes, self.lanes * self.unroll, like(base, 0)
        streams = self._streams(base, length)
        start, head = zero, Span(zero, lanes)
        if self.aligns:
            start = self._aligned_start(base, length, streams)
            head_values = [local(lanes, str(output.ty.dtype)) for output in self.outputs]
            with when(start > 0):
                for kept, value in zip(head_values, compute(head), strict=True):
                    head.store(kept, zero, value)
        end = T.Bind(start + _rounded_down(length - start - 1, lanes))
        covered = splat(cast("int32", end - (length - lanes)), lanes)
        tail = Span(length - lanes, lanes, fresh=lane_numbers(lanes) >= covered)
        tail_values = compute(tail)
        self.machine.barrier()

        middle = T.Bind(start + _rounded_down(end - start, wide))
        with passes(self.machine, start, middle, wide, self.direction) as offset:
            span = Span(offset, wide)
            if self.machine.target.always_prefetches:
                self._prefetch(span, base)
            self._store_or_stream(span, base, compute(span), streams)
        if wide > lanes:
            with passes(self.machine, middle, end, lanes, direction=like(base, 1)) as offset:
                span = Span(offset, lanes)
                self._store_or_stream(span, base, compute(span), streams)
        self._store_or_stream(tail, base, tail_values, streams)
        if self.aligns:
            with when(start > 0):
                self._store(head, base, [kept[ramp(zero, lanes)] for kept in head_values])

    @property
    def _stream_alignment(self) -> int:
        return self.lanes * self.item_size if self.is_only_row else 16

    def _streams(self, base: Expr, length: Expr) -> Expr | None:
        """Whether this row's stores go past the cache."""
        if self.stream is None:
            return None
        addresses = [self.machine.address(output, base) for output in self.outputs]
        are_aligned = [_is_multiple(address, self._stream_alignment) for address in addresses]
        return T.Bind(tirx.all(self.stream != 0, *are_aligned, _is_multiple(length, self.lanes)))

    def _aligned_start(self, base: Expr, length: Expr, streams: Expr | None) -> Expr:
        worthwhile, zero = length >= ALIGN_FROM_VECTORS * self.lanes, like(base, 0)
        if streams is not None:
            worthwhile = tirx.all(worthwhile, tirx.Not(streams))
        element_number = tirx.truncdiv(self.machine.address(self.outputs[0], base), self.item_size)
        return T.Bind(tirx.Select(worthwhile, (zero - element_number) & (self.lanes - 1), zero))

    def _prefetch(self, span: Span, base: Expr) -> None:
        for buffer in self.inputs:
            self.machine.prefetch(buffer, base + span.offset, span.lanes * self.item_size, self.direction)

    def _store(self, span: Span, base: Expr, values: list[Expr]) -> None:
        for output, value in zip(self.outputs, values, strict=True):
            span.store(output, base, value)

    def _store_or_stream(self, span: Span, base: Expr, values: list[Expr], streams: Expr | None) -> None:
        if streams is None:
            self._store(span, base, values)
            return
        with T.If(streams):
            with T.Then():
                for output, value in zip(self.outputs, values, strict=True):
                    self.machine.stream(output, base + span.offset, value, self._stream_alignment)
                is_main_loop = span.lanes == self.lanes * self.unroll
                if is_main_loop and not self.machine.target.always_prefetches and not self.is_only_row:
                    self._prefetch(span, base)
            with T.Else():
                self._store(span, base, values)


def _is_multiple(number: Expr, power_of_two: int) -> Expr:
    return (number & (power_of_two - 1)) == 0


def _rounded_down(number: Expr, power_of_two: int) -> Expr:
    return number & -power_of_two
