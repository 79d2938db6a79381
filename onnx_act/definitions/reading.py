"""Reads ONNX nodes into the steps of a formula, and refuses any node that is not element-wise."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.expression import Builder, Expression
from onnx_act_kernels.formula import CONSTANT
from onnx_act_kernels.primitives import NOT_IN_ONNX, PRIMITIVES

from . import constants, operators
from .activation import DOMAIN, Activation
from .catalogue import ROWS
from .constants import Sizes
from .element_types import element_name

MAX_NODES = 256
"""Constants aside, and after functions are expanded."""
MAX_DEPTH = 16
LARGEST_MULTIPLIED_POWER = 4
LITERALS = ("value", "value_float", "value_floats", "value_int", "value_ints")
BY_CUSTOM_OPERATOR = {row.op_type: row for row in ROWS if len(row.elements) == 1}

Value = Expression | np.ndarray | Sizes
"""An array is a constant that no step has used yet. It may hold integers, or more than one number."""
Attributes = Mapping[str, onnx.AttributeProto | Expression]
"""An expression stands for a scalar parameter of the activation."""
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


class Refusal(Exception):
    """Says what is wrong with a node. The reader adds which node it is."""


class Composite(NamedTuple):
    """An operator that is written in primitives."""

    arguments: str
    """As for a primitive. A star repeats the letter before it."""
    steps: Callable[..., Expression]


def _folded(op: str) -> Composite:
    return Composite("f*", lambda *values: functools.reduce(lambda a, b: _constant_last(op, a, b), values))


def _constant_last(op: str, a: Expression, b: Expression) -> Expression:
    """Min and Max are cheaper that way round."""
    return b.apply(op, a) if a.step.op == CONSTANT else a.apply(op, b)


def _power(base: Expression, exponent: Expression) -> Expression:
    count = exponent.step.constant if exponent.step.op == CONSTANT else math.nan
    if count not in range(1, LARGEST_MULTIPLIED_POWER + 1):
        return base.apply("Pow", exponent)
    return functools.reduce(Expression.__mul__, [base] * int(count))


COMPOSITES = {
    "Min": _folded("Min"),
    "Max": _folded("Max"),
    "Sum": _folded("Add"),
    "Mean": Composite("f*", lambda *values: _folded("Add").steps(*values) / len(values)),
    "Pow": Composite("ff", _power),
    "Reciprocal": Composite("f", lambda x: x.like(1) / x),
    "Ceil": Composite("f", lambda x: -(-x).apply("Floor")),
    "IsNaN": Composite("f", lambda x: ~x.apply("Equal", x)),
    # Testing x > 0 gives PyTorch's gradient at zero, which testing x < 0 would not.
    "PRelu": Composite("ff", lambda x, slope: (x > 0).choose(x, slope * x)),
}


def by_name(functions: Iterable[onnx.FunctionProto]) -> Functions:
    return {(function.domain, function.name, function.overload): function for function in functions}


def is_condition(value: Expression) -> bool:
    return value.step.op in PRIMITIVES and PRIMITIVES[value.step.op].gives_condition


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


class Reader:
    """A node of a catalogue activation's operator becomes one step that has the activation's name."""

    def __init__(
        self,
        builder: Builder,
        functions: Functions,
        opset: int,
        input_for_array: Callable[[str, np.ndarray], Expression] | None = None,
        input_type: str | None = None,
    ) -> None:
        """`input_for_array` makes a broadcast input of a constant with several values. `input_type` is that of x."""
        self._builder, self._functions, self._opset = builder, functions, opset
        self._input_for_array, self._input_type = input_for_array, input_type
        self._count = self._depth = 0
        self._stored_names: dict[int, str] = {}
        """For a constant that was reshaped, the name that it had before."""
        self.origins: dict[int, str] = {}
        """By the position of a step, the node that it came from."""

    def nodes(
        self, nodes: Iterable[onnx.NodeProto], values: dict[str, Value], outputs: Sequence[str], attributes: Attributes
    ) -> list[Value]:
        """Read a graph or a function's body, whose inputs are in `values`, and return its outputs."""
        for node in nodes:
            first_step = len(self._builder.steps)
            try:
                results = self._node(node, values, _resolved(node, attributes), is_last=node.output == outputs)
                if not 1 <= len(node.output) <= len(results):
                    raise Refusal(f"has {len(node.output)} outputs")
            except Refusal as refusal:
                raise InputError(f"{describe(node)} {refusal}") from None
            values.update(zip(node.output, results, strict=False))
            for position in range(first_step, len(self._builder.steps)):
                self.origins.setdefault(position, describe(node))
        if missing := [name for name in outputs if name not in values]:
            raise InputError(f"no node makes the output {missing[0]!r}")
        return [values[name] for name in outputs]

    def call(self, function: onnx.FunctionProto, arguments: Sequence[Value | None], given: Attributes) -> list[Value]:
        if self._depth == MAX_DEPTH:
            raise Refusal(f"nests functions more than {MAX_DEPTH} deep")
        values = {name: value for name, value in zip(function.input, arguments, strict=False) if value is not None}
        attributes = {**{attribute.name: attribute for attribute in function.attribute_proto}, **given}
        self._depth += 1
        results = self.nodes(function.node, values, function.output, attributes)
        self._depth -= 1
        return results

    def expression(self, value: Value, name: str = "constant") -> Expression:
        if isinstance(value, Expression):
            return value
        if isinstance(value, Sizes):
            raise Refusal("computes on a shape, so it is not element-wise")
        if value.dtype.kind not in "biu" and value.dtype.name not in FLOAT_TYPES:
            raise Refusal(f"reads a constant of the type {value.dtype}")
        if value.size == 1:
            number = self._builder.constant(float(value.item()))
            return number > 0 if value.dtype == bool else number
        if self._input_for_array is None or value.dtype == bool or not value.size:
            raise Refusal(f"reads a {value.dtype} constant of shape {value.shape}")
        return self._input_for_array(self._stored_names.get(id(value), name), value)

    def _node(
        self, node: onnx.NodeProto, values: dict[str, Value], attributes: Attributes, is_last: bool
    ) -> list[Value]:
        is_standard = node.domain in operators.STANDARD_DOMAINS
        if is_standard and node.op_type == "Constant":
            return [_literal(attributes)]
        self._count += 1
        if self._count > MAX_NODES:
            raise Refusal(f"is past the limit of {MAX_NODES} nodes for an activation")
        if unknown := [name for name in node.input if name and name not in values]:
            raise Refusal(f"reads {unknown[0]!r}, which nothing before it makes")
        arguments = [values[name] if name else None for name in node.input]
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self.call(function, arguments, attributes)
        if is_standard and node.op_type in ("Identity", "Cast", "CastLike") and arguments and arguments[0] is not None:
            return [self._cast(node.op_type, arguments[0], arguments[-1], attributes, is_last)]
        if is_standard and (shaped := self._shape_operator(node, arguments, attributes)) is not None:
            return [shaped]
        if arguments and all(isinstance(value, np.ndarray) and value.dtype.kind in "iu" for value in arguments):
            raise Refusal("computes on integers")
        operands = [
            None if value is None else self.expression(value, name)
            for name, value in zip(node.input, arguments, strict=True)
        ]
        if node.domain == DOMAIN and node.op_type in BY_CUSTOM_OPERATOR:
            return [self._catalogue_call(BY_CUSTOM_OPERATOR[node.op_type], operands, attributes)]
        # Only the catalogue's graphs, which have no arrays, know the ranges that our own primitives are for.
        is_own = node.domain == DOMAIN and self._input_for_array is None
        if not is_own and (not is_standard or node.op_type in NOT_IN_ONNX):
            raise Refusal(f"is of the domain {node.domain!r}, and has no function body")
        return [self._operator(node, operands, attributes)]

    def _shape_operator(
        self, node: onnx.NodeProto, arguments: list[Value | None], attributes: Attributes
    ) -> Value | None:
        """Exporters use these to reshape a constant, or to spread a value over x. None for any other use."""
        op, first = node.op_type, arguments[0] if arguments else None
        if op == "Shape":
            return Sizes()
        if op == "ConstantOfShape":
            return _literal(attributes) if "value" in attributes else np.zeros((), np.float32)
        if op == "Expand" and (isinstance(arguments[-1], Sizes) or (isinstance(first, np.ndarray) and first.size == 1)):
            return first
        if op in constants.FOR_SIZES and any(isinstance(value, Sizes) for value in arguments):
            is_on_sizes = isinstance(first, Sizes) or (isinstance(first, np.ndarray) and first.dtype.kind == "i")
            return Sizes() if is_on_sizes else None
        if not constants.can_fold(op, arguments):
            return None
        try:
            result = constants.folded(node, arguments, self._opset)
        except Exception as error:  # ONNX's evaluator raises whatever NumPy does
            raise Refusal(f"cannot be computed: {error}") from error
        self._stored_names[id(result)] = self._stored_names.get(id(first), node.input[0])
        return result

    def _operator(self, node: onnx.NodeProto, operands: list[Expression | None], attributes: Attributes) -> Expression:
        op = node.op_type
        if op in COMPOSITES:
            return COMPOSITES[op].steps(*_checked(COMPOSITES[op].arguments, operands))
        if op == "Log" and (x := _checked("f", operands)[0]).step.op == "Sigmoid":
            # PyTorch exports LogSigmoid like this, which is −∞ once the sigmoid has underflowed.
            return -(-Expression(self._builder, x.step.arguments[0])).apply("softplus")
        if op in PRIMITIVES:
            return self._builder.apply(op, *_checked(PRIMITIVES[op].arguments, operands))
        if op == "Clip":
            return self._clip(operands, attributes)
        if op == "IsInf":
            (x,) = _checked("f", operands)
            ends = (("detect_negative", -math.inf), ("detect_positive", math.inf))
            tests = [x.apply("Equal", end) for name, end in ends if _setting(attributes, name, default=1)]
            return functools.reduce(Expression.__or__, tests) if tests else x < -math.inf
        if op in ("SwiGLU", "GeGLU"):
            gate, value = _checked("ff", operands)
            gate_node = onnx.NodeProto(op_type="Swish" if op == "SwiGLU" else "Gelu")
            return self._operator(gate_node, [gate], attributes) * value
        settings = [attribute for attribute in attributes.values() if isinstance(attribute, onnx.AttributeProto)]
        if activation := operators.activation_of(onnx.NodeProto(op_type=op, attribute=settings)):
            (x,) = _checked("f", operands)
            return x.apply(activation.name, *self._parameters(activation, op, attributes))
        if op in constants.REARRANGING:
            raise Refusal("is not element-wise; give an input in the shape that it broadcasts in, or with axis=")
        raise Refusal("is not an element-wise operator that an activation can have")

    def _catalogue_call(
        self, activation: Activation, operands: list[Expression | None], attributes: Attributes
    ) -> Expression:
        """One of our own nodes, which is how a fused region's definition holds an activation."""
        if missing := activation.defaults.keys() - attributes.keys():
            raise Refusal(f"lacks the attribute {min(missing)}")
        tensors = _checked("f" * len(activation.signature.tensors), operands)
        params = self._parameters(activation, activation.op_type, attributes)
        return self._builder.apply(activation.name, *tensors, *params)

    def _parameters(self, activation: Activation, op_type: str, attributes: Attributes) -> list[Expression]:
        return [self._parameter(op_type, name, attributes) for name in activation.defaults]

    def _parameter(self, op_type: str, name: str, attributes: Attributes) -> Expression:
        value = attributes.get(name)
        if isinstance(value, Expression):
            return value
        return self._builder.constant(operators.default_of(op_type, name, self._opset) if value is None else value.f)

    def _clip(self, operands: list[Expression | None], attributes: Attributes) -> Expression:
        """Its limits may be tensors. Before opset 11 they were attributes."""
        x, low, high = [*operands, None, None, None][:3]
        low, high = (
            low or self._parameter("Clip", "min", attributes),
            high or self._parameter("Clip", "max", attributes),
        )
        x, low, high = _checked("fff", [x, low, high])
        raised = x.apply("LessOrEqual", low).choose(low, x)  # so that x has no gradient at a limit, as in PyTorch
        return raised.apply("GreaterOrEqual", high).choose(high, raised)

    def _cast(self, op: str, value: Value, like: Value | None, attributes: Attributes, is_last: bool) -> Value:
        """A kernel computes in float32 or float64 throughout, so a cast between floats is no step."""
        if op == "Identity" or (
            isinstance(value, Sizes) and _setting(attributes, "to", default=0) == onnx.TensorProto.INT64
        ):
            return value
        if op == "Cast":
            target = element_name(_setting(attributes, "to", default=0))
        elif isinstance(like, np.ndarray):
            target = like.dtype.name
        else:
            target = "bool" if isinstance(like, Expression) and is_condition(like) else "float64"
        if isinstance(value, np.ndarray) and target == value.dtype.name:
            return value
        if target != "bool" and target not in FLOAT_TYPES:
            raise Refusal(f"casts to {target}, but an activation computes on floats")
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            with np.errstate(over="ignore"):
                return value.astype(target)
        value = self.expression(value)
        if target == "bool":
            return value if is_condition(value) else ~value.apply("Equal", 0)
        if is_condition(value):
            return value.choose(1, 0)
        if np.dtype(target).itemsize == 2 and target != self._input_type and not is_last:
            raise Refusal(f"rounds to {target} on the way, which a kernel does not do")
        return value


def _resolved(node: onnx.NodeProto, enclosing: Attributes) -> Attributes:
    """The node's attributes, with those that refer to its function's replaced by their values."""
    resolved: dict[str, onnx.AttributeProto | Expression] = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            resolved[attribute.name] = attribute
        elif isinstance(value := enclosing.get(attribute.ref_attr_name), Expression):
            resolved[attribute.name] = value
        elif value is not None:
            resolved[attribute.name] = renamed = onnx.AttributeProto()
            renamed.CopyFrom(value)
            renamed.name = attribute.name
    return resolved


def _setting(attributes: Attributes, name: str, default: int) -> int:
    value = attributes.get(name)
    return value.i if isinstance(value, onnx.AttributeProto) else default


def _literal(attributes: Attributes) -> Value:
    kind = next((name for name in LITERALS if name in attributes), None)
    if kind is None:
        raise Refusal("has no number as its value; if that is a function's attribute, define the function itself")
    attribute = attributes[kind]
    if isinstance(attribute, Expression):
        return attribute
    value = helper.get_attribute_value(attribute)
    return (
        constants.as_one_number(constants.array_of(value)) if isinstance(value, onnx.TensorProto) else np.array(value)
    )


def _checked(letters: str, operands: Sequence[Expression | None]) -> list[Expression]:
    given = [operand for operand in operands if operand is not None]
    if letters.endswith("*"):
        letters = letters[0] * max(len(given), 1)
    if len(given) != len(letters):
        raise Refusal(f"needs {len(letters)} inputs, and has {len(given)}")
    for number, (letter, operand) in enumerate(zip(letters, given, strict=True), 1):
        if is_condition(operand) != (letter == "c"):
            raise Refusal(f"needs {'a condition' if letter == 'c' else 'floats'} as its input {number}")
    return given
