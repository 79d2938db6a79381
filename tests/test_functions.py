"""Shapes, strides, errors, threads and fork."""

import doctest
import importlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import onnx_act as oa
from helpers import normal
from onnx_act.definitions.catalogue import entries
from onnx_act.validation.accuracy import judge
from onnx_act.validation.suite import call
from onnx_act_kernels.dtypes import FLOAT_TYPES


@st.composite
def views(draw, shape, dtype):
    """Permuted, stepped or reversed."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    base = normal(*(shape[axis] * abs(steps[axis]) for axis in order), seed=draw(st.integers(0, 9)))
    return (
        np.asarray(base).astype(dtype).transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    )


@pytest.mark.parametrize("name", ["prelu", "selu", "swiglu"])
@given(data=st.data(), shape=arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=5))
def test_any_shape_strides_and_broadcast(name, data, shape):
    entry = data.draw(st.sampled_from(entries([name], dtypes=FLOAT_TYPES)))
    tensors = {role: data.draw(views(shape, entry.dtype)) for role in entry.signature.elements}
    if entry.signature.broadcasts:
        slope_shape = [data.draw(st.sampled_from([1, size])) for size in shape][data.draw(st.integers(0, len(shape))) :]
        tensors["slope"] = data.draw(views(slope_shape, entry.dtype))
    before = {role: tensor.copy() for role, tensor in tensors.items()}
    out = data.draw(
        st.sampled_from(
            [None, tensors["x"], tensors.get("dy"), tensors.get("value"), data.draw(views(shape, entry.dtype))]
        )
    )
    outputs = call(entry, tensors, dict(entry.activation.defaults), out)
    assert judge(entry, before, entry.activation.defaults, outputs).ok
    assert out is None or outputs[0] is out
    assert all(tensor is out or np.array_equal(tensor, before[role]) for role, tensor in tensors.items())


def test_unusual_but_valid_arrays():
    x = normal(40)
    misaligned = np.zeros(161, np.uint8)[1:].view(np.float32)
    misaligned[:] = x
    for variant in (misaligned, x.astype(">f4"), np.frombuffer(x.tobytes(), "f4"), np.ma.array(x)):
        assert np.array_equal(oa.elu(variant), oa.elu(x))
    assert oa.elu(x, out=misaligned).tobytes() == oa.elu(x).tobytes()
    assert oa.leaky_relu(-2.0, 0.5) == -1
    assert oa.relu(np.broadcast_to(np.float32(3), (2, 5))).sum() == 30
    pair = np.stack([x, x], 1)
    assert np.array_equal(oa.relu(pair[:, 0], out=pair[:, 1]), np.maximum(x, 0))
    assert oa.relu(np.asfortranarray(normal(3, 4))).flags.f_contiguous


def test_the_slope_may_be_the_output():
    x = np.float32([-2, -3, 4] * 20)
    assert oa.prelu(x, x, out=x)[:3].tolist() == [4, 9, 4]


@pytest.mark.parametrize(
    ("call_", "error", "message"),
    [
        (lambda x, out: oa.relu(x.astype(int), out=out), TypeError, "relu takes arrays of float32.*not int64"),
        (lambda x, out: oa.relu("text"), TypeError, "relu takes arrays"),
        (lambda x, out: oa.elu(x, "1", out=out), TypeError, "real numbers"),
        (lambda x, out: oa.elu(x, None, out=out), TypeError, "real numbers"),
        (lambda x, out: oa.elu(x, np.ones(3), out=out), TypeError, "real numbers"),
        (lambda x, out: oa.elu(x.astype("f2"), out=out), TypeError, "out is float32, but x is float16"),
        (lambda x, out: oa.elu(x[0], out=out), ValueError, r"out has shape \(2, 3\), but x has \(3,\)"),
        (lambda x, out: oa.elu(x, out=[0] * 6), TypeError, "out must be a NumPy array"),
        (lambda x, out: oa.elu(x, out=np.broadcast_to(out, out.shape)), ValueError, "read-only"),
        (
            lambda x, out: oa.elu(x, out=np.lib.stride_tricks.as_strided(out, strides=(0, 4))),
            ValueError,
            "overlap each other",
        ),
        (lambda x, out: oa.elu(out.ravel()[1:], out=out.ravel()[:-1]), ValueError, "partly overlaps x"),
        (lambda x, out: oa.elu_backward(out[::-1], x, out=out), ValueError, "partly overlaps dy"),
        (lambda x, out: oa.elu_backward(x[0], x, out=out), ValueError, "dy has shape"),
        (lambda x, out: oa.elu_backward(None, x, out=out), TypeError, "dy is object"),
        (lambda x, out: oa.prelu(x, [1, 2], out=out), ValueError, r"shape \(2,\) does not broadcast.*\(2, 1\)"),
        (lambda x, out: oa.prelu(x, np.ones((4, 2, 3)), out=out), ValueError, "does not broadcast"),
        (lambda x, out: oa.prelu(x, [1, 2], axis=2, out=out), ValueError, "axis 2 is out of range"),
        (lambda x, out: oa.prelu(x, x, axis=0, out=out), ValueError, "one-dimensional"),
        (lambda x, out: oa.prelu(x, None, out=out), TypeError, "slope must hold real numbers"),
        (lambda x, out: oa.forward("swoosh", x), ValueError, "unknown activation"),
        (lambda x, out: oa.forward("relu", x, alpha=1), ValueError, "relu has no parameter alpha"),
        (lambda x, out: oa.quantized("relu", x.astype("u1"), 1, -3, 1, 0), ValueError, "zero points"),
        (lambda x, out: oa.set_num_threads(0), ValueError, "thread count"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(call_, error, message):
    x, out = normal(2, 3), np.full((2, 3), -7, np.float32)
    oa.elu(x), oa.prelu(x, 1), oa.elu_backward(x, x)  # so that the short way is open too
    with pytest.raises(error, match=message) as raised:
        call_(x, out)
    assert isinstance(raised.value, oa.InputError)
    assert (out == -7).all()


def test_calls_from_several_threads():
    inputs = [normal(400_000, seed=seed) for seed in range(4)]
    expected = [oa.elu(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda at: np.array_equal(oa.elu(inputs[at % 4]), expected[at % 4]), range(200)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_its_own_workers():
    import signal

    x = normal(1_000_000)
    expected = oa.elu(x)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(0 if all(np.array_equal(oa.elu(x), expected) for _ in range(5)) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("module", ["arrays.functions", "models.exporting", "testing"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"onnx_act.{module}"))
    assert attempted
    assert not failed
