"""How coarsely a model computes: its float type, and what it quantises."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..models.loading import Model
from ..models.scope import Node, Scope, attributes

FLOATS_COARSE_TO_FINE = ("bfloat16", "float16", "float32", "float64")
LINEAR = frozenset(("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN"))
# fmt: off
ROUNDING = LINEAR | {
    "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Tan",
    "Atan", "Tanh", "Sigmoid", "Softplus", "Softsign", "Softmax", "LogSoftmax", "LeakyRelu", "PRelu", "Elu", "Selu",
    "Celu", "Gelu", "Mish", "Swish", "HardSigmoid", "HardSwish", "BatchNormalization", "InstanceNormalization",
    "LayerNormalization", "GroupNormalization", "RMSNormalization", "LpNormalization", "LRN", "AveragePool",
    "GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare",
    "ReduceLogSum", "ReduceLogSumExp", "CumSum", "Attention", "GridSample", "DFT", "STFT",
}
# fmt: on
"""The standard operators that compute with all their float inputs. The others mostly move or select values."""


class Grid(NamedTuple):
    """The values that a quantised tensor can take."""

    step: float
    low: float
    high: float


@dataclass
class Precision:
    float_type: str = "float64"
    """The coarsest that it computes in, or keeps weights in."""
    weight_bits: int | None = None
    quantizes_activations: bool = False
    grids: dict[str, Grid] = field(default_factory=dict)
    """By the name that the tensor has, or is likely to have had before quantisation."""


def coarsest(*float_types: str) -> str:
    return min(float_types, key=FLOATS_COARSE_TO_FINE.index)


def rounded_inputs(node: Node) -> range:
    """The positions of the inputs whose rounding shows in the node's result."""
    if node.op_type == "Resize" or node.domain not in ("", "ai.onnx"):  # further inputs may be settings
        return range(min(len(node.input), 1))
    return range(len(node.input) if node.op_type in ROUNDING else 0)


def precision_of(model: Model) -> Precision:
    """Nodes that no output depends on do not count."""
    live = model.copy()
    Scope.without_shapes(live).commit(drop_dead_ends=True)
    found = Precision()
    for scope in Scope.of(live).walk():
        types = {scope.type(node.input[at]).dtype for node in scope.nodes for at in rounded_inputs(node)}
        types |= {scope.type(name).dtype for name, tensor in scope.initializers.items() if len(tensor.dims) > 1}
        found.float_type = coarsest(found.float_type, *(dtype for dtype in FLOATS_COARSE_TO_FINE if dtype in types))
        for node in scope.nodes:
            if bits := _weight_bits(scope, node):
                found.weight_bits = min(bits, found.weight_bits or bits)
            if re.search("QuantizeLinear|^DynamicQuantize|^QLinear", node.op_type):
                found.quantizes_activations = True
            if node.op_type in ("QuantizeLinear", "DequantizeLinear") and (grid := grid_of(scope, *node.input[1:3])):
                real_side = node.input[0] if node.op_type == "QuantizeLinear" else node.output[0]
                found.grids[real_side] = grid
        # ONNX Runtime's quantiser names these after their tensor, also where no float tensor is left.
        for stem in (name.removesuffix("_scale") for name in scope.initializers if name.endswith("_scale")):
            if grid := grid_of(scope, f"{stem}_scale", f"{stem}_zero_point"):
                found.grids[stem] = grid
    return found


def grid_of(scope: Scope, scale: str, zero_point: str = "") -> Grid | None:
    """None unless it is constant and the same for the whole tensor."""
    step = scope.constant(scale)
    zero = scope.constant(zero_point) if zero_point else np.zeros((), np.uint8)
    if step is None or zero is None or step.size != 1 or zero.size != 1 or zero.dtype.kind not in "iu":
        return None
    codes, size, offset = np.iinfo(zero.dtype), abs(float(step.item())), int(zero.item())
    return Grid(size, (codes.min - offset) * size, (codes.max - offset) * size)


def _weight_bits(scope: Scope, node: Node) -> int | None:
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
        return attributes(node).get("bits", 4)
    if re.search("Integer|^QLinear(Conv|MatMul)|^QGemm|^QAttention|^DynamicQuantize(MatMul|LSTM)", node.op_type):
        return 8
    if node.op_type != "DequantizeLinear" or not node.input or not _is_weight(scope, node.input[0]):
        return None
    dtype = scope.type(node.input[0]).dtype or ""
    if dtype.startswith("float"):  # the 8-bit floats keep at most four significant bits
        return 4
    return {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}.get(dtype, 16)


def _is_weight(scope: Scope, name: str) -> bool:
    if name in scope.initializers:
        return True
    if (node := scope.producers.get(name)) is None:
        return scope.parent is not None and _is_weight(scope.parent, name)
    return node.op_type == "Constant" or (node.op_type == "QuantizeLinear" and node.input[0] in scope.initializers)
