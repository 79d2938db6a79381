"""The session's two passes over a model: one before ONNX Runtime optimises it, and one after."""

from dataclasses import replace

import onnx

from ..definitions import operators
from ..models import finder, names
from ..models.loading import Model, sort_nodes
from ..models.scope import Node, Scope, attributes, is_standard
from ..models.site import Site
from . import blocked, compatibility, declared_shapes, padding, rewrites, stock
from .decisions import Decision

FUSED = "ONNX Runtime fused it into a neighbour, or removed it"


class Swap:
    """Finds a model's activations. `prepare` is the first pass, and `finish` the second."""

    def __init__(self, model: Model) -> None:
        self.model, self._root = model, Scope.of(model)
        self._sites = stock.replaceable_sites(self._root, quantized=False)
        self._custom_entries = finder.custom_entries(model.proto)
        self._candidates = [site for site in self._sites if not _reason_to_leave(site)]
        recognised = {id(node) for site in self._sites for node in site.nodes}
        self._unrecognised = [
            node
            for scope in self._root.walk()
            for node in scope.nodes
            if is_standard(node, *stock.REPLACED) and id(node) not in recognised
        ]
        self._unswapped = [*map(_unswapped, self._sites), *map(_unrecognised, self._unrecognised)]
        self._tracked: dict[str, Decision] = {}
        """By the name of the node that ONNX Runtime is given, what is said of it unless the second pass swaps it."""
        self._proven: set[str] = set()
        self.may_change_shapes = False
        """Whether ONNX Runtime may infer other shapes from the prepared model than from the caller's."""
        self.has_doubtful_broadcast = any(site.broadcast_shapes and site.doubt for site in self._sites)

    @property
    def may_gain(self) -> bool:
        if self._candidates:
            return True
        # A Relu between quantisers, and ONNX Runtime's own quantised LeakyRelu, become sites only in the second pass.
        if self._root.operators_in_model.isdisjoint(("QuantizeLinear", "QLinearLeakyRelu")):
            return False
        return any(site.entry.quantized and not site.doubt for site in stock.replaceable_sites(self._root))

    @property
    def adds_casts_to_broadcasts(self) -> bool:
        return any(site.free_broadcasts and site.entry.dtype == "bfloat16" for site in self._candidates)

    def decisions_to_leave(self, reason: str | None = None) -> list[Decision]:
        """For when no activation is swapped: all for this reason, or each for its own."""
        return [each._replace(reason=reason or each.reason) for each in self._unswapped]

    def prepare(self) -> None:
        """Leave each activation as one node with a name of its own: a standard float32 operator if it can be."""
        root = self._root
        is_restructured = self.model.edited  # its functions are expanded, or its opset has changed
        self._name_activations()
        if self.model.overridden:
            # ONNX Runtime folds the file's values, and not the options'. So it must fold just what it would without us.
            edits = [(site, rewrites.as_custom(site)) for site in self._candidates if stock.lacks_kernel(site)]
        else:
            padded = padding.pad_channels(root, self._candidates) if blocked.block_size() > 1 else []
            widened = {id(site) for site in padded}
            edits = [(site, nodes) for site in self._candidates if (nodes := _single_node(site, id(site) in widened))]
        # A graph that only has new node names is optimised as stock would, so stale shapes do it no more harm.
        is_stale = bool(edits or is_restructured) and declared_shapes.are_stale(root)
        for site, nodes in edits:
            site.replace_with(nodes)
        if edits:
            compatibility.require_ir_version(self.model.proto, 4)
            root.commit()
            self.model.edited = True
        self.may_change_shapes = is_stale or is_restructured
        if is_stale:
            declared_shapes.forget_all(self.model.proto.graph)

    def _name_activations(self) -> None:
        """ONNX Runtime keeps a node's name, which is how the second pass knows it again."""
        nodes = [*(site.named_node for site in self._sites), *self._unrecognised]
        for node, decision in zip(nodes, self._unswapped, strict=True):
            if not node.name or node.name in self._tracked:
                node.name = self._root.fresh(f"{node.op_type}_{node.output[0]}")
                self.model.edited = True
            self._tracked[node.name] = decision
        self._proven = {site.name for site in self._sites if not site.doubt}

    def finish(self, optimized: Model) -> list[Decision]:
        """Swap our operators in for the activations that ONNX Runtime has left."""
        if self._root.children:  # ONNX Runtime saves subgraphs in ways that it will not load
            names.remove_shadowing(optimized.proto.graph)
            sort_nodes(optimized)
        root = Scope.without_shapes(optimized)
        # ONNX cannot infer past ONNX Runtime's operators. But a value that kept its name kept its type and shape.
        root.values |= {name: value for name, value in self._root.values.items() if value.type.tensor_type.elem_type}
        root.only_float_type = self._type_of_standard_activations()
        sites = stock.replaceable_sites(root, custom=self._custom_entries)
        found = [_absorb_casts(site) for site in sites if self._is_safe(site) and _may_gain(site)]
        decisions = dict(self._tracked)
        for site in found:
            known = next((node.name for node in site.nodes if node.name in decisions), None)
            label = decisions[known].node if known else site.label
            decisions[known or site.y] = Decision(label, site.entry.name, changed=True, reason="runs on our kernel")
        forward_sites = [site for site in found if not site.entry.backward]  # gradients are our nodes already
        for scope in root.walk():
            blocked.swap_in(scope, forward_sites)
        compatibility.require_ir_version(optimized.proto, 4)
        root.commit()
        declared_shapes.forget_all(optimized.proto.graph)
        declared_shapes.separate_input_dimensions(optimized.proto.graph)
        return list(decisions.values())

    def _is_safe(self, site: Site) -> bool:
        """What the first pass proved of a node still holds, though its shapes may be unknown by now."""
        if site.name in self._proven and not site.is_spelled_out:
            return True
        return not site.doubt

    def _type_of_standard_activations(self) -> str | None:
        """For those in the optimised graph whose type is not saved."""
        if self._unrecognised:
            return None
        if self.model.overridden and any(site.entry.dtype == "float16" for site in self._sites):
            return None
        return "float32"


def _unswapped(site: Site) -> Decision:
    return Decision(site.label, site.entry.name, changed=False, reason=_reason_to_leave(site) or FUSED)


def _unrecognised(node: Node) -> Decision:
    reason = "its type is unknown or has no kernel, or it has an attribute that we do not model"
    activation = operators.activation_of(node)
    name = activation.name if activation else node.op_type
    return Decision(node.name or node.output[0], name, changed=False, reason=reason)


def _reason_to_leave(site: Site) -> str | None:
    if site.doubt:
        return site.doubt
    return None if _may_gain(site) else "ONNX Runtime fuses a Relu, or keeps its layout through it"


def _may_gain(site: Site) -> bool:
    is_fused = stock.habits(site).always_fused and not site.entry.quantized and not site.is_custom
    return not is_fused or stock.lacks_kernel(site)


def _single_node(site: Site, widened: bool) -> list[onnx.NodeProto] | None:
    if site.is_custom or site.entry.quantized:
        return rewrites.as_custom(site) if widened else None
    if stock.lacks_kernel(site):
        return rewrites.as_custom(site)
    if stock.habits(site).slow_when_fused_with_gemm and len(site.scope.type(site.x).shape or ()) == 2:
        return rewrites.in_float32(site, rewrites.as_custom)
    simpler = rewrites.as_leaky_relu(site)
    if simpler or widened or site.is_spelled_out or site.entry.dtype == "float16":
        return rewrites.in_float32(simpler or site, rewrites.as_standard)
    return None


def _absorb_casts(site: Site) -> Site:
    """Where ONNX Runtime has left both casts around a float16 activation, our float16 kernel does all three."""
    scope = site.scope
    before, after = scope.producers.get(site.x), scope.sole_consumer(site.y)
    if not (before and after and is_standard(before, "Cast") and is_standard(after, "Cast")):
        return site
    if not site.has_only_constant_operands:
        return site
    types = site.entry.dtype, scope.type(before.input[0]).dtype, attributes(after)["to"]
    if types != ("float32", "float16", onnx.TensorProto.FLOAT16):
        return site
    return replace(
        site, entry=site.entry._replace(dtype="float16"), nodes=[before, *site.nodes, after], x=before.input[0]
    )
