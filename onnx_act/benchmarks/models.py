"""Times whole models: stock ONNX Runtime beside each way of using us."""

from functools import partial

import onnxruntime as ort

from onnx_act_kernels.errors import MismatchError

from ..models.loading import Model, Source
from ..ort import runtime
from ..ort.library import for_model
from ..ort.optimizing import rewrite
from ..ort.portability import has_our_nodes
from ..ort.session import InferenceSession
from ..validation import comparison
from ..validation.inputs import Feed
from ..validation.precision import precision_of
from ..validation.report import FAIL
from ..validation.running import collect_outputs
from .timing import interleave

STOCK, FILE, FILE_WITH_LIBRARY, SESSION = "original", "optimised file", "optimised file + library", "InferenceSession"
Sessions = dict[str, ort.InferenceSession]


def options(threads: int, library: str | None = None) -> ort.SessionOptions:
    """A session's idle threads would otherwise spin on the cores while the next one is timed."""
    settings = runtime.options(threads, library)
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def file_sessions(original: Model, faster: Model, threads: int) -> Sessions:
    variants: dict[str, tuple[Model, str | None]] = {STOCK: (original, None), FILE: (faster, None)}
    if has_our_nodes(faster):
        variants[FILE_WITH_LIBRARY] = faster, for_model(faster)
    return {
        name: runtime.session(model.proto.SerializeToString(), options(threads, library), folder=model.folder)
        for name, (model, library) in variants.items()
    }


def checked_sessions(source: Source, original: Model, feed: Feed, threads: int) -> Sessions:
    """All four ways to run a model, each checked against the first."""
    rewrite(faster := original.copy(), "custom")
    sessions = file_sessions(original, faster, threads) | {SESSION: InferenceSession(source, options(threads))}
    precision = precision_of(original)
    baseline = comparison.Baseline(original, original, [feed], (precision, precision))
    for name, session in sessions.items():
        for check in baseline.check(collect_outputs(session, [feed]), original.label, name):
            if check.status == FAIL:
                raise MismatchError(check.describe())
    return sessions


def time_calls(sessions: Sessions, feed: Feed, seconds: float = 1) -> dict[str, float]:
    return interleave(
        {name: partial(runtime.runner(session), feed) for name, session in sessions.items()}, seconds, rounds=3
    )
