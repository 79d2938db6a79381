"""A bundle's manifest: writing it with the bundle, and reading it back with every file checked."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_act_kernels import files
from onnx_act_kernels.errors import InputError

from ..definitions.catalogue import Entry, entries
from ..documents import read_versioned_json, to_json
from ..validation.accuracy import Standard

NAME, FORMAT, VERSION = "manifest.json", "onnx-act bundle manifest", 1


@dataclass(frozen=True)
class Bundle:
    folder: Path
    target: dict[str, Any]
    entries: list[Entry]

    @property
    def is_cuda(self) -> bool:
        return "architectures" in self.target


def describe(entry: Entry, standard: Standard) -> dict[str, Any]:
    unusual = dict.fromkeys(entry.activation.defaults, float("inf"))
    bounds = {"default_parameters": standard.bound(entry), "other_parameters": standard.bound(entry, unusual)}
    names = {"activation": entry.activation.name, "direction": entry.direction, "dtype": entry.dtype}
    return {"name": entry.name, **names, "max_ulp": bounds}


def write(folder: Path, target: dict[str, Any], kernels: list[dict[str, Any]], tools: dict[str, str]) -> None:
    """Describe every file that is in the folder now."""
    hashes = {path.name: files.sha256(path) for path in sorted(folder.iterdir())}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "target": target,
        "tools": tools,
        "kernels": kernels,
        "sha256": hashes,
    }
    (folder / NAME).write_text(to_json(document), encoding="utf-8")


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
        known = {entry.name: entry for entry in entries()}
        return Bundle(folder, dict(document["target"]), [known[kernel["name"]] for kernel in document["kernels"]])
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the bundle {folder} is damaged: its manifest lacks or garbles {error}") from error


def named_files(folder: Path) -> list[Path]:
    """The manifest and the files that it lists. Where it is damaged, every file may be one of those."""
    try:
        return [folder / name for name in (NAME, *read_versioned_json(folder / NAME, FORMAT, VERSION)["sha256"])]
    except (InputError, KeyError, TypeError):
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
