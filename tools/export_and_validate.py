"""Export every activation, compile this machine's kernels, validate both, and time them beside ONNX Runtime."""

import sys
from pathlib import Path

import click

import onnx_act as oa
from onnx_act.benchmarks import kernels
from onnx_act.benchmarks.workloads import SHAPES, Workload
from onnx_act.cli import main, options
from onnx_act.cli.output import table, ulp
from onnx_act.cli.overwriting import refuse_overwriting
from onnx_act.cli.validate import show
from onnx_act.definitions.catalogue import entries
from onnx_act.models.loading import Model
from onnx_act.models.saving import save
from onnx_act_kernels.dtypes import FLOAT_TYPES


@click.command(help=__doc__, epilog="Example: python tools/export_and_validate.py model.onnx -o exported")
@click.argument("models", nargs=-1, type=options.PATH)
@click.option("-o", "--output", type=options.PATH, default="build/models", show_default=True, help="For the exports.")
def export_and_validate(models: tuple[Path, ...], output: Path) -> None:
    exports = {entry: output / f"{entry.function}.onnx" for entry in entries(dtypes=["float32"])}
    refuse_overwriting(exports.values(), models)
    of_models = oa.validate(*models) if models else None  # first, so that a bad file is named at once
    report, rows = oa.validate(), []

    def worst(name: str, runner: str) -> str:
        wanted = (name, runner, "default parameters")
        return ulp(next((c.worst_ulp for c in report.checks if (c.name, c.runner, c.inputs) == wanted), None))

    for entry, path in exports.items():
        save(Model(oa.export(entry.activation.name, backward=entry.backward)), path)
        result = kernels.measure(Workload.of(entry, SHAPES["100K"]), "100K", {kernels.STOCK: kernels.stock})
        ours, stock = result["seconds"][kernels.OURS], result["seconds"].get(kernels.STOCK)
        errors = [worst(entry._replace(dtype=dtype).name, "onnx-act") for dtype in FLOAT_TYPES]
        speeds = f"{result['elements'] / ours / 1e9:.1f}", f"{stock / ours:.1f}×" if stock else ""
        rows.append((entry.function, *errors, worst(entry.name, "standard") or worst(entry.name, "graph"), *speeds))
    click.echo("Worst ULP of our kernels, and of the float32 export in ONNX Runtime; float32 speed on one thread")
    table(("", "f32", "f64", "f16", "bf16", "ORT f32", "G elem/s", "vs ORT"), rows)
    click.echo(f"{report.summary()}. The exported models are in {output}.")
    if of_models:
        click.echo()
        show(of_models)
    sys.exit(0 if report.ok and (of_models is None or of_models.ok) else 1)


if __name__ == "__main__":
    main(command=export_and_validate)
