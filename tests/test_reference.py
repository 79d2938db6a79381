import mpmath
import numpy as np
import pytest

from onnx_act import reference
from onnx_act.definitions.catalogue import ACTIVATIONS
from onnx_act.validation.accuracy import ulp_error

POINTS = np.concatenate([-np.geomspace(1e-300, 700, 300), np.linspace(-3, 3, 200)])


def as_mp(value):
    numerator, denominator = value.as_integer_ratio()
    return mpmath.mpf(numerator) / denominator


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="long double is no wider than float64 here")
def test_values_agree_with_mpmath_far_below_one_float64_ulp():
    alpha, gamma, dy = 1.7, -0.6, 0.3
    formulas = {
        "elu": lambda x: alpha * mpmath.expm1(x) if x < 0 else x,
        "selu": lambda x: mpmath.mpf(gamma) * (alpha * mpmath.expm1(x) if x < 0 else x),
        "elu_backward": lambda x: dy * (1 if x > 0 else alpha * mpmath.exp(x)),
        "selu_backward": lambda x: mpmath.mpf(gamma) * dy * (1 if x > 0 else alpha * mpmath.exp(x)),
    }
    with mpmath.workdps(50):
        for name, formula in formulas.items():
            tensors = [np.full_like(POINTS, dy)] * ("backward" in name) + [POINTS]
            exact = getattr(reference, name)(*tensors, alpha, *[gamma] * ("selu" in name), exact=True)
            assert max(abs(as_mp(y) / formula(mpmath.mpf(x)) - 1) for x, y in zip(POINTS, exact, strict=True)) < 2**-60


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gradients_agree_with_finite_differences(activation):
    x, step = np.linspace(-3, 3, 24).reshape(4, 3, 2), 1e-6
    dy, extra = np.cos(x), [np.array([[0.2], [-1.5], [3.0]])] * activation.has_slope
    forward, backward = (getattr(reference, activation.name + suffix) for suffix in ("", "_backward"))
    gradients = backward(dy, x, *extra)
    dx = gradients[0] if extra else gradients
    np.testing.assert_allclose(dx, dy * (forward(x + step, *extra) - forward(x - step, *extra)) / (2 * step), atol=1e-8)
    for nudge in np.eye(3).reshape(3, 3, 1) * step if extra else ():
        change = (dy * (forward(x, extra[0] + nudge) - forward(x, extra[0] - nudge))).sum() / (2 * step)
        assert gradients[1][nudge > 0] == pytest.approx(change)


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
