"""A bundle's manifest: writing it with the bundle, and reading it back with every file checked."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_act_kernels import files
from onnx_act_kernels.errors import InputError

from ..definitions.activation import Activation, Entry
from ..definitions.catalogue import ACTIVATIONS, entries
from ..documents import read_versioned_json, to_json

NAME, FORMAT, VERSION = "manifest.json", "onnx-act bundle manifest", 2


@dataclass(frozen=True)
class Bundle:
    folder: Path
    target: dict[str, Any]
    entries: list[Entry]
    tools: dict[str, str]
    """The version of each one that built it."""

    @property
    def is_cuda(self) -> bool:
        return "architectures" in self.target


def write(folder: Path, target: dict[str, Any], kernels: dict[Entry, dict[str, Any]], tools: dict[str, str]) -> None:
    """Describe every file that is in the folder now. Each kernel comes with any further fields that it has."""
    from ..definitions import user_defined

    own = [entry.activation for entry in kernels if entry.activation.user_graph]
    hashes = {path.name: files.sha256(path) for path in sorted(folder.iterdir())}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "target": target,
        "tools": tools,
        "kernels": [_describe(entry) | fields for entry, fields in kernels.items()],
        "definitions": {activation.name: user_defined.to_text(activation) for activation in own},
        "sha256": hashes,
    }
    (folder / NAME).write_text(to_json(document), encoding="utf-8")


def _describe(entry: Entry) -> dict[str, Any]:
    names = {"activation": entry.activation.name, "direction": entry.direction, "dtype": entry.dtype}
    usual, other = entry.bound(), entry.bound(dict.fromkeys(entry.activation.defaults, math.inf))
    if usual is None or other is None:
        return {"name": entry.name, **names, "max_ulp": None, "conditioned": None}
    return {
        "name": entry.name,
        **names,
        "max_ulp": {"default_parameters": usual.of(entry.dtype), "other_parameters": other.of(entry.dtype)},
        "conditioned": {"default_parameters": usual.conditioned, "other_parameters": other.conditioned},
    }


def _activations(definitions: dict[str, str]) -> list[Activation]:
    """The catalogue's and then the bundle's own, which may have the same names."""
    if not definitions:
        return list(ACTIVATIONS.values())
    from ..definitions import user_defined

    return [*ACTIVATIONS.values(), *filter(None, map(user_defined.from_text, definitions.values()))]


def read(path: str | os.PathLike) -> Bundle:
    folder = Path(path)
    if not (folder / NAME).is_file():
        raise InputError(f"{folder} is not a bundle: it has no {NAME}")
    document = read_versioned_json(folder / NAME, FORMAT, VERSION)
    try:
        for name, digest in document["sha256"].items():
            if not (file := folder / name).is_file() or Path(name).name != name:
                raise InputError(f"the bundle {folder} is damaged: {name} is missing")
            if files.sha256(file) != digest:
                raise InputError(f"the bundle {folder} is damaged: {name} does not match its hash")
        known = {entry.name: entry for entry in entries(_activations(document.get("definitions", {})))}
        held = [known[kernel["name"]] for kernel in document["kernels"]]
        return Bundle(folder, dict(document["target"]), held, dict(document["tools"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the bundle {folder} is damaged: its manifest lacks or garbles {error}") from error


def named_files(folder: Path) -> list[Path]:
    """The manifest and the files that it lists. Where it is damaged, every file may be one of those."""
    try:
        return [folder / name for name in (NAME, *read_versioned_json(folder / NAME, FORMAT, VERSION)["sha256"])]
    except InputError, KeyError, TypeError:
        return list(folder.iterdir())


def replaced_files(destination: Path) -> list[str]:
    """The files of an earlier bundle there. Refuses a place where a bundle cannot or should not go."""
    nearest = next(path for path in (destination.absolute(), *destination.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {destination}: {nearest} is not a writable folder")
    if not (destination / NAME).exists():
        return []
    try:
        return [Path(name).name for name in read_versioned_json(destination / NAME, FORMAT, VERSION).get("sha256", ())]
    except InputError as error:
        if any(destination.glob("onnx_act*.h")):  # a damaged bundle of ours
            return []
        raise InputError(f"will not overwrite {destination / NAME}, which is not a bundle's") from error


def install(built: Path, destination: Path) -> None:
    """Copy a finished bundle into place, the manifest last. Other files there are left alone."""
    earlier = replaced_files(destination)
    with files.staged(destination / NAME) as scratch:
        shutil.copytree(built, scratch.parent, dirs_exist_ok=True)
    for name in earlier:
        if not (built / name).exists():
            (destination / name).unlink(missing_ok=True)
