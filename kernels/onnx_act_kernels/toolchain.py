"""Compiles the C glue and links, for any target, with the zig wheel."""

import os
import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache, processors, worker
from .errors import MissingToolError
from .formula import Kernel
from .targets import Target

GLUE = Path(__file__).parent / "glue"
C_FLAGS = ("-O2", "-g0", "-std=gnu11", "-Wall", "-fvisibility=hidden", "-ffp-contract=off", "-ffunction-sections")


def zig(*arguments: str | Path, cwd: Path) -> None:
    """`cwd` is a scratch folder. Only the C libraries that zig builds for each target are cached for good."""
    folder = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(cache.root() / "zig")
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": str(cwd / "zig-cache")}
    import ziglang

    command = [str(Path(ziglang.__file__).with_name("zig")), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=cwd, env=environment)
    if done.returncode:
        raise MissingToolError(f"the zig compiler failed: {done.stderr.strip()[-800:]}")


def cc(target: Target, *arguments: str | Path, cwd: Path, libc: str = "gnu") -> None:
    """Glue is built for the architecture's baseline, so that it can refuse a processor that lacks the features."""
    abi = {"linux": libc + "eabihf" * (target.arch == "arm"), "windows": "gnu"}.get(target.system, "none")
    system, abi = ("wasi", "musl") if target.system == "wasm" else (target.system, abi)
    glibc = {"riscv64": ".2.27"}.get(target.arch, ".2.17") if (system, libc) == ("linux", "gnu") else ""
    if system == "macos":
        system = "macos.11.0"  # as in `Target.triple`; zig's own default is a recent release
    triple = f"{target.arch}-{system}-{abi}{glibc}"
    baseline = {"arm": ["-mcpu=generic+v7a+vfp3d16"], "riscv64": ["-mcpu=generic_rv64+m+a+f+d+c"]}.get(target.arch, [])
    zig("cc", "-target", triple, *baseline, *C_FLAGS, "-I", GLUE, "-I", ".", *arguments, cwd=cwd)


def compile_freestanding(target: Target, stems: list[str], cwd: Path) -> None:
    """Each `stem.c` to a `stem.o` that needs no C library but memcpy."""
    flags = (
        "-c",
        "-fPIC",
        "-ffreestanding",
        "-fno-stack-protector",
        "-fno-unwind-tables",
        "-fno-asynchronous-unwind-tables",
    )
    with ThreadPoolExecutor(processors.usable()) as pool:
        list(pool.map(lambda stem: cc(target, *flags, f"{stem}.c", "-o", f"{stem}.o", cwd=cwd), stems))


def archive(target: Target, output: Path, objects: list[str], cwd: Path) -> None:
    zig("ar", f"--format={'darwin' if target.system == 'macos' else 'gnu'}", "rcsD", output, *objects, cwd=cwd)


def link_shared(target: Target, output: Path, inputs: Sequence[str | Path], cwd: Path) -> None:
    # Two libraries in one process hold the same kernel names, and each must call its own.
    flags = [f"-Wl,-soname,{output.name}", "-Wl,-Bsymbolic"] if target.system == "linux" else []
    if target.system == "macos":
        flags = [f"-Wl,-install_name,@rpath/{output.name}"]
    if target.system == "windows":
        flags = [f"-Wl,--out-implib,{output.with_suffix('.lib')}"]
    cc(target, "-shared", "-fPIC", "-s", *flags, *inputs, "-o", output, cwd=cwd)


def compile_kernels(kernels: list[Kernel], target: Target, folder: Path) -> list[str]:
    """Write the kernels' objects and `kernels.h`, which describes them to the glue. Returns the objects' names."""
    processes = min(processors.usable(), 4, 1 + len(kernels) // 8)
    worker.call("cpu.codegen", "write_objects", [(kernels[n::processes], target, folder) for n in range(processes)])
    lines = ['#include "kernel.h"']
    for kernel in kernels:
        lines += [f"oa_loop {kernel.symbol(layout)};" for layout in kernel.layouts]
        fields = {layout: kernel.symbol(layout) for layout in kernel.layouts} | {
            "item_size": kernel.dtype.size,
            "slope_size": 8 if kernel.dtype.computing == "float64" else 4,
            "reduces": int(kernel.formula.summand is not None),
            "transcendental": int(kernel.formula.transcendental),
        }
        initializer = ", ".join(f".{name} = {value}" for name, value in fields.items())
        lines.append(f"__attribute__((unused)) static const oa_kernel oa_{kernel.name} = {{{initializer}}};")
    lines += [f"#define OA_NEEDS_{re.sub(r'[.-]', '_', name.upper())}" for name in target.features]
    lines.append(f'#define OA_FEATURES "{" ".join(target.features)}"')
    lines.append("#define OA_EACH_KERNEL(DO) " + " ".join(f"DO({kernel.name})" for kernel in kernels))
    (folder / "kernels.h").write_text("\n".join(lines) + "\n")
    return [f"{kernel.symbol(layout)}.o" for kernel in kernels for layout in kernel.layouts]
