"""Loads the library that `glue/python.c` becomes."""

import ctypes
from collections.abc import Callable
from pathlib import Path

PYTHON_SYMBOLS = (
    "PyCFunction_NewEx",
    "PyObject_CheckBuffer",
    "PyObject_GetBuffer",
    "PyBuffer_Release",
    "PyLong_AsVoidPtr",
    "PyFloat_AsDouble",
    "PyErr_Occurred",
    "PyErr_NoMemory",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_IncRef",
)


class HostLibrary:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.PyDLL(str(path))
        addresses = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in PYTHON_SYMBOLS]
        self._library.onnx_act_attach((ctypes.c_void_p * (len(addresses) + 1))(*addresses, id(None)))
        self._library.onnx_act_bind.restype = ctypes.py_object

    def kernel(self, name: str) -> Callable[..., None]:
        """The built-in that runs one kernel; `glue/python.c` has its arguments."""
        address = ctypes.c_void_p.in_dll(self._library, f"onnx_act_kernel_{name}").value
        return self._library.onnx_act_bind(ctypes.py_object(address))
