"""Print the instructions per element in the main loop of each float32 kernel of some bundles. Needs llvm-objdump."""

import re
import subprocess
import sys
from pathlib import Path

from onnx_act.build import cpu_bundle, manifest
from onnx_act.cli.output import table
from onnx_act.definitions import formulas
from onnx_act.definitions.catalogue import entries

Code = list[tuple[int, str]]
OPTIONS = {"riscv64": ["--mattr=+m,+f,+d,+c,+v"], "arm": ["--triple=armv7", "--mattr=+neon,+vfp4,+fp16"]}


def disassemble(bundle: manifest.Bundle) -> dict[str, Code]:
    """The address and text of each instruction, by kernel and layout."""
    options = OPTIONS.get(cpu_bundle.target_of(bundle).arch, [])
    command = ["llvm-objdump", "-d", "--no-show-raw-insn", *options, str(bundle.folder / cpu_bundle.ARCHIVE)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    listing = re.sub(r"^[0-9a-f]+ <[.$].*\n", "", listing, flags=re.M)  # local labels
    functions = re.findall(r"^[0-9a-f]+ <onnx_act_tvm_(\w+)>:\n(.*?)(?=^\S|\Z)", listing, re.M | re.S)
    return {
        name: [(int(at, 16), text) for at, text in re.findall(r"^ +([0-9a-f]+):\s+(.*)", body, re.M)]
        for name, body in functions
    }


def loops(code: Code) -> list[list[str]]:
    """The stretches that end in a backward branch or, in WebAssembly, that a `loop` encloses; innermost only."""
    spans, blocks = [], []
    for at, text in code:
        if re.match(r"(loop|block|if)\b", text):
            blocks.append(at if text.startswith("loop") else None)
        elif text.startswith("end") and blocks and (start := blocks.pop()) is not None:
            spans.append((start, at))
        elif (branch := re.match(r"[bjct]\S*\s.*0x([0-9a-f]+) <", text)) and int(branch[1], 16) <= at:
            spans.append((int(branch[1], 16), at))
    innermost = [(low, high) for low, high in spans if not any(low <= a and b < high for a, b in spans)]
    return [[text for at, text in code if low <= at <= high] for low, high in innermost]


def per_element(bundle: manifest.Bundle) -> dict[str, str]:
    target, code = cpu_bundle.target_of(bundle), disassemble(bundle)
    counts = {}
    for entry in (entry for entry in bundle.entries if entry.dtype == "float32"):
        kernel = formulas.kernel(entry)
        unroll, main = kernel.unroll(target), max(loops(code[f"{kernel.name}_{kernel.layouts[0]}"]), key=len)
        counts[entry.name] = f"{len(main) / (unroll * target.vector_bytes // 4):.1f}"
    return counts


if __name__ == "__main__":
    bundles = [manifest.read(Path(name)) for name in sys.argv[1:]] or sys.exit(f"{__doc__}\nArguments: BUNDLE...")
    columns = [per_element(bundle) for bundle in bundles]
    rows = [
        (entry.function, *(column.get(entry.name, "") for column in columns)) for entry in entries(dtypes=["float32"])
    ]
    table(("", *(bundle.target["name"] for bundle in bundles)), rows)
