"""The `onnx-act` command. Each subcommand imports what it needs when it runs."""

import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from onnx_act_kernels.errors import OnnxActError

from ..documents import printable
from . import bench, compile, export, inspect, optimize, plot, targets, validate
from .output import example


@click.group(
    commands=[
        export.export,
        validate.validate,
        optimize.optimize,
        compile.compile_,
        targets.targets,
        inspect.inspect,
        plot.plot,
        bench.bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=example("optimize model.onnx -o faster.onnx"),
)
@click.version_option(package_name="onnx-act")
def cli() -> None:
    """Fast, validated activations: those of the ONNX standard, and your own.

    Exit status: 0 success, 1 the numbers disagree, 2 bad input or usage, 3 a needed tool or device is missing.
    """


def main(arguments: Sequence[str] | None = None, command: Any = cli) -> NoReturn:
    """Run a command, and turn each error that users can act on into one line and its exit status."""
    try:
        command.main(arguments, prog_name="onnx-act" if command is cli else None)
    except OnnxActError as error:
        message, status = str(error), error.exit_status
    except OSError as error:  # such as a full temporary folder, or a cache that forbids running code
        message, status = str(error), 3
    except MemoryError:
        message, status = "out of memory; try smaller inputs", 2
    click.echo(f"error: {printable(message)}", err=True)
    sys.exit(status)
