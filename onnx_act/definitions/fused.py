"""Makes an activation of the formula of a model's region, so that it is compiled and stored like a user's own."""

from functools import cache

import onnx
from onnx import helper

from onnx_act_kernels.formula import CONSTANT, INPUT, Formula, Signature, Step

from . import user_defined
from .activation import DOMAIN, DOMAIN_VERSION, FUSED_NAME, Activation
from .catalogue import ACTIVATIONS

OPSET = 18


@cache
def activation_of(formula: Formula) -> Activation:
    """The steps are ONNX's primitives, or catalogue activations whose parameters are scalar inputs."""
    signature = formula.signature
    names = [*signature.inputs, *(f"v{at}" for at in range(len(signature.inputs), len(formula.steps)))]
    body = [_scalar_value(name) for name in signature.scalars]
    for name, step in zip(names, formula.steps, strict=True):
        if step.op != INPUT:
            body.append(_node(step, [names[at] for at in step.arguments], name))
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
    outputs = [names[formula.results[0]]]
    function = helper.make_function(FUSED_NAME, FUSED_NAME, signature.tensors, outputs, body, opsets, signature.scalars)
    return user_defined.read(function, per_element=signature.elements[1:])


@cache
def look_up() -> Activation:
    """Its kernel is given a table with the result of each 8-bit code. Its formula only says that there is one input."""
    return activation_of(Formula(Signature(("x",)), (Step(INPUT), Step("Identity", (0,))), results=(1,)))


def _scalar_value(name: str) -> onnx.NodeProto:
    node = helper.make_node("Constant", [], [name])
    node.attribute.add(name="value_float", ref_attr_name=name, type=onnx.AttributeProto.FLOAT)
    return node


def _node(step: Step, arguments: list[str], output: str) -> onnx.NodeProto:
    if step.op == CONSTANT:
        return helper.make_node("Constant", [], [output], value_float=step.constant)
    if step.op not in ACTIVATIONS:
        return helper.make_node(step.op, arguments, [output])
    called = ACTIVATIONS[step.op]
    count = len(called.signature.tensors)
    node = helper.make_node(called.op_type, arguments[:count], [output], domain=DOMAIN)
    for name, scalar in zip(called.defaults, arguments[count:], strict=True):
        node.attribute.add(name=name, ref_attr_name=scalar, type=onnx.AttributeProto.FLOAT)
    return node
