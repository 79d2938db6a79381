"""One loop nest per layout, all behind the calling convention in `glue/kernel.h`."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..kernel import Kernel
from ..storage import stored_type
from ..summation import Sums, fold
from ..targets import Target
from ..tir import Expr, arguments, buffer_at, cast, join, ramp, splat, when
from .elements import Elements
from .machine import Machine
from .order import direction_for, passes
from .sweep import Span, Sweep

PATTERN = 16
"""In the blocked layout, a broadcast input has this many values per channel, which repeat along the row."""
SIZES = ("sum_stride", "outer", "channels", "inner", "outer_stride", "channel_stride", "stream")
Broadcasts = Callable[[Span], list[Expr]]
"""Gives each broadcast input's vector for a span."""
Accumulate = Callable[[Span, list[Expr]], None]
"""Adds a span's terms to each sum."""


def schedule(kernel: Kernel, layout: str, target: Target) -> Any:
    machine = Machine(target)
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"calling_conv": 1, "global_symbol": kernel.symbol(layout)})
        nest = _Nest(kernel, machine)
        getattr(nest, layout)()
        if target.streams:
            with when(nest.sizes["stream"] != 0):
                machine.end_streaming()
    return machine.with_helpers(builder.get())


class _Nest:
    """Declares the arguments of an `oa_loop`. Each public method emits the loops of one layout."""

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, self.zero = kernel, machine, machine.index(0)
        signature, dtype, address_type = kernel.signature, kernel.dtype, f"uint{machine.target.pointer_bits}"
        pointers = {"inputs": address_type, "outputs": address_type, "sums": "float64", "scalars": "float64"}
        given = arguments(pointers, dict.fromkeys(SIZES, machine.index_type))
        self.sizes = {name: given[name] for name in SIZES}

        def buffers(table: str, first: int, names: tuple[str, ...], element: str) -> list[Any]:
            return [buffer_at(cast("uint64", given[table][first + at]), element) for at in range(len(names))]

        self.inputs = buffers("inputs", 0, signature.elements, stored_type(dtype))
        self.broadcasts = buffers("inputs", len(self.inputs), signature.broadcasts, dtype.computing)
        self.outputs = buffers("outputs", 0, signature.element_outputs, stored_type(dtype))

        def sum_array(number: int) -> Any:
            return buffer_at(tirx.address_of(given["sums"][self.sizes["sum_stride"] * number]), "float64")

        self.with_carries = dtype.name == "float64"
        self.sums = [
            Sums(totals=sum_array(2 * at), carries=sum_array(2 * at + 1) if self.with_carries else None)
            for at in range(len(signature.summed_outputs))
        ]
        self.elements = Elements(kernel, machine, given["scalars"])
        if self.sums:  # the order of a sum must not depend on addresses
            self.direction = machine.index(1)
        else:
            self.direction = direction_for(machine, self.inputs, self.outputs[0], self.sizes["stream"])

    def flat(self) -> None:
        self._row(self.zero, lambda span: [])

    def planar(self) -> None:
        lanes = self.elements.lanes
        with self._each("outer") as outer, self._each("channels") as channel:
            values = [T.Bind(buffer[channel]) for buffer in self.broadcasts]
            row_sums, index = [Sums.zeros(lanes, self.with_carries) for _ in self.sums], ramp(self.zero, lanes)

            def accumulate(span: Span, terms: list[Expr]) -> None:
                # One pass's float16 terms are folded in float32, at a relative error of 1.2e-7.
                for row_sum, term in zip(row_sums, terms, strict=True):
                    row_sum.add(index, fold(term, lanes))

            self._row(self._base(outer, channel), lambda span: [splat(v, span.lanes) for v in values], accumulate)
            for total, row_sum in zip(self.sums, row_sums, strict=True):
                carry = fold(T.Bind(row_sum.carries[index])) if row_sum.carries is not None else None
                total.add(channel, fold(T.Bind(row_sum.totals[index])), carry)

    def packed(self) -> None:
        def broadcasts(span: Span) -> list[Expr]:
            return [buffer[span.indices(self.zero)] for buffer in self.broadcasts]

        def accumulate(span: Span, terms: list[Expr]) -> None:
            # The sums are padded, so a short row can use them as a whole vector.
            for total, term in zip(self.sums, terms, strict=True):
                total.add(ramp(span.offset, span.lanes), term)

        with self._each("outer") as outer:
            self._row(T.Bind(outer * self.sizes["outer_stride"]), broadcasts, accumulate, terms_in_order=True)

    def blocked(self) -> None:
        with self._each("outer") as outer, self._each("channels") as channel:
            patterns = [T.Bind(buffer[ramp(channel * PATTERN, PATTERN)]) for buffer in self.broadcasts]

            def broadcasts(span: Span) -> list[Expr]:
                return [join([pattern] * (span.lanes // PATTERN)) for pattern in patterns]

            self._row(self._base(outer, channel), broadcasts, period=PATTERN)

    def _each(self, axis: str) -> Any:
        return passes(self.machine, self.zero, self.sizes[axis], width=1, direction=self.direction)

    def _base(self, outer: Expr, channel: Expr) -> Expr:
        return T.Bind(outer * self.sizes["outer_stride"] + channel * self.sizes["channel_stride"])

    def _row(
        self,
        base: Expr,
        broadcasts: Broadcasts,
        accumulate: Accumulate | None = None,
        period: int | None = None,
        terms_in_order: bool = False,
    ) -> None:
        """`period` is that of the broadcast inputs along the row, if each vector must start one."""
        elements, size = self.elements, self.kernel.dtype.size

        def compute(span: Span) -> list[Expr]:
            loaded = [buffer[span.indices(base)] for buffer in self.inputs] + broadcasts(span)
            outputs, terms = elements.compute([T.Bind(each) for each in loaded], span.fresh, terms_in_order)
            if accumulate:
                accumulate(span, terms)
            return [T.Bind(output) for output in outputs]

        lanes = period or elements.lanes
        can_stream = self.machine.target.streams and lanes * size >= 16
        sweep = Sweep(
            machine=self.machine,
            inputs=self.inputs,
            outputs=self.outputs,
            item_size=size,
            lanes=lanes,
            unroll=max(1, elements.lanes * elements.unroll // lanes),
            # Moving the start would change the order of a sum with the address, or leave the period.
            aligns=not self.sums and not period,
            stream=self.sizes["stream"] if can_stream else None,
            is_only_row=not self.broadcasts,
            direction=self.direction,
        )
        sweep.row(base, self.sizes["inner"], compute)
