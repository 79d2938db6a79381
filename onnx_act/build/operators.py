"""Links the custom-op libraries for a target."""

from pathlib import Path

from onnx_act_kernels import toolchain
from onnx_act_kernels.targets import Target

from ..definitions.catalogue import Entry
from ..definitions.element_types import element_code

GLUE = Path(__file__).parent / "glue"


def link(chosen: list[Entry], target: Target, objects: list[str], work: Path, destination: Path) -> None:
    """`work` holds the compiled kernels of the chosen entries."""
    rows = []
    for entry in chosen:
        params = "".join(f'"{name}", ' for name in entry.params)
        settings = f"{element_code(entry.dtype)}, {element_code(entry.computing)}, {entry.backward:d}, {{{params}0}}"
        rows += [f'{{{{0}}, "{name}", &oa_{entry.name}, {settings}}},' for name in entry.operator_names]
    (work / "operator_table.h").write_text("\n".join(["static operator operators[] = {", *rows, "};", ""]))
    _link(target, destination / target.shared_name("onnx_act_ort"), [GLUE / "operators.c", *objects], work)


def link_tap(target: Target, work: Path, destination: Path) -> None:
    _link(target, destination / target.shared_name("onnx_act_tap"), [GLUE / "tap.c"], work)


def _link(target: Target, output: Path, inputs: list, work: Path) -> None:
    # ONNX Runtime unloads a library with the options that registered it, while sessions may still call it.
    toolchain.link_shared(target, output, inputs + ["-Wl,-z,nodelete"] * (target.system == "linux"), work)
