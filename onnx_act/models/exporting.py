"""Exports one activation as an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError, InputTypeError

from ..arrays.numpy_arrays import NUMPY
from ..arrays.strides import real_numbers
from ..definitions import broadcasting
from ..definitions.activation import DOMAIN, DOMAIN_VERSION, Entry
from ..definitions.catalogue import Named, find
from ..definitions.element_types import element_code
from . import forms

DEFAULT_OPSET = 17
NEWEST_OPSET = 29
Dims = tuple[int | str | None, ...]


def export(
    name: Named,
    *,
    backward: bool = False,
    axis: int | None = None,
    dtype: Any = "float32",
    shape: Sequence[int | str | None] | None = None,
    opset: int = DEFAULT_OPSET,
    form: str = "standard",
    **values: Any,
) -> onnx.ModelProto:
    """A model with the input `x`, after `dy` if backward, and the output `y`, or `dx` and the other gradients.

    `values` are parameters such as `alpha`, and broadcast inputs such as `slope`, which the model stores. A string in
    `shape` is a dynamic dimension; the default shape is one of those in front of the broadcast inputs' own.

    >>> [node.op_type for node in export("elu", alpha=0.2).graph.node]
    ['Elu']
    """
    entry = Entry(find(name), "backward" if backward else "forward", _type_name(dtype))
    activation = entry.activation
    values = {key: value for key, value in values.items() if value is not None or key in activation.defaults}
    if axis is not None and not activation.broadcasts:
        raise InputError(f"{activation.name} has no slope or other broadcast input, so it takes no axis")
    required = activation.user_graph.required if activation.user_graph else ()
    if missing := [key for key in activation.defaults if key in required and key not in values]:
        raise InputError(f"{activation.name} needs a value for {' and '.join(missing)}")
    stored = {}
    for key, initial in activation.broadcasts.items():
        if key in values or key not in required:
            value = values.pop(key) if key in values else np.atleast_1d(initial).tolist()
            stored[key] = NUMPY.broadcast_input(key, value, np.empty(0, entry.dtype))
    chosen = activation.params(**values)
    params = dict(zip(chosen, real_numbers(tuple(chosen.values())), strict=True))
    dims = _default_shape(stored, axis) if shape is None else _checked_shape(shape)
    return export_entry(entry, stored, params, dims, opset, form, axis)


def export_entry(
    entry: Entry,
    stored: Mapping[str, np.ndarray],
    params: Mapping[str, float],
    dims: Dims,
    opset: int,
    form: str,
    axis: int | None = None,
) -> onnx.ModelProto:
    """A broadcast input that is not among those stored becomes an input of the model, at the rank of x."""
    _check_choices(opset, form)
    signature, is_stock = entry.signature, form == "standard" and has_own_operator(entry, opset)
    shapes: dict[str, Dims] = dict.fromkeys((*signature.elements, *signature.element_outputs), dims)
    nodes, functions = _nodes(entry, params, opset, form)
    initializers = []
    for name in signature.broadcasts:
        if name in stored:
            value = stored[name].reshape(()) if stored[name].size == 1 and not dims else stored[name]
            aligned = broadcasting.aligned_shape(name, value.shape, dims, axis)
            placed = value if axis is None else value.reshape(aligned[axis % len(dims) :])
            # ONNX's own operator needs it in x's type; the other forms keep its precision.
            own_type = entry.dtype if is_stock and not _needs_casts(entry, opset) else entry.computing
            initializers.append(numpy_helper.from_array(placed.astype(own_type), name))
            shapes[f"d{name}"] = value.shape
        else:
            shapes[name] = shapes[f"d{name}"] = tuple(f"{name}_{at}" for at in range(len(dims)))
            if entry.dtype != entry.computing:
                nodes = [
                    forms.cast(name, f"{name}.wide", entry.computing),
                    *forms.renamed(nodes, {name: f"{name}.wide"}),
                ]
    for name, output in zip(signature.broadcasts, signature.summed_outputs, strict=False):
        forms.renamed(nodes, {output: f"{output}.sum"})
        nodes += _finished_sum(output, shapes[output] if name in stored else None, entry.dtype)

    def described(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(n, element_code(entry.dtype), shapes[n]) for n in names if n in shapes]

    graph = helper.make_graph(nodes, entry.function, described(entry.inputs), described(entry.outputs), initializers)
    opsets = [helper.make_opsetid("", opset)]
    ir_version = helper.find_min_ir_version_for(opsets)
    if functions:
        ir_version = max(ir_version, forms.FUNCTIONS_IR_VERSION)
        opsets.append(helper.make_opsetid(DOMAIN, DOMAIN_VERSION))
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=ir_version, functions=functions, producer_name="onnx-act"
    )
    if form != "custom" and not is_stock:
        _label(model, entry, params)
    return model


def has_own_operator(entry: Entry, opset: int) -> bool:
    """Whether the standard form is ONNX's own operator. In float64 that takes one that ONNX Runtime can run."""
    operator = entry.activation.operator
    if operator is None or entry.backward or opset < operator.since:
        return False
    return entry.dtype != "float64" or opset in operator.float64_opsets


def _needs_casts(entry: Entry, opset: int) -> bool:
    """Few runtimes have bfloat16 operators, and not every operator is defined for float16."""
    assert entry.activation.operator
    allowed = onnx.defs.get_schema(entry.activation.operator.op_type, opset).type_constraints[0].allowed_type_strs
    return entry.dtype == "bfloat16" or (entry.dtype == "float16" and "tensor(float16)" not in allowed)


def _nodes(
    entry: Entry, params: Mapping[str, float], opset: int, form: str
) -> tuple[forms.Nodes, list[onnx.FunctionProto]]:
    if form == "custom":
        node = forms.custom_node(entry, entry.inputs, entry.outputs, params)
        return [node], [
            forms.function(entry, entry.op_type, forms.graph_nodes(entry, forms.from_attributes(entry)), opset)
        ]
    if form == "graph" or not has_own_operator(entry, opset):
        return forms.graph_nodes(entry, params, operators_of=opset if form == "standard" else None), []
    if not _needs_casts(entry, opset):
        return forms.standard_nodes(entry.activation, entry.inputs, "y", params, entry.dtype), []
    elements = entry.signature.elements
    inputs = [f"{name}.wide" if name in elements else name for name in entry.inputs]
    return [
        *(forms.cast(name, f"{name}.wide", "float32") for name in elements),
        *forms.standard_nodes(entry.activation, inputs, "y.wide", params, "float32"),
        forms.cast("y.wide", "y", entry.dtype),
    ], []


def _finished_sum(output: str, shape: Dims | None, dtype: str) -> forms.Nodes:
    """In the type of x and, for a stored input, in the shape that it was given in."""
    if shape is None:
        return [forms.cast(f"{output}.sum", output, dtype)]
    return [
        forms.constant(f"{output}.given_shape", np.array(shape, np.int64)),
        helper.make_node("Reshape", [f"{output}.sum", f"{output}.given_shape"], [f"{output}.reshaped"]),
        forms.cast(f"{output}.reshaped", output, dtype),
    ]


def _label(model: onnx.ModelProto, entry: Entry, params: Mapping[str, float]) -> None:
    """Among primitives the validator has no node to go by, so the metadata says what the model is."""
    notes = {"kernel": entry.name, **params}
    if entry.activation.user_graph:
        from ..definitions import user_defined

        notes["definition"] = user_defined.to_text(entry.activation)
    helper.set_model_props(model, {f"{DOMAIN}.{key}": str(value) for key, value in notes.items()})


def _check_choices(opset: int, form: str) -> None:
    if form not in forms.FORMS:
        raise InputError(f"unknown form {form!r}; choose from {', '.join(forms.FORMS)}")
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opset not in range(forms.GRAPH_OPSET, newest + 1):
        raise InputError(f"cannot export at opset {opset}; choose one from {forms.GRAPH_OPSET} to {newest}")


def _type_name(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in FLOAT_TYPES:
        raise InputTypeError(f"cannot export {name}; choose from {', '.join(FLOAT_TYPES)}")
    return name


def _default_shape(stored: Mapping[str, np.ndarray], axis: int | None) -> Dims:
    if axis is not None:
        raise InputError("axis needs a shape, to count the axes of")
    try:
        own = np.broadcast_shapes(*(value.shape for value in stored.values() if value.shape != (1,)))
    except ValueError:
        raise InputError(f"the shapes of {' and '.join(stored)} do not broadcast against each other") from None
    return ("N", *(f"D{at}" if dim == 1 else dim for at, dim in enumerate(own, 1)))


def _checked_shape(shape: Sequence[Any]) -> Dims:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise InputTypeError(f"shape must be a sequence such as ('N', 3), not {shape!r}")
    dims = tuple(int(dim) if isinstance(dim, np.integer) else dim for dim in shape)
    if not all(
        dim is None or (isinstance(dim, str) and dim) or (isinstance(dim, int) and 0 <= dim < 2**63) for dim in dims
    ):
        raise InputError(f"each dimension must be a size from 0 up, a name or None, not {shape!r}")
    return dims
