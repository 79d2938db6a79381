"""The nodes that compute an entry, in each form that a model can hold it."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_act_kernels import primitives
from onnx_act_kernels.formula import CONSTANT, Formula

from ..definitions.activation import DOMAIN, DOMAIN_VERSION, Activation, Entry
from ..definitions.catalogue import ACTIVATIONS, ROWS
from ..definitions.element_types import element_code

Nodes = list[onnx.NodeProto]
Params = Mapping[str, float | str]
"""Each is a number or, inside a function, the name of the attribute that holds it."""
FORMS = ("standard", "graph", "custom")
FUNCTIONS_IR_VERSION = 8
GRAPH_OPSET = 13
"""The oldest opset that has all of the graph form's operators."""
ATTRIBUTE_VALUE_OPSET = 12
"""The oldest in which a function can compute with its attributes, and not only pass them on."""


def constant(name: str, value: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def cast(source: str, target: str, dtype: str) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=element_code(dtype))


def attribute_value(name: str, attribute: str) -> onnx.NodeProto:
    """Inside a function, its float attribute as a scalar."""
    node = helper.make_node("Constant", [], [name])
    node.attribute.add(name="value_float", ref_attr_name=attribute, type=onnx.AttributeProto.FLOAT)
    return node


def has_operator(activation: Activation, opset: int) -> bool:
    """Whether ONNX has its own at that opset."""
    return activation.operator is not None and activation.operator.since <= opset


def standard_nodes(activation: Activation, inputs: Sequence[str], output: str, params: Params, dtype: str) -> Nodes:
    """ONNX's own operator last, with every parameter spelled out."""
    operator = activation.operator
    assert operator is not None
    node = helper.make_node(operator.op_type, inputs, [output])
    node.attribute.extend(helper.make_attribute(name, value) for name, value in operator.settings.items())
    scalars: Nodes = []
    for name in activation.defaults:
        if operator.scalars_are_inputs:
            scalars += _scalar(f"{output}.{name}", params[name], dtype)
            node.input.append(f"{output}.{name}")
        else:
            node.attribute.append(_attribute(name, params[name]))
    return [*scalars, node]


def _attribute(name: str, value: float | str) -> onnx.AttributeProto:
    if isinstance(value, str):
        return onnx.AttributeProto(name=name, ref_attr_name=value, type=onnx.AttributeProto.FLOAT)
    return helper.make_attribute(name, float(value))


def custom_node(entry: Entry, inputs: Sequence[str], outputs: Sequence[str], params: Params) -> onnx.NodeProto:
    """The broadcast inputs, and their gradients, are in the computing type."""
    node = helper.make_node(entry.op_type, inputs, outputs, domain=DOMAIN)
    node.attribute.extend(_attribute(name, value) for name, value in sorted(params.items()))
    return node


def function(entry: Entry, name: str, body: Nodes, opset: int) -> onnx.FunctionProto:
    """A user's definition goes into the doc string, so that its kernel can be built from the model alone."""
    opsets = [helper.make_opsetid("", opset)]
    if any(node.domain == DOMAIN for node in body):
        opsets.append(helper.make_opsetid(DOMAIN, DOMAIN_VERSION))
    made = helper.make_function(DOMAIN, name, entry.inputs, entry.outputs, body, opsets, attributes=entry.params)
    if entry.activation.user_graph:
        from ..definitions import user_defined

        made.doc_string = user_defined.to_text(entry.activation)
    return made


def from_attributes(entry: Entry) -> Params:
    """For the body of the entry's function."""
    return {name: name for name in entry.params}


def graph_nodes(entry: Entry, params: Params, operators_of: int | None = None) -> Nodes:
    """The definition in primitives.

    With an opset as `operators_of`, a user's graph keeps those of its operators that the opset has.
    """
    return formula_nodes(entry, _exported_formula(entry, operators_of), params)


def formula_nodes(entry: Entry, formula: Formula, params: Params, as_our_nodes: Container[str] = ()) -> Nodes:
    """Between the entry's own names, in the types that its kernel takes.

    A catalogue activation becomes ONNX's operator, unless its name is in `as_our_nodes`.
    """
    signature, computing, nodes = entry.signature, entry.computing, []
    is_narrow = entry.dtype != computing
    names = [f"{name}.wide" if is_narrow and name in signature.elements else name for name in signature.inputs]
    if is_narrow:
        nodes += [cast(name, f"{name}.wide", computing) for name in signature.elements]
    for name in signature.scalars:
        nodes += _scalar(name, params[name], computing)
    for position, step in enumerate(formula.steps[len(names) :], len(names)):
        arguments = [names[at] for at in step.arguments]
        names.append(f"{step.op}.{position}")
        if step.op == CONSTANT:
            with np.errstate(over="ignore"):
                nodes.append(constant(names[-1], np.array(step.constant).astype(computing)))
        elif activation := ACTIVATIONS.get(step.op):
            count = len(activation.signature.tensors)
            given = [params.get(names[at], formula.steps[at].constant) for at in step.arguments[count:]]
            own_params = dict(zip(activation.defaults, given, strict=True))
            if step.op in as_our_nodes:
                called = Entry(activation, "forward", computing)
                nodes.append(custom_node(called, arguments[:count], [names[-1]], own_params))
            else:
                nodes += standard_nodes(activation, arguments[:count], names[-1], own_params, computing)
        else:
            nodes.append(helper.make_node(step.op, arguments, [names[-1]]))
    for output, position in zip(signature.outputs, formula.results, strict=True):
        value = names[position]
        if formula.needed_for([position])[0] >= len(signature.elements):  # it lacks the shape of x
            nodes += [
                _node("Shape", "x", to=f"{output}.shape_of_x"),
                _node("Expand", value, f"{output}.shape_of_x", to=f"{output}.full"),
            ]
            value = f"{output}.full"
        if output in signature.summed_outputs:
            nodes += _sum_to_shape(
                value, signature.broadcasts[signature.summed_outputs.index(output)], output, computing
            )
        else:
            nodes.append(cast(value, output, entry.dtype) if is_narrow else _node("Identity", value, to=output))
    return _without_last_identity(_needed_for(signature.outputs, nodes))


def _exported_formula(entry: Entry, opset: int | None) -> Formula:
    from ..definitions import formulas

    user_graph = entry.activation.user_graph
    if user_graph is None or opset is None or entry.backward or entry.computing == "float64":
        return primitives.portable(formulas.formula(entry), entry.computing)
    formula = formulas.in_primitives(user_graph.formula, kept=[row.name for row in ROWS if has_operator(row, opset)])
    return primitives.portable(formula, entry.computing, kept=("Sigmoid", "Tanh", "Erf"))


def _node(op_type: str, *inputs: str, to: str) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs, [to])


def _scalar(target: str, value: float | str, dtype: str) -> Nodes:
    """A parameter as a value. Models hold parameters in float32, whatever the type of x."""
    if isinstance(value, str):
        return [attribute_value(f"{target}.float", value), cast(f"{target}.float", target, dtype)]
    with np.errstate(over="ignore"):
        return [constant(target, np.array(np.float32(value)).astype(dtype))]


def _sum_to_shape(terms: str, like: str, output: str, dtype: str) -> Nodes:
    """In float64, over the axes along which `like` is broadcast. Neither rank need be known."""
    steps = ("one", "shape", "rank", "full_shape", "full_rank", "missing", "padding", "aligned", "is_one", "found")
    one, shape, rank, full_shape, full_rank, missing, padding, aligned, is_one, found = (
        f"{output}.{step}" for step in steps
    )
    flat, axes, wide, total, shaped = (f"{output}.{step}" for step in ("flat", "axes", "terms", "total", "shaped"))
    return [
        constant(one, np.array([1], np.int64)),
        constant(flat, np.array([-1], np.int64)),
        _node("Shape", like, to=shape),
        _node("Shape", shape, to=rank),
        _node("Shape", terms, to=full_shape),
        _node("Shape", full_shape, to=full_rank),
        _node("Sub", full_rank, rank, to=missing),
        _node("Expand", one, missing, to=padding),
        helper.make_node("Concat", [padding, shape], [aligned], axis=0),
        _node("Equal", aligned, one, to=is_one),
        _node("NonZero", is_one, to=found),
        _node("Reshape", found, flat, to=axes),
        cast(terms, wide, "float64"),
        helper.make_node("ReduceSum", [wide, axes], [total], noop_with_empty_axes=1),
        _node("Reshape", total, shape, to=shaped),
        cast(shaped, output, dtype),
    ]


def _needed_for(outputs: Sequence[str], nodes: Nodes) -> Nodes:
    """A parameter that only goes into an operator's attribute needs no value."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]


def _without_last_identity(nodes: Nodes) -> Nodes:
    if len(nodes) > 1 and nodes[-1].op_type == "Identity" and nodes[-2].output == nodes[-1].input:
        identity = nodes.pop()
        nodes[-1].output[0] = identity.output[0]
    return nodes


def renamed(nodes: Nodes, names: Mapping[str, str]) -> Nodes:
    """In place."""
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return nodes
