"""One graph with an index: who makes and reads each value, its type, and whether it is constant."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError

from ..definitions.element_types import element_name
from . import external_data
from .inference import proven_types
from .loading import Model
from .traversal import CONTROL_FLOW, all_nodes, reads, subgraphs

Node = onnx.NodeProto
Dims = tuple[int | str | None, ...]
MAX_CONSTANT = 1 << 24
"""A larger tensor is not read, and counts as not constant."""
MAX_REMEMBERED = 1 << 16
MAX_FOLDS = 8
LITERAL_TYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


class Type(NamedTuple):
    dtype: str | None = None
    shape: Dims | None = None


def is_standard(node: Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain in ("", "ai.onnx")


def attributes(node: Node) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def opset_of(proto: onnx.ModelProto) -> int:
    return max((item.version for item in proto.opset_import if item.domain in ("", "ai.onnx")), default=0)


def import_domain(proto: onnx.ModelProto, domain: str, version: int) -> None:
    if all(item.domain != domain for item in proto.opset_import):
        proto.opset_import.add(domain=domain, version=version)


def type_of(value: onnx.ValueInfoProto) -> Type:
    tensor = value.type.tensor_type
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Type(element_name(tensor.elem_type), dims if tensor.HasField("shape") else None)


def _without_shape(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    bare = onnx.ValueInfoProto()
    bare.type.tensor_type.elem_type = value.type.tensor_type.elem_type
    return bare


def _cast(x: np.ndarray, to: int) -> np.ndarray:
    if element_name(to) not in (*FLOAT_TYPES, x.dtype.name):
        raise TypeError("NumPy and ONNX Runtime may round or saturate differently")
    with np.errstate(over="ignore"):
        return x.astype(helper.tensor_dtype_to_np_dtype(to))


def _dequantized(codes: np.ndarray, scale: np.ndarray, zero: Any = 0, axis: int = 1) -> np.ndarray:
    shape = (-1,) + (1,) * (codes.ndim - 1 - axis % codes.ndim) if scale.size > 1 else ()
    return (
        codes.astype(scale.dtype) - np.reshape(zero, shape if np.size(zero) > 1 else ()).astype(scale.dtype)
    ) * scale.reshape(shape)


def _on_floats(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def fold(*values: np.ndarray) -> np.ndarray:
        if any(value.dtype.kind != "f" for value in values) or np.broadcast(*values).size > MAX_REMEMBERED:
            raise TypeError("integers divide differently, and a large result is no parameter of an activation")
        with np.errstate(all="ignore"):
            return function(*values)

    return fold


# How exporters dress up a slope. Inputs and attributes are passed as they come.
FOLDS: dict[str, Callable[..., np.ndarray]] = {
    "Identity": lambda x: x,
    "Neg": lambda x: -x,
    "Add": _on_floats(np.add),
    "Sub": _on_floats(np.subtract),
    "Mul": _on_floats(np.multiply),
    "Div": _on_floats(np.divide),
    "Reciprocal": _on_floats(np.reciprocal),
    "Exp": _on_floats(np.exp),
    "Cast": lambda x, to, **float8_settings: _cast(x, to),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(
        [d or (0 if allowzero else x.shape[at]) for at, d in enumerate(shape)]
    ),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "DequantizeLinear": _dequantized,
}


class Scope:
    """Edits are collected, and written into the graph by `commit`."""

    def __init__(self, model: Model, graph: onnx.GraphProto, typed: onnx.GraphProto, parent: Scope | None) -> None:
        self.model, self.graph, self.parent = model, graph, parent
        self.opset, self.nodes = opset_of(model.proto), list(graph.node)
        self.inputs = {value.name for value in graph.input}
        self.outputs = {value.name for value in graph.output}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.values = {value.name: value for value in (*typed.value_info, *typed.output, *typed.input)}
        self._types: dict[str, Type] = {}
        self._stale: set[str] = set()
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[Node]] = defaultdict(list)
        self.children: list[Scope] = []
        self._names: set[str] = parent._names if parent else set()
        self._names.update(self.inputs, self.initializers, self.producers, (node.name for node in self.nodes))
        for node, typed_node in zip(self.nodes, typed.node, strict=True):
            for name in reads(node):
                self.consumers[name].append(node)
            if node.op_type in CONTROL_FLOW:
                self.children += [
                    Scope(model, *pair, self) for pair in zip(subgraphs(node), subgraphs(typed_node), strict=True)
                ]
        self._constants: dict[str, np.ndarray] = {}
        self._edits: dict[int, list[Node]] = {}

    @classmethod
    def of(cls, model: Model) -> Scope:
        """Its shapes are the proven ones, and never those that the file only declares."""
        return cls(model, model.proto.graph, proven_types(model.proto), None)

    @classmethod
    def without_shapes(cls, model: Model) -> Scope:
        """With only the element types that the file declares. It is for graphs that ONNX cannot infer."""
        root = cls(model, model.proto.graph, model.proto.graph, None)
        for scope in root.walk():
            scope.values = {name: _without_shape(value) for name, value in scope.values.items()}
        return root

    def walk(self) -> Iterator[Scope]:
        yield self
        for child in self.children:
            yield from child.walk()

    def type(self, name: str) -> Type:
        if name in self._types:
            return self._types[name]
        if name in self.initializers and name not in self.inputs:
            return Type(element_name(self.initializers[name].data_type), tuple(self.initializers[name].dims))
        if name in self.values:
            return self._types.setdefault(name, type_of(self.values[name]))
        return self.parent.type(name) if self.parent and name not in self.producers else Type()

    @cached_property
    def only_float_type(self) -> str | None:
        """If just one occurs in the model, it is the type of activations after operators that ONNX cannot infer."""
        if self.parent:
            return self.parent.only_float_type
        found = {scope.type(name).dtype for scope in self.walk() for name in (*scope.values, *scope.initializers)}
        floats = found.intersection(FLOAT_TYPES)
        return floats.pop() if len(floats) == 1 else None

    @cached_property
    def operators_in_model(self) -> set[str]:
        if self.parent:
            return self.parent.operators_in_model
        return {node.op_type for node in all_nodes(self.graph)}

    def constant(self, name: str, folds: int = MAX_FOLDS) -> np.ndarray | None:
        """None for a value that may differ between runs, such as an initializer that is also an input."""
        if name in self.model.overridden or name in self._computed:
            return None
        if name in self._constants:
            return self._constants[name]
        value = self._work_out(name, folds)
        if value is not None and value.size <= MAX_REMEMBERED:
            self._constants[name] = value
        return value

    @cached_property
    def _computed(self) -> set[str]:
        """Values that plainly are no constants. Most are, and this spares following each of them back."""
        names = self.inputs - self.initializers.keys()
        for node in self.nodes:
            if node.op_type != "Constant" and (node.op_type not in FOLDS or not names.isdisjoint(node.input)):
                names.update(node.output)
        return names

    def _work_out(self, name: str, folds: int) -> np.ndarray | None:
        if name in self.initializers:
            overridable = name in self.inputs and self.model.proto.ir_version > 3
            return None if overridable else self._read(self.initializers[name])
        if (node := self.producers.get(name)) is None:
            return self.parent.constant(name, folds) if self.parent else None
        if is_standard(node, "Constant") and node.attribute:
            kind, value = next(iter(attributes(node).items()))
            if kind == "value":
                return self._read(value)
            return np.array(value, LITERAL_TYPES[kind]) if kind in LITERAL_TYPES else None
        if not folds or not is_standard(node, *FOLDS):
            return None
        arguments = []
        for source in filter(None, node.input):
            if (argument := self.constant(source, folds - 1)) is None:
                return None
            arguments.append(argument)
        try:
            return np.asarray(FOLDS[node.op_type](*arguments, **attributes(node)))
        except TypeError, ValueError, IndexError, ZeroDivisionError:
            return None  # a rarer option, or a fault that the runtime will name

    def is_stored(self, name: str) -> bool:
        """Whether the file holds the value as it is. Weights behind a DequantizeLinear are not."""
        if name in self.initializers:
            return name not in self.inputs or self.model.proto.ir_version <= 3
        if name in self.producers or self.parent is None:
            return is_standard(self.producers.get(name), "Constant")
        return self.parent.is_stored(name)

    def position_of(self, name: str) -> int:
        """Of the node that makes a value, or −1 if none in this graph does."""
        return self._positions.get(name, -1)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: at for at, node in enumerate(self.nodes) for name in node.output}

    def set_type(self, name: str, known: Type) -> None:
        self._types[name] = known

    def edited_types(self) -> dict[str, Type]:
        """Of the values that edits have added or reshaped, in and below this scope."""
        return {
            name: scope.type(name)
            for scope in self.walk()
            for name in (*scope._stale, *scope._types)
            if name in scope._stale or name not in scope.values
        }

    def sole_consumer(self, name: str) -> Node | None:
        consumers = self.consumers.get(name, [])
        return consumers[0] if len(consumers) == 1 and name not in self.outputs else None

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._names:
            name = f"{stem}_{len(self._names)}" if name == stem else name + "_"
        self._names.add(name)
        return name

    def add_constant(self, stem: str, value: np.ndarray) -> str:
        tensor = self.graph.initializer.add()
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(value, order="C"), self.fresh(stem)))
        self.initializers[tensor.name] = tensor
        return tensor.name

    def forget_shape(self, name: str) -> None:
        """For a value whose shape an edit changes."""
        self._stale.add(name)
        self._types.pop(name, None)
        if name in self.values:
            self.values[name] = _without_shape(self.values[name])

    def replace(self, node: Node, nodes: Iterable[Node]) -> None:
        self._edits[id(node)] = list(nodes)

    def commit(self, keep_unused: bool = False, drop_dead_ends: bool = False) -> None:
        """Apply the edits, and drop what nothing reads any more. The scope cannot be used afterwards.

        A dead end is a node that nothing read even before. Beside subgraphs it stays by default: some quantised
        models with an If crash ONNX Runtime's optimiser without theirs.
        """
        for child in self.children:
            child.commit(keep_unused, drop_dead_ends)
        live, kept = set(self.outputs), []
        if self.children and not drop_dead_ends:
            for node in self.nodes:
                if not any(self.consumers.get(name) for name in node.output if name):
                    live.update(filter(None, node.output))
        for node in reversed([new for old in self.nodes for new in self._edits.get(id(old), (old,))]):
            if keep_unused or not live.isdisjoint(node.output):
                kept.append(node)
                live.update(reads(node))
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        defined = live | self.inputs | {name for node in kept for name in node.output}
        for values in (self.graph.initializer, self.graph.value_info):
            for at in reversed(range(len(values))):
                if values[at].name not in defined or values[at].name in self._stale:
                    del values[at]

    def _read(self, tensor: onnx.TensorProto) -> np.ndarray | None:
        if prod(tensor.dims) > MAX_CONSTANT:
            return None
        if self.model.folder and external_data.is_external(tensor):
            tensor = copy.deepcopy(tensor)
            external_data.embed(tensor, self.model.folder)
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
            raise InputError(f"{self.model.label}: cannot read the tensor {tensor.name!r}: {error}") from error
