"""A model's inputs: read from the user's files, or generated from a seed."""

import os
import re
import sys
import zipfile
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError

from ..documents import printable
from ..models import external_data
from ..models.loading import Model
from ..models.scope import Scope, Type, type_of
from .cases import mixed_signs
from .indices import table_size

Feed = dict[str, np.ndarray]
Inputs = str | os.PathLike | Mapping[str, Any] | None
Shapes = Mapping[str, Sequence[int] | int]
"""By input name, by the name of a dynamic dimension, or under "" for a model's only input."""
MAX_ELEMENTS = 1 << 28
MAX_FILE_BYTES = 1 << 31


def feeds_for(model: Model, given: Inputs = None, shapes: Shapes | None = None, seed: int = 0) -> list[Feed]:
    wanted = declared(model)
    if given is None:
        return [_generated(model, wanted, dict(shapes or {}), np.random.default_rng(seed))]
    if shapes:
        raise InputError("give either inputs or shapes to generate them in, not both")
    optional = {value.name: type_of(value) for value in model.proto.graph.input}
    feeds = [dict(given)] if isinstance(given, Mapping) else _read(Path(given), list(wanted), optional.keys())
    for feed in feeds:
        if missing := sorted(wanted.keys() - feed.keys()):
            raise InputError(f"{model.label} takes the inputs {list(wanted)}, but got {list(feed)}: see {missing[0]!r}")
    notes: list[str] = []
    usable = [_usable(feed, optional, notes) for feed in feeds]
    for note in dict.fromkeys(notes):
        print(f"note: {printable(f'{model.label}: {note}')}", file=sys.stderr)
    return usable


def input_files(given: Path) -> list[Path]:
    """The files that `feeds_for` may read for this path, and the expected outputs that lie among them."""
    if not os.path.isdir(given):
        return [given]
    tensors = [path for folder in _test_data_folders(given) for path in folder.glob("*.pb")]
    data = []
    for path in tensors:
        with suppress(OSError, DecodeError):
            if external_data.is_external(tensor := onnx.load_tensor(path)):
                data.append(path.parent / external_data.location(tensor))
    return tensors + data


def declared(model: Model) -> dict[str, Type]:
    constants = {tensor.name for tensor in model.proto.graph.initializer}
    return {value.name: type_of(value) for value in model.proto.graph.input if value.name not in constants}


def read_array(path: Path, names: Container[str] = ()) -> Any:
    """One array from a .npy file, or a dictionary of them from a .npz file.

    There only unnamed arrays and those in `names` are read. The others are None, as labels may be pickled.
    """
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)  # mapping checks the header against the file's size
        if isinstance(loaded, np.ndarray):
            return np.array(loaded)
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_FILE_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_FILE_BYTES >> 30} GiB")
            return {name: loaded[name] if name in names or name.startswith("arr_") else None for name in loaded}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, MemoryError) as error:
        pickled = re.search("pickle|Python objects", str(error))
        cause = "it is pickled, which is never loaded, or is no NumPy file" if pickled else error
        raise InputError(f"cannot read {path}: {cause}") from error


def _test_data_folders(path: Path) -> list[Path]:
    return sorted(path.glob("test_data_set_*")) or [path]


def _read(path: Path, names: list[str], accepted: Container[str]) -> list[Feed]:
    if path.is_dir():
        return [_read_test_data(folder, names) for folder in _test_data_folders(path)]
    loaded = read_array(path, accepted)
    if not isinstance(loaded, dict):
        if len(names) != 1:
            raise InputError(f"{path} holds one array, but the model takes {len(names)}; use a .npz file")
        return [{names[0]: loaded}]
    unnamed = {f"arr_{at}": name for at, name in enumerate(names)}
    return [{unnamed[key]: array for key, array in loaded.items()} if loaded.keys() == unnamed.keys() else loaded]


def _read_test_data(folder: Path, names: list[str]) -> Feed:
    feed = {}
    for at, name in enumerate(names):
        path = folder / f"input_{at}.pb"
        try:
            tensor = onnx.load_tensor(path)
            feed[tensor.name if tensor.name in names else name] = onnx.numpy_helper.to_array(tensor, str(folder))
        except (OSError, DecodeError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return feed


def _usable(feed: Feed, types: dict[str, Type], notes: list[str]) -> Feed:
    """The arrays that the model takes, in its types. What had to be done for that is added to `notes`."""
    if extra := [name for name in feed if name not in types]:
        notes.append(f"it takes no input named {' or '.join(map(repr, extra))}, so that is not used")
    usable = {}
    for name in (name for name in feed if name in types):
        if types[name].dtype is None:  # a sequence, map or optional, which ONNX Runtime checks itself
            usable[name] = feed[name]
            continue
        array, wanted = np.asarray(feed[name]), types[name]
        if wanted.dtype == "bfloat16" and array.dtype == "V2":  # how NumPy saves it
            array = array.view(wanted.dtype)
        if array.dtype.name != wanted.dtype and wanted.dtype != "object":
            _check_convertible(name, array, wanted.dtype)
            notes.append(f"the input {name!r} is {array.dtype.name}, and was converted to {wanted.dtype}")
        _check_shape(name, array.shape, wanted)
        usable[name] = np.asarray(array, wanted.dtype, order="C")
    return usable


def _check_convertible(name: str, array: np.ndarray, dtype: str | None) -> None:
    """Another width is an accident of how the array was made. Integers for floats may lack their preprocessing."""
    mismatch = f"the input {name!r} is {array.dtype.name}, but the model takes {dtype}"
    with np.errstate(all="ignore"):
        if array.dtype.name in FLOAT_TYPES and dtype in FLOAT_TYPES:
            fits = np.array_equal(np.isfinite(array), np.isfinite(array.astype(dtype)))
        elif array.dtype.kind in "iu" and dtype and np.dtype(dtype).kind in "iu":
            fits = np.array_equal(array, array.astype(dtype))
        else:
            raise InputError(mismatch)
    if not fits:
        raise InputError(f"{mismatch}, which cannot hold its values")


def _check_shape(name: str, shape: tuple[int, ...], wanted: Type) -> None:
    dims = shape if wanted.shape is None else wanted.shape
    if len(dims) != len(shape) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(dims, shape, strict=True)
    ):
        raise InputError(f"the input {name!r} has shape {shape}, but the model takes {dims}")


def _generated(model: Model, wanted: dict[str, Type], shapes: dict[str, Any], random: np.random.Generator) -> Feed:
    if "" in shapes and len({kind.shape for kind in wanted.values()}) == 1:
        shapes = dict.fromkeys(wanted, shapes.pop("")) | shapes
    dynamic = {dim for kind in wanted.values() for dim in kind.shape or () if isinstance(dim, str)}
    if unknown := shapes.keys() - wanted.keys() - dynamic:
        raise InputError(f"a shape must name one of {[*wanted, *sorted(dynamic)]}, not {min(unknown)!r}")
    sizes = {name: tuple(map(int, np.ravel(shape))) for name, shape in shapes.items()}
    for name in sizes.keys() & wanted.keys():
        _check_shape(name, sizes[name], wanted[name])
        named = zip(wanted[name].shape or (), sizes[name], strict=False)
        sizes |= {dim: (size,) for dim, size in named if isinstance(dim, str) and dim not in sizes}
    chosen = {
        name: sizes[name] if name in sizes else _default_shape(name, kind, sizes) for name, kind in wanted.items()
    }
    if sum(prod(max(size, 1) for size in shape) for shape in chosen.values()) > MAX_ELEMENTS:
        raise InputError(f"the inputs of {model.label} would have over {MAX_ELEMENTS:,} elements: {chosen}")
    if any(len(shape) > 32 or min(shape, default=0) < 0 for shape in chosen.values()):
        raise InputError(f"a shape has a negative size, or over 32 dimensions: {chosen}")
    integers = [name for name, kind in wanted.items() if kind.dtype and np.dtype(kind.dtype).kind in "iu"]
    root = Scope.of(model) if integers else None
    feed = {}
    for name, shape in chosen.items():
        dtype = wanted[name].dtype
        rows = table_size(root, name) if root and name in integers else None
        feed[name] = _indices(shape, dtype, rows, random) if rows and dtype else _values(name, shape, dtype, random)
    return feed


def _indices(shape: tuple[int, ...], dtype: str, rows: int, random: np.random.Generator) -> np.ndarray:
    """Every row of the table if there are enough elements, and else one from each of as many equal parts."""
    count, rows = prod(shape), min(rows, int(np.iinfo(dtype).max) + 1)
    if count >= rows:
        values = np.arange(count) % rows
    else:
        edges = np.linspace(0, rows, count + 1).astype(np.int64)
        values = random.integers(edges[:-1], edges[1:])
    return random.permutation(values).astype(dtype).reshape(shape)


def _default_shape(name: str, kind: Type, sizes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """A batch of one, and other dimensions large enough to survive a few poolings."""
    if kind.shape is None:
        raise InputError(f"the input {name!r} has no declared shape, or is not a tensor; give --shape or --inputs")
    shape = []
    for axis, dim in enumerate(kind.shape):
        usual = 1 if axis == 0 and len(kind.shape) > 1 else 64 if len(kind.shape) < 5 else 16
        shape.append(dim if isinstance(dim, int) else sizes.setdefault(dim, (usual,))[0] if dim else usual)
    return tuple(shape)


def _values(name: str, shape: tuple[int, ...], dtype: str | None, random: np.random.Generator) -> np.ndarray:
    if dtype in ("float32", "float64", "float16", "bfloat16", "int8", "uint8"):
        return mixed_signs(shape, dtype, random)
    if dtype is None or np.dtype(dtype).kind not in "iub":
        raise InputError(f"cannot make up {dtype or 'non-tensor'} values for the input {name!r}; give --inputs")
    # 0 and 1 are valid as indices and masks. A single number is usually a count or a condition.
    return np.ones(shape, dtype) if prod(shape) == 1 else random.integers(0, 2, shape).astype(dtype)
