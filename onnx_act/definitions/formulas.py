"""From an entry to its formula, and to the kernel that is compiled from that."""

from collections.abc import Container
from functools import cache

from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.expression import Builder, Expression
from onnx_act_kernels.formula import Formula, Signature
from onnx_act_kernels.kernel import Kernel
from onnx_act_kernels.primitives import PRIMITIVES

from . import fused, gradients, reading
from .activation import Activation, Entry
from .catalogue import ACTIVATIONS

GRAPHS_OPSET = 18


def kernel(entry: Entry) -> Kernel:
    # A short polynomial's error would show where digits cancel: in a user's formula, or where a gradient is near zero.
    bound = entry.bound()
    may_cancel = bound is None or (entry.backward and bound.conditioned)
    return Kernel(
        entry.kernel_name,
        formula(entry),
        DTYPES[entry.dtype],
        short_polynomials=not may_cancel,
        takes_table=entry.activation is fused.look_up(),
    )


def formula(entry: Entry) -> Formula:
    """In primitives alone."""
    return _backward(entry.activation) if entry.backward else _forward(entry.activation)


@cache
def _forward(activation: Activation) -> Formula:
    if activation.user_graph:
        return in_primitives(activation.user_graph.formula)
    return _read(activation.op_type, activation.signature)


@cache
def _backward(activation: Activation) -> Formula:
    if activation.user_graph:
        return in_primitives(gradients.derive(activation.user_graph.formula))
    from . import graphs

    if hasattr(graphs, name := f"{activation.op_type}Backward"):
        return _read(name, activation.backward_signature)
    return gradients.derive(_forward(activation))


def in_primitives(source: Formula, kept: Container[str] = ()) -> Formula:
    """With each call of a catalogue activation or its gradient replaced by that one's steps, unless it is kept."""
    builder = Builder(source.signature.inputs)

    def apply(op: str, *arguments: Expression) -> Expression:
        if op in PRIMITIVES or op in kept:
            return builder.apply(op, *arguments)
        called = (
            _forward(ACTIVATIONS[op]) if op in ACTIVATIONS else _backward(ACTIVATIONS[op.removesuffix("_backward")])
        )
        return builder.replay(called, arguments)[called.results[0]]

    return builder.rewritten(source, apply)


def _read(name: str, signature: Signature) -> Formula:
    from . import graphs

    graph, builder = getattr(graphs, name), Builder(signature.inputs)
    called = [function.to_function_proto() for function in graph.function_ir.get_called_functions().values()]
    reader = reading.Reader(builder, reading.by_name(called), GRAPHS_OPSET)
    results = reader.call(graph.to_function_proto(), list(builder.inputs.values()), given={})
    return builder.finish(signature, [reader.expression(result) for result in results])
