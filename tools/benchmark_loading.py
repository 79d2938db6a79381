"""Measure what loading a model costs: the first time, later, in memory, and as its graph grows. Linux only."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx

import onnx_act as oa
from model_inputs import feed_for
from onnx_act.benchmarks import models
from onnx_act.benchmarks.timing import duration, interleave
from onnx_act.cli import main, options
from onnx_act.cli.output import table
from onnx_act.ort import runtime
from onnx_act.progress import track
from onnx_act.validation.running import open_runnable

LOAD_AND_RUN = """
import importlib, sys, time, numpy
kind = importlib.import_module(sys.argv[1]).InferenceSession
start = time.perf_counter()
session = kind(sys.argv[2])
seconds = time.perf_counter() - start
session.run(None, dict(numpy.load(sys.argv[3])))
print(seconds, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
BLOCK = "c{0} = Conv(v{0}, w) m{0} = Mul(c{0}, k) s{0} = Sigmoid(m{0}) a{0} = Mul(m{0}, s{0}) v{1} = Add(a{0}, v{0})"
NODES_PER_BLOCK = 5


@click.command(help=__doc__, epilog="Example: python tools/benchmark_loading.py model.onnx")
@click.argument("paths", nargs=-1, type=options.PATH)
def benchmark(paths: tuple[Path, ...]) -> None:
    header = ("model", "first load", "stock load", "warm load", "ratio", "peak MB, stock", "ours")
    table(header, [_row(path) for path in track(paths, "loading")])
    table(("nodes", "stock load", "warm load"), [_chain_row(nodes) for nodes in (500, 5000)])


def _row(path: Path) -> list[str]:
    stock, ours = _warm_loads(path)
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, allow_pickle=False, **feed_for(path, open_runnable(path)))
        empty_cache = os.environ | {"ONNX_ACT_CACHE_DIR": str(Path(folder, "cache"))}

        def in_new_process(module: str) -> list[float]:
            command = [sys.executable, "-c", LOAD_AND_RUN, module, str(path), str(inputs)]
            return list(map(float, subprocess.check_output(command, env=empty_cache).split()))

        first_seconds, _ = in_new_process("onnx_act")
        peaks = [f"{in_new_process(module)[1] / 1024:.0f}" for module in ("onnxruntime", "onnx_act")]
    return [path.stem, f"{first_seconds:.1f} s", duration(stock), duration(ours), f"{ours / stock:.1f}×", *peaks]


def _warm_loads(source: Path | bytes) -> list[float]:
    """Stock's seconds, and ours."""
    loads = {kind.__module__: partial(_load, kind, source) for kind in (runtime.StockSession, oa.InferenceSession)}
    return list(interleave(loads, seconds=1, rounds=3).values())


def _load(kind: type, source: Path | bytes) -> None:
    kind(source, models.options(1))


def _chain_row(nodes: int) -> list[str]:
    blocks = nodes // NODES_PER_BLOCK
    body = " ".join(BLOCK.format(at, at + 1) for at in range(blocks))
    header = f'<ir_version: 8, opset_import: ["": 17]> chain (float[1, 16, 32, 32] v0) => (float[] v{blocks})'
    proto = onnx.parser.parse_model(f"{header} {{ {body} }}")
    for name, shape in (("w", (16, 16, 1, 1)), ("k", (1,))):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(shape, 0.01, np.float32), name))
    return [str(nodes), *map(duration, _warm_loads(proto.SerializeToString()))]


if __name__ == "__main__":
    main(command=benchmark)
