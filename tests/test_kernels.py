"""The bounds and the known hard cases, on this machine's kernels."""

import numpy as np
import onnx
import pytest

import onnx_act as oa
from helpers import FLOAT_PRIMITIVES, WHERE_SLOW, assert_passed, one_primitive
from onnx_act.benchmarks.workloads import placed
from onnx_act.build import host
from onnx_act.definitions.catalogue import entries
from onnx_act.validation import builtin
from onnx_act.validation.accuracy import judge
from onnx_act.validation.cases import channel_tensors, mixed_signs, parameter_sets
from onnx_act.validation.suite import call
from onnx_act.validation.ulp import ulp_error
from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.primitives import PRIMITIVES

inf, nan = np.inf, np.nan
each_entry = pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
each_slow_entry = pytest.mark.parametrize("entry", entries(WHERE_SLOW), ids=lambda entry: entry.name)


def f32(*values):
    return np.array(values, np.float32)


@each_entry
def test_accuracy_at_every_length_unaligned_and_in_place(entry):
    assert_passed(builtin.check_kernels([entry]))


@pytest.fixture
def threads():
    before = oa.get_num_threads()
    yield oa.set_num_threads
    oa.set_num_threads(before)


@each_slow_entry
def test_bits_do_not_depend_on_the_thread_count(entry, threads):
    random, params = np.random.default_rng(0), parameter_sets(entry)[0]
    shapes = [(1, 1, 300_007), (3, 37, 3001), (9001, 37, 1), (2, 150_001, 1), (700, 90, 5)]
    for shape in shapes if entry.signature.broadcasts else shapes[:1]:
        tensors = channel_tensors(entry, shape, random)
        runs = []
        for count in (1, 2, 7):
            threads(count)
            runs.append(call(entry, tensors, params))
        assert len({b"".join(output.tobytes() for output in outputs) for outputs in runs}) == 1
        assert judge(entry, tensors, params, runs[0]).ok


@pytest.mark.parametrize(
    "entry", entries(["prelu", "elu", "swiglu"], dtypes=("float32", "bfloat16", "uint8")), ids=lambda entry: entry.name
)
@pytest.mark.parametrize("offset", [0, 3])
def test_streamed_outputs_equal_those_written_in_place(entry, offset):
    shape = (1, 4, (17 << 18) // np.dtype(entry.dtype).itemsize)
    sample = mixed_signs((100_003,), entry.dtype, np.random.default_rng(0))
    tensors = {
        name: f32([0.1], [2], [-1], [0]) if name == "slope" else np.resize(sample, shape) for name in entry.inputs
    }
    out = np.empty(tensors["x"].size + offset, entry.dtype)[offset:].reshape(shape)
    streamed = call(entry, tensors, parameter_sets(entry)[0], out)
    in_place = call(entry, tensors, parameter_sets(entry)[0], tensors["x"])
    assert [output.tobytes() for output in streamed] == [output.tobytes() for output in in_place]


@each_entry
def test_bits_do_not_depend_on_where_the_output_lies_in_a_page(entry):
    random, params = np.random.default_rng(0), parameter_sets(entry)[0]
    for shape in [(1, 1, 3001), (3, 5, 1201), (90, 37, 1), (40, 9, 5)]:
        given = channel_tensors(entry, shape, random)
        tensors = {
            name: given[name] if name in entry.signature.broadcasts else placed(shape, entry.dtype, "x")
            for name in entry.inputs
        }
        for name, tensor in tensors.items():
            tensor[...] = given[name]
        runs = [call(entry, tensors, params, placed(shape, entry.dtype, "x", gap)) for gap in (0, 64, 136, 1024)]
        assert len({b"".join(output.tobytes() for output in outputs) for outputs in runs}) == 1
        assert judge(entry, tensors, params, runs[0]).ok


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 1, 3_000_000), (1_500_000, 2, 1), (30_000, 2, 50)])
def test_a_long_sum_of_equal_terms_keeps_its_bound(dtype, shape):
    (entry,) = entries(["prelu"], ["backward"], [dtype])
    x = np.full(shape, -0.1, dtype)
    exact = np.longdouble(x.flat[0]) ** 2 * (x.size // shape[1])
    dslope = call(entry, {"dy": x, "x": x, "slope": np.ones((shape[1], 1), dtype)}, {})[1]
    assert np.abs(dslope / exact - 1).max() < {"float32": 1e-7, "float64": 1e-15}[dtype]


@pytest.mark.parametrize("library", [oa, oa.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("elu", [f32(-1e-8, nan, -0.0)], [-1e-8, nan, -0.0]),
        ("selu", [f32(-1e-8, nan)], [-1.758099e-8, nan]),
        ("gelu", [f32(inf, -inf, -6)], [inf, 0, -5.9195259e-9]),
        ("sigmoid", [f32(-18, -17, -16)], [1.5229980e-8, 4.1399375e-8, 1.1253516e-7]),
        ("gelu_tanh_backward", [np.float16([1]), np.float16([256])], [1]),
        ("celu", [f32(-0.5), -0.5], [-0.85914091]),
        ("silu", [f32(-200, -inf, inf, nan)], [0, 0, inf, nan]),
        ("mish", [f32(-inf, inf, nan)], [0, inf, nan]),
        ("hard_swish", [f32(-inf, inf, nan)], [0, inf, nan]),
        ("gelu_tanh", [f32(-inf, inf, nan)], [0, inf, nan]),
        ("softsign", [f32(-inf, inf, nan)], [-1, 1, nan]),
        ("thresholded_relu", [f32(nan, 1, 1.5)], [0, 0, 1.5]),
        ("shrink", [f32(nan, -0.5, -2), 0.5, 0.25], [0, 0, -1.75]),
        ("clip", [f32(nan, -1, 7), 3, 2], [nan, 2, 2]),
        ("snake", [f32(2, -inf, inf, 2), f32(0, 1, 1, nan)], [2, -inf, inf, nan]),
        ("relu", [f32(nan, -inf, inf)], [nan, 0, inf]),
        ("prelu", [f32(1), inf], [1]),
        ("prelu", [f32(inf, -inf), 0.25], [inf, -inf]),
        ("elu_backward", [f32(1, 1, 1, 1), f32(100, -20, 0, nan)], [1, 2.0611537e-9, 1, nan]),
        ("relu_backward", [f32(1, 1, inf, 1), f32(-1, 2, 0, nan)], [0, 1, 0, 0]),
        ("leaky_relu_backward", [f32(1), f32(-1), -2], [-2]),
        ("selu", [f32(-1), -2, 3], [3.792723]),
        ("leaky_relu", [f32(-1, 1), 2], [-2, 1]),
        ("prelu", [-np.ones((1, 2, 2), "f4"), [2, 3]], [[[-2, -3], [-2, -3]]]),
        ("prelu", [-np.ones((1, 2, 2), "f4"), [2, 3], 1], [[[-2, -2], [-3, -3]]]),
    ],
)
def test_known_hard_cases(library, name, arguments, expected):
    np.testing.assert_allclose(getattr(library, name)(*arguments), expected, rtol=3e-7)


def test_silu_where_its_exponential_is_subnormal():
    assert oa.silu(f32(-90)) == pytest.approx(-7.3746e-38, rel=1e-4, abs=0)


@pytest.fixture(scope="module")
def primitives():
    own = {op: one_primitive(op) for op in FLOAT_PRIMITIVES}
    host.prepare(entries(own.values(), ["forward"], ["float32", "float64"]))
    return own


@pytest.mark.parametrize("op", FLOAT_PRIMITIVES)
def test_each_primitive_keeps_its_bound_on_its_whole_domain(op, primitives):
    chosen = entries([primitives[op]], ["forward"], ["float32", "float64"])
    assert_passed(builtin.check_kernels(chosen, max_ulp=PRIMITIVES[op].max_ulp))


@pytest.mark.parametrize(("op", "function"), [("Sin", np.sin), ("Cos", np.cos)])
def test_sines_beside_multiples_of_a_quarter_turn(op, function, primitives):
    x = (np.pi / 2 * np.unique(np.geomspace(1, 1e9, 200_000).round())).astype("f4")
    assert ulp_error(primitives[op](x), function(x.astype(float))).max() <= PRIMITIVES[op].max_ulp
    assert primitives[op](f32(0)) == function(0)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_infinities_in_the_slope_gradient(dtype):
    dy = np.ones(2, dtype)
    assert oa.prelu_backward(dy, np.array([-1, inf], dtype), 0.5)[1] == -1
    assert oa.prelu_backward(dy, np.array([-1, -inf], dtype), 0.5)[1] == -inf


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("alpha", [0.75, 1.5, 0.1])
def test_16_bit_products_round_ties_to_even(dtype, alpha):
    x = np.arange(0x8000, 0x10000, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        x = x[~np.isnan(x)]
        expected = (x.astype(np.float32) * np.float32(alpha)).astype(dtype)
    assert oa.leaky_relu(x, alpha).tobytes() == expected.tobytes()


def test_a_quantised_tie_gets_the_same_code_at_every_length():
    codes = np.array([123, 113, 103, 93], np.uint8)  # 0.1·x falls halfway between two codes
    expected = oa.reference.quantized("leaky_relu", codes, 1, 128, 1, 128, alpha=0.1)
    for length in range(1, 140):
        assert np.array_equal(
            oa.quantized("leaky_relu", np.resize(codes, length), 1, 128, 1, 128), np.resize(expected, length)
        )


@pytest.mark.parametrize("entry", entries(dtypes=("int8", "uint8")), ids=lambda entry: entry.name)
def test_all_256_codes_in_every_channel_at_random_scales(entry):
    random, lowest = np.random.default_rng(1), np.iinfo(entry.dtype).min
    codes = np.arange(256, dtype=np.uint8).view(entry.dtype)
    for trial in range(40):
        x = np.broadcast_to(codes[:, None], (256, 19)).copy("CF"[trial % 2])
        tensors = {name: np.roll(x, 7 * at, axis=0) for at, name in enumerate(entry.signature.elements)}
        tensors |= {name: random.normal(0, 1, 19).astype("f4") for name in entry.signature.broadcasts}
        params = dict(zip(entry.signature.scalars, (1.3, 0.9), strict=False))
        for name in (*entry.signature.elements, "y"):
            params[f"{name}_scale"] = np.exp(random.uniform(-6, 0))
            params[f"{name}_zero_point"] = random.integers(lowest, lowest + 256)
        assert judge(entry, tensors, params, call(entry, tensors, params)).ok


def test_the_opset_6_cases(test_data):
    folders = sorted(test_data.glob("onnx-opset6-cases/*/test_*"))
    assert folders
    for folder in folders:
        x, y = (
            onnx.numpy_helper.to_array(onnx.load_tensor(next(folder.rglob(f"{side}_0.pb"))))
            for side in ("input", "output")
        )
        session = oa.InferenceSession(folder / "model.onnx")
        np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: x})[0], y, rtol=1e-5, atol=3e-7)
        assert oa.validate(folder / "model.onnx", inputs=folder).ok, folder
