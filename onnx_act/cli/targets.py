"""`onnx-act targets`."""

from typing import Any

import click

from onnx_act_kernels.errors import MissingToolError

from .output import example, table


@click.command(epilog=example("targets"))
def targets() -> None:
    """List the targets, and whether their code can be run here."""
    from onnx_act_kernels.targets import TARGETS, host

    from ..cuda import driver
    from ..validation.checker import local_command

    def attempt(describe: Any) -> str:
        try:
            return str(describe())
        except MissingToolError as error:
            return f"no: {error}"

    def cpu_row(name: str, target: Any) -> tuple[str, str, str]:
        how = attempt(lambda: f"under {command[0]}" if (command := local_command(target)) else "natively")
        return name, f"{8 * target.vector_bytes}-bit, {' '.join(target.features[-5:])}", how

    rows = [cpu_row(f"host ({host().name})", host()), *(cpu_row(name, target) for name, target in TARGETS.items())]
    gpu = attempt(lambda: f"sm_{driver.device(0).architecture} on {driver.device(0).name}")
    table(("target", "vectors", "runs here"), [*rows, ("cuda-sm_75, cuda-sm_80, …", "128-bit accesses", gpu)])
