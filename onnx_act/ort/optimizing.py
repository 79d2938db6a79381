"""Rewrites a model into a faster file that suits any machine."""

from dataclasses import replace

import numpy as np
import onnx

from onnx_act_kernels.errors import InputError

from ..models import finder, forms
from ..models.loading import Model, Source, open_model
from ..models.scope import Scope, is_standard
from ..models.site import Site
from . import choosing, compatibility, declared_shapes, folding, padding, portability, reshaping, rewrites, runtime
from .decisions import Decision

FORMS = ("standard", "custom")
FOLDED = "the scales and shifts around it are now in the weights beside it"
PADDED = "its channels are now a multiple of 4, which convolutions run faster"


def optimize(model: Source, form: str = "custom") -> onnx.ModelProto:
    """A faster model with the same inputs, outputs and meaning. The one passed in is not changed.

    The `custom` form loads in stock ONNX Runtime, and is faster still with `get_library_path(model)` registered.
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
    decisions = _rewrite_graph(portability.upgraded_if_needed(Scope.of(model)), form)
    if not any(decision.changed for decision in decisions):
        model.proto = loadable
    elif (refusal := _refusal(model)) and not _refusal(replace(model, proto=loadable)):
        model.proto = loadable
        return [decision._replace(changed=False, reason=refusal) for decision in decisions]
    return decisions


def _rewrite_graph(root: Scope, form: str) -> list[Decision]:
    model, sites = root.model, finder.find(root, quantized=False)
    if reason := _reason_to_leave_all(sites):
        return [Decision(site.label, site.entry.name, changed=False, reason=reason) for site in sites]
    is_stale = declared_shapes.are_stale(root) or declared_shapes.cannot_be_checked(root)
    if reshaping.remove_idle_reshapes(root):
        root = _committed(root)
    earlier_changes: dict[str, str] = {}
    for prepare, reason in ((folding.fold_into_weights, FOLDED), (_pad_channels, PADDED)):
        if changed := prepare(root, [site for site in finder.find(root, quantized=False) if not site.doubt]):
            earlier_changes |= {site.label: reason for site in changed}
            root = _committed(root)
    quantized = form == "custom" and root.opset >= forms.GRAPH_OPSET
    if quantized and any(site.entry.dtype == "int8" and not site.is_custom for site in finder.find(root)):
        _make_codes_unsigned(root)
        root = _committed(root)
    decisions = choosing.rewrite_sites(root, finder.find(root, quantized), form)
    compatibility.require_ir_version(model.proto, forms.FUNCTIONS_IR_VERSION if model.proto.functions else 4)
    root.commit()
    if is_stale:
        declared_shapes.isolate(Scope.without_shapes(model))
    for at, decision in enumerate(decisions):
        if not decision.changed and decision.node in earlier_changes:
            decisions[at] = decision._replace(changed=True, reason=earlier_changes[decision.node])
    return decisions


def _committed(root: Scope) -> Scope:
    compatibility.require_ir_version(root.model.proto, 4)
    root.commit()
    return Scope.of(root.model)


def _reason_to_leave_all(sites: list[Site]) -> str | None:
    """ONNX Runtime plans as if an activation kept x's shape. Where one does not, any other graph may fail to run."""
    illegal = [site for site in sites if site.illegal_broadcast]
    for site in illegal:
        if not site.stock_may_broadcast:
            site.check_broadcasts()
    if not illegal:
        return None
    return f"the {illegal[0].illegal_broadcast} of {illegal[0].label!r} enlarges its input, which ONNX forbids"


def _pad_channels(root: Scope, sites: list[Site]) -> list[Site]:
    widened = padding.pad_channels(root, [site for site in sites if site.entry.dtype in ("float32", "float16")])
    for site in widened:
        site.replace_with(rewrites.anew(site))
    return widened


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
