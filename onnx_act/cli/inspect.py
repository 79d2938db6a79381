"""`onnx-act inspect`."""

from pathlib import Path
from typing import Any

import click

from onnx_act_kernels import files

from ..documents import to_json
from . import options
from .output import example, table
from .overwriting import refuse_overwriting


@click.command(epilog=example("inspect model.onnx --html report.html"))
@click.argument("model", type=options.PATH)
@options.model_inputs
@options.json_file
@click.option("--html", type=options.PATH, help="Also write a one-file report with histograms.")
def inspect(model: Path, json_file: Path | None, html: Path | None, **input_settings: Any) -> None:
    """Show what each activation costs in a model, and what it does to the values."""
    from ..inspection import page, survey

    refuse_overwriting([json_file, html], [model], input_settings["inputs"])
    found = survey.inspect(model, **input_settings)
    if found["activations"]:
        table(*page.table(found))
    click.echo(page.headline(found))
    if json_file:
        files.write(json_file, to_json(found))
    if html:
        files.write(html, page.render(found))
