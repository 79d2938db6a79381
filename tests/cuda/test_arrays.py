"""The public functions on a stand-in for CuPy that has two devices."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import onnx_act as oa
from emulated_gpu import EmulatedDevice, plugged_in
from helpers import normal
from onnx_act.arrays import strides
from onnx_act.cuda import use_bundle

current_devices = [0]


class Device(SimpleNamespace):
    def __enter__(self):
        current_devices.append(self.id)

    def __exit__(self, *error):
        current_devices.pop()


def on_own_device(method):
    def checked(array, *arguments, **options):
        assert current_devices[-1] == array.device.id, f"{method.__name__} ran on another device"
        return method(array, *arguments, **options)

    return checked


class Array(np.ndarray):
    """All of them are on the second device, which is not the current one."""

    device = Device(id=1)
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data, device_id=self.device.id))
    __setitem__, astype, sum = map(on_own_device, (np.ndarray.__setitem__, np.ndarray.astype, np.ndarray.sum))

    def __new__(cls, shape, dtype, memptr=None, strides=None):
        assert current_devices[-1] == cls.device.id, "allocated on another device"
        return super().__new__(cls, shape, dtype, strides=strides)


@pytest.fixture
def gpu(emulator, bundle, monkeypatch):
    cupy = ModuleType("cupy")
    cupy.ndarray = cupy.empty = Array
    cupy.shares_memory = np.shares_memory
    cupy.broadcast_to = lambda array, shape: np.broadcast_to(array, shape, subok=True)
    cupy.cuda = SimpleNamespace(alloc=lambda size: None, get_current_stream=lambda device: SimpleNamespace(ptr=0))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with plugged_in(EmulatedDevice(emulator), bundle) as device:
        yield device
    sys.modules.pop("onnx_act.arrays.cupy_arrays", None)


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def assert_prelu_backward(x, slope):
    results = oa.prelu_backward(x.view(Array), x.view(Array), slope.view(Array))
    for actual, wanted, source in zip(results, oa.reference.prelu_backward(x, x, slope), (x, slope), strict=True):
        assert (type(actual), actual.dtype, actual.shape) == (Array, source.dtype, source.shape)
        np.testing.assert_allclose(np.asarray(actual), wanted, rtol=2 * np.finfo(x.dtype).eps)


def test_copies_sums_and_allocations_happen_on_the_arrays_device(gpu):
    assert_prelu_backward(normal(4, 6, 5, 7)[:, :, ::2], normal(6, 1, 7))
    x, out = normal(6, 8), normal(6, 8)[:, ::2]
    oa.leaky_relu(x[:, ::2].view(Array), 0.5, out=out.view(Array))
    np.testing.assert_array_equal(out, oa.reference.leaky_relu(x[:, ::2], 0.5))


@pytest.mark.parametrize("layout", [np.asarray, channels_last, np.asfortranarray])
@pytest.mark.parametrize("slope_shape", [(6, 1, 1), (7,), (1,)])
@pytest.mark.parametrize("types", [("float32", "float32"), ("float16", "float16"), ("float16", "float32")])
def test_dense_arrays_take_the_short_way(gpu, layout, slope_shape, types, monkeypatch):
    x, slope = layout(normal(4, 6, 5, 7).astype(types[0])), normal(*slope_shape).astype(types[1])
    assert_prelu_backward(x, slope)
    monkeypatch.delattr(strides, "run")
    assert_prelu_backward(x, slope)


def test_the_short_way_makes_the_checks_of_the_long_one(gpu):
    memory = normal(20).view(Array)
    for _ in range(2):
        oa.leaky_relu(memory[:10], out=memory[10:])
    with pytest.raises(oa.InputError, match="out partly overlaps x"):
        oa.leaky_relu(memory[:10], out=memory[9:19])
    with pytest.raises(TypeError, match="real numbers"):
        oa.leaky_relu(memory[:10], "steep", out=memory[10:])
    with pytest.raises(TypeError, match="out must be a CuPy array"):
        oa.leaky_relu(memory[:10], out=normal(10))


def test_a_slope_that_lies_in_the_output_is_read_first(gpu):
    for _ in range(2):
        x = np.full(5000, -2, np.float32).view(Array)
        assert set(oa.prelu(x, x[:1], out=x).tolist()) == {4}


def test_the_short_way_follows_a_change_of_bundle(gpu, tmp_path):
    x = normal(3).view(Array)
    for _ in range(2):
        oa.elu(x)
    use_bundle(tmp_path)
    with pytest.raises(oa.InputError, match="is not a bundle"):
        oa.elu(x)
