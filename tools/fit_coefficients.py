"""Fit the polynomials of the elementary functions, and print the tables that `elementary/coefficients.py` holds.

Each fit is minimax (Lawson's iteration) in the relative error of the function's result. A polynomial's coefficients
are rounded to the computing type one at a time, lowest first, and the rest are refitted to absorb each rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath
import numpy as np
from mpmath import mpf

RESULT_TYPES = ("bfloat16", "float16", "float32", "float64")
Function = Callable[[Any], Any]


class Fit(NamedTuple):
    """A polynomial in t that is to equal `target(t)` from `low` to `high`."""

    low: float
    high: float
    target: Function
    weight: Function
    """The relative error of the function's result, if the polynomial is off by 1."""
    counts: tuple[int, int, int, int]
    """Of coefficients, for each of the result types."""


def _expm1_weight(r: Any) -> Any:
    # For negative arguments, r > 0 arises only with a factor of 1/2 or less: the result is then (e^r − 2)/2.
    if r < 0:
        return r * r / -mpmath.expm1(r)
    return r * r / (2 - mpmath.exp(r))


def _of_square(function: Function) -> Function:
    return lambda t: function(mpmath.sqrt(t))


HALF_LN2 = np.log(2) / 2 * 1.0001
FITS = {
    "EXPM1": Fit(-HALF_LN2, HALF_LN2, lambda r: (mpmath.expm1(r) - r) / r**2, _expm1_weight, (2, 3, 5, 10)),
    "LOG": Fit(
        1e-12,
        1 / 9,
        _of_square(lambda s: (2 * mpmath.atanh(s) - 2 * s) / s**3),
        _of_square(lambda s: s**3 / (2 * mpmath.atanh(s))),
        (1, 2, 4, 10),
    ),
    "SIN": Fit(
        1e-12,
        (np.pi / 2 * 1.03) ** 2,  # rounding the number of half turns can leave a little more than a quarter turn
        _of_square(lambda r: (mpmath.sin(r) - r) / r**3),
        _of_square(lambda r: r**3 / mpmath.sin(r)),
        (3, 3, 4, 8),
    ),
    "SINE_SQUARED": Fit(
        1e-12,
        (np.pi / 2 * 1.01) ** 2,
        _of_square(lambda r: (mpmath.sin(r) ** 2 / r - r) / r**3),
        _of_square(lambda r: r**4 / mpmath.sin(r) ** 2),
        (3, 4, 5, 10),
    ),
    "ERF": Fit(
        1e-12, 1, _of_square(lambda x: mpmath.erf(x) / x - 1), _of_square(lambda x: x / mpmath.erf(x)), (4, 4, 7, 12)
    ),
}
IN_SIXTEENTHS = FITS["EXPM1"]._replace(low=-HALF_LN2 / 16, high=HALF_LN2 / 16, weight=lambda r: r * r)
# The degree of the numerator, which is one below the denominator's, and where exp(−a²/2) rounds to zero.
TAIL_FITS = {"bfloat16": (2, 14.5), "float16": (2, 14.5), "float32": (4, 14.5), "float64": (9, 38.7)}


def chebyshev_points(low: float, high: float, count: int) -> list:
    return [mpf(point) for point in low + (high - low) * (1 + np.cos(np.linspace(0, np.pi, count))) / 2]


def minimax(basis: np.ndarray, residual: np.ndarray) -> np.ndarray:
    weights, sizes = np.ones_like(residual), np.abs(basis).max(axis=0)
    for _ in range(500):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / sizes * root[:, None], residual * root, rcond=None)[0] / sizes
        weights *= np.abs(basis @ solution - residual) + 1e-300
        weights /= weights.sum()
    return solution


def rounded(value: Any, result_type: str) -> Any:
    if result_type == "float64":
        return mpf(float(value))
    return mpf(float(np.float32(float(value))))


def fit_polynomial(fit: Fit, count: int, result_type: str) -> tuple[list[float], float]:
    """The coefficients, lowest power first, and the worst relative error that they leave."""
    points = chebyshev_points(fit.low, fit.high, 600)
    rows = [(t, fit.target(t), fit.weight(t)) for t in points]
    basis = np.array([[weight * t**power for power in range(count)] for t, _, weight in rows], float)
    coefficients = [mpf(0)] * count

    def residual() -> np.ndarray:
        return np.array([(exact - mpmath.polyval(coefficients[::-1], t)) * weight for t, exact, weight in rows], float)

    for first_free in [0, *range(count)]:  # the extra pass wins back the digits that float64 loses in the first
        for offset, change in enumerate(minimax(basis[:, first_free:], residual())):
            coefficients[first_free + offset] += change
        coefficients[first_free] = rounded(coefficients[first_free], result_type)
    return [float(value) for value in coefficients], float(np.abs(residual()).max())


def fit_tail(degree: int, end: float, result_type: str) -> tuple[list[float], float, list[float], float]:
    """Φ(−a)·exp(a²/2) as P/Q, where Q = c·a·P + S, P(0) = 1/2 and Q(0) = 1. Returns P, c, S and the worst error."""
    points = [4 / t - 4 for t in chebyshev_points(4 / (4 + end), 0.999999, 150)]  # closer together near zero
    exact = [mpmath.ncdf(-a) * mpmath.exp(a * a / 2) for a in points]
    weights, denominator = [mpf(1)] * len(points), [mpf(1)]
    for iteration in range(30):
        # P − exact·Q is linear in the coefficients. Dividing by the last Q makes it the relative error.
        rows, wanted = [], []
        for a, value, weight in zip(points, exact, weights, strict=True):
            scale = mpmath.sqrt(weight) / value / mpmath.polyval(denominator[::-1], a)
            powers = [a**power * scale for power in range(1, degree + 2)]
            rows.append(powers[:-1] + [-value * power for power in powers])
            wanted.append((value - 0.5) * scale)
        solution = list(mpmath.lu_solve(mpmath.matrix(rows), mpmath.matrix(wanted)))
        numerator, denominator = [mpf(0.5), *solution[:degree]], [mpf(1), *solution[degree:]]
        if iteration >= 5:
            errors = _tail_errors(numerator, denominator, points, exact)
            weights = [weight * error / max(errors) for weight, error in zip(weights, errors, strict=True)]
    slope = rounded(denominator[-1] / numerator[-1], result_type)
    numerator[-1] = denominator[-1] / slope
    rest = [q - slope * p for q, p in zip(denominator[:-1], [0, *numerator], strict=False)]
    numerator, rest = ([rounded(value, result_type) for value in each] for each in (numerator, rest))
    denominator = [s + slope * p for s, p in zip([*rest, 0], [0, *numerator], strict=True)]
    error = max(_tail_errors(numerator, denominator, points, exact))
    return [float(value) for value in numerator], float(slope), [float(value) for value in rest], float(error)


def _tail_errors(numerator: list, denominator: list, points: list, exact: list) -> list:
    values = [mpmath.polyval(numerator[::-1], a) / mpmath.polyval(denominator[::-1], a) for a in points]
    return [abs(value / wanted - 1) for value, wanted in zip(values, exact, strict=True)]


if __name__ == "__main__":
    mpmath.mp.dps = 400
    print(f"INVERSE_PI_HEX = {int(16**294 / mpmath.pi):X}")
    mpmath.mp.dps = 100
    for name, fit in FITS.items():
        print(f"{name} = {{")
        for result_type, count in zip(RESULT_TYPES, fit.counts, strict=True):
            coefficients, error = fit_polynomial(fit, count, result_type)
            print(f'    "{result_type}": {tuple(coefficients)},  # {error:.1e}')
        print("}")
    coefficients, error = fit_polynomial(IN_SIXTEENTHS, 2, "float32")
    print(f"EXPM1_IN_SIXTEENTHS = {tuple(coefficients)}  # {error:.1e}")
    print("NORMAL_TAIL = {")
    for result_type, (degree, end) in TAIL_FITS.items():
        numerator, slope, rest, error = fit_tail(degree, end, result_type)
        print(f'    "{result_type}": ({tuple(numerator)}, {slope}, {tuple(rest)}),  # {error:.1e}')
    print("}")
