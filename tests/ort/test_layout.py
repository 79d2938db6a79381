"""The session keeps ONNX Runtime's blocked layout from the first convolution to the last."""

import numpy as np
import pytest

import onnx_act as oa
from helpers import assert_same, final_graph, model, normal, run
from onnx_act.ort import runtime
from onnx_act.ort.unblocking import block_size

pytestmark = pytest.mark.skipif(block_size() == 1, reason="ONNX Runtime has no blocked layout on this processor")
NEAREST = 'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
KEPT = {
    "gate": "p = GlobalAveragePool(a) q = Conv(p, w2) s = HardSigmoid(q) b = Mul(a, s)",
    "ReduceMean": "p = ReduceMean<axes = [2, 3]>(a) q = Conv(p, w2) s = Sigmoid(q) b = Mul(s, a)",
    "MaxPool": "b = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a)",
    "AveragePool": "b = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)",
    "Resize": f'b = Resize<{NEAREST}>(a, "", twice)',
    "Split and Concat": "p, q = Split<axis = 1>(a) e = Elu(q) b = Concat<axis = 1>(e, p)",
    "Slice": "p = Slice(a, start, end, axis) b = Concat<axis = 1>(p, p)",
    "idle Reshape": "s = Shape(a) b = Reshape(a, s)",
}
LEFT = {
    "ReduceMean over channels": "p = ReduceMean<axes = [1]>(a) b = Mul(a, p)",
    "linear Resize": 'b = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(a, "", twice)',
    "Resize that rounds": 'b = Resize<coordinate_transformation_mode = "asymmetric">(a, "", thrice)',
    "Split inside a block": "p, q = Split<axis = 1>(a, uneven) b = Concat<axis = 1>(q, p)",
    "Concat of rows": "e = Elu(a) b = Concat<axis = 2>(a, e)",
    "pool that rounds up": "b = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(a)",
}


def between_convolutions(body, dims="2, 32, 10, 12"):
    constants = {f"w{at}": normal(32, 32, 1, 1, seed=at, scale=0.2) for at in (1, 2, 3)}
    constants |= {"twice": [1.0, 1.0, 2.0, 2.0], "thrice": [1.0, 1.0, 3.0, 3.0], "uneven": [12, 20]}
    constants |= {"start": [16], "end": [32], "axis": [1]}
    text = f"g (float[{dims}] x) => (float[] y) {{ c = Conv(x, w1) a = Elu(c) {body} y = Conv(b, w3) }}"
    return model(text, **{name: value for name, value in constants.items() if name in text})


@pytest.mark.parametrize("dims", ["2, 32, 10, 12", "N, 32, H, W"])
@pytest.mark.parametrize("case", KEPT)
def test_the_layout_is_entered_once_and_left_once(case, dims, monkeypatch):
    net = between_convolutions(KEPT[case], dims)
    final = final_graph(net, monkeypatch)
    assert [op for op in final if op.startswith("Reorder")] == ["ReorderInput", "ReorderOutput"]
    assert_same(net, {"x": normal(2, 32, 10, 12)})


@pytest.mark.parametrize("case", LEFT)
def test_what_the_layout_cannot_hold_keeps_its_meaning(case):
    assert_same(between_convolutions(LEFT[case]), {"x": normal(2, 32, 10, 12)})


def joining_net(widths):
    """Each branch is a convolution, and the first is also pooled. Their sizes differ if those of x and z do."""
    branches = " ".join(f"c{at} = Conv({'z' if at else 'x'}, w{at})" for at in range(len(widths)))
    joined = ", ".join(["pooled", *(f"c{at}" for at in range(1, len(widths)))])
    text = f"""g (float[N, 16, H, W] x, float[N, 16, P, Q] z) => (float[] y) {{ {branches}
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c0) b = Concat<axis = 1>({joined})
        c = Conv(b, last) y = Elu(c) }}"""
    weights = {f"w{at}": abs(normal(width, 16, 1, 1, seed=at)) for at, width in enumerate(widths)}
    return model(text, last=abs(normal(16, sum(widths), 1, 1)), **weights)


@pytest.mark.parametrize("widths", [(20, 28), (12, 4, 20), (4, 32, 8, 24), (28, 12)])
@pytest.mark.parametrize("size", [(1, 1), (7, 5), (40, 33)])
def test_a_concat_inside_blocks_stays_in_the_layout(widths, size, monkeypatch):
    final = final_graph(joining_net(widths), monkeypatch)
    assert (final.count("BlockedConcat"), final.count("ReorderOutput")) == (1, 1)
    feed = {"x": normal(2, 16, *size), "z": normal(2, 16, *size, seed=1)}
    feed["x"][1, 3, 0, 0] = feed["z"][0, 5, -1, -1] = np.inf  # these put NaN in the padding of a block
    assert not np.isnan(run(joining_net(widths), feed)[0]).any()
    assert_same(joining_net(widths), feed)


def test_a_concat_of_unequal_images_is_refused():
    with pytest.raises(Exception, match="an input of Concat of shape"):
        oa.InferenceSession(joining_net((20, 28))).run(None, {"x": normal(1, 16, 4, 4), "z": normal(1, 16, 4, 5)})


@pytest.mark.parametrize("widths", [(18, 30), (4,) * 17])
def test_other_concats_keep_their_meaning(widths):
    assert_same(joining_net(widths), {"x": normal(2, 16, 3, 5), "z": normal(2, 16, 3, 5, seed=1)})


def test_without_the_layout_a_region_is_still_one_kernel():
    net, feed = between_convolutions(KEPT["gate"]), {"x": normal(2, 32, 10, 12)}
    session = oa.InferenceSession(net, disabled_optimizers=["NchwcTransformer"])
    assert session.replaced == 1
    np.testing.assert_allclose(session.run(None, feed)[0], run(net, feed)[0], atol=1e-5)


def audio_net(opset):
    text = """g (float[N, 32, T] x) => (float[] y, float[] b) {
        a = Conv<pads = [4, 2], dilations = [3]>(x, w1, bias) b = PRelu(a, slope) c = Conv<strides = [2]>(b, w2)
        d = BatchNormalization(c, bias, bias, bias, variance) e = Elu(d) y = Conv<group = 32>(e, depthwise) }"""
    shapes = {"w1": (32, 32, 3), "w2": (32, 32, 1), "depthwise": (32, 1, 5), "bias": (32,), "slope": (32, 1)}
    constants = {name: normal(*shape, scale=0.2) for name, shape in shapes.items()}
    return model(text, opset, variance=np.ones(32, "f4"), **constants)


@pytest.mark.parametrize("opset", [11, 17])
def test_one_dimensional_convolutions_are_lifted_into_the_layout(opset, monkeypatch):
    final = final_graph(audio_net(opset), monkeypatch)
    assert (final.count("ReorderInput"), final.count("ReorderOutput")) == (1, 2)
    assert_same(audio_net(opset), {"x": normal(2, 32, 50)}, replaced=2)
    assert [value.shape for value in oa.InferenceSession(audio_net(opset)).get_outputs()] == [
        value.shape for value in runtime.StockSession(audio_net(opset).SerializeToString()).get_outputs()
    ]


def test_a_convolution_that_threads_could_not_share_in_the_layout_is_not_lifted(monkeypatch):
    assert final_graph(audio_net(17), monkeypatch, threads=8).count("Unsqueeze") == 1  # only the depthwise one
