"""`onnx-act bench`."""

from pathlib import Path
from typing import Any

import click

from onnx_act_kernels import files
from onnx_act_kernels.errors import InputError, MismatchError

from ..benchmarks.timing import duration
from ..documents import to_json
from . import options
from .output import example, table
from .overwriting import refuse_overwriting

FORMAT = {"format": "onnx-act benchmark", "version": 1}


@click.command(epilog=example("bench --activation elu,prelu", "bench model.onnx --threads 2"))
@click.argument("subject", required=False, type=options.PATH, metavar="[MODEL_OR_CUDA_BUNDLE]")
@click.option("--threads", type=click.IntRange(1, 256), default=1, show_default=True)
@options.activations
@options.dtypes
@options.directions
@options.choices("--size", "sizes", ("100K", "1M", "32M"))
@options.model_inputs
@options.json_file
def bench(subject: Path | None, threads: int, json_file: Path | None, **settings: Any) -> None:
    """Time our kernels beside stock ONNX Runtime and a copy, by default in float32 at 100K and 1M elements.

    Given a model, time that. Given a CUDA bundle, validate it on the GPU and time it beside PyTorch.
    """
    refuse_overwriting([json_file], [subject, *options.activation_files(settings["activations"])], settings["inputs"])
    if subject is None:
        results = _kernels(threads, settings)
    elif subject.is_dir():
        results = _cuda_bundle(subject, settings)
    else:
        results = _model(subject, threads, settings)
    if json_file:
        files.write(json_file, to_json(FORMAT | {"threads": threads, "results": results}))


def show_model_timings(seconds: dict[str, float]) -> None:
    stock = next(iter(seconds.values()))
    table(("", "time", "speed"), [(name, duration(value), f"{stock / value:.2f}×") for name, value in seconds.items()])


def _chosen(settings: dict[str, Any], dtypes: Any) -> list:
    from ..definitions.activation import DIRECTIONS
    from ..definitions.catalogue import ACTIVATIONS, entries

    return entries(
        settings["activations"] or ACTIVATIONS, settings["directions"] or DIRECTIONS, settings["dtypes"] or dtypes
    )


def _kernels(threads: int, settings: dict[str, Any]) -> list[dict]:
    from ..benchmarks import kernels
    from ..benchmarks.workloads import SHAPES, Workload
    from ..build import host
    from ..progress import track

    jobs = [(entry, size) for entry in _chosen(settings, ["float32"]) for size in settings["sizes"] or ("100K", "1M")]
    host.prepare([entry for entry, _ in jobs])
    peers = {kernels.STOCK: kernels.stock}
    results = [
        kernels.measure(Workload.of(entry, SHAPES[size]), size, peers, threads) for entry, size in track(jobs, "timing")
    ]
    rows = []
    for result in results:
        seconds = result["seconds"]
        ratios = (
            f"{seconds[name] / seconds[kernels.OURS]:.2f}×" if name in seconds else ""
            for name in (kernels.STOCK, kernels.COPY)
        )
        rows.append(
            (result["kernel"], result["case"], f"{result['elements'] / seconds[kernels.OURS] / 1e9:.2f}", *ratios)
        )
    table(("kernel", "size", "G elements/s", "vs ONNX Runtime", "vs a copy"), rows)
    return results


def _model(path: Path, threads: int, settings: dict[str, Any]) -> list[dict]:
    from ..benchmarks import models
    from ..validation.inputs import feeds_for
    from ..validation.running import open_runnable

    model = open_runnable(path)
    feed = feeds_for(model, settings["inputs"], settings["shapes"], settings["seed"])[0]
    seconds = models.time_calls(models.checked_sessions(path, model, feed, threads), feed, seconds=2)
    show_model_timings(seconds)
    return [{"model": str(path), "seconds": seconds}]


def _cuda_bundle(folder: Path, settings: dict[str, Any]) -> list[dict]:
    from ..build import manifest
    from ..validation.api import validate
    from .validate import show

    bundle = manifest.read(folder)
    if not bundle.is_cuda:
        raise InputError(f"{folder} is a CPU bundle; `onnx-act bench` without it times this machine's kernels")
    show(report := validate(folder))
    if not report.ok:
        raise MismatchError("the bundle failed validation, so it was not timed")
    from ..benchmarks import gpu

    results = list(
        gpu.benchmark(
            folder,
            [entry for entry in _chosen(settings, ["float32", "float16", "bfloat16"]) if entry in bundle.entries],
        )
    )
    rows = []
    for result in results:
        ours = result["seconds"]["onnx-act"]
        ratios = (
            f"{result['seconds'][name] / ours:.2f}×" if name in result["seconds"] else ""
            for name in ("eager", "torch.compile")
        )
        rows.append((result["kernel"], result["case"], duration(ours), f"{result['of_copy']:.0%}", *ratios))
    table(("kernel", "case", "time", "of copy bandwidth", "vs eager", "vs torch.compile"), rows)
    return results
