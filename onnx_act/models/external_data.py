"""Tensors whose data lies in files beside the model."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from onnx_act_kernels.errors import InputError

from .traversal import byte_count, other_tensors, weights

CHUNK_BYTES = 1 << 20
ALIGNMENT = 64


def external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in (*weights(proto), *other_tensors(proto)) if is_external(tensor)]


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def location(tensor: onnx.TensorProto) -> str:
    return os.fsdecode(_entries(tensor)["location"])


def locate(tensors: list[onnx.TensorProto], folders: list[Path], label: str) -> tuple[Path, set[Path]]:
    """Check the tensors' files, and return a folder that really holds them all, and the files.

    Locations start at the first of `folders`. As in ONNX Runtime, a link may lead into any of them and nowhere else,
    so that a model cannot make us read, or copy, a stranger's file. Each location is rewritten to be free of links.
    """
    allowed = [Path(os.path.realpath(folder)) for folder in folders]
    files: dict[str, Path] = {}
    sizes: dict[str, int] = {}
    for tensor in tensors:
        name, entries = location(tensor), _entries(tensor)
        if "\0" in name or not all(str(entries[key]).isdecimal() for key in ("offset", "length")):
            raise InputError(f"{label} garbles the place of the external data of {tensor.name!r}")
        if name not in files:
            files[name] = path = Path(os.path.realpath(folders[0] / name))
            if os.path.isabs(name) or not any(map(path.is_relative_to, allowed)):
                raise InputError(f"{label} puts the external data of {tensor.name!r} outside its folder")
            if not os.path.isfile(path):
                raise InputError(f"{label} needs the external data file {folders[0] / name}, which is missing")
            sizes[name] = path.stat().st_size
        if sizes[name] < sum(_extent(tensor)):
            raise InputError(f"the external data file {files[name]} is cut short, or is a Git LFS pointer")
    common = Path(os.path.commonpath([path.parent for path in files.values()]))
    relative = {name: path.relative_to(common).as_posix() for name, path in files.items()}
    for tensor in tensors:
        point_at(tensor, relative[location(tensor)], *_extent(tensor))
    return common, set(files.values())


def point_at(tensor: onnx.TensorProto, file_name: str, offset: int, length: int) -> None:
    del tensor.external_data[:]
    for key, value in (("location", file_name), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def chunks(tensor: onnx.TensorProto, folder: Path) -> Iterator[bytes]:
    """ONNX's own reader refuses hard links, which ONNX Runtime takes."""
    offset, left = _extent(tensor)
    path = folder / location(tensor)
    try:
        with path.open("rb") as data:
            data.seek(offset)
            while chunk := data.read(min(left, CHUNK_BYTES)):
                left -= len(chunk)
                yield chunk
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def copy_to_file(tensors: list[onnx.TensorProto], folder: Path, path: Path) -> None:
    """The tensors then point at their aligned copies there."""
    with path.open("wb") as data:
        for tensor in tensors:
            data.write(bytes(-data.tell() % ALIGNMENT))
            offset = data.tell()
            data.writelines(chunks(tensor, folder))
            point_at(tensor, path.name, offset, data.tell() - offset)


def embed(tensor: onnx.TensorProto, folder: Path) -> None:
    """Move the data into the tensor itself."""
    tensor.raw_data = b"".join(chunks(tensor, folder))
    tensor.ClearField("data_location")
    del tensor.external_data[:]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    given = {pair.key: pair.value for pair in tensor.external_data if pair.value}
    return {"location": "", "offset": "0", "length": "0"} | given


def _extent(tensor: onnx.TensorProto) -> tuple[int, int]:
    """The offset and the length."""
    entries = _entries(tensor)
    return int(entries["offset"]), int(entries["length"]) or byte_count(tensor)
