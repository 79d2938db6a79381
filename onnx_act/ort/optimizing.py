"""Rewrites a model into a faster file that suits any machine."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from onnx_act_kernels.errors import InputError

from ..definitions import broadcasting
from ..models import forms
from ..models.forms import Nodes
from ..models.loading import Model, Source, open_model
from ..models.scope import Scope, is_standard
from ..models.site import Site
from . import compatibility, declared_shapes, portability, rewrites, runtime, stock
from .decisions import Decision

FORMS = ("standard", "custom")
FUSED_AFTER = ("Conv", "Gemm", "MatMul", "BatchNormalization", "Add", "Mul", "Sum", "Concat", "MaxPool", "AveragePool")
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def optimize(model: Source, form: str = "custom") -> onnx.ModelProto:
    """A faster model with the same inputs, outputs and meaning. The one passed in is not changed.

    The `custom` form loads in stock ONNX Runtime, and is faster still with `get_library_path()` registered.
    The `standard` form holds standard operators only.
    """
    opened = open_model(model)
    rewrite(opened, form)
    return opened.self_contained()


def rewrite(model: Model, form: str) -> list[Decision]:
    """In place. Says what was done with each activation, and why."""
    if form not in FORMS:
        raise InputError(f"unknown form {form!r}; choose from {', '.join(FORMS)}")
    compatibility.make_loadable(model)
    if form == "standard":
        portability.remove_our_nodes(model)
    loadable = model.copy().proto
    compatibility.inline_functions(model)
    root, decisions = portability.upgraded_if_needed(Scope.of(model)), []
    quantized = form == "custom" and root.opset >= forms.GRAPH_OPSET
    if quantized and any(site.entry.dtype == "int8" and not site.is_custom for site in stock.replaceable_sites(root)):
        _make_codes_unsigned(root)
        root = Scope.of(model)
    found = stock.replaceable_sites(root, quantized)
    illegal = [site for site in found if site.illegal_broadcast]
    for site in illegal:
        if not site.stock_may_broadcast:
            site.check_broadcasts()
    for site in found:
        if illegal:  # ONNX Runtime plans as if that node kept x's shape, so any other graph may fail to run
            nodes, reason = (
                None,
                f"the {illegal[0].illegal_broadcast} of {illegal[0].label!r} enlarges its input, which ONNX forbids",
            )
        else:
            nodes, reason = _decide(site, form)
        decisions.append(Decision(site.label, site.entry.name, nodes is not None, reason))
        if nodes:
            site.replace_with(nodes)
    if not any(decision.changed for decision in decisions):
        model.proto = loadable
        return decisions
    compatibility.require_ir_version(model.proto, forms.FUNCTIONS_IR_VERSION if model.proto.functions else 4)
    is_stale = declared_shapes.are_stale(root) or declared_shapes.cannot_be_checked(root)
    root.commit()
    if is_stale:
        declared_shapes.isolate(Scope.without_shapes(model))
    if (refusal := _refusal(model)) and not _refusal(replace(model, proto=loadable)):
        model.proto = loadable
        return [decision._replace(changed=False, reason=refusal) for decision in decisions]
    return decisions


def _refusal(model: Model) -> str | None:
    """Why ONNX Runtime cannot load it. Its optimisers have faults that one graph escapes and an equal one does not."""
    try:
        runtime.session(model.proto.SerializeToString(), runtime.options(threads=1), folder=model.folder)
    except InputError as error:
        return f"with the rewrite, {error}"
    return None


def _make_codes_unsigned(root: Scope) -> None:
    """Shift each int8 QuantizeLinear and its DequantizeLinears by 128, which changes no value.

    On x86, ONNX Runtime must do this before it can fuse a convolution, and cannot once our node sits between them.
    """
    for scope in root.walk():
        for node in (node for node in scope.nodes if is_standard(node, "QuantizeLinear")):
            codes, readers = node.output[0], scope.consumers[node.output[0]]
            private = codes not in scope.outputs and all(is_standard(reader, "DequantizeLinear") for reader in readers)
            ends = [node, *readers]
            zeros = [scope.constant(end.input[2]) if len(end.input) == 3 else None for end in ends]
            signed = [zero for zero in zeros if zero is not None and zero.dtype == np.int8 and zero.size == 1]
            typed = any(attribute.name == "output_dtype" for attribute in node.attribute)
            if private and len(signed) == len(ends) and not typed and scope.constant(node.input[0]) is None:
                node.output[0] = scope.fresh(codes)
                for end, zero in zip(ends, signed, strict=True):
                    end.input[2] = scope.add_constant(end.input[2], zero.view(np.uint8) ^ np.uint8(128))
                for reader in readers:
                    reader.input[0] = node.output[0]
    compatibility.require_ir_version(root.model.proto, 4)
    root.commit()


def _decide(site: Site, form: str) -> tuple[Nodes | None, str]:
    scope, habits = site.scope, stock.habits(site)
    if site.is_custom:
        return None, "already an onnx_act node"
    if scope.parent and scope.parent.parent:
        # ONNX Runtime gives a function's values the same names in nested subgraphs, and can then mix them up.
        if site.entry.quantized:
            return None, "a function body is not safe in a nested subgraph"
        form = "standard"
    if stock.lacks_kernel(site):
        if form == "standard" or site.doubt:
            return rewrites.without_our_nodes(site), "now spelled out, as ONNX Runtime lacks this type"
        return rewrites.portable(site), "now an onnx_act node, as ONNX Runtime lacks this type"
    if site.doubt:
        return None, site.doubt
    if site.entry.quantized:
        return _quantized(site) if form == "custom" else (None, "already one of ONNX Runtime's quantised operators")
    fuses = is_standard(scope.producers.get(site.x), *FUSED_AFTER)
    if simpler := rewrites.as_leaky_relu(site):
        return rewrites.in_float32(simpler, rewrites.as_standard), "now LeakyRelu, as all its slopes are equal"
    if habits.always_fused or (habits.fused_after_convolution and fuses):
        return None, "ONNX Runtime fuses it, or keeps its layout through it"
    if form == "custom":
        return rewrites.in_float32(site, rewrites.portable), "now an onnx_act node"
    if not habits.faster_as_relus:
        return None, "no exact standard form is faster"
    if not site.has_finite_operands:
        return None, "its slope is not a finite constant, so a rewrite would not be exact"
    if site.nodes[-1].op_type in ("Add", "Sub"):
        return None, "already two Relus"
    return rewrites.in_float32(site, rewrites.as_two_relus), "now two Relus"


def _quantized(site: Site) -> tuple[Nodes | None, str]:
    scope, shape = site.scope, site.scope.type(site.x).shape
    if stock.habits(site).always_fused and site.params["y_zero_point"] == np.iinfo(site.entry.dtype).min:
        return None, "ONNX Runtime folds it into the quantisation"
    neighbours = [scope.producers.get(site.x), *scope.consumers[site.y]]
    neighbours += [scope.producers.get(node.input[0]) for node in neighbours[:1] if node and node.input]
    neighbours += [later for node in scope.consumers[site.y] for later in scope.consumers[node.output[0]]]
    if shape is None or len(shape) != 4 or not any(is_standard(node, "Conv", "QLinearConv") for node in neighbours):
        return rewrites.portable(site), "now one quantised onnx_act node"
    # ONNX Runtime runs quantised convolutions channels last. These transposes cancel the ones that it adds for that.
    last, y = replace(site, x=scope.fresh(site.x), operands={}), scope.fresh(site.y)
    for role, value in site.constants.items():
        last.operands[role] = value.reshape(broadcasting.aligned_shape(role, value.shape, shape)).transpose(
            CHANNELS_LAST
        )
    nodes = [helper.make_node("Transpose", [site.x], [last.x], perm=CHANNELS_LAST), *rewrites.portable(last, y)]
    nodes.append(helper.make_node("Transpose", [y], [site.y], perm=CHANNELS_FIRST))
    return nodes, "now one quantised onnx_act node, channels last"
