"""Exports one activation as an ONNX model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError, InputTypeError

from ..arrays.numpy_arrays import NUMPY
from ..arrays.strides import real_numbers
from ..definitions import broadcasting
from ..definitions.catalogue import DOMAIN, DOMAIN_VERSION, INITIAL_SLOPE, Entry, find
from ..definitions.element_types import element_code
from . import forms

DEFAULT_OPSET = 17
NEWEST_OPSET = 28
FLOAT64_OPSETS = {"LeakyRelu": (16, 17, 18), "PRelu": (16, 17, 18), "Elu": (18,), "Selu": (18,)}
"""ONNX Runtime has a float64 kernel only for Relu. It can expand these into other operators, at these opsets."""


def export(
    name: str,
    *,
    backward: bool = False,
    slope: Any = None,
    axis: int | None = None,
    dtype: Any = "float32",
    shape: Sequence[int | str | None] | None = None,
    opset: int = DEFAULT_OPSET,
    form: str = "standard",
    **params: float | None,
) -> onnx.ModelProto:
    """A model with inputs `x` (after `dy` if backward) and outputs `y`, or `dx` and `dslope`.

    `params` are `alpha` and `gamma`. A string in `shape` is a dynamic dimension; the default shape is one of those
    in front of the slope's own.

    >>> [node.op_type for node in export("elu", alpha=0.2).graph.node]
    ['Elu']
    """
    entry = Entry(find(name), "backward" if backward else "forward", _type_name(dtype))
    chosen = entry.activation.params(**params)
    values = dict(zip(chosen, real_numbers(tuple(chosen.values())), strict=True))
    _check_choices(entry, opset, form)
    if not entry.activation.has_slope and (slope is not None or axis is not None):
        raise InputError(f"{name} has no slope")
    slope = NUMPY.slope([INITIAL_SLOPE] if slope is None else slope, np.empty(0, entry.dtype))
    dims = _default_shape(slope, axis) if shape is None else _checked_shape(shape)

    initializers, shapes = [], dict.fromkeys((*entry.inputs, *entry.outputs), dims)
    if entry.activation.has_slope:
        slope = slope.reshape(()) if slope.size == 1 and not dims else slope
        aligned = broadcasting.aligned_shape(slope.shape, dims, axis)
        shapes["dslope"] = slope.shape
        # ONNX's own operator needs the slope in x's type; the other forms keep its precision.
        stored = entry.dtype if _is_stock(entry, form) and not _needs_casts(entry, opset) else entry.computing
        placed = slope if axis is None else slope.reshape(aligned[axis % len(dims) :])
        initializers.append(numpy_helper.from_array(placed.astype(stored), "slope"))
    nodes, functions = _nodes(entry, values, opset, form)
    if entry.reduces:
        nodes.append(forms.constant("dslope.shape", np.array(slope.shape, np.int64)))
        nodes.append(helper.make_node("Reshape", ["dslope.sum", "dslope.shape"], ["dslope.reshaped"]))
        nodes.append(forms.cast("dslope.reshaped", "dslope", entry.dtype))

    def described(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(n, element_code(entry.dtype), shapes[n]) for n in names if n != "slope"]

    graph = helper.make_graph(nodes, entry.function, described(entry.inputs), described(entry.outputs), initializers)
    opsets = [helper.make_opsetid("", opset)]
    ir_version = max(helper.find_min_ir_version_for(opsets), forms.FUNCTIONS_IR_VERSION if functions else 0)
    opsets += [helper.make_opsetid(DOMAIN, DOMAIN_VERSION)] * len(functions)
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=ir_version, functions=functions, producer_name="onnx-act"
    )
    if form != "custom" and not _is_stock(entry, form):  # among primitives, the validator has no node to go by
        helper.set_model_props(
            model, {f"{DOMAIN}.{key}": str(value) for key, value in ({"kernel": entry.name} | values).items()}
        )
    return model


def standard_opset(entry: Entry, preferred: int = DEFAULT_OPSET) -> int | None:
    """An opset at which ONNX Runtime runs the entry's standard form, if there is one."""
    if entry.dtype != "float64" or entry.backward or entry.activation.name == "relu":
        return preferred
    usable = FLOAT64_OPSETS.get(entry.activation.op_type, ())
    return preferred if preferred in usable else max(usable, default=None)


def _needs_casts(entry: Entry, opset: int) -> bool:
    """Few runtimes have bfloat16 operators, and not every operator is defined for float16."""
    allowed = onnx.defs.get_schema(entry.activation.op_type, opset).type_constraints[0].allowed_type_strs
    return entry.dtype == "bfloat16" or (entry.dtype == "float16" and "tensor(float16)" not in allowed)


def _nodes(
    entry: Entry, params: dict[str, float], opset: int, form: str
) -> tuple[forms.Nodes, list[onnx.FunctionProto]]:
    if form == "custom":
        node = forms.custom_node(entry, entry.inputs, [entry.outputs[0]] + ["dslope.sum"] * entry.reduces, params)
        return [node], [forms.function(entry, entry.op_type, forms.graph_nodes(entry, None), opset)]
    if not _is_stock(entry, form):
        return forms.graph_nodes(entry, params, dslope="dslope.sum"), []
    if not _needs_casts(entry, opset):
        return [forms.standard_node(entry, entry.inputs, "y", params)], []
    node = forms.standard_node(entry, ["x.wide", *entry.inputs[1:]], "y.wide", params)
    return [forms.cast("x", "x.wide", "float32"), node, forms.cast("y.wide", "y", entry.dtype)], []


def _is_stock(entry: Entry, form: str) -> bool:
    return form == "standard" and not entry.backward


def _check_choices(entry: Entry, opset: int, form: str) -> None:
    if form not in forms.FORMS:
        raise InputError(f"unknown form {form!r}; choose from {', '.join(forms.FORMS)}")
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opset not in range(forms.GRAPH_OPSET, newest + 1):
        raise InputError(f"cannot export at opset {opset}; choose one from {forms.GRAPH_OPSET} to {newest}")
    if _is_stock(entry, form) and (usable := standard_opset(entry, opset)) != opset:
        cause = f"ONNX Runtime has no float64 {entry.activation.op_type} at opset {opset}"
        raise InputError(f"{cause}; use the form 'graph' or 'custom'" + (f", or opset {usable}" if usable else ""))


def _type_name(dtype: Any) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    if name not in FLOAT_TYPES:
        raise InputTypeError(f"cannot export {name}; choose from {', '.join(FLOAT_TYPES)}")
    return name


def _default_shape(slope: np.ndarray, axis: int | None) -> tuple[int | str | None, ...]:
    if axis is not None:
        raise InputError("axis needs a shape, to count the axes of")
    own = () if slope.size == 1 and slope.ndim <= 1 else slope.shape
    return ("N", *(f"D{at}" if dim == 1 else dim for at, dim in enumerate(own, 1)))


def _checked_shape(shape: Sequence[Any]) -> tuple[int | str | None, ...]:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise InputTypeError(f"shape must be a sequence such as ('N', 3), not {shape!r}")
    dims = tuple(int(dim) if isinstance(dim, np.integer) else dim for dim in shape)
    if not all(
        dim is None or (isinstance(dim, str) and dim) or (isinstance(dim, int) and 0 <= dim < 2**63) for dim in dims
    ):
        raise InputError(f"each dimension must be a size from 0 up, a name or None, not {shape!r}")
    return dims
