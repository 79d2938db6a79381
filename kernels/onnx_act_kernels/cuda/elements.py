"""What a GPU kernel does to one vector of stored elements."""

from typing import Any

from tvm.tirx.script import builder as T

from .. import storage
from ..kernel import Kernel
from ..lowering import Factors, Known, Lowering
from ..tir import Expr, cast
from .sums import synchronise
from .vectors import Tensor, Window, narrowed_pair, widened

CODES = 256
Lanes = list[Expr]
"""One value for each lane of a vector."""


class Elements:
    def __init__(self, kernel: Kernel, given: dict[str, Any]) -> None:
        """`given` has the kernel's arguments by their names."""
        self.kernel, self.given, self.signature, self.dtype = kernel, given, kernel.signature, kernel.dtype
        self.lowering = Lowering(kernel, has_fma=True, has_rounding=True, is_gpu=True)
        self.inputs = [Tensor(given[name], self.dtype) for name in self.signature.elements]
        self.outputs = [Tensor(given[name], self.dtype) for name in self.signature.element_outputs]
        self.table: Any = None

    def tabulate(self, thread: Expr, threads: int, broadcasts: list[Expr]) -> None:
        """The block's threads work out the results of all codes together."""
        self.table = T.alloc_buffer((CODES,), "uint8", scope="shared", layout=None)
        with T.serial(thread, CODES, step=threads) as code:
            known = self._decoded([T.Bind(cast("uint8", code))], broadcasts)
            T.buffer_store(self.table, self._code(self.lowering.value(self.kernel.formula.results[0], known)), [code])
        synchronise()

    def load(self, window: Window) -> list[Any]:
        return [tensor.load(window) for tensor in self.inputs]

    def compute(self, window: Window, loaded: list[Any], broadcasts: list[Lanes]) -> list[list[Factors]]:
        """Store one vector's results, and return each sum's terms, one for each lane."""
        stored = [tensor.elements(words) for tensor, words in zip(self.inputs, loaded, strict=True)]
        if self.table is not None:
            codes = [T.Bind(self.table[cast("int32", code)]) for code in stored[0]]
            self.outputs[0].store(window, self.outputs[0].packed(codes))
            return []
        lanes = [
            self._decoded([each[lane] for each in stored], [each[lane] for each in broadcasts])
            for lane in range(window.lanes)
        ]
        formula = self.kernel.formula
        for tensor, result in zip(self.outputs, formula.element_results, strict=True):
            tensor.store(window, self._encoded(tensor, [self.lowering.value(result, known) for known in lanes]))
        return [[self.lowering.factors(result, known) for known in lanes] for result in formula.summed_results]

    def _decoded(self, stored: list[Expr], broadcasts: list[Expr]) -> Known:
        """One lane of every input, in the type of the arithmetic."""
        values = []
        for name, element in zip(self.signature.elements, stored, strict=True):
            if self.dtype.quantized:
                values.append(storage.dequantize(element, *self._quantization(name), self.dtype))
            else:
                values.append(widened(element, self.dtype))
        values += broadcasts + [self.given[name] for name in self.signature.scalars]
        return {position: T.Bind(cast(self.kernel.computing, value)) for position, value in enumerate(values)}

    def _encoded(self, tensor: Tensor, values: Lanes) -> list[Expr]:
        if self.dtype.quantized:
            return tensor.packed([T.Bind(self._code(value)) for value in values])
        if self.dtype.size == 2:
            return [narrowed_pair(low, high, self.dtype) for low, high in zip(values[::2], values[1::2], strict=True)]
        return tensor.packed(values)

    def _code(self, value: Expr) -> Expr:
        (name,) = self.signature.element_outputs
        return storage.quantize(T.Bind(cast("float32", value)), *self._quantization(name), self.dtype)

    def _quantization(self, name: str) -> tuple[Expr, Expr]:
        return self.given[f"{name}_scale"], self.given[f"{name}_zero_point"]
