"""Makes an activation of a user's ONNX graph or function."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnx_act_kernels import primitives
from onnx_act_kernels.errors import InputError, InputTypeError
from onnx_act_kernels.expression import Builder, Expression
from onnx_act_kernels.formula import MAX_TENSORS, Formula, Signature

from . import constants, operators, reading
from .activation import Activation, UserGraph
from .catalogue import ACTIVATIONS
from .element_types import element_name

MAX_INPUTS = MAX_TENSORS - 1
"""The gradient has `dy` too."""
MAX_PARAMETERS = 16
MAX_COST = 2000
COST_OF_CALL, COST_OF_CALL_WITH_EXP = 6, 40
"""Of a catalogue activation, at most."""
MAX_BYTES = 16 << 20
IR_VERSION = 10
LONGEST_NAME = 40
SAMPLE_VALUE = 1.0
"""What a parameter without a default is validated and plotted at."""
PER_ELEMENT_KEY = "onnx_act.per_element"
STORED_PREFIX = "onnx-act definition, version 1: "
RESERVED = frozenset((
    "x", "y", "dy", "dx", "out", "axis", "name", "exact", "self", "activation",
    "backward", "dtype", "shape", "opset", "form", "training", "forward",
    "kernel", "definition", "block", "channels", "partials",
))  # fmt: skip
"""Our own arguments and attributes, which an input's name must not hide."""


def read(source: Any, name: str | None = None, per_element: Sequence[str] = ()) -> Activation:
    """`source` is an onnxscript function, a FunctionProto, a ModelProto or a model's path."""
    per_element = [per_element] if isinstance(per_element, str) else list(per_element or ())
    if not all(isinstance(text, str) for text in (name or "", *per_element)):
        raise InputTypeError("name must be text, and per_element a list of the inputs' names")
    if not isinstance(source, str | os.PathLike):
        return _of_model(_as_model(source), name, per_element)
    try:
        return _of_model(_load(source), name or Path(source).stem, per_element)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def to_text(activation: Activation) -> str:
    """For a manifest or a model to store."""
    assert activation.user_graph
    return STORED_PREFIX + base64.b64encode(activation.user_graph.source).decode()


def from_text(text: str) -> Activation | None:
    """None if the text is no stored definition."""
    if not text.startswith(STORED_PREFIX):
        return None
    try:
        source = base64.b64decode(text.removeprefix(STORED_PREFIX), validate=True)
        onnx.ModelProto.FromString(source)
    except Exception as error:  # protobuf's class differs between its back ends
        raise InputError(f"a stored activation is damaged: {error}") from error
    return from_bytes(source)


@cache
def from_bytes(source: bytes) -> Activation:
    """The same bytes give the same object, and so share their kernels."""
    return _Definition(onnx.ModelProto.FromString(source)).activation(source)


def _load(path: str | os.PathLike) -> onnx.ModelProto:
    try:
        _check_size(os.path.getsize(path))
        model = onnx.load(path, load_external_data=False)
        _check_size(sum(8 * int(np.prod(tensor.dims)) for tensor in model.graph.initializer))
        onnx.load_external_data_for_model(model, os.path.dirname(path))
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror or error}") from error
    except InputError:
        raise
    except Exception as error:  # each of ONNX's formats has its own class
        raise InputError(f"it is not an ONNX model: {str(error).splitlines()[0]}") from error
    return model


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES >> 20} MiB for an activation")


def _as_model(source: Any) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        _check_size(source.ByteSize())
        return onnx.ModelProto.FromString(source.SerializeToString())
    if isinstance(source, onnx.FunctionProto):
        return _calling(source, called=[])
    if hasattr(source, "to_function_proto"):
        called = [function.to_function_proto() for function in source.function_ir.get_called_functions().values()]
        return _calling(source.to_function_proto(), called)
    raise InputTypeError(
        f"an activation is an onnxscript function, a FunctionProto, a ModelProto or a path, not {type(source).__name__}"
    )


def _calling(function: onnx.FunctionProto, called: list[onnx.FunctionProto]) -> onnx.ModelProto:
    node = helper.make_node(function.name, function.input, function.output, domain=function.domain)
    node.overload = function.overload
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None]) for name in side]
        for side in (node.input, node.output)
    )
    graph, opsets = helper.make_graph([node], function.name, inputs, outputs), list(function.opset_import)
    if all(item.domain != function.domain for item in opsets):
        opsets.append(helper.make_opsetid(function.domain, 1))
    return onnx.ModelProto(ir_version=IR_VERSION, graph=graph, functions=[function, *called], opset_import=opsets)


def _of_model(model: onnx.ModelProto, name: str | None, per_element: Sequence[str]) -> Activation:
    model.graph.name = name or model.graph.name
    if per_element:
        helper.set_model_props(model, {PER_ELEMENT_KEY: json.dumps(per_element)})
    return from_bytes(model.SerializeToString())


def _identifier(text: str | bytes, otherwise: str) -> str:
    """Only such names go into C, Python and file names."""
    word = "_".join(re.findall(r"[A-Za-z0-9]+", text if isinstance(text, str) else ""))[:LONGEST_NAME]
    return word if word[:1].isalpha() else f"{otherwise}_{word}".rstrip("_")


class _Definition:
    """Collects the inputs and parameters of a model while its nodes are read."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.builder = model, Builder([])
        self.functions = reading.by_name(model.functions)
        self.elements: list[str] = []
        self.broadcasts: dict[str, Any] = {}
        self.defaults: dict[str, float] = {}
        self.required: set[str] = set()
        self._arrays: dict[int, tuple[np.ndarray, Expression]] = {}

    def activation(self, source: bytes) -> Activation:
        formula, digest = self._formula(), hashlib.sha256(source).hexdigest()[:12]
        words = _identifier(self.model.graph.name, "activation")
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", words).lower()
        return Activation(
            name,
            op_type=f"{name.title().replace('_', '')}_{digest}",
            bounds=None,
            defaults=self.defaults,
            elements=tuple(self.elements),
            broadcasts=self.broadcasts,
            other_params=({name: -2.3 * value - 0.1 for name, value in self.defaults.items()},)
            if self.defaults
            else (),
            keeps_zero_sign=False,
            is_rectifier=False,
            user_graph=UserGraph(formula, source, digest, tuple(self.builder.inputs), frozenset(self.required)),
        )

    def _formula(self) -> Formula:
        graph = self.model.graph
        if len(graph.output) != 1:
            raise InputError(f"an activation has one output, and this graph has {len(graph.output)}")
        values: dict[str, reading.Value] = {tensor.name: constants.array_of(tensor) for tensor in graph.initializer}
        input_type = self._add_graph_inputs(values)
        versions = [item.version for item in self.model.opset_import if item.domain in operators.STANDARD_DOMAINS]
        opset = max(versions, default=onnx.defs.onnx_opset_version())
        reader = reading.Reader(self.builder, self.functions, opset, self._input_for_array, input_type)
        nodes, parameters = self._with_parameters(list(graph.node))
        (output,) = reader.nodes(nodes, values, [graph.output[0].name], parameters)
        if not isinstance(output, Expression) or reading.is_condition(output):
            raise InputError(f"the output {graph.output[0].name!r} must be floats that are computed from the inputs")
        self._check_cost(reader.origins)
        signature = Signature(tuple(self.elements), tuple(self.broadcasts), tuple(self.defaults))
        return self.builder.finish(signature, [output])

    def _add_graph_inputs(self, values: dict[str, reading.Value]) -> str | None:
        """Returns the declared type of x, which is the first input that has no initializer."""
        inputs = self.model.graph.input
        first = next((value for value in inputs if value.name not in values), None)
        if first is None:
            raise InputError("an activation needs an input")
        declared_shape = tuple(dim.dim_value for dim in first.type.tensor_type.shape.dim)
        for name, stored in values.items():  # an exporter has folded `zeros_like(x)`
            if (
                isinstance(stored, np.ndarray)
                and stored.shape == declared_shape
                and all(name != each.name for each in inputs)
            ):
                values[name] = constants.as_one_number(stored)
        per_element = self._per_element({value.name for value in inputs})
        for value in (first, *(value for value in inputs if value.name != first.name)):
            declared, initial = element_name(value.type.tensor_type.elem_type), values.get(value.name)
            if isinstance(initial, np.ndarray) and (initial.dtype.kind in "biu" or self.model.ir_version == 3):
                continue  # until IR version 4, every constant had to be listed as an input
            if declared and "float" not in declared:
                raise InputError(f"the input {value.name!r} is {declared}, but an activation takes floats")
            name = "x" if value is first else self._fresh(value.name)
            if value is first or value.name in per_element:
                self.elements.append(name)
                self.required.add(name)
            elif isinstance(initial, np.ndarray):
                self.broadcasts[name] = initial
            else:
                self.broadcasts[name] = SAMPLE_VALUE
                self.required.add(name)
            values[value.name] = self._add_tensor(name)
        return element_name(first.type.tensor_type.elem_type)

    def _per_element(self, inputs: set[str]) -> set[str]:
        stored = {item.key: item.value for item in self.model.metadata_props}.get(PER_ELEMENT_KEY, "[]")
        try:
            names = set(json.loads(stored))
        except ValueError, TypeError, RecursionError:
            raise InputError(f"the metadata {PER_ELEMENT_KEY} must be a JSON list of names") from None
        if unknown := names - inputs:
            raise InputError(f"per_element names {unknown.pop()!r}, which is no input")
        return names

    def _with_parameters(self, nodes: list[onnx.NodeProto]) -> tuple[list[onnx.NodeProto], reading.Attributes]:
        """If the graph is one call of a function, that function's float attributes become scalar parameters."""
        function = self.functions.get((nodes[0].domain, nodes[0].op_type, nodes[0].overload)) if nodes else None
        if function is None or len(nodes) > 1:
            return nodes, {}
        given = {attribute.name: attribute for attribute in (*function.attribute_proto, *nodes[0].attribute)}
        call = onnx.NodeProto()
        call.CopyFrom(nodes[0])
        parameters: dict[str, Expression] = {}
        for attribute in dict.fromkeys((*function.attribute, *given)):
            if not _is_read_as_float(attribute, function.node):
                continue
            if len(parameters) == MAX_PARAMETERS:
                raise InputError(f"the attribute {attribute!r} is past the limit of {MAX_PARAMETERS} parameters")
            name = self._fresh(attribute)
            self.defaults[name] = given[attribute].f if attribute in given else SAMPLE_VALUE
            if attribute not in given:
                self.required.add(name)
            parameters[attribute] = self.builder.add_input(name)
            call.attribute.add(name=attribute, ref_attr_name=attribute)  # the last of a name counts
        return [call], parameters

    def _input_for_array(self, name: str, value: np.ndarray) -> Expression:
        if id(value) not in self._arrays:
            name = self._fresh(name)
            self.broadcasts[name] = value if value.dtype.kind not in "iu" else value.astype(np.float64)
            self._arrays[id(value)] = value, self._add_tensor(name)
        return self._arrays[id(value)][1]

    def _add_tensor(self, name: str) -> Expression:
        if len(self.elements) + len(self.broadcasts) > MAX_INPUTS:
            raise InputError(f"the tensor {name!r} is past the limit of {MAX_INPUTS} inputs for an activation")
        return self.builder.add_input(name)

    def _fresh(self, text: str) -> str:
        """A name that clashes with no other input, gradient or quantisation parameter."""
        name, others = _identifier(text, "input"), self.builder.inputs
        while (
            name in RESERVED
            or any(name in (other, f"d{other}", f"{other}_scale", f"{other}_zero_point") for other in (*others, "y"))
            or any(derived in others for derived in (f"d{name}", f"{name}_scale", f"{name}_zero_point"))
        ):
            name += "_"
        return name

    def _check_cost(self, origins: dict[int, str]) -> None:
        total = 0
        for position, step in enumerate(self.builder.steps):
            if step.op in primitives.PRIMITIVES:
                total += primitives.PRIMITIVES[step.op].cost
            elif step.op in ACTIVATIONS:
                total += COST_OF_CALL_WITH_EXP if ACTIVATIONS[step.op].exponential else COST_OF_CALL
            if total > MAX_COST:
                raise InputError(f"{origins[position]} is past the limit of {MAX_COST} vector instructions")


def _is_read_as_float(attribute: str, nodes: Iterable[onnx.NodeProto]) -> bool:
    uses = [use for node in nodes for use in node.attribute if use.ref_attr_name == attribute]
    return bool(uses) and all(use.type == onnx.AttributeProto.FLOAT for use in uses)
