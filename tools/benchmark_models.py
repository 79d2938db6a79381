"""Time whole models in stock ONNX Runtime, through each way of using us, and in OpenVINO; with load time and memory."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import click
import numpy as np

import onnx_act as oa
import peers
from onnx_act.benchmarks import models
from onnx_act.benchmarks.timing import duration, interleave
from onnx_act.cli import main, options
from onnx_act.cli.output import table
from onnx_act.models.loading import Model
from onnx_act.models.saving import save
from onnx_act.progress import track
from onnx_act.validation.inputs import feeds_for
from onnx_act.validation.running import open_runnable

# Stock PRelu's speed depends on the signs that reach it, so image models get inputs in their own range.
RANGES = {"minifasnet": 255, "upscaler": 1}
SHAPES = {"spectrogram_selu": {"": (1, 1, 24, 400)}, "upscaler_prelu": {"": (1, 3, 96, 96)}}
PEAK_MEMORY = """
import sys, numpy as np, onnx_act, onnxruntime
session = sys.modules[sys.argv[1]].InferenceSession(sys.argv[2])
session.run(None, {value.name: np.ones(eval(sys.argv[3]), sys.argv[4]) for value in session.get_inputs()})
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@click.command(help=__doc__, epilog="Example: python tools/benchmark_models.py model.onnx --own")
@click.argument("paths", nargs=-1, type=options.PATH)
@click.option("--own", is_flag=True, help="Also export and time the networks in networks.py. Needs PyTorch.")
def benchmark(paths: tuple[Path, ...], own: bool) -> None:
    rows = [_row(path) for path in track([*paths, *(_own_models() if own else ())], "timing")]
    header = (
        "model",
        "stock",
        "session",
        "2 threads",
        "file",
        "+ library",
        "OpenVINO",
        "stock load",
        "our load",
        "peak MB",
    )
    table(header, rows)


def _own_models() -> list[Path]:
    import networks

    paths = [Path("build/networks", f"{name}.onnx") for name in networks.NETWORKS]
    for path, (make, shape) in zip(paths, networks.NETWORKS.values(), strict=True):
        save(Model(networks.export(make(), shape)), path)
    return paths


def _row(path: Path) -> list[str]:
    import onnxruntime as ort  # only after onnx_act, which turns its telemetry off

    model = open_runnable(path)
    feed = feeds_for(model, shapes=SHAPES.get(path.stem))[0]
    if top := RANGES.get(path.stem.partition("_")[0]):
        feed = {name: np.random.default_rng(0).uniform(0, top, x.shape).astype(x.dtype) for name, x in feed.items()}
    calls = {
        name: partial(session.run, None, feed)
        for name, session in models.checked_sessions(path, model, feed, 1).items()
    }
    if "OpenVINO" in peers.PEERS:
        calls["OpenVINO"] = partial(
            peers.openvino_request(model.proto, 1).infer, feed, share_inputs=True, share_outputs=True
        )
    one = interleave(calls, 4)
    sessions = models.checked_sessions(path, model, feed, 2)
    two = models.time_calls({name: sessions[name] for name in (models.STOCK, models.SESSION)}, feed, 2)
    load = interleave({m.__name__: partial(m.InferenceSession, path, models.options(1)) for m in (ort, oa)}, 1)

    def gain(seconds: dict[str, float], name: str) -> str:
        return f"{seconds[models.STOCK] / seconds[name]:.2f}×" if name in seconds else ""

    x = next(iter(feed.values()))
    commands = ([sys.executable, "-c", PEAK_MEMORY, module, str(path), str(x.shape), x.dtype.name] for module in load)
    peaks = " / ".join(f"{int(subprocess.check_output(command)) / 1024:.0f}" for command in commands)
    gains = [
        gain(one, models.SESSION),
        gain(two, models.SESSION),
        *(gain(one, n) for n in (models.FILE, models.FILE_WITH_LIBRARY, "OpenVINO")),
    ]
    stock_load, our_load = load.values()
    return [
        path.stem,
        duration(one[models.STOCK]),
        *gains,
        duration(stock_load),
        f"{our_load / stock_load:.1f}×",
        peaks,
    ]


if __name__ == "__main__":
    main(command=benchmark)
