"""Keeps a command from writing over a file that it reads, however either path is spelled."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx_act_kernels.errors import InputError


def refuse_overwriting(
    outputs: Iterable[Path | None], subjects: Iterable[Path | None] = (), arrays: Path | None = None
) -> None:
    """`subjects` are models or bundles, and `arrays` is a file or folder of tensors."""
    given = [path for path in outputs if path]
    # As `files.staged` does, this reads "missing/../model.onnx" as "model.onnx".
    destinations = {os.path.realpath(path): path for path in given}
    if len(destinations) < len(given):
        raise InputError(f"{given[-1]} is given for two outputs; choose another name for one")
    if not (existing := list(filter(os.path.exists, destinations))):
        return
    for source in map(os.path.realpath, _files_read(subjects, arrays)):
        for destination in existing:
            if os.path.exists(source) and os.path.samefile(source, destination):
                raise InputError(
                    f"{destinations[destination]} is also an input, and inputs are never changed; choose another name"
                )


def _files_read(subjects: Iterable[Path | None], arrays: Path | None) -> Iterator[Path]:
    from ..build import manifest
    from ..models.loading import named_data_files
    from ..validation.inputs import input_files

    for subject in filter(None, subjects):
        yield subject
        yield from manifest.named_files(subject) if os.path.isdir(subject) else named_data_files(subject)
    if arrays:
        yield from input_files(arrays)
