"""The session leaves a large model's weights in its file while it rewrites the graph."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_act as oa
from helpers import model, normal, run, saved
from onnx_act.models import loading, skimming
from onnx_act.ort import runtime

FEED = {"x": normal(1, 128, 4, 4)}


def large_net():
    text = """g (float[1, 128, 4, 4] x) => (float[1, 1024] y) {
        a = Conv(x, w) f = Flatten(a) m = MatMul(f, dense) y = Selu(m) }"""
    net = model(text, dense=normal(512, 1024, scale=0.05))
    weights = onnx.numpy_helper.from_array(normal(32, 128, 1, 1, scale=0.1))
    net.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weights))
    return net


def test_skimming_loses_nothing(tmp_path):
    net = large_net()
    skimmed = loading.open_without_weights(str(saved(net, tmp_path / "net.onnx")))
    assert len(skimmed.external_tensors()) == 2
    assert skimmed.proto.ByteSize() < 1000
    assert skimmed.self_contained() == net


@pytest.mark.parametrize("with_options", [False, True])
def test_by_path_link_or_bytes_with_no_log_line(with_options, tmp_path, capfd):
    path = saved(large_net(), tmp_path / "modèle.onnx")
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links" / "net.onnx").symlink_to(path)
    sessions = [
        oa.InferenceSession(source, runtime.options(1) if with_options else None)
        for source in (path, link, path.read_bytes())
    ]
    path.write_bytes(b"")  # as in stock, a session no longer needs the file
    for session in sessions:
        assert session.replaced == 1
        np.testing.assert_allclose(session.run(None, FEED)[0], run(large_net(), FEED)[0], atol=1e-5)
    assert "W:onnxruntime" not in capfd.readouterr().err


def test_a_model_that_must_be_edited_for_another_provider(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", runtime.CPU])
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = oa.InferenceSession(oa.optimize(large_net()), providers=["CUDAExecutionProvider", runtime.CPU])
    np.testing.assert_allclose(session.run(None, FEED)[0], run(large_net(), FEED)[0], atol=1e-5)


@pytest.mark.parametrize("length", [1, 30, 20_000, 2_100_000, -1])
def test_a_damaged_file_is_never_mended(length):
    content = large_net().SerializeToString()[:length]
    assert skimming.without_weights(memoryview(content), "net.onnx") == content


def test_a_large_file_that_is_cut_short_gets_the_usual_error(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(large_net().SerializeToString()[:-9000])
    with pytest.raises(oa.InputError, match="cut short"):
        oa.InferenceSession(path)
