"""Time this machine's kernels under other schedule settings, to choose the numbers in its row of `targets.py`."""

import itertools
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

import click

from onnx_act.arrays.numpy_arrays import OWN_THREADS
from onnx_act.benchmarks.timing import interleave
from onnx_act.benchmarks.workloads import SHAPES, Workload
from onnx_act.build import host
from onnx_act.cli import main, options
from onnx_act.cli.output import table
from onnx_act.definitions import broadcasting
from onnx_act.definitions.activation import DIRECTIONS, Entry
from onnx_act.definitions.catalogue import ACTIVATIONS, entries
from onnx_act_kernels import targets
from onnx_act_kernels.targets import Target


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
    variants = {
        "/".join(map(str, values)): _build(chosen, dict(zip(grid, values, strict=True)))
        for values in itertools.product(*grid.values())
    }
    rows = {f"{entry.name} {size}": _speeds(entry, size, variants) for entry in chosen for size in sizes or SHAPES}
    rows["geometric mean"] = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    table(
        (f"G elements/s at {'/'.join(grid)}", *variants),
        [(name, *(f"{speed:.2f}" for speed in row)) for name, row in rows.items()],
    )


def _build(chosen: list[Entry], changes: dict) -> Target:
    target = replace(targets.host(), **changes)
    host.prepare(chosen, target)
    return target


def _speeds(entry: Entry, size: str, variants: dict[str, Target]) -> list[float]:
    work, signature, threads = Workload.of(entry, SHAPES[size]), entry.signature, 1
    x, broadcasts = work.tensors["x"], [work.tensors[name].astype(entry.computing) for name in signature.broadcasts]
    inputs = (*(work.tensors[name] for name in signature.elements), *broadcasts)
    outputs = (
        *(work.empty() for _ in signature.element_outputs),
        *(values.copy() for values in broadcasts if entry.backward),
    )
    sizes = broadcasting.plan(signature.broadcasts, tuple(values.shape for values in broadcasts), x.shape).sizes
    arguments = inputs, outputs, tuple(work.params.values()), sizes, threads, OWN_THREADS
    calls = {name: partial(host.launcher(entry, target), *arguments) for name, target in variants.items()}
    for name, call in calls.items():
        call()
        work.check(name, outputs[0])
    return [x.size / seconds / 1e9 for seconds in interleave(calls, 0.1 * len(calls)).values()]


if __name__ == "__main__":
    main(command=tune)
