"""The one table of primitives: the operations that formulas are made of. Most have the name of an ONNX operator."""

import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from .elementary import basic, composite, exponential, logarithm, trigonometric
from .expression import Builder, Expression
from .formula import Formula

EVERYWHERE = "every value, with the infinities and NaN"
NORMAL_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


class Only(NamedTuple):
    """A gradient that flows only where the condition holds. Elsewhere its value is never looked at."""

    condition: Expression
    gradient: Expression


Gradient = Expression | Only | None
"""None stands for zero."""


class Primitive(NamedTuple):
    arguments: str
    """One letter for each: f for a float, and c for a condition."""
    lowering: Callable[..., Any] | None
    """From one `Vector` per argument to the result's. If None, the kernels use `spelled_out`."""
    derivative: Callable[..., Sequence[Gradient]] | None = None
    """From the result's gradient, the result and the arguments to each argument's gradient. None if all are zero."""
    max_ulp: float = 0
    """The error bound in float32 and float64."""
    cost: int = 1
    """Roughly, in vector instructions."""
    spelled_out: Callable[..., Expression] | None = None
    """The same in simpler primitives. Exported graphs use this, as runtimes lack the operator or its accuracy."""
    domain: str = EVERYWHERE
    gives_condition: bool = False


def _test(arguments: str, lowering: Callable[..., Any]) -> Primitive:
    return Primitive(arguments, lowering, gives_condition=True)


def _extremum_gradients(g: Expression, y: Expression, a: Expression, b: Expression) -> Sequence[Gradient]:
    """As in PyTorch, equal arguments get half each."""
    share = a.apply("Equal", b).choose(g * 0.5, g)
    return Only(a.apply("Equal", y), share), Only(b.apply("Equal", y), share)


def _unless_zero(g: Expression, factor: Expression) -> Only:
    """In 1/(1 + exp(x)), an exponential that has overflowed gets a gradient of zero. Their product would be NaN."""
    return Only(~g.apply("Equal", 0), g * factor)


def _power_gradients(g: Expression, y: Expression, base: Expression, exponent: Expression) -> Sequence[Gradient]:
    """As in PyTorch, x⁰ does not change with x, nor does 0ˣ for x ≥ 0."""
    is_power_of_zero = base.apply("Equal", 0) & exponent.apply("GreaterOrEqual", 0)
    return (
        Only(~exponent.apply("Equal", 0), g * (exponent * base.apply("Pow", exponent - 1))),
        Only(~is_power_of_zero, g * (y * base.apply("Log"))),
    )


IN_ONNX = {
    "Add": Primitive("ff", operator.add, lambda g, y, a, b: (g, g), max_ulp=0.5),
    "Sub": Primitive("ff", operator.sub, lambda g, y, a, b: (g, -g), max_ulp=0.5),
    "Mul": Primitive("ff", operator.mul, lambda g, y, a, b: (g * b, g * a), max_ulp=0.5),
    "Div": Primitive("ff", operator.truediv, lambda g, y, a, b: (g / b, -g * (y / b)), max_ulp=0.5, cost=4),
    "Neg": Primitive("f", operator.neg, lambda g, y, x: (-g,)),
    "Abs": Primitive("f", abs, lambda g, y, x: (g * x.apply("Sign"),)),
    "Min": Primitive("ff", basic.minimum, _extremum_gradients),
    "Max": Primitive("ff", basic.maximum, _extremum_gradients),
    "Sign": Primitive("f", basic.sign, cost=4),
    "Floor": Primitive("f", basic.floor, cost=8),
    "Round": Primitive("f", basic.round_to_even, cost=6),
    "Less": _test("ff", operator.lt),
    "LessOrEqual": _test("ff", operator.le),
    "Greater": _test("ff", operator.gt),
    "GreaterOrEqual": _test("ff", operator.ge),
    "Equal": _test("ff", lambda a, b: a.equals(b)),
    "And": _test("cc", operator.and_),
    "Or": _test("cc", operator.or_),
    "Xor": _test("cc", operator.xor),
    "Not": _test("c", operator.invert),
    "Where": Primitive(
        "cff", lambda test, a, b: test.choose(a, b), lambda g, y, test, a, b: (None, Only(test, g), Only(~test, g))
    ),
    "Sqrt": Primitive("f", lambda x: x.sqrt(), lambda g, y, x: (g / (y + y),), max_ulp=0.5, cost=6),
    "Pow": Primitive("ff", logarithm.power, _power_gradients, max_ulp=2, cost=120),
    "Exp": Primitive("f", exponential.exp, lambda g, y, x: (_unless_zero(g, y),), max_ulp=1.5, cost=13),
    "Expm1": Primitive(
        "f",
        exponential.expm1,
        lambda g, y, x: (_unless_zero(g, x.apply("Exp")),),
        max_ulp=2.5,
        cost=14,
        spelled_out=composite.expm1_in_onnx,
    ),
    "Log": Primitive("f", logarithm.log, lambda g, y, x: (g / x,), max_ulp=1.5, cost=30),
    "Log1p": Primitive(
        "f", logarithm.log1p, lambda g, y, x: (g / (x + 1),), max_ulp=2, cost=20, spelled_out=composite.log1p_in_onnx
    ),
    "Tanh": Primitive(
        "f", exponential.tanh, lambda g, y, x: (g * (composite.sigmoid_slope(x + x) * 4),), max_ulp=3, cost=22
    ),
    "Sigmoid": Primitive(
        "f",
        exponential.sigmoid,
        lambda g, y, x: (g * composite.sigmoid_slope(x),),
        max_ulp=3,
        cost=18,
        spelled_out=composite.sigmoid,
    ),
    "Erf": Primitive(
        "f",
        None,
        lambda g, y, x: (g * ((-(x * x)).apply("Exp") * (2 / math.sqrt(math.pi))),),
        max_ulp=2,
        cost=45,
        spelled_out=composite.erf,
    ),
    "Sin": Primitive("f", trigonometric.sin, lambda g, y, x: (g * x.apply("Cos"),), max_ulp=3, cost=20),
    "Cos": Primitive("f", trigonometric.cos, lambda g, y, x: (-g * x.apply("Sin"),), max_ulp=3, cost=20),
}
_MUL_ADD = Primitive(
    "fff",
    lambda a, b, c: a.mul_add(b, c),
    lambda g, y, a, b, c: (g * b, g * a, g),
    max_ulp=0.5,
    spelled_out=lambda a, b, c: a * b + c,
    domain="a·b + c for every value; without a fused multiply-add, the product is rounded too",
)
# These are no ONNX operators. They are what the catalogue needs to be both accurate and fast.
NOT_IN_ONNX = {
    "MulAdd": _MUL_ADD,
    "ExactMulAdd": _MUL_ADD._replace(
        lowering=basic.exact_mul_add,
        max_ulp=1,
        domain="a·b + c for a finite product, which no target rounds; that is slow without a fused multiply-add",
    ),
    "Gaussian": Primitive(
        "f",
        exponential.gaussian,
        lambda g, y, x: (-g * (x * y),),
        max_ulp=2,
        cost=17,
        spelled_out=composite.gaussian_in_onnx,
        domain="exp(−x²/2) from 0 to 40",
    ),
    "NormalTailRatio": Primitive(
        "f",
        None,
        lambda g, y, a: (g * a.mul_add(y, -NORMAL_DENSITY_AT_ZERO),),
        max_ulp=7,
        cost=13,
        spelled_out=composite.normal_tail_ratio,
        domain="Φ(−a)·exp(a²/2) from 0 to where exp(−a²/2) rounds to zero; it stays finite up to 40",
    ),
    "SmallSin": Primitive(
        "f",
        trigonometric.small_sin,
        max_ulp=3,
        cost=12,
        spelled_out=lambda x: x.apply("Sin"),
        domain="|x| ≤ 2",
        derivative=lambda g, y, x: (g * x.apply("SmallCos"),),
    ),
    "SmallCos": Primitive(
        "f",
        trigonometric.small_cos,
        max_ulp=3,
        cost=12,
        spelled_out=composite.small_cos_in_onnx,
        domain="|x| ≤ 2",
        derivative=lambda g, y, x: (-g * x.apply("SmallSin"),),
    ),
    "SineSquaredExcess": Primitive(
        "f",
        None,
        lambda g, y, r: (g * r.apply("Equal", 0).choose(0, ((r + r).apply("Sin") - y) / r - 2),),
        max_ulp=8,
        cost=7,
        spelled_out=composite.sine_squared_excess,
        domain="sin²(r)/r − r for |r| ≤ π/2, with an error relative to r; it stays small up to 2",
    ),
}
PRIMITIVES = IN_ONNX | NOT_IN_ONNX


def cost(formula: Formula) -> int:
    return sum(PRIMITIVES[step.op].cost for step in formula.steps if step.op in PRIMITIVES)


def lowerable(formula: Formula, precision: str) -> Formula:
    """With only primitives that have a lowering."""
    return _spelled_out(formula, precision, kept=[op for op, row in PRIMITIVES.items() if row.lowering])


def portable(formula: Formula, precision: str, kept: Container[str] = ()) -> Formula:
    """With only primitives that every ONNX runtime computes accurately, besides those that are kept."""
    builder = Builder(formula.signature.inputs, precision)

    def apply(op: str, *arguments: Expression) -> Expression:
        return composite.tanh_in_onnx(*arguments) if op == "Tanh" and op not in kept else builder.apply(op, *arguments)

    return _spelled_out(builder.rewritten(formula, apply), precision, kept)


def _spelled_out(formula: Formula, precision: str, kept: Container[str]) -> Formula:
    chosen = {op: row.spelled_out for op, row in PRIMITIVES.items() if row.spelled_out and op not in kept}
    builder = Builder(formula.signature.inputs, precision)

    def apply(op: str, *arguments: Expression) -> Expression:
        return chosen[op](*arguments) if op in chosen else builder.apply(op, *arguments)

    # One may be spelled out in terms of another.
    while any(step.op in chosen for step in formula.steps):
        formula = builder.rewritten(formula, apply)
    return formula
