"""Each activation is found however an exporter spelled it, and nothing else is taken for one."""

import math

import numpy as np
import onnx
import pytest

import onnx_act as oa
from helpers import assert_passed, assert_same, model, normal, op_types
from onnx_act.models import finder
from onnx_act.models.loading import open_model
from onnx_act.models.scope import Scope

pytestmark = pytest.mark.usefixtures("catalogue_kernels_only")
ALPHA = abs(normal(1, 8, 1)) + 0.5
CONSTANTS = {
    "zero": 0, "fifth": 0.2, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "sixth": 1 / 6, "quick": 1.702,
    "root": math.sqrt(2), "inverse_root": math.sqrt(0.5), "cubic": 0.044715, "scale": math.sqrt(2 / math.pi),
    "alpha": ALPHA, "ones": np.ones_like(ALPHA), "slope": ALPHA - 1,
}  # fmt: skip
RELU6 = "a = Add(x, three) c = Clip(a, zero, six)"
TANH_GELU = (
    "k = Mul(p, cubic) s = Add(x, k) i = Mul(s, scale) t = Tanh(i) o = Add(t, one) h = Mul(x, half) y = Mul(h, o)"
)
SNAKE = "a = Mul(alpha, x) s = Sin(a) p = Pow(s, two)"
SPELLINGS = {
    "Paddle's HardSwish": ("hard_swish", f"{RELU6} m = Mul(x, c) y = Div(m, six)"),
    "Keras's HardSwish": ("hard_swish", f"{RELU6} m = Mul(c, sixth) y = Mul(m, x)"),
    "PyTorch's HardSwish": ("hard_swish", "h = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) y = Mul(x, h)"),
    "HardSigmoid by Relu6": ("hard_sigmoid", f"{RELU6} y = Div(c, six)"),
    "SiLU": ("silu", "s = Sigmoid(x) y = Mul(s, x)"),
    "CLIP's QuickGELU": ("silu", "m = Mul(x, quick) s = Sigmoid(m) y = Mul(x, s)"),
    "Sigmoid by Exp": ("sigmoid", "n = Neg(x) e = Exp(n) s = Add(e, one) y = Reciprocal(s)"),
    "Mish": ("mish", "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"),
    "PyTorch's GELU": ("gelu", "d = Div(x, root) e = Erf(d) o = Add(e, one) m = Mul(x, o) y = Mul(m, half)"),
    "tf2onnx's GELU": ("gelu", "h = Mul(half, x) d = Mul(x, inverse_root) e = Erf(d) o = Add(one, e) y = Mul(h, o)"),
    "GPT-2's GELU": ("gelu_tanh", f"p = Pow(x, three) {TANH_GELU}"),
    "GELU with products": ("gelu_tanh", f"q = Mul(x, x) p = Mul(q, x) {TANH_GELU}"),
    "Snake": ("snake", f"{SNAKE} r = Reciprocal(alpha) m = Mul(r, p) y = Add(x, m)"),
    "Snake with a quotient": ("snake", f"{SNAKE} m = Div(p, alpha) y = Add(m, x)"),
    "an untrained Snake": ("snake", "a = Mul(ones, x) s = Sin(a) p = Mul(s, s) m = Div(p, ones) y = Add(x, m)"),
    "LeakyReLU by Max": ("leaky_relu", "m = Mul(x, fifth) y = Max(x, m)"),
    "PReLU by Max and Min": ("prelu", "p = Max(x, zero) n = Min(x, zero) m = Mul(slope, n) y = Add(p, m)"),
    "Softsign": ("softsign", "a = Abs(x) s = Add(a, one) y = Div(x, s)"),
}
RUNTIME_OPERATORS = {
    "Gelu(x)": "gelu",
    "FastGelu(x)": "gelu_tanh",
    "QuickGelu(x)": "silu",
    "BiasGelu(x, b)": "fused_region",
}
NEAR_MISSES = [
    f"{RELU6} m = Mul(x, c) y = Div(m, three)",
    "a = Add(x, two) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)",
    "d = Div(x, two) e = Erf(d) o = Add(e, one) m = Mul(x, o) y = Mul(m, half)",
    f"p = Pow(x, two) {TANH_GELU}",
    f"{SNAKE} m = Div(p, slope) y = Add(x, m)",
    "m = Mul(x, two) y = Max(x, m)",
    "s = Softplus(x) t = Sigmoid(s) y = Mul(x, t)",
]
X = normal(2, 8, 24, scale=3)


def graph(body, dtype="float32", opset=17):
    kind = {"float32": "float", "float16": "float16"}[dtype]
    constants = {name: np.asarray(value, dtype) for name, value in CONSTANTS.items() if name in body}
    return model(f"g ({kind}[2, 8, 24] x) => ({kind}[2, 8, 24] y) {{ {body} }}", opset, **constants)


def found(proto):
    return [(site.entry.activation.name, len(site.nodes)) for site in finder.find(Scope.of(open_model(proto)))]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float16", 3e-3)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_found_run_and_validated(spelling, dtype, tolerance):
    name, body = SPELLINGS[spelling]
    proto = graph(body, dtype)
    assert [each for each, _ in found(proto)] == [name]
    assert_same(proto, {"x": X.astype(dtype)}, replaced=1, tolerance=tolerance)
    assert_passed(oa.validate(proto).checks)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_what_optimize_writes_is_found_again_at_any_opset(spelling, opset):
    name, body = SPELLINGS[spelling]
    proto = graph(body, opset=opset)
    assert_same(proto, {"x": X}, tolerance=2e-6)
    for written in (oa.optimize(proto, "standard"), oa.optimize(oa.optimize(proto), "standard")):
        assert [each for each, _ in found(written)] == [name]


@pytest.mark.parametrize("call", RUNTIME_OPERATORS)
def test_onnx_runtimes_own_operators(call):
    text = f"g (float[2, 8, 24] x) => (float[2, 8, 24] y) {{ y = com.microsoft.{call} }}"
    proto = model(text, domains=', "com.microsoft": 1', b=normal(24))
    assert found(proto) == [(RUNTIME_OPERATORS[call], 1)]
    assert_same(proto, {"x": X}, replaced=1)
    assert_passed(oa.validate(proto).checks)


@pytest.mark.parametrize("body", NEAR_MISSES)
def test_a_near_miss_is_no_activation_and_keeps_its_meaning(body):
    assert all(count <= 2 and name in ("clip", "tanh", "softplus", "sigmoid") for name, count in found(graph(body)))
    assert_same(graph(body), {"x": X})


def test_a_value_that_is_also_read_elsewhere_ends_a_spelling():
    proto = graph(SPELLINGS["SiLU"][1])
    proto.graph.output.append(onnx.helper.make_tensor_value_info("s", onnx.TensorProto.FLOAT, X.shape))
    assert found(proto) == [("sigmoid", 1)]
    assert_same(proto, {"x": X})


def test_a_float16_activation_that_is_computed_in_float32_between_casts():
    proto = graph("w = Cast<to = 1>(x) s = Sigmoid(w) n = Cast<to = 10>(s) y = Mul(x, n)", "float16")
    assert found(proto) == [("silu", 4)]
    assert_same(proto, {"x": X.astype("float16")}, replaced=1, tolerance=2e-3)


def test_the_standard_form_spells_hard_swish_and_mish_as_runtimes_run_them_fastest():
    paddle, mish = SPELLINGS["Paddle's HardSwish"][1], SPELLINGS["Mish"][1]
    assert op_types(oa.optimize(graph(paddle), "standard")) == ["HardSwish"]
    assert op_types(oa.optimize(graph(paddle, opset=11), "standard")) == ["HardSigmoid", "Mul"]
    assert "Softplus" not in op_types(written := oa.optimize(graph(mish), "standard"))
    assert oa.optimize(written, "standard") == written
