"""Makes a model run without our library: on another provider, or in types that ONNX Runtime has no kernel for."""

from ..definitions.activation import DOMAIN
from ..models import finder, forms
from ..models.forms import Nodes
from ..models.loading import Model
from ..models.scope import Scope
from ..models.site import Site
from ..models.traversal import all_nodes
from . import compatibility, rewrites, stock


def has_our_nodes(model: Model) -> bool:
    imports = [*model.proto.opset_import, *(item for each in model.proto.functions for item in each.opset_import)]
    if all(item.domain != DOMAIN for item in imports):
        return False
    callers = [model.proto.graph, *(function for function in model.proto.functions if function.domain != DOMAIN)]
    return any(node.domain == DOMAIN for caller in callers for node in all_nodes(caller))


def upgraded_if_needed(root: Scope) -> Scope:
    """The same scope, or the upgraded model's if it needs our definitions in primitives and its opset lacks some."""
    if root.opset < forms.GRAPH_OPSET and any(map(stock.lacks_kernel, finder.find(root))):
        compatibility.upgrade(root.model)
        return Scope.of(root.model)
    return root


def supply_missing_kernels(root: Scope) -> None:
    """An activation in a type that ONNX Runtime lacks becomes our node, with its function body."""
    root = upgraded_if_needed(root)
    if finder.whole_export(root):
        return
    lacking = [site for site in finder.find(root) if stock.lacks_kernel(site)]
    _apply(root, [(site, rewrites.portable(site)) for site in lacking], forms.FUNCTIONS_IR_VERSION)


def remove_our_nodes(model: Model) -> None:
    """Write each in standard operators, and drop the function bodies."""
    if not has_our_nodes(model):
        return
    compatibility.inline_functions(model)
    root = Scope.of(model)
    ours = [site for site in finder.find(root, quantized=False) if site.is_custom]
    _apply(root, [(site, rewrites.without_our_nodes(site)) for site in ours], ir_version=4)
    if not has_our_nodes(model):
        del model.proto.functions[:]
        imports = [item for item in model.proto.opset_import if item.domain != DOMAIN]
        del model.proto.opset_import[:]
        model.proto.opset_import.extend(imports)


def _apply(root: Scope, edits: list[tuple[Site, Nodes]], ir_version: int) -> None:
    for site, nodes in edits:
        site.replace_with(nodes)
    if edits:
        compatibility.require_ir_version(root.model.proto, ir_version)
        root.commit()
        root.model.edited = True
