"""Loads the library that `glue/python.c` becomes."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import numpy as np

PYTHON_FUNCTIONS = (
    "PyCFunction_NewEx",
    "PyLong_AsVoidPtr",
    "PyFloat_AsDouble",
    "PyErr_Occurred",
    "PyErr_NoMemory",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
)


class HostLibrary:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.PyDLL(str(path))
        functions = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in PYTHON_FUNCTIONS]
        words: list = [*functions, id(None), id(np.ndarray), object.__basicsize__]
        self._library.onnx_act_attach((ctypes.c_void_p * len(words))(*words))
        self._library.onnx_act_bind.restype = ctypes.py_object

    def kernel(self, name: str) -> Callable[..., bool]:
        """The built-in that runs one kernel; `glue/python.c` has its arguments."""
        address = ctypes.c_void_p.in_dll(self._library, f"onnx_act_kernel_{name}").value
        return self._library.onnx_act_bind(ctypes.py_object(address))
