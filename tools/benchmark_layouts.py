"""Time awkward inputs against their tidy neighbours, two threads against one, and the cost of a small call."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import onnx_act as oa
from onnx_act.benchmarks.timing import interleave
from onnx_act.benchmarks.workloads import PAGE, SHAPES, Workload, placed
from onnx_act.cli.output import table
from onnx_act.definitions.activation import Entry
from onnx_act.definitions.catalogue import entries
from onnx_act.progress import track

TIDY = (4, 32, 56, 56)
NAMES = ("relu", "leaky_relu", "prelu", "elu", "selu", "silu", "gelu")
CHOSEN = entries(NAMES, dtypes=("float32", "float16"))


def changed(work: Workload, change: Callable[[str, np.ndarray], np.ndarray]) -> Workload:
    return replace(
        work, tensors=work.tensors | {name: change(name, work.tensors[name]) for name in work.entry.signature.elements}
    )


def filled(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    target[...] = source
    return target


def variants(entry: Entry) -> dict[str, Workload]:
    tidy, tiny = Workload.of(entry, TIDY), np.finfo(entry.dtype).smallest_normal / 8
    return {
        "tidy": tidy,
        "odd": Workload.of(entry, (4, 31, 55, 59)),
        "7×7": Workload.of(entry, (16, 512, 7, 7)),
        "2×2": Workload.of(entry, (196, 512, 2, 2)),
        "C last": changed(
            tidy, lambda name, t: filled(placed((4, 56, 56, 32), entry.dtype, name).transpose(0, 3, 1, 2), t)
        ),
        "3 C last": changed(
            Workload.of(entry, (1, 3, 366, 366)), lambda _, t: t.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        ),
        "unaligned": changed(tidy, lambda name, t: filled(placed(TIDY, entry.dtype, name, t.itemsize), t)),
        "adjacent": changed(tidy, lambda _, t: filled(placed(TIDY, entry.dtype, "out", PAGE - 128), t)),
        "strided": changed(tidy, lambda _, t: np.repeat(t, 2, -1)[..., ::2]),
        "no out": tidy,
        "subnormal": changed(tidy, lambda name, t: filled(placed(TIDY, entry.dtype, name), t * tiny)),
        "NaN": changed(tidy, lambda name, t: filled(placed(TIDY, entry.dtype, name), t * np.nan)),
    }


def checked_call(work: Workload, allocates: bool = False) -> Callable[[], object]:
    call = work.call(work.tensors, None if allocates else work.empty())
    work.check("onnx-act", call()[0] if len(work.entry.outputs) > 1 else call())
    return call


def awkward(entry: Entry) -> dict[str, str]:
    works = variants(entry)
    calls = {name: checked_call(work, name == "no out") for name, work in works.items()}
    strided = [works["strided"].tensors[name] for name in entry.signature.elements]
    out = works["strided"].empty()
    seconds = interleave(calls | {"copy": lambda: [filled(out, tensor) for tensor in strided]}, 1)
    each = {name: seconds[name] / work.tensors["x"].size for name, work in works.items()}
    ratios = {name: value / each["tidy"] for name, value in each.items() if name != "tidy"}
    return {
        name: f"{value:.2f}"
        for name, value in (ratios | {"strided ÷ its copy": seconds["strided"] / seconds["copy"]}).items()
    }


def two_threads(entry: Entry) -> dict[str, str]:
    def on(threads: int, call: Callable[[], object]) -> None:
        oa.set_num_threads(threads)
        call()

    gains = {}
    for label, shape in {"20K": (1, 8, 50, 50), "50K": (1, 16, 56, 56), "200K": (1, 64, 56, 56), **SHAPES}.items():
        call = checked_call(Workload.of(entry, shape))
        seconds = interleave({str(threads): partial(on, threads, call) for threads in (1, 2)})
        gains[label] = f"{seconds['1'] / seconds['2']:.2f}"
    oa.set_num_threads(1)
    return gains


def small_call(entry: Entry) -> dict[str, str]:
    import torch

    work = Workload.of(entry, (1, 4, 4, 4))
    arguments = [
        torch.from_numpy(tensor.ravel() if name == "slope" else tensor) for name, tensor in work.tensors.items()
    ]
    seconds = interleave(
        {"ours": checked_call(work, True), "torch": partial(getattr(torch.nn.functional, entry.function), *arguments)}
    )
    return {name: f"{value * 1e6:.2f}" for name, value in seconds.items()} | {
        "ratio": f"{seconds['ours'] / seconds['torch']:.2f}"
    }


if __name__ == "__main__":
    oa.set_num_threads(1)
    for title, measure, chosen in (
        ("Time per element over the tidy case's, at 400K elements", awkward, CHOSEN),
        ("Speed on two threads over one", two_threads, CHOSEN),
        (
            "Microseconds for 64 elements, beside torch.nn.functional",
            small_call,
            entries(NAMES, directions=["forward"], dtypes=["float32"]),
        ),
    ):
        rows = {entry.name: measure(entry) for entry in track(chosen, title)}
        print(f"\n{title}")
        table(("", *next(iter(rows.values()))), [(name, *row.values()) for name, row in rows.items()])
