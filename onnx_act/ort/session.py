"""A drop-in for ONNX Runtime's InferenceSession: whatever that runs, this runs, and faster where it can."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from onnx_act_kernels.errors import InputError

from ..models.loading import Source, is_too_large_for_bytes, open_model
from . import metadata, options, runtime
from .attempt import Attempt
from .decisions import Decision


class InferenceSession(runtime.StockSession):
    """Takes the same arguments as `onnxruntime.InferenceSession`, and also an `onnx.ModelProto`."""

    decisions: Sequence[Decision] = ()
    """For each activation, what was done or why it was left."""
    _model_path: str | None
    _model_bytes: bytes | None

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: ort.SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict] | None = None,
        **kwargs: Any,
    ) -> None:
        self._fault_in_model: InputError | None = None
        if isinstance(path_or_bytes, onnx.ModelProto):
            path_or_bytes = self._stored(path_or_bytes)
        try:
            super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        except runtime.FAILURES as refusal:
            if self._fault_in_model is None:
                raise
            raise _explained_refusal(type(refusal), str(self._fault_in_model)) from refusal

    @property
    def replaced(self) -> int:
        """How many activations run on our kernels."""
        return sum(decision.changed for decision in self.decisions)

    def _stored(self, proto: onnx.ModelProto) -> bytes | Path:
        if not is_too_large_for_bytes(proto):
            return proto.SerializeToString()
        model = open_model(proto)
        self._scratch = model.scratch  # `set_providers` reads the model again
        (path := Path(model.scratch.name, "model.onnx")).write_bytes(model.proto.SerializeToString())
        return path

    def _create_inference_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Iterable[str] | None = None
    ) -> None:
        """ONNX Runtime calls this for each load: when it is constructed, in `set_providers` and when it falls back."""
        source, given = self._model_path or self._model_bytes or b"", self._sess_options_initial
        load = partial(self._load, arguments=(providers, provider_options, disabled_optimizers))
        attempt, failure = Attempt(source, given, disabled_optimizers or (), load), None
        try:
            loaded = attempt.load_faster(on_cpu=_runs_on_cpu(providers, given))
            if attempt.shapes:
                self._report_shapes(attempt.shapes)
        except Exception as error:  # whatever went wrong with our rewrite, the caller's model may be fine
            loaded, failure = False, error
            attempt.leave_all(f"the rewrite failed: {runtime.one_line(error)}")
        if not loaded:
            self._load_original(attempt, source, load, failure)
        self.decisions = attempt.decisions
        if failure:
            message = f"onnx-act cannot speed this model up, and leaves it to ONNX Runtime: {runtime.one_line(failure)}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _report_shapes(self, shapes: metadata.Shapes) -> None:
        self._inputs_meta = metadata.with_shapes(self.get_inputs(), shapes.inputs)
        self._outputs_meta = metadata.with_shapes(self.get_outputs(), shapes.outputs)
        overridable = self.get_overridable_initializers()
        self._overridable_initializers = metadata.with_shapes(overridable, shapes.overridable_initializers)

    def _load_original(self, attempt: Attempt, source: str | bytes, load: Any, failure: Exception | None) -> None:
        try:
            with options.borrowed(self._sess_options_initial) as settings:
                load(source, settings)
        except runtime.FAILURES:
            with suppress(Exception):
                if attempt.load_without_library():
                    return
            # An error that only repeats one of ONNX Runtime's explains no more than its own does.
            if isinstance(failure, InputError) and type(failure.__cause__) not in runtime.FAILURES:
                self._fault_in_model = failure
            raise

    def _load(self, source: str | bytes, settings: ort.SessionOptions, arguments: tuple) -> None:
        """Wrappers read these attributes to make sessions of their own, so afterwards they hold what was given."""
        given = self._model_path, self._model_bytes
        self._model_path, self._model_bytes = (None, source) if isinstance(source, bytes) else (source, None)
        self._sess_options = settings
        try:
            super()._create_inference_session(*arguments)
        finally:
            self._model_path, self._model_bytes = given
            self._sess_options = self._sess_options_initial or ort.SessionOptions()


def _runs_on_cpu(providers: Sequence[Any] | None, given: ort.SessionOptions | None) -> bool:
    """Another provider takes what it wants of the model, and our nodes would only cut that into pieces."""
    if not providers:
        return given is None or not given.has_providers()
    names = [item if isinstance(item, str) else item[0] for item in providers]
    working = set(ort.get_available_providers()) - {"AzureExecutionProvider"}  # that one runs no nodes
    return next((name for name in names if name in working), runtime.CPU) == runtime.CPU


def _explained_refusal(stock_class: type, message: str) -> Exception:
    """Our message, in an error that callers can catch as ONNX Runtime's own or as an InputError."""
    return _also_input_error(stock_class)(message)


@cache
def _also_input_error(stock_class: type) -> type:
    def reduce(error: Exception) -> tuple:  # pickle cannot find a class that is made at run time
        return _explained_refusal, (stock_class, str(error))

    return type(stock_class.__name__, (InputError, stock_class), {"__reduce__": reduce})
