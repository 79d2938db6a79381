"""Writes a model, with a copy of its external data beside it."""

import os
import re
import secrets
from pathlib import Path

from onnx_act_kernels import files

from . import external_data
from .loading import Model, named_data_files


def save(model: Model, path: str | os.PathLike) -> None:
    """The data gets a name that is free, so an earlier model there stays whole until the new one has replaced it."""
    model, destination = model.copy(), Path(os.path.realpath(path))
    stored = model.external_tensors()
    superseded = _data_saved_with(destination) - model.data_files if stored else set()
    with files.staged(path) as scratch:
        if model.folder and stored:
            name = f"{destination.name}.data"
            if os.path.lexists(destination.with_name(name)):
                name = f"{destination.name}.{secrets.token_hex(4)}.data"
            external_data.copy_to_file(stored, model.folder, scratch.with_name(name))
        scratch.write_bytes(model.proto.SerializeToString())
    for file in superseded:
        file.unlink(missing_ok=True)


def _data_saved_with(path: Path) -> set[Path]:
    """The data file of an earlier `save` to this path, unless a model beside it, such as a backup, needs that too."""
    our_name = re.compile(rf"{re.escape(path.name)}(\.[0-9a-f]{{8}})?\.data")
    found = {file for file in named_data_files(path) if file.parent == path.parent and our_name.fullmatch(file.name)}
    for other in path.parent.iterdir() if found else ():
        if ".onnx" in other.name.lower() and other.suffix != ".data" and Path(os.path.realpath(other)) != path:
            found -= named_data_files(other)
    return found
