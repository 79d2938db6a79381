"""Lowers a formula to TIR expressions, for any number of lanes. The CPU and GPU schedules share it."""

from tvm import tirx
from tvm.tirx.script import builder as T

from . import signs
from .dtypes import DType
from .formula import CONSTANT
from .kernel import Kernel
from .primitives import PRIMITIVES
from .tir import Expr, cast, like, view
from .vector import Arithmetic, Vector

Known = dict[int, Expr]
"""Values by the position of their step: the inputs, and any others that a schedule has a quicker way to."""
Factors = tuple[Expr, Expr]


class Lowering:
    def __init__(
        self, kernel: Kernel, has_fma: bool, has_avx512: bool = False, has_rounding: bool = False, is_gpu: bool = False
    ) -> None:
        self.kernel, self.formula = kernel, kernel.formula
        self.arithmetic = Arithmetic(kernel.precision, has_fma, has_avx512, has_rounding, is_gpu)
        self._products = set(range(len(kernel.signature.elements)) if kernel.dtype.quantized else ())
        """The steps that may end in a multiplication, as dequantising does."""
        self._shorter = signs.shorter_lowerings(self.formula)

    def value(self, result: int, known: Known) -> Expr:
        """Emit the steps that lead to a result. They are added to `known`, so that the next result shares them."""
        for position in self.formula.needed_for([result]):
            if position in known:
                continue
            step = self.formula.steps[position]
            if step.op == CONSTANT:
                known[position] = like(known[0], step.constant)
                continue
            lower = self._shorter.get(position) or PRIMITIVES[step.op].lowering
            assert lower is not None
            value = lower(*(Vector(known[at], self.arithmetic, at in self._products) for at in step.arguments))
            known[position] = value.expr
            if value.may_be_product:
                self._products.add(position)
        return known[result]

    def factors(self, result: int, known: Known) -> Factors:
        """One term of a sum as a product that is not yet done, since it might leave the computing type's range."""
        step = self.formula.steps[result]
        if step.op == "Mul":
            first, second = step.arguments
            return self.value(first, known), self.value(second, known)
        value = self.value(result, known)
        return value, like(value, 1)

    def term(self, result: int, known: Known) -> Expr:
        """One term of a sum, in the kernel's `term_type`."""
        return T.Bind(tirx.Mul(*(cast(self.kernel.term_type, factor) for factor in self.factors(result, known))))


def sign_test(op: str, stored: Expr, dtype: DType) -> Expr:
    """`x < 0` or `x > 0` from x's bits: the patterns of one sign, without zero and NaN, are one range of integers."""
    width = 8 * dtype.size
    signed = view(f"int{width}", stored)
    zero = -(1 << (width - 1)) if op == "Less" else 0
    # LLVM makes one comparison of these. Written as one it would wrap around, which TVM declares to be undefined.
    return tirx.And(tirx.GT(signed, like(signed, zero)), tirx.LE(signed, like(signed, zero + dtype.infinity_bits)))
