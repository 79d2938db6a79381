"""Grows regions: element-wise nodes with one result, which a single kernel computes in one pass over memory.

A region is made of parts. A part is a site, or one of the scales, shifts, sums and other nodes around the sites.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from onnx_act_kernels.expression import Builder, Expression
from onnx_act_kernels.formula import Formula, Signature

from ..definitions.activation import Entry
from . import elementwise
from .scope import Dims, Node, Scope, is_standard
from .site import Operand, Site, never_enlarges

MOST_PARTS, MOST_TENSORS, MOST_SCALARS = 24, 7, 16
FUSED_TYPES = ("float32", "float16")
ASSUMED_SIZE = 64
"""Of a dynamic dimension other than the batch, for estimates."""
SCALE_AND_SHIFT = "BatchNormalization"
Span = tuple[int, int]
"""The axes that a broadcast input varies along, as a slice that counts from the last axis."""


class Part(NamedTuple):
    nodes: list[Node]
    op: str
    """A primitive or a catalogue activation. A comparison stands for itself and the Where that reads it."""
    operands: list[Operand | float]
    dtype: str
    elements: list[str]
    """The operands that have a value for each element. The other tensors are broadcast."""
    span: Span | None
    site: Site | None = None

    @property
    def y(self) -> str:
        return self.nodes[-1].output[0]

    @property
    def can_join(self) -> bool:
        if self.site is None:
            return True
        activation = self.site.entry.activation
        is_simple = not activation.user_graph and len(activation.elements) == 1
        return is_simple and self.dtype in FUSED_TYPES and self.span != SCATTERED


SCATTERED = (1, 1)
"""Stands for broadcast inputs whose axes are no one slice, so that a kernel must first spell them out."""


class Inputs(NamedTuple):
    formula: Formula | None
    """None if the region is one site, which has its own kernel."""
    elements: list[str]
    broadcasts: list[Operand]
    scalars: list[float]


@dataclass
class Region:
    scope: Scope
    parts: list[Part]
    """In order. The last makes the result."""

    @property
    def y(self) -> str:
        return self.parts[-1].y

    @property
    def dtype(self) -> str:
        return self.parts[-1].dtype

    @property
    def nodes(self) -> list[Node]:
        return [node for part in self.parts for node in part.nodes]

    @property
    def sites(self) -> list[Site]:
        return [part.site for part in self.parts if part.site]

    @property
    def lone_site(self) -> Site | None:
        return self.parts[0].site if len(self.parts) == 1 else None

    @property
    def estimated_size(self) -> int:
        shape = self.scope.type(self.y).shape
        if shape is None:
            return ASSUMED_SIZE**2
        return prod(dim if isinstance(dim, int) else ASSUMED_SIZE if axis else 1 for axis, dim in enumerate(shape))

    @cached_property
    def inputs(self) -> Inputs:
        if site := self.lone_site:
            tensors, signature = site.tensors, site.entry.signature
            elements = [str(tensors[name]) for name in signature.elements]
            broadcasts = [tensors[name] for name in signature.broadcasts]
            return Inputs(None, elements, broadcasts, [site.params[name] for name in site.entry.params])
        return _Writer().inputs_of(self.parts)

    @property
    def entry(self) -> Entry:
        from ..definitions import fused

        if site := self.lone_site:
            return site.entry
        return Entry(fused.activation_of(self.inputs.formula), "forward", self.dtype)

    def as_site(self) -> Site:
        """The whole region as one activation."""
        if site := self.lone_site:
            return site
        entry, (_, elements, broadcasts, scalars) = self.entry, self.inputs
        x, *others = elements
        operands = dict(zip(entry.inputs[1:], (*others, *broadcasts), strict=True))
        return Site(self.scope, entry, self.nodes, x, dict(zip(entry.params, scalars, strict=True)), operands)

    def split(self) -> list[Region]:
        return [Region(self.scope, [part]) for part in self.parts]


def parts_of(scope: Scope, sites: Iterable[Site], left_alone: Iterable[Site] = ()) -> list[Part]:
    """The sites, and the scope's other element-wise nodes, in order."""
    by_last_node = {id(site.nodes[-1]): site for site in sites}
    claimed = {id(node) for site in (*by_last_node.values(), *left_alone) for node in site.nodes}
    parts = []
    for node in scope.nodes:
        if site := by_last_node.get(id(node)):
            parts.append(_site_part(site))
        elif id(node) not in claimed and (part := _other_part(scope, node)):
            parts.append(part)
    return parts


def grow(scope: Scope, parts: list[Part]) -> list[Region]:
    """Each part ends up in one region. A region's size is limited, so the time is linear in the graph."""
    free = {part.y: at for at, part in enumerate(parts)}
    regions = []
    for last in reversed(parts):
        if free.pop(last.y, None) is None:
            continue
        members, inside = [last], {id(node) for node in last.nodes}
        # The latest first, so that all of a value's readers have had their turn before its maker has.
        waiting = [-free[name] for name in last.elements if name in free] if last.can_join else []
        heapq.heapify(waiting)
        while waiting and len(members) < MOST_PARTS:
            part = parts[-heapq.heappop(waiting)]
            is_private = part.y not in scope.outputs and all(id(node) in inside for node in scope.consumers[part.y])
            if part.y in free and is_private and _fit_one_kernel([part, *members]):
                del free[part.y]
                members.insert(0, part)
                inside.update(map(id, part.nodes))
                for name in free.keys() & part.elements:
                    heapq.heappush(waiting, -free[name])
        regions.append(Region(scope, members))
    return regions[::-1]


def _fit_one_kernel(parts: list[Part]) -> bool:
    if not parts[0].can_join or parts[0].dtype != parts[-1].dtype:
        return False
    if len({part.span for part in parts} - {None}) > 1:
        return False
    inner = {part.y for part in parts}
    elements = {name for part in parts for name in part.elements}
    broadcasts = {
        name for part in parts for name in part.operands if isinstance(name, str) and name not in part.elements
    }
    if not broadcasts.isdisjoint(inner | elements):
        return False
    operands = [operand for part in parts for operand in part.operands]
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
    scalars = [operand for operand in operands if isinstance(operand, float)]
    return len(elements - inner) + len(broadcasts) + len(arrays) <= MOST_TENSORS and len(scalars) <= MOST_SCALARS


def _site_part(site: Site) -> Part:
    scope, entry, tensors = site.scope, site.entry, site.tensors
    elements = [str(tensors[name]) for name in entry.signature.elements]
    operands: list[Operand | float] = [_simplest(scope, operand, site.x) for operand in tensors.values()]
    span = _common_span(scope, operands[len(elements) :], scope.type(site.x).shape)
    operands += [float(site.params[name]) for name in entry.params]
    return Part(site.nodes, entry.activation.name, operands, entry.dtype, elements, span, site)


def _other_part(scope: Scope, node: Node) -> Part | None:
    if node.op_type not in elementwise.ARGUMENT_COUNTS and node.op_type != SCALE_AND_SHIFT:
        return None
    y = scope.type(node.output[0])
    if y.dtype not in FUSED_TYPES or not (found := _operation(scope, node)):
        return None
    nodes, (op, given) = found
    names = list(dict.fromkeys(operand for operand in given if isinstance(operand, str)))
    shapes = [scope.type(name).shape for name in names]
    if any(scope.type(name).dtype != y.dtype for name in names):
        return None
    if y.shape is None or None in shapes:  # either of two values might be the broadcast one
        elements = names if len(names) == 1 else []
    else:
        elements = [name for name, shape in zip(names, shapes, strict=True) if _fills(shape or (), y.shape)]
    if not elements or (y.dtype != "float32" and len(elements) < len(names)):
        return None
    operands = [_simplest(scope, operand, elements[0]) for operand in given]
    if op == "Pow" and not isinstance(operands[1], float):
        return None
    broadcasts = [operand for operand in operands if not (isinstance(operand, str) and operand in elements)]
    span = _common_span(scope, broadcasts, y.shape)
    return None if span == SCATTERED else Part(nodes, op, operands, y.dtype, elements, span)


def _operation(scope: Scope, node: Node) -> tuple[list[Node], elementwise.Operation] | None:
    if is_standard(node, SCALE_AND_SHIFT):
        values, shape = elementwise.scale_and_shift(scope, node), scope.type(node.input[0]).shape
        if values is None or shape is None or shape[1:2] != values[0].shape:
            return None
        per_channel = [value.reshape(-1, *[1] * (len(shape) - 2)) for value in values]
        return [node], elementwise.Operation(SCALE_AND_SHIFT, [node.input[0], *per_channel])
    operation = elementwise.primitive(scope, node)
    if operation is None or operation.op != "Where":
        return ([node], operation) if operation else None
    test = scope.producers.get(node.input[0])
    if test is None or test.op_type not in elementwise.COMPARISONS or not scope.sole_consumer(node.input[0]):
        return None
    comparison = elementwise.primitive(scope, test)
    if comparison is None or any(scope.type(name).dtype != scope.type(node.output[0]).dtype for name in test.input):
        return None
    return [test, node], comparison._replace(operands=comparison.operands + operation.operands[1:])


def _simplest(scope: Scope, operand: Operand, x: str) -> Operand | float:
    if isinstance(operand, np.ndarray) and operand.size == 1 and never_enlarges(scope, operand.shape, x):
        return float(operand.item())
    return operand


def _fills(shape: Dims, whole: Dims) -> bool:
    """Whether a value has all of the result's elements, unless one of its dynamic dimensions turns out to be 1."""
    aligned = (1,) * (len(whole) - len(shape)) + shape
    return all(dim != 1 or size == 1 for dim, size in zip(aligned, whole, strict=False))


def _common_span(scope: Scope, broadcasts: Iterable[Operand | float], whole: Dims | None) -> Span | None:
    shapes = [
        scope.type(each).shape if isinstance(each, str) else each.shape
        for each in broadcasts
        if not isinstance(each, float)
    ]
    spans = {SCATTERED if shape is None else _span(shape, whole) for shape in shapes}
    return SCATTERED if len(spans) > 1 else next(iter(spans), None)


def _span(shape: Dims, whole: Dims | None) -> Span:
    varying = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    if not varying:
        return 0, 0
    first, end = varying[0], varying[-1] + 1
    if whole is None or len(whole) < len(shape):
        whole = (None,) * len(shape)
    elif end < 0:  # with many elements to each channel, it costs little to repeat an input along the batch
        first = max(first, 1 - len(whole))
    has_gap = any(shape[axis] == 1 and whole[axis] != 1 for axis in range(varying[0], end))
    return SCATTERED if has_gap else (first, end)


class _Writer:
    """Writes parts as a formula. Constants become inputs, so that regions which differ only in them share a kernel."""

    def __init__(self) -> None:
        self._builder = Builder([])
        self._values: dict[str, Expression] = {}
        self._elements: list[str] = []
        self._broadcasts: list[Operand] = []
        self._scalars: list[float] = []

    def inputs_of(self, parts: list[Part]) -> Inputs:
        for part in parts:
            self._values[part.y] = self._result(part)
        signature = Signature(
            elements=tuple(f"x{at}" for at in range(len(self._elements))),
            broadcasts=tuple(f"b{at}" for at in range(len(self._broadcasts))),
            scalars=tuple(f"s{at}" for at in range(len(self._scalars))),
        )
        formula = self._builder.finish(signature, [self._values[parts[-1].y]])
        return Inputs(formula, self._elements, self._broadcasts, self._scalars)

    def _result(self, part: Part) -> Expression:
        if part.op == "Pow":
            base, exponent = part.operands
            return self._value(base, part).apply("Pow", float(exponent))
        is_commutative = part.op in ("Add", "Mul")
        operands = part.operands
        if is_commutative:  # either order then gives the same formula
            operands = sorted(operands, key=lambda operand: self._precedence(operand, part))
        first, *others = [self._value(operand, part) for operand in operands]
        if part.op == SCALE_AND_SHIFT:
            return first * others[0] + others[1]
        if part.op in elementwise.COMPARISONS:
            return first.apply(part.op, others[0]).choose(*others[1:])
        return first.apply(part.op, *others)

    def _precedence(self, operand: Operand | float, part: Part) -> tuple[int, int]:
        if not isinstance(operand, str):
            return 3, 0
        if operand in self._values:
            return 0, self._values[operand].position
        return (1, 0) if operand in part.elements else (2, 0)

    def _value(self, operand: Operand | float, part: Part) -> Expression:
        if isinstance(operand, float):
            return self._add_input("s", self._scalars, operand)
        if not isinstance(operand, str):
            return self._add_input("b", self._broadcasts, operand)
        if operand not in self._values and operand in part.elements:
            self._values[operand] = self._add_input("x", self._elements, operand)
        elif operand not in self._values:
            self._values[operand] = self._add_input("b", self._broadcasts, operand)
        return self._values[operand]

    def _add_input(self, letter: str, of_its_kind: list, operand: Operand | float) -> Expression:
        of_its_kind.append(operand)
        return self._builder.add_input(f"{letter}{len(of_its_kind) - 1}")
