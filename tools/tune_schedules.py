"""Time this machine's kernels under other schedule settings, to choose the numbers in its row of `targets.py`."""

import itertools
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import click

from onnx_act.benchmarks.timing import interleave
from onnx_act.benchmarks.workloads import SHAPES, Workload
from onnx_act.cli import main, options
from onnx_act.cli.output import table
from onnx_act.definitions import broadcasting, formulas
from onnx_act.definitions.catalogue import ACTIVATIONS, DIRECTIONS, Entry, entries
from onnx_act_kernels import targets, toolchain
from onnx_act_kernels.host import HostLibrary


@click.command(help=__doc__, epilog="Example: python tools/tune_schedules.py unroll=2,3,4 --activation elu,selu")
@click.argument("settings", nargs=-1, metavar="FIELD=VALUE,VALUE...")
@options.activations
@options.dtypes
@options.directions
@options.choices("--size", "sizes", SHAPES)
def tune(settings: tuple[str, ...], activations: list, dtypes: list, directions: list, sizes: list) -> None:
    chosen = entries(activations or ACTIVATIONS, directions or DIRECTIONS, dtypes or ("float32", "float16", "bfloat16"))
    grid = {
        field: [int(value) for value in values.split(",")] for field, _, values in (s.partition("=") for s in settings)
    }
    libraries = {
        "/".join(map(str, values)): _build(chosen, dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    }
    rows = {f"{entry.name} {size}": _speeds(entry, size, libraries) for entry in chosen for size in sizes or SHAPES}
    rows["geometric mean"] = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    table(
        (f"G elements/s at {'/'.join(grid)}", *libraries),
        [(name, *(f"{speed:.2f}" for speed in row)) for name, row in rows.items()],
    )


def _build(chosen: list[Entry], changes: dict) -> HostLibrary:
    target = replace(targets.host(), **changes)
    with tempfile.TemporaryDirectory() as name:
        work, library = Path(name), Path(name, target.shared_name(Path(name).name))
        objects = toolchain.compile_kernels([formulas.kernel(entry) for entry in chosen], target, work)
        toolchain.link_shared(target, library, [toolchain.GLUE / "python.c", *objects], work)
        return HostLibrary(library)


def _speeds(entry: Entry, size: str, libraries: dict[str, HostLibrary]) -> list[float]:
    work = Workload.of(entry, SHAPES[size])
    x, slope = work.tensors["x"], work.tensors["slope"].astype(entry.computing) if "slope" in work.tensors else None
    arrays = (
        x,
        work.tensors.get("dy"),
        slope,
        work.empty(),
        slope.copy() if slope is not None and entry.reduces else None,
    )
    sizes = broadcasting.plan(() if slope is None else slope.shape, x.shape)[1].sizes
    calls = {
        name: partial(library.kernel(entry.name), *arrays, *sizes, 1, 0, *work.params.values())
        for name, library in libraries.items()
    }
    for name, call in calls.items():
        call()
        work.check(name, arrays[3])
    return [x.size / seconds / 1e9 for seconds in interleave(calls, 0.1 * len(calls)).values()]


if __name__ == "__main__":
    main(command=tune)
