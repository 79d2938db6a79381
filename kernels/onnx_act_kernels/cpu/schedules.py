"""One loop nest per layout, all behind the calling convention in `glue/kernel.h`."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..formula import Kernel
from ..storage import stored_type
from ..summation import Sums, fold
from ..targets import Target
from ..tir import Expr, arguments, join, ramp, splat, when
from .elements import Elements
from .machine import Machine
from .order import direction_for, passes
from .sweep import Span, Sweep

PATTERN = 16


def schedule(kernel: Kernel, layout: str, target: Target) -> Any:
    machine = Machine(target)
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"calling_conv": 1, "global_symbol": kernel.symbol(layout)})
        nest = _Nest(kernel, machine)
        getattr(nest, layout)()
        if target.streams:
            with when(nest.stream != 0):
                machine.end_streaming()
    return machine.with_helpers(builder.get())


class _Nest:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, self.zero = kernel, machine, machine.index(0)
        stored = stored_type(kernel.dtype)
        pointers = {"x": stored, "dy": stored, "slope": kernel.dtype.computing, "out": stored}
        pointers |= dict.fromkeys(("totals", "carries", "params"), "float64")
        sizes = ("outer", "channels", "inner", "outer_stride", "channel_stride", "stream")
        given = arguments(pointers, dict.fromkeys(sizes, machine.index_type))
        self.tensors = {name: given[name] for name in ("x", "dy")}
        self.slope, self.out = given["slope"], given["out"]
        self.sums = Sums(given["totals"], given["carries"] if kernel.dtype.size == 8 else None)
        self.outer, self.channels, self.inner, self.outer_stride, self.channel_stride, self.stream = map(
            given.get, sizes
        )
        self.elements = Elements(kernel, machine, given["params"])
        self.reduces = kernel.formula.summand is not None
        self.inputs = [buffer for name, buffer in self.tensors.items() if name in kernel.formula.tensors]
        # The order of a sum must not depend on addresses.
        self.direction = (
            machine.index(1) if self.reduces else direction_for(machine, self.inputs, self.out, self.stream)
        )

    def flat(self) -> None:
        self._row(self.zero, None)

    def planar(self) -> None:
        lanes = self.elements.lanes
        with self._each(self.outer) as outer, self._each(self.channels) as channel:
            slope = T.Bind(self.slope[channel])
            base = T.Bind(outer * self.outer_stride + channel * self.channel_stride)
            if not self.reduces:
                self._row(base, lambda span: splat(slope, span.lanes))
                return
            index = ramp(self.zero, lanes)
            row = Sums(self._zeros(lanes), None if self.sums.carries is None else self._zeros(lanes))
            # One pass's float16 terms are folded in float32, at a relative error of 1.2e-7.
            self._row(base, lambda span: splat(slope, span.lanes), lambda _, terms: row.add(index, fold(terms, lanes)))
            carry = None if row.carries is None else fold(T.Bind(row.carries[index]))
            self.sums.add(channel, fold(T.Bind(row.totals[index])), carry)

    def packed(self) -> None:
        def accumulate(span: Span, terms: Expr) -> None:
            # The sums are padded, so a short row can use them as a whole vector.
            self.sums.add(ramp(span.offset, span.lanes), terms)

        with self._each(self.outer) as outer:
            base = T.Bind(outer * self.outer_stride)
            self._row(base, lambda span: self.slope[span.indices(self.zero)], accumulate, in_order=True)

    def blocked(self) -> None:
        with self._each(self.outer) as outer, self._each(self.channels) as channel:
            pattern = T.Bind(self.slope[ramp(channel * PATTERN, PATTERN)])
            base = T.Bind(outer * self.outer_stride + channel * self.channel_stride)
            self._row(base, lambda span: join([pattern] * (span.lanes // PATTERN)), period=PATTERN)

    def _each(self, count: Expr) -> Any:
        return passes(self.machine, self.zero, count, 1, self.direction)

    def _row(
        self,
        base: Expr,
        slope: Callable[[Span], Expr] | None,
        accumulate: Callable[[Span, Expr], None] | None = None,
        period: int | None = None,
        in_order: bool = False,
    ) -> None:
        elements, size = self.elements, self.kernel.dtype.size

        def compute(span: Span) -> Expr:
            inputs = self._load(base, span, self.kernel.formula.tensors)
            if slope:
                inputs["slope"] = T.Bind(slope(span))
            if self.reduces and accumulate:
                accumulate(span, elements.summand(inputs, span.lanes, span.fresh, in_order))
            return elements.result(inputs, span.lanes)

        lanes = period or elements.lanes
        unroll = max(1, elements.lanes * elements.unroll // lanes)
        # Moving the start would change the order of a sum with the address, or leave the slope's period.
        aligns = not self.reduces and not period
        stream = self.stream if self.machine.target.streams and lanes * size >= 16 else None
        sweep = Sweep(
            self.machine, self.inputs, self.out, size, lanes, unroll, aligns, stream, not slope, self.direction
        )
        sweep.row(base, self.inner, compute)

    def _load(self, base: Expr, span: Span, names: tuple[str, ...]) -> dict[str, Expr]:
        index = span.indices(base)
        return {name: T.Bind(buffer[index]) for name, buffer in self.tensors.items() if name in names}

    def _zeros(self, lanes: int) -> Any:
        buffer = T.alloc_buffer((lanes,), "float64", scope="local", layout=None)
        T.buffer_store(buffer, splat(tirx.const(0, "float64"), lanes), [ramp(self.zero, lanes)])
        return buffer
