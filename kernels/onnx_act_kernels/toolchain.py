"""Compiles the C glue and links, for any target, with the zig wheel."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache, processors, worker
from .errors import MissingToolError
from .formula import Description
from .kernel import Kernel
from .targets import Target

GLUE = Path(__file__).parent / "glue"
C_FLAGS = ("-O2", "-g0", "-std=gnu11", "-Wall", "-fvisibility=hidden", "-ffp-contract=off", "-ffunction-sections")
BASELINES = {"arm": ("-mcpu=generic+v7a+vfp3d16",), "riscv64": ("-mcpu=generic_rv64+m+a+f+d+c",)}
MOST_PROCESSES = 4


@functools.cache
def _zig_program() -> str:
    cache.tool_versions("ziglang")  # names it, if it is missing
    import ziglang

    return str(Path(ziglang.__file__).with_name("zig"))


def zig(*arguments: str | Path, cwd: Path) -> None:
    """`cwd` is a scratch folder. Only the C libraries that zig builds for each target are cached for good."""
    folder = os.environ.get("ZIG_GLOBAL_CACHE_DIR") or str(cache.root() / "zig")
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": str(cwd / "zig-cache")}
    command = [_zig_program(), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=cwd, env=environment)
    if done.returncode:
        raise MissingToolError(f"the zig compiler failed: {done.stderr.strip()[-800:]}")


def cc(target: Target, *arguments: str | Path, cwd: Path, libc: str = "gnu") -> None:
    """Glue is built for the architecture's baseline, so that it can refuse a processor that lacks the features."""
    options = BASELINES.get(target.arch, ())
    zig("cc", "-target", _zig_triple(target, libc), *options, *C_FLAGS, "-I", GLUE, "-I", ".", *arguments, cwd=cwd)


def _zig_triple(target: Target, libc: str) -> str:
    if target.system == "wasm":
        return "wasm32-wasi-musl"
    if target.system == "macos":
        return f"{target.arch}-macos.11.0-none"  # as in `Target.triple`; zig's own default is a recent release
    if target.system == "windows":
        return f"{target.arch}-windows-gnu"
    abi = f"{libc}eabihf" if target.arch == "arm" else libc
    if libc == "gnu":
        oldest_glibc = "2.27" if target.arch == "riscv64" else "2.17"
        return f"{target.arch}-linux-{abi}.{oldest_glibc}"
    return f"{target.arch}-linux-{abi}"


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


def archive(target: Target, output: Path, objects: Sequence[Path], cwd: Path) -> None:
    zig("ar", f"--format={'darwin' if target.system == 'macos' else 'gnu'}", "rcsD", output, *objects, cwd=cwd)


def link_shared(target: Target, output: Path, inputs: Sequence[str | Path], cwd: Path) -> None:
    flags = []
    if target.system == "linux":
        # Two libraries in one process hold the same kernel names, and each must call its own.
        flags = [f"-Wl,-soname,{output.name}", "-Wl,-Bsymbolic"]
        if target.pointer_bits == 64:
            flags.append("-rtlib=none")  # nothing here needs the compiler's helpers, which take seconds to build
    if target.system == "macos":
        flags = [f"-Wl,-install_name,@rpath/{output.name}"]
    if target.system == "windows":
        flags = [f"-Wl,--out-implib,{output.with_suffix('.lib')}"]
    cc(target, "-shared", "-fPIC", "-s", *flags, *inputs, "-o", output, cwd=cwd)


def compile_kernels(kernels: Sequence[Kernel], target: Target, folder: Path) -> None:
    """Write one object for each loop of each kernel. Each is named after its loop's symbol."""
    processes = min(processors.usable(), MOST_PROCESSES, len(kernels))
    by_cost = in_compiling_order(kernels)
    worker.call("cpu.codegen", "write_objects", [(by_cost[n::processes], target, folder) for n in range(processes)])


def in_compiling_order(kernels: Iterable[Kernel]) -> list[Kernel]:
    """By the time that they take, so that the processes' shares are even."""
    return sorted(kernels, key=lambda kernel: kernel.cost * len(kernel.layouts))


def write_header(descriptions: Mapping[str, Description], target: Target, folder: Path) -> None:
    """Write `kernels.h`, which gives the glue each kernel as `oa_NAME`, and the features that they need."""
    lines = ['#include "kernel.h"']
    for name, description in descriptions.items():
        lines += [f"oa_loop {symbol};" for symbol in description["loops"].values()]
        lines.append(f"__attribute__((unused)) static const oa_kernel oa_{name} = {c_initializer(description)};")
    lines += [f"#define OA_NEEDS_{re.sub(r'[.-]', '_', name.upper())}" for name in target.features]
    lines.append(f'#define OA_FEATURES "{" ".join(target.features)}"')
    (folder / "kernels.h").write_text("\n".join(lines) + "\n")


def c_initializer(value: object) -> str:
    """A dictionary becomes a structure, and a list an array. Anything else is written as it is."""
    if isinstance(value, dict):
        return "{" + ", ".join(f".{name} = {c_initializer(field)}" for name, field in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(c_initializer, value)) + "}"
    return str(value)
