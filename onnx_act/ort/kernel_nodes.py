"""Writes regions as nodes of the session's library, and remembers which kernels those need."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..build import session_library
from ..definitions.activation import Entry
from ..models import forms
from ..models.forms import Nodes
from ..models.regions import Region
from ..models.scope import Node, attributes, import_domain, is_standard


class KernelNodes:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self._proto = proto
        self.entries: list[Entry] = []

    def node(
        self, entry: Entry, inputs: list[str], y: str, scalars: bytes, name: str, block: int = 0, channels: int = 0
    ) -> Node:
        """`block` and `channels` are for tensors in the blocked layout."""
        import_domain(self._proto, session_library.DOMAIN, 1)
        self.entries.append(entry)
        op_type = session_library.op_type(entry.dtype)
        node = Node(op_type=op_type, domain=session_library.DOMAIN, input=inputs, output=[y], name=name)
        node.attribute.add(name="kernel", type=onnx.AttributeProto.STRING, s=entry.kernel_name.encode())
        node.attribute.add(name="scalars", type=onnx.AttributeProto.STRING, s=scalars)
        node.attribute.extend([helper.make_attribute("block", block), helper.make_attribute("channels", channels)])
        return node

    def blocked(self, region: Region, inputs: list[str], block: int, channels: int) -> Node:
        return self.node(region.entry, inputs, region.y, _scalars(region), _name(region), block, channels)

    def blocked_concat(self, concat: Node, block: int, channels: list[int]) -> Node:
        """`channels` are those of each input."""
        import_domain(self._proto, session_library.DOMAIN, 1)
        settings: dict[str, Any] = {"block": block, "channels": np.array(channels, np.int64).tobytes()}
        op_type, domain = session_library.BLOCKED_CONCAT, session_library.DOMAIN
        return helper.make_node(op_type, concat.input, concat.output, concat.name, domain=domain, **settings)

    def planar(self, region: Region) -> Nodes:
        scope, entry, names = region.scope, region.entry, list(region.inputs.elements)
        narrow = _between_casts(region)
        if narrow:
            entry, names = entry._replace(dtype="float16"), narrow
        nodes = []
        for operand in region.inputs.broadcasts:
            if not isinstance(operand, str):
                names.append(scope.add_constant(f"{region.y}_broadcast", operand.astype(entry.computing)))
            elif entry.dtype == entry.computing or scope.type(operand).dtype == entry.computing:
                names.append(operand)
            else:
                names.append(scope.fresh(operand))
                nodes.append(forms.cast(operand, names[-1], entry.computing))
        nodes.append(self.node(entry, names, region.y, _scalars(region), _name(region)))
        if narrow:
            (last_cast,) = scope.consumers[region.y]
            nodes[-1].output[0] = last_cast.output[0]
            scope.replace(last_cast, [])
        return nodes


def _scalars(region: Region) -> bytes:
    return np.array(region.inputs.scalars, np.float64).tobytes()


def _name(region: Region) -> str:
    """For ONNX Runtime's profile and messages. The node that had the name is gone."""
    return region.sites[-1].name if region.sites else region.nodes[-1].name


def _between_casts(region: Region) -> list[str] | None:
    """If ONNX Runtime widens each input from float16 and narrows the result again, the inputs before that."""
    scope = region.scope
    after = scope.sole_consumer(region.y)
    if region.dtype != "float32" or after is None or not is_standard(after, "Cast"):
        return None
    befores = [scope.producers.get(name) for name in region.inputs.elements]
    sources = [node.input[0] for node in befores if node and is_standard(node, "Cast")]
    is_narrow = len(sources) == len(befores) and all(scope.type(name).dtype == "float16" for name in sources)
    return sources if is_narrow and attributes(after)["to"] == onnx.TensorProto.FLOAT16 else None
