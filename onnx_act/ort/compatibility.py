"""Makes valid models loadable that are too old or too new for the installed ONNX Runtime."""

from collections.abc import Callable
from functools import cache

import numpy as np
import onnx
from onnx import helper

from onnx_act_kernels.errors import InputError

from ..definitions import operators
from ..definitions.activation import DOMAIN, DOMAIN_VERSION
from ..models.loading import Model
from ..models.scope import Scope, is_standard, opset_of
from ..models.traversal import all_nodes
from . import runtime

OLDEST_OPSET, UPGRADED_OPSET = 7, 13
ALWAYS_LOADS = {"opset": 21, "ir_version": 10}
ANY_DOMAIN_VERSION = 1000
"""What ONNX Runtime writes, in each graph that it saves, for every custom domain that the process has seen."""


def make_loadable(model: Model) -> None:
    opset, ir_version = opset_of(model.proto), model.proto.ir_version
    for item in (item for item in model.proto.opset_import if item.domain == DOMAIN):
        if item.version == ANY_DOMAIN_VERSION:
            item.version = DOMAIN_VERSION
        elif item.version > DOMAIN_VERSION:
            raise InputError(f"{model.label} has {DOMAIN} nodes from a later release; upgrade onnx-act")
    if 0 < opset < OLDEST_OPSET:
        upgrade(model)
    elif opset > (newest := _newest("opset", opset)):
        _relabel(model, newest)
    model.proto.ir_version = _newest("ir_version", model.proto.ir_version)
    if (opset, ir_version) != (opset_of(model.proto), model.proto.ir_version):
        model.edited = True


def inline_functions(model: Model) -> None:
    """Expand the model's own functions, so that the activations in them have types and constant slopes."""
    proto = model.proto
    if all(function.domain == DOMAIN for function in proto.functions):
        return
    from onnx import inliner

    ours = [(function.domain, function.name) for function in proto.functions if function.domain == DOMAIN]
    versions = {item.domain: item.version for item in proto.opset_import}
    for item in (item for function in proto.functions for item in function.opset_import):
        if item.domain not in versions:
            proto.opset_import.append(item)
        # ONNX Runtime reads a function's nodes at the model's opset, whichever one the function names.
        item.version = versions.setdefault(item.domain, item.version)
    _spell_out_defaults(proto)
    model.proto = _converted(
        model, "expand its functions", lambda: inliner.inline_selected_functions(proto, ours, exclude=True)
    )
    model.edited = True


def require_ir_version(proto: onnx.ModelProto, version: int) -> None:
    if proto.ir_version <= 3 < version:  # until then every initializer was also an input, and yet constant
        constants = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in constants]
        del proto.graph.input[:]
        proto.graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, version)


def _spell_out_defaults(proto: onnx.ModelProto) -> None:
    """ONNX's inliner ignores a function's default attributes."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in proto.functions}
    for node in all_nodes(proto):
        given = {attribute.name for attribute in node.attribute}
        node.attribute.extend(
            a for a in defaults.get((node.domain, node.op_type, node.overload), ()) if a.name not in given
        )


@cache
def _newest(kind: str, wanted: int) -> int:
    """ONNX Runtime has no way to ask but to try."""
    if wanted <= ALWAYS_LOADS[kind]:
        return wanted
    value = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1])
    graph = helper.make_graph([], "probe", [value], [value])
    for version in range(min(wanted, 99), ALWAYS_LOADS[kind], -1):
        versions = ALWAYS_LOADS | {kind: version}
        probe = helper.make_model(
            graph, ir_version=versions["ir_version"], opset_imports=[helper.make_opsetid("", versions["opset"])]
        )
        try:
            runtime.session(probe.SerializeToString(), runtime.options(threads=1))
        except InputError:
            continue
        return version
    return ALWAYS_LOADS[kind]


def _relabel(model: Model, newest: int) -> None:
    """Sound only if no operator in the model changed after `newest`."""
    opset = opset_of(model.proto)
    used = {node.op_type for node in all_nodes(model.proto) if node.domain in ("", "ai.onnx")}
    changed = [
        name
        for name in sorted(used)
        if not onnx.defs.has(name) or onnx.defs.get_schema(name, opset).since_version > newest
    ]
    if changed or opset > onnx.defs.onnx_opset_version():
        raise InputError(
            f"{model.label} uses {', '.join(changed) or 'operators'} of opset {opset}, and ONNX Runtime stops at "
            f"{newest}; export it at opset {newest} or lower, or upgrade onnxruntime"
        )
    for imports in (model.proto.opset_import, *(function.opset_import for function in model.proto.functions)):
        for item in imports:
            if item.domain in ("", "ai.onnx"):
                item.version = min(item.version, newest)


def upgrade(model: Model) -> None:
    """To `UPGRADED_OPSET`."""
    from onnx import version_converter

    require_ir_version(model.proto, 7)
    inline_functions(model)
    if opset_of(model.proto) < OLDEST_OPSET:
        _keep_old_defaults(model.proto)
        _keep_slopes_on_channels(model)
    doing = f"convert it from opset {opset_of(model.proto)}"
    model.proto = _converted(model, doing, lambda: version_converter.convert_version(model.proto, UPGRADED_OPSET))
    model.edited = True


def _keep_old_defaults(proto: onnx.ModelProto) -> None:
    """Selu's changed at opset 6, and ONNX's converter does not write the old ones out."""
    for node in (node for node in all_nodes(proto) if is_standard(node, *operators.OP_TYPES)):
        given = {attribute.name for attribute in node.attribute}
        for name, attribute in onnx.defs.get_schema(node.op_type, opset_of(proto)).attributes.items():
            if name not in given and attribute.default_value.HasField("f"):
                node.attribute.append(helper.make_attribute(name, attribute.default_value.f))


def _keep_slopes_on_channels(model: Model) -> None:
    """Up to opset 6 a one-dimensional slope is per channel. ONNX's converter would move it to the last axis."""
    root = Scope.of(model)
    for scope in root.walk():
        for node in (node for node in scope.nodes if is_standard(node, "PRelu") and len(node.input) == 2):
            shape, slope_shape = (scope.type(name).shape for name in node.input)
            if slope_shape is not None and (len(slope_shape) != 1 or slope_shape == (1,)):
                continue
            if shape is None or slope_shape is None:
                raise InputError(f"{model.label}: the opset 6 PRelu {node.name or node.output[0]!r} needs known ranks")
            axes, placed = list(range(1, len(shape) - 1)), scope.fresh(node.input[1])
            if axes:
                scope.replace(
                    node, [helper.make_node("Unsqueeze", [node.input[1]], [placed], axes=np.array(axes)), node]
                )
                node.input[1] = placed
    root.commit()


def _converted(model: Model, doing: str, convert: Callable[[], onnx.ModelProto]) -> onnx.ModelProto:
    try:
        return convert()
    except Exception as error:  # ONNX raises a different class from each of its C++ passes
        raise InputError(f"{model.label}: ONNX cannot {doing}: {str(error).splitlines()[0]}") from error
