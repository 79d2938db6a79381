"""Works out the types and shapes that are certain to hold when a model runs.

ONNX Runtime checks only the ranks and fixed sizes of a model's inputs. Any other shape in a file is merely declared:
tools leave stale ones behind, and two dimensions of the same name may differ. So inference starts without those.
"""

import itertools
from collections import ChainMap
from collections.abc import MutableMapping
from math import prod

import onnx
from onnx import helper

from .traversal import all_nodes, bodies, subgraphs

LARGEST_CONSTANT = 1024
"""Inference needs the values of small tensors only, such as shapes and axes. The others are left out, for speed."""
CONVOLUTIONS = {"Conv": (1, 1), "QLinearConv": (3, 7)}
"""The positions of the weights, and of an input that has the result's type."""


def proven_types(proto: onnx.ModelProto) -> onnx.GraphProto:
    """The model's nodes, with every type that can be inferred. Dimensions of the same name are equal."""
    graph = proto.graph
    light = onnx.GraphProto(input=graph.input)
    light.node.extend(_without_weights(node, light) if node.op_type == "Constant" else node for node in graph.node)
    computed = {name for node in graph.node for name in node.output}  # inputs and weights speak for themselves
    light.output.extend(value for value in graph.output if value.name in computed)
    light.value_info.extend(value for value in graph.value_info if value.name in computed)
    _forget_declared_shapes(light)
    _put_in_stand_ins(light)
    _add_reordered_shapes(light)
    inputs = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if prod(tensor.dims) <= LARGEST_CONSTANT and not tensor.external_data:
            if tensor.name not in inputs or proto.ir_version <= 3:
                light.initializer.append(tensor)
        elif tensor.name not in inputs:
            light.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    whole = onnx.ModelProto(
        ir_version=max(proto.ir_version, 4), opset_import=proto.opset_import, functions=proto.functions, graph=light
    )
    whole = _infer(whole)
    if _has_shapeless_convolution(whole.graph) and _add_convolution_shapes(whole.graph, outer={}):
        whole = _infer(whole)
    return whole.graph


def dimension_as_declared(dim: int | str | None) -> int | str | None:
    """A proven dimension as the file would write it: a size, the name of an input's dimension, or else None."""
    if not isinstance(dim, str):
        return dim
    name, mark, _ = dim.rpartition("#")
    return name if mark else None


def _without_weights(constant: onnx.NodeProto, graph: onnx.GraphProto) -> onnx.NodeProto:
    """A large Constant becomes a copy of a new input."""
    tensor = constant.attribute[0].t if constant.attribute and constant.output else onnx.TensorProto()
    if prod(tensor.dims) <= LARGEST_CONSTANT:
        return constant
    graph.input.append(helper.make_tensor_value_info(f"{constant.output[0]}\nvalue", tensor.data_type, tensor.dims))
    return helper.make_node("Identity", [graph.input[-1].name], constant.output)


def _infer(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError:
        return proto  # the runtime decides whether the model is usable


def _put_in_stand_ins(graph: onnx.GraphProto) -> None:
    """Infer the operators that ONNX Runtime broadcasts like an Add as if they were one.

    ONNX does not know QLinearAdd and QLinearMul, and it assumes that a PRelu keeps x's shape.
    """
    for node in all_nodes(graph):
        if node.op_type == "PRelu" and not node.domain:
            node.op_type = "Add"
        elif node.op_type in ("QLinearAdd", "QLinearMul") and node.domain == "com.microsoft" and len(node.input) > 3:
            node.op_type, node.domain, node.input[:] = "Add", "", [node.input[0], node.input[3]]


def _add_reordered_shapes(graph: onnx.GraphProto) -> None:
    """In a graph that ONNX Runtime has saved, each exit from its blocked layout states its channels."""
    for node in graph.node:
        if node.op_type == "ReorderOutput" and node.domain == "com.microsoft.nchwc":
            settings = {attribute.name: attribute.i for attribute in node.attribute}
            shape: list[int | None] = [None] * 4
            shape[-1 if settings.get("channels_last") else 1] = settings.get("channels")
            graph.value_info.append(helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, shape))


def _forget_declared_shapes(graph: onnx.GraphProto) -> None:
    numbers = itertools.count()
    for value in graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_param = f"{dim.dim_param or 'dynamic'}#{next(numbers)}"
    for body in bodies(graph):
        unchecked_inputs = () if body is graph else body.input
        for value in (*unchecked_inputs, *body.value_info, *body.output):
            forget_shape(value.type)


def forget_shape(kind: onnx.TypeProto) -> None:
    if kind.HasField("tensor_type"):
        kind.tensor_type.ClearField("shape")
    elif kind.HasField("sequence_type"):
        forget_shape(kind.sequence_type.elem_type)
    elif kind.HasField("optional_type"):
        forget_shape(kind.optional_type.elem_type)


def _has_shapeless_convolution(graph: onnx.GraphProto) -> bool:
    values = (value for body in bodies(graph) for value in (*body.value_info, *body.output))
    shaped = {value.name for value in values if value.type.tensor_type.HasField("shape")}
    return any(node.op_type in CONVOLUTIONS and not shaped.issuperset(node.output) for node in all_nodes(graph))


def _add_convolution_shapes(graph: onnx.GraphProto, outer: MutableMapping[str, onnx.ValueInfoProto]) -> bool:
    """ONNX gives up on a Conv whose input it knows nothing of, although the weights fix its rank and channels."""
    own = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    for tensor in graph.initializer:
        own[tensor.name] = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    visible = ChainMap(own, outer)
    added = False
    for node in graph.node:
        for inner in subgraphs(node):
            added |= _add_convolution_shapes(inner, visible)
        if node.domain or node.op_type not in CONVOLUTIONS or not node.output:
            continue
        result = own.get(node.output[0])
        if result is not None and result.type.tensor_type.HasField("shape"):
            continue
        weights, typed = (
            visible.get(node.input[at]) if at < len(node.input) else None for at in CONVOLUTIONS[node.op_type]
        )
        dims = weights.type.tensor_type.shape.dim if weights else []
        if typed and len(dims) > 2 and dims[0].dim_value:
            shape = [None, dims[0].dim_value] + [None] * (len(dims) - 2)
            known = helper.make_tensor_value_info(node.output[0], typed.type.tensor_type.elem_type, shape)
            (result or graph.value_info.add()).CopyFrom(known)
            added = True
    return added
