"""`optimize` folds the scales and shifts around an activation into weights, where that is exact."""

import numpy as np
import pytest

import onnx_act as oa
from helpers import assert_same, model, normal, op_types

pytestmark = pytest.mark.usefixtures("catalogue_kernels_only")
FEED = {"x": normal(2, 8, 6, 6)}
CONSTANTS = {
    "w": normal(8, 8, 1, 1), "point": normal(8, 8, 1, 1, seed=1), "grouped": normal(4, 4, 3, 3), "bias": normal(8),
    "scale": [-1.5], "shift": [0.7], "per_channel": normal(8, 1, 1, seed=2), "per_column": normal(6), "huge": [3e38],
}  # fmt: skip
SCALE_AND_SHIFT = "s = Mul(h, per_channel) b = Add(s, shift)"


def net(before="a = Identity(c)", after="b = Identity(h)", last="Conv(b, point)", outputs="float[] y"):
    text = f"g (float[N, 8, H, W] x) => ({outputs}) {{ c = Conv(x, w) {before} h = HardSwish(a) {after} y = {last} }}"
    return model(text, **{name: value for name, value in CONSTANTS.items() if name in text})


def written(proto):
    assert_same(proto, FEED)
    return [op for op in op_types(oa.optimize(proto, "standard")) if op != "Identity"]


@pytest.mark.parametrize(
    "before", ["m = Mul(scale, c) a = Add(m, shift)", "m = Sub(shift, c) a = Div(m, per_channel)", "a = Sub(c, shift)"]
)
def test_into_the_convolution_before(before):
    assert written(net(before)) == ["Conv", "HardSwish", "Conv"]


@pytest.mark.parametrize("last", ["Conv(b, point, bias)", "Conv<group = 2, strides = [2, 1]>(b, grouped)"])
def test_into_the_convolution_after(last):
    assert written(net(after=SCALE_AND_SHIFT, last=last)) == ["Conv", "HardSwish", "Conv"]


@pytest.mark.parametrize("padding", ["pads = [0, 1, 0, 0]", 'auto_pad = "SAME_UPPER"'])
def test_zero_padding_takes_a_scale_but_no_shift(padding):
    last = f"Conv<group = 2, {padding}>(b, grouped)"
    assert written(net(after="b = Mul(h, scale)", last=last)) == ["Conv", "HardSwish", "Conv"]
    assert written(net(after=SCALE_AND_SHIFT, last=last)) == ["Conv", "HardSwish", "BatchNormalization", "Conv"]


@pytest.mark.parametrize(
    "settings",
    [
        {"before": "a = Mul(c, per_column)"},
        {"before": "e = Mul(c, c) a = Div(scale, e)"},
        {"before": "a = Mul(c, scale)", "outputs": "float[] y, float[] c"},
        {"after": "b = Mul(h, scale)", "outputs": "float[] y, float[] b"},
        {"after": "b = Mul(h, scale)", "last": "Conv(b, w)"},
    ],
)
def test_what_cannot_be_folded_stays(settings):
    assert "Mul" in written(net(**settings))


def test_weights_never_overflow():
    assert "Mul" in op_types(oa.optimize(net(after="b = Mul(h, huge)"), "standard"))


def test_odd_channel_counts_are_padded_in_a_file_too():
    text = """g (float[N, 8, H, W] x) => (float[] y) { a = Conv(x, up) b = PRelu(a, slope)
        c = Conv<group = 13>(b, depthwise) s = Sigmoid(c) d = Mul(c, s) y = Conv(d, down) }"""
    shapes = {"up": (13, 8, 1, 1), "slope": (13, 1, 1), "depthwise": (13, 1, 3, 3), "down": (8, 13, 1, 1)}
    proto = model(text, **{name: normal(*shape) for name, shape in shapes.items()})
    assert_same(proto, FEED)
    for form in ("standard", "custom"):
        sizes = np.concatenate([tensor.dims for tensor in oa.optimize(proto, form).graph.initializer])
        assert 16 in sizes
        assert 13 not in sizes
