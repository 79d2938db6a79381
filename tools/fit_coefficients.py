"""Fit q in expm1(r) ≈ r + r²·q(r) on |r| ≤ ln(2)/2, and print the table that `elementary.py` holds.

The fit is minimax (Lawson's iteration) in the relative error of the final result. Coefficients are rounded to the
computing type one at a time, lowest first, and the rest refitted to absorb each rounding.
"""

import mpmath
import numpy as np

FITS = {
    "bfloat16": (2, np.float32),
    "float16": (3, np.float32),
    "float32": (5, np.float32),
    "float64": (10, np.float64),
}


def minimax(basis: np.ndarray, residual: np.ndarray) -> np.ndarray:
    weights = np.ones_like(residual)
    for _ in range(500):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], residual * root, rcond=None)[0]
        weights *= np.abs(basis @ solution - residual) + 1e-300
        weights /= weights.sum()
    return solution


def fit(count: int, computing_type: type) -> tuple[list[float], float]:
    """The coefficients, lowest first, and the worst relative error that they leave."""
    r = np.cos(np.linspace(0, np.pi, 600)) * np.log(2) / 2 * 1.0001
    # Arguments are negative, so r > 0 arises only with a factor of 1/2 or less: the result is then (e^r − 2)/2.
    result_size = np.where(r < 0, -np.expm1(r), 2 - np.exp(r))
    basis = r[:, None] ** np.arange(2, count + 2) / result_size[:, None]

    def residual(q: list) -> np.ndarray:
        exact = [mpmath.expm1(t) - t - t * t * mpmath.polyval(q[::-1], t) for t in map(mpmath.mpf, r)]
        return np.array(exact, float) / result_size

    q = [1 / mpmath.factorial(power) for power in range(2, count + 2)]
    for fixed in range(count):
        for offset, change in enumerate(minimax(basis[:, fixed:], residual(q))):
            q[fixed + offset] += change
        q[fixed] = mpmath.mpf(float(computing_type(float(q[fixed]))))
    return [float(c) for c in q], float(np.abs(residual(q)).max())


if __name__ == "__main__":
    mpmath.mp.dps = 50
    for name, settings in FITS.items():
        coefficients, error = fit(*settings)
        print(f'"{name}": {tuple(coefficients)},  # relative error {error:.1e}')
