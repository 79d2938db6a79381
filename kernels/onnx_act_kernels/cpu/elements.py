"""What a CPU kernel does to one vector of stored elements."""

from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from .. import storage
from ..dtypes import DTYPES
from ..kernel import Kernel
from ..lowering import Known, Lowering, sign_test
from ..tir import Expr, buffer_at, cast, fenced, lane_count, like, local, opaque, ramp, splat
from .machine import Machine

Loaded = list[Expr]
"""One vector of each tensor input, as it is stored."""


class Elements:
    def __init__(self, kernel: Kernel, machine: Machine, scalars: Any) -> None:
        self.kernel, self.machine, self.target = kernel, machine, machine.target
        self.formula, self.dtype = kernel.formula, kernel.dtype
        self.element_count = len(kernel.signature.elements)
        self.lowering = Lowering(kernel, self.target.has_fma, self.target.has_avx512, self.target.has_rounding)
        self.scalars = {name: T.Bind(cast(self.dtype.computing, scalars[at])) for at, name in enumerate(kernel.scalars)}
        self.table = None
        if kernel.takes_table:
            self.table = buffer_at(tirx.address_of(scalars[0]), "uint8")
        elif kernel.is_tabulated:
            self.table = self._tabulate()

        # Choosing between 16-bit elements as they are stored takes half the instructions. Where arithmetic flushes
        # subnormals, bits keep a ReLU exact; but beside a product, the test must flush as the product does.
        if self.target.flushes_subnormals and self.dtype.name in ("float32", "bfloat16"):
            self.selects_stored = kernel.only_selects
        else:
            self.selects_stored = self.dtype.size == 2
        is_unconverted = kernel.is_tabulated or (self.selects_stored and kernel.only_selects)
        self.lanes = self.target.vector_bytes // (self.dtype if is_unconverted else DTYPES[self.dtype.computing]).size
        self.unroll = kernel.unroll(self.target)

    def compute(self, loaded: Loaded, fresh: Expr | None, in_order: bool) -> tuple[list[Expr], list[Expr]]:
        """The elements to store for each output, and the terms of each sum, with zeros outside the `fresh` lanes.

        Unless `in_order` is set, the terms may come in another order than their elements.
        """
        if self.table is not None:
            return [self.machine.look_up(self.table, loaded[0])], []
        is_paired = self.dtype.name == "bfloat16"
        known = self._decoded(loaded, is_paired)
        outputs = [self._output(result, loaded, known) for result in self.formula.element_results]
        if not self.formula.summed_results:
            return outputs, []

        if is_paired and in_order:
            is_paired, known = False, self._decoded(loaded, is_paired=False)
        if self.dtype.name == "float16":
            known = known | self._sign_tests(loaded)
        terms = [self.lowering.term(result, known) for result in self.formula.summed_results]
        if fresh is None:
            return outputs, terms
        mask = storage.in_pair_order(fresh) if is_paired else fresh
        return outputs, [tirx.Select(mask, term, like(term, 0)) for term in terms]

    def _output(self, result: int, loaded: Loaded, known: Known) -> Expr:
        step = self.formula.steps[result]
        if self.selects_stored and step.op == "Where":
            test, *branches = step.arguments
            passes_an_input = any(branch < self.element_count for branch in branches)
            if passes_an_input and test in (tests := self._sign_tests(loaded)):
                return tirx.Select(tests[test], *(self._encoded(branch, loaded, known) for branch in branches))
        return self._encoded(result, loaded, known)

    def _sign_tests(self, loaded: Loaded) -> Known:
        return {
            position: sign_test(step.op, loaded[step.arguments[0]], self.dtype)
            for position, step in enumerate(self.formula.steps)
            if self.kernel.is_sign_test(step)
        }

    def _encoded(self, result: int, loaded: Loaded, known: Known) -> Expr:
        if result < self.element_count and not self.dtype.quantized:
            return loaded[result]
        value = self.lowering.value(result, known)
        if self.dtype.quantized:
            (name,) = self.kernel.signature.element_outputs
            return storage.quantize(
                opaque(cast("float32", value)), *self._quantization(name, lane_count(value)), self.dtype
            )
        if self.dtype.name == "bfloat16":
            # After a polynomial a tie is chance, and rounding it away from zero is as near and cheaper.
            return storage.encode_pairs(value, ties_to_even=not self.kernel.is_costly)
        return storage.encode(value, self.dtype, self.target.converts_half)

    def _decoded(self, loaded: Loaded, is_paired: bool) -> Known:
        """Every input in the type of the arithmetic. Whatever goes unused, LLVM drops."""
        signature, lanes = self.kernel.signature, lane_count(loaded[0])
        values = []
        for name, stored in zip(signature.elements, loaded, strict=False):
            if self.dtype.quantized:
                values.append(storage.dequantize(stored, *self._quantization(name, lanes), self.dtype))
            elif is_paired:
                values.append(storage.decode_pairs(stored))
            else:
                value = storage.decode(stored, self.dtype, self.target.converts_half)
                # Left to itself, LLVM would move float16 comparisons before the conversion, and back.
                values.append(fenced(value) if self.dtype.name == "float16" else value)
        for broadcast in loaded[self.element_count :]:
            values.append(storage.in_pair_order(broadcast) if is_paired else broadcast)
        values += [splat(self.scalars[name], lanes) for name in signature.scalars]
        return {position: opaque(cast(self.kernel.computing, value)) for position, value in enumerate(values)}

    def _quantization(self, name: str, lanes: int) -> tuple[Expr, Expr]:
        return splat(self.scalars[f"{name}_scale"], lanes), splat(self.scalars[f"{name}_zero_point"], lanes)

    def _tabulate(self) -> Any:
        """The results of all 256 codes."""
        lanes, table = self.target.vector_bytes // 4, local(256, "uint8")
        with T.serial(0, 256, step=lanes) as first:
            codes = [cast("uint8", ramp(first, lanes))]
            results = self._encoded(self.formula.results[0], codes, self._decoded(codes, is_paired=False))
            T.buffer_store(table, results, [ramp(first, lanes)])
            self.machine.barrier()
        return table
