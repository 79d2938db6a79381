"""Works out types and shapes in a graph that ONNX Runtime has optimised, where ONNX's own inference cannot.

Two dimensions of the same name are equal. A convolution that keeps a dynamic height or width keeps its name too,
which ONNX's inference does not do; that is what proves that a residual sum does not broadcast.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from ..definitions import operators
from ..definitions.element_types import element_name
from ..models import elementwise
from ..models.scope import Dims, Node, Scope, Type, attributes
from .unblocking import NCHWC, Layout

Dim = int | str | None
WIDENED_PREFIX = "InsertedPrecisionFreeCast_"
"""Before the name of a float16 value, it names the same value in float32."""
CONVOLUTIONS = ("Conv", "FusedConv")
POOLS = ("MaxPool", "AveragePool")
KEEP_SHAPE = frozenset((
    *(operators.OP_TYPES - {"PRelu"}), *elementwise.RUNTIME_ACTIVATIONS, "Identity", "BatchNormalization", "Softmax",
    "InstanceNormalization", "LayerNormalization", "SkipLayerNormalization",
))  # fmt: skip
KEEP_TYPE = frozenset((
    "MatMul", "Gemm", "FusedMatMul", "FusedGemm", "ConvTranspose", "Reshape", "Flatten", "Squeeze", "Unsqueeze",
    "Slice", "Split", "Pad", "Resize", "Gather", "ReduceMean", "ReduceSum", "ReorderInput", "ReorderOutput",
))  # fmt: skip
KNOWN_DOMAINS = (*operators.STANDARD_DOMAINS, elementwise.RUNTIME_DOMAIN, NCHWC)


def proven_before(root: Scope) -> dict[str, Type]:
    """From the graph that ONNX Runtime is given. A value that keeps its name there keeps its type and shape."""
    uses = Counter(name for scope in root.walk() for name in scope.values)
    return {name: scope.type(name) for scope in root.walk() for name in scope.values if uses[name] == 1}


def set_types(root: Scope, layouts: Sequence[Layout], before: Mapping[str, Type]) -> None:
    inference = _Inference(before)
    for scope, layout in zip(root.walk(), layouts, strict=True):
        for name in scope.inputs:
            scope.set_type(name, inference.merged(name, Type(scope.type(name).dtype)))
        for node in scope.nodes:
            derived = inference.derive(scope, node, layout.channels.get(node.output[0]))
            for name in node.output:
                scope.set_type(
                    name, inference.merged(name, derived._replace(dtype=derived.dtype or scope.type(name).dtype))
                )
                derived = Type(derived.dtype if node.op_type == "Split" else None)


class _Inference:
    def __init__(self, before: Mapping[str, Type]) -> None:
        self._before = before
        self._numbers = itertools.count()
        self._names: dict[object, Dim] = {}
        """For a dimension that was proven before, or for the arithmetic that makes one."""

    def merged(self, name: str, derived: Type) -> Type:
        known = self._before.get(name)
        if known is None:
            known = Type(None, self._before.get(name.removeprefix(WIDENED_PREFIX), Type()).shape)
        dtype, shapes = (
            derived.dtype or known.dtype,
            [each for each in (derived.shape, known.shape) if each is not None],
        )
        if not shapes or len(shapes[0]) != len(shapes[-1]):
            return Type(dtype)
        pairs = zip(derived.shape or [None] * len(shapes[0]), known.shape or [None] * len(shapes[0]), strict=True)
        return Type(dtype, tuple([self._dimension(*pair) for pair in pairs]))

    def _dimension(self, derived: Dim, known: Dim) -> Dim:
        if isinstance(known, int):
            return known
        if derived is None:
            return self._named(known) if known else self._named(next(self._numbers))
        if known:
            self._names.setdefault(known, derived)
        return derived

    def _named(self, key: object) -> Dim:
        return self._names.setdefault(key, f"onnx_act_{len(self._names)}")

    def derive(self, scope: Scope, node: Node, channels: int | None) -> Type:
        """Of the first output. A dimension that does not follow from the inputs is None."""
        op = node.op_type
        if node.domain not in KNOWN_DOMAINS or not node.input:
            return Type()
        x = scope.type(node.input[0])
        if op in KEEP_SHAPE:
            return x
        if op in elementwise.ARGUMENT_COUNTS or op == "PRelu":
            types = [scope.type(name) for name in node.input]
            typed = types[1:] if op == "Where" else types[:1] if op == "Pow" else types
            dtype = next((each.dtype for each in typed if each.dtype), None)
            return Type("bool" if op in elementwise.COMPARISONS else dtype, _broadcast([each.shape for each in types]))
        if op in CONVOLUTIONS:
            weights = scope.type(node.input[1])
            if weights.shape is None:
                return Type(weights.dtype)
            return Type(weights.dtype, self._slid(node, x.shape, channels or weights.shape[0], weights.shape[2:]))
        if op == "Cast":
            return Type(element_name(attributes(node)["to"]), x.shape)
        if op == "DequantizeLinear" and not attributes(node).get("output_dtype"):
            return Type(scope.type(node.input[1]).dtype, x.shape)
        if op in KEEP_TYPE:
            return Type(x.dtype)
        shape = self._rearranged(scope, node, x.shape) if x.shape is not None else None
        is_known = shape is not None or node.domain == NCHWC or op in ("Concat", "Transpose", *POOLS)
        return Type(x.dtype if is_known else None, shape)

    def _rearranged(self, scope: Scope, node: Node, x: Dims) -> Dims | None:
        op = node.op_type
        if op in POOLS:
            return self._slid(node, x, x[1], attributes(node)["kernel_shape"])
        if op in ("GlobalAveragePool", "GlobalMaxPool"):
            return x[:2] + (1,) * len(x[2:])
        if op == "Upsample" and node.domain == NCHWC:
            sizes = zip(x[2:], attributes(node)["scales"][2:], strict=True)
            return (*x[:2], *(dim * scale if isinstance(dim, int) else None for dim, scale in sizes))
        if op == "Transpose":
            return tuple(x[axis] for axis in attributes(node).get("perm", range(len(x))[::-1]))
        if op == "Concat":
            axis = attributes(node)["axis"] % len(x)
            parts = [(scope.type(name).shape or (None,) * len(x))[axis] for name in node.input]
            sizes_known = [part for part in parts if isinstance(part, int)]
            return (*x[:axis], sum(sizes_known) if len(sizes_known) == len(parts) else None, *x[axis + 1 :])
        return None

    def _slid(self, node: Node, x: Dims | None, channels: Dim, window: Sequence[Dim]) -> Dims:
        """The shape after a window has slid over x."""
        rank, settings = len(window), attributes(node)
        x = x if x is not None and len(x) == rank + 2 else (None,) * (rank + 2)
        strides, dilations = (settings.get(name) or [1] * rank for name in ("strides", "dilations"))
        pads, automatic = settings.get("pads") or [0] * 2 * rank, settings.get("auto_pad", b"NOTSET")
        extent: list[Dim] = []
        for axis, (dim, size, stride) in enumerate(zip(x[2:], window, strides, strict=True)):
            if dim is None or not isinstance(size, int) or settings.get("ceil_mode"):
                extent.append(None)
                continue
            if automatic.startswith(b"SAME") and dilations[axis] == 1 and size >= stride:
                gained = -1
            elif automatic in (b"NOTSET", b""):
                gained = pads[axis] + pads[rank + axis] - (size - 1) * dilations[axis] - 1
            else:
                extent.append(None)
                continue
            if isinstance(dim, int):
                extent.append((dim + gained) // stride + 1 if dim + gained >= 0 else None)
            else:
                extent.append(dim if (gained, stride) == (-1, 1) else self._named((dim, gained, stride)))
        return (x[0], channels, *extent)


def _broadcast(shapes: list[Dims | None]) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    if len(set(known)) == 1:
        return known[0]
    result: list[Dim] = []
    for dims in itertools.zip_longest(*(shape[::-1] for shape in known), fillvalue=1):
        others = set(dims) - {1} or {1}
        candidates = {dim for dim in others if isinstance(dim, int)} or others
        result.append(candidates.pop() if len(candidates) == 1 else None)
    return tuple(result[::-1])
