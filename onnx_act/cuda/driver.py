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


def _unwrapped(name: str, prototype: Any) -> Any:
    """The driver's function itself, which costs a fraction of the bindings' wrapper to call."""
    default_flags = 0
    address = _checked(_api().cuGetProcAddress, name.encode(), OLDEST_VERSION, default_flags)
    if not address:
        raise MissingToolError(f"the CUDA driver has no {name}; the kernels need one for CUDA 12 or later")
    return prototype(ctypes.c_int)(address)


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
        # A launch may wait for room in the queue, so it lets other Python threads run. The other call never waits.
        self.launch_kernel = _unwrapped("cuLaunchKernelEx", ctypes.CFUNCTYPE)
        self.get_context = _unwrapped("cuCtxGetCurrent", ctypes.PYFUNCTYPE)
        self.context_address = int(self.context)

    def load(self, image: bytes) -> Any:
        return self.in_context(_checked, self.api.cuModuleLoadData, image + b"\0")

    def function(self, module: Any, name: str) -> int:
        return int(self.in_context(_checked, self.api.cuModuleGetFunction, module, name.encode()))

    def in_context(self, function: Any, *arguments: Any) -> Any:
        _checked(self.api.cuCtxPushCurrent, self.context)
        try:
            return function(*arguments)
        finally:
            _checked(self.api.cuCtxPopCurrent)


class Launches:
    """Kernels that are queued one after the other. Only one thread at a time may use them."""

    def __init__(self, device: Device, launches: Sequence[ReadyLaunch]) -> None:
        self._device, self._launches, self._stream = device, launches, 0
        self._context = ctypes.c_void_p()
        self._context_pointer = ctypes.byref(self._context)

    def queue(self, stream: int) -> None:
        device = self._device
        device.get_context(self._context_pointer)
        if self._context.value != device.context_address:
            device.in_context(self.queue, stream)
            return
        if stream != self._stream:
            self._stream = stream
            for launch in self._launches:
                launch.configuration.stream = stream
        for launch in self._launches:
            if status := device.launch_kernel(*launch.arguments):
                raise DriverError(f"the CUDA driver's cuLaunchKernelEx failed with {device.api.CUresult(status).name}")


@cache
def device(ordinal: int) -> Device:
    return Device(ordinal)
