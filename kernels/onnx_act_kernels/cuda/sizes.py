"""Arithmetic on sizes that gives numbers to the Python launcher, and C source to a bundle's header."""

from dataclasses import dataclass
from typing import Any

Size = Any
"""An int or a `CExpression`."""


@dataclass(frozen=True)
class CExpression:
    """Of the type int64_t."""

    source: str

    def __str__(self) -> str:
        return self.source

    def __add__(self, other: Size) -> CExpression:
        return CExpression(f"({self} + {other})")

    def __sub__(self, other: Size) -> CExpression:
        return CExpression(f"({self} - {other})")

    def __mul__(self, other: Size) -> CExpression:
        return CExpression(f"({self} * {other})")

    def __floordiv__(self, other: Size) -> CExpression:
        return CExpression(f"({self} / {other})")

    def __rfloordiv__(self, other: int) -> CExpression:
        return CExpression(f"({other} / {self})")

    def __mod__(self, other: Size) -> CExpression:
        return CExpression(f"({self} % {other})")

    def __lt__(self, other: Size) -> CExpression:
        return CExpression(f"({self} < {other})")

    def __gt__(self, other: Size) -> CExpression:
        return CExpression(f"({self} > {other})")

    def __and__(self, other: Size) -> CExpression:
        return CExpression(f"({self} && {other})")

    def __or__(self, other: Size) -> CExpression:
        return CExpression(f"({self} || {other})")


class Variables(dict[str, CExpression]):
    """The C variables that an expression refers to, in the order of their definitions."""

    def define(self, name: str, size: Size) -> Size:
        if not isinstance(size, CExpression):
            return size
        self[name] = size
        return CExpression(name)


def choose(condition: Size, yes: Size, no: Size) -> Size:
    if isinstance(condition, CExpression):
        return CExpression(f"({condition} ? {yes} : {no})")
    return yes if condition else no


def equal(a: Size, b: Size) -> Size:
    return CExpression(f"({a} == {b})") if CExpression in (type(a), type(b)) else a == b


def least(a: Size, b: Size) -> Size:
    return CExpression(f"onnx_act_min({a}, {b})") if CExpression in (type(a), type(b)) else min(a, b)


def at_least_one(a: Size) -> Size:
    return CExpression(f"onnx_act_positive({a})") if isinstance(a, CExpression) else max(a, 1)


def divided_up(a: Size, b: Size) -> Size:
    return (a + (b - 1)) // b
