"""The logistic function, the normal distribution and erf, to the precision of float64 or of long double."""

import math
from functools import cache

import numpy as np

Array = np.ndarray
STEPS_PER_UNIT, TABLE_END = 16, 40
"""Past the end, the normal distribution's tail is below the range of float64."""


def pi(like: Array) -> Array:
    return 4 * np.arctan(like.dtype.type(1))


def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def normal_density(x: Array) -> Array:
    return np.exp(-x * x / 2) / np.sqrt(2 * pi(x))


def normal_distribution(x: Array) -> Array:
    """Φ(x), with all of its digits in the tail too."""
    size = np.abs(x)
    near = np.fmin(size, TABLE_END)
    point = np.rint(near * STEPS_PER_UNIT) / STEPS_PER_UNIT
    offset, index = near - point, (point * STEPS_PER_UNIT).astype(np.intp)
    series = np.zeros_like(x)
    for coefficients in _tail_series(x.dtype)[::-1]:
        series = series * offset + coefficients[index]
    tail = np.where(size > TABLE_END, 0, series * np.exp(-(size - point) * (size + point) / 2))
    return np.where(x < 0, tail, 1 - tail)


def erf(x: Array) -> Array:
    series = np.zeros_like(x)
    for n in reversed(range(16)):
        series = series * -x * x + x.dtype.type(1) / (math.factorial(n) * (2 * n + 1))
    far = np.copysign(1 - 2 * normal_distribution(-np.abs(x) * np.sqrt(x.dtype.type(2))), x)
    return np.where(np.abs(x) < 0.5, x * series * 2 / np.sqrt(pi(x)), far)


@cache
def _tail_series(dtype: np.dtype) -> Array:
    """Around each point p of the table, the Taylor coefficients of R(a)·exp(−p²/2), where R(a) = Φ(−a)·exp(a²/2).

    R′ = a·R − 1/√(2π). That gives the coefficients, and carries R from its asymptotic series down to zero.
    """
    one = np.longdouble(1)
    density_at_zero = normal_density(np.asarray(one - 1))
    terms = np.cumprod([one / TABLE_END, *(-(2 * n - 1) * one / TABLE_END**2 for n in range(1, 14))])
    ratio, columns = density_at_zero * terms.sum(), []
    for step in reversed(range(TABLE_END * STEPS_PER_UNIT + 1)):
        point = one * step / STEPS_PER_UNIT
        series = [ratio, point * ratio - density_at_zero]
        for n in range(1, 14):
            series.append((point * series[n] + series[n - 1]) / (n + 1))
        columns.append(np.array(series) * np.exp(-point * point / 2))
        ratio = np.polyval(series[::-1], -one / STEPS_PER_UNIT)
    needed = 9 if dtype == np.float64 else 12
    return np.array(columns[::-1]).T[:needed].astype(dtype, order="C")
