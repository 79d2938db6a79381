from functools import partial

import mpmath
import numpy as np
import pytest

from onnx_act import reference
from onnx_act.definitions.catalogue import ACTIVATIONS
from onnx_act.reference import special
from onnx_act.validation.ulp import ulp_error

POINTS = np.concatenate([-np.geomspace(1e-300, 700, 20), np.linspace(-37, 37, 24), np.linspace(-2.9, 2.9, 20)])
FAR_ENDS = {"gelu": 40, "gelu_tanh": 10, "silu": 400, "hard_swish": 3}
FORMULAS = {
    "elu": lambda x, alpha: alpha * mpmath.expm1(x) if x < 0 else x,
    "selu": lambda x, alpha, gamma: gamma * (alpha * mpmath.expm1(x) if x < 0 else x),
    "celu": lambda x, alpha: alpha * mpmath.expm1(x / alpha) if x < 0 else x,
    "hard_swish": lambda x: x * (x + 3) / 6,
    "softsign": lambda x: x / (1 + abs(x)),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "tanh": mpmath.tanh,
    "softplus": lambda x: mpmath.log(1 + mpmath.exp(x)),
    "silu": lambda x, alpha: x / (1 + mpmath.exp(-alpha * x)),
    "mish": lambda x: x * mpmath.tanh(mpmath.log(1 + mpmath.exp(x))),
    "gelu": lambda x: x * mpmath.ncdf(x),
    "gelu_tanh": lambda x: x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))),
    "snake": lambda x, alpha: x + mpmath.sin(alpha * x) ** 2 / alpha,
}


def as_mp(value):
    numerator, denominator = value.as_integer_ratio()
    return mpmath.mpf(numerator) / denominator


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="long double is no wider than float64 here")
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_slopes_agree_with_mpmath_far_below_one_float64_ulp(name):
    activation, (alpha, gamma) = ACTIVATIONS[name], (1.7, -0.6)
    given = {key: value for key, value in (("alpha", alpha), ("gamma", gamma)) if key in activation.signature.inputs}
    points = POINTS[np.abs(POINTS) < FAR_ENDS.get(name, np.inf)]
    values = getattr(reference, name)(points, **given, exact=True)
    slopes = getattr(reference, f"{name}_backward")(np.ones_like(points), points, **given, exact=True)
    with mpmath.workdps(700):
        formula, step = (
            partial(FORMULAS[name], **{key: mpmath.mpf(value) for key, value in given.items()}),
            mpmath.mpf(10) ** -330,
        )
        for x, y, slope in zip(map(mpmath.mpf, points), values, slopes[0] if name == "snake" else slopes, strict=True):
            # Rounding an exponential's argument costs more the larger that is. Those bounds are the conditioned ones.
            tolerance = 2**-60 * (1 + abs(x) ** 3 if name in ("silu", "celu", "gelu_tanh", "snake") else 1)
            assert abs(as_mp(y) / formula(x) - 1) < tolerance, x
            exact_slope = (formula(x + step) - formula(x)) / step
            assert abs(as_mp(slope) - exact_slope) < 2**-58 * (1 + x * x) * (
                abs(exact_slope) + abs(formula(x)) + 1e-300
            ), x


def test_erf_agrees_with_mpmath():
    x = POINTS.astype(np.longdouble)
    with mpmath.workdps(40):
        assert max(
            abs(as_mp(y) / mpmath.erf(as_mp(at)) - 1) for at, y in zip(x, special.erf(x), strict=True)
        ) < 8 * float(np.finfo(x.dtype).eps)


@pytest.mark.parametrize(
    ("actual", "exact", "ulp"),
    [
        (1 + 2**-23, 1, 1),
        (1, 1 - 2**-24, 1),
        (0, 2**-149, 1),
        (2**-148, 0, 2),
        (np.nan, np.nan, 0),
        (0, np.nan, np.inf),
        (np.nan, 0, np.inf),
        (np.inf, 1e39, 0),
        (np.inf, float(np.finfo("f4").max), 1),
        (np.finfo("f4").max, np.inf, np.inf),
        (-np.inf, np.inf, np.inf),
    ],
)
@pytest.mark.parametrize("wide", [np.float64, np.longdouble])
def test_ulp_is_counted_in_the_spacing_around_the_exact_value(actual, exact, ulp, wide):
    assert ulp_error(np.array([actual], np.float32), np.array([exact], wide)) == ulp
