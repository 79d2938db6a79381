"""Packs arguments and launches the CUDA kernels."""

import ctypes
import os
import struct
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from onnx_act_kernels.cuda import geometry
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import MissingToolError

from ..definitions.activation import Entry
from . import driver

_chosen_bundle: Path | None = None
choices_made = 0
"""How often `use_bundle` was called. Whoever keeps a job must drop it when this changes."""


def use_bundle(folder: str | os.PathLike | None) -> None:
    """Take the CUDA kernels from a bundle that `onnx-act compile` made, instead of compiling them on first use."""
    from . import loading

    global _chosen_bundle, choices_made
    _chosen_bundle = None if folder is None else Path(folder).absolute()
    choices_made += 1
    loading.forget()
    prepare.cache_clear()
    obstacle.cache_clear()


class Job:
    """The launches of one entry at one shape. Only the addresses, the parameters and the stream change."""

    def __init__(self, entry: Entry, sizes: tuple[int, int, int], device: driver.Device, narrow: bool) -> None:
        self._lock = threading.Lock()
        plan = geometry.plan(entry.signature, DTYPES[entry.dtype], sizes, narrow)
        self.partial_sums: int = plan.partial_sums
        arrays = [*entry.inputs, *entry.outputs]
        if self.partial_sums:
            arrays.append(geometry.PARTIALS)
        # The kernels' arguments are in one buffer: the arrays, the parameters, then a null pointer for unused partials.
        codes = "P" * len(arrays) + ("d" if entry.computing == "float64" else "f") * len(entry.params)
        self._buffer = ctypes.create_string_buffer(struct.calcsize(codes + "P"))
        self._pack = struct.Struct(codes).pack_into
        *places, null = (ctypes.addressof(self._buffer) + offset for offset in _offsets(codes + "P"))
        array_places, parameter_places = dict(zip(arrays, places, strict=False)), places[len(arrays) :]
        module, self._sizes, launches = _module(device, entry), [], []
        for launch in plan.launches:
            if not launch.blocks:
                continue
            values = [ctypes.c_int64(size) for size in launch.sizes.values()]
            self._sizes += values
            pointers = [array_places.get(name, null) for name in geometry.pointers(launch.layout, entry.signature)]
            arguments = [*pointers, *map(ctypes.addressof, values), *parameter_places]
            function = device.function(module, geometry.symbol(entry.kernel_name, launch.layout))
            launches.append(driver.ReadyLaunch(function, launch.blocks, launch.threads, arguments))
        self._queue = driver.Launches(device, launches).queue

    def run(self, addresses: list[int], params: Sequence[float], stream: int) -> None:
        """Returns without waiting for the GPU.

        The addresses are those of the inputs, the outputs and, if there are `partial_sums`, room for as many float64.
        """
        with self._lock:  # the driver copies the arguments before it returns
            self._pack(self._buffer, 0, *addresses, *params)
            self._queue(stream)


@lru_cache(maxsize=4096)
def prepare(entry: Entry, sizes: tuple[int, int, int], ordinal: int, narrow: bool = False) -> Job:
    """With `narrow`, the broadcast inputs and their gradients have the 16-bit type of x."""
    return Job(entry, sizes, driver.device(ordinal), narrow)


@cache
def obstacle(entry: Entry, ordinal: int) -> str | None:
    """Why the entry cannot run on that GPU, if it cannot."""
    try:
        _module(driver.device(ordinal), entry)
    except MissingToolError as error:
        return str(error)
    return None


def _offsets(codes: str) -> list[int]:
    return [struct.calcsize(codes[: at + 1]) - struct.calcsize(code) for at, code in enumerate(codes)]


def _module(device: driver.Device, entry: Entry) -> object:
    from . import loading

    chosen = _chosen_bundle or os.environ.get("ONNX_ACT_CUDA_BUNDLE")
    return loading.module(device, entry, Path(chosen) if chosen else None)
