"""Makes a model round differently on each run, to show how far rounding alone moves its outputs.

Wherever the model, or the one that it is compared with, would round a value, that value gets random noise of a few
times the rounding error. The margin lets a handful of runs cover what another faithful implementation can give.
"""

import numpy as np
import onnx
from onnx import helper

from onnx_act_kernels.dtypes import DTYPES

from ..definitions.element_types import element_code, element_name
from ..models.loading import Model
from ..models.scope import Node, Scope, attributes, is_standard
from ..models.traversal import all_nodes, reads
from ..ort import compatibility, portability
from .precision import FLOATS_COARSE_TO_FINE, LINEAR, Grid, Precision, coarsest, grid_of, rounded_inputs
from .ulp import epsilon, smallest_normal

RELATIVE_NOISE = {"bfloat16": 2.0**-6, "float16": 2.0**-9, "float32": 2.0**-17, "float64": 2.0**-46}
"""Four times the rounding error in 16 bits. The wider types get more, as long sums are rounded in them at each step."""
INEXACT_NEAR_ZERO = ("Elu", "Selu", "Celu", "Sigmoid", "Softplus", "Mish", "Gelu", "Swish")
"""Runtimes compute these with an error of about the spacing at 1, however small the result is."""
NEW_GRID_STEPS = 2.0
"""Four times the rounding error, for a tensor that only the other model quantises."""
OWN_GRID_STEPS = 1.0
"""For a tensor that both quantise. Their codes differ only where a value lay near a boundary."""
CLIPPED_SHARE = 0.25
"""How much of a grid's width its calibration is excused for having missed."""
SEED_PREFIX = "jitter#"
POOL_SIZE, POOL_OPSET = 65521, 14
"""From that opset, noise is cut from a pool of this prime size. ONNX Runtime has no random operators after 21."""


class JitteredModel:
    def __init__(self, original: Model, own: Precision, other: Precision) -> None:
        self._model = model = original.copy()
        portability.remove_our_nodes(model)
        compatibility.require_ir_version(model.proto, 4)
        _put_identities_before_outputs(model, other.grids)
        root = Scope.of(model)
        self._random = np.random.default_rng(0)
        self._pool = root.add_constant("jitter_pool", np.zeros(POOL_SIZE, np.float32))
        varying = _varying_names(root)
        for scope in root.walk():
            _Disturber(scope, own, other, varying, self._pool, self._random).run()
        root.commit(keep_unused=True)

    def next_draw(self) -> Model:
        """With noise that no earlier draw had. Its outputs are the original's, in order, under other names."""
        for tensor in self._model.proto.graph.initializer:
            if tensor.name == self._pool:
                tensor.raw_data = self._random.uniform(-1, 1, POOL_SIZE).astype("<f4").tobytes()
        for node in all_nodes(self._model.proto):
            if node.name.startswith(SEED_PREFIX):
                seed = next(attribute for attribute in node.attribute if attribute.name == "seed")
                seed.f = float(self._random.integers(1, 1 << 24))  # a float32 holds these exactly
        return self._model


def _put_identities_before_outputs(model: Model, grids: dict[str, Grid]) -> None:
    """Noise goes on the inputs of nodes, so a quantised output needs a node that reads it."""
    root = Scope.without_shapes(model)
    for output in model.proto.graph.output:
        if output.name in grids:
            model.proto.graph.value_info.append(output)
            copy = root.fresh(output.name)
            model.proto.graph.node.append(helper.make_node("Identity", [output.name], [copy]))
            output.name = copy


def _varying_names(root: Scope) -> set[str]:
    """The values that depend on the inputs' values. The others, such as sizes, come out the same everywhere."""
    varying = {name for scope in root.walk() for name in scope.inputs - scope.initializers.keys()}
    for scope in root.walk():
        for node in scope.nodes:
            is_source = node.op_type.startswith("Random")
            if is_source or (not is_standard(node, "Shape", "Size") and not varying.isdisjoint(reads(node))):
                varying.update(node.output)
    return varying


class _Disturber:
    """Puts the noise into one graph."""

    def __init__(
        self,
        scope: Scope,
        own: Precision,
        other: Precision,
        varying: set[str],
        pool: str,
        random: np.random.Generator,
    ) -> None:
        self.scope, self.varying, self.pool, self.random = scope, varying, pool, random
        self.float_type = coarsest(own.float_type, other.float_type)
        self.quantizes_activations = other.quantizes_activations and not own.quantizes_activations
        self.grids = other.grids if self.quantizes_activations else {}
        bits = [each.weight_bits for each in (own, other) if each.weight_bits]
        self.weight_bits = min(bits) if own.weight_bits != other.weight_bits else None
        self.nodes: list[Node] = []

    def run(self) -> None:
        for node in self.scope.nodes:
            if self.varying.isdisjoint(node.output) or is_standard(node, "Shape", "Size"):
                continue
            self.nodes = []
            for at, name in enumerate(node.input):
                if name and (dtype := self._type(node, name)) in FLOATS_COARSE_TO_FINE:
                    node.input[at] = self._disturbed_input(node, at, dtype)
            self.nodes.append(node)
            if is_standard(node, *INEXACT_NEAR_ZERO):
                self._disturb_result(node)
            self.scope.replace(node, self.nodes)

    def _type(self, node: Node, name: str) -> str | None:
        """After an operator that ONNX does not know, only a node that takes nothing but floats can tell."""
        takes_only_floats = is_standard(node, "Conv", "ConvTranspose", "BatchNormalization", *INEXACT_NEAR_ZERO)
        return self.scope.type(name).dtype or (self.scope.only_float_type if takes_only_floats else None)

    def _disturbed_input(self, node: Node, at: int, dtype: str) -> str:
        name = node.input[at]
        varies, rounds_to = name in self.varying, self._rounding_type(node, at, dtype)
        grid = self.grids.get(name) if varies else None
        is_quantized = varies and at == 0 and node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear")
        is_table = at == 0 and is_standard(node, "Gather")
        is_weight = not varies and self.weight_bits and (node.op_type in LINEAR or is_table)
        if not (rounds_to or grid or is_quantized or is_weight):
            return name

        wide = DTYPES[dtype].computing
        value = self._cast(name, wide)
        if is_quantized:
            own_grid = grid_of(self.scope, *node.input[1:3]) if len(node.input) > 1 else None
            step = self._constant(own_grid.step, wide) if own_grid else self._step_for_range(value, 8, wide)
            value = self._dithered(value, step, OWN_GRID_STEPS, wide)
        elif grid:
            value = self._clipped(value, grid, wide, is_input=name not in self.scope.producers)
            value = self._dithered(value, self._constant(grid.step, wide), NEW_GRID_STEPS, wide)
        elif is_weight and self.weight_bits:
            value = self._dithered(value, self._step_for_range(value, self.weight_bits, wide), NEW_GRID_STEPS, wide)
        elif varies and self.quantizes_activations and node.op_type in LINEAR:
            value = self._dithered(value, self._step_for_range(value, 8, wide), NEW_GRID_STEPS, wide)
        if rounds_to:
            value = self._rounded(value, rounds_to, wide)
        return self._cast(value, dtype)

    def _rounding_type(self, node: Node, at: int, dtype: str) -> str | None:
        if at in rounded_inputs(node):
            return coarsest(dtype, self.float_type)
        target = element_name(attributes(node)["to"]) if is_standard(node, "Cast") else None
        return coarsest(dtype, target) if target in FLOATS_COARSE_TO_FINE else None

    def _disturb_result(self, node: Node) -> None:
        result, settings = node.output[0], attributes(node)
        if (dtype := self._type(node, result)) not in FLOATS_COARSE_TO_FINE:
            return
        wide = DTYPES[dtype].computing
        size = 4 * epsilon(wide) * max(1, abs(settings.get("alpha", 1) * settings.get("gamma", 1)))
        node.output[0] = self.scope.fresh(result)
        value = self._cast(node.output[0], wide)
        value = self._op("Add", value, self._op("Mul", self._noise(value, wide), self._constant(size, wide)))
        self._cast(value, dtype)
        self.nodes[-1].output[0] = result

    def _rounded(self, value: str, float_type: str, wide: str) -> str:
        """Small whole numbers are exact and may be counts. The largest numbers are masks, and must not overflow."""
        size = self._op("Abs", self._cast(value, "float32"))
        has_fraction = self._op("Greater", size, self._op("Floor", size))
        is_large = self._op("Greater", size, self._constant(0.25 / epsilon(float_type), "float32"))
        has_room = self._op("Less", size, self._constant(6e4 if float_type == "float16" else 1e38, "float32"))
        is_inexact = self._op("And", self._op("Or", has_fraction, is_large), has_room)
        noise = self._op("Mul", self._noise(value, wide), self._cast(is_inexact, wide))
        noise = self._op("Mul", noise, self._constant(RELATIVE_NOISE[float_type], wide))
        value = self._op("Mul", value, self._op("Add", noise, self._constant(1, wide)))
        if float_type != "float16":
            return value
        # Ordinary values are subnormal in float16, where the spacing stops shrinking.
        return self._op("Add", value, self._op("Mul", noise, self._constant(smallest_normal(float_type), wide)))

    def _dithered(self, value: str, step: str, steps: float, wide: str) -> str:
        """Zero is on every grid, and stays."""
        is_nonzero = self._op("Greater", self._op("Abs", self._cast(value, "float32")), self._constant(0, "float32"))
        noise = self._op("Mul", self._noise(value, wide), self._cast(is_nonzero, wide))
        return self._op("Add", value, self._op("Mul", noise, self._op("Mul", step, self._constant(steps, wide))))

    def _clipped(self, value: str, grid: Grid, wide: str, is_input: bool) -> str:
        """Values beyond the grid move towards it, or as far the other way, by up to twice the distance."""
        excess = self._op("Relu", self._op("Sub", value, self._constant(grid.high, wide)))
        if grid.low < 0 or is_input:  # inside a model, a grid that starts at zero stands for a Relu
            excess = self._op("Add", excess, self._op("Relu", self._op("Sub", self._constant(grid.low, wide), value)))
        excess = self._op("Add", excess, excess)
        most = self._constant(CLIPPED_SHARE * (grid.high - grid.low), wide)
        # The smaller of the two, without Min, which cannot broadcast at opset 7.
        excused = self._op("Sub", excess, self._op("Relu", self._op("Sub", excess, most)))
        return self._op("Add", value, self._op("Mul", excused, self._noise(value, wide)))

    def _step_for_range(self, value: str, bits: int, wide: str) -> str:
        largest = self._op("ReduceMax", self._op("Abs", value), keepdims=0)
        return self._op("Mul", largest, self._constant(2.0 ** (1 - bits), wide))

    def _noise(self, like: str, wide: str) -> str:
        """Uniform between −1 and 1."""
        if self.scope.opset < POOL_OPSET:
            noise = self._op("RandomUniformLike", like, dtype=onnx.TensorProto.FLOAT, low=-1.0, high=1.0, seed=0.0)
            self.nodes[-1].name = self.scope.fresh(SEED_PREFIX)
            return self._cast(noise, wide)
        start = self._constant([int(self.random.integers(POOL_SIZE))], "int64")
        end = self._op("Add", start, self._op("Size", like))
        repeats = self._op("Add", self._op("Div", end, self._constant(POOL_SIZE, "int64")), self._constant(1, "int64"))
        flat = self._op("Slice", self._op("Tile", self.pool, repeats), start, end)
        return self._cast(self._op("Reshape", flat, self._op("Shape", like), allowzero=1), wide)

    def _constant(self, value: float | list[int], dtype: str) -> str:
        return self.scope.add_constant("jitter_constant", np.array(value, dtype))

    def _cast(self, value: str, dtype: str) -> str:
        return self._op("Cast", value, to=element_code(dtype))

    def _op(self, op_type: str, *inputs: str, **settings: float) -> str:
        output = self.scope.fresh("jitter")
        self.nodes.append(helper.make_node(op_type, inputs, [output], **settings))  # type: ignore[arg-type]
        return output
