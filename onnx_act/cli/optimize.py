"""`onnx-act optimize`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from onnx_act_kernels.errors import MismatchError

from . import options
from .bench import show_model_timings
from .output import example, table
from .overwriting import refuse_overwriting

NOTICEABLE_GAIN = 1.03


@click.command(epilog=example("optimize model.onnx -o faster.onnx"))
@click.argument("model", type=options.PATH)
@options.model_output
@click.option("--form", type=click.Choice(["standard", "custom"]), default="custom", show_default=True)
@options.model_inputs
@click.option("--tolerance", type=float, help="For the check against the original.")
def optimize(model: Path, output: Path, form: str, tolerance: float | None, **input_settings: Any) -> None:
    """Rewrite a model to run faster, check it against the original, and time both.

    The custom form runs in stock ONNX Runtime, and faster with our library.
    The standard form has standard operators only.
    """
    from ..benchmarks import models
    from ..models.loading import open_model
    from ..models.saving import save
    from ..ort.optimizing import rewrite
    from ..validation.api import check_bound
    from ..validation.comparison import compare
    from ..validation.inputs import feeds_for
    from ..validation.report import Report
    from ..validation.running import open_runnable

    check_bound("a tolerance", tolerance)
    refuse_overwriting([output], [model], input_settings["inputs"])
    faster = open_model(model)
    original = open_runnable(faster)
    decisions = rewrite(faster, form)
    counts = Counter(
        (decision.kernel, "changed" if decision.changed else "left", decision.reason) for decision in decisions
    )
    if counts:
        table(("nodes", "activation", "", "why"), [(count, *key) for key, count in counts.items()])
    if not any(decision.changed for decision in decisions):
        save(faster, output)
        cause = "no activation here would run faster" if decisions else "this model has none of our activations"
        click.echo(f"Nothing to gain: {cause}. Wrote {output} with the same nodes.")
        return

    feeds, runnable = (
        feeds_for(original, input_settings["inputs"], input_settings["shapes"], input_settings["seed"]),
        open_runnable(faster),
    )
    checks = compare(runnable, original, feeds, tolerance=tolerance, generated=input_settings["inputs"] is None)
    report = Report(list(checks), input_settings["seed"])
    if not report.ok:
        click.echo(report.summary())
        raise MismatchError(f"the result could not be shown to match the original, so {output} was not written")
    click.echo(f"Checked against the original: {', '.join(dict.fromkeys(check.message for check in report.checks))}.")
    save(faster, output)
    seconds = models.time_calls(models.file_sessions(original, runnable, threads=1), feeds[0])
    show_model_timings(seconds)
    if seconds[models.STOCK] < NOTICEABLE_GAIN * min(seconds.values()):
        click.echo("Nothing to gain on this machine: the activations are too small a part of this model.")
    click.echo(f"Wrote {output}.")
