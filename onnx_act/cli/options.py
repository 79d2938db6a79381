"""Options that several commands share."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError

from ..definitions.activation import DIRECTIONS
from ..definitions.catalogue import ACTIVATIONS, find

PATH = click.Path(path_type=Path, readable=False)


def _shapes(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    try:
        pairs = (value.rpartition("=") for value in values)
        return {name: tuple(map(int, filter(None, sizes.replace("x", ",").split(",")))) for name, _, sizes in pairs}
    except ValueError:
        raise InputError(f"--shape takes 1,3,80,80 or NAME=1,3,80,80 or DIMENSION=4, not {' '.join(values)}") from None


def model_inputs(command: Callable[..., Any]) -> Callable[..., Any]:
    shape_help = "Of generated inputs: 1,3,80,80, or INPUT=1,3,80,80, or DIMENSION=4. May be repeated."
    command = click.option("--seed", type=click.IntRange(0), default=0, help="Of generated inputs.")(command)
    command = click.option("--shape", "shapes", multiple=True, callback=_shapes, metavar="SHAPE", help=shape_help)(
        command
    )
    return click.option("--inputs", type=PATH, help="A .npz or .npy file, or an ONNX test_data_set folder.")(command)


def choices(flag: str, name: str, allowed: Any) -> Callable[..., Any]:
    """An option that may be repeated, or take a list with commas."""

    def split(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
        words = [word for value in values for word in value.split(",")]
        return list(dict.fromkeys(click.Choice(list(allowed)).convert(word, parameter, context) for word in words))

    return click.option(
        flag, name, multiple=True, callback=split, metavar="LIST", help=f"Only these, of {', '.join(allowed)}."
    )


def _activations(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    words = [word for value in values for word in ([value] if os.path.isfile(value) else value.split(","))]
    for word in words:
        find(word)  # so that a wrong one is named before any work is done
    return list(dict.fromkeys(words))


def activation_files(names: Iterable[str]) -> list[Path]:
    return [Path(name) for name in names if name not in ACTIVATIONS]


activations = click.option(
    "--activation",
    "activations",
    multiple=True,
    callback=_activations,
    metavar="LIST",
    help=f"Only these: the paths of models that define your own, or any of {', '.join(ACTIVATIONS)}.",
)
model_output = click.option("-o", "--output", type=PATH, required=True, help="The model file to write.")
dtypes = choices("--dtype", "dtypes", DTYPES)
directions = choices("--direction", "directions", DIRECTIONS)
json_file = click.option("--json", "json_file", type=PATH, help="Also write the results to this JSON file.")
