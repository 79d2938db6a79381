"""Stock ONNX Runtime sessions, with errors that name their cause and arrays of every type."""

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

# ONNX Runtime's own class, also when `onnxruntime.InferenceSession` has been replaced by ours.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as StockSession

from onnx_act_kernels.errors import InputError, MissingToolError

from ..definitions.element_types import element_code, element_name

CPU = "CPUExecutionProvider"
EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    *(error for error in vars(ort_state).values() if isinstance(error, type) and issubclass(error, Exception)),
)


def options(threads: int = 0, library: str | None = None) -> ort.SessionOptions:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4  # each failure is raised as well
    if library:
        settings.register_custom_ops_library(library)
    return settings


def probe_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """Around a small graph that asks ONNX Runtime a question, in versions that every release loads."""
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)])


def one_line(error: BaseException) -> str:
    """An error's text, without ONNX Runtime's source locations."""
    text = re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ .*?\)( const)?( \[with .*?\])? ", "", str(error)
    )
    return " ".join(text.split())[:400] or type(error).__name__


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn ONNX Runtime's errors into ours, which say in one line what could not be done."""
    try:
        yield
    except FAILURES as error:
        if isinstance(error, MissingToolError):
            raise
        raise InputError(f"ONNX Runtime cannot {doing}: {one_line(error)}") from error


def session(
    model: bytes | Path, settings: ort.SessionOptions | None = None, provider: str = CPU, folder: Path | None = None
) -> ort.InferenceSession:
    if provider not in (installed := ort.get_available_providers()):
        raise MissingToolError(
            f"the provider {provider} is not installed; this ONNX Runtime has {', '.join(installed)}"
        )
    settings = settings or options()
    if folder:
        settings.add_session_config_entry(EXTERNAL_DATA_FOLDER, str(folder))
    with explained("load the model"):
        made = StockSession(model, settings, [provider], enable_fallback=False)
    if provider not in made.get_providers():
        raise MissingToolError(f"the provider {provider} is installed, but did not start")
    return made


def run(made: ort.InferenceSession, feeds: Mapping[str, np.ndarray]) -> list:
    with explained("run the model"):
        return runner(made)(feeds)


def runner(made: ort.InferenceSession) -> Callable[[Mapping[str, np.ndarray]], list]:
    """Like `InferenceSession.run` for all outputs, but bfloat16 works too."""

    def through_values(feeds: Mapping[str, np.ndarray]) -> list:
        arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        values = {
            name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(f"u{array.itemsize}"), element_code(array.dtype)
            )
            for name, array in arrays.items()
        }
        results = made.run_with_ort_values(None, values)
        return [array_at(value.data_ptr(), value.shape(), value.element_type()).copy() for value in results]

    has_bfloat16 = any("bfloat16" in value.type for value in (*made.get_inputs(), *made.get_outputs()))
    return through_values if has_bfloat16 else partial(made.run, None)


def array_at(address: int, shape: Sequence[int], code: int) -> np.ndarray:
    """A view of a tensor in ONNX Runtime's memory."""
    dtype = np.dtype(element_name(code))
    size = int(np.prod(shape)) * dtype.itemsize
    memory = memoryview((ctypes.c_char * size).from_address(address) if size else b"")
    return np.frombuffer(memory, dtype).reshape(shape)
