"""Lowers a formula to TIR expressions, for any number of lanes. The CPU and GPU schedules share it."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from . import elementary
from .dtypes import DTYPES, DType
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


def evaluate(formula: Formula, output: str, inputs: dict[str, Expr], dtype: DType) -> Expr:
    """Emit the steps that lead to `output`, accurately enough for `dtype`.

    The inputs have one type: a float type, or raw bits if the formula only selects.
    """
    values = dict(inputs)
    template = inputs["dy" if "dy" in inputs else "x"]

    def lower(step: Step) -> Expr:
        if step.op == "Constant":
            return like(template, step.constant if step.constant else 0)
        arguments = [value_of(name) for name in step.inputs]
        if step.op in FUNCTIONS:
            return FUNCTIONS[step.op](arguments[0], dtype.name)
        if formula.is_sign_test(step):
            return sign_test(step.op, arguments[0], dtype)
        return OPERATORS[step.op](*arguments)

    def value_of(name: str) -> Expr:
        if name not in values:
            step = formula.step(name)
            assert step is not None, f"nothing defines {name}"
            value = lower(step)
            # TVM's analyser cannot bind a vector of booleans.
            values[name] = value if step.op in ("Constant", "Less", "Greater") else T.Bind(value)
        return values[name]

    return value_of(output)


def summand(formula: Formula, inputs: dict[str, Expr]) -> Expr:
    """In float64, where products of narrower types are exact."""
    assert formula.summand
    wide = {name: cast("float64", value) for name, value in inputs.items()}
    return evaluate(formula, formula.summand, wide, DTYPES["float64"])


def sign_test(op: str, value: Expr, dtype: DType) -> Expr:
    """`value < 0` or `value > 0`, for a float or for its bits."""
    if element_type(value).startswith("float"):
        return OPERATORS[op](value, like(value, 0))
    # The patterns of one sign, without zero and NaN, are one range of integers.
    first = 1 + (1 << 8 * dtype.size - 1 if op == "Less" else 0)
    return tirx.LT(tirx.Sub(value, like(value, first)), like(value, dtype.infinity_bits))
