"""The nodes that compute a catalogue entry, in each form that a model can hold it."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..definitions.catalogue import DOMAIN, Entry
from ..definitions.element_types import element_code

Nodes = list[onnx.NodeProto]
FORMS = ("standard", "graph", "custom")
FUNCTIONS_IR_VERSION = 8
GRAPH_OPSET = 13
"""The oldest opset that has all of the graph form's operators."""


def constant(name: str, value: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def cast(source: str, target: str, dtype: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=element_code(dtype))


def attribute_value(name: str, attribute: str) -> onnx.NodeProto:
    """Inside a function, its float attribute as a scalar."""
    node = helper.make_node("Constant", [], [name])
    node.attribute.add(name="value_float", ref_attr_name=attribute, type=onnx.AttributeProto.FLOAT)
    return node


def standard_node(
    entry: Entry, inputs: Sequence[str], output: str, params: Mapping[str, float] | None
) -> onnx.NodeProto:
    """ONNX's own operator, with every attribute spelled out. With no `params`, they are the enclosing function's."""
    node = helper.make_node(entry.activation.op_type, inputs, [output], **_attributes(params or {}))
    for name in entry.activation.defaults if params is None else ():
        node.attribute.add(name=name, ref_attr_name=name, type=onnx.AttributeProto.FLOAT)
    return node


def custom_node(
    entry: Entry, inputs: Sequence[str], outputs: Sequence[str], params: Mapping[str, float]
) -> onnx.NodeProto:
    """The slope, and its gradient, are in the computing type."""
    return helper.make_node(entry.op_type, inputs, outputs, domain=DOMAIN, **_attributes(params))


def function(entry: Entry, name: str, body: Nodes, opset: int) -> onnx.FunctionProto:
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function(DOMAIN, name, entry.inputs, entry.outputs, body, opsets, attributes=entry.params)


def graph_nodes(
    entry: Entry, params: Mapping[str, float] | None, slope: str = "slope", dslope: str = "dslope"
) -> Nodes:
    """The definition in primitives, between the entry's own names. With no `params`, they are attributes."""
    from ..definitions import formulas

    computing, narrow = entry.computing, entry.dtype != entry.computing
    nodes: Nodes = []
    for name in entry.activation.defaults:
        if params is None:
            nodes += [attribute_value(f"{name}.float", name), cast(f"{name}.float", name, computing)]
        else:
            nodes.append(constant(name, np.array(np.float32(params[name]), computing)))
    wide = {name: f"{name}.wide" if narrow else name for name in (*entry.inputs, *entry.outputs)}
    wide |= {"slope": slope, "dslope": dslope}
    nodes += [cast(name, wide[name], computing) for name in entry.inputs if narrow and name != "slope"]
    inputs = [*map(wide.__getitem__, entry.inputs), *entry.activation.defaults]
    definition = list(formulas.inline(entry.graph, inputs, [wide[name] for name in entry.outputs]))
    nodes += _with_fixed_types(definition, computing)
    return nodes + [cast(wide[entry.outputs[0]], entry.outputs[0], entry.dtype)] * narrow


def _with_fixed_types(nodes: Nodes, computing: str) -> Nodes:
    """Resolve each CastLike, which older opsets lack, now that the type is known."""
    literals = {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    recast = {node.input[0] for node in nodes if node.op_type == "CastLike"}
    fixed = []
    for node in nodes:
        if node.op_type == "CastLike" and node.input[0] in literals:
            value = numpy_helper.to_array(literals[node.input[0]])
            fixed.append(constant(node.output[0], value.astype(computing) if value.dtype.kind == "f" else value))
        elif node.op_type == "CastLike":
            fixed.append(cast(node.input[0], node.output[0], computing))
        elif node.op_type != "Constant" or node.output[0] not in recast:
            fixed.append(node)
    return fixed


def _attributes(params: Mapping[str, float]) -> dict:
    return {name: float(value) for name, value in params.items()}
