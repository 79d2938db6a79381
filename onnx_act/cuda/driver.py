"""The CUDA driver. Every call is checked."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from onnx_act_kernels.cuda.nvrtc import INSTALL
from onnx_act_kernels.errors import MissingToolError

OLDEST_VERSION = 12000


class DriverError(MissingToolError):
    """The driver refused a call."""


def _checked(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DriverError(f"the CUDA driver's {function.__name__} failed with {status.name}")
    return results[0] if results else None


@cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise MissingToolError(f"running on CUDA needs cuda-bindings: {INSTALL}") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise MissingToolError("there is no NVIDIA driver on this machine") from error
    if status:
        raise MissingToolError(f"there is no usable NVIDIA GPU on this machine ({status.name})")
    return driver


def _unwrapped(name: str) -> Any:
    """The driver's function itself, which costs a fraction of the bindings' wrapper to call."""
    default_flags = 0
    address = _checked(_api().cuGetProcAddress, name.encode(), OLDEST_VERSION, default_flags)
    if not address:
        raise MissingToolError(f"the CUDA driver has no {name}; the kernels need one for CUDA 12 or later")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)


class _Configuration(ctypes.Structure):
    """`CUlaunchConfig` in cuda.h."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class ReadyLaunch:
    """One kernel on one grid, with the address of each of its arguments."""

    def __init__(self, function: int, blocks: int, threads: int, argument_addresses: Sequence[int]) -> None:
        self.configuration = _Configuration(grid=(blocks, 1, 1), block=(threads, 1, 1))
        table, extra = (ctypes.c_void_p * len(argument_addresses))(*argument_addresses), None
        self.arguments = (ctypes.byref(self.configuration), ctypes.c_void_p(function), ctypes.byref(table), extra)


class Device:
    """One GPU's primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        self.api = api = _api()
        device = _checked(api.cuDeviceGet, ordinal)
        self.context = _checked(api.cuDevicePrimaryCtxRetain, device)
        self.name = _checked(api.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        attributes = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        major, minor = (
            _checked(api.cuDeviceGetAttribute, getattr(api.CUdevice_attribute, name), device) for name in attributes
        )
        self.architecture = 10 * major + minor
        version = _checked(api.cuDriverGetVersion)
        self.driver_version = (version // 1000, version % 1000 // 10)
        self._launch, self._get_context = _unwrapped("cuLaunchKernelEx"), _unwrapped("cuCtxGetCurrent")
        self._context_address = int(self.context)

    def load(self, image: bytes) -> Any:
        return self._in_context(_checked, self.api.cuModuleLoadData, image + b"\0")

    def function(self, module: Any, name: str) -> int:
        return int(self._in_context(_checked, self.api.cuModuleGetFunction, module, name.encode()))

    def launch(self, launches: Sequence[ReadyLaunch], stream: int) -> None:
        current = ctypes.c_void_p()
        self._get_context(ctypes.byref(current))
        if current.value != self._context_address:
            self._in_context(self.launch, launches, stream)
            return
        for launch in launches:
            launch.configuration.stream = stream
            if status := self._launch(*launch.arguments):
                raise DriverError(f"the CUDA driver's cuLaunchKernelEx failed with {self.api.CUresult(status).name}")

    def _in_context(self, function: Any, *arguments: Any) -> Any:
        _checked(self.api.cuCtxPushCurrent, self.context)
        try:
            return function(*arguments)
        finally:
            _checked(self.api.cuCtxPopCurrent)


@cache
def device(ordinal: int) -> Device:
    return Device(ordinal)
