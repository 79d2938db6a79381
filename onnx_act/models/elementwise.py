"""Reads one element-wise node as an operation on values and constants."""

from typing import NamedTuple

import numpy as np

from ..definitions import operators
from ..definitions.activation import Activation
from .scope import Node, Scope, attributes
from .site import Operand

ARGUMENT_COUNTS = {
    **dict.fromkeys(("Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Reciprocal"), 1),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div", "Min", "Max", "Pow"), 2),
    **dict.fromkeys(("Less", "LessOrEqual", "Greater", "GreaterOrEqual"), 2),
    "Where": 3,
}
COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
MULTIPLIED_POWERS = (2, 3)
OP_TYPES = frozenset((*ARGUMENT_COUNTS, *operators.OP_TYPES))
RUNTIME_DOMAIN = "com.microsoft"
RUNTIME_ACTIVATIONS = {"Gelu": "gelu", "BiasGelu": "gelu", "FastGelu": "gelu_tanh", "QuickGelu": "silu"}
"""ONNX Runtime's own operators. A second input is a bias, which is added first."""


class Operation(NamedTuple):
    op: str
    """A primitive's name, or a catalogue activation's."""
    operands: list[Operand]


class Call(NamedTuple):
    """A node of ONNX's own operator for an activation."""

    activation: Activation
    tensors: list[str]
    params: dict[str, float]


def operand(scope: Scope, name: str) -> Operand:
    value = scope.constant(name)
    return name if value is None else value


def primitive(scope: Scope, node: Node) -> Operation | None:
    is_standard = node.domain in operators.STANDARD_DOMAINS
    if not is_standard or len(node.input) != ARGUMENT_COUNTS.get(node.op_type) or len(node.output) != 1:
        return None
    operands = [operand(scope, name) for name in node.input]
    if node.op_type == "Sum":
        return Operation("Add", operands)
    if node.op_type == "Reciprocal":
        return Operation("Div", [np.array(1.0), *operands])
    if node.op_type != "Pow":
        return Operation(node.op_type, operands)
    base, exponent = operands
    if isinstance(exponent, str) or exponent.size != 1 or exponent.item() not in MULTIPLIED_POWERS:
        return None
    return Operation("Pow", [base, exponent])


def call(scope: Scope, node: Node) -> Call | None:
    activation = operators.activation_of(node)
    if activation is None or activation.operator is None:
        return None
    count = len(activation.signature.tensors)
    tensors, scalars = node.input[:count], node.input[count:]
    params = {name: value for name, value in attributes(node).items() if name not in activation.operator.settings}
    if len(tensors) < count or (scalars and not activation.operator.scalars_are_inputs):
        return None
    for name, source in zip(activation.defaults, scalars, strict=False):
        if not source:
            continue
        if (value := scope.constant(source)) is None or value.size != 1:
            return None
        params[name] = float(value.item())
    if not params.keys() <= activation.defaults.keys():
        return None
    for name in activation.defaults.keys() - params.keys():
        params[name] = operators.default_of(node.op_type, name, scope.opset)
    return Call(activation, tensors, {name: params[name] for name in activation.defaults})


def scale_and_shift(scope: Scope, normalization: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """What a BatchNormalization does to each channel, in float64."""
    settings, values = attributes(normalization), [scope.constant(name) for name in normalization.input[1:]]
    known = [value.astype(np.float64) for value in values if value is not None and value.ndim == 1]
    is_plain = not settings.get("training_mode") and settings.get("spatial", 1) and len(normalization.output) == 1
    if not is_plain or len(known) != 4 or len({value.size for value in known}) != 1:
        return None
    scale, shift, mean, variance = known
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + settings.get("epsilon", 1e-5))
        offset = shift - mean * factor
        are_finite = np.isfinite(factor.astype(np.float32)).all() and np.isfinite(offset.astype(np.float32)).all()
    return (factor, offset) if are_finite else None
