"""CPU targets, as rows of data that the schedules, the linker and the validator read."""

import platform
import sys
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from .errors import MissingToolError


class ByteShuffle(NamedTuple):
    """An instruction that looks bytes up in `tables` registers of `table_bytes`, and gives zero outside them."""

    intrinsic: str
    tables: int = 1
    table_bytes: int = 16
    zeroes_by_top_bit: bool = False


class WordShuffle(NamedTuple):
    """An instruction that looks 32 words up in two registers of 32."""

    intrinsic: str


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    cpu: str
    features: tuple[str, ...]
    """What the processor must have, in LLVM's names."""
    vector_bytes: int
    unroll: int
    """Vectors in flight per loop pass for formulas with a polynomial. From tools/tune_schedules.py."""
    light_unroll: int = 4
    """The same for the others."""
    prefetch_bytes: int = 0
    """How far ahead of the loop to ask for its inputs."""
    always_prefetches: bool = True
    """Or else only where short rows are streamed; elsewhere the processor's own prefetcher does better."""
    aliasing_bytes: int = 0
    """How many places in a page, from one cache line after an input, make an output stall that input's loads."""
    system: str = "linux"
    converts_half: bool = True
    flushes_subnormals: bool = False
    byte_shuffle: ByteShuffle | WordShuffle | None = None

    @property
    def pointer_bits(self) -> int:
        return 32 if self.arch in ("arm", "wasm32") else 64

    @property
    def has_fma(self) -> bool:
        return self.arch in ("aarch64", "arm", "riscv64") or "fma" in self.features

    @property
    def has_avx512(self) -> bool:
        return "avx512f" in self.features

    @property
    def has_rounding(self) -> bool:
        return self.arch in ("x86_64", "aarch64", "wasm32")

    @property
    def streams(self) -> bool:
        return self.arch == "x86_64"

    @property
    def triple(self) -> str:
        if self.arch == "wasm32":
            return "wasm32-unknown-unknown"
        if self.arch == "arm":
            return "armv7-unknown-linux-gnueabihf"
        systems = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11.0", "windows": "w64-windows-gnu"}
        return f"{self.arch}-{systems[self.system]}"

    def shared_name(self, stem: str) -> str:
        return {"macos": f"lib{stem}.dylib", "windows": f"{stem}.dll"}.get(self.system, f"lib{stem}.so")


def _pshufb(intrinsic: str) -> ByteShuffle:
    return ByteShuffle(f"llvm.x86.{intrinsic}", zeroes_by_top_bit=True)


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# fmt: off
TARGETS = {target.name: target for target in (
    Target("x86-64-v2", "x86_64", "x86-64-v2", _V2, 16, 4, converts_half=False,
           byte_shuffle=_pshufb("ssse3.pshuf.b.128")),
    Target("x86-64-v3", "x86_64", "x86-64-v3", _V3, 32, 4, prefetch_bytes=1536, byte_shuffle=_pshufb("avx2.pshuf.b")),
    Target("x86-64-v4", "x86_64", "x86-64-v4", _V4, 64, 8, prefetch_bytes=1536, always_prefetches=False,
           aliasing_bytes=384, byte_shuffle=WordShuffle("llvm.x86.avx512.vpermi2var.hi.512")),
    Target("aarch64", "aarch64", "generic", ("neon",), 16, 4, byte_shuffle=ByteShuffle("llvm.aarch64.neon.tbl4", 4)),
    Target("armv7", "arm", "generic", ("neon", "vfp4", "fp16"), 16, 2, flushes_subnormals=True,
           byte_shuffle=ByteShuffle("llvm.arm.neon.vtbl4", 4, 8)),
    Target("riscv64", "riscv64", "generic-rv64", ("m", "a", "f", "d", "c", "v"), 16, 4, converts_half=False),
    Target("wasm32", "wasm32", "generic", ("simd128",), 16, 2, system="wasm", converts_half=False,
           byte_shuffle=ByteShuffle("llvm.wasm.swizzle")),
)}
# fmt: on


def runs_here(target: Target) -> bool:
    """Whether this processor and system can run the target's code natively."""
    from numpy._core._multiarray_umath import __cpu_features__ as present

    if (target.arch, target.system) != (_host_arch(), _host_system()):
        return False
    # NumPy has already asked the processor. Every one with AVX2 has the scalar extensions that NumPy leaves out.
    spelling = {"fma": "FMA3", "neon": "NEON", "fullfp16": "ASIMDHP", "vfp4": "NEON_VFPV4", "v": "RVV"}
    return all(present.get(spelling.get(name, name.upper().replace(".", "")), True) for name in target.features)


@cache
def host() -> Target:
    """The widest row that this machine runs."""
    for target in reversed(TARGETS.values()):
        if runs_here(candidate := replace(target, system=_host_system())):
            return candidate
    raise MissingToolError(f"there is no target for this {platform.machine()} processor; see `onnx-act targets`")


def _host_arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64", "armv7l": "arm"}.get(machine, machine)


def _host_system() -> str:
    return {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
