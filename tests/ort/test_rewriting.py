"""InferenceSession and optimize take models as they come, and keep their meaning."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_act as oa
from helpers import assert_passed, assert_same, conv_net, model, normal, op_types, run, saved
from onnx_act.definitions.catalogue import ACTIVATIONS
from onnx_act.models import finder
from onnx_act.models.loading import open_model
from onnx_act.models.scope import Scope
from onnx_act.ort import runtime

pytestmark = pytest.mark.usefixtures("catalogue_kernels_only")
SLOPE = normal(8, seed=2)
SPELLINGS = {
    "(C,1,1)": ("PRelu(a, k)", {"k": SLOPE.reshape(8, 1, 1)}),
    "(1,C,1,1)": ("PRelu(a, k)", {"k": SLOPE.reshape(1, 8, 1, 1)}),
    "Constant": (
        f"Identity(a) k = Constant<value = float[8, 1, 1] {{{', '.join(map(str, SLOPE))}}}>() RESULT PRelu(a, k)",
        {},
    ),
    "Reshape": ("Reshape(k, to) RESULT PRelu(a, b0)", {"k": SLOPE, "to": [-1, 1, 1]}),
    "Unsqueeze": ("Unsqueeze(k, axes) RESULT PRelu(a, b0)", {"k": SLOPE, "axes": [1, 2]}),
    "Greater": ("Greater(a, zero) m = Mul(k, a) RESULT Where(b0, a, m)", {"k": SLOPE.reshape(8, 1, 1), "zero": 0.0}),
    "Less": ("Less(a, zero) m = Mul(a, k) RESULT Where(b0, m, a)", {"k": SLOPE.reshape(8, 1, 1), "zero": 0.0}),
    "Keras": ("Relu(a) n = Neg(a) r = Relu(n) m = Mul(k, r) RESULT Add(b0, m)", {"k": -SLOPE.reshape(8, 1, 1)}),
    "Sub": ("Relu(a) n = Neg(a) r = Relu(n) m = Mul(r, k) RESULT Sub(b0, m)", {"k": SLOPE.reshape(8, 1, 1)}),
}


def spelled(text, constants):
    first, _, last = text.partition("RESULT")
    text = f"Identity(a) b0 = {first} c = {last}" if last else text
    net = conv_net(text, **constants)
    if last:
        net.graph.node[-1].input[0] = "c"
    return net


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_prelu_is_found(spelling):
    net = spelled(*SPELLINGS[spelling])
    (site,) = finder.find(Scope.of(open_model(net)))
    assert (site.entry.name, site.constants["slope"].ravel().tolist()) == ("prelu_f32", SLOPE.tolist())
    assert_same(net, {"x": normal(2, 3, 8, 8)}, replaced=1)
    assert oa.validate(net).ok


def test_elu_then_mul_becomes_one_selu():
    net = spelled("Elu<alpha = 1.5>(a) RESULT Mul(g, b0)", {"g": 1.25})
    assert [op for op in op_types(oa.optimize(net)) if op != "Conv"] == ["Selu"]
    assert_same(net, {"x": normal(2, 3, 8, 8)}, replaced=1)


@pytest.mark.parametrize(
    "body",
    [
        "c = Greater(x, one) m = Mul(x, k) y = Where(c, x, m)",
        "c = Greater(x, zero) m = Mul(x, k) y = Where(c, m, x)",
        "c = Greater(x, zero) m = Mul(x, wide) y = Where(c, x, m)",
        "p = Relu(x) n = Neg(x) r = Relu(n) m = Mul(r, infinite) y = Add(p, m)",
        "p = Relu(x) n = Neg(x) r = Relu(n) m = Mul(r, k) y = Sub(m, p)",
        "e = Elu(x) y = Mul(e, k)",
    ],
)
def test_near_misses_keep_their_own_meaning(body):
    graph = model(
        f"g (float[1, 2] x) => (float[A, 2] y) {{ {body} }}",
        one=1.0,
        zero=0.0,
        k=[2.0, 3.0],
        wide=normal(3, 2),
        infinite=[np.inf, 1.0],
    )
    assert all(len(site.nodes) == 1 for site in finder.find(Scope.of(open_model(graph))))
    assert_same(graph, {"x": np.float32([[0.5, -0.5]])})


def test_slopes_that_are_shared_overridable_or_infinite_and_outputs_that_are_also_read():
    text = """g (float[N, 2] x, float[2] own)
        => (float[N, 2] a, float[N, 2] b, float[N, 2] c, float[N, 2] d, float[2] shared) {
        a = PRelu(x, shared) b = PRelu(a, shared) c = PRelu(x, own) d = PRelu(x, infinite) }"""
    graph, x = (
        model(text, shared=[2.0, 3.0], own=[5.0, 7.0], infinite=[np.inf, 1.0]),
        np.float32([[1, -1], [-np.inf, np.inf]]),
    )
    assert_same(graph, {"x": x}, replaced=4)
    assert_same(graph, {"x": x, "own": np.float32([-1, 9])})
    assert_same(graph, {"x": x[:0]})


def test_subgraphs_local_functions_and_other_domains():
    text = """g (float[3] x, bool flag, int64 trips) => (float[3] y, float[3] z, float[3] w) {
        y = If(flag) <then_branch = t () => (float[3] a) { a = PRelu(x, k) },
            else_branch = e () => (float[3] b) { b = Selu(x) }>
        z = Loop(trips, true_, x) <body = l (int64 i, bool go, float[3] v) => (bool again, float[3] next) {
            again = Identity(go) next = local.Twice(v) }>
        gelu = com.microsoft.Gelu(x)
        w = Elu(gelu)
    }
    <domain: "local", opset_import: ["": 17]>
    Twice <alpha: float = 0.5> (v) => (out) { once = Elu<alpha: float = @alpha>(v) out = Add(once, once) }"""
    graph = model(text, ir_version=9, domains=', "local": 1, "com.microsoft": 1', k=[1.0, 2.0, 3.0], true_=True)
    for flag in (True, False):
        assert_same(graph, {"x": np.float32([-1, 2, -3]), "flag": np.array(flag), "trips": np.array(3)}, replaced=5)
    report = oa.validate(graph)
    assert report.ok
    assert [sum(check.status == status for check in report.checks) for status in ("pass", "skipped")] == [18, 2]


def test_a_node_without_attributes_takes_onnxs_default():
    graph = model("g (float[1] x) => (float[1] y) { y = LeakyRelu(x) }")
    assert_same(graph, {"x": np.float32([-100])}, [[-1]], replaced=1)


@pytest.mark.parametrize(("opset", "expected"), [(6, [-2, -2, -3, -3]), (7, [-2, -3, -2, -3]), (13, [-2, -3, -2, -3])])
def test_the_slopes_axis_follows_the_models_opset(opset, expected):
    graph = model("g (float[1, 2, 2] x, float[2] k) => (float[1, 2, 2] y) { y = PRelu(x, k) }", opset, 3, k=[2.0, 3.0])
    assert_same(graph, {"x": -np.ones((1, 2, 2), "f4")}, [np.reshape(expected, (1, 2, 2))], replaced=1)
    assert [value.name for value in oa.optimize(graph).graph.input] == ["x"]


@pytest.mark.parametrize("use", [oa.optimize, oa.validate])
def test_a_slope_that_no_runtime_can_broadcast_is_refused(use):
    with pytest.raises(oa.InputError, match=r"the node 'bad'.*\(1, 2, 3\).*\(2, 1\)"):
        use(model("g (float[1, 2, 3] x) => (float[] y) { [bad] y = PRelu(x, k) }", k=normal(2)))


@pytest.mark.parametrize(
    ("onnx_type", "dtype"), [("bfloat16", "bfloat16"), ("double", "float64"), ("float16", "float16")]
)
@pytest.mark.parametrize(
    "activation",
    [ACTIVATIONS[name] for name in ("relu", "leaky_relu", "prelu", "elu", "selu")],
    ids=lambda activation: activation.name,
)
def test_types_that_onnx_runtime_lacks(activation, onnx_type, dtype):
    x, slope = np.array([-1, 2], dtype), [np.array([0.5, 2], dtype) for _ in activation.broadcasts]
    node = f"{activation.op_type}{'<alpha = 0.5>' if activation.defaults else ''}(x{', k' if slope else ''})"
    graph = model(
        f"g ({onnx_type}[2] x) => ({onnx_type}[2] y) {{ y = {node} }}", 22, 10, **({"k": slope[0]} if slope else {})
    )
    expected = getattr(oa.reference, activation.name)(
        x, *slope, **({"alpha": 0.5} if activation.defaults else {})
    ).astype(float)
    custom = oa.optimize(graph)
    for (y,) in (runtime.run(oa.InferenceSession(graph), {"x": x}), run(custom, {"x": x}), run(custom, {"x": x}, True)):
        assert y.dtype == dtype
        np.testing.assert_allclose(y.astype(float), expected, rtol=1e-7 if dtype == "float64" else 1e-2)
    assert oa.validate(graph).ok


@pytest.mark.parametrize("onnx_type", ["float", "float16", "bfloat16", "double"])
def test_the_validator_judges_every_other_operator_and_the_session_runs_it(onnx_type):
    operators = [
        "ThresholdedRelu",
        "HardSigmoid",
        "HardSwish",
        "Softsign",
        "Sigmoid",
        "Tanh",
        "Softplus",
        "Mish",
        "Gelu",
    ]
    operators += ['Gelu<approximate = "tanh">', "Clip"]
    nodes = " ".join(f"v{at} = {operator}(x)" for at, operator in enumerate(operators))
    results = ", ".join(f"{onnx_type}[N, 64] v{at}" for at in range(len(operators)))
    graph = model(f"g ({onnx_type}[N, 64] x) => ({results}) {{ {nodes} }}", 22, 10)
    report = oa.validate(graph)
    assert_passed(report.checks)
    assert len({check.name for check in report.checks}) == len(operators)
    if onnx_type == "float":
        assert_same(graph, {"x": normal(2, 64)}, replaced=len(operators) - 1)  # all but the Clip


def test_a_model_saved_with_the_newest_versions_runs():
    graph = onnx.helper.make_model(model("g (float[2] x) => (float[2] y) { y = Relu(x) }").graph)
    assert_same(graph, {"x": np.float32([-1, 2])}, [[0, 2]])
    assert oa.validate(graph).ok


def test_an_opset_from_the_future_is_named_with_the_way_out():
    with pytest.raises(oa.InputError, match=r"opset 90.*export it at opset \d+ or lower"):
        oa.InferenceSession(model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 90))


@pytest.mark.parametrize("activation", ["PRelu(a, slope)", "Elu(a) c = Mul(b, slope)"])
def test_external_data(activation, tmp_path, monkeypatch):
    feed = {"x": normal(1, 3, 8, 8)}
    expected = run(conv_net(activation), feed)
    path = saved(
        conv_net(activation), tmp_path / "net.onnx", save_as_external_data=True, location="side.bin", size_threshold=0
    )
    before = path.read_bytes()
    assert_same(path, feed, expected, replaced=1)
    assert oa.validate(path).ok
    assert path.read_bytes() == before
    (tmp_path / "side.bin").unlink()
    for use in (oa.InferenceSession, oa.optimize, oa.validate):
        with pytest.raises(oa.InputError, match=r"side\.bin, which is missing"):
            use(path)


def quantized_net(activation, dtype):
    def pair(source, target, scale):
        return (
            f"{target}_q = QuantizeLinear({source}, {scale}, zero) "
            + f"{target} = DequantizeLinear({target}_q, {scale}, zero)"
        )

    text = f"""g (float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {{ {pair("x", "a", "s1")}
        w = DequantizeLinear(codes, ws, wz) b = Conv(a, w) {pair("b", "c", "s2")}
        d = {activation} {pair("d", "e", "s3")}
        w2 = DequantizeLinear(codes, ws, wz) f = Conv(e, w2) {pair("f", "y", "s2")} }}"""
    constants = {
        "codes": (normal(8, 8, 1, 1) * 20).astype("i1"),
        "ws": 0.02,
        "wz": np.int8(0),
        "k": SLOPE.reshape(8, 1, 1),
    }
    return model(text, s1=0.03, s2=0.04, s3=0.05, zero=np.array(-9 + 128 * (dtype == "uint8"), dtype), **constants)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("activation", ["PRelu(c, k)", "Elu(c)", "Selu(c)", "LeakyRelu(c)", "Relu(c)"])
def test_quantised_activations_are_fused_and_add_no_transposes(activation, dtype, tmp_path):
    net = quantized_net(activation, dtype)
    assert_same(net, {"x": normal(1, 8, 6, 6)}, replaced=1, tolerance=1e-6)
    assert oa.validate(net).ok
    options = runtime.options(1, oa.get_library_path())
    options.optimized_model_filepath = str(tmp_path / "final.onnx")
    runtime.session(oa.optimize(net).SerializeToString(), options)
    final = op_types(onnx.load(options.optimized_model_filepath))
    assert [final.count(op) for op in ("QLinearConv", "DequantizeLinear")] == [2, 1]
    assert final.count("Transpose") <= 2


ACTIVATION_STEPS = [
    "PRelu({0}, {slope})",
    "PRelu({0}, half)",
    "Elu<alpha = 0.7>({0})",
    "Selu({0})",
    "LeakyRelu({0})",
    "Relu({0})",
]
OTHER_STEPS = [
    "Add({0}, {1})",
    "Mul({0}, {1})",
    "Mul({0}, half)",
    "Mul({0}, {slope})",
    "Neg({0})",
    "Identity({0})",
    "Sigmoid({0})",
]
IMAGE_STEPS = [
    "Conv<pads = [1, 1, 1, 1]>({0}, full)",
    "Conv({0}, point, mean)",
    "Conv<group = CHANNELS, pads = [1, 1, 1, 1]>({0}, depthwise)",
    "BatchNormalization({0}, mean, mean, mean, variance)",
    "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>({0})",
    "GlobalAveragePool({0})",
    "Concat<axis = 1>({0}, {0}) NEXT Conv(PART, double)",
    "Transpose<perm = [0, 2, 3, 1]>({0}) NEXT PRelu(PART, mean) NEXT Transpose<perm = [0, 3, 1, 2]>(PART)",
]


@st.composite
def random_graphs(draw, steps):
    channels, dims = draw(st.sampled_from([3, 8, 13, 16, 20])), draw(st.sampled_from(["2, %d, 5, 5", "N, %d, H, W"]))
    names, lines = ["x"], []
    for _ in range(draw(st.integers(2, 9))):
        step = draw(st.sampled_from(draw(st.sampled_from(steps))))
        operands = (draw(st.sampled_from(names[-2:])), draw(st.sampled_from(names)))
        for part in step.format(*operands, slope=draw(st.sampled_from(["slope", "slope4"]))).split("NEXT"):
            lines.append(
                f"v{len(lines)} = {part}".replace("PART", f"v{len(lines) - 1}").replace("CHANNELS", str(channels))
            )
        names.append(f"v{len(lines) - 1}")
    outputs = ", ".join(f"float[] {name}" for name in sorted({names[-1], draw(st.sampled_from(names[1:]))}))
    weights = {
        "full": (channels, 3, 3),
        "point": (channels, 1, 1),
        "depthwise": (1, 3, 3),
        "double": (2 * channels, 1, 1),
        "mean": (),
        "slope": (1, 1),
    }
    constants = {
        name: normal(channels, *shape, seed=at, scale=np.prod(shape) ** -0.5)
        for at, (name, shape) in enumerate(weights.items())
    }
    constants["slope"][0] = 0
    constants |= {"slope4": normal(1, channels, 1, 1), "variance": np.full(channels, 2, "f4"), "half": 0.5}
    return model(f"g (float[{dims % channels}] x) => ({outputs}) {{ {' '.join(lines)} }}", **constants), normal(
        2, channels, 5, 5
    )


@settings(max_examples=150)
@given(random_graphs([ACTIVATION_STEPS, OTHER_STEPS, IMAGE_STEPS, IMAGE_STEPS[:3]]))
def test_random_convolutional_graphs_keep_their_results(drawn):
    assert_same(drawn[0], {"x": drawn[1]}, tolerance=1e-4)


@given(random_graphs([ACTIVATION_STEPS, [*OTHER_STEPS[:6], IMAGE_STEPS[2], IMAGE_STEPS[7]]]))
def test_random_graphs_keep_nan_and_infinities(drawn):
    graph, x = drawn
    x[0, :, 0, 0], x[0, :, 4, 4], x[1, :, 2, 2] = np.inf, -np.inf, np.nan
    assert_same(graph, {"x": x}, tolerance=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "minifasnet_v2",
        "minifasnet_v2_float16",
        "minifasnet_v2_int8",
        "spectrogram_selu",
        "upscaler_prelu",
        "eegnet_elu",
    ],
)
def test_real_models(name, test_data):
    from onnx_act.validation.inputs import feeds_for

    path = test_data / "models" / f"{name}.onnx"
    count = sum(op in ("PRelu", "Elu", "Selu") for op in op_types(onnx.load(path)))
    assert_same(path, feeds_for(open_model(path))[0], replaced=count, tolerance=2e-3 if "float16" in name else 2e-5)
    oa.testing.assert_valid(path)
    oa.testing.assert_same_model(oa.optimize(path), path)
