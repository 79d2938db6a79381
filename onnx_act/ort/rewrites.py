"""What a site can be replaced with."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import helper

from ..definitions.activation import DOMAIN, DOMAIN_VERSION, Entry
from ..definitions.catalogue import ACTIVATIONS
from ..models import forms, spellings
from ..models.finder import LEAKY_RELU, PRELU, is_plain_quantization
from ..models.forms import Nodes
from ..models.scope import Scope, import_domain, is_standard
from ..models.site import Site, main_node


def as_leaky_relu(site: Site) -> Site | None:
    """A PReLU whose slopes are all equal, which ONNX Runtime can then fuse into a convolution."""
    slope = site.constants.get("slope") if site.entry.activation is PRELU and not site.entry.backward else None
    if slope is None or not site.has_finite_operands or not slope.size or (slope != slope.flat[0]).any():
        return None
    # ONNX Runtime would fuse a LeakyRelu with these too, and ignore their attributes.
    neighbours = (site.scope.producers.get(site.x), *site.scope.consumers[site.y])
    quantizers = [node for node in neighbours if node and is_standard(node, "QuantizeLinear", "DequantizeLinear")]
    if not all(map(is_plain_quantization, quantizers)):
        return None
    entry = site.entry._replace(activation=LEAKY_RELU)
    return replace(site, entry=entry, operands={}, params={"alpha": float(slope.flat[0])})


def as_standard(site: Site, y: str | None = None) -> Nodes:
    """ONNX's own operator, or the spelling that runtimes know, for a float32 site that `spellings.can_write`."""
    entry = site.entry
    formula = spellings.in_operators(entry.activation, site.scope.opset)
    nodes = forms.formula_nodes(entry, formula, site.params)
    main_node(nodes).name = site.name
    return _in_graph(site, nodes, site.inputs(entry.dtype), [y or site.y])


def anew(site: Site) -> Nodes:
    """For a site whose constants have changed: our node if it was one, and otherwise standard operators."""
    return as_custom(site) if site.is_custom else in_float32(site, as_standard)


def _in_graph(site: Site, nodes: Nodes, inputs: list[str], outputs: list[str]) -> Nodes:
    """Nodes between the entry's own names, renamed for the site's graph."""
    names = dict(zip((*site.entry.inputs, *site.entry.outputs), (*inputs, *outputs), strict=True))
    inner = [name for node in nodes for name in node.output if name not in names]
    return forms.renamed(nodes, names | {name: site.scope.fresh(f"{site.y}_{name}") for name in inner})


def as_custom(site: Site, y: str | None = None) -> Nodes:
    import_domain(site.scope.model.proto, DOMAIN, DOMAIN_VERSION)
    casts, inputs = _inputs_of_kernel(site)
    node = forms.custom_node(site.entry, inputs, [y or site.y], site.params)
    node.name = site.name
    return [*casts, node]


def _inputs_of_kernel(site: Site) -> tuple[Nodes, list[str]]:
    """The casts that bring the broadcast inputs to the computing type, and all of the inputs."""
    entry, casts = site.entry, []
    inputs = dict(zip(entry.inputs, site.inputs(entry.computing), strict=True))
    for role, name in site.free_broadcasts.items():
        if site.type_of(role) != entry.computing:
            inputs[role] = site.scope.fresh(name)
            casts.append(forms.cast(name, inputs[role], entry.computing))
    return casts, list(inputs.values())


def without_our_nodes(site: Site) -> Nodes:
    """As runtimes know the activation, if they do for the type, and otherwise as its definition in primitives."""
    entry = site.entry
    if entry.quantized:
        return _between_quantizers(site)
    if entry.dtype in ("float32", "float16") and not entry.backward and _has_standard_form(site):
        return in_float32(site, as_standard)
    casts, inputs = _inputs_of_kernel(site)
    nodes = forms.graph_nodes(entry, site.params, operators_of=site.scope.opset)
    return [*casts, *_in_graph(site, nodes, inputs, site.outputs)]


def _has_standard_form(site: Site) -> bool:
    if site.entry.activation is ACTIVATIONS["snake"]:  # its spelling divides by alpha
        return "alpha" in site.constants and bool(site.constants["alpha"].all())
    return spellings.can_write(site.entry.activation, site.scope.opset)


def _between_quantizers(site: Site) -> Nodes:
    scope, params = site.scope, dict(site.params)

    def scale_and_zero_point(side: str) -> list[str]:
        scale, zero_point = params.pop(f"{side}_scale"), params.pop(f"{side}_zero_point")
        return [
            scope.add_constant(f"{site.y}_{side}_scale", np.array(scale, np.float32)),
            scope.add_constant(f"{site.y}_{side}_zero_point", np.array(zero_point, site.entry.dtype)),
        ]

    codes = {role: site.free_inputs[role] for role in site.entry.signature.elements}
    real = {role: scope.fresh(name) for role, name in codes.items()}
    first = [
        helper.make_node("DequantizeLinear", [codes[role], *scale_and_zero_point(role)], [real[role]]) for role in codes
    ]
    last = helper.make_node("QuantizeLinear", [scope.fresh(site.y), *scale_and_zero_point("y")], [site.y])
    x = real.pop("x")
    inner = replace(site, entry=site.entry._replace(dtype="float32"), x=x, params=params, operands=site.operands | real)
    return [*first, *forms.renamed(without_our_nodes(inner), {site.y: last.input[0]}), last]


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
    narrow = {role: name for role, name in site.free_inputs.items() if site.type_of(role) == "float16"}
    names, y = {role: scope.fresh(name) for role, name in narrow.items()}, scope.fresh(site.y)
    casts = [forms.cast(narrow[role], name, "float32") for role, name in names.items()]
    x = names.pop("x")
    wide = replace(site, entry=site.entry._replace(dtype="float32"), x=x, operands=site.operands | names)
    return [*casts, *rewrite(wide, y), forms.cast(y, site.y, "float16")]


def portable(site: Site, y: str | None = None) -> Nodes:
    """A custom node, whose function body is added to the model for when the library is not registered."""
    *nodes, node = as_custom(site, y)
    entry = site.entry
    finite = entry.activation.has_finite_form and site.has_finite_operands
    finite = finite and entry.computing == "float32" and entry.dtype != "bfloat16"
    if finite:
        node.op_type = entry.finite_op_type
    _add_function(site.scope, entry, node.op_type)
    return [*nodes, node]


def _add_function(scope: Scope, entry: Entry, op_type: str) -> None:
    functions = scope.model.proto.functions
    if any((function.domain, function.name) == (DOMAIN, op_type) for function in functions):
        return
    if (graph := entry.activation.user_graph) and entry.activation.is_fused_region:
        # Its activations are our nodes, so that a library with only the catalogue still runs them.
        called = sorted({step.op for step in graph.formula.steps} & ACTIVATIONS.keys())
        for inner in (entry._replace(activation=ACTIVATIONS[name]) for name in called):
            _add_function(scope, inner, inner.op_type)
        body = forms.formula_nodes(entry, graph.formula, forms.from_attributes(entry), as_our_nodes=called)
    else:
        body = _fastest_body(entry, scope.opset, finite=op_type == entry.finite_op_type)
    functions.append(forms.function(entry, op_type, body, scope.opset))


def _fastest_body(entry: Entry, opset: int, finite: bool) -> Nodes:
    attributes = forms.from_attributes(entry)
    if entry.dtype != "float32" and not entry.quantized:
        return forms.graph_nodes(entry, attributes)
    if finite:
        real = two_relus("x", entry.inputs[1], "y", fresh=str)
    else:
        formula = spellings.in_operators(entry.activation, opset)
        real = forms.formula_nodes(entry._replace(dtype="float32"), formula, attributes)
    if not entry.quantized:
        return real
    nodes = [forms.attribute_value(f"{name}.value", name) for name in entry.signature.quantization()]
    nodes += [forms.cast(f"{side}_zero_point.value", f"{side}_zero_point.code", entry.dtype) for side in "xy"]
    return [
        *nodes,
        helper.make_node("DequantizeLinear", ["x", "x_scale.value", "x_zero_point.code"], ["x.real"]),
        *forms.renamed(real, {"x": "x.real", "y": "y.real"}),
        helper.make_node("QuantizeLinear", ["y.real", "y_scale.value", "y_zero_point.code"], ["y"]),
    ]
