"""What is known of an activation besides its graph, and an entry: one activation in one direction and type."""

from array import array
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.formula import Formula, Signature

DOMAIN = "onnx_act"
DOMAIN_VERSION = 1
FUSED_NAME = "fused_region"
DIRECTIONS = ("forward", "backward")
OfInputs = Callable[..., Any]
"""A function of the array x and, by name, of the scalar parameters."""


class Bound(NamedTuple):
    """The largest error in ULP."""

    float32: float
    half: float
    float64: float
    conditioned: bool = False
    """Whether it is measured from the exact result for some input within 4 ULP of x, and not for x itself."""

    def of(self, dtype: str) -> float:
        return {"float32": self.float32, "float64": self.float64}.get(dtype, self.half)


class Bounds(NamedTuple):
    at_defaults: Bound
    at_other_parameters: Bound
    backward: Bound


class Operator(NamedTuple):
    """ONNX's own operator for an activation."""

    op_type: str
    since: int
    """The first opset that has it."""
    settings: Mapping[str, str] = {}
    """Text attributes that choose this activation among the operator's."""
    scalars_are_inputs: bool = False
    """Or else they are attributes."""
    float64_opsets: Container[int] = ()
    """Where ONNX Runtime computes it in float64, with a kernel or by expanding it into other operators."""
    has_float64_kernel: bool = False


class Exponential(NamedTuple):
    """Where a formula's exponential is subnormal, the result may be off by `scale` times the smallest normal number."""

    argument: OfInputs
    scale: OfInputs = lambda x, **params: abs(x)


class UserGraph(NamedTuple):
    """What `define` has read."""

    formula: Formula
    """Its steps may call catalogue activations, by their names."""
    source: bytes
    """An ONNX model, from which all of this can be read again."""
    digest: str
    order: tuple[str, ...]
    """The inputs and parameters, as the user listed them."""
    required: frozenset[str]
    """Those that have no default."""


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    op_type: str
    """The name of its custom operator, and of its functions in `graphs`."""
    bounds: Bounds | None
    """None for a user's, whose bound is worked out for each element from the steps of its graph."""
    operator: Operator | None = None
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The scalar parameters."""
    elements: tuple[str, ...] = ("x",)
    """The inputs that have the shape of x."""
    broadcasts: Mapping[str, Any] = field(default_factory=dict)
    """The inputs that broadcast against x, each with its value in a new layer or model."""
    other_params: tuple[Mapping[str, float], ...] = ()
    """The parameters that it is tested at besides the defaults."""
    exponential: Exponential | None = None
    stock_error: OfInputs | None = None
    """The size of a term whose rounding the usual way of computing it leaves in the result."""
    keeps_zero_sign: bool = True
    is_rectifier: bool = True
    """Whether it passes positive values and holds negative ones back, so that a channel without any is dead."""
    has_finite_form: bool = False
    """Whether its custom operator has a second name, for a function body that needs finite broadcast inputs."""
    user_graph: UserGraph | None = None

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.elements, tuple(self.broadcasts), tuple(self.defaults))

    @cached_property
    def backward_signature(self) -> Signature:
        return self.signature.backward()

    @property
    def is_fused_region(self) -> bool:
        """Whether we made it of a model's nodes, and no user defined it."""
        return self.name == FUSED_NAME

    def params(self, **given: float) -> dict[str, float]:
        """The defaults, overridden by whatever is given."""
        if unknown := given.keys() - self.defaults.keys():
            names, inputs = " or ".join(sorted(unknown)), ", ".join(self.signature.inputs)
            raise InputError(f"{self.name} has no parameter {names}; it takes {inputs}")
        return {**self.defaults, **given}

    def are_defaults(self, params: Mapping[str, float]) -> bool:
        """Models hold them rounded to float32."""
        return all(params[name] in (value, array("f", [value])[0]) for name, value in self.defaults.items())


class Entry(NamedTuple):
    activation: Activation
    direction: str
    dtype: str

    @property
    def backward(self) -> bool:
        return self.direction == "backward"

    @property
    def function(self) -> str:
        return f"{self.activation.name}_backward" if self.backward else self.activation.name

    @property
    def name(self) -> str:
        return f"{self.function}_{DTYPES[self.dtype].suffix}"

    @property
    def kernel_name(self) -> str:
        """Unlike `name`, it tells apart users' activations that share a name with each other or with ours."""
        user_graph = self.activation.user_graph
        return f"{self.name}_{user_graph.digest}" if user_graph else self.name

    @property
    def graph(self) -> str:
        return f"{self.activation.op_type}Backward" if self.backward else self.activation.op_type

    @property
    def op_type(self) -> str:
        """The custom operator. Each type has its own, because each needs its own function body."""
        return self.graph if self.dtype == "float32" else f"{self.graph}_{DTYPES[self.dtype].suffix}"

    @property
    def finite_op_type(self) -> str:
        """The same kernel under a second name, whose function body can be faster."""
        return f"Finite{self.op_type}"

    @property
    def operator_names(self) -> list[str]:
        if self.activation.has_finite_form and not self.backward:
            return [self.op_type, self.finite_op_type]
        return [self.op_type]

    @property
    def signature(self) -> Signature:
        return self.activation.backward_signature if self.backward else self.activation.signature

    @property
    def inputs(self) -> tuple[str, ...]:
        """The tensors."""
        return self.signature.tensors

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.signature.outputs

    @property
    def params(self) -> tuple[str, ...]:
        """The scalars, with those of the quantisation first."""
        return self.signature.scalars_for(DTYPES[self.dtype])

    @property
    def quantized(self) -> bool:
        return DTYPES[self.dtype].quantized

    @property
    def computing(self) -> str:
        return DTYPES[self.dtype].computing

    def type_of(self, name: str) -> str:
        """Of an input or output, as the kernel takes it."""
        is_per_channel = name in self.signature.broadcasts or name in self.signature.summed_outputs
        return self.computing if is_per_channel else self.dtype

    def bound(self, params: Mapping[str, float] | None = None) -> Bound | None:
        """At these parameters, or at the defaults. None for a user's activation in a float type."""
        bounds = self.activation.bounds
        if self.quantized:
            return Bound(0, 0, 0)
        if bounds is None:
            return None
        if self.backward:
            return bounds.backward
        if params is None or self.activation.are_defaults(params):
            return bounds.at_defaults
        return bounds.at_other_parameters
