"""Seeded random networks with the features that rewrites tend to get wrong."""

import logging
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx_act  # noqa: F401  (turns ONNX Runtime's telemetry off before it loads)

# isort: split
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

CHANNELS = (1, 3, 5, 8, 13, 16, 16, 20, 32)
OPSET = 17
FIRST_MODERN_SEED = 100_000
"""From it on, networks also have smooth activations, scales, Resize, Split and ReduceMean."""
Shape = tuple[int, ...]


class Value(NamedTuple):
    name: str
    shape: Shape


class Network(NamedTuple):
    proto: onnx.ModelProto
    feed: dict[str, np.ndarray]
    kind: str
    """float32, float16 or int8."""
    features: set[str]


def network(seed: int) -> Network:
    random = np.random.default_rng(seed)
    kind = str(random.choice(["float32", "float32", "float16", "int8"]))
    builder = _Builder(random, kind, is_modern=seed >= FIRST_MODERN_SEED)
    proto, feed = builder.model()
    if kind == "int8":
        proto = _quantized_somehow(proto, feed, builder)
    if random.random() < 0.4:
        builder.declare_stale_shapes(proto)
    return Network(proto, feed, kind, builder.features | {kind})


class _Builder:
    def __init__(self, random: np.random.Generator, kind: str, is_modern: bool) -> None:
        self.kind, self.is_modern = kind, is_modern
        dtype = "float16" if kind == "float16" else "float32"
        self.random, self.dtype, self.code = random, dtype, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.nodes: list[onnx.NodeProto] = []
        self.values: list[Value] = []
        self.initializers: list[onnx.TensorProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.features: set[str] = set()
        self.count, self.depth, self.names_nodes = 0, 0, random.random() < 0.5

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def model(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        extent = self.pick((9,), (6, 5), (6, 5), (6, 5), (4, 4), (3, 4, 3))
        shape = (self.pick(1, 2), self.pick(*CHANNELS), *extent)
        dynamic = ("N", self.pick(shape[1], shape[1], "C"), *"DHW"[-len(extent) :])
        declared, shapes = self.pick(shape, dynamic), {"x": shape}
        if declared is dynamic and self.random.random() < 0.3:  # declared like x, but broadcast against it
            shapes["other"] = shape[:2] + (1,) * len(extent)
        self.values = [Value(name, each) for name, each in reversed(shapes.items())]
        self.grow(int(self.random.integers(3, 11)))
        made = self.values[len(shapes) :]
        results = dict.fromkeys([made[-1], *(self.pick(*made) for _ in range(self.pick(0, 0, 1, 3)))])
        inputs = [helper.make_tensor_value_info(name, self.code, declared) for name in shapes]
        inputs.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
        outputs = [helper.make_tensor_value_info(value.name, self.code, None) for value in results]
        opsets = [helper.make_opsetid(*pair) for pair in (("", OPSET), ("local", 1), ("com.microsoft", 1))]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.initializers)
        feed = {name: self.random.standard_normal(each).astype(self.dtype) for name, each in shapes.items()}
        feed["flag"] = np.array(self.pick(True, False))
        return helper.make_model(graph, ir_version=8, opset_imports=opsets, functions=self.functions), feed

    def grow(self, steps: int) -> Value:
        usual = [self.activation] * 6 + [self.convolution] * 5 + [self.combination] * 3 + [self.bottleneck]
        rare = [self.gate, self.normalization, self.pooling, self.concatenation, self.function, self.opaque]
        if self.is_modern:
            usual += [self.smooth_activation] * 6 + [self.scale_and_shift] * 2
            rare += [self.resize, self.split, self.mean_gate]
        choices = usual + rare + [self.branches] * max(2 - self.depth, 0)
        for _ in range(steps):
            source = self.values[-1] if self.random.random() < 0.8 else self.pick(*self.values)
            self.values.append(self.pick(*choices)(source))
        return self.values[-1]

    def op(self, op_type: str, *inputs: str, **settings: Any) -> str:
        self.count += 1
        name = f"node{self.count}" if self.names_nodes else None
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{self.count}"], name, **settings))
        return f"v{self.count}"

    def constant(self, values: Any, dtype: str | None = None) -> str:
        array = np.asarray(values, dtype or self.dtype)
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def per_channel(self, x: Value) -> Shape:
        return (x.shape[1],) + (1,) * (len(x.shape) - 2)

    def activation(self, x: Value) -> Value:
        kind = self.pick("PRelu", "PRelu", "PRelu", "Elu", "Elu", "Selu", "LeakyRelu", "Relu", "Where", "two Relus")
        if kind in ("Elu", "LeakyRelu", "Selu", "Relu"):
            settings = {"alpha": 0.7} if kind != "Relu" and self.pick(True, False) else {}
            return Value(self.op(kind, x.name, **settings), x.shape)
        channel = self.per_channel(x)
        enlarging = tuple(3 if size == 1 else 1 for size in x.shape[1:])
        shape = self.pick(channel, channel, channel, channel, (1, *channel), (), (1,), x.shape[-1:], enlarging)
        slope = np.full(shape, 0.25) if self.random.random() < 0.25 else self.random.normal(0.2, 0.4, shape)
        if kind == "PRelu":
            y = self.op("PRelu", x.name, self.constant(slope))
        elif kind == "Where":
            is_positive = self.op("Greater", x.name, self.constant(0))
            y = self.op("Where", is_positive, x.name, self.op("Mul", x.name, self.constant(slope)))
        else:
            negative = self.op("Mul", self.op("Relu", self.op("Neg", x.name)), self.constant(-slope))
            y = self.op("Add", self.op("Relu", x.name), negative)
        return Value(y, np.broadcast_shapes(x.shape, shape))

    def smooth_activation(self, x: Value) -> Value:
        """As exporters spell them."""
        self.features.add("smooth activation")
        op, number, name = self.op, self.constant, x.name
        kind = self.pick("SiLU", "SiLU", "HardSwish", "Paddle", "GELU", "Mish", "Snake", "Tanh", "HardSigmoid")
        if kind == "SiLU":
            y = op("Mul", name, op("Sigmoid", name))
        elif kind == "Paddle":
            y = op("Div", op("Mul", name, op("Clip", op("Add", name, number(3)), number(0), number(6))), number(6))
        elif kind == "GELU":
            twice_probability = op("Add", op("Erf", op("Div", name, number(2**0.5))), number(1))
            y = op("Mul", op("Mul", name, twice_probability), number(0.5))
        elif kind == "Mish":
            y = op("Mul", name, op("Tanh", op("Softplus", name)))
        elif kind == "Snake":
            alpha = number(self.random.uniform(0.5, 2, self.per_channel(x)))
            y = op("Add", name, op("Div", op("Pow", op("Sin", op("Mul", alpha, name)), number(2)), alpha))
        else:
            y = op(kind, name)
        return Value(y, x.shape)

    def scale_and_shift(self, x: Value) -> Value:
        name = x.name
        for op_type in self.pick(("Mul",), ("Mul", "Add"), ("Sub", "Div")):
            shape = self.pick((1,), self.per_channel(x))
            name = self.op(op_type, name, self.constant(self.random.uniform(0.5, 1.5, shape)))
        return Value(name, x.shape)

    def resize(self, x: Value) -> Value:
        scales = (1, 1, *[2] * len(x.shape[2:])) if np.prod(x.shape[2:]) < 100 else (1,) * len(x.shape)
        y = self.op("Resize", x.name, "", self.constant(scales, "float32"))
        return Value(y, tuple(size * scale for size, scale in zip(x.shape, scales, strict=True)))

    def split(self, x: Value) -> Value:
        """Returns the second part."""
        first = x.shape[1] // 2
        if not first or self.kind == "int8":  # after some Splits, the quantiser never ends
            return self.activation(x)
        self.op("Split", x.name, self.constant([first, x.shape[1] - first], "int64"), axis=1)
        self.nodes[-1].output.append(second := f"v{self.count}_second")
        return Value(second, (x.shape[0], x.shape[1] - first, *x.shape[2:]))

    def mean_gate(self, x: Value) -> Value:
        mean = self.op("ReduceMean", x.name, axes=list(range(2, len(x.shape))))
        return Value(self.op("Mul", self.op("HardSigmoid", mean), x.name), x.shape)

    def convolution(self, x: Value, channels: int | None = None, depthwise: bool | None = None) -> Value:
        depthwise = self.random.random() < 0.3 and not channels if depthwise is None else depthwise
        channels = x.shape[1] if depthwise else channels or self.pick(x.shape[1], self.pick(*CHANNELS))
        rank, size, stride = len(x.shape) - 2, self.pick(1, 3), self.pick(1, 1, 1, 1, 2)
        shape = (channels, 1 if depthwise else x.shape[1], *[size] * rank)
        inputs = [x.name, self.constant(self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape))]
        if self.pick(True, False):
            inputs.append(self.constant(self.random.normal(0, 0.3, channels)))
        padding = self.pick(
            {"pads": [size // 2] * 2 * rank}, {"pads": [size // 2] * 2 * rank}, {"auto_pad": "SAME_UPPER"}
        )
        y = self.op("Conv", *inputs, group=channels if depthwise else 1, strides=[stride] * rank, **padding)
        self.features |= {f"{rank}-D convolution", "odd channels" if channels % 4 else "even channels"}
        return Value(y, (x.shape[0], channels, *(-(-length // stride) for length in x.shape[2:])))

    def bottleneck(self, x: Value) -> Value:
        wide = self.activation(self.convolution(x, self.pick(5, 13, 18)))
        return self.convolution(self.activation(self.convolution(wide, depthwise=True)), x.shape[1])

    def combination(self, x: Value) -> Value:
        def fits(other: Value) -> bool:
            return all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape, other.shape, strict=True))

        other = self.pick(x, *filter(fits, self.values), *filter(fits, self.values))
        if other.shape != x.shape:
            self.features.add("broadcast")
        names = self.pick((x.name, other.name), (other.name, x.name))
        return Value(self.op(self.pick("Add", "Add", "Mul", "Sum"), *names), np.broadcast_shapes(x.shape, other.shape))

    def gate(self, x: Value) -> Value:
        self.features.add("gate")
        squeezed = self.activation(self.convolution(self.global_pooling(x), self.pick(*CHANNELS)))
        weights = self.convolution(self.global_pooling(squeezed), x.shape[1])
        return Value(self.op("Mul", x.name, self.op("Sigmoid", weights.name)), x.shape)

    def normalization(self, x: Value) -> Value:
        constants = [self.constant(self.random.uniform(low, low + 1, x.shape[1])) for low in (0.5, -0.5, -0.5, 0.5)]
        return Value(self.op("BatchNormalization", x.name, *constants), x.shape)

    def global_pooling(self, x: Value) -> Value:
        return Value(self.op("GlobalAveragePool", x.name), x.shape[:2] + (1,) * len(x.shape[2:]))

    def pooling(self, x: Value) -> Value:
        if self.pick(True, True, False):
            return self.global_pooling(x)
        rank = len(x.shape) - 2
        return Value(self.op("MaxPool", x.name, kernel_shape=[3] * rank, pads=[1] * 2 * rank), x.shape)

    def concatenation(self, x: Value) -> Value:
        other = self.pick(x, *(v for v in self.values if (v.shape[0], v.shape[2:]) == (x.shape[0], x.shape[2:])))
        shape = (x.shape[0], x.shape[1] + other.shape[1], *x.shape[2:])
        return Value(self.op("Concat", x.name, other.name, axis=1), shape)

    def opaque(self, x: Value) -> Value:
        """Steps past which ONNX cannot infer a shape."""
        if self.pick(True, False):
            return Value(self.op("Reshape", x.name, self.op("Shape", x.name)), x.shape)
        return Value(self.op("Gelu", x.name, domain="com.microsoft"), x.shape)

    def branches(self, x: Value) -> Value:
        self.features.add("If")
        outer_nodes, outer_values, graphs = self.nodes, self.values, {}
        self.depth += 1
        for side in ("then_branch", "else_branch"):
            self.nodes, self.values = [], [*outer_values, x]
            inner = self.activation(self.convolution(self.grow(self.pick(0, 1, 2)), x.shape[1]))
            if inner.shape != x.shape:
                inner = Value(self.op("Add", x.name, self.op("ReduceMean", inner.name)), x.shape)
            result = helper.make_tensor_value_info(inner.name, self.code, None)
            graphs[side] = helper.make_graph(self.nodes, side, [], [result])
        self.depth -= 1
        self.nodes, self.values = outer_nodes, outer_values
        return Value(self.op("If", self.pick("flag", "flag", self.constant(True, "bool")), **graphs), x.shape)

    def function(self, x: Value) -> Value:
        self.features.add("function")
        name, opset = f"F{len(self.functions)}", helper.make_opsetid("", self.pick(14, 16, OPSET))
        body = [
            helper.make_node("PRelu", ["x", "slope"], ["p"]),
            helper.make_node(self.pick("Elu", "Neg"), ["p"], ["y"]),
        ]
        self.functions.append(helper.make_function("local", name, ["x", "slope"], ["y"], body, [opset]))
        slope = self.constant(self.random.normal(0.2, 0.4, self.per_channel(x)))
        return Value(self.op(name, x.name, slope, domain="local"), x.shape)

    def declare_stale_shapes(self, proto: onnx.ModelProto) -> None:
        """As after a tool has made the inputs dynamic: sizes from another run, or the inputs' names for everything."""
        self.features.add("stale shapes")
        graph, by_name = proto.graph, self.pick(True, False)
        outputs, produced = {value.name: value for value in graph.output}, {n for e in graph.node for n in e.output}
        del graph.value_info[:]
        for value in (value for value in self.values if value.name in produced):
            rank = len(value.shape) - 2
            shape: tuple = ("N", value.shape[1], *"DHW"[-rank:]) if by_name else (1, value.shape[1], *[7] * rank)
            if value.name in outputs or self.random.random() < 0.5:
                declared = helper.make_tensor_value_info(value.name, self.code, shape)
                (outputs.get(value.name) or graph.value_info.add()).CopyFrom(declared)


def _quantized_somehow(proto: onnx.ModelProto, feed: dict[str, np.ndarray], builder: _Builder) -> onnx.ModelProto:
    layout = builder.pick(QuantFormat.QDQ, QuantFormat.QDQ, QuantFormat.QOperator)
    signed = layout == QuantFormat.QDQ and builder.pick(True, False)
    codes = QuantType.QInt8 if signed else QuantType.QUInt8
    return quantized(proto, [feed], quant_format=layout, per_channel=builder.pick(True, False), activation_type=codes)


def quantized(proto: onnx.ModelProto, feeds: list[dict[str, np.ndarray]], **settings: Any) -> onnx.ModelProto:
    """By ONNX Runtime's own tool. Weights of seven bits cannot saturate on processors without VNNI."""

    class Calibration(CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(proto, source)
        logging.disable(logging.WARNING)
        try:
            quantize_static(source, result, Calibration(), reduce_range=True, **settings)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result)
