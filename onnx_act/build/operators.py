"""The custom-op libraries for ONNX Runtime."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from onnx_act_kernels import targets, toolchain
from onnx_act_kernels.targets import Target

from ..definitions.activation import Entry
from ..definitions.element_types import element_code
from . import cached, host

GLUE = Path(__file__).parent / "glue"
SOURCES = [Path(__file__), *sorted(GLUE.iterdir())]
STEM = "onnx_act_ort"


@cache
def for_host(entries: tuple[Entry, ...]) -> Path:
    """A library with those entries' operators. It needs no other file."""
    target = targets.host()

    def inputs(work: Path) -> list[str | Path]:
        return link_inputs(cached.kernels(entries, target), target, work)

    return host.shared_library(STEM, [entry.kernel_name for entry in entries], SOURCES, inputs)


@cache
def tap_for_host() -> Path:
    inputs: list[str | Path] = [GLUE / "tap.c", *link_flags(targets.host())]
    return host.shared_library("onnx_act_tap", None, SOURCES, lambda work: inputs)


def link_inputs(kernels: Mapping[Entry, cached.Compiled], target: Target, work: Path) -> list[str | Path]:
    """Writes the tables that the glue includes into `work`."""
    write_operator_table([_row(entry, name) for entry in kernels for name in entry.operator_names], work)
    toolchain.write_header({entry.kernel_name: kernel.description for entry, kernel in kernels.items()}, target, work)
    return [
        GLUE / "operators.c",
        *(path for kernel in kernels.values() for path in kernel.objects),
        *link_flags(target),
    ]


def write_operator_table(rows: list[dict[str, object]], work: Path) -> None:
    (work / "operator_table.h").write_text(f"static operator operators[] = {toolchain.c_initializer(rows)};\n")


def _row(entry: Entry, name: str) -> dict[str, object]:
    """The fields of an `operator` in `glue/operators.c`. Every name in it is an identifier."""
    return {
        "name": f'"{name}"',
        "kernel": f"&oa_{entry.kernel_name}",
        "type": element_code(entry.dtype),
        "broadcast_type": element_code(entry.computing),
        "x_position": entry.inputs.index("x"),
        "inputs": [f'"{name}"' for name in entry.inputs],
        "scalars": [*(f'"{name}"' for name in entry.params), "NULL"],
    }


def link_flags(target: Target) -> list[str]:
    # ONNX Runtime unloads a library with the options that registered it, while sessions may still call it.
    return ["-Wl,-z,nodelete"] if target.system == "linux" else []
