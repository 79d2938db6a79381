"""Replaces quantised element-wise nodes by one look-up. With one 8-bit input, they have only 256 results."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_act_kernels.dtypes import QUANTIZED_TYPES

from ..definitions import fused
from ..definitions.activation import Entry
from ..definitions.element_types import element_code
from ..models import elementwise
from ..models.forms import Nodes, renamed
from ..models.scope import Node, Scope
from ..models.site import never_enlarges
from . import runtime, saved_types
from .kernel_nodes import KernelNodes
from .options import as_written

ZERO_POINTS = {
    "QuantizeLinear": (None, 2),
    "DequantizeLinear": (2, None),
    "QLinearSigmoid": (2, 4),
    "QLinearLeakyRelu": (2, 4),
    "QLinearAdd": (2, 7),
    "QLinearMul": (2, 7),
}
"""For each operator, the positions of the zero points that give the types of its input and of its result."""
MOST_NODES = 24


class Run(NamedTuple):
    """Nodes that compute codes from the codes `x` alone."""

    scope: Scope
    nodes: Nodes
    x: str
    input_type: str
    output_type: str


def find(scope: Scope) -> list[Run]:
    runs, claimed = [], set[int]()
    for node in reversed(scope.nodes):
        if id(node) not in claimed and node.op_type in ZERO_POINTS and (run := _longest_run(scope, node)):
            runs.append(run)
            claimed.update(map(id, run.nodes))
    return runs


def replace(runs: list[Run], kernels: KernelNodes) -> None:
    """ONNX Runtime itself fills the tables, so the codes are exactly its own."""
    if not runs:
        return
    proto = runs[0].scope.model.proto
    probe = onnx.ModelProto(ir_version=max(proto.ir_version, 4), opset_import=proto.opset_import)
    probe.graph.name = "tables"
    for number, run in enumerate(runs):
        _add_to_probe(probe.graph, run, prefix=f"{number}/")
    with as_written(runtime.options(threads=1)) as settings:
        tables = runtime.run(runtime.session(probe.SerializeToString(), settings), {})
    for run, table in zip(runs, tables, strict=True):
        entry, last = Entry(fused.look_up(), "forward", run.output_type), run.nodes[-1]
        run.scope.replace(last, [kernels.node(entry, [run.x], last.output[0], table.tobytes(), last.name)])


def _longest_run(scope: Scope, last: Node) -> Run | None:
    output_type = _code_type(scope, last, ZERO_POINTS[last.op_type][1])
    longest, nodes, needed = None, list[Node](), set[str]()
    node: Node | None = last
    while output_type and node is not None and len(nodes) < MOST_NODES and _is_element_wise(scope, node):
        nodes.insert(0, node)
        needed.discard(node.output[0])
        needed.update(name for name in node.input if name and scope.constant(name) is None)
        if not needed:
            break
        latest, inside = max(needed, key=scope.position_of), set(map(id, nodes))
        input_type = _code_type(scope, node, ZERO_POINTS.get(node.op_type, (None, None))[0])
        if len(needed) == 1 and input_type and _keeps_shape(scope, nodes, latest):
            longest = Run(scope, list(nodes), latest, input_type, output_type)
        is_private = latest not in scope.outputs and all(id(reader) in inside for reader in scope.consumers[latest])
        node = scope.producers.get(latest) if is_private else None
    return longest


def _code_type(scope: Scope, node: Node, position: int | None) -> str | None:
    dtype = scope.type(node.input[position]).dtype if position and position < len(node.input) else None
    return dtype if dtype in QUANTIZED_TYPES else None


def _is_element_wise(scope: Scope, node: Node) -> bool:
    is_listed = node.op_type in ZERO_POINTS or node.op_type in elementwise.OP_TYPES
    if node.domain not in saved_types.KNOWN_DOMAINS or not (
        is_listed or node.op_type in elementwise.RUNTIME_ACTIVATIONS
    ):
        return False
    return all((value := scope.constant(name)) is None or value.size == 1 for name in node.input)


def _keeps_shape(scope: Scope, nodes: Nodes, x: str) -> bool:
    """A scale or a zero point never broadcasts, but an operand of size 1 may add axes."""
    for node in nodes:
        operands = node.input[:1] + node.input[3:4] if node.op_type in ZERO_POINTS else node.input
        constants = [value for name in operands if (value := scope.constant(name)) is not None]
        if not all(never_enlarges(scope, value.shape, x) for value in constants):
            return False
    return True


def _add_to_probe(graph: onnx.GraphProto, run: Run, prefix: str) -> None:
    constants = {name: run.scope.constant(name) for node in run.nodes for name in node.input if name}
    constants[run.x] = np.arange(256, dtype=np.uint8).view(run.input_type)
    for name, value in constants.items():
        if value is not None:
            graph.initializer.append(numpy_helper.from_array(value, prefix + name))
    for node in run.nodes:
        copy = graph.node.add()
        copy.CopyFrom(node)
        copy.name = ""
        renamed([copy], {name: prefix + name for name in (*node.input, *node.output) if name})
    graph.output.append(helper.make_tensor_value_info(graph.node[-1].output[0], element_code(run.output_type), None))
