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

COPY, OURS, EAGER, COMPILED = "copy", "onnx-act", "eager", "torch.compile"
SMALL, LARGE = "100K", "32M"
# Label, shape, and how the tensors lie in memory.
CASES = (
    (SMALL, SHAPES[SMALL], "dense"),
    (LARGE, SHAPES[LARGE], "dense"),
    ("32M unaligned", SHAPES[LARGE], "unaligned"),
)
CASES_WITH_BROADCASTS = (
    ("32M channels last", SHAPES[LARGE], "channels last"),
    ("26M 7×7", (1024, 512, 7, 7), "dense"),
    ("32M 3 channels last", (214, 3, 224, 224), "channels last"),
)


def benchmark(folder: Path, chosen: list[Entry]) -> Iterator[dict[str, Any]]:
    """Seconds on the device per call, from replays of captured graphs, and seconds on the host per small call."""
    use_bundle(folder)
    # A graph cannot capture the default stream, and autograd returns to the stream of the forward pass.
    with torch.cuda.stream(torch.cuda.Stream()):
        for entry in track(chosen, "timing"):
            for label, shape, placement in CASES + (CASES_WITH_BROADCASTS if entry.signature.broadcasts else ()):
                yield _measure(entry, label, shape, placement)


def _measure(entry: Entry, label: str, shape: tuple[int, ...], placement: str) -> dict[str, Any]:
    work, elements = Workload.of(entry, (2, *shape[1:])), entry.signature.elements
    tensors = {name: from_numpy(tensor).cuda() for name, tensor in work.tensors.items()}
    tensors |= {name: _enlarged(tensors[name], shape, placement) for name in elements}
    out, aligned_x = torch.empty_like(tensors["x"]), tensors["x"].clone()
    calls = {OURS: work.call(tensors, out)}
    calls[OURS]()
    images = min(shape[0], 2)
    work.tensors |= {name: work.tensors[name][:images] for name in elements}
    work.check(OURS, to_numpy(out[:images].contiguous()))
    if not entry.quantized:
        calls[EAGER] = torch_peer.eager(work, tensors, out)
    host = interleave(calls, seconds=0.1) if label == SMALL else {}
    calls[COPY] = lambda: out.copy_(aligned_x)
    if label == LARGE and not entry.quantized:
        calls[COMPILED] = torch_peer.compiled(work, tensors, out)
    repeats = 100 if label == SMALL else 10
    seconds = interleave({name: _replayer(call, repeats) for name, call in calls.items()}, seconds=0.05)
    seconds = {name: value / repeats for name, value in seconds.items()}
    arrays_moved = len(elements) + len(entry.signature.element_outputs)
    of_copy = seconds[COPY] * (arrays_moved / 2) / seconds[OURS]
    return {"kernel": entry.name, "case": label, "seconds": seconds, "of_copy": of_copy, "host_seconds": host}


def _enlarged(placed: Any, shape: tuple[int, ...], placement: str) -> Any:
    placed = placed.repeat(shape[0] // 2 + 1, 1, 1, 1)[: shape[0]]
    if placement == "unaligned":
        return placed.new_empty(placed.numel() + 1)[1:].view(shape).copy_(placed)
    return placed.contiguous(memory_format=torch.channels_last) if placement == "channels last" else placed


def _replayer(call: Callable[[], Any], repeats: int) -> Callable[[], None]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(repeats):
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return replay
