"""Finds the activations in a graph, however an exporter spelled them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from onnx_act_kernels.dtypes import DTYPES, QUANTIZED_TYPES
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.formula import QUANTIZATION

from ..definitions import broadcasting
from ..definitions.catalogue import ACTIVATIONS, DOMAIN, Activation, Entry, entries
from .inference import dimension_as_declared
from .scope import Dims, Node, Scope, attributes, is_standard

STANDARD = {activation.op_type: activation for activation in ACTIVATIONS.values()}
CUSTOM = {name: entry for entry in entries() for name in entry.operator_names}
PRELU, LEAKY_RELU, SELU = (ACTIVATIONS[name] for name in ("prelu", "leaky_relu", "selu"))
UNSET_OR_FLOAT32 = (onnx.TensorProto.UNDEFINED, onnx.TensorProto.FLOAT)
PLAIN_QUANTIZATION = {"block_size": (0,), "precision": UNSET_OR_FLOAT32, "output_dtype": UNSET_OR_FLOAT32}


@dataclass
class Site:
    """One activation in a graph."""

    scope: Scope
    entry: Entry
    nodes: list[Node]
    """In order. The last makes the output."""
    x: str
    params: dict[str, float] = field(default_factory=dict)
    slope: np.ndarray | str | None = None
    """Its value if it is constant, else its name."""
    dy: str | None = None

    @property
    def outputs(self) -> list[str]:
        is_whole_export = self.entry.backward and not self.is_custom
        return list(self.entry.outputs if is_whole_export else self.nodes[-1].output)

    @property
    def y(self) -> str:
        return self.outputs[0]

    @property
    def named_node(self) -> Node:
        """A node that goes when the site is replaced, so that the replacement can take its name."""
        return next((node for node in self.nodes if node.op_type in STANDARD or node.domain), self.nodes[-1])

    @property
    def name(self) -> str:
        return self.named_node.name

    @property
    def label(self) -> str:
        return self.name or self.y

    @property
    def is_custom(self) -> bool:
        return self.nodes[-1].domain == DOMAIN

    @property
    def is_spelled_out(self) -> bool:
        return len(self.nodes) > 1 and not self.entry.quantized

    @property
    def has_finite_slope(self) -> bool:
        return isinstance(self.slope, np.ndarray) and bool(np.isfinite(self.slope.astype(float)).all())

    @property
    def slope_shape(self) -> Dims | None:
        if isinstance(self.slope, str):
            return self.scope.type(self.slope).shape
        return None if self.slope is None else self.slope.shape

    @property
    def doubt(self) -> str | None:
        """Why a replacement might not give ONNX Runtime's own values, if there is a reason."""
        if self.is_custom:
            return None
        if not all(map(math.isfinite, self.params.values())):
            return "a parameter is not finite"
        if self.slope is not None and not _never_enlarges(self.scope, self.slope_shape, self.x):
            # ONNX forbids that, but ONNX Runtime broadcasts x to the slope, and our kernels do not.
            return "its slope cannot be proven to fit its input"
        return None

    @property
    def has_illegal_slope(self) -> bool:
        """Whether it is certain not to fit."""
        shape, slope_shape = self.scope.type(self.x).shape, self.slope_shape
        if shape is None or slope_shape is None:
            return False
        return len(slope_shape) > len(shape) or any(dim not in (1, size) for dim, size in self._known_sizes())

    @property
    def stock_may_broadcast(self) -> bool:
        """Whether ONNX Runtime may run the node. Unlike ONNX, it lets a slope enlarge x."""
        return all(dim == size or 1 in (dim, size) for dim, size in self._known_sizes())

    def _known_sizes(self) -> list[tuple[int, int]]:
        """The slope's size and x's, on each axis where both are fixed."""
        pairs = zip(reversed(self.slope_shape or ()), reversed(self.scope.type(self.x).shape or ()), strict=False)
        return [(dim, size) for dim, size in pairs if isinstance(dim, int) and isinstance(size, int)]

    def check_slope(self) -> None:
        if self.has_illegal_slope:
            shapes = self.slope_shape or (), self.scope.type(self.x).shape or ()
            self.check_shapes(*(tuple(map(dimension_as_declared, shape)) for shape in shapes))

    def check_shapes(self, slope_shape: tuple, x_shape: tuple) -> None:
        try:
            broadcasting.aligned_shape(slope_shape, x_shape)
        except InputError as error:
            raise InputError(f"{self.scope.model.label}: the node {self.label!r}: {error}") from None

    def inputs(self, slope_type: str) -> list[str]:
        """The inputs of a node that takes its place. A constant slope is stored anew, in this type."""
        slope = self.slope
        if isinstance(slope, np.ndarray):
            slope = self.scope.add_constant(f"{self.y}_slope", slope.astype(slope_type))
        return [name for name in (self.dy, self.x, slope) if name is not None]

    def replace_with(self, nodes: list[Node]) -> None:
        """The other nodes of the site go when nothing reads them."""
        self.scope.replace(self.nodes[-1], nodes)


def find(root: Scope, quantized: bool = True) -> list[Site]:
    """Every site in and below a scope. With `quantized`, a site takes in the quantisation around it."""
    found: list[Site] = []
    for scope in root.walk():
        claimed: set[int] = set()
        sites = []
        for node in reversed(scope.nodes):  # from the output end, so that the longest spelling wins
            if id(node) in claimed or (node.op_type == "QuantizeLinear" and not quantized):
                continue
            if site := _match(scope, node):
                sites.append(site)
                claimed.update(id(part) for part in site.nodes if part is node or scope.sole_consumer(part.output[0]))
        found += reversed(sites)
    return found


def whole_export(root: Scope) -> Site | None:
    """A model that `export` spelled out in primitives, as one site."""
    notes = {str(item.key).removeprefix(f"{DOMAIN}."): item.value for item in root.model.proto.metadata_props}
    entry = next((entry for entry in entries() if entry.name == notes.get("kernel")), None)
    if not entry or root.outputs != set(entry.outputs) or root.inputs != set(entry.inputs) - {"slope"}:
        return None
    try:
        params = {name: float(np.float32(notes[name])) for name in entry.params}
    except (KeyError, ValueError):
        return None
    return Site(root, entry, root.nodes, "x", params, root.constant("slope"), "dy" if entry.backward else None)


def _match(scope: Scope, node: Node) -> Site | None:
    matchers = MATCHERS.get(node.op_type, ()) if node.input and node.output else ()
    return next(filter(None, (match(scope, node) for match in matchers)), None)


def _entry(scope: Scope, activation: Activation, *values: str) -> Entry | None:
    dtype = next(filter(None, (scope.type(name).dtype for name in values)), None) or scope.only_float_type
    return Entry(activation, "forward", dtype) if dtype in DTYPES and dtype not in QUANTIZED_TYPES else None


def _slope(scope: Scope, name: str) -> np.ndarray | str:
    value = scope.constant(name)
    return name if value is None else value


def _operator(scope: Scope, node: Node) -> Site | None:
    activation = STANDARD.get(node.op_type)
    if not activation or not is_standard(node, node.op_type) or len(node.input) != 1 + activation.has_slope:
        return None
    if not {attribute.name for attribute in node.attribute} <= activation.defaults.keys():
        return None
    if not (entry := _entry(scope, activation, *node.input, node.output[0])):
        return None
    params = attributes(node)
    if missing := activation.defaults.keys() - params.keys():
        schema = onnx.defs.get_schema(node.op_type, scope.opset)
        params |= {name: schema.attributes[name].default_value.f for name in missing}
    slope = _slope(scope, node.input[1]) if activation.has_slope else None
    return Site(scope, entry, [node], node.input[0], {name: params[name] for name in entry.params}, slope)


def _custom(scope: Scope, node: Node) -> Site | None:
    entry, params = CUSTOM.get(node.op_type), attributes(node)
    if node.domain != DOMAIN or not entry or "block" in params:
        return None
    if len(node.input) != len(entry.inputs) or params.keys() != set(entry.params):
        raise InputError(f"{scope.model.label}: the node {node.name or node.op_type!r} lacks inputs or attributes")
    names = dict(zip(entry.inputs, node.input, strict=True))
    slope = _slope(scope, names["slope"]) if "slope" in names else None
    return Site(scope, entry, [node], names["x"], {name: params[name] for name in entry.params}, slope, names.get("dy"))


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


def _never_enlarges(scope: Scope, operand: Dims | None, x: str) -> bool:
    """Whether broadcasting x against an operand of that shape is certain to leave x's shape as it is."""
    shape = scope.type(x).shape
    if operand is None or shape is None or len(operand) > len(shape):
        return operand == ()
    return all(dim is not None and dim in (1, size) for dim, size in zip(operand[::-1], shape[::-1], strict=False))


def _as_prelu(scope: Scope, nodes: list[Node], x: str, slope: np.ndarray) -> Site | None:
    entry = _entry(scope, PRELU, x, nodes[-1].output[0])
    return Site(scope, entry, nodes, x, {}, slope) if entry and _never_enlarges(scope, slope.shape, x) else None


def _elu_then_mul(scope: Scope, node: Node) -> Site | None:
    source, gamma = _scaled(scope, node) or ("", np.empty(0))
    elu = _private(scope, source, "Elu") if gamma.size == 1 else None
    site = _operator(scope, elu) if elu else None
    if not site or not _never_enlarges(scope, gamma.shape, site.x) or float(np.float32(gamma.item())) != gamma.item():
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
        kept, product = node.input[1:] if above else node.input[:0:-1]
        multiply, bound = _private(scope, product, "Mul"), scope.constant(zero)
        scaled = _scaled(scope, multiply)
        if multiply and scaled and kept == x == scaled[0] and bound is not None and not bound.any():
            fits = _never_enlarges(scope, bound.shape, x)
            return _as_prelu(scope, [test, multiply, node], x, scaled[1]) if fits else None
    return None


def _two_relus(scope: Scope, node: Node) -> Site | None:
    """Relu(x) + (−slope)·Relu(−x) as Keras writes it, or Relu(x) − slope·Relu(−x)."""
    if not is_standard(node, "Add", "Sub") or len(node.input) != 2:
        return None
    for first, second in (node.input, node.input[::-1])[: 1 + (node.op_type == "Add")]:
        positive, product = _private(scope, first, "Relu"), _private(scope, second, "Mul")
        scaled = _scaled(scope, product) if positive else None
        negative = _private(scope, scaled[0], "Relu") if scaled else None
        negation = _private(scope, negative.input[0], "Neg", "Mul") if negative else None
        x, sign = _scaled(scope, negation) or ("", np.array(0))
        if positive and product and scaled and negative and negation and x == positive.input[0] and (sign == -1).all():
            slope = np.asarray(-scaled[1]) if node.op_type == "Add" else scaled[1]
            fits = _never_enlarges(scope, sign.shape, x)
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
    if not before or not after or before[0] != after[0] or (site.slope is not None and not site.has_finite_slope):
        return None
    params = dict(zip(QUANTIZATION, before[1:] + after[1:], strict=True)) | site.params
    return replace(site, entry=site.entry._replace(dtype=before[0]), nodes=nodes, x=x, params=params)


def _dequantize_to_quantize(scope: Scope, node: Node) -> Site | None:
    inner = scope.producers.get(node.input[0]) if is_standard(node, "QuantizeLinear") else None
    if inner is None or scope.sole_consumer(node.input[0]) is None or inner.op_type == "QuantizeLinear":
        return None
    site = _match(scope, inner)
    source = scope.producers.get(site.x) if site and site.entry.dtype == "float32" and not site.dy else None
    if site is None or source is None or not is_standard(source, "DequantizeLinear"):
        return None
    if not (is_plain_quantization(source) and is_plain_quantization(node)):
        return None
    before, after = (_quantization(scope, *end.input[1:3]) for end in (source, node))
    return _between_codes(site, [source, *site.nodes, node], source.input[0], before, after)


def _runtime_leaky_relu(scope: Scope, node: Node) -> Site | None:
    """What ONNX Runtime and its quantiser make of a quantised LeakyRelu."""
    if node.domain != "com.microsoft" or len(node.input) != 5 or not all(node.input):
        return None
    site = Site(scope, Entry(LEAKY_RELU, "forward", "float32"), [], "", {"alpha": attributes(node).get("alpha", 0.01)})
    before, after = _quantization(scope, *node.input[1:3]), _quantization(scope, *node.input[3:])
    return _between_codes(site, [node], node.input[0], before, after)


MATCHERS: dict[str, tuple[Callable[[Scope, Node], Site | None], ...]] = {
    **dict.fromkeys(CUSTOM, (_custom,)),
    **dict.fromkeys(STANDARD, (_operator, _custom)),
    "Mul": (_elu_then_mul,),
    "Where": (_compare_and_select,),
    "Add": (_two_relus,),
    "Sub": (_two_relus,),
    "QuantizeLinear": (_dequantize_to_quantize,),
    "QLinearLeakyRelu": (_runtime_leaky_relu,),
}
