"""Reads the ONNX functions in `graphs` into the plain formulas that the kernel package compiles."""

import itertools
from collections.abc import Iterator
from functools import cache

import onnx

from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.formula import Formula, Kernel, Step

from . import graphs
from .catalogue import DOMAIN, Entry

KERNEL_PRIMITIVES = ("Expm1", "SumToShape")


@cache
def function(name: str) -> onnx.FunctionProto:
    return getattr(graphs, name).to_function_proto()


def inline(name: str, inputs: list[str], outputs: list[str], keep: tuple[str, ...] = ()) -> Iterator[onnx.NodeProto]:
    """The nodes of a function on the given values, with calls expanded unless they are to be kept."""
    body = function(name)
    renamed = dict(zip(itertools.chain(body.input, body.output), [*inputs, *outputs], strict=True))
    for node in body.node:
        arguments, results = (
            [renamed.get(n, f"{outputs[0]}.{name}.{n}") for n in side] for side in (node.input, node.output)
        )
        if node.domain == DOMAIN and node.op_type not in keep:
            yield from inline(node.op_type, arguments, results, keep)
        else:
            yield onnx.NodeProto(op_type=node.op_type, input=arguments, output=results, attribute=node.attribute)


def formula(entry: Entry) -> Formula:
    params = tuple(entry.activation.defaults)
    steps, constants, summand = [], {}, None
    for node in inline(entry.graph, [*entry.inputs, *params], list(entry.outputs), KERNEL_PRIMITIVES):
        if node.op_type == "Constant":
            constants[node.output[0]] = float(onnx.numpy_helper.to_array(node.attribute[0].t))
        elif node.op_type == "CastLike":
            steps.append(Step("Constant", (), node.output[0], constants[node.input[0]]))
        elif node.op_type == "SumToShape":
            summand = node.input[0]
        else:
            steps.append(Step(node.op_type, tuple(node.input), node.output[0]))
    return Formula(tuple(steps), entry.inputs, params, entry.outputs[0], summand)


def kernel(entry: Entry) -> Kernel:
    layouts: tuple[str, ...] = ("flat",)
    if entry.activation.has_slope:
        layouts = ("planar", "packed") + ("blocked",) * (entry.dtype == "float32" and not entry.backward)
    return Kernel(entry.name, formula(entry), DTYPES[entry.dtype], layouts)
