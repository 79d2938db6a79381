"""The reference of a user's activation: its graph's steps and their derivatives, in NumPy in a wider type."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_act_kernels.formula import CONSTANT, Formula

from .special import erf, logistic, pi
from .widening import against, float_type_of, rounded, summed, widened

Array = np.ndarray


class Operation(NamedTuple):
    value: Callable[..., Array]
    slopes: Callable[..., Sequence[Any]] | None = None
    """From the arguments to the partial derivative by each. None if all are zero."""
    flows: Callable[..., Sequence[Any]] | None = None
    """From the arguments to the elements in which each has any effect, if that is not all of them."""


def _halved_at_ties(a: Array, b: Array) -> Sequence[Array]:
    return [np.where(a == b, 0.5, 1)] * 2


OPERATIONS = {
    "Add": Operation(np.add, lambda a, b: (1, 1)),
    "Sub": Operation(np.subtract, lambda a, b: (1, -1)),
    "Mul": Operation(np.multiply, lambda a, b: (b, a)),
    "Div": Operation(np.divide, lambda a, b: (1 / b, -a / b / b)),
    "Neg": Operation(np.negative, lambda x: (-1,)),
    "Abs": Operation(np.abs, lambda x: (np.sign(x),)),
    "Min": Operation(np.minimum, _halved_at_ties, lambda a, b: (a <= b, b <= a)),
    "Max": Operation(np.maximum, _halved_at_ties, lambda a, b: (a >= b, b >= a)),
    "Sign": Operation(np.sign),
    "Floor": Operation(np.floor),
    "Round": Operation(np.rint),
    "Less": Operation(np.less),
    "LessOrEqual": Operation(np.less_equal),
    "Greater": Operation(np.greater),
    "GreaterOrEqual": Operation(np.greater_equal),
    "Equal": Operation(np.equal),
    "And": Operation(np.logical_and),
    "Or": Operation(np.logical_or),
    "Xor": Operation(np.logical_xor),
    "Not": Operation(np.logical_not),
    "Where": Operation(np.where, lambda test, a, b: (0, 1, 1), lambda test, a, b: (False, test, ~test)),
    "Sqrt": Operation(np.sqrt, lambda x: (0.5 / np.sqrt(x),)),
    "Pow": Operation(
        np.power, lambda a, b: (b * a ** (b - 1), a**b * np.log(a)), lambda a, b: (b != 0, (a != 0) | ~(b >= 0))
    ),
    "Exp": Operation(np.exp, lambda x: (np.exp(x),)),
    "Expm1": Operation(np.expm1, lambda x: (np.exp(x),)),
    "Log": Operation(np.log, lambda x: (1 / x,)),
    "Log1p": Operation(np.log1p, lambda x: (1 / (1 + x),)),
    "Tanh": Operation(np.tanh, lambda x: (1 / np.cosh(x) ** 2,)),
    "Sigmoid": Operation(logistic, lambda x: (logistic(x) * logistic(-x),)),
    "Erf": Operation(erf, lambda x: (2 / np.sqrt(pi(x)) * np.exp(-x * x),)),
    "Sin": Operation(np.sin, lambda x: (np.cos(x),)),
    "Cos": Operation(np.cos, lambda x: (-np.sin(x),)),
}


def apply(op: str, arguments: Sequence[Array]) -> Array:
    """One step on wide arrays. A step that is no primitive has the name of a reference function."""
    function = OPERATIONS[op].value if op in OPERATIONS else getattr(sys.modules[__package__], op).__wrapped__
    return np.asarray(function(*arguments))


def values(formula: Formula, given: Mapping[str, Array]) -> list[Array]:
    """The value of every step, from wide inputs."""
    found = [np.asarray(given[name]) for name in formula.signature.inputs]
    wide = np.asarray(given["x"]).dtype
    computing = np.float32 if wide == np.float64 else np.float64
    for step in formula.steps[len(found) :]:
        if step.op == CONSTANT:
            found.append(np.asarray(computing(step.constant), wide))
        else:
            found.append(apply(step.op, [found[at] for at in step.arguments]))
    return found


def forward(formula: Formula, given: Mapping[str, Array]) -> Array:
    return np.broadcast_to(values(formula, given)[formula.results[0]], given["x"].shape).copy()


def gradient_terms(formula: Formula, given: Mapping[str, Array]) -> list[Array]:
    """For each tensor input, what each element adds to its gradient. `given` holds `dy` too."""
    found, dy = values(formula, given), given["dy"]
    gradients = {formula.results[0]: dy}
    reached = {formula.results[0]: np.ones(dy.shape, bool)}
    for position in reversed(range(len(formula.steps))):
        step = formula.steps[position]
        if position not in gradients or not step.arguments:
            continue
        arguments = [found[at] for at in step.arguments]
        if step.op not in OPERATIONS:
            parts, flows = [apply(f"{step.op}_backward", [gradients[position], *arguments])], [True]
        elif (operation := OPERATIONS[step.op]).slopes:
            parts = [gradients[position] * slope for slope in operation.slopes(*arguments)]
            flows = list(operation.flows(*arguments)) if operation.flows else [True] * len(parts)
        else:
            continue
        for at, part, flow in zip(step.arguments, parts, flows, strict=False):
            counted = reached[position] & flow
            gradients[at] = np.asarray(gradients.get(at, 0) + np.where(counted, part, 0))
            reached[at] = reached.get(at, False) | counted
    return [gradients.get(at, np.zeros_like(dy)) for at in range(len(formula.signature.tensors))]


def run(formula: Formula, given: Mapping[str, Any], axis: int | None = None, exact: bool = False) -> list[Array]:
    """The output or, if `dy` is given, each tensor input's gradient. The other references describe `exact`."""
    signature, dtype = formula.signature, float_type_of(given["x"], "the reference")
    with np.errstate(all="ignore"):
        wide = {name: widened(value, dtype) for name, value in given.items()}
        wide |= {name: against(wide[name], wide["x"], axis) for name in signature.broadcasts}
        if "dy" not in given:
            results = [forward(formula, wide)]
        else:
            terms = dict(zip(signature.tensors, gradient_terms(formula, wide), strict=True))
            results = [terms[name] for name in signature.elements]
            results += [summed(terms[name], wide[name], np.shape(given[name])) for name in signature.broadcasts]
        return results if exact else [rounded(result, dtype) for result in results]
