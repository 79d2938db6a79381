"""The session's second pass: it puts our kernels into the graph that ONNX Runtime has optimised."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..definitions.activation import Entry
from ..models import finder, regions
from ..models.forms import Nodes
from ..models.loading import Model
from ..models.regions import Region
from ..models.scope import Scope, Type
from ..models.site import Site
from . import blocked, blocked_operators, compatibility, declared_shapes, saved_types, savings, tables, unblocking
from .kernel_nodes import KernelNodes
from .unblocking import Layout


class Result(NamedTuple):
    replaced: list[Nodes]
    """The nodes of each region or table that a kernel now computes."""
    sites: list[Site]
    """Those among them."""
    past_limit: list[Nodes]
    entries: list[Entry]
    """The kernels that the graph needs."""


def fuse(
    model: Model, before: Mapping[str, Type], custom: finder.CustomEntries, is_safe: Callable[[Site], bool]
) -> Result:
    """`before` has the types that the first pass proved."""
    layouts = unblocking.unblock(Scope.without_shapes(model))
    root = Scope.without_shapes(model)
    root.only_float_type = None
    saved_types.set_types(root, layouts, before)
    scopes, kernels = list(zip(root.walk(), layouts, strict=True)), KernelNodes(model.proto)

    runs = [run for scope, _ in scopes for run in tables.find(scope)] if _is_quantized(root) else []
    tables.replace(runs, kernels)
    taken = {id(node) for run in runs for node in run.nodes}
    sites = [site for site in finder.find(root, custom=custom) if id(site.nodes[-1]) not in taken]
    grown = [region for scope, layout in scopes for region in _grow(scope, layout, sites, taken, is_safe)]
    layout_of = {id(scope): layout for scope, layout in scopes}
    chosen, past_limit = savings.choose(grown, lambda region: _helps_layout(region, layout_of[id(region.scope)]))

    written, types = [], []
    for scope, layout in scopes:
        layout_pass = blocked.LayoutPass(scope, layout, kernels)
        own = layout_pass.run([region for region in chosen if region.scope is scope], savings.is_optional)
        written += own
        types.append(layout_pass.value_infos(own))
    declared_shapes.forget_all(model.proto.graph)
    if not model.overridden:  # the options may hold another shape for a Reshape than the file does
        for (scope, _), known in zip(scopes, types, strict=True):
            blocked.declare(scope, known)
    compatibility.require_ir_version(model.proto, 4)
    root.commit()
    declared_shapes.separate_input_dimensions(model.proto.graph)
    return Result(
        replaced=[run.nodes for run in runs] + [region.nodes for region in written],
        sites=[site for region in written for site in region.sites],
        past_limit=[region.nodes for region in past_limit],
        entries=kernels.entries,
    )


def _is_quantized(root: Scope) -> bool:
    return not root.operators_in_model.isdisjoint(tables.ZERO_POINTS)


def _grow(
    scope: Scope, layout: Layout, sites: list[Site], taken: set[int], is_safe: Callable[[Site], bool]
) -> list[Region]:
    own = [site for site in sites if site.scope is scope]
    usable = [site for site in own if not site.entry.backward and is_safe(site)]  # gradients are our nodes already
    in_sites = {id(node) for site in own for node in site.nodes}
    summed = blocked_operators.sum_in_convolutions(scope, layout, besides=in_sites)
    parts = [
        part
        for part in regions.parts_of(scope, usable, left_alone=own)
        if id(part.nodes[-1]) not in taken and id(part.nodes[-1]) not in summed
        if part.y not in layout.stock_nodes or blocked.can_block(Region(scope, [part]))
    ]
    return regions.grow(scope, parts)


def _helps_layout(region: Region, layout: Layout) -> bool:
    """A single node that ONNX Runtime runs in the layout is as fast as a kernel, unless it needs views for that."""
    return bool(layout.stock_nodes) and len(layout.stock_nodes.get(region.y, ())) != 1 and blocked.can_block(region)
