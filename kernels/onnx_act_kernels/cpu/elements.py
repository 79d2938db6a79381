"""What a CPU kernel does to one vector of stored elements."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from .. import storage
from ..dtypes import DTYPES
from ..formula import Kernel
from ..lowering import evaluate, sign_test, summand, summand_type
from ..tir import Expr, cast, lane_count, like, ramp, splat
from .machine import Machine

Values = dict[str, Expr]
"""The stored x and dy, the slope, and any step's value that is already known."""


class Elements:
    def __init__(self, kernel: Kernel, machine: Machine, params: Any) -> None:
        self.machine, self.target = machine, machine.target
        self.formula, self.dtype = formula, dtype = kernel.formula, kernel.dtype
        self.scalars = {name: T.Bind(cast(dtype.computing, params[at])) for at, name in enumerate(kernel.params)}
        self.table = self._tabulate() if dtype.quantized and "slope" not in formula.tensors else None
        unconverted = self.table is not None or formula.only_selects
        self.lanes = self.target.vector_bytes // (dtype if unconverted else DTYPES[dtype.computing]).size
        wide_terms = formula.summand is not None and summand_type(dtype) == "float64"
        self.unroll = self.target.unroll_for(formula.transcendental, self.table is not None or wide_terms)

    def result(self, given: Values, lanes: int) -> Expr:
        """The elements to store."""
        if self.table is not None:
            return self.machine.look_up(self.table, given["x"])
        last = self.formula.step(self.formula.result)
        # Choosing between 16-bit elements as they are stored takes half the instructions. Where arithmetic flushes
        # subnormals, bits keep a ReLU exact; but beside a product, the test must flush as the product does.
        flushes = self.target.flushes_subnormals and self.dtype.name in ("float32", "bfloat16")
        narrow = self.formula.only_selects if flushes else self.dtype.size == 2
        if narrow and last and last.op == "Where" and {"x", "dy"} & set(last.inputs):
            tests = self._sign_tests(given["x"])
            if last.inputs[0] in tests:
                return tirx.Select(
                    tests[last.inputs[0]], *(self._stored(name, given, lanes) for name in last.inputs[1:])
                )
        return self._stored(self.formula.result, given, lanes)

    def summand(self, given: Values, lanes: int, fresh: Expr | None, in_order: bool) -> Expr:
        """The terms of the slope gradient, with zeros outside the `fresh` lanes."""
        # Left to itself, LLVM would move float16 comparisons before the conversion, and back.
        tests = self._sign_tests(given["x"]) if self.dtype.name == "float16" else {}
        paired = self.dtype.name == "bfloat16" and not in_order
        known = self._decoded(given, lanes, storage.decode_pairs if paired else None)
        terms = summand(self.formula, known | tests, self.dtype)
        if fresh is None:
            return terms
        return tirx.Select(storage.in_pair_order(fresh) if paired else fresh, terms, like(terms, 0))

    def _sign_tests(self, x: Expr) -> Values:
        tests = (step for step in self.formula.steps if self.formula.is_sign_test(step) and step.inputs[0] == "x")
        return {step.output: sign_test(step.op, x, self.dtype) for step in tests}

    def _stored(self, name: str, given: Values, lanes: int) -> Expr:
        if name in ("x", "dy"):
            return given[name]
        if self.dtype.name == "bfloat16":
            paired = {
                key: value if key in ("x", "dy") else storage.in_pair_order(value) for key, value in given.items()
            }
            value = evaluate(self.formula, name, self._decoded(paired, lanes, storage.decode_pairs), self.dtype)
            # After a polynomial a tie is chance, and rounding it away from zero is as near and cheaper.
            return storage.encode_pairs(value, ties_to_even=not self.formula.transcendental)
        value = evaluate(self.formula, name, self._decoded(given, lanes), self.dtype)
        return (
            self._quantize(value)
            if self.dtype.quantized
            else storage.encode(value, self.dtype, self.target.converts_half)
        )

    def _decoded(self, given: Values, lanes: int, decode: Callable[[Expr], Expr] | None = None) -> Values:
        """Whatever goes unused here, LLVM drops."""
        known = given | {name: splat(self.scalars[name], lanes) for name in self.formula.params}
        for name in sorted(given.keys() & {"x", "dy"}):
            if self.dtype.quantized:
                known[name] = storage.dequantize(given[name], *self._quantization("x", lanes), self.dtype)
            else:
                known[name] = T.Bind(
                    decode(given[name])
                    if decode
                    else storage.decode(given[name], self.dtype, self.target.converts_half)
                )
        return known

    def _quantization(self, side: str, lanes: int) -> tuple[Expr, Expr]:
        return splat(self.scalars[f"{side}_scale"], lanes), splat(self.scalars[f"{side}_zero_point"], lanes)

    def _quantize(self, value: Expr) -> Expr:
        return storage.quantize(value, *self._quantization("y", lane_count(value)), self.dtype)

    def _tabulate(self) -> Any:
        """All 256 results. They go through float64, so that each is the correctly rounded float32 value's code."""
        lanes = self.target.vector_bytes // 4
        table = T.alloc_buffer((256,), "uint8", scope="local", layout=None)
        with T.serial(0, 256, step=lanes) as first:
            decoded = self._decoded({"x": cast("uint8", ramp(first, lanes))}, lanes)
            wide = {name: T.Bind(cast("float64", value)) for name, value in decoded.items()}
            y = cast("float32", evaluate(self.formula, self.formula.result, wide, DTYPES["float64"]))
            T.buffer_store(table, self._quantize(y), [ramp(first, lanes)])
            self.machine.barrier()
        return table
