"""The values that the elementary functions compute on: TIR vectors with Python's operators."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from . import avx512, tir
from .tir import Expr

type Operand = Vector | float


class Arithmetic(NamedTuple):
    """What the elementary functions need to know of the kernel and its target."""

    precision: str
    """The type that polynomials must be accurate for."""
    has_fma: bool
    has_avx512: bool = False
    has_rounding: bool = False
    """Whether one instruction rounds a vector to whole numbers."""
    is_gpu: bool = False

    @property
    def approximates(self) -> bool:
        """Whether a GPU's quick instructions will do. They are nearly as accurate as float32."""
        return self.is_gpu and self.precision in ("float16", "bfloat16")


class Vector:
    """Floats, their bits as unsigned integers, or conditions. On a GPU it has one lane.

    TVM assumes that unsigned additions never wrap around, so none may.
    """

    def __init__(self, expr: Expr, arithmetic: Arithmetic, may_be_product: bool = False) -> None:
        self.expr, self.arithmetic, self.may_be_product = expr, arithmetic, may_be_product

    @property
    def element_type(self) -> str:
        return tir.element_type(self.expr)

    @property
    def precision(self) -> str:
        return self.arithmetic.precision

    @property
    def bits(self) -> Vector:
        return self._bound(tir.bits(self.expr))

    def as_float(self) -> Vector:
        """The floats that have these bits."""
        return self._bound(tir.view(self.element_type.replace("uint", "float"), self.expr))

    def converted(self, element_type: str) -> Vector:
        return self._bound(tir.cast(element_type, self.expr))

    def like(self, number: float) -> Vector:
        return Vector(tir.like(self.expr, number), self.arithmetic)

    def mul_add(self, factor: Operand, addend: Operand) -> Vector:
        """Rounded once if the target has a fused multiply-add, and otherwise twice."""
        if not self.arithmetic.has_fma:
            return self * factor + addend
        return self._bound(tir.fma(self.expr, self._expr(factor), self._expr(addend)))

    def sqrt(self) -> Vector:
        return self._bound(tir.sqrt(self.expr))

    def rounded_by_instruction(self) -> Vector:
        return self._bound(tir.round_to_even(self.expr))

    def quick_exp2(self) -> Vector:
        """A subnormal result is zero."""
        return self._bound(tirx.call_pure_extern("float32", "onnx_act_quick_exp2", self.expr))

    def quick_reciprocal(self) -> Vector:
        """A subnormal argument or result is zero."""
        return self._bound(tirx.call_pure_extern("float32", "onnx_act_quick_reciprocal", self.expr))

    def scaled_by_avx512(self, exponent: Vector) -> Vector:
        return self._bound(avx512.scale(self.expr, exponent.expr))

    def limited_by_avx512(self, size: float) -> Vector:
        return self._bound(avx512.limit(self.expr, self._expr(size)))

    def looked_up_by_avx512(self, table: Sequence[float]) -> Vector:
        return self._bound(avx512.look_up(table, self.expr))

    def at_most(self, limit: Operand) -> Vector:
        """NaN stays NaN. A limit that is NaN is ignored."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Operand) -> Vector:
        return (self < limit).choose(limit, self)

    def smaller_integer(self, other: Operand) -> Vector:
        return self._binary(tirx.Min, other)

    def with_sign_flipped_by(self, other: Vector) -> Vector:
        """Negated in the lanes where the other's sign bit is set."""
        return (self.bits ^ (other.bits & self._sign_bit)).as_float()

    def is_nan(self) -> Vector:
        return ~self.equals(self)

    def choose(self, if_true: Operand, if_false: Operand) -> Vector:
        """For a condition. At least one of the two must be a vector."""
        typed = if_true if isinstance(if_true, Vector) else if_false
        assert isinstance(typed, Vector)
        chosen = self._bound(tirx.Select(self.expr, typed._expr(if_true), typed._expr(if_false)))
        chosen.may_be_product = any(isinstance(each, Vector) and each.may_be_product for each in (if_true, if_false))
        return chosen

    def rarely(self, compute: Callable[[], Vector], otherwise: Vector) -> Vector:
        """Like `choose`, but the code that `compute` emits runs only if the condition holds in some lane."""
        result = _Variable(otherwise)
        with tir.when(tir.in_any_lane(self._as_flags())):
            result.write(self.choose(compute(), otherwise))
        return result.read()

    def loop(
        self, numbers: Sequence[int], initial: Sequence[Vector], update: Callable[..., Sequence[Vector]]
    ) -> list[Vector]:
        """A run-time loop of `state = update(number, *state)`, in which each number is a vector like this one."""
        state = [_Variable(value) for value in initial]
        with T.serial(0, len(numbers)) as turn:
            number = tirx.const(numbers[0], "int32")
            for position, candidate in enumerate(numbers):  # a table would lie in a GPU's slow local memory
                number = T.Bind(tirx.Select(turn == position, tirx.const(candidate, "int32"), number))
            spread = self._bound(tir.splat(tir.cast(self.element_type, number), tir.lane_count(self.expr)))
            for variable, value in zip(state, update(spread, *(each.read() for each in state)), strict=True):
                variable.write(value)
        return [variable.read() for variable in state]

    def __add__(self, other: Operand) -> Vector:
        return self._bound(tirx.Add(self._addend(self), self._addend(other)))

    def __sub__(self, other: Operand) -> Vector:
        return self._bound(tirx.Sub(self._addend(self), self._addend(other)))

    def __mul__(self, other: Operand) -> Vector:
        return Vector(self._binary(tirx.Mul, other).expr, self.arithmetic, may_be_product=True)

    def __truediv__(self, other: Operand) -> Vector:
        if self.arithmetic.approximates:
            return self._bound(tirx.call_pure_extern("float32", "onnx_act_quick_divide", self.expr, self._expr(other)))
        # LLVM makes a product of a division by a power of two.
        return Vector(self._binary(tirx.Div, other).expr, self.arithmetic, may_be_product=True)

    def __neg__(self) -> Vector:
        return self * -1

    def __abs__(self) -> Vector:
        return (self.bits & (self._sign_bit - 1)).as_float()

    def __lshift__(self, count: int) -> Vector:
        return self._bound(self.expr << self._expr(count))

    def __rshift__(self, count: int) -> Vector:
        return self._bound(self.expr >> self._expr(count))

    def __lt__(self, other: Operand) -> Vector:
        return self._condition(tirx.LT, other)

    def __le__(self, other: Operand) -> Vector:
        return self._condition(tirx.LE, other)

    def __gt__(self, other: Operand) -> Vector:
        return self._condition(tirx.GT, other)

    def __ge__(self, other: Operand) -> Vector:
        return self._condition(tirx.GE, other)

    def equals(self, other: Operand) -> Vector:
        return self._condition(tirx.EQ, other)

    def __and__(self, other: Operand) -> Vector:
        return self._bitwise(tirx.bitwise_and, other)

    def __or__(self, other: Operand) -> Vector:
        return self._bitwise(tirx.bitwise_or, other)

    def __xor__(self, other: Operand) -> Vector:
        return self._bitwise(tirx.bitwise_xor, other)

    def __invert__(self) -> Vector:
        """The opposite condition."""
        flags = self._as_flags()
        return Vector(tirx.EQ(flags, tir.like(flags, 0)), self.arithmetic)

    @property
    def _sign_bit(self) -> int:
        return 1 << (self.expr.ty.dtype.bits - 1)

    def _expr(self, operand: Operand) -> Expr:
        return operand.expr if isinstance(operand, Vector) else tir.like(self.expr, operand)

    def _addend(self, operand: Operand) -> Expr:
        """TVM lets LLVM fuse a product into a sum. It would do so in some copies of a loop, and not in others."""
        if isinstance(operand, Vector) and operand.may_be_product and self.arithmetic.has_fma:
            return tir.fenced(operand.expr)
        return self._expr(operand)

    def _bound(self, expr: Expr) -> Vector:
        return Vector(tir.opaque(expr), self.arithmetic)

    def _binary(self, operation: Callable[[Expr, Expr], Expr], other: Operand) -> Vector:
        return self._bound(operation(self.expr, self._expr(other)))

    def _condition(self, comparison: Callable[[Expr, Expr], Expr], other: Operand) -> Vector:
        return Vector(comparison(self.expr, self._expr(other)), self.arithmetic)

    def _as_flags(self) -> Expr:
        """A condition as integers. TVM cannot name a vector of booleans, and would repeat its code at every use."""
        one = tir.splat(tirx.const(1, "int32"), tir.lane_count(self.expr))
        return tir.opaque(tirx.Select(self.expr, one, tir.like(one, 0)))

    def _bitwise(self, operation: Callable[[Expr, Expr], Expr], other: Operand) -> Vector:
        if self.element_type != "bool":
            return self._binary(operation, other)
        assert isinstance(other, Vector)
        flags = T.Bind(operation(self._as_flags(), other._as_flags()))
        return Vector(tirx.NE(flags, tir.like(flags, 0)), self.arithmetic)


class _Variable:
    """A vector that a branch or a loop can change."""

    def __init__(self, initial: Vector) -> None:
        lanes = tir.lane_count(initial.expr)
        self._buffer = tir.local(lanes, initial.element_type)
        self._index = tir.ramp(tirx.const(0, "int32"), lanes)
        self._arithmetic = initial.arithmetic
        self.write(initial)

    def write(self, value: Vector) -> None:
        T.buffer_store(self._buffer, value.expr, [self._index])

    def read(self) -> Vector:
        return Vector(T.Bind(self._buffer[self._index]), self._arithmetic)
