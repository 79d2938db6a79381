"""What cannot be proven safe is left to ONNX Runtime, and what it merely declares is not believed."""

import numpy as np
import onnxruntime as ort
import pytest

import onnx_act as oa
from helpers import assert_same, conv_net, model, normal, op_types, run
from onnx_act.ort import runtime


def with_initializers(**arrays):
    options = runtime.options(1)
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    return options, values  # the options do not keep the values alive


@pytest.mark.parametrize("in_file", [[0.1, 0.2], [0.5, 0.5]])
@pytest.mark.parametrize(("onnx_type", "dtype"), [("float", "float32"), ("float16", "float16"), ("double", "float64")])
def test_a_slope_from_the_options_replaces_the_files(in_file, onnx_type, dtype):
    graph = model(f"g ({onnx_type}[2] x) => ({onnx_type}[2] y) {{ y = PRelu(x, k) }}", k=np.array(in_file, dtype))
    options, _values = with_initializers(k=np.array([2, 3], dtype))
    session, feed = oa.InferenceSession(graph, options), {"x": -np.ones(2, dtype)}
    if dtype == "float16":  # ONNX Runtime itself may fold the file's value here
        expected = ort.InferenceSession(graph.SerializeToString(), options).run(None, feed)[0].tolist()
    else:
        expected = [-2, -3]
        assert session.replaced == 1
    assert session.run(None, feed)[0].tolist() == expected


@pytest.mark.parametrize("name", ["up", "k", "scale", "down"])
def test_any_weight_from_the_options_counts_as_it_does_in_stock(name):
    text = """g (float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y) {
        a = Conv(x, up) b = PRelu(a, k) c = Conv<group = 13>(b, depthwise) d = Elu(c)
        e = BatchNormalization(d, scale, v, v, v) y = Conv(e, down) }"""
    shapes = {"up": (13, 16, 1, 1), "k": (13, 1, 1), "depthwise": (13, 1, 1, 1), "down": (16, 13, 1, 1)}
    shapes |= {"scale": (13,), "v": (13,)}
    net = model(text, **{key: abs(normal(*shape, seed=at)) + 0.1 for at, (key, shape) in enumerate(shapes.items())})
    options, _values = with_initializers(**{name: normal(*shapes[name], seed=9)})
    feed, session = {"x": normal(1, 16, 4, 4)}, oa.InferenceSession(net, options)
    expected = ort.InferenceSession(net.SerializeToString(), options).run(None, feed)[0]
    np.testing.assert_allclose(session.run(None, feed)[0], expected, rtol=1e-4, atol=1e-3)
    assert session.replaced == 2


@pytest.mark.parametrize("declared", ["N, 16, H, W", "1, 16, 6, 6"])
def test_outputs_that_are_declared_alike_may_still_broadcast(declared):
    text = f"""g (float[N, 16, H, W] x) => (float[{declared}] a, float[{declared}] b, float[{declared}] y) {{
        c = Conv(x, w) a = Elu(c) p = GlobalAveragePool(c) q = Conv(p, w) b = Elu(q) s = Add(a, b) y = Conv(s, w) }}"""
    net, feed = model(text, w=normal(16, 16, 1, 1, scale=0.3)), {"x": normal(1, 16, 6, 6)}
    expected = run(net, feed)
    session = oa.InferenceSession(net)
    assert session.replaced == 2
    for outputs in (session.run(None, feed), run(oa.optimize(net), feed), run(oa.optimize(net), feed, library=True)):
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True)


def test_inputs_that_are_declared_alike_may_still_broadcast():
    text = """g (float[N, 16, H, W] x, float[N, 16, H, W] z) => (float[N, 16, H, W] y) {
        c = Conv(x, w) a = Elu(c) q = Conv(z, w) b = Elu(q) y = Add(a, b) }"""
    net, x, z = model(text, w=np.eye(16, dtype="f4")[..., None, None]), normal(1, 16, 6, 6), normal(1, 16, 1, 1)
    np.testing.assert_allclose(
        oa.InferenceSession(net).run(None, {"x": x, "z": z})[0], oa.elu(x) + oa.elu(z), atol=1e-6
    )


@pytest.mark.parametrize("slope", [[0.5, 0.5, 0.5], [0.1, 0.2, 0.3]])
@pytest.mark.parametrize("shape", ["N, C, H, W", "1, 1, 2, 2"])
def test_a_slope_that_enlarges_x_is_left_to_stock_and_named_by_validate(shape, slope):
    text = f"g (float[{shape}] x) => (float[] y) {{ [bad] y = PRelu(x, k) }}"
    graph, feed = model(text, k=np.float32(slope).reshape(3, 1, 1)), {"x": normal(1, 1, 2, 2)}
    assert run(graph, feed)[0].shape == (1, 3, 2, 2)
    assert_same(graph, feed, replaced=0)
    assert oa.InferenceSession(graph).decisions == [
        ("bad", "prelu_f32", False, "its slope cannot be proven to fit its input")
    ]
    with pytest.raises(oa.InputError, match=r"the node 'bad'.*\(3, 1, 1\).*\(1, 1, 2, 2\)"):
        oa.validate(graph, inputs=feed)


def test_a_convolutions_weights_prove_its_channels_after_an_operator_that_onnx_does_not_know():
    text = "g (float[N, 3, H, W] x) => (float[] y) { u = com.microsoft.Gelu(x) a = Conv(u, w) y = PRelu(a, k) }"
    graph = model(text, domains=', "com.microsoft": 1', w=normal(8, 3, 1, 1), k=normal(8, 1, 1))
    assert_same(graph, {"x": normal(1, 3, 4, 4)}, replaced=2)


@pytest.mark.parametrize("activation", ["Elu(a)", "PRelu(a, k)", "Relu(a)"])
def test_a_quantiser_that_divides_in_float16_keeps_stocks_codes(activation):
    text = f"""g (uint8[256] x) => (uint8[256] y) {{
        a = DequantizeLinear(x, s, zero) b = {activation} y = QuantizeLinear<precision = 10>(b, t, zero) }}"""
    graph = model(text, 23, 11, s=0.0371, t=0.0213, zero=np.uint8(120), k=np.float32([0.3]))
    feed = {"x": np.arange(256, dtype=np.uint8)}
    assert_same(graph, feed, tolerance=0)
    assert not any(each.kernel.endswith("u8") for each in oa.InferenceSession(graph).decisions)
    assert "QuantizeLinear" in op_types(oa.optimize(graph))


def test_selu_at_opset_5_keeps_its_old_defaults():
    graph = model("g (float[1] x) => (float[1] y) { y = Selu(x) }", 5, 3)
    assert_same(graph, {"x": np.float32([-1])}, [[-1.1112877]], replaced=1, tolerance=2e-7)


def test_decisions_name_every_activation():
    text = """g (float[1, 8, 4, 4] x, int32[2] n) => (float[1, 8, 4, 4] y, int32[2] m) {
        a = Conv(x, w) [first] b = Relu(a) c = Conv(b, w) [second] d = LeakyRelu(c) e = Conv(d, w) f = Elu(e)
        [third] y = Selu<alpha = inf>(f) [whole] m = Relu(n) }"""
    session = oa.InferenceSession(model(text, w=normal(8, 8, 1, 1)))
    assert [(each.node, each.kernel, each.changed) for each in session.decisions] == [
        ("first", "relu_f32", False),
        ("second", "leaky_relu_f32", False),
        ("f", "elu_f32", True),
        ("third", "selu_f32", False),
        ("whole", "relu", False),
    ]
    words = ("fuses a Relu", "fused it", "our kernel", "not finite", "no kernel")
    assert all(word in each.reason for word, each in zip(words, session.decisions, strict=True))
    assert [each.node for each in oa.InferenceSession(conv_net("Relu(a)")).decisions] == ["act"]
