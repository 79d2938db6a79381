"""From schedules to object files."""

from pathlib import Path

import tvm
from tvm.target.codegen import llvm_get_cpu_archlist, llvm_get_cpu_features

from ..errors import InputError
from ..kernel import Kernel
from ..targets import Target
from .schedules import schedule


def llvm_target(target: Target) -> tvm.target.Target:
    options = {"kind": "llvm", "mtriple": target.triple}
    options |= {"arm": {"mfloat-abi": "hard"}, "riscv64": {"mabi": "lp64d"}}.get(target.arch, {})
    if target.cpu not in [*map(str, llvm_get_cpu_archlist(tvm.target.Target(options))), "generic"]:
        raise InputError(f"LLVM knows no {target.arch} processor named {target.cpu!r}")
    return tvm.target.Target(options | {"mcpu": target.cpu, "mattr": [f"+{name}" for name in target.features]})


def implied_features(target: Target) -> set[str]:
    return set(map(str, llvm_get_cpu_features(llvm_target(target))))


def write_objects(kernels: list[Kernel], target: Target, folder: Path) -> None:
    """One object per kernel and layout, so that a program links only what it calls."""
    llvm = llvm_target(target)
    for kernel in kernels:
        for layout in kernel.layouts:
            symbol = kernel.symbol(layout)
            # The schedules are explicit vectors and loops already, so they go straight to code generation.
            with llvm:
                module = tvm.IRModule({symbol: schedule(kernel, layout, target)})
            tvm.get_global_func("target.build.llvm")(module, llvm).write_to_file(str(folder / f"{symbol}.o"))
