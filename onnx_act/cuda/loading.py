"""Finds code that a GPU will load: a bundle's cubin, then its PTX, and last code that is compiled for that GPU."""

from functools import cache
from pathlib import Path
from typing import Any

from onnx_act_kernels.cuda.architectures import images_for
from onnx_act_kernels.errors import InputError, MissingToolError

from ..build import cuda_bundle, manifest
from ..definitions.activation import Entry
from .driver import Device, DriverError


@cache
def module(device: Device, entry: Entry, folder: Path | None) -> Any:
    """A loaded module that has the entry's kernels. Without a bundle's folder, they are compiled."""
    if folder is None:
        return _load_one(device, manifest.read(cuda_bundle.for_one_kernel(entry, device.architecture)))
    bundle, loaded = _open(device, folder)
    if entry not in bundle.entries:
        raise InputError(f"the CUDA bundle was compiled without {entry.name}")
    if not isinstance(loaded, MissingToolError):
        return loaded
    try:
        return _load_one(device, manifest.read(cuda_bundle.recompiled(bundle, entry, device.architecture)))
    except MissingToolError as error:
        raise MissingToolError(f"{loaded}. Compiling its source for this GPU failed too: {error}") from error


def forget() -> None:
    module.cache_clear()
    _open.cache_clear()


@cache
def _open(device: Device, folder: Path) -> tuple[manifest.Bundle, Any]:
    """The bundle, with its module or else the error that says why there is none."""
    bundle = manifest.read(folder)
    cuda_bundle.check_launchable(bundle)
    try:
        return bundle, _load_one(device, bundle)
    except MissingToolError as error:
        return bundle, error


def _load_one(device: Device, bundle: manifest.Bundle) -> Any:
    refusals = []
    for architecture, kind in images_for(device.architecture, bundle.target["architectures"]):
        path = cuda_bundle.image_path(bundle.folder, architecture, kind)
        try:
            return device.load(path.read_bytes())
        except DriverError as error:
            refusals.append(f"for {path.name}, {error}")
    if not refusals:
        raise MissingToolError(
            f"{bundle.folder} is for {bundle.target['name']}, but this GPU is sm_{device.architecture}"
        )
    raise MissingToolError(f"{bundle.folder} does not load: {'; '.join(refusals)}{_version_advice(device, bundle)}")


def _version_advice(device: Device, bundle: manifest.Bundle) -> str:
    compiler, (major, minor) = bundle.tools["nvrtc"], device.driver_version
    if tuple(map(int, compiler.split("."))) <= device.driver_version:
        return ""
    package = "the cuda12 extra's nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    return (
        f". NVRTC {compiler} compiled it, but the driver is for CUDA {major}.{minor}, and loads neither PTX from a "
        "newer NVRTC nor a cubin from a newer major release. "
        f"Update the driver, or compile with {package}=={major}.{minor}.*"
    )
