"""Finds the activations in a graph, however an exporter spelled them."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnx_act_kernels.dtypes import FLOAT_TYPES, QUANTIZED_TYPES
from onnx_act_kernels.errors import InputError

from ..definitions import operators
from ..definitions.activation import DOMAIN, Activation, Entry
from ..definitions.catalogue import ACTIVATIONS, entries
from .scope import Node, Scope, attributes, is_standard
from .site import Operand, Site, never_enlarges

CustomEntries = Mapping[str, Entry]
"""By the name of the custom operator."""
CATALOGUE_ENTRIES = {name: entry for entry in entries() for name in entry.operator_names}
PRELU, LEAKY_RELU, SELU = (ACTIVATIONS[name] for name in ("prelu", "leaky_relu", "selu"))
UNSET_OR_FLOAT32 = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.FLOAT)
PLAIN_QUANTIZATION = {"block_size": (0,), "precision": UNSET_OR_FLOAT32, "output_dtype": UNSET_OR_FLOAT32}


def find(
    root: Scope,
    quantized: bool = True,
    op_types: Container[str] = operators.OP_TYPES,
    custom: CustomEntries | None = None,
) -> list[Site]:
    """Every site in and below a scope. With `quantized`, a site takes in the quantisation around it.

    Of ONNX's own operators, only `op_types` count. `custom` is for a model that has lost its function bodies.
    """
    matcher = _Matcher(op_types, custom or custom_entries(root.model.proto))
    found: list[Site] = []
    for scope in root.walk():
        claimed: set[int] = set()
        sites = []
        for node in reversed(scope.nodes):  # from the output end, so that the longest spelling wins
            if id(node) in claimed or (node.op_type == "QuantizeLinear" and not quantized):
                continue
            if site := matcher.match(scope, node):
                sites.append(site)
                claimed.update(id(part) for part in site.nodes if part is node or scope.sole_consumer(part.output[0]))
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
    except (KeyError, ValueError):
        return None
    return replace(_site(root, entry, root.nodes, entry.inputs, params), is_whole_export=True)


def _stored_activation(text: str | bytes) -> Activation | None:
    if not text or not isinstance(text, str):
        return None
    from ..definitions import user_defined

    return user_defined.from_text(text)


class _Matcher:
    def __init__(self, op_types: Container[str], custom: CustomEntries) -> None:
        self._op_types, self._custom = op_types, custom

    def match(self, scope: Scope, node: Node) -> Site | None:
        """The site whose last node this is."""
        if not node.input or not node.output:
            return None
        if node.domain == DOMAIN:
            return _custom(scope, node, self._custom[node.op_type]) if node.op_type in self._custom else None
        if node.op_type in self._op_types:
            return _operator(scope, node)
        if is_standard(node, "QuantizeLinear"):
            inner = scope.producers.get(node.input[0])
            if inner is None or scope.sole_consumer(node.input[0]) is None or inner.op_type == "QuantizeLinear":
                return None
            return _dequantize_to_quantize(self.match(scope, inner), node)
        return SPELLINGS[node.op_type](scope, node) if node.op_type in SPELLINGS else None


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
    activation = operators.activation_of(node)
    if activation is None or activation.operator is None:
        return None
    count = len(activation.signature.tensors)
    tensors, scalars = node.input[:count], node.input[count:]
    params = {name: value for name, value in attributes(node).items() if name not in activation.operator.settings}
    if len(tensors) < count or (scalars and not activation.operator.scalars_are_inputs):
        return None
    for name, source in zip(activation.defaults, scalars, strict=False):
        if not source:
            continue
        if (value := scope.constant(source)) is None or value.size != 1:
            return None
        params[name] = float(value.item())
    entry = _entry(scope, activation, *tensors, node.output[0])
    if entry is None or not params.keys() <= activation.defaults.keys():
        return None
    for name in activation.defaults.keys() - params.keys():
        params[name] = operators.default_of(node.op_type, name, scope.opset)
    return _site(scope, entry, [node], tensors, params)


def _custom(scope: Scope, node: Node, entry: Entry) -> Site | None:
    params = attributes(node)
    if "block" in params:
        return None
    if len(node.input) != len(entry.inputs) or params.keys() != set(entry.params):
        raise InputError(f"{scope.model.label}: the node {node.name or node.op_type!r} lacks inputs or attributes")
    return _site(scope, entry, [node], node.input, params)


def _private(scope: Scope, name: str, *op_types: str) -> Node | None:
    """The node that makes a value, if it is of one of these kinds and only one node reads the value."""
    node = scope.producers.get(name)
    return node if is_standard(node, *op_types) and scope.sole_consumer(name) is not None else None


def _scaled(scope: Scope, node: Node | None) -> tuple[str, np.ndarray] | None:
    """A product with a constant, as its other factor and the constant."""
    if node is not None and is_standard(node, "Neg"):
        return node.input[0], np.array(-1.0)
    if node is None or not is_standard(node, "Mul") or len(node.input) != 2:
        return None
    for other, factor in (node.input, node.input[::-1]):
        if (value := scope.constant(factor)) is not None and np.isfinite(value.astype(float)).all():
            return other, value
    return None


def _as_prelu(scope: Scope, nodes: list[Node], x: str, slope: np.ndarray) -> Site | None:
    entry = _entry(scope, PRELU, x, nodes[-1].output[0])
    return (
        Site(scope, entry, nodes, x, operands={"slope": slope})
        if entry and never_enlarges(scope, slope.shape, x)
        else None
    )


def _elu_then_mul(scope: Scope, node: Node) -> Site | None:
    source, gamma = _scaled(scope, node) or ("", np.empty(0))
    elu = _private(scope, source, "Elu") if gamma.size == 1 else None
    site = _operator(scope, elu) if elu else None
    if not site or not never_enlarges(scope, gamma.shape, site.x) or float(np.float32(gamma.item())) != gamma.item():
        return None
    params = site.params | {"gamma": float(gamma.item())}
    return replace(site, entry=site.entry._replace(activation=SELU), nodes=[*site.nodes, node], params=params)


def _compare_and_select(scope: Scope, node: Node) -> Site | None:
    """Where(x > 0, x, slope·x), or the same from another side."""
    test = scope.producers.get(node.input[0]) if is_standard(node, "Where") and len(node.input) == 3 else None
    if test is None or not is_standard(test, "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        return None
    left, right, greater = test.input[0], test.input[-1], test.op_type.startswith("Greater")
    for x, zero, above in ((left, right, greater), (right, left, not greater)):
        kept, product = (node.input[1], node.input[2]) if above else (node.input[2], node.input[1])
        multiply, bound = _private(scope, product, "Mul"), scope.constant(zero)
        scaled = _scaled(scope, multiply)
        if multiply and scaled and kept == x == scaled[0] and bound is not None and not bound.any():
            fits = never_enlarges(scope, bound.shape, x)
            return _as_prelu(scope, [test, multiply, node], x, scaled[1]) if fits else None
    return None


def _two_relus(scope: Scope, node: Node) -> Site | None:
    """Relu(x) + (−slope)·Relu(−x) as Keras writes it, or Relu(x) − slope·Relu(−x)."""
    if not is_standard(node, "Add", "Sub") or len(node.input) != 2:
        return None
    orders = [node.input, node.input[::-1]] if node.op_type == "Add" else [node.input]
    for first, second in orders:
        positive, product = _private(scope, first, "Relu"), _private(scope, second, "Mul")
        scaled = _scaled(scope, product) if positive else None
        negative = _private(scope, scaled[0], "Relu") if scaled else None
        negation = _private(scope, negative.input[0], "Neg", "Mul") if negative else None
        x, sign = _scaled(scope, negation) or ("", np.array(0))
        if positive and product and scaled and negative and negation and x == positive.input[0] and (sign == -1).all():
            slope = np.asarray(-scaled[1]) if node.op_type == "Add" else scaled[1]
            fits = never_enlarges(scope, sign.shape, x)
            return _as_prelu(scope, [positive, negation, negative, product, node], x, slope) if fits else None
    return None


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
    if node.domain != "com.microsoft" or len(node.input) != 5 or not all(node.input):
        return None
    site = Site(scope, Entry(LEAKY_RELU, "forward", "float32"), [], "", {"alpha": attributes(node).get("alpha", 0.01)})
    before, after = _quantization(scope, *node.input[1:3]), _quantization(scope, *node.input[3:])
    return _between_codes(site, [node], node.input[0], before, after)


SPELLINGS: dict[str, Callable[[Scope, Node], Site | None]] = {
    "Mul": _elu_then_mul,
    "Where": _compare_and_select,
    "Add": _two_relus,
    "Sub": _two_relus,
    "QLinearLeakyRelu": _runtime_leaky_relu,
}
