"""Each fault must be caught and located, and healthy code must raise no alarm."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_act as oa
from helpers import conv_net, model, normal, run
from onnx_act import reference
from onnx_act.definitions.catalogue import ACTIVATIONS
from onnx_act.testing import assert_activation, assert_same_model, assert_valid
from onnx_act.validation import nodes


def wrong_tail(x, alpha):
    y = reference.leaky_relu(x, alpha)
    tail = slice(x.size // 8 * 8, x.size) if x.size < 1000 else slice(0)
    y[tail] = x[tail]
    return y


def short_sum(dy, x, slope):
    return reference.prelu_backward(dy, x, slope)[0], reference.prelu_backward(dy[..., 1:], x[..., 1:], slope)[1]


def one_ulp_off(x, alpha):
    y = reference.elu(x, alpha)
    return np.where((x < -1) & (x > -2), np.nextafter(np.nextafter(y, 0), 0), y)


# The function, the fault, and what the report must say about where it is.
KERNEL_FAULTS = {
    "exp(x) − 1": (
        "elu",
        lambda x, alpha: np.where(x < 0, np.float32(alpha) * (np.exp(x) - 1), x),
        r"x = -\S+e-\d+: .* got 0",
    ),
    "wrong alpha": ("leaky_relu", lambda x, alpha: reference.leaky_relu(x, 0.01), r"x = -.*expected"),
    "wrong gamma digits": ("selu", lambda x, alpha, gamma: reference.selu(x, alpha, round(gamma, 4)), r"--max-ulp \d+"),
    "NaN to 0": ("relu", lambda x: np.where(x > 0, x, 0), "x = nan: expected nan, got 0"),
    "wrong only below 0": ("relu", lambda x: np.abs(x), r"x = -\S+: expected 0"),
    "−0 lost": ("elu", lambda x, alpha: reference.elu(x, alpha) + 0, "x = -0: expected -0, got 0"),
    "subnormals flushed": ("relu", lambda x: np.where(x < 1.17e-38, 0, x), r"e-3[89]: .* got 0"),
    "two ULP": ("elu", one_ulp_off, r"x = -1\."),
    "larger branch": ("leaky_relu", lambda x, alpha: np.maximum(x, np.float32(alpha) * x), "other parameters"),
    "wrong tail": ("leaky_relu", wrong_tail, r"depends on its position at shape \(\d+,\)"),
    "mask product": ("prelu", lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0), "slope = inf|x = -0"),
    "slopes reversed": ("prelu", lambda x, slope: reference.prelu(x, slope[::-1]), r"y\[\d+, \d+, \d+\], x = -"),
    "gradient at 0": ("relu_backward", lambda dy, x: np.where(x >= 0, dy, 0), "dy = .*, x = -?0: expected 0"),
    "gradient from the output": (
        "elu_backward",
        lambda dy, x, alpha: np.where(x > 0, dy, dy * (reference.elu(x, alpha) + np.float32(alpha))),
        r"dx\[\d+\].*x = -",
    ),
    "short sum": ("prelu_backward", short_sum, r"dslope\[\d+, 0\]"),
    "wrong type": ("relu", lambda x: reference.relu(x).astype(float), "wrong shape or type"),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_a_faulty_kernel(fault):
    name, function, where = KERNEL_FAULTS[fault]
    with pytest.raises(AssertionError, match=where) as raised:
        assert_activation(name.removesuffix("_backward"), function, backward=name.endswith("_backward"))
    assert len(str(raised.value).splitlines()) <= 5


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("backward", [False, True])
def test_the_reference_itself_passes(name, backward):
    assert assert_activation(name, getattr(reference, f"{name}_backward" if backward else name), backward=backward).ok


SLOPE = normal(8, 1, 1, seed=2)
MODEL_FAULTS = {
    "slope on the wrong axis": (conv_net(slope=SLOPE.ravel()), conv_net()),
    "slope in the wrong order": (conv_net(slope=SLOPE[::-1]), conv_net()),
    "one slope off by 1%": (conv_net(slope=SLOPE * np.float32([1.01] + [1] * 7).reshape(8, 1, 1)), conv_net()),
    "alpha left to the default": (conv_net("LeakyRelu(a)"), conv_net("LeakyRelu<alpha = 0.1>(a)")),
    "Elu for Selu": (conv_net("Elu(a)"), conv_net("Selu(a)")),
    "activation dropped": (conv_net("Identity(a)"), conv_net("Elu(a)")),
}


@pytest.mark.parametrize("fault", MODEL_FAULTS)
def test_a_faulty_conversion_is_traced_to_its_node(fault):
    with pytest.raises(
        AssertionError, match=r"b, the first tensor to diverge, from \w+ 'act'.*--tolerance \S+ would pass"
    ) as raised:
        assert_same_model(*MODEL_FAULTS[fault], seed=5)
    message = str(raised.value)
    assert "replay with --seed 5" in message
    assert oa.validate(MODEL_FAULTS[fault][0], against=MODEL_FAULTS[fault][1], seed=5).summary() == message
    needed = max(float(part.split()[0]) for part in message.split("--tolerance ")[1:])
    assert_same_model(*MODEL_FAULTS[fault], seed=5, tolerance=needed)


def test_a_fault_upstream_is_not_blamed_on_the_activation():
    report = oa.validate(conv_net(w1=normal(8, 3, 3, 3, seed=9)), against=conv_net())
    assert "from Conv 'first'" in report.problems[0].name
    assert all(check.status == "pass" for check in report.checks if check.name.startswith("act"))


def test_a_faulty_function_body_is_caught_while_the_kernel_passes():
    faulty = oa.optimize(conv_net("Elu<alpha = 0.5>(a)"))
    del faulty.functions[0].node[0].attribute[:]
    assert {(check.name, check.runner) for check in oa.validate(faulty).problems} == {
        ("act [elu_f32]", "ONNX Runtime CPU")
    }


def test_a_faulty_graph_form_is_caught():
    faulty = oa.export("elu", form="graph")
    half = next(
        a.t
        for node in faulty.graph.node
        for a in node.attribute
        if a.t.ByteSize() and numpy_helper.to_array(a.t) == 0.5
    )
    half.CopyFrom(numpy_helper.from_array(np.float32(0.5001)))
    assert not oa.validate(faulty).ok


def test_the_probe_finds_what_the_real_inputs_never_reach(monkeypatch):
    monkeypatch.setattr(
        nodes,
        "call",
        lambda entry, tensors, params: [np.where(tensors["x"] < 0, np.exp(-abs(tensors["x"])) - 1, tensors["x"])],
    )
    report = oa.validate(oa.export("elu"), inputs={"x": np.float32([0.1, 0.9])})
    assert [(check.runner, check.inputs) for check in report.problems] == [("onnx-act", "probe")]


def test_stock_elu_passes_with_its_ulp_shown_unless_held_to_one_bound():
    report = assert_valid(oa.export("elu"))
    assert max(check.worst_ulp for check in report.checks if check.runner != "onnx-act") > 1e6
    assert {check.runner for check in oa.validate(oa.export("elu"), max_ulp=4).problems} == {"ONNX Runtime CPU"}


def test_nan_on_both_sides_agrees_but_only_nan_proves_nothing():
    graph = oa.export("elu")
    assert_same_model(graph, graph, inputs={"x": np.float32([np.nan, -1])})
    report = oa.validate(graph, against=graph, inputs={"x": np.float32([np.nan])})
    assert not report.ok
    assert {check.status for check in report.problems} == {"unproven"}
    assert "all NaN" in report.summary()


def test_a_model_with_nothing_to_check_is_not_a_pass():
    graph = model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert "no activation to check" in oa.validate(graph).summary()
    assert not oa.validate(graph).ok
    assert_same_model(graph, graph)


def test_a_float16_conversion_gets_a_tolerance_that_suits_it():
    original = conv_net()
    half = conv_net(**{t.name: numpy_helper.to_array(t).astype("f2") for t in original.graph.initializer})
    for value in (*half.graph.input, *half.graph.output):
        value.type.tensor_type.elem_type = 10
    assert_same_model(half, original)
    assert not oa.validate(half, against=original, tolerance=1e-6).ok


def test_a_shard_of_the_exhaustive_run():
    report = oa.validate(exhaustive=True, shard=(763, 1024), activations=["elu"])  # from −0.25 to −0.375
    assert [(check.status, check.elements) for check in report.checks] == [("pass", 1 << 22)] * 2
    assert 0.5 < report.checks[0].worst_ulp <= 1


def test_quantised_weights_alone_get_the_quantised_tolerance():
    weights, text = normal(16, 16), "g (float[4, 16] x) => (float[4, 16] y) { %s a = MatMul(x, w) y = Elu(a) }"
    quantised = model(text % "w = DequantizeLinear(codes, step)", codes=np.rint(weights * 32).astype("i1"), step=1 / 32)
    assert_same_model(quantised, model(text % "", w=weights))
    assert not oa.validate(quantised, against=model(text % "", w=-weights)).ok


def onnx_runtimes_elu(x, alpha):
    return run(oa.export("elu", alpha=alpha), {"x": x})[0]


def pytorchs_elu(x, alpha):
    torch = pytest.importorskip("torch")
    return torch.nn.functional.elu(torch.from_numpy(x), alpha).numpy()


@pytest.mark.parametrize("function", [onnx_runtimes_elu, pytorchs_elu])
def test_with_a_bound_of_its_own_another_runtimes_elu_passes(function):
    assert assert_activation("elu", function, max_ulp=1000).ok


def test_a_bound_of_its_own_still_catches_faults_and_can_be_strict():
    with pytest.raises(AssertionError, match="ULP against a bound"):
        assert_activation("leaky_relu", wrong_tail, max_ulp=1000)
    with pytest.raises(AssertionError):
        assert_activation("elu", KERNEL_FAULTS["exp(x) − 1"][1], max_ulp=1000, strict=True)
