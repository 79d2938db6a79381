"""Opens a model so that stock ONNX Runtime can run it, and runs it."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

from onnx_act_kernels.errors import InputError

from ..models import finder
from ..models.loading import Model, Source, open_model
from ..models.scope import Scope
from ..models.traversal import all_nodes
from ..ort import compatibility, library, portability, runtime
from .inputs import Feed

MAX_TENSOR_ELEMENTS = 1 << 30
Outputs = list[list[np.ndarray]]
"""For each output, its tensors from all feeds."""


class Run(NamedTuple):
    model: Model
    feeds: list[Feed]
    provider: str = runtime.CPU
    library: bool = False

    def session(self, optimize: bool = True) -> ort.InferenceSession:
        settings = runtime.options(library=library.for_model(self.model) if self.library else None)
        if not optimize:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return runtime.session(self.model.proto.SerializeToString(), settings, self.provider, self.model.folder)

    def outputs(self) -> Outputs:
        return collect_outputs(self.session(), self.feeds)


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
    for site in finder.find(root):
        site.check_broadcasts()
    portability.supply_missing_kernels(root)
    return model


def _check_operators(model: Model) -> None:
    """ONNX Runtime adds a few operators of its own to the standard domain, so it has the last word on those."""
    local = {(function.domain, function.name) for function in model.proto.functions}
    for node in all_nodes(model.proto):
        known = (
            node.domain.startswith(("com.microsoft", "ai.onnx"))
            or not node.domain
            or onnx.defs.has(node.op_type, node.domain)
        )
        if not known and (node.domain, node.op_type) not in local:
            raise InputError(f"{model.label} uses the unknown operator {node.op_type!r} of the domain {node.domain!r}")


def output_names(model: Model) -> list[str]:
    return [value.name for value in model.proto.graph.output]


def collect_outputs(session: ort.InferenceSession, feeds: list[Feed]) -> Outputs:
    results = zip(*(runtime.run(session, feed) for feed in feeds), strict=True)
    return [list(_arrays(list(result))) for result in results]


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """Sequences and maps count as the tensors in them. Python's floats in a map were float32."""
    if isinstance(value, dict):
        yield np.array(list(value), object)
        values = list(value.values())
        are_floats = all(isinstance(item, float) for item in values)
        yield np.array(values, np.float32 if are_floats else object)
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif value is not None:
        yield np.asarray(value)
