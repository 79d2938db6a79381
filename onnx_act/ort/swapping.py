"""The session's two passes over a model: one before ONNX Runtime optimises it, and one after."""

from dataclasses import replace

import onnx

from ..models import sites
from ..models.loading import Model
from ..models.scope import Scope, attributes, is_standard
from ..models.sites import Site
from . import blocked, compatibility, padding, rewrites


class Swap:
    """Making one leaves each activation as a single node: a standard float32 operator if it can be, else ours."""

    def __init__(self, model: Model, enabled: bool) -> None:
        self.changed_model = enabled and compatibility.inline_functions(model)
        root = Scope.of(model)
        found = sites.find(root, quantized=False)  # also when not enabled, for it refuses illegal slopes
        candidates = [site for site in found if enabled and _may_gain(site)]
        quantized_relu = enabled and any(site.entry.quantized for site in sites.find(root)) if not candidates else False
        self.has_candidates = bool(candidates) or quantized_relu
        self._types = root.values
        recognised = {id(node) for site in found for node in site.nodes}
        activations = (node for scope in root.walk() for node in scope.nodes if is_standard(node, *sites.STANDARD))
        self._all_recognised = all(id(node) in recognised for node in activations)

        blocks = bool(candidates) and blocked.block_size() > 1
        widened = {id(site) for site in padding.pad_channels(root, candidates)} if blocks else set()
        edits = [(site, nodes) for site in candidates if (nodes := _single_node(site, id(site) in widened))]
        for site, nodes in edits:
            site.replace_with(nodes)
        if edits:
            compatibility.require_ir_version(model.proto, 4)
            root.commit()
            self.changed_model = True

    def finish(self, optimized: Model) -> int:
        """Swap in our operators, and say how many."""
        root = Scope.of(optimized, infer=False)
        # ONNX Runtime saves few types, and ONNX cannot infer past its operators.
        # But a value that kept its name kept its type.
        root.values = self._types | root.values
        root.only_float_type = "float32" if self._all_recognised else None
        found = [_absorb_casts(site) for site in sites.find(root) if _may_gain(site)]
        for scope in root.walk():
            blocked.swap_in(scope, found)
        compatibility.require_ir_version(optimized.proto, 4)
        root.commit()
        return len(found)


def _may_gain(site: Site) -> bool:
    """A float Relu is nearly always fused, and when it is not, it already keeps the layout."""
    plain_relu = site.entry.activation.name == "relu" and not site.entry.quantized and not site.is_custom
    return not site.dy and (not plain_relu or rewrites.lacks_stock_kernel(site))


def _single_node(site: Site, widened: bool) -> list[onnx.NodeProto] | None:
    if site.is_custom or site.entry.quantized:
        return rewrites.as_custom(site) if widened else None
    if rewrites.lacks_stock_kernel(site):
        return rewrites.as_custom(site)
    if site.entry.activation.exponential and len(site.scope.type(site.x).shape or ()) == 2:
        return rewrites.in_float32(site, rewrites.as_custom)  # or it would be fused into a Gemm, and be as slow there
    simpler = rewrites.as_leaky_relu(site)
    if simpler or widened or site.is_spelled_out or site.entry.dtype == "float16":
        return rewrites.in_float32(simpler or site, rewrites.as_standard)
    return None


def _absorb_casts(site: Site) -> Site:
    """Where ONNX Runtime has left both casts around a float16 activation, our float16 kernel does all three."""
    scope = site.scope
    before, after = scope.producers.get(site.x), scope.sole_consumer(site.y)
    if not (before and after and is_standard(before, "Cast") and is_standard(after, "Cast")) or isinstance(
        site.slope, str
    ):
        return site
    types = site.entry.dtype, scope.type(before.input[0]).dtype, attributes(after)["to"]
    if types != ("float32", "float16", onnx.TensorProto.FLOAT16):
        return site
    return replace(
        site, entry=site.entry._replace(dtype="float16"), nodes=[before, *site.nodes, after], x=before.input[0]
    )
