"""A site: the nodes that make up one activation in a graph."""

import math
from dataclasses import dataclass, field

import numpy as np

from onnx_act_kernels.errors import InputError

from ..definitions import broadcasting, operators
from ..definitions.activation import DOMAIN, Entry
from .inference import dimension_as_declared
from .scope import Dims, Node, Scope

Operand = np.ndarray | str
"""A constant broadcast input's value, or else a value's name."""


@dataclass
class Site:
    scope: Scope
    entry: Entry
    nodes: list[Node]
    """In order. The last makes the output."""
    x: str
    params: dict[str, float] = field(default_factory=dict)
    operands: dict[str, Operand] = field(default_factory=dict)
    """The other tensor inputs, such as `dy` or `slope`, by the entry's names for them."""
    is_whole_export: bool = False
    """Whether it is all of a model that `export` spelled out in primitives."""

    @property
    def outputs(self) -> list[str]:
        return list(self.entry.outputs if self.is_whole_export else self.nodes[-1].output)

    @property
    def y(self) -> str:
        return self.outputs[0]

    @property
    def named_node(self) -> Node:
        """A node that goes when the site is replaced, so that the replacement can take its name."""
        return main_node(self.nodes)

    @property
    def name(self) -> str:
        return self.named_node.name

    @property
    def label(self) -> str:
        return self.name or self.y

    @property
    def is_custom(self) -> bool:
        return self.nodes[-1].domain == DOMAIN

    @property
    def is_spelled_out(self) -> bool:
        return len(self.nodes) > 1 and not self.entry.quantized

    @property
    def tensors(self) -> dict[str, Operand]:
        """All of the entry's inputs, in its order."""
        return {role: self.x if role == "x" else self.operands[role] for role in self.entry.inputs}

    @property
    def free_inputs(self) -> dict[str, str]:
        """Those that are known only at run time."""
        return {role: name for role, name in self.tensors.items() if isinstance(name, str)}

    @property
    def constants(self) -> dict[str, np.ndarray]:
        return {role: value for role, value in self.operands.items() if isinstance(value, np.ndarray)}

    @property
    def free_broadcasts(self) -> dict[str, str]:
        return {role: name for role, name in self.free_inputs.items() if role in self.entry.signature.broadcasts}

    @property
    def has_only_constant_operands(self) -> bool:
        return len(self.free_inputs) == 1

    @property
    def has_finite_operands(self) -> bool:
        """Whether all are constant, and finite. That holds if there are none."""
        are_finite = (np.isfinite(value.astype(float)).all() for value in self.constants.values())
        return self.has_only_constant_operands and all(are_finite)

    @property
    def broadcast_shapes(self) -> dict[str, Dims | None]:
        shapes = {role: self.scope.type(name).shape for role, name in self.free_broadcasts.items()}
        return shapes | {role: value.shape for role, value in self.constants.items()}

    def type_of(self, role: str) -> str:
        """Of an input, as the model has it."""
        return self.entry.type_of(role) if self.is_custom else self.entry.dtype

    @property
    def doubt(self) -> str | None:
        """Why a replacement might not give ONNX Runtime's own values, if there is a reason."""
        if self.is_custom:
            return None
        if not all(map(math.isfinite, self.params.values())):
            return "a parameter is not finite"
        for role, shape in self.broadcast_shapes.items():
            if not never_enlarges(self.scope, shape, self.x):
                # ONNX forbids that, but ONNX Runtime broadcasts x to the other input, and our kernels do not.
                return f"its {role} cannot be proven to fit its input"
        return None

    @property
    def illegal_broadcast(self) -> str | None:
        """The broadcast input that is certain not to fit x, if there is one."""
        x_shape = self.scope.type(self.x).shape
        for role, shape in self.broadcast_shapes.items():
            if x_shape is None or shape is None:
                continue
            if len(shape) > len(x_shape) or any(dim not in (1, size) for dim, size in self._known_sizes(shape)):
                return role
        return None

    @property
    def stock_may_broadcast(self) -> bool:
        """Whether ONNX Runtime may run the node. Unlike ONNX, it lets a slope enlarge x."""
        pairs = [pair for shape in self.broadcast_shapes.values() for pair in self._known_sizes(shape)]
        return all(dim == size or 1 in (dim, size) for dim, size in pairs)

    def _known_sizes(self, shape: Dims | None) -> list[tuple[int, int]]:
        """A broadcast input's size and x's, on each axis where both are fixed."""
        pairs = zip(reversed(shape or ()), reversed(self.scope.type(self.x).shape or ()), strict=False)
        return [(dim, size) for dim, size in pairs if isinstance(dim, int) and isinstance(size, int)]

    def check_broadcasts(self) -> None:
        if role := self.illegal_broadcast:
            shapes = self.broadcast_shapes[role] or (), self.scope.type(self.x).shape or ()
            self.check_shapes(role, *(tuple(map(dimension_as_declared, shape)) for shape in shapes))

    def check_shapes(self, role: str, shape: tuple, x_shape: tuple) -> None:
        try:
            broadcasting.aligned_shape(role, shape, x_shape)
        except InputError as error:
            raise InputError(f"{self.scope.model.label}: the node {self.label!r}: {error}") from None

    def inputs(self, constant_type: str) -> list[str]:
        """The inputs of a node that takes its place. The constant ones are stored anew, in this type."""
        return [
            value
            if isinstance(value, str)
            else self.scope.add_constant(f"{self.y}_{role}", value.astype(constant_type))
            for role, value in self.tensors.items()
        ]

    def replace_with(self, nodes: list[Node]) -> None:
        """The other nodes of the site go when nothing reads them."""
        self.scope.replace(self.nodes[-1], nodes)


def main_node(nodes: list[Node]) -> Node:
    """The one that an activation is known by."""
    return next((node for node in nodes if node.op_type in operators.OP_TYPES or node.domain), nodes[-1])


def never_enlarges(scope: Scope, operand: Dims | None, x: str) -> bool:
    """Whether broadcasting x against an operand of that shape is certain to leave x's shape as it is."""
    shape = scope.type(x).shape
    if operand is None or shape is None or len(operand) > len(shape):
        return operand == ()
    return all(dim is not None and dim in (1, size) for dim, size in zip(operand[::-1], shape[::-1], strict=False))
