"""Every activation, direction and type, with its error bound. Builds, tests, benchmarks and docs all read this."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_act_kernels.dtypes import DTYPES, FLOAT_TYPES
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.formula import QUANTIZATION

DOMAIN = "onnx_act"
DOMAIN_VERSION = 1
DIRECTIONS = ("forward", "backward")
INITIAL_SLOPE = 0.1


class Bound(NamedTuple):
    """The largest error in ULP."""

    float32: float
    half: float
    float64: float

    def of(self, dtype: str) -> float:
        return {"float32": self.float32, "float64": self.float64}.get(dtype, self.half)


EXACT = Bound(0, 0, 0)
ROUNDED_ONCE = Bound(0.5, 1, 0.5)
EXPM1 = Bound(3, 1, 3)
EXP = Bound(4, 1, 4)


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    op_type: str
    """The ONNX operator, and the name of its functions in `graphs`."""
    forward_bound: Bound
    backward_bound: Bound
    defaults: Mapping[str, float] = field(default_factory=dict)
    bound_at_defaults: Bound | None = None
    has_slope: bool = False
    exponential: bool = False
    """Whether the negative branch is built on exp, which brings the contract's allowances for it."""
    keeps_zero_sign: bool = True
    other_params: tuple[Mapping[str, float], ...] = ()
    """The parameters that it is tested at besides the defaults."""

    def params(self, **given: float | None) -> dict[str, float]:
        """The defaults, overridden by whatever is given and not None."""
        chosen = {name: value for name, value in given.items() if value is not None}
        if unknown := chosen.keys() - self.defaults.keys():
            raise InputError(f"{self.name} has no parameter {' or '.join(sorted(unknown))}")
        return {**self.defaults, **chosen}

    def are_defaults(self, params: Mapping[str, float]) -> bool:
        """Models hold them rounded to float32."""
        return all(params[name] in (value, array("f", [value])[0]) for name, value in self.defaults.items())


SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
SELU_DEFAULTS = {"alpha": SELU_ALPHA, "gamma": SELU_GAMMA}
ALPHAS = tuple({"alpha": alpha} for alpha in (0.2, -2.0, 0.0, 37.3))
PAIRS = tuple(alpha | {"gamma": gamma} for alpha, gamma in zip(ALPHAS, (0.5, 3.0, 1.0, -0.7), strict=True))
ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("relu", "Relu", EXACT, EXACT, keeps_zero_sign=False),
        Activation("leaky_relu", "LeakyRelu", ROUNDED_ONCE, ROUNDED_ONCE, {"alpha": 0.1}, other_params=ALPHAS),
        Activation("prelu", "PRelu", ROUNDED_ONCE, ROUNDED_ONCE, has_slope=True),
        Activation("elu", "Elu", EXPM1, EXP, {"alpha": 1.0}, Bound(1, 1, 2), exponential=True, other_params=ALPHAS),
        Activation("selu", "Selu", EXPM1, EXP, SELU_DEFAULTS, Bound(2, 1, 3), exponential=True, other_params=PAIRS),
    )
}


class Entry(NamedTuple):
    """One activation in one direction and type."""

    activation: Activation
    direction: str
    dtype: str

    @property
    def backward(self) -> bool:
        return self.direction == "backward"

    @property
    def function(self) -> str:
        return self.activation.name + "_backward" * self.backward

    @property
    def name(self) -> str:
        return f"{self.function}_{DTYPES[self.dtype].suffix}"

    @property
    def graph(self) -> str:
        return self.activation.op_type + "Backward" * self.backward

    @property
    def op_type(self) -> str:
        """The custom operator. Each type has its own, because each needs its own function body."""
        return self.graph if self.dtype == "float32" else f"{self.graph}_{DTYPES[self.dtype].suffix}"

    @property
    def operator_names(self) -> list[str]:
        """A second name is for slopes known to be finite. Its kernel is the same, but its body can be faster."""
        return [self.op_type] + [f"Finite{self.op_type}"] * (self.activation.has_slope and not self.backward)

    @property
    def params(self) -> tuple[str, ...]:
        return QUANTIZATION * self.quantized + tuple(self.activation.defaults)

    @property
    def quantized(self) -> bool:
        return DTYPES[self.dtype].quantized

    @property
    def computing(self) -> str:
        return DTYPES[self.dtype].computing

    @property
    def reduces(self) -> bool:
        return self.backward and self.activation.has_slope

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("dy",) * self.backward + ("x",) + ("slope",) * self.activation.has_slope

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("dx" if self.backward else "y",) + ("dslope",) * self.reduces

    def bound(self, params: Mapping[str, float] | None = None) -> float:
        """The contract's bound in ULP at these parameters, or at the defaults."""
        activation = self.activation
        if self.quantized:
            return 0
        if self.backward:
            return activation.backward_bound.of(self.dtype)
        usual = params is None or activation.are_defaults(params)
        return ((usual and activation.bound_at_defaults) or activation.forward_bound).of(self.dtype)


def find(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise InputError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def entries(
    activations: Iterable[str] = ACTIVATIONS, directions: Iterable[str] = DIRECTIONS, dtypes: Iterable[str] = DTYPES
) -> list[Entry]:
    return [
        Entry(find(name), direction, dtype)
        for name in activations
        for direction in directions
        for dtype in dtypes
        if direction == "forward" or dtype in FLOAT_TYPES
    ]
