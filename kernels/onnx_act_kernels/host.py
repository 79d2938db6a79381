"""Loads kernels into this process, behind the built-in function that `glue/python.c` becomes."""

import ctypes
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from .errors import MissingToolError
from .formula import Description

PYTHON_FUNCTIONS = (
    "PyCFunction_NewEx",
    "PyLong_AsVoidPtr",
    "PyFloat_AsDouble",
    "PyTuple_Size",
    "PyTuple_GetItem",
    "PyErr_Occurred",
    "PyErr_SetString",
    "PyErr_NoMemory",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
)


class Launcher(Protocol):
    def __call__(
        self, inputs: tuple, outputs: tuple, scalars: tuple, sizes: tuple | None, threads: int, openmp: int, /
    ) -> bool:
        """Run one kernel. False means that the arrays cannot go to it as they are, and that nothing was done.

        The inputs and outputs are all NumPy arrays or all addresses. The caller vouches for the first input's type,
        for the broadcast inputs and the sums, and for `sizes`: outer, channels and inner, or None for all of an array
        that has no broadcast inputs. `openmp` is the address of `GOMP_parallel`, or 0 for our own threads.
        """


class _Loops(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("flat", "planar", "packed", "blocked"))


class _Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ("elements", "broadcasts", "scalars", "element_outputs", "sums")
    )


class _Kernel(ctypes.Structure):
    """`oa_kernel` in `glue/kernel.h`."""

    _fields_ = (
        ("loops", _Loops),
        ("counts", _Counts),
        ("item_size", ctypes.c_size_t),
        ("broadcast_size", ctypes.c_size_t),
        ("work", ctypes.c_size_t),
    )


class _ArrayFields(ctypes.Structure):
    """`numpy_fields` in `glue/python.c`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("dims", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


_loaded: list[_Kernel] = []
"""C code holds their addresses, so they are never freed."""


def load_kernel(library_path: Path, description: Description) -> int:
    """The address of an `oa_kernel` whose loops are in that library."""
    library = ctypes.CDLL(str(library_path))
    loops = {layout: _address(library[symbol]) for layout, symbol in description["loops"].items()}
    fields = description | {"loops": _Loops(**loops), "counts": _Counts(**description["counts"])}
    _loaded.append(kernel := _Kernel(**fields))
    return ctypes.addressof(kernel)


class Runtime:
    """The thread pool and the way in from Python, which all kernels share."""

    def __init__(self, path: Path) -> None:
        if _type_address(1) != id(int):
            raise MissingToolError("the kernels need CPython, and this Python lays its objects out differently")
        self._library = ctypes.PyDLL(str(path))
        array_type = id(np.ndarray) if _arrays_are_as_assumed() else None
        words = [_address(getattr(ctypes.pythonapi, name)) for name in PYTHON_FUNCTIONS]
        words += [id(TypeError), id(None), array_type, id(int), object.__basicsize__]
        self._library.onnx_act_attach((ctypes.c_void_p * len(words))(*words))
        self._library.onnx_act_bind.restype = ctypes.py_object

    def launcher(self, kernel_address: int) -> Launcher:
        return self._library.onnx_act_bind(ctypes.py_object(kernel_address))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _type_address(value: object) -> int | None:
    """From the last word of the object's header."""
    return ctypes.c_void_p.from_address(id(value) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)).value


def _arrays_are_as_assumed() -> bool:
    """If they are not, the built-in declines every array, and is given addresses instead."""
    array = np.zeros((2, 3), np.float32)
    fields = _ArrayFields.from_address(id(array) + object.__basicsize__)
    found = (fields.data, fields.rank, fields.dtype, fields.flags)
    return found == (array.ctypes.data, array.ndim, id(array.dtype), array.flags.num)
