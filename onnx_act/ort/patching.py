"""Puts our session in the place of ONNX Runtime's, for libraries that make their own."""

from contextlib import AbstractContextManager, ExitStack

import onnxruntime

from .session import InferenceSession


def patch_onnxruntime() -> AbstractContextManager:
    """From now on `onnxruntime.InferenceSession` is ours. In a `with` statement, that lasts until its end.

    A module that has already run `from onnxruntime import InferenceSession` keeps what it got.
    """
    undo = ExitStack()
    undo.callback(setattr, onnxruntime, "InferenceSession", onnxruntime.InferenceSession)
    onnxruntime.InferenceSession = InferenceSession
    return undo
