"""A normal form for functions of one variable, in which the ways of spelling an activation come out the same.

A function is a sum of terms. A term is a number times a product of atoms, and an atom is x or a function that is not
multiplied out. So x·(clip(x + 3, 0, 6)/6) and HardSigmoid(x)·x have one *outline*, and the same numbers in it.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

Number = Any
"""A float, or an array with a value for each channel."""
MOST_TERMS = 4


class NoNormalForm(Exception):
    """The function is none that an activation is spelled as."""


class Atom(NamedTuple):
    outline: str
    arguments: tuple[Sum, ...] = ()


class Term(NamedTuple):
    factor: Number
    atoms: tuple[Atom, ...] = ()


class Sum:
    def __init__(self, terms: Iterable[Term]) -> None:
        by_outline: dict[str, Term] = {}
        for term in terms:
            outline = "·".join([atom.outline for atom in term.atoms]) or "1"
            # x − x is not zero at an infinity, so terms are never merged.
            if outline in by_outline or len(by_outline) == MOST_TERMS:
                raise NoNormalForm
            by_outline[outline] = term
        outlines = sorted(by_outline)
        self.outline, self.terms = "+".join(outlines), [by_outline[outline] for outline in outlines]

    @property
    def numbers(self) -> list[Number]:
        """In an order that the outline fixes."""
        found = []
        for term in self.terms:
            found.append(term.factor)
            found += [number for atom in term.atoms for argument in atom.arguments for number in argument.numbers]
        return found

    def factor_of(self, outline: str) -> float:
        """NaN, unless this is one term with that outline and a single number."""
        factor = self.terms[0].factor
        return factor if self.outline == outline and isinstance(factor, float) else math.nan

    def times(self, factor: Number) -> Sum:
        return Sum(Term(term.factor * factor, term.atoms) for term in self.terms)


X = Sum([Term(1.0, (Atom("x"),))])


def constant(number: Number) -> Sum:
    return Sum([Term(number)])


def apply(op: str, *arguments: Sum) -> Sum:
    """`op` is a primitive, or a catalogue activation whose parameters follow x."""
    if op not in RULES:
        raise NoNormalForm
    return RULES[op](*arguments)


def _atom(function: str, *arguments: Sum) -> Sum:
    outline = f"{function}({','.join([argument.outline for argument in arguments])})"
    return Sum([Term(1.0, (Atom(outline, arguments),))])


def _add(a: Sum, b: Sum) -> Sum:
    return Sum(a.terms + b.terms)


def _multiply(a: Sum, b: Sum) -> Sum:
    return Sum(
        Term(left.factor * right.factor, tuple(sorted(left.atoms + right.atoms, key=lambda atom: atom.outline)))
        for left in a.terms
        for right in b.terms
    )


def _divide(a: Sum, b: Sum) -> Sum:
    if b.outline != "1":
        return _multiply(a, _atom("inverse", b))
    if not np.all(b.terms[0].factor):
        raise NoNormalForm
    return a.times(1 / b.terms[0].factor)


def _power(base: Sum, exponent: Sum) -> Sum:
    square = _multiply(base, base)
    return square if exponent.factor_of("1") == 2 else _multiply(square, base)


def _relu(u: Sum) -> Sum:
    if u.factor_of("x") == -1:
        return _atom("below_zero", X).times(-1.0)
    return _atom("relu", u)


def _clip(u: Sum, low: Sum, high: Sum) -> Sum:
    top = high.factor_of("1")
    if low.factor_of("1") != 0 or not top > 0:
        raise NoNormalForm
    return _relu(u) if top == math.inf else _atom("clip_to_unit", u.times(1 / top)).times(top)


def _hard_sigmoid(u: Sum, alpha: Sum, beta: Sum) -> Sum:
    return _atom("clip_to_unit", _add(_multiply(u, alpha), beta))


def _maximum(a: Sum, b: Sum) -> Sum:
    for u, other in ((a, b), (b, a)):
        if other.factor_of("1") == 0:
            return _relu(u)
        slope = other.terms[0].factor
        if u.factor_of("x") == 1 and other.outline == "x" and np.all((slope > 0) & (slope <= 1)):
            return _add(_relu(X), _atom("below_zero", X).times(slope))
    raise NoNormalForm


def _minimum(a: Sum, b: Sum) -> Sum:
    for u, other in ((a, b), (b, a)):
        if other.factor_of("1") == 0:
            return _relu(u.times(-1.0)).times(-1.0)
        first = u.terms[0]
        if first.atoms and first.atoms[0].outline.startswith("relu(") and u.factor_of(first.atoms[0].outline) == 1:
            return _clip(first.atoms[0].arguments[0], constant(0.0), other)
        if u.factor_of("x") == 1 and other.outline == "1":
            return _atom("at_most", other)
    raise NoNormalForm


def _greater(a: Sum, b: Sum) -> Sum:
    """Every activation that is spelled with Where is continuous, so it does not matter which side has zero."""
    if a.factor_of("x") == 1 and b.factor_of("1") == 0:
        return _atom("is_positive")
    if b.factor_of("x") == 1 and a.factor_of("1") == 0:
        return _atom("is_negative")
    raise NoNormalForm


def _where(test: Sum, if_true: Sum, if_false: Sum) -> Sum:
    if test.outline == "is_positive()":
        return _atom("by_sign", if_true, if_false)
    if test.outline == "is_negative()":
        return _atom("by_sign", if_false, if_true)
    raise NoNormalForm


def _one_plus_exp(u: Sum) -> Sum:
    return _add(constant(1.0), _atom("exp", u))


RULES: dict[str, Callable[..., Sum]] = {
    "Identity": lambda u: u,
    "Add": _add,
    "Sub": lambda a, b: _add(a, b.times(-1.0)),
    "Neg": lambda u: u.times(-1.0),
    "Mul": _multiply,
    "Div": _divide,
    "Reciprocal": lambda u: _divide(constant(1.0), u),
    "Pow": _power,
    "Max": _maximum,
    "Min": _minimum,
    "Greater": _greater,
    "GreaterOrEqual": _greater,
    "Less": lambda a, b: _greater(b, a),
    "LessOrEqual": lambda a, b: _greater(b, a),
    "Where": _where,
    "Abs": lambda u: _atom("abs", u),
    "Exp": lambda u: _atom("exp", u),
    "Log": lambda u: _atom("log", u),
    "Erf": lambda u: _atom("erf", u),
    "Sin": lambda u: _atom("sin", u),
    "relu": _relu,
    "clip": _clip,
    "hard_sigmoid": _hard_sigmoid,
    "elu": lambda u, alpha: _atom("elu", u, alpha),
    "tanh": lambda u: _atom("tanh", u),
    "sigmoid": lambda u: _atom("inverse", _one_plus_exp(u.times(-1.0))),
    "softplus": lambda u: _atom("log", _one_plus_exp(u)),
}
