"""One row for each built-in activation. Builds, tests, benchmarks and docs all read this."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnx_act_kernels.dtypes import DTYPES, FLOAT_TYPES
from onnx_act_kernels.errors import InputError

from .activation import DIRECTIONS, Activation, Bound, Bounds, Entry, Exponential, Operator

INITIAL_SLOPE = 0.1
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
LARGEST_SAFE_ANGLE = 1e30
EVERY_OPSET = range(1, 1000)

EXACT = Bound(0, 0, 0)
ROUNDED_ONCE = Bound(0.5, 1, 0.5)
GRADIENT = Bound(8, 1, 8, conditioned=True)


def _within(ulp: float, always_conditioned: bool = False) -> Bounds:
    return Bounds(Bound(ulp, 1, ulp, always_conditioned), Bound(ulp, 1, ulp, conditioned=True), GRADIENT)


def _tried_at(**values: tuple[float, ...]) -> tuple[dict[str, float], ...]:
    return tuple(dict(zip(values, chosen, strict=True)) for chosen in zip(*values.values(), strict=True))


ALPHAS = (0.2, -2.0, 0.0, 37.3)
NONZERO_ALPHAS = (0.2, -2.0, 1.702, 37.3)
OF_SIZE = Exponential(lambda x: -abs(x))
OF_SCALED_SIZE = Exponential(lambda x, alpha: -abs(alpha * x))
OF_SQUARE = Exponential(lambda x: -x * x / 2)
OF_NEGATIVE_X = Exponential(lambda x, **params: np.minimum(x, 0), lambda x, alpha, gamma=1: abs(gamma * alpha))


def _one(x: np.ndarray, **params: float) -> float:
    return 1


def _size_of_x(x: np.ndarray, **params: float) -> np.ndarray:
    return abs(x)


def _twice_x_short_of_overflow(x: np.ndarray) -> np.ndarray:
    """Snake's sine term is at most x in size, and NaN once the angle has overflowed."""
    return np.where(abs(x) < LARGEST_SAFE_ANGLE, 2 * abs(x), np.inf)


def _anything_at_infinity(x: np.ndarray, **params: float) -> np.ndarray:
    return np.where(np.isinf(x), np.inf, 0)


def _saturation(x: np.ndarray, alpha: float, gamma: float = 1) -> np.ndarray:
    """Stock operators compute exp(x) − 1."""
    return np.where(x <= 0, abs(gamma * alpha), 0)


ROWS = (
    Activation(
        "relu",
        "Relu",
        Bounds(EXACT, EXACT, EXACT),
        Operator("Relu", since=1, float64_opsets=EVERY_OPSET, has_float64_kernel=True),
        keeps_zero_sign=False,
    ),
    Activation(
        "leaky_relu",
        "LeakyRelu",
        Bounds(ROUNDED_ONCE, ROUNDED_ONCE, ROUNDED_ONCE),
        Operator("LeakyRelu", since=1, float64_opsets=(16, 17, 18)),
        defaults={"alpha": 0.1},
        other_params=_tried_at(alpha=ALPHAS),
    ),
    Activation(
        "prelu",
        "PRelu",
        Bounds(ROUNDED_ONCE, ROUNDED_ONCE, ROUNDED_ONCE),
        Operator("PRelu", since=1, float64_opsets=(16, 17, 18)),
        broadcasts={"slope": INITIAL_SLOPE},
        has_finite_form=True,
    ),
    Activation(
        "elu",
        "Elu",
        Bounds(at_defaults=Bound(1, 1, 2), at_other_parameters=Bound(3, 1, 3), backward=Bound(4, 1, 4)),
        Operator("Elu", since=1, float64_opsets=(18,)),
        defaults={"alpha": 1.0},
        other_params=_tried_at(alpha=ALPHAS),
        exponential=OF_NEGATIVE_X,
        stock_error=_saturation,
    ),
    Activation(
        "selu",
        "Selu",
        Bounds(at_defaults=Bound(2, 1, 3), at_other_parameters=Bound(3, 1, 3), backward=Bound(4, 1, 4)),
        Operator("Selu", since=1, float64_opsets=(18,)),
        defaults={"alpha": SELU_ALPHA, "gamma": SELU_GAMMA},
        other_params=_tried_at(alpha=ALPHAS, gamma=(0.5, 3.0, 1.0, -0.7)),
        exponential=OF_NEGATIVE_X,
        stock_error=_saturation,
    ),
    Activation(
        "clip",
        "Clip",
        Bounds(EXACT, EXACT, EXACT),
        Operator("Clip", since=11, scalars_are_inputs=True, float64_opsets=EVERY_OPSET, has_float64_kernel=True),
        defaults={"min": 0.0, "max": 6.0},
        other_params=_tried_at(min=(-1.0, 2.0, -np.inf, -0.25), max=(1.0, 1.0, 0.5, np.inf)),
        stock_error=_anything_at_infinity,
        keeps_zero_sign=False,
    ),
    Activation(
        "thresholded_relu",
        "ThresholdedRelu",
        Bounds(EXACT, EXACT, EXACT),
        Operator("ThresholdedRelu", since=10),
        defaults={"alpha": 1.0},
        other_params=_tried_at(alpha=ALPHAS),
    ),
    Activation(
        "shrink",
        "Shrink",
        Bounds(ROUNDED_ONCE, ROUNDED_ONCE, EXACT),
        Operator("Shrink", since=9, has_float64_kernel=True),  # that kernel rounds to float32
        defaults={"lambd": 0.5, "bias": 0.0},
        other_params=_tried_at(lambd=(0.5, 1.5, 0.0, -1.0), bias=(0.5, -0.3, 37.3, 0.2)),
        is_rectifier=False,
    ),
    Activation(
        "hard_sigmoid",
        "HardSigmoid",
        _within(1, always_conditioned=True),
        Operator("HardSigmoid", since=1),
        defaults={"alpha": 0.2, "beta": 0.5},
        other_params=_tried_at(alpha=(1 / 6, -2.0, 37.3), beta=(0.5, 0.1, -3.0)),
        stock_error=_one,
        keeps_zero_sign=False,
        is_rectifier=False,
    ),
    Activation("hard_swish", "HardSwish", _within(3), Operator("HardSwish", since=14), stock_error=_size_of_x),
    Activation(
        "softsign",
        "Softsign",
        _within(2),
        Operator("Softsign", since=1),
        stock_error=_anything_at_infinity,
        is_rectifier=False,
    ),
    Activation(
        "celu",
        "Celu",
        _within(3),
        Operator("Celu", since=12),
        defaults={"alpha": 1.0},
        other_params=_tried_at(alpha=(*NONZERO_ALPHAS, -0.5)),
        exponential=Exponential(lambda x, alpha: np.minimum(x, 0) / alpha),
        stock_error=_saturation,
    ),
    Activation(
        "sigmoid",
        "Sigmoid",
        _within(3),
        Operator("Sigmoid", since=1, float64_opsets=EVERY_OPSET, has_float64_kernel=True),
        exponential=OF_SIZE,
        stock_error=_one,
        is_rectifier=False,
    ),
    Activation(
        "tanh",
        "Tanh",
        _within(3),
        Operator("Tanh", since=1, float64_opsets=EVERY_OPSET, has_float64_kernel=True),
        exponential=Exponential(lambda x: -2 * abs(x)),
        stock_error=_one,
        is_rectifier=False,
    ),
    Activation(
        "softplus", "Softplus", _within(3), Operator("Softplus", since=1), exponential=OF_SIZE, stock_error=_one
    ),
    Activation(
        "silu",
        "Silu",
        _within(4),
        Operator("Swish", since=24),
        defaults={"alpha": 1.0},
        other_params=_tried_at(alpha=NONZERO_ALPHAS),
        exponential=OF_SCALED_SIZE,
        stock_error=_size_of_x,
    ),
    Activation("mish", "Mish", _within(5), Operator("Mish", since=18), exponential=OF_SIZE, stock_error=_size_of_x),
    Activation(
        "gelu",
        "Gelu",
        _within(8),
        Operator("Gelu", since=20, settings={"approximate": "none"}),
        exponential=OF_SQUARE,
        stock_error=_size_of_x,
    ),
    Activation(
        "gelu_tanh",
        "GeluTanh",
        _within(8, always_conditioned=True),
        Operator("Gelu", since=20, settings={"approximate": "tanh"}),
        exponential=Exponential(lambda x: -abs(x) * (1 + 0.044715 * x * x) * np.sqrt(8 / np.pi)),
        stock_error=_size_of_x,
    ),
    Activation(
        "snake",
        "Snake",
        _within(4, always_conditioned=True),
        stock_error=_twice_x_short_of_overflow,
        broadcasts={"alpha": 1.0},
        keeps_zero_sign=False,
        is_rectifier=False,
    ),
    Activation(
        "swiglu",
        "SwiGlu",
        _within(5),
        Operator("SwiGLU", since=28),
        defaults={"alpha": 1.0},
        elements=("x", "value"),
        other_params=_tried_at(alpha=NONZERO_ALPHAS),
        exponential=OF_SCALED_SIZE,
        stock_error=_size_of_x,
    ),
    Activation(
        "geglu",
        "GeGlu",
        _within(9),
        Operator("GeGLU", since=29, settings={"approximate": "none"}),
        elements=("x", "value"),
        exponential=OF_SQUARE,
        stock_error=_size_of_x,
    ),
)
ACTIVATIONS = {row.name: row for row in ROWS}
Named = Any
"""A catalogue activation's name, the path of a model that defines one, or what `define` returned."""


def find(named: Named) -> Activation:
    if isinstance(named, str) and named in ACTIVATIONS:
        return ACTIVATIONS[named]
    if isinstance(activation := getattr(named, "definition", named), Activation):
        return activation
    if isinstance(named, os.PathLike) or (isinstance(named, str) and (os.path.isfile(named) or "." in named)):
        from . import user_defined

        return user_defined.read(named)
    raise InputError(f"unknown activation {named!r}; choose from {', '.join(ACTIVATIONS)}, or give a model's path")


def entries(
    activations: Iterable[Named] = ACTIVATIONS, directions: Iterable[str] = DIRECTIONS, dtypes: Iterable[str] = DTYPES
) -> list[Entry]:
    return [
        Entry(activation, direction, dtype)
        for activation in dict.fromkeys(map(find, activations))
        for direction in directions
        for dtype in dtypes
        if direction == "forward" or dtype in FLOAT_TYPES
    ]
