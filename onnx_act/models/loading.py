"""Opens models, and refuses broken ones with their cause. External weights stay on disk."""

import graphlib
import mmap
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnx_act_kernels.errors import InputError, InputTypeError

from . import external_data, names, skimming
from .traversal import bodies, other_tensors, reads, subgraphs, weight_bytes

Source = str | os.PathLike | bytes | onnx.ModelProto
MAX_NESTING = 24
MAX_NODES = 1_000_000
"""After local functions are expanded."""
SKIMMED_FROM_BYTES = 1 << 21
INLINE_BYTES = 1 << 30
"""Weights beyond this go to a side file, well before a protobuf's 2 GB."""


@dataclass
class Model:
    proto: onnx.ModelProto
    label: str = "the model"
    folder: Path | None = None
    """Where its external data lies."""
    data_files: set[Path] = field(default_factory=set)
    """The external data files that it had when it was opened."""
    edited: bool = False
    """Whether ONNX Runtime must be given this proto, and not the source that it was read from."""
    overridden: frozenset[str] = frozenset()
    """Initializers that are not constant, because session options supply their values."""
    is_skimmed: bool = False
    """Whether its external data is only the weights that were left in its own file."""
    scratch: Any = field(default=None, repr=False)

    def copy(self) -> Model:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    def external_tensors(self) -> list[onnx.TensorProto]:
        return external_data.external_tensors(self.proto)

    def self_contained(self) -> onnx.ModelProto:
        if self.folder:
            for tensor in self.external_tensors():
                external_data.embed(tensor, self.folder)
        return self.proto


def open_model(source: Source, folder: str | os.PathLike | None = None) -> Model:
    """The caller's own ModelProto is never changed. `folder` is for the external data of a model that has no path."""
    folders = [Path(folder or ".").absolute()]
    if isinstance(source, onnx.ModelProto):
        model = Model(source).copy()
    elif isinstance(source, bytes):
        model = Model(_parse(source, "the model"))
    elif isinstance(source, str | os.PathLike):
        model, folders = Model(_read(source), str(source)), _data_folders(source)
    else:
        raise InputTypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    _check(model, folders)
    if isinstance(source, onnx.ModelProto) and is_too_large_for_bytes(source):
        model.scratch = tempfile.TemporaryDirectory()
        model.folder = Path(model.scratch.name)
        onnx.external_data_helper.convert_model_to_external_data(
            model.proto, location="weights", convert_attribute=True
        )
        onnx.external_data_helper.write_external_data_tensors(model.proto, model.scratch.name)
    return model


def open_without_weights(source: str | bytes, folder: str | None = None) -> Model:
    """As `open_model`, but the weights of a large model stay in its file, as if they were external data."""
    if not _is_worth_skimming(source):
        return open_model(source, folder)
    if isinstance(source, bytes):
        model = Model(onnx.ModelProto(), scratch=tempfile.TemporaryDirectory(), is_skimmed=True)
        (path := Path(model.scratch.name, "model.onnx")).write_bytes(source)
    else:
        model, path = Model(onnx.ModelProto(), source, is_skimmed=True), Path(os.path.realpath(source))
    model.proto = read_without_weights(path, model.label)
    if any(external_data.location(tensor) != path.name for tensor in model.external_tensors()):
        return open_model(source, folder)  # it has external data of its own
    _check(model, [path.parent])
    return model


def _is_worth_skimming(source: str | bytes) -> bool:
    if isinstance(source, bytes):
        return len(source) >= SKIMMED_FROM_BYTES
    is_text = os.path.realpath(source).isprintable()  # the file's name goes into the model
    return is_text and os.path.isfile(source) and SKIMMED_FROM_BYTES <= os.path.getsize(source) < 1 << 31


def read_without_weights(path: Path, label: str) -> onnx.ModelProto:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        with memoryview(mapped) as content:
            return _parse(skimming.without_weights(content, path.name), label)


def _check(model: Model, folders: list[Path]) -> None:
    names.decode(model.proto)
    _check_structure(model)
    if stored := model.external_tensors():
        model.folder, model.data_files = external_data.locate(stored, folders, model.label)
        # ONNX Runtime finds these only beside the original file, and does not copy them when it saves a graph.
        for tensor in filter(external_data.is_external, other_tensors(model.proto)):
            external_data.embed(tensor, model.folder)
            model.edited = True


def is_too_large_for_bytes(proto: onnx.ModelProto) -> bool:
    return weight_bytes(proto) > INLINE_BYTES and not external_data.external_tensors(proto)


def named_data_files(path: str | os.PathLike) -> set[Path]:
    """The real paths of the external data that a file names, even if it is broken. Empty if it is no model at all."""
    try:
        locations = set(map(external_data.location, external_data.external_tensors(_read(path))))
    except InputError:
        return set()
    folders = _data_folders(path)
    return {Path(os.path.realpath(folder / name)) for folder in folders for name in locations if "\0" not in name}


def _data_folders(path: str | os.PathLike) -> list[Path]:
    """The model's folder as spelled and, if it is a link as in a Hugging Face cache, the one that it leads to."""
    return [Path(path).absolute().parent, Path(os.path.realpath(path)).parent]


def _read(path: str | os.PathLike) -> onnx.ModelProto:
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a model file")
    try:
        if os.path.getsize(path) >= 1 << 31:
            raise InputError(f"{path} is not an ONNX model: it is over 2 GB, which needs external data")
        return _parse(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _parse(content: bytes, label: str) -> onnx.ModelProto:
    if not content:
        raise InputError(f"{label} is empty")
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise InputError(f"{label} is not an ONNX model, is cut short, or nests over {MAX_NESTING} deep") from error


def _check_structure(model: Model) -> None:
    if not model.proto.HasField("graph") or not model.proto.opset_import:
        raise InputError(f"{model.label} is not an ONNX model, or is cut short: it has no graph or no opset")
    functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
    measured: dict[tuple, tuple[int, int]] = {}

    def measure(body: Any, level: int) -> tuple[int, int]:
        """Its nodes when expanded, and how deep it nests."""
        count, depth = len(body.node), 0
        for node in body.node if level <= MAX_NESTING else ():
            inner = [measure(graph, level + 1) for graph in subgraphs(node)]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                measured[key] = measured.get(key) or measure(functions[key], level + 1)
                inner.append(measured[key])
            for nodes, below in inner:
                count, depth = count + nodes, max(depth, below + 1)
        if level + depth > MAX_NESTING:
            raise InputError(f"{model.label} nests subgraphs or functions over {MAX_NESTING} deep, or without end")
        if count > MAX_NODES:
            raise InputError(f"{model.label} has over {MAX_NODES:,} nodes once its functions are expanded")
        return count, depth

    measure(model.proto.graph, 0)
    sort_nodes(model)


def sort_nodes(model: Model) -> None:
    """ONNX Runtime accepts nodes in any order, but our passes and shape inference need them in order."""
    for body in reversed(list(bodies(model.proto))):
        _sort(body, model.label)


def _sort(body: Any, label: str) -> None:
    makers = {name: at for at, node in enumerate(body.node) for name in node.output if name}
    needs = {at: [makers[name] for name in reads(node) if name in makers] for at, node in enumerate(body.node)}
    if all(earlier < at for at, needed in needs.items() for earlier in needed):
        return
    try:
        nodes = [body.node[at] for at in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        node = body.node[error.args[1][0]]
        raise InputError(f"{label} has a cycle through the node {node.name or node.output[0]!r}") from error
    del body.node[:]
    body.node.extend(nodes)
