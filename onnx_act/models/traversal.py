"""Walks over a model's graphs, functions and tensors."""

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import onnx

CONTROL_FLOW = frozenset(("If", "Loop", "Scan", "SequenceMap"))
PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    may_have = node.op_type in CONTROL_FLOW or node.domain
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH] if may_have else []


def bodies(root: Any) -> Iterator[Any]:
    """Every graph and function in a model, or in and below one of those."""
    top: list[Any] = [root.graph, *root.functions] if isinstance(root, onnx.ModelProto) else [root]
    for body in top:
        yield body
        for node in [node for node in body.node if node.domain or node.op_type in CONTROL_FLOW]:
            for graph in subgraphs(node):
                yield from bodies(graph)


def all_nodes(root: Any) -> Iterator[onnx.NodeProto]:
    for body in bodies(root):
        yield from body.node


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and whatever its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = defined_names(graph)
        inner = [name for n in graph.node for name in reads(n)] + [value.name for value in graph.output]
        names += [name for name in inner if name not in own]
    return names


def defined_names(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    names.update(name for node in graph.node for name in node.output if name)
    return names


def weights(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers, and the values of Constant nodes."""
    for body in bodies(proto):
        yield from getattr(body, "initializer", ())
        for node in body.node:
            if node.op_type == "Constant":
                yield from (attribute.t for attribute in node.attribute if attribute.name == "value")


def other_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The parts of sparse initializers, and the tensors in other nodes' attributes."""
    for body in bodies(proto):
        for sparse in getattr(body, "sparse_initializer", ()):
            yield from (sparse.values, sparse.indices)
        for node in body.node:
            # Of the standard operators, only this one and Constant have tensor attributes.
            if node.op_type == "ConstantOfShape" or (node.domain and node.op_type != "Constant"):
                yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def byte_count(tensor: onnx.TensorProto) -> int:
    return (prod(tensor.dims) * _bits(tensor.data_type) + 7) // 8


@cache
def _bits(element_type: int) -> int:
    """Zero for an unknown type."""
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return 0
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)


def weight_bytes(proto: onnx.ModelProto) -> int:
    return sum(map(byte_count, weights(proto)))
