"""`onnx-act validate`."""

import sys
from pathlib import Path
from typing import Any

import click

from onnx_act_kernels.errors import InputError, OnnxActError

from ..documents import printable
from ..validation import api
from ..validation.report import FAIL, PASS, Check, Report
from . import options
from .output import example, table, ulp
from .overwriting import refuse_overwriting


def _shard(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    number, _, count = (value or "").partition("/")
    if value is not None and not (number.isdecimal() and count.isdecimal()):
        raise InputError(f"--shard takes I/N, such as 1/8, not {value}")
    return None if value is None else (int(number), int(count))


@click.command(epilog=example("validate", "validate faster.onnx --against model.onnx --junit report.xml"))
@click.argument("subjects", nargs=-1, type=options.PATH, metavar="[MODEL_OR_BUNDLE]...")
@click.option("--against", type=options.PATH, help="Also compare the outputs with this original model's.")
@options.model_inputs
@click.option("--max-ulp", type=float, help="Hold every activation to this one bound.")
@click.option("--tolerance", type=float, help="For --against, in place of the one that suits the models' types.")
@click.option("--provider", default="CPUExecutionProvider", help="The ONNX Runtime provider to check.")
@click.option("--runner", metavar="COMMAND", help="Run a bundle's checker through this, such as 'ssh board'.")
@options.activations
@options.directions
@click.option("--exhaustive", is_flag=True, help="Try all 2^32 float32 inputs on this machine's kernels.")
@click.option("--shard", callback=_shard, metavar="I/N", help="Only part I of N of an exhaustive run, from 1/N.")
@options.json_file
@click.option("--junit", type=options.PATH, help="Also write the results to this JUnit XML file.")
def validate(subjects: tuple[Path, ...], json_file: Path | None, junit: Path | None, **settings: Any) -> None:
    """Check models or bundles against the NumPy reference. With none, check our kernels and exported models."""
    models = [*subjects, settings["against"], *options.activation_files(settings["activations"])]
    refuse_overwriting([json_file, junit], models, settings["inputs"])
    report, status = Report(seed=settings["seed"]), 0
    for subject in subjects if len(subjects) > 1 else ():
        try:  # one bad file must not hide the results of the others
            report.checks += api.validate(subject, **settings).checks
        except OnnxActError as error:
            report.checks.append(Check(str(subject), "loading", "onnx-act", "file", FAIL, message=str(error)))
            status = max(status, error.exit_status)
    if len(subjects) <= 1:
        report = api.validate(*subjects, **settings)
    show(report)
    if json_file:
        report.write_json(json_file)
    if junit:
        report.write_junit(junit)
    sys.exit(status or (0 if report.ok else 1))


def show(report: Report) -> None:
    """One row per kind of check, with its worst case."""
    groups: dict[tuple[str, str, str], list[Check]] = {}
    for check in report.checks:
        inputs = f"{check.name}, {check.inputs}" if check.inputs.startswith("every") else check.inputs
        groups.setdefault((check.subject, check.runner, inputs), []).append(check)
    for subject in dict.fromkeys(key[0] for key in groups):
        rows = []
        for (_, runner, inputs), checks in (item for item in groups.items() if item[0][0] == subject):
            worst = max(checks, key=lambda check: (check.status == FAIL, check.worst_ulp or 0))
            x = worst.witness.inputs.get("x") if worst.witness and worst.worst_ulp else None
            if x is not None:
                where = f"{worst.name}, x = {x:.9g}"
            else:
                where = worst.message if worst.status == PASS else worst.name
            rows.append(
                (runner, inputs, f"{sum(c.status == PASS for c in checks)}/{len(checks)}", ulp(worst.worst_ulp), where)
            )
        click.echo(printable(subject))
        table(("runner", "inputs", "passed", "worst ULP", "worst case"), rows)
    click.echo(report.summary())
