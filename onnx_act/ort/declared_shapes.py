"""Keeps shapes that a file only declares from breaking its rewritten graph.

ONNX Runtime plans its buffers by them. A wrong one can be harmless in the original, by luck, and fail a run once
the nodes around it have changed.
"""

import onnx
from onnx import helper

from ..models.inference import dimension_as_declared, forget_shape
from ..models.scope import Scope, type_of
from ..models.traversal import all_nodes, bodies, subgraphs


def forget_all(graph: onnx.GraphProto) -> None:
    """For the session, which reports stock's shapes whatever its graph says."""
    _forget_inner(graph)
    for output in graph.output:
        forget_shape(output.type)


def separate_input_dimensions(graph: onnx.GraphProto) -> None:
    """Nothing makes the caller keep two dimensions of one name equal."""
    seen: set[str] = set()
    dims = [dim for value in graph.input for dim in value.type.tensor_type.shape.dim if dim.dim_param]
    for number, dim in enumerate(dims):
        if dim.dim_param in seen:
            dim.dim_param += f"#{number}"
        seen.add(dim.dim_param)


def are_stale(root: Scope) -> bool:
    """Whether any declared shape is wrong, or fixes the height or width of a feature map without proof."""
    input_names = {dim for value in root.graph.input for dim in type_of(value).shape or () if isinstance(dim, str)}
    for scope in root.walk():
        for value in (*scope.graph.value_info, *scope.graph.output):
            declared, proven = type_of(value).shape, scope.type(value.name).shape
            if declared is None or proven is None or declared == proven:
                continue
            if len(declared) != len(proven):
                return True
            for axis, (said, known) in enumerate(zip(declared, map(dimension_as_declared, proven), strict=True)):
                is_claim = isinstance(said, int) or said in input_names
                is_extent = axis >= 2 and isinstance(proven[1], int)
                if is_claim and said != known and (known is not None or is_extent):
                    return True
    return False


def cannot_be_checked(root: Scope) -> bool:
    """Whether shapes are declared beside operators that only ONNX Runtime can infer. It has no need of them."""
    return bool(root.graph.value_info) and any(node.domain == "com.microsoft" for node in all_nodes(root.graph))


def isolate(root: Scope) -> None:
    """For a file, whose outputs must stay as declared: each that other nodes read becomes a copy that none reads."""
    graph = root.graph
    _forget_inner(graph)
    shared = [value.name for value in graph.output if root.consumers.get(value.name) and value.name in root.producers]
    inner_names = {name: root.fresh(name) for name in shared}
    for node in all_nodes(graph):
        node.input[:] = [inner_names.get(name, name) for name in node.input]
    for node in graph.node:
        node.output[:] = [inner_names.get(name, name) for name in node.output]
    graph.node.extend(helper.make_node("Identity", [inner], [name]) for name, inner in inner_names.items())


def _forget_inner(graph: onnx.GraphProto) -> None:
    """A loop's body keeps its interface, which gives the shapes of its results when it never runs."""
    branches = [branch for node in all_nodes(graph) if node.op_type == "If" for branch in subgraphs(node)]
    values = [value for body in bodies(graph) for value in body.value_info]
    for value in (*values, *(output for branch in branches for output in branch.output)):
        forget_shape(value.type)
