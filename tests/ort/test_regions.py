"""The session runs a whole region of element-wise nodes as one kernel."""

import numpy as np
import onnx
import pytest

import onnx_act as oa
from helpers import EVERYTHING, assert_passed, assert_same, final_graph, model, normal, op_types, run
from onnx_act import reference
from onnx_act.ort import runtime, savings, swapping
from onnx_act.ort.options import as_written

CHANNELS, SHAPE = 20, (2, 20, 9, 7)
REGIONS_PER_MODEL = 6
PER_CHANNEL = {"scale": normal(CHANNELS, 1, 1, seed=1), "alpha": abs(normal(CHANNELS, 1, 1, seed=2)) + 0.5}
NORMALIZATION = {name: abs(normal(CHANNELS, seed=at)) + 0.5 for at, name in enumerate(("gain", "bias", "mean", "var"))}


def normalized(v, **others):
    gain, bias, mean, variance = (value.reshape(-1, 1, 1) for value in NORMALIZATION.values())
    return (v - mean) / np.sqrt(variance + 1e-5) * gain + bias


# In the text, V is the value so far, W an earlier one, and T and U are values on the way.
ACTIVATION_STEPS = {
    "Elu(V)": lambda v, **others: reference.elu(v),
    "LeakyRelu<alpha = 0.3>(V)": lambda v, **others: reference.leaky_relu(v, alpha=0.3),
    "PRelu(V, scale)": lambda v, **others: np.where(v < 0, v * PER_CHANNEL["scale"], v),
    "Tanh(V)": lambda v, **others: np.tanh(v),
    "Softplus(V)": lambda v, **others: reference.softplus(v),
    "Sigmoid(V) T Mul(V, T)": lambda v, **others: reference.silu(v),
    "HardSwish(V)": lambda v, **others: reference.hard_swish(v),
    "Softplus(V) T Tanh(T) U Mul(V, U)": lambda v, **others: reference.mish(v),
    "Gelu(V)": lambda v, **others: reference.gelu(v),
}
OTHER_STEPS = {
    "Add(V, W)": lambda v, w, **others: v + w,
    "Mul(W, V)": lambda v, w, **others: v * w,
    "Sub(half, V)": lambda v, **others: 0.5 - v,
    "Mul(V, scale)": lambda v, **others: v * PER_CHANNEL["scale"],
    "Div(V, alpha)": lambda v, **others: v / PER_CHANNEL["alpha"],
    "Mul(V, gate)": lambda v, gate, **others: v * gate,
    "Add(residual, V)": lambda v, residual, **others: residual + v,
    "Abs(V)": lambda v, **others: abs(v),
    "BatchNormalization(V, gain, bias, mean, var)": normalized,
}


def random_regions(seed, feed):
    """A model, and its outputs by NumPy. Half of the regions lie between convolutions, which change no value."""
    random, lines, expected = np.random.default_rng(seed), [], {}
    given = {name: value.astype(np.float64) for name, value in feed.items()}

    def add(text):
        lines.append(f"v{len(lines)} = {text}")
        return f"v{len(lines) - 1}"

    for number in range(REGIONS_PER_MODEL):
        is_blocked = number % 2 == 0
        names = [add(f"Conv<group = {CHANNELS}>(x, ones{number})") if is_blocked else "x"]
        values = [given["x"]]
        kinds = [
            ACTIVATION_STEPS,
            *(random.choice([ACTIVATION_STEPS, OTHER_STEPS, OTHER_STEPS], random.integers(1, 6))),
        ]
        for steps in random.permutation(kinds):
            text, earlier = str(random.choice(list(steps))), random.integers(len(names))
            first, *later = text.replace(" U ", " T ").split(" T ")
            made = add(
                first.replace("V", names[-1]).replace("(W", f"({names[earlier]}").replace("W)", f"{names[earlier]})")
            )
            for part in later:
                made = add(part.replace("V", names[-1]).replace("T)", f"{made})").replace("U)", f"{made})"))
            with np.errstate(all="ignore"):
                values.append(
                    steps[text](values[-1], w=values[earlier], gate=given["gate"], residual=given["residual"])
                )
            names.append(made)
        expected[add(f"Conv<group = {CHANNELS}>({names[-1]}, ones{number})") if is_blocked else names[-1]] = values[-1]
    inputs = ", ".join(f"float{list(value.shape)} {name}" for name, value in feed.items())
    outputs = ", ".join(f"float{list(SHAPE)} {name}" for name in expected)
    ones = {f"ones{number}": np.ones((CHANNELS, 1, 1, 1), "f4") for number in range(0, REGIONS_PER_MODEL, 2)}
    constants = PER_CHANNEL | NORMALIZATION | ones | {"half": 0.5}
    return model(f"g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}", 20, 9, **constants), list(expected.values())


def with_special_values(array, seed):
    random = np.random.default_rng(seed)
    return np.where(random.random(array.shape) < 0.1, random.choice([np.nan, np.inf, -np.inf, 0], array.shape), array)


@pytest.mark.parametrize("seed", range(8 if EVERYTHING else 2))
def test_random_regions_with_nan_and_infinities(seed):
    shapes = {"x": SHAPE, "residual": SHAPE, "gate": (*SHAPE[:2], 1, 1)}
    plain = {name: normal(*shape, seed=at, scale=2) for at, (name, shape) in enumerate(shapes.items())}
    special = {name: with_special_values(value, at).astype("f4") for at, (name, value) in enumerate(plain.items())}
    proto, expected = random_regions(seed, special)
    session = oa.InferenceSession(proto)
    assert session.replaced >= REGIONS_PER_MODEL - 2
    for actual, wanted in zip(session.run(None, plain), run(proto, plain), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=2e-5)
    with as_written(runtime.options(1)) as options:
        stocks = runtime.StockSession(proto.SerializeToString(), options).run(None, special)
    for actual, exact, stock in zip(session.run(None, special), expected, stocks, strict=True):
        # Where stock computes ∞·0 inside an activation, our kernels give the limit, as NumPy's result does.
        agrees = [np.isclose(actual, other, rtol=2e-5, atol=2e-5, equal_nan=True) for other in (exact, stock)]
        assert (agrees[0] | agrees[1]).all()
        assert np.isnan(actual).any()


def dense_layer():
    text = """g (float[4, 64, 32] x) => (float[4, 64, 32] y) {
        m = MatMul(x, w) a = Add(m, b) s = Sigmoid(a) v = Mul(a, s) y = Add(v, x) }"""
    return model(text, w=normal(32, 32, scale=0.2), b=normal(32))


def test_a_bias_an_activation_and_a_residual_become_one_node_that_runs_without_the_library(tmp_path):
    proto, custom = dense_layer(), oa.optimize(dense_layer())
    assert [node.domain for node in custom.graph.node] == ["", "onnx_act"]
    assert_same(proto, {"x": normal(4, 64, 32)}, replaced=1)
    assert_passed(oa.validate(custom, against=proto).checks)
    assert op_types(oa.optimize(custom, "standard")).count("Sigmoid") == 1
    catalogue_library = runtime.options(1, oa.get_library_path())  # it lacks the region, but has its activation
    catalogue_library.optimized_model_filepath = str(tmp_path / "final.onnx")
    (y,) = runtime.session(custom.SerializeToString(), catalogue_library).run(None, {"x": normal(4, 64, 32)})
    np.testing.assert_allclose(y, run(proto, {"x": normal(4, 64, 32)})[0], atol=1e-5)
    assert "Silu" in op_types(onnx.load(tmp_path / "final.onnx"))


@pytest.mark.parametrize("other", [(3, 50), (1, 50), (3, 1), (1, 1)])
def test_a_dynamic_dimension_that_turns_out_to_be_one_is_broadcast(other):
    proto = model("g (float[A, B, 64] x, float[C, D, 64] z) => (float[] y) { s = Add(z, x) y = Elu(s) }")
    assert_same(proto, {"x": normal(3, 50, 64), "z": normal(*other, 64, seed=1)}, replaced=1)
    assert_same(proto, {"z": normal(3, 50, 64), "x": normal(*other, 64, seed=1)})
    with pytest.raises(runtime.FAILURES):
        oa.InferenceSession(proto).run(None, {"x": normal(3, 50, 64), "z": normal(2, 50, 64)})


def test_working_in_place_never_overwrites_an_input_or_a_value_that_is_still_needed():
    proto = model("""g (float[64, 64] x) => (float[64, 64] y, float[64, 64] z) {
        a = Transpose(x) s = Add(a, x) y = Elu(s) z = MatMul(a, y) }""")
    x = normal(64, 64)
    assert_same(proto, {"x": x}, replaced=1, tolerance=1e-4)
    assert np.array_equal(x, normal(64, 64))


def test_past_the_limit_of_kernels_stock_runs_the_rest(monkeypatch):
    monkeypatch.setattr(savings, "MOST_KERNELS", 2)
    proto = model("""g (float[64, 64] x) => (float[] a, float[] b, float[] c) {
        [cheap] a = HardSigmoid(x) [dear] b = Softplus(x) [dearer] c = Elu(x) }""")
    reasons = {each.node: each.reason for each in oa.InferenceSession(proto).decisions}
    assert reasons == {"cheap": swapping.PAST_LIMIT, "dear": swapping.ON_OUR_KERNEL, "dearer": swapping.ON_OUR_KERNEL}
    assert_same(proto, {"x": normal(64, 64)})


@pytest.mark.parametrize("codes", ["uint8", "int8"])
def test_quantised_nodes_with_one_input_become_a_table_of_stocks_own_codes(codes, monkeypatch):
    text = f"""g ({codes}[N] x) => ({codes}[N] y) {{
        a = DequantizeLinear(x, wide, zero) s = Sigmoid(a) q = QuantizeLinear(s, fine, zero)
        d = DequantizeLinear(q, fine, zero) m = Mul(a, d) y = QuantizeLinear(m, wide, zero) }}"""
    proto = model(text, wide=0.05, fine=0.009, zero=np.array(7, codes))
    feed = {"x": np.arange(1000).astype(codes)}
    assert np.array_equal(oa.InferenceSession(proto).run(None, feed)[0], run(proto, feed)[0])
    assert [name[:-3] for name in final_graph(proto, monkeypatch)] == ["fused_region"]


def test_a_float16_region_is_one_float16_kernel(monkeypatch):
    text = "g (float16[64, 64] x, float16[64, 64] z) => (float16[64, 64] y) { s = Add(z, x) y = Elu(s) }"
    feed = {"x": normal(64, 64).astype("f2"), "z": normal(64, 64, seed=1).astype("f2")}
    assert final_graph(model(text), monkeypatch) == ["fused_region_f16"]
    assert_same(model(text), feed, tolerance=2e-3)
