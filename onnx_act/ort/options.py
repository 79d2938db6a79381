"""Session options cannot be copied or listed. This borrows the caller's for a moment, and looks inside them."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import onnx
import onnxruntime as ort

from ..models.traversal import bodies
from . import runtime

LOAD_FORMAT, SAVE_FORMAT = "session.load_model_format", "session.save_model_format"
QUIET_TRIAL: dict[str, Any] = {"enable_profiling": False, "intra_op_num_threads": 1, "log_severity_level": 4}
"""Settings for a session that the caller never sees."""

_borrowing = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could inherit a held lock, and options that are never put back
    os.register_at_fork(
        before=_borrowing.acquire, after_in_parent=_borrowing.release, after_in_child=_borrowing.release
    )


def entry(options: ort.SessionOptions | None, key: str) -> str:
    """The caller's own value, also while another thread is borrowing the options."""
    if options is None:
        return ""
    with _borrowing:
        return _read(options, key)


def setting(options: ort.SessionOptions, name: str) -> Any:
    with _borrowing:
        return getattr(options, name)


@contextmanager
def borrowed(
    given: ort.SessionOptions | None, entries: Mapping[str, str] = {}, libraries: Sequence[str] = (), **settings: Any
) -> Iterator[ort.SessionOptions]:
    """The options with these entries and settings, which are put back afterwards. Libraries stay registered."""
    if given is None:
        options = ort.SessionOptions()
        _apply(options, entries, settings, libraries)
        yield options
        return
    with _borrowing:
        own_entries = {key: entry(given, key) for key in entries}
        own_settings = {name: getattr(given, name) for name in settings}
        try:
            _apply(given, entries, settings, libraries)
            yield given
        finally:
            _apply(given, own_entries, own_settings, libraries=())


def _apply(
    options: ort.SessionOptions, entries: Mapping[str, str], settings: Mapping[str, Any], libraries: Sequence[str]
) -> None:
    for library in libraries:
        options.register_custom_ops_library(library)
    for key, value in entries.items():
        if value != _read(options, key):  # an entry cannot be removed, but an empty one counts as unset
            options.add_session_config_entry(key, value)
    for name, value in settings.items():
        setattr(options, name, value)


def _read(options: ort.SessionOptions, key: str) -> str:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:  # it is not set
        return ""


def as_written(
    given: ort.SessionOptions | None, entries: Mapping[str, str] = {}, libraries: Sequence[str] = (), **settings: Any
) -> AbstractContextManager[ort.SessionOptions]:
    """Borrowed so as to run a graph without optimising it, or saving it over the caller's optimised model."""
    level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return borrowed(given, entries, libraries, graph_optimization_level=level, optimized_model_filepath="", **settings)


def overridden_initializers(given: ort.SessionOptions, proto: onnx.ModelProto) -> frozenset[str]:
    """Those given through `add_initializer`. In a model with empty tensors of the same names, these have a size."""
    found: set[str] = set()
    for body in bodies(proto.graph):
        found.update(tensor.name for tensor in body.initializer)
        found.update(node.output[0] for node in body.node if node.op_type == "Constant")
    if not (names := list(found)):
        return frozenset()
    graph = onnx.GraphProto(name="probe")
    for name in names:
        size = f"{name}\nsize"
        graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=[0])
        graph.node.add(op_type="Size", input=[name], output=[size])
        graph.output.add(name=size)
    probe = runtime.probe_model(graph).SerializeToString()
    with as_written(given, **QUIET_TRIAL) as options, runtime.explained("show the weights in the session options"):
        sizes = runtime.StockSession(probe, options, [runtime.CPU], enable_fallback=False).run(None, {})
    return frozenset(name for name, size in zip(names, sizes, strict=True) if size)
