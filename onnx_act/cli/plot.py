"""`onnx-act plot`."""

from pathlib import Path
from typing import Any

import click

from onnx_act_kernels.errors import InputError

from ..definitions.catalogue import find
from . import options
from .output import example
from .overwriting import refuse_overwriting


def _range(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[float, float] | None:
    try:
        low, high = (0, 1) if value is None else map(float, value.split(","))
        if not -1e30 < low < high < 1e30:
            raise ValueError
    except ValueError:
        raise InputError(f"{parameter.opts[0]} takes LOW,HIGH with LOW below HIGH, not {value}") from None
    return None if value is None else (low, high)


def _settings(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, dict[str, float]]:
    chosen: dict[str, dict[str, float]] = {}
    for value in values:
        try:
            target, _, number = value.rpartition("=")
            (name, key), amount = target.rsplit(".", 1), float(number)
        except ValueError:
            raise InputError(f"--set takes NAME.PARAMETER=NUMBER, such as elu.alpha=0.2, not {value}") from None
        chosen.setdefault(name, {})[key] = amount
    return chosen


def _by_activation(params: dict[str, dict[str, float]], chosen: list[str]) -> dict[str, dict[str, float]]:
    """A user's activation may be given by its path or by its own name. The result has the path."""
    paths = {find(path).name: path for path in chosen}
    resolved = {paths.get(name, name): values for name, values in params.items()}
    for name, values in resolved.items():
        find(name).params(**{key: value for key, value in values.items() if key not in find(name).broadcasts})
    return resolved


@click.command(epilog=example("plot --classic -o curves.png", "plot --error -o error.svg"))
@click.option("-o", "--output", type=options.PATH, required=True, help="A .png or .svg file.")
@options.activations
@click.option("--set", "params", multiple=True, callback=_settings, metavar="elu.alpha=0.2", help="May be repeated.")
@click.option("--x-range", callback=_range, metavar="LOW,HIGH")
@click.option("--y-range", callback=_range, metavar="LOW,HIGH")
@click.option(
    "--classic",
    is_flag=True,
    help="The five rectifiers, x in ±10, y from −1 to 1.6, ELU α = 0.2, SELU α = 1 and γ = 0.5.",
)
@click.option("--error", is_flag=True, help="Plot the error in ULP against x, ours beside stock ONNX Runtime's.")
def plot(output: Path, error: bool, classic: bool, **settings: Any) -> None:
    """Draw the activations and their gradients, or their errors."""
    from ..inspection import plots

    if output.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"cannot draw {output}: the name must end in .png or .svg")
    refuse_overwriting([output], options.activation_files(settings["activations"]))
    settings["params"] = _by_activation(settings["params"], settings["activations"])
    if classic:
        settings = plots.classic(**settings)
    plots.save((plots.errors if error else plots.curves)(**settings), output)
    click.echo(f"wrote {output}")
