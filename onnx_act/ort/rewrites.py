"""What a site can be replaced with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import helper

from ..definitions.catalogue import ACTIVATIONS, DOMAIN, DOMAIN_VERSION, Entry
from ..models import forms
from ..models.forms import Nodes
from ..models.scope import import_domain, is_standard
from ..models.sites import Site, is_plain_quantization


def lacks_stock_kernel(site: Site) -> bool:
    """ONNX Runtime has none for bfloat16. In float64 it has only Relu, and fails when it fuses that with a Clip."""
    if site.is_custom:
        return False
    if site.entry.dtype == "float64":
        return site.entry.activation.name != "relu" or "Clip" in site.scope.operators_in_model
    return site.entry.dtype == "bfloat16"


def as_leaky_relu(site: Site) -> Site | None:
    """A PReLU whose slopes are all equal, which ONNX Runtime can then fuse into a convolution."""
    slope = site.slope
    if not isinstance(slope, np.ndarray) or not site.has_finite_slope or not slope.size:
        return None
    if (slope != slope.flat[0]).any():
        return None
    # ONNX Runtime would fuse a LeakyRelu with these too, and ignore their attributes.
    neighbours = (site.scope.producers.get(site.x), *site.scope.consumers[site.y])
    quantizers = [node for node in neighbours if node and is_standard(node, "QuantizeLinear", "DequantizeLinear")]
    if not all(map(is_plain_quantization, quantizers)):
        return None
    entry = site.entry._replace(activation=ACTIVATIONS["leaky_relu"])
    return replace(site, entry=entry, slope=None, params={"alpha": float(slope.flat[0])})


def as_standard(site: Site, y: str | None = None) -> Nodes:
    node = forms.standard_node(site.entry, site.inputs(site.entry.dtype), y or site.y, site.params)
    node.name = site.name
    return [node]


def as_custom(site: Site, y: str | None = None) -> Nodes:
    import_domain(site.scope.model.proto, DOMAIN, DOMAIN_VERSION)
    casts, inputs = _inputs_of_kernel(site)
    node = forms.custom_node(site.entry, inputs, [y or site.y], site.params)
    node.name = site.name
    return [*casts, node]


def _inputs_of_kernel(site: Site) -> tuple[Nodes, list[str]]:
    """The inputs with the slope in the computing type, and the Cast that this may need."""
    entry = site.entry
    inputs = site.inputs(entry.computing)
    if not isinstance(site.slope, str) or site.is_custom or entry.dtype == entry.computing:
        return [], inputs
    inputs[-1] = site.scope.fresh(site.slope)
    return [forms.cast(site.slope, inputs[-1], entry.computing)], inputs


def without_our_nodes(site: Site) -> Nodes:
    """ONNX's own operator where runtimes have it for the type, and otherwise the definition in primitives."""
    if site.entry.quantized:
        return _between_quantizers(site)
    if site.entry.dtype in ("float32", "float16") and not site.entry.backward:
        return in_float32(site, as_standard)
    casts, inputs = _inputs_of_kernel(site)
    names = dict(zip((*site.entry.inputs, *site.entry.outputs), (*inputs, *site.outputs), strict=True))
    nodes = forms.graph_nodes(site.entry, site.params)
    for node in nodes:
        names |= {name: site.scope.fresh(f"{site.y}_{name}") for name in node.output if name not in names}
        node.input[:], node.output[:] = [names[name] for name in node.input], [names[name] for name in node.output]
    return [*casts, *nodes]


def _between_quantizers(site: Site) -> Nodes:
    scope, params = site.scope, dict(site.params)

    def scale_and_zero_point(side: str) -> list[str]:
        scale, zero_point = params.pop(f"{side}_scale"), params.pop(f"{side}_zero_point")
        return [
            scope.add_constant(f"{site.y}_{side}_scale", np.array(scale, np.float32)),
            scope.add_constant(f"{site.y}_{side}_zero_point", np.array(zero_point, site.entry.dtype)),
        ]

    x, y = scope.fresh(site.x), scope.fresh(site.y)
    first = helper.make_node("DequantizeLinear", [site.x, *scale_and_zero_point("x")], [x])
    last = helper.make_node("QuantizeLinear", [y, *scale_and_zero_point("y")], [site.y])
    real = replace(site, entry=site.entry._replace(dtype="float32"), x=x, params=params)
    return [first, *as_standard(real, y), last]


def as_two_relus(site: Site, y: str | None = None) -> Nodes:
    x, slope = site.inputs(site.entry.dtype)
    return two_relus(x, slope, y or site.y, site.scope.fresh)


def two_relus(x: str, slope: str, y: str, fresh: Callable[[str], str]) -> Nodes:
    """float32 PReLU as Relu(x) + (−slope)·Relu(−x): the same values if the slope is finite, infinities included.

    Negating by a product of the slope's shape lets ONNX Runtime keep its blocked layout.
    """
    zeros, one, signs, negated, factor, positive, negative, product = (fresh(f"{y}_{at}") for at in range(8))
    return [
        helper.make_node("Sub", [slope, slope], [zeros]),
        forms.constant(one, np.array(1, np.float32)),
        helper.make_node("Sub", [zeros, one], [signs]),
        helper.make_node("Neg", [slope], [factor]),
        helper.make_node("Relu", [x], [positive]),
        helper.make_node("Mul", [x, signs], [negated]),
        helper.make_node("Relu", [negated], [negative]),
        helper.make_node("Mul", [negative, factor], [product]),
        helper.make_node("Add", [positive, product], [y]),
    ]


def in_float32(site: Site, rewrite: Callable[[Site, str | None], Nodes]) -> Nodes:
    """A float16 site between casts. ONNX Runtime runs its neighbours in float32 anyway, and then drops the casts."""
    if site.entry.dtype != "float16":
        return rewrite(site, None)
    scope = site.scope
    wide = replace(site, entry=site.entry._replace(dtype="float32"), x=scope.fresh(site.x))
    nodes, y = [forms.cast(site.x, wide.x, "float32")], scope.fresh(site.y)
    if isinstance(site.slope, str):
        wide.slope = scope.fresh(site.slope)
        nodes.append(forms.cast(site.slope, wide.slope, "float32"))
    return [*nodes, *rewrite(wide, y), forms.cast(y, site.y, "float16")]


def portable(site: Site, y: str | None = None) -> Nodes:
    """A custom node, whose function body is added to the model for when the library is not registered."""
    *nodes, node = as_custom(site, y)
    entry, proto = site.entry, site.scope.model.proto
    finite = site.has_finite_slope and entry.computing == "float32" and entry.dtype != "bfloat16"
    node.op_type = entry.operator_names[finite]
    if all((function.domain, function.name) != (DOMAIN, node.op_type) for function in proto.functions):
        proto.functions.append(forms.function(entry, node.op_type, _fastest_body(entry, finite), site.scope.opset))
    return [*nodes, node]


def _fastest_body(entry: Entry, finite: bool) -> Nodes:
    def activation(x: str, y: str) -> Nodes:
        return (
            two_relus(x, "slope", y, str) if finite else [forms.standard_node(entry, [x, *entry.inputs[1:]], y, None)]
        )

    if entry.dtype == "float32":
        return activation("x", "y")
    if not entry.quantized:
        return forms.graph_nodes(entry, None)
    nodes = [forms.attribute_value(f"{name}.value", name) for name in entry.params[:4]]
    nodes += [forms.cast(f"{side}_zero_point.value", f"{side}_zero_point.code", entry.dtype) for side in "xy"]
    return [
        *nodes,
        helper.make_node("DequantizeLinear", ["x", "x_scale.value", "x_zero_point.code"], ["x.real"]),
        *activation("x.real", "y.real"),
        helper.make_node("QuantizeLinear", ["y.real", "y_scale.value", "y_zero_point.code"], ["y"]),
    ]
