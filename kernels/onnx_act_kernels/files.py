"""Writing files and folders so that a failure leaves what was there."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def staged(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a scratch path of the same name. What is written there, and beside it, moves into place on success."""
    destination = Path(path).resolve()
    try:
        if destination.exists() and not (destination.is_file() or destination.is_dir()):
            raise InputError(f"cannot write {path}: it is not a regular file")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnx-act-", dir=destination.parent) as scratch:
            (folder := Path(scratch, "new")).mkdir()
            yield folder / destination.name
            for item in sorted(folder.iterdir(), key=lambda item: item.name == destination.name):
                _replace(item, destination.parent / item.name, Path(scratch, "old"))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def write(path: str | os.PathLike, content: str | bytes) -> None:
    with staged(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def _replace(new: Path, destination: Path, aside: Path) -> None:
    if new.is_dir() and destination.is_dir():
        destination.rename(aside)
        try:
            new.rename(destination)
        except BaseException:
            aside.rename(destination)
            raise
    else:
        if destination.is_file():
            shutil.copymode(destination, new)
        new.replace(destination)
