"""What a site can be replaced with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import helper

from .. import forms
from ..catalogue import ACTIVATIONS, DOMAIN, DOMAIN_VERSION, Entry
from ..forms import Nodes
from ..models.scope import import_domain
from ..models.sites import Site


def lacks_stock_kernel(site: Site) -> bool:
    """ONNX Runtime has none for bfloat16, and in float64 only Relu."""
    entry = site.entry
    return not site.is_custom and (
        entry.dtype == "bfloat16" or (entry.dtype == "float64" and entry.activation.name != "relu")
    )


def as_leaky_relu(site: Site) -> Site | None:
    """A PReLU whose slopes are all equal, which ONNX Runtime can then fuse into a convolution."""
    slope = site.slope
    if (
        not isinstance(slope, np.ndarray)
        or not site.has_finite_slope
        or not slope.size
        or (slope != slope.flat[0]).any()
    ):
        return None
    entry = site.entry._replace(activation=ACTIVATIONS["leaky_relu"])
    return replace(site, entry=entry, slope=None, params={"alpha": float(slope.flat[0])})


def as_standard(site: Site, y: str | None = None) -> Nodes:
    node = forms.standard_node(site.entry, site.inputs(site.entry.dtype), y or site.y, site.params)
    node.name = site.name
    return [node]


def as_custom(site: Site, y: str | None = None) -> Nodes:
    entry, nodes = site.entry, []
    import_domain(site.scope.model.proto, DOMAIN, DOMAIN_VERSION)
    inputs = site.inputs(entry.computing)
    if isinstance(site.slope, str) and not site.is_custom and entry.dtype != entry.computing:
        inputs[-1] = site.scope.fresh(site.slope)
        nodes.append(forms.cast(site.slope, inputs[-1], entry.computing))
    node = forms.custom_node(entry, inputs, [y or site.y], site.params)
    node.name = site.name
    return [*nodes, node]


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
