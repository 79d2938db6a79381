"""Opens models, refuses broken ones with their cause, and saves them. External data stays on disk throughout."""

import graphlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper as external

from onnx_act_kernels import files
from onnx_act_kernels.errors import InputError, InputTypeError

Source = str | os.PathLike | bytes | onnx.ModelProto
CONTROL_FLOW = frozenset(("If", "Loop", "Scan", "SequenceMap"))
MAX_NESTING = 24
MAX_NODES = 1_000_000
"""After local functions are expanded."""
INLINE_BYTES = 1 << 30
"""Weights beyond this go to a side file, well before a protobuf's 2 GB."""


class MissingDataError(InputError):
    pass


@dataclass
class Model:
    proto: onnx.ModelProto
    label: str = "the model"
    folder: Path | None = None
    """Where its external data lies."""
    scratch: Any = field(default=None, repr=False)

    def copy(self) -> "Model":
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return Model(proto, self.label, self.folder, self.scratch)

    def external_tensors(self) -> list[onnx.TensorProto]:
        return [tensor for tensor in tensors(self.proto) if external.uses_external_data(tensor)]

    def data_files(self) -> set[Path]:
        return {(self.folder or Path()) / _place(tensor)["location"] for tensor in self.external_tensors()}

    def self_contained(self) -> onnx.ModelProto:
        if self.folder:
            external.load_external_data_for_model(self.proto, str(self.folder))
        return self.proto


def open_model(source: Source, folder: str | os.PathLike | None = None) -> Model:
    """The caller's own ModelProto is never changed. `folder` is for the external data of a model that has no path."""
    if isinstance(source, onnx.ModelProto):
        model = Model(source).copy()
    elif isinstance(source, bytes):
        model = Model(_parse(source, "the model"))
    elif isinstance(source, str | os.PathLike):
        if os.path.exists(source) and not os.path.isfile(source):
            raise InputError(f"{source} is not a model file")
        try:
            content = Path(source).read_bytes() if Path(source).stat().st_size < 1 << 31 else None
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}") from error
        if content is None:
            raise InputError(f"{source} is not an ONNX model: it is over 2 GB, which needs external data")
        model, folder = Model(_parse(content, str(source)), str(source)), Path(source).parent
    else:
        raise InputTypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    _check_structure(model)
    if model.external_tensors():
        model.folder = Path(folder or ".").absolute()
        _check_external_data(model)
    elif isinstance(source, onnx.ModelProto) and weight_bytes(source) > INLINE_BYTES:
        model.scratch = tempfile.TemporaryDirectory()
        model.folder = Path(model.scratch.name)
        external.convert_model_to_external_data(model.proto, location="weights", convert_attribute=True)
        external.write_external_data_tensors(model.proto, model.scratch.name)
    return model


def save(model: Model, path: str | os.PathLike) -> None:
    """External data is copied beside the file, under a new name so that an earlier file keeps its own."""
    model = model.copy()
    with files.staged(path) as scratch:
        if stored := model.external_tensors():
            name = f"{scratch.name}.data"
            name = (
                f"{scratch.name}.{secrets.token_hex(4)}.data" if Path(path).resolve().with_name(name).exists() else name
            )
            with scratch.with_name(name).open("wb") as data:
                for tensor in stored:
                    data.write(bytes(-data.tell() % 64))
                    offset = data.tell()
                    data.writelines(_chunks(model, tensor))
                    del tensor.external_data[:]
                    for key, value in (("location", name), ("offset", offset), ("length", data.tell() - offset)):
                        tensor.external_data.add(key=key, value=str(value))
        scratch.write_bytes(model.proto.SerializeToString())


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    may_have = node.op_type in CONTROL_FLOW or node.domain
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH] if may_have else []


def bodies(root: Any) -> Iterator[Any]:
    """Every graph and function in a model, or in and below one of those."""
    top: list[Any] = [root.graph, *root.functions] if isinstance(root, onnx.ModelProto) else [root]
    for body in top:
        yield body
        for node in body.node:
            for graph in subgraphs(node):
                yield from bodies(graph)


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and whatever its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner_node in graph.node for name in inner_node.output)
        inner = [name for n in graph.node for name in reads(n)] + [value.name for value in graph.output]
        names += [name for name in inner if name not in own]
    return names


def tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in bodies(proto):
        yield from getattr(body, "initializer", ())
        yield from (
            a.t for node in body.node if node.op_type == "Constant" for a in node.attribute if a.name == "value"
        )


def weight_bytes(proto: onnx.ModelProto) -> int:
    known = onnx.helper.get_all_tensor_dtypes()
    sized = (tensor for tensor in tensors(proto) if tensor.data_type in known)
    return sum(prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize for tensor in sized)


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
    for body in reversed(list(bodies(model.proto))):
        _sort(body, model.label)


def _sort(body: Any, label: str) -> None:
    """ONNX Runtime accepts nodes in any order, but our passes and shape inference need them in order."""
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


def _place(tensor: onnx.TensorProto) -> dict[str, str]:
    return {"location": "", "offset": "0", "length": "0"} | {pair.key: pair.value for pair in tensor.external_data}


def _check_external_data(model: Model) -> None:
    for tensor in model.external_tensors():
        place = _place(tensor)
        relative = Path(place["location"])
        path = (model.folder or Path()) / relative
        if relative.is_absolute() or ".." in relative.parts or not (place["offset"] + place["length"]).isdecimal():
            raise InputError(
                f"{model.label} puts the external data of {tensor.name!r} outside its folder, or garbles it"
            )
        if not path.is_file():
            raise MissingDataError(f"{model.label} needs the external data file {path}, which is missing")
        if path.stat().st_size < int(place["offset"] or 0) + int(place["length"] or 0):
            raise InputError(f"the external data file {path} is cut short, or is a Git LFS pointer")


def _chunks(model: Model, tensor: onnx.TensorProto) -> Iterator[bytes]:
    place = _place(tensor)
    with ((model.folder or Path()) / place["location"]).open("rb") as data:
        data.seek(int(place["offset"] or 0))
        left = (
            int(place["length"] or 0)
            or prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        )
        while chunk := data.read(min(left, 1 << 24)):
            left -= len(chunk)
            yield chunk
