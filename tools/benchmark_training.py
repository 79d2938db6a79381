"""Time forward plus backward through autograd: our layers beside PyTorch eager and `torch.compile`."""

import copy
import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import networks
from onnx_act.benchmarks.timing import duration, interleave
from onnx_act.cli.output import table
from onnx_act.progress import track
from onnx_act.torch import convert

LAYERS = (networks.prelu(64), nn.ELU(), nn.SELU())
LARGE, SMALL = (4, 64, 56, 56), (1, 64, 4, 4)


def both_passes(layer: Any, x: Any, dy: Any) -> Callable[[], Any]:
    inputs = [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), inputs, dy)


def saved_bytes(model: Any, x: Any) -> int:
    storages: dict[int, int] = {}

    def note(tensor: Any) -> Any:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storages.values())


def layer_row(layer: Any, shape: tuple[int, ...], threads: int) -> list[Any]:
    torch.set_num_threads(threads)
    torch.compiler.reset()
    x, dy, ours = torch.randn(shape, requires_grad=True), torch.randn(shape), convert(copy.deepcopy(layer))
    compiled = torch.compile(layer, dynamic=False)
    calls = {
        name: both_passes(each, x, dy) for name, each in (("ours", ours), ("eager", layer), ("compiled", compiled))
    }
    torch.testing.assert_close(calls["ours"](), calls["eager"](), rtol=1e-4, atol=1e-3)
    seconds = interleave(calls, 1.5)
    ratios = (f"{seconds[name] / seconds['ours']:.2f}×" for name in ("eager", "compiled"))
    saved = f"{saved_bytes(ours, x):,} / {saved_bytes(layer, x):,}"
    return [type(layer).__name__, "×".join(map(str, shape)), threads, duration(seconds["ours"]), *ratios, saved]


def step_row(threads: int, memory_format: Any) -> list[Any]:
    torch.set_num_threads(threads)
    x, labels = torch.randn(8, 3, 112, 112).contiguous(memory_format=memory_format), torch.randint(10, (8,))
    eager = networks.mobile_face_net().to(memory_format=memory_format)

    def stepper(model: Any) -> Callable[[], None]:
        optimiser = torch.optim.SGD(model.parameters(), 0.01)

        def step() -> None:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimiser.step()

        return step

    seconds = interleave({"ours": stepper(convert(copy.deepcopy(eager))), "eager": stepper(eager)}, rounds=7)
    layout = str(memory_format).removeprefix("torch.")
    return [
        "training step",
        layout,
        threads,
        duration(seconds["ours"]),
        f"{seconds['eager'] / seconds['ours']:.2f}×",
        "",
        "",
    ]


def keep_freed_memory() -> None:
    """Or glibc hands some tensors back to the system, and chance page faults swamp every contender's time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 32 << 20)


if __name__ == "__main__":
    keep_freed_memory()
    jobs = [(layer, *setting) for setting in ((LARGE, 1), (LARGE, 2), (SMALL, 1)) for layer in LAYERS]
    rows = [layer_row(*job) for job in track(jobs, "layers")]
    rows += [
        step_row(threads, layout) for layout in (torch.contiguous_format, torch.channels_last) for threads in (1, 2)
    ]
    table(("", "shape", "threads", "ours", "vs eager", "vs compile", "bytes saved: ours / eager"), rows)
