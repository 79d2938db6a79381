"""Time whole models in stock ONNX Runtime, through each way of using us, and in OpenVINO."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

import onnx_act as oa
import peers
from model_inputs import feed_for
from onnx_act.benchmarks import models
from onnx_act.benchmarks.timing import duration, interleave
from onnx_act.cli import main, options
from onnx_act.cli.output import table
from onnx_act.inspection.costs import node_times
from onnx_act.models import elementwise
from onnx_act.models.loading import Model
from onnx_act.models.saving import save
from onnx_act.ort import runtime
from onnx_act.progress import track
from onnx_act.validation.inputs import Feed
from onnx_act.validation.running import open_runnable

STANDARD, OPENVINO = "standard file", "OpenVINO"
HEADER = ("model", "stock", "ceiling", "session", "2 threads", "no layout", "standard", "custom", "+ library", OPENVINO)
FREE_AT_CEILING = {
    *elementwise.OP_TYPES,
    *elementwise.RUNTIME_ACTIVATIONS,
    *("BatchNormalization", "ReorderInput", "ReorderOutput"),
}
Calls = dict[str, Callable[[], object]]


@click.command(help=__doc__, epilog="Example: python tools/benchmark_models.py model.onnx --own")
@click.argument("paths", nargs=-1, type=options.PATH)
@click.option("--own", is_flag=True, help="Also export and time the networks in networks.py. Needs PyTorch.")
@click.option("--repeats", default=3, show_default=True, help="Each has new sessions, and so other memory pages.")
def benchmark(paths: tuple[Path, ...], own: bool, repeats: int) -> None:
    table(HEADER, [_row(path, repeats) for path in track([*paths, *(_own_models() if own else ())], "timing")])


def _own_models() -> list[Path]:
    import networks

    paths = [Path("build/networks", f"{name}.onnx") for name in networks.NETWORKS]
    for path, (make, shape) in zip(paths, networks.NETWORKS.values(), strict=True):
        save(Model(networks.export(make(), shape)), path)
    return paths


def _row(path: Path, repeats: int) -> list[str]:
    model = open_runnable(path)
    feed = feed_for(path, model)
    one = [interleave(_every_way(path, model, feed), seconds=2) for _ in range(repeats)]
    two = [interleave(_session_and_stock(path, feed, threads=2), seconds=0.7) for _ in range(repeats)]
    planar = [interleave(_session_and_stock(path, feed, 1, ["NchwcTransformer"]), seconds=0.7) for _ in range(repeats)]
    return [
        path.stem,
        duration(statistics.median(run[models.STOCK] for run in one)),
        f"{_ceiling(model, feed):.2f}×",
        *(_gain(runs, models.SESSION) for runs in (one, two, planar)),
        *(_gain(one, name) for name in (STANDARD, models.FILE, models.FILE_WITH_LIBRARY, OPENVINO)),
    ]


def _gain(runs: list[dict[str, float]], name: str) -> str:
    return f"{statistics.median(run[models.STOCK] / run[name] for run in runs):.2f}×" if name in runs[0] else ""


def _every_way(path: Path, model: Model, feed: Feed) -> Calls:
    sessions = models.checked_sessions(path, model, feed, threads=1)
    sessions[STANDARD] = runtime.session(oa.optimize(path, "standard").SerializeToString(), models.options(1))
    calls: Calls = {name: partial(session.run, None, feed) for name, session in sessions.items()}
    if OPENVINO in peers.PEERS:
        request = peers.openvino_request(model.proto, threads=1)
        calls[OPENVINO] = partial(request.infer, feed, share_inputs=True, share_outputs=True)
    return calls


def _session_and_stock(path: Path, feed: Feed, threads: int, disabled: list[str] | None = None) -> Calls:
    classes = {models.STOCK: runtime.StockSession, models.SESSION: oa.InferenceSession}
    return {
        name: partial(kind(path, models.options(threads), disabled_optimizers=disabled).run, None, feed)
        for name, kind in classes.items()
    }


def _ceiling(model: Model, feed: Feed) -> float:
    """What stock would gain if its element-wise nodes and layout changes took no time."""
    shares = []
    for run in node_times(model, feed):
        left = sum(node.seconds for node in run if node.op_type not in FREE_AT_CEILING)
        shares.append(sum(node.seconds for node in run) / left)
    return statistics.median(shares)


if __name__ == "__main__":
    main(command=benchmark)
