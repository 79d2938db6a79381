"""Finds an activation that a model spells out in several nodes, by walking back from the last of them."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from onnx_act_kernels.dtypes import FLOAT_TYPES

from ..definitions.activation import Activation, Entry
from . import algebra, elementwise, spellings
from .algebra import Number
from .elementwise import Operation
from .scope import Node, Scope, is_standard
from .site import Site, never_enlarges

LAST_OP_TYPES = frozenset(("Add", "Sub", "Mul", "Div", "Max", "Where", "Reciprocal"))
LINEAR = frozenset(("Add", "Sub", "Mul", "Neg", "Identity"))
MOST_NODES = 12
Steps = tuple[tuple[str, tuple[int | Number, ...]], ...]
"""Operations whose operands are numbers or positions. Position 0 is x, and each operation takes the next."""
Found = tuple[Activation, dict[str, Number]]


def site_ending_at(scope: Scope, last: Node) -> Site | None:
    for x, cone in reversed(list(_cones(scope, last))):
        if site := _site(scope, x, cone):
            return site
    return None


def _cones(scope: Scope, last: Node) -> Iterator[tuple[str, list[tuple[Node, Operation]]]]:
    """Ever longer runs of nodes that compute from one value alone, and whose inner values nothing else reads."""
    cone: list[tuple[Node, Operation]] = []
    needed: set[str] = set()
    node: Node | None = last
    while node is not None and len(cone) < MOST_NODES and (operation := _operation(scope, node)):
        cone.insert(0, (node, operation))
        needed.discard(node.output[0])
        needed.update(operand for operand in operation.operands if isinstance(operand, str))
        if not needed:
            return
        latest = max(needed, key=scope.position_of)
        inside = {id(member) for member, _ in cone}
        if len(needed) == 1:
            if len(cone) > 1 and any(each.op not in LINEAR for _, each in cone):
                yield latest, list(cone)
            readers = [member for member, _ in cone if latest in member.input]
            if len(readers) > 1:  # the branches have met, so this is x
                return
        is_private = latest not in scope.outputs and all(id(reader) in inside for reader in scope.consumers[latest])
        node = scope.producers.get(latest) if is_private else None


def _operation(scope: Scope, node: Node) -> Operation | None:
    if is_standard(node, "Identity", "Cast") and len(node.input) == 1:
        return Operation("Identity", [node.input[0]])
    if node.op_type not in elementwise.OP_TYPES:
        return None
    if called := elementwise.call(scope, node):
        return Operation(called.activation.name, [*called.tensors, *map(np.array, called.params.values())])
    return elementwise.primitive(scope, node)


def _site(scope: Scope, x: str, cone: list[tuple[Node, Operation]]) -> Site | None:
    nodes = [node for node, _ in cone]
    y = nodes[-1].output[0]
    dtype = scope.type(x).dtype or scope.type(y).dtype or scope.only_float_type
    if dtype not in FLOAT_TYPES or not _casts_are_harmless(scope, nodes, x):
        return None
    positions = {x: 0} | {node.output[0]: at for at, node in enumerate(nodes, 1)}
    constants = [each for _, operation in cone for each in operation.operands if not isinstance(each, str)]
    if not all(value.size and never_enlarges(scope, value.shape, x) for value in constants):
        return None
    steps = tuple(
        (op, tuple(positions[each] if isinstance(each, str) else _number(each) for each in operands))
        for _, (op, operands) in cone
    )
    if all(value.size == 1 for value in constants):
        found = _recognise_scalar(steps, repr(steps), dtype)
    else:
        found = _recognise(steps, dtype)
    if found is None:
        return None
    activation, values = found
    params = {name: values[name] for name in activation.defaults}
    site = Site(scope, Entry(activation, "forward", dtype), nodes, x, params)
    with np.errstate(over="ignore"):
        site.operands = {name: np.asarray(values[name]).astype(dtype) for name in activation.broadcasts}
    return site if site.has_finite_operands else None


def _casts_are_harmless(scope: Scope, nodes: list[Node], x: str) -> bool:
    """They are if none rounds more than x's own type does, and the result has that type."""
    casts = [scope.type(node.output[0]).dtype for node in nodes if node.op_type == "Cast"]
    dtype = scope.type(x).dtype
    if not casts:
        return True
    harmless = (dtype, "float64") if dtype == "float64" else (dtype, "float32", "float64")
    return dtype is not None and scope.type(nodes[-1].output[0]).dtype == dtype and set(casts) <= set(harmless)


def _number(value: np.ndarray) -> Number:
    if value.size == 1:
        return float(value.item())
    values = value.astype(np.float64)
    return float(values.flat[0]) if (values == values.flat[0]).all() else values


@lru_cache(maxsize=1024)
def _recognise_scalar(steps: Steps, text: str, dtype: str) -> Found | None:
    """A model repeats its activation. `text` is in the cache's key to tell the position 1 from the number 1.0."""
    return _recognise(steps, dtype)


def _recognise(steps: Steps, dtype: str) -> Found | None:
    values = [algebra.X]
    try:
        with np.errstate(all="ignore"):
            for op, operands in steps:
                arguments = [values[each] if isinstance(each, int) else algebra.constant(each) for each in operands]
                values.append(algebra.apply(op, *arguments))
            return spellings.recognise(values[-1], dtype)
    except algebra.NoNormalForm:
        return None
