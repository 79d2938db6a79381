"""Proves where a step's argument has one sign, so that it can take a shorter lowering that holds only there."""

from collections.abc import Callable
from typing import Any

from .elementary import exponential, logarithm
from .formula import CONSTANT, Formula

Guard = tuple[int, bool]
"""The position of a condition, and its value."""


def shorter_lowerings(formula: Formula) -> dict[int, Callable[..., Any]]:
    """By the position of the step."""
    guards, never_positive = _guards(formula), _never_positive(formula)
    found: dict[int, Callable[..., Any]] = {}
    for position, step in enumerate(formula.steps):
        if step.op not in ("Exp", "Expm1", "Log1p"):
            continue
        (argument,) = step.arguments
        tests = _sign_tests(formula, argument, guards[position])
        is_negative = ("Less", True) in tests
        if step.op == "Exp" and (is_negative or ("Greater", False) in tests or argument in never_positive):
            found[position] = exponential.exp_up_to_zero
        elif step.op == "Expm1" and is_negative:
            found[position] = exponential.expm1_below_zero
        elif step.op == "Log1p" and found.get(argument) is exponential.exp_up_to_zero:
            found[position] = logarithm.log1p_up_to_one
    return found


def _sign_tests(formula: Formula, value: int, guards: frozenset[Guard]) -> set[tuple[str, bool]]:
    """Those guards that compare the value with zero, as the comparison and its outcome."""
    tests = set()
    for position, outcome in guards:
        step = formula.steps[position]
        if step.op in ("Less", "Greater") and step.arguments[0] == value and formula.is_zero(step.arguments[1]):
            tests.add((step.op, outcome))
    return tests


def _guards(formula: Formula) -> dict[int, frozenset[Guard]]:
    """For each step, the conditions that hold whenever its value reaches a result."""
    guards: dict[int, frozenset[Guard]] = dict.fromkeys(formula.results, frozenset())
    for position in reversed(formula.needed_for(formula.results)):
        step = formula.steps[position]
        uses = [guards[position]] * len(step.arguments)
        if step.op == "Where":
            uses[1] |= {(step.arguments[0], True)}
            uses[2] |= {(step.arguments[0], False)}
        for argument, holding in zip(step.arguments, uses, strict=True):
            guards[argument] = guards.get(argument, holding) & holding
    return guards


def _never_positive(formula: Formula) -> set[int]:
    """The steps whose value is negative, zero or NaN for all inputs."""
    never_positive: set[int] = set()
    never_negative: set[int] = set()
    for position, step in enumerate(formula.steps):
        first, last = step.arguments[:1], step.arguments[-1:]
        if step.op == CONSTANT:
            not_positive, not_negative = step.constant <= 0, step.constant >= 0
        elif step.op == "Abs" or (step.op == "Mul" and first == last):
            not_positive, not_negative = False, True
        elif step.op == "Neg":
            not_positive, not_negative = never_negative.issuperset(first), never_positive.issuperset(first)
        elif step.op == "Mul":
            not_positive = (never_negative.issuperset(first) and never_positive.issuperset(last)) or (
                never_positive.issuperset(first) and never_negative.issuperset(last)
            )
            not_negative = never_negative.issuperset(step.arguments)
        elif step.op in ("Add", "Min", "Max", "Where"):
            values = step.arguments[-2:]
            not_positive, not_negative = never_positive.issuperset(values), never_negative.issuperset(values)
        else:
            continue
        if not_positive:
            never_positive.add(position)
        if not_negative:
            never_negative.add(position)
    return never_positive
