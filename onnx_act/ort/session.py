"""A drop-in for ONNX Runtime's InferenceSession.

ONNX Runtime optimises the model first, with every activation as a standard operator. Those that it has not fused
are then swapped for ours, and the result is loaded as it is. That graph suits one processor, so it is never kept.
"""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from ..catalogue import DOMAIN
from ..models.loading import MissingDataError, Model, Source, open_model, weight_bytes
from ..native import get_library_path
from . import compatibility, runtime
from .swapping import Swap

SIDE_FILE = "session.optimized_model_external_initializers_file_name"
SIDE_FILE_FROM_BYTES = 1 << 23
_options_lock = threading.RLock()


class InferenceSession(ort.InferenceSession):
    """Takes the same arguments as `onnxruntime.InferenceSession`, and also an `onnx.ModelProto`."""

    replaced: int
    """How many activations were put on our kernels at load."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict] | None = None,
        **kwargs: Any,
    ) -> None:
        self._source, self._given_options, self._kwargs = path_or_bytes, sess_options, kwargs
        self._provider_arguments, self.replaced = (providers, provider_options), 0
        if _is_runtime_format(path_or_bytes):
            self._load(path_or_bytes, sess_options)
            return
        try:
            model = open_model(path_or_bytes, self._entry(runtime.EXTERNAL_DATA_FOLDER))
        except MissingDataError as error:  # the options may hold that data in memory
            if sess_options is None or isinstance(path_or_bytes, onnx.ModelProto):
                raise
            try:
                self._load(path_or_bytes, sess_options)
            except runtime.FAILURES:
                raise error from None
            return

        changed = compatibility.make_loadable(model) or isinstance(path_or_bytes, onnx.ModelProto)
        swap = Swap(model, enabled=_runs_on_cpu(providers, sess_options))
        source = model.proto.SerializeToString() if changed or swap.changed_model else path_or_bytes
        entries = (
            {runtime.EXTERNAL_DATA_FOLDER: str(model.folder)} if model.folder and isinstance(source, bytes) else {}
        )
        self._needs_library = swap.has_candidates or any(item.domain == DOMAIN for item in model.proto.opset_import)
        if not swap.has_candidates or not self._load_swapped(source, entries, model, swap):
            with self._options(entries) as options:
                self._load(source, options)

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[dict] | None = None
    ) -> None:
        InferenceSession.__init__(self, self._source, self._given_options, providers, provider_options, **self._kwargs)

    def get_session_options(self) -> ort.SessionOptions:
        return self._given_options or ort.SessionOptions()

    def _load(self, source: Any, options: ort.SessionOptions | None) -> None:
        super().__init__(source, options, *self._provider_arguments, **self._kwargs)

    def _load_swapped(self, source: Any, entries: dict[str, str], model: Model, swap: Swap) -> bool:
        def optimize(extra_entries: dict[str, str], **settings: Any) -> None:
            with self._options(entries | extra_entries, enable_profiling=False, **settings) as options:
                ort.InferenceSession(source, options, [runtime.CPU], **self._kwargs)

        if self.get_session_options().optimized_model_filepath:
            optimize({})  # the caller gets ONNX Runtime's own graph, which needs no library
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            path = Path(name, "optimized.onnx")
            # With a side file the weights never pass through Python, but the caller's options would log a warning.
            large = weight_bytes(model.proto) > (1 << 30 if self._given_options else SIDE_FILE_FROM_BYTES)
            extra = {SIDE_FILE: "optimized.data"} if large or model.folder else {}
            extra |= {} if self._given_options else {"session.disable_prepacking": "1"}
            optimize(extra, optimized_model_filepath=str(path), intra_op_num_threads=1, log_severity_level=3)
            optimized = Model(onnx.ModelProto.FromString(path.read_bytes()), model.label, Path(name))
            replaced = swap.finish(optimized)
            path.write_bytes(optimized.proto.SerializeToString())
            del optimized
            moved = {runtime.EXTERNAL_DATA_FOLDER: name} if self._entry(runtime.EXTERNAL_DATA_FOLDER) else {}
            level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            try:
                with self._options(moved, graph_optimization_level=level, optimized_model_filepath="") as options:
                    self._load(path, options)
            except runtime.FAILURES:
                if self._given_options is None:
                    raise
                return False  # options can name weights that the optimised graph no longer has
        self.replaced = replaced
        return True

    def _entry(self, key: str) -> str:
        with suppress(RuntimeError):
            return self.get_session_options().get_session_config_entry(key)
        return ""

    @contextmanager
    def _options(self, entries: dict[str, str], **settings: Any) -> Iterator[ort.SessionOptions]:
        """Options cannot be copied, so the caller's are changed for the moment and put back."""
        options = self.get_session_options()

        def apply(entries: dict[str, str], settings: dict[str, Any]) -> None:
            for key, value in entries.items():
                if value != self._entry(key):  # an entry cannot be removed, but an empty one counts as unset
                    options.add_session_config_entry(key, value)
            for name, value in settings.items():
                setattr(options, name, value)

        with _options_lock if self._given_options else threading.Lock():
            if self._needs_library:
                options.register_custom_ops_library(get_library_path())
            before = {key: self._entry(key) for key in entries}, {name: getattr(options, name) for name in settings}
            apply(entries, settings)
            try:
                yield options
            finally:
                apply(*before)


def _is_runtime_format(source: Source) -> bool:
    if isinstance(source, bytes):
        return source[4:8] == b"ORTM"
    return isinstance(source, str | os.PathLike) and Path(source).suffix == ".ort"


def _runs_on_cpu(providers: Sequence[Any] | None, options: ort.SessionOptions | None) -> bool:
    """Another provider takes what it wants of the model, and our nodes would only cut that into pieces."""
    if not providers:
        return options is None or not options.has_providers()
    names = [item if isinstance(item, str) else item[0] for item in providers]
    working = set(ort.get_available_providers()) - {"AzureExecutionProvider"}  # that one runs no nodes
    return next((name for name in names if name in working), runtime.CPU) == runtime.CPU
