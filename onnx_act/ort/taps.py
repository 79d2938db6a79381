"""Shows a running model's tensors to Python, one group at a time, also inside subgraphs."""

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from ..build import operators
from ..models.scope import Node, Scope, import_domain
from . import runtime
from .library import for_model

DOMAIN = "onnx_act.tap"
Listener = Callable[[list[np.ndarray]], None]
"""The arrays are views that last only for the call."""
_numbers = itertools.count()
_active: dict[int, Listener] = {}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("dims", ctypes.c_int64 * 32),
        ("type", ctypes.c_int),
    )


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_size_t, ctypes.POINTER(_Tensor))
def _dispatch(number: int, count: int, tensors: Any) -> None:
    if listener := _active.get(number):
        listener([runtime.array_at(tensor.data, tensor.dims[: tensor.rank], tensor.type) for tensor in tensors[:count]])


@cache
def _library() -> str:
    path = str(operators.tap_for_host())
    ctypes.CDLL(path).onnx_act_listen(_dispatch)
    return path


class Taps:
    """Adding taps changes the scope's model, so give it a copy."""

    def __init__(self, root: Scope) -> None:
        self.root = root
        self._listeners: dict[int, Listener] = {}
        self._after: dict[int, list[Node]] = {}
        self._errors: list[BaseException] = []

    def add(self, scope: Scope, after: Node, names: Sequence[str], listener: Listener) -> None:
        def guarded(arrays: list[np.ndarray]) -> None:
            try:
                if not self._errors:
                    listener(arrays)
            except BaseException as error:  # nothing may unwind through ONNX Runtime
                self._errors.append(error)

        self._listeners[number := next(_numbers)] = guarded
        nodes = self._after.setdefault(id(after), [after])
        nodes.append(helper.make_node("Tap", names, [scope.fresh(f"tap{number}")], domain=DOMAIN, tap=number))
        scope.replace(after, nodes)

    def run(
        self, feeds: Sequence[Mapping[str, np.ndarray]], provider: str = runtime.CPU, library: bool = False
    ) -> None:
        model = self.root.model
        import_domain(model.proto, DOMAIN, 1)
        self.root.commit(keep_unused=True)
        settings = runtime.options(library=for_model(model) if library else None)
        settings.register_custom_ops_library(_library())
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.execution_order = (
            ort.ExecutionOrder.PRIORITY_BASED
        )  # in file order, so each tensor is freed after its tap
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.session(model.proto.SerializeToString(), settings, provider, model.folder)
        _active.update(self._listeners)
        try:
            for feed in feeds:
                runtime.run(session, feed)
        finally:
            for number in self._listeners:
                del _active[number]
        if self._errors:
            raise self._errors[0]
