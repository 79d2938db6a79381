"""Chooses the form of each activation in a file. It must be no slower than before, with our library or without."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import helper

from onnx_act_kernels.formula import CONSTANT, INPUT

from ..definitions import broadcasting
from ..models import forms, regions, spellings
from ..models.forms import Nodes
from ..models.regions import Region
from ..models.scope import Scope, is_standard
from ..models.site import Site
from . import rewrites, savings, stock
from .decisions import Decision

FUSED_AFTER = ("Conv", "Gemm", "MatMul", "BatchNormalization", "Add", "Mul", "Identity")
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
CUSTOM = "now an onnx_act node"
FUSED = "now one onnx_act node, with the element-wise nodes around it"


class Choice(NamedTuple):
    nodes: Nodes | None
    """None if the site stays."""
    reason: str


def rewrite_sites(root: Scope, sites: list[Site], form: str) -> list[Decision]:
    fused = _fused_regions(root, sites, form)
    for region in fused:
        whole = region.as_site()
        whole.replace_with(rewrites.portable(whole))
    in_regions = {id(site) for region in fused for site in region.sites}
    decisions = []
    for site in sites:
        if id(site) in in_regions:
            decisions.append(Decision(site.label, site.entry.name, changed=True, reason=FUSED))
            continue
        nodes, reason = _choose(site, form)
        decisions.append(Decision(site.label, site.entry.name, changed=nodes is not None, reason=reason))
        if nodes:
            site.replace_with(nodes)
    return decisions


def _fused_regions(root: Scope, sites: list[Site], form: str) -> list[Region]:
    """Only in the main graph, since their functions are nested."""
    own = [site for site in sites if site.scope is root]
    usable = [site for site in own if site.entry.dtype == "float32" and _suits_custom_node(site, form)]
    grown = regions.grow(root, regions.parts_of(root, usable, left_alone=own)) if usable else []
    return savings.best(list(filter(_suits_file, grown)), savings.MOST_FUSED_KERNELS)


def _suits_file(region: Region) -> bool:
    scope, shape = region.scope, region.scope.type(region.y).shape
    if not region.sites or region.lone_site or region.estimated_size < savings.FEWEST_ELEMENTS:
        return False
    if shape is None or _is_feature_map(scope, region.y):  # ONNX Runtime fuses its sums into the convolutions
        return False
    if region.inputs.scalars and scope.opset < forms.ATTRIBUTE_VALUE_OPSET:
        return False
    # A file's node cannot fall back to broadcasting if one of two dynamic dimensions turns out to be 1.
    return all(scope.type(name).shape == shape for name in region.inputs.elements) and not region.as_site().doubt


def _is_feature_map(scope: Scope, name: str) -> bool:
    """It may then be in ONNX Runtime's blocked layout, which a custom node would end."""
    shape = scope.type(name).shape
    return "Conv" in scope.operators_in_model and (shape is None or len(shape) == 4)


def _is_nested(scope: Scope) -> bool:
    """ONNX Runtime gives a function's values the same names in nested subgraphs, and can then mix them up."""
    return scope.parent is not None and scope.parent.parent is not None


def _suits_custom_node(site: Site, form: str) -> bool:
    activation, opset = site.entry.activation, site.scope.opset
    if form != "custom" or site.is_custom or site.doubt or _is_nested(site.scope):
        return False
    if not spellings.can_write(activation, opset) or _is_fused_by_runtime(site):
        return False
    computes_with_attributes = site.params and not forms.has_operator(activation, opset)
    return opset >= forms.ATTRIBUTE_VALUE_OPSET or not computes_with_attributes


def _is_fused_by_runtime(site: Site) -> bool:
    """Or whether it keeps its layout through the activation."""
    habits, producer = stock.habits(site), site.scope.producers.get(site.x)
    if habits.always_fused or rewrites.as_leaky_relu(site):
        return True
    if _is_feature_map(site.scope, site.x):
        return habits.fused_after_convolution or habits.stays_blocked
    return habits.fused_after_convolution and is_standard(producer, *FUSED_AFTER)


def _choose(site: Site, form: str) -> Choice:
    if site.is_custom:
        return Choice(None, "already an onnx_act node")
    if stock.lacks_kernel(site):
        if form == "standard" or site.doubt or _is_nested(site.scope):
            return Choice(rewrites.without_our_nodes(site), "now spelled out, as ONNX Runtime lacks this type")
        return Choice(rewrites.portable(site), "now an onnx_act node, as ONNX Runtime lacks this type")
    if site.doubt:
        return Choice(None, site.doubt)
    if site.entry.quantized:
        return _quantized(site, form)
    if site.entry.dtype not in ("float32", "float16"):
        return Choice(None, "in this type, no other form is as fast without our library")
    if simpler := rewrites.as_leaky_relu(site):
        return Choice(rewrites.anew(simpler), "now LeakyRelu, as all its slopes are equal")
    if _suits_custom_node(site, form):
        return Choice(rewrites.in_float32(site, rewrites.portable), CUSTOM)
    return _in_standard_operators(site)


def _in_standard_operators(site: Site) -> Choice:
    activation, habits = site.entry.activation, stock.habits(site)
    if habits.faster_as_relus:
        if not site.has_finite_operands:
            return Choice(None, "its slope is not a finite constant, so a rewrite would not be exact")
        if site.nodes[-1].op_type in ("Add", "Sub"):
            return Choice(None, "already two Relus")
        return Choice(rewrites.in_float32(site, rewrites.as_two_relus), "now two Relus")
    if spellings.can_write(activation, site.scope.opset) and _gains_from_spelling(site):
        return Choice(rewrites.anew(site), "now spelled as runtimes run it fastest")
    if _is_fused_by_runtime(site):
        return Choice(None, "ONNX Runtime fuses it, or keeps its layout through it")
    return Choice(None, "no exact standard form is faster")


def _gains_from_spelling(site: Site) -> bool:
    activation, op_types = site.entry.activation, [node.op_type for node in site.nodes]
    if activation.name in spellings.SPELLED_IN_EVERY_OPSET:
        return "Exp" not in op_types or "Log" in op_types
    if stock.habits(site).stays_blocked:  # ONNX Runtime knows each exporter's spelling of these
        return False
    steps = spellings.in_operators(activation, site.scope.opset).steps
    operations = [step for step in steps if step.op not in (INPUT, CONSTANT)]
    return len(operations) < len(op_types) - op_types.count("Cast")


def _quantized(site: Site, form: str) -> Choice:
    scope, shape = site.scope, site.scope.type(site.x).shape
    if form == "standard":
        return Choice(None, "already one of ONNX Runtime's quantised operators")
    if _is_nested(scope):
        return Choice(None, "a function body is not safe in a nested subgraph")
    if stock.habits(site).always_fused and site.params["y_zero_point"] == np.iinfo(site.entry.dtype).min:
        return Choice(None, "ONNX Runtime folds it into the quantisation")
    neighbours = [scope.producers.get(site.x), *scope.consumers[site.y]]
    neighbours += [scope.producers.get(node.input[0]) for node in neighbours[:1] if node and node.input]
    neighbours += [later for node in scope.consumers[site.y] for later in scope.consumers[node.output[0]]]
    if shape is None or len(shape) != 4 or not any(is_standard(node, "Conv", "QLinearConv") for node in neighbours):
        return Choice(rewrites.portable(site), "now one quantised onnx_act node")
    # ONNX Runtime runs quantised convolutions channels last. These transposes cancel the ones that it adds for that.
    last, y = replace(site, x=scope.fresh(site.x), operands={}), scope.fresh(site.y)
    for role, value in site.constants.items():
        last.operands[role] = value.reshape(broadcasting.aligned_shape(role, value.shape, shape)).transpose(
            CHANNELS_LAST
        )
    nodes = [helper.make_node("Transpose", [site.x], [last.x], perm=CHANNELS_LAST), *rewrites.portable(last, y)]
    nodes.append(helper.make_node("Transpose", [y], [site.y], perm=CHANNELS_FIRST))
    return Choice(nodes, "now one quantised onnx_act node, channels last")
