"""The CUDA kernels beside PyTorch eager, `torch.compile` and a device-to-device copy."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..arrays.torch_tensors import from_numpy, to_numpy
from ..cuda import use_bundle
from ..definitions.activation import Entry
from ..progress import track
from . import torch_peer
from .timing import interleave
from .workloads import SHAPES, Workload

LARGE = (640, 64, 56, 56)
# Label, shape, and how the tensors lie in memory.
CASES = (
    ("100K", SHAPES["100K"], "dense"),
    ("1M", SHAPES["1M"], "dense"),
    ("128M", LARGE, "dense"),
    ("128M channels last", LARGE, "channels last"),
    ("26M 7×7", (1024, 512, 7, 7), "dense"),
    ("32M unaligned", SHAPES["32M"], "unaligned"),
)


def benchmark(folder: Path, chosen: list[Entry], with_compile: bool = True) -> Iterator[dict[str, Any]]:
    """Seconds on the device per call, from replays of captured graphs, and seconds on the host per small call."""
    use_bundle(folder)
    for entry in track(chosen, "timing"):
        for label, shape, placement in CASES:
            if ("last" in label or "7×7" in label) and not entry.signature.broadcasts:
                continue
            work = Workload.of(entry, (2, *shape[1:]))
            tensors = {name: from_numpy(tensor).cuda() for name, tensor in work.tensors.items()}
            tensors |= {name: _enlarged(tensors[name], shape, placement) for name in entry.signature.elements}
            out, dense = torch.empty_like(tensors["x"]), torch.empty_like(tensors["x"])
            calls = {"onnx-act": work.call(tensors, out), "eager": torch_peer.eager(work, tensors, out)}
            calls["onnx-act"]()
            images = min(shape[0], 2)
            work.tensors |= {name: work.tensors[name][:images] for name in entry.signature.elements}
            work.check("onnx-act", to_numpy(out[:images].contiguous()))
            host = interleave(calls, 0.02) if label == "100K" else {}
            calls["copy"] = lambda out=out, dense=dense: out.copy_(dense)  # type: ignore[misc]
            if with_compile and label == "128M":
                calls["torch.compile"] = torch_peer.compiled(work, tensors, out)
            repeats = 200 if out.numel() < 1 << 22 else 10
            seconds = interleave({name: _replayer(call, repeats) for name, call in calls.items()}, 0.1)
            seconds = {name: value / repeats for name, value in seconds.items()}
            arrays_moved = len(entry.signature.elements) + len(entry.signature.element_outputs)
            bandwidth = seconds["copy"] * (arrays_moved / 2) / seconds["onnx-act"]
            yield {"kernel": entry.name, "case": label, "seconds": seconds, "of_copy": bandwidth, "host_seconds": host}


def _enlarged(placed: Any, shape: tuple[int, ...], placement: str) -> Any:
    placed = placed.repeat(shape[0] // 2 + 1, 1, 1, 1)[: shape[0]]
    if placement == "unaligned":
        return placed.new_empty(placed.numel() + 1)[1:].view(shape).copy_(placed)
    return placed.contiguous(memory_format=torch.channels_last) if placement == "channels last" else placed


def _replayer(call: Callable[[], Any], repeats: int) -> Callable[[], None]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay
