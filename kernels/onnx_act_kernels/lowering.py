"""Lowers a formula to TIR expressions, for any number of lanes. The CPU and GPU schedules share it."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from . import elementary
from .dtypes import DType
from .formula import Formula, Step
from .tir import Expr, bits, cast, element_type, like, view

OPERATORS: dict[str, Callable[..., Expr]] = {
    "Add": tirx.Add,
    "Sub": tirx.Sub,
    "Mul": tirx.Mul,
    "Div": tirx.Div,
    "Less": tirx.LT,
    "Greater": tirx.GT,
    "Where": tirx.Select,
    "Abs": lambda x: view(element_type(x), bits(x) << like(bits(x), 1) >> like(bits(x), 1)),
}
FUNCTIONS = {"Exp": elementary.exp, "Expm1": elementary.expm1}


def evaluate(formula: Formula, output: str, known: dict[str, Expr], dtype: DType) -> Expr:
    """Emit the steps that lead to `output`, accurately enough for `dtype`. `known` may hold any step's value."""
    values = dict(known)
    template = known["dy" if "dy" in known else "x"]

    def lower(step: Step) -> Expr:
        if step.op == "Constant":
            return like(template, step.constant)
        arguments = [value_of(name) for name in step.inputs]
        return FUNCTIONS[step.op](arguments[0], dtype.name) if step.op in FUNCTIONS else OPERATORS[step.op](*arguments)

    def value_of(name: str) -> Expr:
        if name not in values:
            step = formula.step(name)
            assert step is not None, f"nothing defines {name}"
            value = lower(step)
            # TVM's analyser cannot bind a vector of booleans.
            values[name] = value if step.op in ("Constant", "Less", "Greater") else T.Bind(value)
        return values[name]

    return value_of(output)


def summand_type(dtype: DType) -> str:
    """Where a product of narrower types can neither round nor leave the range."""
    return "float32" if dtype.name == "float16" else "float64"


def summand(formula: Formula, known: dict[str, Expr], dtype: DType) -> Expr:
    product = formula.step(formula.summand or "")
    assert product is not None and product.op == "Mul"
    factors = [evaluate(formula, name, known, dtype) for name in product.inputs]
    return T.Bind(tirx.Mul(*(cast(summand_type(dtype), factor) for factor in factors)))


def sign_test(op: str, stored: Expr, dtype: DType) -> Expr:
    """`x < 0` or `x > 0` from x's bits: the patterns of one sign, without zero and NaN, are one range of integers."""
    width = 8 * dtype.size
    signed, zero = view(f"int{width}", stored), -(1 << width - 1) if op == "Less" else 0
    # LLVM makes one comparison of these. Written as one it would wrap around, which TVM declares to be undefined.
    return tirx.And(tirx.GT(signed, like(signed, zero)), tirx.LE(signed, like(signed, zero + dtype.infinity_bits)))
