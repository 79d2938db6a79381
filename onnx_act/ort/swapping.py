"""The session's two passes over a model: one before ONNX Runtime optimises it, and one after."""

from ..build import session_library
from ..definitions import operators
from ..models import finder, names, spellings
from ..models.forms import Nodes
from ..models.loading import Model, sort_nodes
from ..models.scope import Node, Scope, Type, is_standard
from ..models.site import Site
from . import compatibility, declared_shapes, fusing, padding, reshaping, rewrites, saved_types, savings, stock
from .decisions import Decision

ON_OUR_KERNEL = "runs on our kernel"
FUSED = "ONNX Runtime fused it into a neighbour, or removed it"
PAST_LIMIT = f"the model is past the limit of {savings.MOST_KERNELS} kernels"
ACTIVATION_FUSIONS = ("BiasGeluFusion", "QuickGeluFusion")
GELU_FUSIONS = ("GeluFusionL1", "GeluFusionL2", "FastGeluFusion")
NONLINEAR = ("Erf", "Exp", "Log", "Sin", "Cos")
"""A model with one of these may have an activation that the catalogue lacks."""


class Swap:
    """Finds a model's activations. `prepare` is the first pass, and `finish` the second."""

    def __init__(self, model: Model, lifting_threads: int | None = None) -> None:
        """`lifting_threads` are the session's threads, if it will use the blocked layout."""
        self.model, self.lifting_threads = model, lifting_threads
        self._custom_entries = finder.custom_entries(model.proto)
        self._survey()
        self._unswapped = [*map(_unswapped, self._sites), *map(_unrecognised, self._unrecognised)]
        self._decisions: dict[str, Decision] = {}
        """By the name of an activation's main node, what is said of it unless the second pass swaps it."""
        self._owners: dict[str, str] = {}
        """That name, by the names of all of its nodes."""
        self._proven: set[str] = set()
        self._types: dict[str, Type] = {}
        self.may_change_shapes = False
        """Whether ONNX Runtime may infer other shapes from the prepared model than from the caller's."""
        self.has_doubtful_broadcast = any(site.broadcast_shapes and site.doubt for site in self._sites)
        self.unwanted_optimizers = _unwanted_optimizers(self._root, self._sites)
        if any(stock.habits(site).slow_when_fused_with_gemm for site in self._candidates):
            self.unwanted_optimizers += ("GemmActivationFusion",)

    def _survey(self) -> None:
        self._root = Scope.of(self.model)
        self._sites = finder.find(self._root, quantized=False)
        self._candidates = [site for site in self._sites if not _reason_to_leave(site)]
        recognised = {id(node) for site in self._sites for node in site.nodes}
        self._unrecognised = [
            node
            for scope in self._root.walk()
            for node in scope.nodes
            if is_standard(node, *operators.OP_TYPES) and id(node) not in recognised
        ]

    @property
    def may_gain(self) -> bool:
        root = self._root
        if self._candidates or not root.operators_in_model.isdisjoint(NONLINEAR):
            return True
        if self.lifting_threads and reshaping.can_lift(root, self.lifting_threads):
            return True
        # A Relu between quantisers, and ONNX Runtime's own quantised operators, count only in the second pass.
        if not root.operators_in_model.isdisjoint(("QLinearLeakyRelu", "QLinearSigmoid")):
            return True
        if "QuantizeLinear" not in root.operators_in_model:
            return False
        return any(site.entry.quantized and not site.doubt for site in finder.find(root))

    @property
    def adds_casts_to_broadcasts(self) -> bool:
        return any(site.free_broadcasts and site.entry.dtype == "bfloat16" for site in self._candidates)

    def decisions_to_leave(self, reason: str | None = None) -> list[Decision]:
        """For when no activation is swapped: all for this reason, or each for its own."""
        return [each._replace(reason=reason or each.reason) for each in self._unswapped]

    def prepare(self) -> None:
        """Leave each activation in nodes that ONNX Runtime will keep, and by whose names it can be known again."""
        root = self._root
        is_restructured = self.model.edited  # its functions are expanded, or its opset has changed
        self._name_activations()
        self._types = saved_types.proven_before(root) | _assumed_types(self._sites)
        is_edited = self._rewrite_sites()
        # ONNX Runtime folds the file's values, and not the options'. So it must fold just what it would without us.
        may_reshape = not self.model.overridden and not self.has_doubtful_broadcast
        if may_reshape and not is_edited:
            is_edited = self._reshape(root)
            may_reshape = False
        # A graph that only has new node names is optimised as stock would, so stale shapes do it no more harm.
        is_stale = (is_edited or is_restructured) and declared_shapes.are_stale(root)
        if is_edited:
            self._commit(root)
        if may_reshape and self._reshape(root := Scope.of(self.model)):
            self._commit(root)
        self.may_change_shapes = is_stale or is_restructured
        if is_stale:
            declared_shapes.forget_all(self.model.proto.graph)

    def _rewrite_sites(self) -> bool:
        if self.model.overridden:
            edits = [(site, rewrites.as_custom(site)) for site in self._candidates if stock.lacks_kernel(site)]
        else:
            padded = padding.pad_channels(self._root, self._candidates) if self.lifting_threads else []
            widened = {id(site) for site in padded}
            edits = [(site, nodes) for site in self._candidates if (nodes := _for_runtime(site, id(site) in widened))]
        for site, nodes in edits:
            site.replace_with(nodes)
        return bool(edits)

    def _reshape(self, root: Scope) -> bool:
        is_edited = reshaping.remove_idle_reshapes(root)
        if self.lifting_threads and reshaping.lift_convolutions(root, self.lifting_threads):
            is_edited = True
        return is_edited

    def _commit(self, root: Scope) -> None:
        self._types |= root.edited_types()
        compatibility.require_ir_version(self.model.proto, 4)
        root.commit()
        self.model.edited = True

    def _name_activations(self) -> None:
        """ONNX Runtime keeps a node's name, which is how the second pass knows it again."""
        nodes = [*(site.named_node for site in self._sites), *self._unrecognised]
        for node, decision in zip(nodes, self._unswapped, strict=True):
            if not node.name or node.name in self._decisions:
                node.name = self._root.fresh(f"{node.op_type}_{node.output[0]}")
                self.model.edited = True
            self._decisions[node.name] = decision
        self._owners = {node.name: site.name for site in self._sites for node in site.nodes if node.name}
        self._owners |= {name: name for name in self._decisions}
        self._owners |= {f"output {site.y}": site.name for site in self._sites}
        self._proven = {site.name for site in self._sites if not site.doubt}

    def finish(self, optimized: Model) -> list[Decision]:
        """Put our kernels in the place of the element-wise nodes that ONNX Runtime has left."""
        if self._root.children:  # ONNX Runtime saves subgraphs in ways that it will not load
            names.remove_shadowing(optimized.proto.graph)
            sort_nodes(optimized)
        result = fusing.fuse(optimized, self._types, self._custom_entries, self._is_safe)
        session_library.provide(result.entries)
        decisions = dict(self._decisions)
        for nodes in result.past_limit:
            decisions |= {name: decisions[name]._replace(reason=PAST_LIMIT) for name in self._owners_of(nodes)}
        for nodes in result.replaced:
            for name in self._owners_of(nodes):
                decisions[name] = decisions[name]._replace(changed=True, reason=ON_OUR_KERNEL)
        for site in result.sites:
            owners = self._owners_of(site.nodes)
            label = decisions[owners[0]].node if owners else site.label
            decisions[owners[0] if owners else site.y] = Decision(label, site.entry.name, True, ON_OUR_KERNEL)
        return list(decisions.values())

    def _owners_of(self, nodes: Nodes) -> list[str]:
        keys = [key for node in nodes for key in (node.name, f"output {node.output[0]}")]
        return [self._owners[key] for key in keys if key in self._owners]

    def _is_safe(self, site: Site) -> bool:
        """What the first pass proved of a node still holds, though its shapes may be unknown by now."""
        if site.name in self._proven and not site.is_spelled_out:
            return True
        return not site.doubt


def _unwanted_optimizers(root: Scope, sites: list[Site]) -> tuple[str, ...]:
    """Those that fuse an activation's nodes, and drop the names by which the second pass knows it.

    A GELU before a MatMul is better fused, because the MatMul would otherwise take its last factor away.
    """
    fusable = [site for site in sites if site.entry.activation.name in ("silu", "gelu", "gelu_tanh")]
    # Any other graph than stock's may trip over stale shapes.
    if not fusable or declared_shapes.are_stale(root) or declared_shapes.cannot_be_checked(root):
        return ()
    gelus = [site for site in fusable if site.is_spelled_out and site.entry.activation.name != "silu"]
    if any(is_standard(reader, "MatMul") for site in gelus for reader in site.scope.consumers[site.y]):
        return ACTIVATION_FUSIONS
    return ACTIVATION_FUSIONS + GELU_FUSIONS


def _assumed_types(sites: list[Site]) -> dict[str, Type]:
    """After an operator that ONNX cannot infer, an activation has the model's only float type."""
    untyped = [site for site in sites if not site.scope.type(site.x).dtype and not stock.habits(site).always_fused]
    return {name: Type(site.entry.dtype) for site in untyped for name in (site.x, site.y)}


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
    return None if stock.slowness(site) else "ONNX Runtime fuses a Relu or a Clip, or runs it as fast as we do"


def _for_runtime(site: Site, widened: bool) -> Nodes | None:
    """What the first pass puts in a site's place, if anything."""
    if site.is_custom or site.entry.quantized:
        return rewrites.as_custom(site) if widened else None
    if stock.lacks_kernel(site):
        return rewrites.as_custom(site)
    if simpler := rewrites.as_leaky_relu(site):
        return rewrites.anew(simpler)
    is_rectifier = site.entry.activation.name in ("leaky_relu", "prelu", "elu", "selu")
    # In float16, constants such as √2 are rounded so far that the second pass would not know the spelling again.
    is_narrow = site.entry.dtype == "float16"
    if widened or (is_rectifier and is_narrow) or (site.is_spelled_out and (is_rectifier or is_narrow)):
        return rewrites.anew(site) if spellings.can_write(site.entry.activation, site.scope.opset) else None
    return None
