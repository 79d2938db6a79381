"""Links the custom-op library for a target."""

from pathlib import Path

from onnx_act_kernels import toolchain
from onnx_act_kernels.targets import Target

from ..catalogue import DOMAIN, Entry
from ..models.tensors import element_code

FINITE_SLOPE = "Finite"
"""Marks a second name for each sloped operator. Its kernel is the same, but its function body can be faster."""


def operator_names(entry: Entry) -> list[str]:
    return [entry.op_type] + [FINITE_SLOPE + entry.op_type] * (entry.activation.has_slope and not entry.backward)


def link(chosen: list[Entry], target: Target, objects: list[str], work: Path, destination: Path) -> None:
    """`work` holds the compiled kernels of the chosen entries."""
    rows = []
    for entry in chosen:
        params = "".join(f'"{name}", ' for name in entry.params)
        settings = f"{element_code(entry.dtype)}, {element_code(entry.computing)}, {entry.backward:d}, {{{params}0}}"
        rows += [f'{{{{0}}, "{name}", &oa_{entry.name}, {settings}}},' for name in operator_names(entry)]
    lines = [f'#define OA_DOMAIN "{DOMAIN}"', "static operator operators[] = {", *rows, "};", ""]
    (work / "operators.h").write_text("\n".join(lines))
    source = Path(__file__).with_suffix(".c")
    # ONNX Runtime unloads the library with the options that registered it, while sessions may still call it.
    stay_loaded = ["-Wl,-z,nodelete"] * (target.system == "linux")
    toolchain.link_shared(target, destination / target.shared_name("onnx_act_ort"), [source, *objects, *stay_loaded], work)
