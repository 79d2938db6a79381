"""Tells which activation a node of a standard ONNX operator is."""

import math

import onnx

from .activation import Activation
from .catalogue import ROWS

STANDARD_DOMAINS = ("", "ai.onnx")
OP_TYPES = frozenset(row.operator.op_type for row in ROWS if row.operator)
UNBOUNDED = {"min": -math.inf, "max": math.inf}


def activation_of(node: onnx.NodeProto) -> Activation | None:
    if node.op_type not in OP_TYPES or node.domain not in STANDARD_DOMAINS:
        return None
    texts = {attribute.name: attribute.s.decode(errors="replace") for attribute in node.attribute}
    for row in ROWS:
        operator = row.operator
        if operator is None or operator.op_type != node.op_type:
            continue
        if all(texts.get(name, "none") == value for name, value in operator.settings.items()):
            return row
    return None


def default_of(op_type: str, name: str, opset: int) -> float:
    """ONNX's value for a parameter that a node leaves out, which may differ from the catalogue's."""
    if name in UNBOUNDED:
        return UNBOUNDED[name]
    try:
        return onnx.defs.get_schema(op_type, opset).attributes[name].default_value.f
    except onnx.defs.SchemaError:  # an operator that is newer than the installed onnx; their defaults are ours
        return next(row.defaults[name] for row in ROWS if row.operator and row.operator.op_type == op_type)
