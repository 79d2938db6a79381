"""`onnx-act export`."""

from pathlib import Path
from typing import Any

import click

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError

from ..definitions.catalogue import ACTIVATIONS, find
from . import options
from .output import example
from .overwriting import refuse_overwriting


def _parameters(command: Any) -> Any:
    for name in sorted({name for activation in ACTIVATIONS.values() for name in activation.defaults}, reverse=True):
        defaults = ", ".join(f"{a.defaults[name]:.6g} for {a.name}" for a in ACTIVATIONS.values() if name in a.defaults)
        command = click.option(f"--{name}", type=float, help=f"By default {defaults}.")(command)
    return command


def _assignment(text: str) -> tuple[str, float | Path]:
    name, _, value = text.partition("=")
    if not value:
        raise InputError(f"--set takes NAME=NUMBER or NAME=FILE.npy, not {text}")
    try:
        return name, float(value)
    except ValueError:
        return name, Path(value)


@click.command(epilog=example("export elu --alpha 0.2 --shape N,3,H,W -o elu.onnx"))
@click.argument("name", metavar="NAME_OR_MODEL")
@click.option("--backward", is_flag=True, help="Export the gradient: inputs dy and x, outputs dx and the others.")
@_parameters
@click.option("--slope", type=options.PATH, help="PReLU's slope, as a .npy file. By default 0.1.")
@click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Any input: a number, or a .npy file.")
@click.option("--axis", type=int, help="Put one-dimensional inputs, such as a slope, on this axis.")
@click.option("--dtype", type=click.Choice(FLOAT_TYPES), default="float32", show_default=True)
@click.option("--shape", metavar="N,3,H,W", help="Names are dynamic dimensions. By default N, then the slope's own.")
@click.option("--opset", type=int, default=17, show_default=True)
@click.option("--form", type=click.Choice(["standard", "graph", "custom"]), default="standard", show_default=True)
@options.model_output
def export(
    name: str, slope: Path | None, assignments: tuple[str, ...], shape: str | None, output: Path, **settings: Any
) -> None:
    """Write one activation as an ONNX model. Give its name, or the path of a model that defines your own."""
    from ..models import exporting
    from ..models.loading import Model
    from ..models.saving import save
    from ..validation.inputs import read_array

    refuse_overwriting([output], options.activation_files([name]))
    settings = {key: value for key, value in settings.items() if value is not None}
    values = dict(map(_assignment, assignments))
    if slope:
        values["slope"] = slope
    activation = find(name)
    for key, value in values.items():
        if key not in activation.defaults and key not in activation.broadcasts:
            raise InputError(f"{activation.name} has no {key}")
        if isinstance(value, Path):
            refuse_overwriting([output], arrays=value)
        settings[key] = read_array(value) if isinstance(value, Path) else value
    words = [word.strip() for word in shape.split(",")] if shape else []
    dims = None if shape is None else [int(word) if word.removeprefix("-").isdecimal() else word for word in words]
    save(Model(exporting.export(name, shape=dims, **settings)), output)
    click.echo(f"wrote {output}")
