"""Packs arguments and launches the CUDA kernels of a bundle."""

import ctypes
import os
import struct
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from onnx_act_kernels.cuda import geometry
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError, InputTypeError

from ..definitions.activation import Entry
from . import driver

_chosen_bundle: Path | None = None


class Queue(NamedTuple):
    device: int
    stream: int


def use_bundle(folder: str | os.PathLike | None) -> None:
    """Take the CUDA kernels from a bundle that `onnx-act compile` made, instead of compiling them on first use."""
    global _chosen_bundle
    _chosen_bundle = None if folder is None else Path(folder).absolute()
    _load.cache_clear()
    _prepare.cache_clear()


def argument_codes(entry: Entry, launch: geometry.Launch) -> str:
    """One `struct` code per argument of the kernel."""
    pointers, real = geometry.pointers(launch.layout, entry.signature), "d" if entry.computing == "float64" else "f"
    return "P" * len(pointers) + "q" * len(launch.sizes) + real * len(entry.params)


def argument_offsets(codes: str) -> list[int]:
    return [struct.calcsize(codes[: at + 1]) - struct.calcsize(code) for at, code in enumerate(codes)]


class _Call:
    """One kernel at one shape, with a buffer for its arguments."""

    def __init__(self, entry: Entry, launch: geometry.Launch, device: driver.Device) -> None:
        self.device, self.launch, self.sizes = device, launch, tuple(launch.sizes.values())
        self.function = device.function(_module(device, entry), geometry.symbol(entry.kernel_name, launch.layout))
        names = (*entry.inputs, *entry.outputs, geometry.PARTIALS)
        self.arrays = [names.index(name) for name in geometry.pointers(launch.layout, entry.signature)]
        codes = argument_codes(entry, launch)
        self.packer, self.lock = struct.Struct(codes), threading.Lock()
        self.buffer = ctypes.create_string_buffer(self.packer.size)
        self.table = (ctypes.c_void_p * len(codes))(
            *(ctypes.addressof(self.buffer) + at for at in argument_offsets(codes))
        )

    def __call__(self, addresses: list, params: tuple, stream: int) -> None:
        with self.lock:  # the driver copies the arguments before it returns
            self.packer.pack_into(self.buffer, 0, *[addresses[at] for at in self.arrays], *self.sizes, *params)
            self.device.launch(
                self.function, self.launch.blocks, self.launch.threads, stream, ctypes.addressof(self.table)
            )


def launch(
    entry: Entry, addresses: list[int], sizes: tuple, params: tuple, queue: Queue, allocate: Callable[[int], tuple]
) -> None:
    """`addresses` are those of the inputs and outputs. Returns without waiting for the GPU.

    `allocate` gives an array of that many float64 values and its address. Its allocator keeps it for the stream's work.
    """
    calls, partial_sums = _prepare(entry, sizes, queue.device)
    if entry.signature.summed_outputs:
        _kept_until_queued, address = allocate(partial_sums)
        addresses = [*addresses, address]
    for call in calls:
        call(addresses, params, queue.stream)


@lru_cache(maxsize=4096)
def _prepare(entry: Entry, sizes: tuple[int, int, int], ordinal: int) -> tuple[list[_Call], int]:
    if entry.quantized:
        raise InputTypeError(f"there are no {entry.dtype} kernels for CUDA")
    launches, partial_sums = geometry.plan(entry.signature, DTYPES[entry.dtype].size, *sizes)
    return [_Call(entry, launch, driver.device(ordinal)) for launch in launches if launch.blocks], partial_sums


def _module(device: driver.Device, entry: Entry) -> Any:
    from ..build import cuda_bundle

    chosen = _chosen_bundle or os.environ.get("ONNX_ACT_CUDA_BUNDLE")
    module, held = _load(device, chosen or cuda_bundle.for_one_kernel(entry, device.architecture))
    if entry not in held:
        raise InputError(f"the CUDA bundle was compiled without {entry.name}")
    return module


@cache
def _load(device: driver.Device, folder: str | Path) -> tuple[Any, list[Entry]]:
    from ..build import cuda_bundle, manifest

    bundle = manifest.read(folder)
    return device.load(cuda_bundle.image_for(bundle, device.architecture)), bundle.entries
