"""`--against` cannot be fooled by scale or type, and raises no alarm over rounding, quantisation or chance."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx_act as oa
from helpers import command, conv_net, model, normal, saved
from onnx_act.testing import assert_same_model
from onnx_act.validation.running import collect_outputs
from random_networks import quantized

WEIGHTS = normal(16, 10, scale=0.25)


def verdicts(changed, original, **options):
    checks = oa.validate(changed, against=original, **options).checks
    return {check.status for check in checks if check.inputs == "against the original"}


def classifier(tail, output, sign=1, rows=32, **constants):
    text = f"g (float[{rows}, 16] x) => ({output} y) {{ a = MatMul(x, w) b = Elu(a) {tail} }}"
    return model(text, w=sign * WEIGHTS, **constants)


TO_HALF = "Cast<to = 10>"
DISGUISES = {
    "one masked logit": ("y = Add(b, k)", "float[]", {"k": [-1e9] + [0.0] * 9}),
    "nearly all masked": ("y = Add(b, k)", "float[]", {"k": [-1e9] * 9 + [0.0]}),
    "masked with the lowest float": ("y = Add(b, k)", "float[]", {"k": [-3.4e38] * 5 + [0.0] * 5}),
    "scores beside boxes": (
        f"s = Sigmoid(b) e = Mul(x, x) m = Mul(e, k) n = Add(m, k) c = Concat<axis = 1>(n, s) y = {TO_HALF}(c)",
        "float16[]",
        {"k": 320.0},
    ),
    "scores beside boxes near zero": (
        f"s = Sigmoid(b) m = Mul(x, k) c = Concat<axis = 1>(m, s) y = {TO_HALF}(c)",
        "float16[]",
        {"k": 320.0},
    ),
    "a large offset": ("y = Add(b, k)", "float[]", {"k": 1e3}),
    "a tiny scale": ("y = Mul(b, k)", "float[]", {"k": 1e-20}),
    "uint8 labels": ("i = ArgMax<axis = 1>(b) y = Cast<to = 2>(i)", "uint8[]", {}),
    "ids near 100,000": ("i = ArgMax<axis = 1>(b) y = Add(i, k)", "int64[]", {"k": 100_000}),
    "ids past a float's digits": ("i = ArgMax<axis = 1>(b) y = Add(i, k)", "int64[]", {"k": 2**60}),
    "booleans": ("y = Greater(b, k)", "bool[]", {"k": 0.0}),
}


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_negated_weights_fail_however_the_output_is_scaled_or_typed(disguise, rows):
    tail, output, constants = DISGUISES[disguise]
    original, negated = (classifier(tail, output, sign, rows, **constants) for sign in (1, -1))
    assert verdicts(negated, original) == {"fail"}
    assert verdicts(oa.optimize(original), original) == {"pass"}


@pytest.mark.parametrize("disguise", ["one masked logit", "nearly all masked", "scores beside boxes", "uint8 labels"])
def test_a_given_tolerance_is_not_widened_by_large_elements_either(disguise):
    tail, output, constants = DISGUISES[disguise]
    original, negated = (classifier(tail, output, sign, **constants) for sign in (1, -1))
    assert verdicts(negated, original, tolerance=0.05) == {"fail"}


def test_a_small_fault_in_one_element_of_a_masked_output():
    masks = np.float32([-1e9] * 9 + [0]), np.float32([-1e9] * 9 + [1e-3])
    assert verdicts(*(classifier("y = Add(b, k)", "float[]", k=mask) for mask in masks)) == {"fail"}


def test_unused_coarse_nodes_buy_no_leeway():
    unused = f"h = {TO_HALF}(b) hh = Add(h, h) q = QuantizeLinear(b, k) y = Mul(b, k)"
    assert verdicts(classifier(unused, "float[]", k=1.001), classifier("y = Identity(b)", "float[]")) == {"fail"}


def test_outputs_go_by_order():
    text = "g (float[4] x) => (float[4] %s, float[4] %s) { a = Elu(x) b = Neg(x) }"
    report = oa.validate(model(text % ("b", "a")), against=model(text % ("a", "b")))
    assert "in the order ['b', 'a'], not ['a', 'b']" in report.summary()
    assert not report.ok


@pytest.mark.parametrize(
    ("tail", "output", "their_tail", "their_output"),
    [
        (f"y = {TO_HALF}(b)", "float16[]", "y = Identity(b)", "float[]"),
        ("y = Cast<to = 11>(b)", "double[]", "y = Identity(b)", "float[]"),
        ("i = ArgMax(b) y = Cast<to = 6>(i)", "int32[]", "y = ArgMax(b)", "int64[]"),
        ("i = ArgMax(b) y = Cast<to = 1>(i)", "float[]", "y = ArgMax(b)", "int64[]"),
    ],
)
def test_outputs_go_by_type(tail, output, their_tail, their_output):
    (problem,) = oa.validate(classifier(tail, output), against=classifier(their_tail, their_output)).problems
    assert (problem.status, ", not " in problem.message) == ("fail", True)


@pytest.mark.parametrize(
    "lookup",
    [
        "e = Gather(table, ids)",
        "n = Cast<to = 6>(ids) u = Unsqueeze(n, axis) e = Gather(table, u)",
        "n = Less(ids, zero) p = Add(ids, rows) w = Where(n, p, ids) e = Gather(table, w)",
    ],
)
def test_generated_integers_cover_their_table_and_are_called_generated(lookup):
    table = normal(1000, 4)
    damaged = np.where(np.arange(1000)[:, None] < 2, table, 0)
    text = f"g (int64[B, T] ids) => (float[] y) {{ {lookup} y = Elu(e) }}"
    original, changed = (model(text, table=each, axis=[0], zero=0, rows=1000) for each in (table, damaged))
    assert verdicts(changed, original) == {"fail"}
    report = oa.validate(original, against=original)
    assert {check.inputs for check in report.checks} == {"against the original", "generated inputs", "probe"}
    assert report.checks[0].message == "equal on generated inputs"
    given = oa.validate(original, inputs={"ids": np.array([[5, 7]])})
    assert {check.inputs for check in given.checks} == {"real inputs", "probe"}


@pytest.mark.parametrize("name", ["elu", "selu"])
@pytest.mark.parametrize("size", [1e-4, 1e-6])
def test_a_more_accurate_kernel_is_no_alarm(name, size):
    original = oa.export(name, shape=(1000,))
    feed = {"x": np.linspace(-size, size, 1000, dtype=np.float32)}
    report = assert_same_model(oa.optimize(original), original, inputs=feed)
    assert any(check.message.startswith("differs") for check in report.checks)


def res_net(seed, activation="Elu"):
    lines, constants = ["h0 = Conv<pads = [1, 1, 1, 1]>(x, stem)"], {"stem": normal(16, 3, 3, 3, seed=seed, scale=0.2)}
    for at in range(4):
        lines += [
            f"a{at} = Conv<pads = [1, 1, 1, 1]>(h{at}, u{at}) b{at} = {activation}(a{at})",
            f"c{at} = Conv<pads = [1, 1, 1, 1]>(b{at}, v{at})",
            f"s{at} = Add(c{at}, h{at}) h{at + 1} = {activation}(s{at})",
        ]
        for number, name in enumerate((f"u{at}", f"v{at}")):
            constants[name] = normal(16, 16, 3, 3, seed=100 * seed + 2 * at + number, scale=1 / 12)
    tail = "y = Identity(h4)" if seed % 2 else "p = GlobalAveragePool(h4) f = Flatten(p) y = MatMul(f, head)"
    return model(f"g (float[1, 3, 16, 16] x) => (float[] y) {{ {' '.join(lines)} {tail} }}", head=WEIGHTS, **constants)


def calibration(count=8):
    return [{"x": normal(1, 3, 16, 16, seed=1000 + at)} for at in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_quantisation_noise_is_no_alarm_but_another_activation_is(seed):
    original = res_net(seed)
    int8 = quantized(original, calibration())
    assert verdicts(oa.optimize(int8), int8, seed=seed) == {"pass"}
    assert verdicts(int8, original, seed=seed) == {"pass"}
    if seed < 4:
        assert "pass" not in verdicts(quantized(res_net(seed, "Relu"), calibration()), original, seed=seed)


def in_float16(proto):
    half = onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in half.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), tensor.name))
    for value in (*half.graph.input, *half.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return half


@pytest.mark.parametrize("seed", range(4))
def test_float16_rounding_is_no_alarm_but_a_changed_alpha_is(seed):
    assert verdicts(in_float16(res_net(seed)), res_net(seed)) == {"pass"}
    assert verdicts(in_float16(res_net(seed, "Elu<alpha = 1.1>")), res_net(seed)) == {"fail"}


def test_a_label_may_flip_only_where_the_original_nearly_ties():
    text = "g (float[40000, 16] x) => (int64[] y) { a = MatMul(x, w) y = ArgMax<axis = 1>(a) }"
    original = model(text, w=WEIGHTS)
    half = in_float16(original)
    half.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    assert assert_same_model(half, original).checks[0].message.startswith("differs")
    assert verdicts(model(text, w=WEIGHTS + normal(16, 10, seed=3, scale=1e-3)), original) == {"fail"}


def test_a_grid_so_coarse_that_it_hides_everything_is_not_a_pass():
    original = conv_net("Elu(a)")
    coarse = quantized(original, [{"x": normal(1, 3, 8, 8, scale=1000)}])
    assert "pass" not in verdicts(coarse, original, inputs={"x": normal(1, 3, 8, 8)})


def test_generated_inputs_stay_in_the_range_that_was_calibrated():
    pixels = [{"x": np.random.default_rng(at).uniform(0, 255, (1, 3, 16, 16)).astype("f4")} for at in range(8)]
    original = res_net(1, "LeakyRelu<alpha = 0.3>")
    assert verdicts(quantized(original, pixels), original) == {"pass"}
    assert "pass" not in verdicts(quantized(res_net(1, "Relu"), pixels), original)


@pytest.mark.parametrize("noise", ["n = RandomNormalLike(a) b = Add(a, n)", "b = Dropout(a, half, training)"])
def test_random_nodes_are_no_alarm(noise, tmp_path, capsys):
    text = f"g (float[64, 8] x) => (float[64, 8] y) {{ a = PRelu(x, k) {noise} y = Elu(b) }}"
    original, changed = (model(text, k=normal(8, seed=seed), half=0.5, training=True) for seed in (0, 1))
    assert command(capsys, "optimize", saved(original, tmp_path / "net.onnx"), "-o", tmp_path / "fast.onnx")[0] == 0
    report = oa.validate(changed, against=original)
    assert not report.ok
    assert "cannot tell" in report.summary()
    assert "--tolerance" not in report.summary()


def test_optimize_refuses_a_tolerance_of_nan(tmp_path, capsys):
    path = saved(conv_net(), tmp_path / "net.onnx")
    status, _, error = command(capsys, "optimize", path, "-o", tmp_path / "fast.onnx", "--tolerance", "nan")
    assert (status, "finite number" in error) == (2, True)


@pytest.mark.parametrize("version", ["float16", "int8"])
def test_a_real_model_against_its_converted_versions(version, test_data):
    original, converted = (test_data / "models" / f"minifasnet_v2{end}.onnx" for end in ("", f"_{version}"))
    assert verdicts(converted, original) == {"pass"}


@pytest.mark.parametrize("opset", [7, 13, 14, 23])
def test_rounding_is_measured_at_any_opset_and_beside_empty_and_scalar_tensors(opset):
    text = """g (float[99] x, float[2, 0, 3] none, float one) => (float[99] y, float[] e, float s) {
        y = Elu<alpha = %s>(x) e = Add(none, none) s = Tanh(one) }"""
    original, feed = model(text % 1.0, opset, 10), {"none": normal(2, 0, 3), "one": np.float32(0.5)}
    feed["x"] = np.linspace(-1e-4, 0, 99, dtype="f4")
    assert verdicts(oa.optimize(original), original, inputs=feed) == {"pass"}
    assert "fail" in verdicts(model(text % 1.1, opset, 10), original, inputs=feed)


@pytest.mark.parametrize(
    ("tail", "output"), [("g = Greater(b, k) y = NonZero(g)", "int64[]"), ("s = Sub(b, k) y = Relu(s)", "float[]")]
)
def test_blank_outputs_do_not_hide_a_fault(tail, output):
    original, negated = (classifier(tail, output, sign, k=100.0) for sign in (1, -1))
    assert "fail" in verdicts(negated, original)
    assert verdicts(oa.optimize(original), original) == {"pass"}


@pytest.mark.parametrize("tail", ["f = Flatten<axis = 0>(b) v, y = TopK(f, count)", "g = Greater(b, k) y = NonZero(g)"])
def test_indices_that_quantisation_shuffles_are_no_failure(tail):
    original = classifier(tail, "int64[]", rows=300, count=[100], k=0.5)
    int8 = quantized(original, [{"x": normal(300, 16, seed=at)} for at in range(4)])
    assert "fail" not in verdicts(int8, original)


def test_a_sequence_input_from_python():
    graph = model("g (seq(float[N]) parts) => (float[M] y) { a = ConcatFromSequence<axis = 0>(parts) y = Elu(a) }")
    assert_same_model(oa.optimize(graph), graph, inputs={"parts": [normal(2), normal(3)]})


@pytest.mark.parametrize("value", ["cat", 2**40 + 1, 0.5])
def test_a_maps_values_are_compared_as_they_are(value):
    session = SimpleNamespace(get_inputs=list, get_outputs=list, run=lambda names, feed: [{7: value}])
    ((keys, values),) = collect_outputs(session, [{}])
    assert (keys.tolist(), values.tolist()) == ([7], [value])
