"""Finds the activations in a graph, however an exporter spelled them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnx_act_kernels.dtypes import FLOAT_TYPES, QUANTIZED_TYPES
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.expression import Builder
from onnx_act_kernels.formula import Signature

from ..definitions import operators
from ..definitions.activation import DOMAIN, Activation, Entry
from ..definitions.catalogue import ACTIVATIONS, entries
from . import elementwise, spelled_out
from .scope import Node, Scope, attributes, is_standard
from .site import Operand, Site

CustomEntries = Mapping[str, Entry]
"""By the name of the custom operator."""
CATALOGUE_ENTRIES = {name: entry for entry in entries() for name in entry.operator_names}
PRELU, LEAKY_RELU = ACTIVATIONS["prelu"], ACTIVATIONS["leaky_relu"]
QUICK_GELU_ALPHA = float(np.float32(1.702))
UNSET_OR_FLOAT32 = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.FLOAT)
PLAIN_QUANTIZATION = {"block_size": (0,), "precision": UNSET_OR_FLOAT32, "output_dtype": UNSET_OR_FLOAT32}


def find(root: Scope, quantized: bool = True, custom: CustomEntries | None = None) -> list[Site]:
    """Every site in and below a scope. With `quantized`, a site takes in the quantisation around it.

    `custom` is for a model that has lost its function bodies.
    """
    custom = custom or custom_entries(root.model.proto)
    found: list[Site] = []
    for scope in root.walk():
        claimed: set[int] = set()
        sites = []
        for node in reversed(scope.nodes):  # from the output end, so that the longest spelling wins
            if id(node) in claimed or (node.op_type == "QuantizeLinear" and not quantized):
                continue
            if site := _match(scope, node, custom):
                sites.append(site)
                claimed.update(map(id, site.nodes))
        found += reversed(sites)
    return found


def custom_entries(proto: onnx.ModelProto) -> CustomEntries:
    """The catalogue's, and those of the users' activations whose definitions the model's functions carry."""
    own = [_stored_activation(function.doc_string) for function in proto.functions if function.domain == DOMAIN]
    if not any(own):
        return CATALOGUE_ENTRIES
    return CATALOGUE_ENTRIES | {entry.op_type: entry for entry in entries(filter(None, own))}


def whole_export(root: Scope) -> Site | None:
    """A model that `export` spelled out in primitives, as one site."""
    notes = {str(item.key).removeprefix(f"{DOMAIN}."): item.value for item in root.model.proto.metadata_props}
    if "kernel" not in notes:
        return None
    own = _stored_activation(notes.get("definition", ""))
    entry = next((entry for entry in entries([own] if own else ACTIVATIONS) if entry.name == notes["kernel"]), None)
    if not entry or root.outputs != set(entry.outputs):
        return None
    if not root.inputs <= set(entry.inputs) <= root.inputs | root.initializers.keys():
        return None
    try:
        params = {name: float(np.float32(notes[name])) for name in entry.params}
    except KeyError, ValueError:
        return None
    return replace(_site(root, entry, root.nodes, entry.inputs, params), is_whole_export=True)


def _stored_activation(text: str | bytes) -> Activation | None:
    if not text or not isinstance(text, str):
        return None
    from ..definitions import user_defined

    return user_defined.from_text(text)


def _match(scope: Scope, node: Node, custom: CustomEntries) -> Site | None:
    """The site whose last node this is."""
    if not node.input or not node.output:
        return None
    if node.domain == DOMAIN:
        return _custom(scope, node, custom[node.op_type]) if node.op_type in custom else None
    if node.domain == elementwise.RUNTIME_DOMAIN:
        return _runtime_leaky_relu(scope, node) if node.op_type == "QLinearLeakyRelu" else _runtime_fusion(scope, node)
    if node.op_type in operators.OP_TYPES:
        return _operator(scope, node)
    if is_standard(node, "QuantizeLinear"):
        inner = scope.producers.get(node.input[0])
        if inner is None or scope.sole_consumer(node.input[0]) is None or inner.op_type == "QuantizeLinear":
            return None
        return _dequantize_to_quantize(_match(scope, inner, custom), node)
    return spelled_out.site_ending_at(scope, node) if node.op_type in spelled_out.LAST_OP_TYPES else None


def _entry(scope: Scope, activation: Activation, *values: str) -> Entry | None:
    dtype = next(filter(None, (scope.type(name).dtype for name in values)), None) or scope.only_float_type
    return Entry(activation, "forward", dtype) if dtype in FLOAT_TYPES else None


def _site(scope: Scope, entry: Entry, nodes: list[Node], inputs: Sequence[str], params: Mapping[str, float]) -> Site:
    names = dict(zip(entry.inputs, inputs, strict=True))
    operands: dict[str, Operand] = {role: name for role, name in names.items() if role != "x"}
    for role in entry.signature.broadcasts:
        if (value := scope.constant(names[role])) is not None:
            operands[role] = value
    return Site(scope, entry, nodes, names["x"], {name: params[name] for name in entry.params}, operands)


def _operator(scope: Scope, node: Node) -> Site | None:
    called = elementwise.call(scope, node)
    entry = _entry(scope, called.activation, *node.input, node.output[0]) if called else None
    return _site(scope, entry, [node], called.tensors, called.params) if called and entry else None


def _runtime_fusion(scope: Scope, node: Node) -> Site | None:
    """What ONNX Runtime and its transformer tools make of GELU and SiLU."""
    if node.op_type not in elementwise.RUNTIME_ACTIVATIONS:
        return None
    activation, tensors = ACTIVATIONS[elementwise.RUNTIME_ACTIVATIONS[node.op_type]], list(filter(None, node.input))
    if len(tensors) == 2 and not activation.defaults:
        activation = _after_bias(activation)
    entry = _entry(scope, activation, *tensors, node.output[0])
    if entry is None or len(tensors) != len(entry.inputs):
        return None
    return _site(scope, entry, [node], tensors, {"alpha": QUICK_GELU_ALPHA} | attributes(node))


def _after_bias(activation: Activation) -> Activation:
    from ..definitions import fused

    signature = Signature(elements=("x",), broadcasts=("bias",))
    builder = Builder(signature.inputs)
    x, bias = builder.inputs.values()
    return fused.activation_of(builder.finish(signature, [(x + bias).apply(activation.name)]))


def _custom(scope: Scope, node: Node, entry: Entry) -> Site | None:
    params = attributes(node)
    if len(node.input) != len(entry.inputs) or params.keys() != set(entry.params):
        raise InputError(f"{scope.model.label}: the node {node.name or node.op_type!r} lacks inputs or attributes")
    return _site(scope, entry, [node], node.input, params)


def is_plain_quantization(node: Node) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear has only attributes that we model: it computes in float32."""
    for name, value in attributes(node).items():
        if name in ("axis", "saturate"):  # the first is for several scales, and the second for 8-bit floats
            continue
        if name == "output_dtype" and node.op_type == "QuantizeLinear":  # it repeats the zero point's type
            continue
        if value not in PLAIN_QUANTIZATION.get(name, ()):
            return False
    return True


def _quantization(scope: Scope, scale: str, zero_point: str = "") -> tuple[str, float, float] | None:
    """The type, scale and zero point, if they are constant and the same for the whole tensor."""
    value, zero = scope.constant(scale), scope.constant(zero_point) if zero_point else None
    if value is None or zero is None or value.size != 1 or zero.size != 1 or value.dtype != np.float32:
        return None
    usable = zero.dtype.name in QUANTIZED_TYPES and 0 < value.item() < np.inf
    return (zero.dtype.name, value.item(), float(zero.item())) if usable else None


def _between_codes(site: Site, nodes: list[Node], x: str, before: tuple | None, after: tuple | None) -> Site | None:
    if not before or not after or before[0] != after[0] or not site.has_finite_operands:
        return None
    params = dict(zip(site.entry.signature.quantization(), before[1:] + after[1:], strict=True)) | site.params
    return replace(site, entry=site.entry._replace(dtype=before[0]), nodes=nodes, x=x, params=params)


def _dequantize_to_quantize(site: Site | None, node: Node) -> Site | None:
    """`site` makes the input of the QuantizeLinear `node`."""
    source = site.scope.producers.get(site.x) if site and site.entry.dtype == "float32" else None
    if site is None or source is None or not is_standard(source, "DequantizeLinear"):
        return None
    if not (is_plain_quantization(source) and is_plain_quantization(node)):
        return None
    before, after = (_quantization(site.scope, *end.input[1:3]) for end in (source, node))
    return _between_codes(site, [source, *site.nodes, node], source.input[0], before, after)


def _runtime_leaky_relu(scope: Scope, node: Node) -> Site | None:
    """What ONNX Runtime and its quantiser make of a quantised LeakyRelu."""
    if len(node.input) != 5 or not all(node.input):
        return None
    site = Site(scope, Entry(LEAKY_RELU, "forward", "float32"), [], "", {"alpha": attributes(node).get("alpha", 0.01)})
    before, after = _quantization(scope, *node.input[1:3]), _quantization(scope, *node.input[3:])
    return _between_codes(site, [node], node.input[0], before, after)
