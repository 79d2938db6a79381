"""InferenceSession behaves as ONNX Runtime's does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_act as oa
from helpers import conv_net, final_graph, model, normal, run, saved
from onnx_act.ort import runtime

FEED = {"x": normal(2, 3, 8, 8)}


def assert_runs_conv_net(session):
    np.testing.assert_allclose(session.run(None, FEED)[0], run(conv_net(), FEED)[0], rtol=1e-5, atol=1e-5)


def test_path_bytes_or_proto_with_names_and_metadata_kept(tmp_path):
    net = conv_net()
    net.producer_name, net.doc_string, net.model_version = "maker", "a net", 7
    onnx.helper.set_model_props(net, {"labels": "cat,dog"})
    path, before = saved(net, tmp_path / "modèle final.onnx"), net.SerializeToString()

    def described(session):
        meta, values = session.get_modelmeta(), (*session.get_inputs(), *session.get_outputs())
        return (
            meta.producer_name,
            meta.description,
            meta.version,
            meta.graph_name,
            meta.custom_metadata_map,
            list(map(str, values)),
        )

    for source in (path, str(path), before, net, oa.optimize(net)):
        session = oa.InferenceSession(source, providers=["CPUExecutionProvider"])
        assert isinstance(session, ort.InferenceSession)
        assert described(session) == described(ort.InferenceSession(path))
        assert_runs_conv_net(session)
    assert net.SerializeToString() == before


def test_io_binding_and_set_providers():
    session = oa.InferenceSession(conv_net())
    session.set_providers(["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert session.replaced == 1
    assert np.array_equal(binding.copy_outputs_to_cpu()[0], session.run(["y"], FEED)[0])


def test_the_callers_options_are_honoured_put_back_and_can_be_shared(tmp_path, capfd):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 2, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_free_dimension_override_by_name("N", 2)
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda _: oa.InferenceSession(conv_net(), options), range(8)))
        list(pool.map(assert_runs_conv_net, sessions * 4))
    assert sessions[0].get_inputs()[0].shape == [2, 3, 8, 8]
    settings = options.intra_op_num_threads, options.graph_optimization_level.name, options.optimized_model_filepath
    assert settings == (2, "ORT_ENABLE_EXTENDED", "")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    oa.InferenceSession(conv_net(), options)
    assert_runs_conv_net(ort.InferenceSession(tmp_path / "optimised.onnx"))
    assert "W:onnxruntime" not in capfd.readouterr().err


def test_weights_that_the_options_hold_in_memory(tmp_path):
    net, options = conv_net(), ort.SessionOptions()
    weights = {
        tensor.name: ort.OrtValue.ortvalue_from_numpy(onnx.numpy_helper.to_array(tensor))
        for tensor in net.graph.initializer
    }
    path = saved(net, tmp_path / "net.onnx", save_as_external_data=True, location="gone", size_threshold=0)
    options.add_external_initializers(list(weights), list(weights.values()))
    with pytest.warns(RuntimeWarning, match="weights in the session options"):
        assert_runs_conv_net(oa.InferenceSession(path, options))
    (tmp_path / "gone").unlink()
    with pytest.warns(RuntimeWarning, match="gone, which is missing"):
        assert_runs_conv_net(oa.InferenceSession(path, options))


@pytest.mark.parametrize("activation", ["Relu(a)", "LeakyRelu(a)", "PRelu(a, half)"])
def test_what_onnx_runtime_fuses_is_left_to_it(activation):
    net = conv_net(activation, half=0.5)
    assert oa.InferenceSession(net).replaced == 0
    assert {node.domain for node in oa.optimize(net).graph.node} == {""}


def test_a_model_for_another_provider_is_left_alone(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", runtime.CPU])
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        assert oa.InferenceSession(conv_net(), providers=["CUDAExecutionProvider", runtime.CPU]).replaced == 0
    assert oa.InferenceSession(conv_net(), providers=[runtime.CPU, "CUDAExecutionProvider"]).replaced == 1


def test_the_blocked_layout_is_kept_and_a_residual_add_is_fused(monkeypatch):
    text = """g (float[N, 16, 8, 8] x) => (float[N, 16, 1, 1] y) {
        a = Conv(x, w) b = PRelu(a, k) c = BatchNormalization(b, v, v, v, v) d = Conv<pads = [1, 1, 1, 1]>(c, w3)
        e = Add(d, b) f = Selu(e) y = GlobalAveragePool(f) }"""
    final = final_graph(
        model(text, w=normal(16, 16, 1, 1), w3=normal(16, 16, 3, 3), k=normal(16, 1, 1), v=np.ones(16, "f4")),
        monkeypatch,
    )
    if "ReorderOutput" not in final:
        pytest.skip("ONNX Runtime has no blocked layout on this processor")
    assert final == [
        "ReorderInput",
        "Conv",
        "prelu_f32",
        "fused_region_f32",
        "Conv",
        "selu_f32",
        "GlobalAveragePool",
        "ReorderOutput",
    ]


def test_a_lone_float16_activation_uses_the_float16_kernel(monkeypatch):
    assert final_graph(oa.export("elu", dtype="float16"), monkeypatch) == ["elu_f16"]


def test_large_weights_in_memory_go_through_a_side_file(monkeypatch, tmp_path):
    from onnx_act.models import loading

    monkeypatch.setattr(loading, "INLINE_BYTES", 10)
    net = conv_net(channels=64)
    np.testing.assert_allclose(oa.InferenceSession(net).run(None, FEED)[0], run(net, FEED)[0], rtol=1e-4, atol=1e-4)
    assert loading.open_model(net).external_tensors()
    assert not loading.Model(oa.optimize(net)).external_tensors()


def test_odd_channel_counts_join_the_blocked_layout_and_keep_infinities(monkeypatch):
    text = """g (float[N, 16, H, W] x) => (float[N, 16, H, W] y) {
        a = Conv(x, up, v) b = PRelu(a, k) c = Conv<group = 13, pads = [1, 1, 1, 1]>(b, depthwise)
        d = BatchNormalization(c, v, v, v, v) e = PRelu(d, k) f = Conv(e, down)
        skip = Conv(x, same) g = Add(f, skip) y = Elu(g) }"""
    shapes = {
        "up": (13, 16, 1, 1),
        "v": (13,),
        "k": (13, 1, 1),
        "depthwise": (13, 1, 3, 3),
        "down": (16, 13, 1, 1),
        "same": (16, 16, 1, 1),
    }
    net, x = model(text, **{name: abs(normal(*shape)) + 0.1 for name, shape in shapes.items()}), normal(2, 16, 6, 5)
    x[0, 3, 0, 0] = np.inf
    actual, expected = oa.InferenceSession(net).run(None, {"x": x})[0], run(net, {"x": x})[0]
    assert np.isinf(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)
    if "ReorderOutput" in (final := final_graph(net, monkeypatch)):
        assert [op for op in final if op != "Conv"] == [
            "ReorderInput",
            "prelu_f32",
            "prelu_f32",
            "elu_f32",
            "ReorderOutput",
        ]


def test_selu_after_a_fully_connected_layer_is_not_left_inside_it(monkeypatch):
    net = model("g (float[N, 8] x) => (float[N, 8] y) { a = Gemm(x, w) y = Selu(a) }", w=normal(8, 8))
    assert final_graph(net, monkeypatch) == ["Gemm", "selu_f32"]


@pytest.mark.parametrize("activation", ["PRelu(a, slope)", "Elu(a)"])
def test_an_infinity_does_not_come_back_from_the_padding_as_nan(activation):
    positive = {"w1": abs(normal(20, 3, 3, 3)), "w2": abs(normal(4, 20, 1, 1))}
    net, x = conv_net(activation, 20, **positive), normal(2, 3, 8, 8)
    x[1, 0, 4, 4] = np.inf
    expected = run(net, {"x": x})[0]
    assert np.isinf(expected).any()
    np.testing.assert_allclose(oa.InferenceSession(net).run(None, {"x": x})[0], expected, rtol=1e-4, atol=1e-4)


def test_options_serve_models_that_need_different_kernels():
    options, feed = runtime.options(1), {"x": normal(2, 8)}
    for activation in ("Selu", "Elu", "Softplus"):
        net = model(f"g (float[N, 8] x) => (float[N, 8] y) {{ a = Gemm(x, w) y = {activation}(a) }}", w=normal(8, 8))
        for source in (net, oa.optimize(net)):
            session = oa.InferenceSession(source, options)
            assert session.replaced == 1
            np.testing.assert_allclose(session.run(None, feed)[0], run(net, feed)[0], atol=1e-5)
