"""Time every kernel beside the fastest other library, on one thread. Writes a table, JSON and a chart."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click
from matplotlib.figure import Figure

from onnx_act.benchmarks.kernels import COPY, OURS, measure
from onnx_act.benchmarks.workloads import SHAPES, Workload
from onnx_act.build import host
from onnx_act.cli import main, options
from onnx_act.cli.bench import FORMAT
from onnx_act.cli.output import table
from onnx_act.definitions.activation import DIRECTIONS
from onnx_act.definitions.catalogue import ACTIVATIONS, entries
from onnx_act.documents import to_json
from onnx_act.inspection.plots import save
from onnx_act.progress import track
from onnx_act_kernels import files
from onnx_act_kernels.dtypes import DTYPES
from peers import PEERS

MATRIX_TYPES = ("float32", "float16", "bfloat16")


@click.command(help=__doc__, epilog="Example: python tools/benchmark_peers.py --activation elu --size 1M")
@options.activations
@options.dtypes
@options.directions
@options.choices("--size", "sizes", SHAPES)
@options.choices("--peer", "peers", PEERS)
@click.option(
    "-o", "--output", type=options.PATH, default="build/peers", show_default=True, help="Gets .json and .png."
)
def benchmark(activations: list, dtypes: list, directions: list, sizes: list, peers: list, output: Path) -> None:
    chosen = entries(
        activations or ACTIVATIONS, directions or DIRECTIONS, dtypes or [name for name in DTYPES if name != "uint8"]
    )
    host.prepare(chosen)
    results: list[dict[str, Any]] = []
    for entry, size in track([(entry, size) for entry in chosen for size in sizes or SHAPES], "timing"):
        result = measure(
            Workload.of(entry, SHAPES[size]), size, {name: PEERS[name] for name in peers or PEERS}, seconds=0.5
        )
        others = {name: value for name, value in result["seconds"].items() if name not in (OURS, COPY)}
        if fastest := min(others, key=others.__getitem__, default=None):
            ratio = others[fastest] / result["seconds"][OURS]
            results.append(
                result | {"dtype": entry.dtype, "function": entry.function, "fastest": fastest, "ratio": ratio}
            )
    table(
        ("kernel", "size", "G elem/s", "vs copy", "vs fastest", "fastest", *(f"vs {name}" for name in PEERS)),
        map(_row, results),
    )
    for label, types in (("the matrix", MATRIX_TYPES), *((name, (name,)) for name in DTYPES)):
        if ratios := [result["ratio"] for result in results if result["dtype"] in types]:
            click.echo(
                f"{label}: geometric mean {geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×, {len(ratios)} cases"
            )
    files.write(output.with_suffix(".json"), to_json(FORMAT | {"threads": 1, "results": results}))
    save(_chart(results), output.with_suffix(".png"))


def _row(result: dict[str, Any]) -> list[str]:
    seconds = result["seconds"]
    ratios = [
        f"{seconds[name] / seconds[OURS]:.2f}" if name in seconds else "" for name in (COPY, result["fastest"], *PEERS)
    ]
    speed = f"{result['elements'] / seconds[OURS] / 1e9:.2f}"
    return [result["kernel"], result["case"], speed, *ratios[:2], result["fastest"], *ratios[2:]]


def _chart(results: list[dict[str, Any]]) -> Figure:
    types, functions, sizes = (
        list(dict.fromkeys(result[key] for result in results)) for key in ("dtype", "function", "case")
    )
    figure = Figure((1.5 + 2 * len(types), 1.5 + 0.22 * len(functions)), layout="constrained")
    for dtype, axes in zip(
        types, figure.subplots(1, len(types), sharex=True, sharey=True, squeeze=False)[0], strict=True
    ):
        for size, marker in zip(sizes, "o^s", strict=False):
            shown = [result for result in results if (result["dtype"], result["case"]) == (dtype, size)]
            axes.plot(
                [r["ratio"] for r in shown],
                [functions.index(r["function"]) for r in shown],
                marker,
                label=size,
                alpha=0.8,
            )
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set(title=dtype, yticks=range(len(functions)), yticklabels=functions, ylim=(len(functions) - 0.5, -0.5))
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), title="elements", loc="outside right upper")
    figure.supxlabel("our speed over the fastest peer's, one thread")
    return figure


if __name__ == "__main__":
    main(command=benchmark)
