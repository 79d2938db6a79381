"""What a CPU kernel does to one vector of stored elements."""

from typing import Any

from tvm.tirx.script import builder as T

from .. import storage
from ..dtypes import DTYPES
from ..formula import Kernel
from ..lowering import evaluate, sign_test, summand
from ..tir import Expr, bits, cast, lane_count, ramp, splat, view
from .machine import Machine


class Elements:
    def __init__(self, kernel: Kernel, machine: Machine, params: Any) -> None:
        self.kernel, self.machine = kernel, machine
        self.formula, self.dtype, target = kernel.formula, kernel.dtype, machine.target
        self.scalars = {name: T.Bind(cast(self.dtype.computing, params[at])) for at, name in enumerate(kernel.params)}
        avoids_floats = self.dtype.size == 2 or (self.dtype.size == 4 and target.flushes_subnormals)
        self.on_bits = avoids_floats and self.formula.only_selects
        self.table = self._tabulate() if self.dtype.quantized and "slope" not in self.formula.tensors else None
        unconverted = self.on_bits or self.table is not None
        self.lanes = target.vector_bytes // (self.dtype if unconverted else DTYPES[self.dtype.computing]).size
        self.unroll = target.unroll_for(self.formula.transcendental, self.table is not None or bool(self.formula.summand))

    def decode(self, stored: Expr) -> Expr:
        if self.dtype.quantized and self.table is None:
            return self._dequantize(stored)
        if self.on_bits or self.table is not None:
            return T.Bind(bits(stored))
        return T.Bind(storage.decode(stored, self.dtype, self.machine.target.converts_half))

    def result(self, inputs: dict[str, Expr], lanes: int) -> Expr:
        """The elements to store, from decoded inputs."""
        if self.table is not None:
            return self.machine.look_up(self.table, inputs["x"])
        value = evaluate(self.formula, self.formula.result, inputs | self._params(lanes), self.dtype)
        if self.dtype.quantized:
            return self._quantize(value)
        if self.on_bits:
            return view(storage.stored_type(self.dtype), value)
        return storage.encode(value, self.dtype, self.machine.target.converts_half)

    def summand(self, inputs: dict[str, Expr], lanes: int) -> Expr:
        return summand(self.formula, inputs | self._params(lanes))

    def is_positive(self, x: Expr) -> Expr:
        return sign_test("Greater", x, self.dtype)

    def _params(self, lanes: int) -> dict[str, Expr]:
        return {name: splat(self.scalars[name], lanes) for name in self.formula.params}

    def _quantization(self, side: str, value: Expr) -> list[Expr]:
        return [splat(self.scalars[f"{side}_{part}"], lane_count(value)) for part in ("scale", "zero_point")]

    def _dequantize(self, codes: Expr) -> Expr:
        scale, zero_point = self._quantization("x", codes)
        return storage.dequantize(codes, scale, zero_point, self.dtype)

    def _quantize(self, value: Expr) -> Expr:
        scale, zero_point = self._quantization("y", value)
        return storage.quantize(value, scale, zero_point, self.dtype)

    def _tabulate(self) -> Any:
        """All 256 results. They go through float64, so that each is the correctly rounded float32 value's code."""
        lanes = self.machine.target.vector_bytes // 4
        table = T.alloc_buffer((256,), "uint8", scope="local", layout=None)
        with T.serial(0, 256, step=lanes) as first:
            x = self._dequantize(cast("uint8", ramp(first, lanes)))
            inputs = {name: T.Bind(cast("float64", value)) for name, value in ({"x": x} | self._params(lanes)).items()}
            y = cast("float32", evaluate(self.formula, self.formula.result, inputs, DTYPES["float64"]))
            T.buffer_store(table, self._quantize(y), [ramp(first, lanes)])
            self.machine.barrier()
        return table
