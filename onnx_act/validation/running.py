"""Opens a model so that stock ONNX Runtime can run it."""

from math import prod

import onnx

from onnx_act_kernels.errors import InputError

from .. import forms
from ..catalogue import DOMAIN
from ..models import sites
from ..models.loading import Model, Source, bodies, open_model
from ..models.scope import Scope
from ..ort import compatibility, rewrites

MAX_TENSOR_ELEMENTS = 1 << 30


def open_runnable(source: Source | Model) -> Model:
    """Functions are expanded. An activation in a type that ONNX Runtime lacks becomes our function body."""
    model = source.copy() if isinstance(source, Model) else open_model(source)
    _check_operators(model)
    compatibility.make_loadable(model)
    compatibility.inline_functions(model)
    root = Scope.of(model)
    for scope in root.walk():
        for name in scope.producers:
            if prod(dim for dim in scope.type(name).shape or () if isinstance(dim, int)) > MAX_TENSOR_ELEMENTS:
                raise InputError(f"{model.label}: the tensor {name!r} has over {MAX_TENSOR_ELEMENTS:,} elements")
    if not sites.whole_export(root) and root.opset >= forms.GRAPH_OPSET:
        lacking = [site for site in sites.find(root) if rewrites.lacks_stock_kernel(site)]
        for site in lacking:
            site.replace_with(rewrites.portable(site))
        if lacking:
            compatibility.require_ir_version(model.proto, forms.FUNCTIONS_IR_VERSION)
            root.commit()
    return model


def has_custom_nodes(model: Model) -> bool:
    return any(node.domain == DOMAIN for body in bodies(model.proto) for node in body.node)


def _check_operators(model: Model) -> None:
    """ONNX Runtime adds a few operators of its own to the standard domain, so it has the last word on those."""
    local = {(function.domain, function.name) for function in model.proto.functions}
    for node in (node for body in bodies(model.proto) for node in body.node):
        known = (
            node.domain.startswith(("com.microsoft", "ai.onnx"))
            or not node.domain
            or onnx.defs.has(node.op_type, node.domain)
        )
        if not known and (node.domain, node.op_type) not in local:
            raise InputError(f"{model.label} uses the unknown operator {node.op_type!r} of the domain {node.domain!r}")
