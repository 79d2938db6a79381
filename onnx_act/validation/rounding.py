"""The bound for a user's activation: how far the roundings of its steps can move each result.

Each step is evaluated at the corners of its arguments' errors, and adds its own. An infinite error means that nothing
can be said of an element, as when a value on the way overflows.
"""

import itertools
from functools import cache

import numpy as np

from onnx_act_kernels.formula import CONSTANT, Formula, Step
from onnx_act_kernels.primitives import PRIMITIVES

from ..definitions import gradients
from ..definitions.activation import Activation, Entry
from ..definitions.catalogue import ACTIVATIONS
from ..reference import interpreter
from . import exact
from .allowances import NEARBY_ULP
from .ulp import epsilon, largest, smallest_normal, spacing
from .verdicts import GRAPH_FORM, Standard

Array = np.ndarray
MARGIN = 2
"""For effects of the second order."""
ABSOLUTE_ELSEWHERE = ("Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Log")
"""Other runtimes compute these, and the catalogue's operators, with an absolute error."""
_derived = cache(gradients.derive)


def allowed_errors(entry: Entry, given: exact.Wide, standard: Standard) -> list[Array]:
    """For each output, in absolute terms."""
    assert entry.activation.user_graph
    forward = entry.activation.user_graph.formula
    formula = _derived(forward) if entry.backward else forward
    analysis = _Analysis(formula, given, entry.computing, standard)
    errors = [np.broadcast_to(MARGIN * analysis.errors[at], given["x"].shape) for at in formula.results]
    if not entry.backward:
        return errors
    # At an infinity, two right ways of writing a derivative can differ.
    is_finite = np.isfinite(given["x"])
    for value in (*(given[name] for name in entry.inputs), *(analysis.values[at] for at in formula.results)):
        is_finite = is_finite & np.isfinite(value)
    return [np.where(is_finite, error, np.inf) for error in errors]


class _Analysis:
    """For a condition, the error is 1 where it could come out either way, and else 0."""

    def __init__(self, formula: Formula, given: exact.Wide, computing: str, standard: Standard) -> None:
        self.formula, self.computing, self.standard = formula, computing, standard
        self.values = interpreter.values(formula, given)
        self.errors: list[Array] = []
        for step, value in zip(formula.steps, self.values, strict=True):
            error = self._error(step, value) if step.arguments else np.zeros_like(value)
            if standard.flushes_subnormals and value.dtype != bool and step.op != CONSTANT:
                tiny = smallest_normal(computing)
                error = error + np.where((np.abs(value) - error < tiny) & (np.abs(value) + error > 0), tiny, 0)
            self.errors.append(np.asarray(np.where(np.isnan(error), np.inf, error)))

    def _error(self, step: Step, value: Array) -> Array:
        arguments, errors = [self.values[at] for at in step.arguments], [self.errors[at] for at in step.arguments]
        if step.op == "Where":
            either = _difference(arguments[1], arguments[2]) + np.maximum(errors[1], errors[2])
            return np.where(errors[0] > 0, either, np.where(arguments[0], errors[1], errors[2]))
        if value.dtype == bool:
            return np.where(self._is_undecided(step), 1.0, 0.0)
        if step.op not in PRIMITIVES:
            x_position = 1 if step.op.endswith("_backward") else 0
            reach = NEARBY_ULP * spacing(arguments[x_position], self.computing)
            errors[x_position] = errors[x_position] + np.where(np.isfinite(reach), reach, 0)
        error = _moved(step.op, value, arguments, errors)
        error = error + np.where(np.isfinite(value), self._own_error(step.op, np.abs(value) + error, arguments), 0)
        if self.standard.foreign and step.op in ACTIVATIONS and (stock_error := ACTIVATIONS[step.op].stock_error):
            params = _params(ACTIVATIONS[step.op], arguments[1:])
            error = np.where(np.isinf(stock_error(arguments[0], **params)), np.inf, error)
        return np.where(np.isfinite(value) & ~(np.abs(value) + error <= largest(self.computing)), np.inf, error)

    def _is_undecided(self, step: Step) -> Array:
        first, last = step.arguments[0], step.arguments[-1]
        if PRIMITIVES[step.op].arguments[0] == "c":
            return self.errors[first] + self.errors[last] > 0
        chosen = self.formula.steps[last]
        if step.op == "Equal" and chosen.op in ("Min", "Max") and first in chosen.arguments:
            first, last = chosen.arguments  # it asks which of these two was chosen
        reach = self.errors[first] + self.errors[last]
        return (reach > 0) & ~(_difference(self.values[first], self.values[last]) > reach)

    def _own_error(self, op: str, size: Array, arguments: list[Array]) -> Array:
        unit, foreign = spacing(np.asarray(size), self.computing), self.standard.foreign
        if op in PRIMITIVES:
            ulp = PRIMITIVES[op].max_ulp
            error = unit * (GRAPH_FORM.least_ulp if foreign and ulp > 0.5 else ulp)
            if foreign and op == "Pow":  # runtimes differ on C's special cases
                error = np.where(np.isfinite(arguments[0]) & np.isfinite(arguments[1]), error, np.inf)
            return error + 4 * epsilon(self.computing) if foreign and op in ABSOLUTE_ELSEWHERE else error
        is_backward = op.endswith("_backward")
        activation = ACTIVATIONS[op.removesuffix("_backward")]
        assert activation.bounds
        bound = activation.bounds.backward if is_backward else activation.bounds.at_other_parameters
        error = unit * max(self.standard.least_ulp, self.standard.factor * bound.of(self.computing))
        factor, x, *others = arguments if is_backward else (np.asarray(1), *arguments)
        params = _params(activation, others)
        if exponential := activation.exponential:
            slack = np.abs(factor) * exponential.scale(x, **params) * smallest_normal(self.computing)
            error = error + np.where(np.isfinite(x), slack, 0)
            error = np.where(exponential.argument(x, **params) > np.log(largest(self.computing)), np.inf, error)
        if foreign and activation.stock_error and not is_backward:
            error = error + 4 * epsilon(self.computing) * activation.stock_error(x, **params)
        return error


def _params(activation: Activation, after_x: list[Array]) -> dict[str, Array]:
    return dict(zip(activation.defaults, after_x[len(activation.signature.tensors) - 1 :], strict=True))


def _moved(op: str, value: Array, arguments: list[Array], errors: list[Array]) -> Array:
    """How far the arguments' errors can move a step's value."""
    ends = [(a - e, a + e) if e.any() else (a,) for a, e in zip(arguments, errors, strict=True)]
    moved, is_unbounded = np.zeros_like(value), np.zeros(value.shape, bool)
    for corner in itertools.product(*ends):
        moved = np.maximum(moved, _difference(interpreter.apply(op, corner), value))
    for error in errors:
        is_unbounded = is_unbounded | np.isinf(error)
    if op in ("Div", "Pow"):  # a pole may lie between the corners
        divisor_or_base = 1 if op == "Div" else 0
        reach, distance_to_pole = errors[divisor_or_base], np.abs(arguments[divisor_or_base])
        is_unbounded = is_unbounded | ((reach > 0) & (reach >= distance_to_pole))
    if op in ("Sin", "Cos"):  # and so may a peak
        moved = np.minimum(moved + errors[0] ** 2, np.where(np.isinf(moved), np.inf, 2))
    return np.where(is_unbounded, np.inf, moved)


def _difference(a: Array, b: Array) -> Array:
    """Zero between equal infinities or two NaNs, and infinite between a NaN and a number."""
    distance = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(distance), np.inf, distance))
