"""One activation as the model that other runtimes are timed on."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..definitions.activation import Entry
from ..definitions.element_types import element_code
from ..models import forms
from ..models.exporting import export_entry
from ..ort import stock

OPSET = 22
"""Here ONNX Runtime runs its own operator for every type that it has."""
# Where the opset has no operator, our exports are accurate and so slow. A fair peer has what other exporters write.
USUAL_SPELLINGS = {
    "silu": "z = Mul(x, alpha) s = Sigmoid(z) y = Mul(x, s)",
    "swiglu": "z = Mul(x, alpha) s = Sigmoid(z) g = Mul(x, s) y = Mul(g, value)",
    "geglu": "g = Gelu(x) y = Mul(g, value)",
    "snake": "z = Mul(x, alpha) s = Sin(z) q = Mul(s, s) r = Reciprocal(alpha) p = Mul(q, r) y = Add(x, p)",
}


def float_model(entry: Entry, tensors: Mapping[str, np.ndarray], params: Mapping[str, float]) -> onnx.ModelProto:
    """The broadcast inputs are stored in it."""
    stored, shape = {name: tensors[name] for name in entry.signature.broadcasts}, tensors["x"].shape
    spelling = None if entry.activation.user_graph else USUAL_SPELLINGS.get(entry.function)
    if spelling is None:
        return export_entry(entry, stored, params, shape, stock.opset_that_runs(entry, OPSET) or OPSET, "standard")
    constants = {name: np.asarray(value).astype(entry.dtype) for name, value in {**stored, **params}.items()}
    return _model(entry, list(onnx.parser.parse_graph(f"g () => () {{ {spelling} }}").node), constants, shape)


def quantized_model(entry: Entry, tensors: Mapping[str, np.ndarray], params: Mapping[str, float]) -> onnx.ModelProto:
    """DequantizeLinear, the float32 model, QuantizeLinear."""
    signature = entry.signature
    inner = float_model(entry._replace(dtype="float32"), tensors, {name: params[name] for name in signature.scalars})
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in inner.graph.initializer}
    for name in signature.quantization():
        constants[name] = np.array(params[name], entry.dtype if name.endswith("zero_point") else "float32")
    real = {name: f"{name}.real" for name in (*signature.elements, "y")}
    nodes = [
        *(
            helper.make_node("DequantizeLinear", [n, f"{n}_scale", f"{n}_zero_point"], [real[n]])
            for n in signature.elements
        ),
        *forms.renamed(list(inner.graph.node), real),
        helper.make_node("QuantizeLinear", [real["y"], "y_scale", "y_zero_point"], ["y"]),
    ]
    return _model(entry, nodes, constants, tensors["x"].shape)


def _model(entry: Entry, nodes: forms.Nodes, constants: Mapping[str, np.ndarray], shape: tuple) -> onnx.ModelProto:
    *inputs, y = (
        helper.make_tensor_value_info(n, element_code(entry.dtype), shape) for n in (*entry.signature.elements, "y")
    )
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, entry.name, inputs, [y], initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])
