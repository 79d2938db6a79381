"""Reads a TVM target. One that names a system or calling convention that we do not build for is refused."""

import json
import re
from dataclasses import replace
from typing import Any

from onnx_act_kernels import targets
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.targets import TARGETS, Target

ARCHITECTURE_SPELLINGS = {"arm64": "aarch64", "amd64": "x86_64", "armv7": "arm", "armv7a": "arm", "armv7l": "arm"}
VENDOR = r"((unknown|pc|none|w64|apple|redhat|suse)-)?"
SYSTEM_PATTERNS = {
    "linux": r"linux(-gnu)?",
    "macos": r"darwin|darwin[2-9]\d(\.\d+)*|macosx?|macosx?(1[1-9]|[2-9]\d)(\.\d+)*",
    "windows": r"windows(-gnu)?|mingw32",
    "wasm": r"unknown(-wasm)?|wasi(p1)?",
}
HARD_FLOAT_LINUX = r"linux-gnueabihf"
ABI_OPTIONS = {"mfloat-abi": ("hard",), "mabi": ("lp64d", "aapcs", "aapcs-linux")}


def parse(text: str, system: str | None) -> tuple[Target, str | None, tuple[str, ...]]:
    """The row, the processor and the extra features, from TVM's JSON form or its older `llvm -mtriple=…` form."""
    try:
        options = _options(text)
        attributes = options.get("mattr", [])
        attributes = attributes.split(",") if isinstance(attributes, str) else attributes
        if options["kind"] != "llvm" or not all(re.fullmatch(r"\+[\w.-]+", word, re.ASCII) for word in attributes):
            raise ValueError("the kind must be llvm, and each attribute must begin with +")
        triple = (options.get("mtriple") or "").strip()
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot read the TVM target {text!r}: {error}") from error
    for name, possible in ABI_OPTIONS.items():
        if name in options and options[name] not in possible:
            raise InputError(f"cannot build for {name}={options[name]}: bundles pass floats in float registers")
    row = _row(triple or targets.host().triple)
    if triple and system and system != row.system:
        raise InputError(f"the triple {triple} is for {row.system}, but the system asked for is {system}")
    return row, options.get("mcpu"), tuple(word.removeprefix("+") for word in attributes)


def _options(text: str) -> dict[str, Any]:
    if "{" in text:
        return json.loads(text)
    kind, *words = text.split()
    pairs = [word.lstrip("-").partition("=") for word in words]
    if stray := [name for name, _, value in pairs if name in ("mtriple", "mcpu", "mattr") and not value]:
        raise ValueError(f"write -{stray[0]}=VALUE")
    return {"kind": kind} | {name: value for name, _, value in pairs}


def _row(triple: str) -> Target:
    spelled, _, rest = triple.partition("-")
    arch = ARCHITECTURE_SPELLINGS.get(spelled, spelled)
    row = next((row for row in TARGETS.values() if row.arch == arch), None)
    if row is None:
        raise InputError(f"there are no schedules for {arch}; see `onnx-act targets`")
    patterns = {"linux": HARD_FLOAT_LINUX} if arch == "arm" else SYSTEM_PATTERNS
    for system, pattern in patterns.items():
        if re.fullmatch(f"{VENDOR}({pattern})", rest):
            return replace(row, system=system)
    raise InputError(
        f"cannot build for {triple}: bundles are for Linux with glibc (gnueabihf on armv7), macOS 11 or later, "
        "Windows with MinGW's conventions, and WebAssembly"
    )
