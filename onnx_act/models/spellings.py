"""How exporters spell activations in simpler operators, and which activation a normal form is."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnx_act_kernels.expression import Builder, Expression
from onnx_act_kernels.formula import CONSTANT, Formula

from ..definitions.activation import Activation
from ..definitions.catalogue import ACTIVATIONS
from . import algebra
from .algebra import Number
from .forms import has_operator

ROUNDINGS = 2
"""Constants match if they differ by at most this many times their type's epsilon."""
PROBES = (0.3141, 0.2718)
"""Values for an activation's parameters that no spelling has as a constant."""


def _by_halves(x: Expression, slope: Expression) -> Expression:
    return x.apply("relu") + slope * x.apply("Min", 0)


def _by_sign(x: Expression, slope: Expression) -> Expression:
    return (x > 0).choose(x, slope * x)


def _elu(x: Expression, alpha: Expression) -> Expression:
    return (x > 0).choose(x, alpha * (x.apply("Exp") - 1))


def _gelu_tanh(x: Expression) -> Expression:
    inner = (x + x.apply("Pow", 3) * 0.044715) * math.sqrt(2 / math.pi)
    return (x * 0.5) * (inner.apply("tanh") + 1)


def _mish_by_exp(x: Expression) -> Expression:
    """ONNX Runtime's Softplus takes 30 times as long as its Exp. From 20 on, the quotient is 1 in float32."""
    power = x.apply("Min", 20).apply("Exp")
    numerator = power * (power + 2)
    return x * (numerator / (numerator + 2))


SPELLINGS: list[tuple[str, Callable[..., Expression]]] = [
    ("leaky_relu", _by_halves),
    ("leaky_relu", _by_sign),
    ("prelu", _by_halves),
    ("prelu", _by_sign),
    ("elu", _elu),
    ("selu", lambda x, alpha, gamma: x.apply("elu", alpha) * gamma),
    ("selu", lambda x, alpha, gamma: _elu(x, alpha) * gamma),
    ("hard_sigmoid", lambda x, alpha, beta: x.apply("hard_sigmoid", alpha, beta)),
    ("hard_swish", lambda x: x * x.apply("hard_sigmoid", 1 / 6, 0.5)),
    ("softsign", lambda x: x / (abs(x) + 1)),
    ("sigmoid", lambda x: x.apply("sigmoid")),
    ("silu", lambda x, alpha: x * (x * alpha).apply("sigmoid")),
    ("mish", _mish_by_exp),
    ("mish", lambda x: x * x.apply("softplus").apply("tanh")),
    ("gelu", lambda x: (x * ((x / math.sqrt(2)).apply("Erf") + 1)) * 0.5),
    ("gelu_tanh", _gelu_tanh),
    ("snake", lambda x, alpha: x + alpha.apply("Reciprocal") * (alpha * x).apply("Sin").apply("Pow", 2)),
]
"""Each stands for all that have its normal form. An activation's first is the one that we write."""
SPELLED_IN_EVERY_OPSET = ("mish",)
"""ONNX Runtime runs their spelling faster than their operator."""
OLDEST_OPSET = 9
"""The oldest that has the operators of all spellings."""


class _Pattern(NamedTuple):
    activation: Activation
    formula: Formula
    places: dict[str, tuple[int, float]]
    """For each parameter, its position among the normal form's numbers, and the sign that it has there."""


def in_operators(activation: Activation, opset: int) -> Formula:
    """The activation as runtimes run it fastest: ONNX's own operator where the opset has it, or else its spelling.

    A fused region has each of its activations written that way.
    """
    builder = Builder(activation.signature.inputs)

    def apply(op: str, *arguments: Expression) -> Expression:
        if op in ACTIVATIONS and (op in SPELLED_IN_EVERY_OPSET or not has_operator(ACTIVATIONS[op], opset)):
            spelling = next(spelling for name, spelling in SPELLINGS if name == op)
            return spelling(*arguments)
        return builder.apply(op, *arguments)

    if activation.user_graph:
        return builder.rewritten(activation.user_graph.formula, apply)
    return builder.finish(activation.signature, [apply(activation.name, *builder.inputs.values())])


def can_write(activation: Activation, opset: int) -> bool:
    """Whether `in_operators` serves. A user's own activation is written from its graph instead."""
    if activation.user_graph:
        return activation.is_fused_region
    if has_operator(activation, opset):
        return True
    return opset >= OLDEST_OPSET and any(name == activation.name for name, _ in SPELLINGS)


def recognise(function: algebra.Sum, dtype: str) -> tuple[Activation, dict[str, Number]] | None:
    """The activation, and the values of its inputs besides x."""
    for pattern in _patterns().get(function.outline, ()):
        numbers = function.numbers
        values = {name: numbers[at] * sign for name, (at, sign) in pattern.places.items()}
        if not all(isinstance(values[name], float) for name in pattern.activation.defaults):
            continue
        # A model holds parameters in float32.
        values |= {name: float(np.float32(values[name])) for name in pattern.activation.defaults}
        tolerance = ROUNDINGS * float(ml_dtypes.finfo(dtype).eps)
        expected = _normal_form(pattern.formula, values).numbers
        if all(_is_close(number, wanted, tolerance) for number, wanted in zip(numbers, expected, strict=True)):
            return pattern.activation, values
    return None


def _is_close(number: Number, wanted: Number, tolerance: float) -> bool:
    return bool(np.all(np.isfinite(wanted) & (abs(number - wanted) <= tolerance * abs(wanted))))


@cache
def _patterns() -> dict[str, list[_Pattern]]:
    """By their outlines."""
    patterns = defaultdict(list)
    for name, spelling in SPELLINGS:
        signature = ACTIVATIONS[name].signature
        builder = Builder(signature.inputs)
        formula = builder.finish(signature, [spelling(*builder.inputs.values())])
        probes = dict(zip(signature.inputs[1:], PROBES, strict=False))
        form = _normal_form(formula, probes)
        numbers, places = form.numbers, {}
        for parameter, probe in probes.items():
            at = [abs(number) for number in numbers].index(probe)
            places[parameter] = at, math.copysign(1, numbers[at])
        patterns[form.outline].append(_Pattern(ACTIVATIONS[name], formula, places))
    return patterns


def _normal_form(formula: Formula, given: Mapping[str, Number]) -> algebra.Sum:
    values = [algebra.X, *(algebra.constant(given[name]) for name in formula.signature.inputs[1:])]
    for step in formula.steps[len(values) :]:
        if step.op == CONSTANT:
            values.append(algebra.constant(step.constant))
        else:
            values.append(algebra.apply(step.op, *(values[at] for at in step.arguments)))
    return values[formula.results[0]]
