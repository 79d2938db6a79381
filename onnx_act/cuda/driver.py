"""The CUDA driver. Every call is checked."""

from functools import cache
from typing import Any

from onnx_act_kernels.errors import MissingToolError


def _checked(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise MissingToolError(f"the CUDA driver's {function.__name__} failed with {status.name}")
    return results[0] if results else None


@cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise MissingToolError("running on CUDA needs cuda-bindings: pip install 'onnx-act[cuda]'") from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise MissingToolError("there is no NVIDIA driver on this machine") from error
    if status:
        raise MissingToolError(f"there is no usable NVIDIA GPU on this machine ({status.name})")
    return driver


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

    def load(self, image: bytes) -> Any:
        return self._in_context(self.api.cuModuleLoadData, image + b"\0")

    def function(self, module: Any, name: str) -> Any:
        return self._in_context(self.api.cuModuleGetFunction, module, name.encode())

    def launch(self, function: Any, blocks: int, threads: int, stream: int, arguments: int) -> None:
        """`arguments` is the address of an array with a pointer to each argument."""
        self._in_context(self.api.cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)

    def _in_context(self, function: Any, *arguments: Any) -> Any:
        _checked(self.api.cuCtxPushCurrent, self.context)
        try:
            return _checked(function, *arguments)
        finally:
            _checked(self.api.cuCtxPopCurrent)


@cache
def device(ordinal: int) -> Device:
    return Device(ordinal)
