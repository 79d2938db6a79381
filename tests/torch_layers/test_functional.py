import numpy as np
import pytest

import onnx_act as oa
from onnx_act.definitions.catalogue import find

torch = pytest.importorskip("torch")
F = torch.nn.functional
from onnx_act.torch import functional as ours  # noqa: E402
from onnx_act.torch import gpus, operators  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
# Name, and the arguments after x. PReLU's is the number of channels that its weight has.
CALLS = [
    ("relu", ()),
    ("leaky_relu", (0.25,)),
    ("leaky_relu", (-2.0,)),
    ("prelu", 1),
    ("prelu", 3),
    ("elu", (0.5,)),
    ("selu", ()),
]
LAYOUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, :, ::2],
    "transposed": lambda x: x.transpose(0, 3),
}
each_call = pytest.mark.parametrize(("name", "extra"), CALLS)
each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def our_kernels_on_small_gpu_tensors(monkeypatch):
    monkeypatch.setattr(gpus, "FEWEST_ELEMENTS", 0)


def inputs(extra, dtype=torch.float64, device="cpu", shape=(2, 3, 5, 7)):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=dtype, device=device)
    x = (x + 0.05 * x.sign()).requires_grad_()
    return (
        (x, torch.randn(extra, dtype=dtype, device=device, requires_grad=True))
        if isinstance(extra, int)
        else (x, *extra)
    )


def results(function, arguments, dy=None):
    y = function(*arguments)
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    return y, *torch.autograd.grad(y, tensors, torch.cos(y.detach()).contiguous() if dy is None else dy)


@each_device
@each_call
def test_first_and_second_derivatives(name, extra, device):
    arguments = inputs(extra, device=device, shape=(2, 3, 3))
    assert torch.autograd.gradcheck(getattr(ours, name), arguments, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(getattr(ours, name), arguments)


@each_device
@each_call
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_matches_pytorch_also_at_zero(name, extra, layout, dtype, device):
    x, *rest = inputs(extra, dtype, device)
    x = LAYOUTS[layout](x.detach().masked_fill(x.abs() < 0.3, 0)).requires_grad_()
    dy = torch.randint(-2, 3, x.shape).to(x)
    actual, expected = (results(getattr(module, name), (x, *rest), dy) for module in (ours, F))
    torch.testing.assert_close(actual[:2], expected[:2])
    torch.testing.assert_close(actual[2:], expected[2:], rtol=0.03 if dtype.itemsize == 2 else 1e-5, atol=1e-5)
    assert actual[0].stride() == expected[0].stride()


@each_device
@pytest.mark.parametrize(("name", "extra"), [call for call in CALLS if call[0] != "prelu"])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[..., ::2]])
def test_in_place_on_a_tensor_or_a_view_of_one(name, extra, part, device):
    def in_place(x):
        y = x * 1
        view = y[part]
        assert getattr(ours, name)(view, *extra, inplace=True) is view
        return y

    x = inputs(extra, device=device, shape=(2, 3))[0]
    torch.testing.assert_close(in_place(x)[part], getattr(F, name)(x, *extra)[part])
    assert torch.autograd.gradcheck(in_place, x)
    assert torch.autograd.gradgradcheck(in_place, x)


def test_int8_tensors_take_negative_zero_points_and_uint8_ones_do_not():
    codes = torch.tensor([-50, 3], dtype=torch.int8)
    assert oa.quantized("relu", codes, 1.0, -7, 1.0, -60).tolist() == [-60, -50]
    with pytest.raises(oa.InputError, match="zero points"):
        oa.quantized("relu", codes.to(torch.uint8), 1.0, -7, 1.0, 0)


def test_in_place_elu_keeps_the_gradient_where_its_output_has_saturated():
    x = torch.tensor([-20.0], requires_grad=True)
    ours.elu(x * 1, inplace=True).backward()
    assert x.grad.item() == pytest.approx(2.0611537e-9, rel=1e-6, abs=0)


def test_in_place_on_a_leaf_is_refused_before_it_is_overwritten():
    x = torch.tensor([-1.0], requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        ours.elu(x, inplace=True)
    assert x.item() == -1


@pytest.mark.parametrize("overwrite", [lambda t: ours.elu(t, inplace=True), lambda t: oa.relu(t, out=t)])
def test_overwriting_a_saved_tensor_is_noticed(overwrite):
    saved = torch.randn(4, requires_grad=True).exp()
    with torch.no_grad():
        overwrite(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@each_call
@pytest.mark.parametrize("layout", ["dense", "channels last", "strided"])
def test_opcheck(name, extra, layout):
    x, *rest = inputs(extra, torch.float32)
    x = LAYOUTS[layout](x.detach()).requires_grad_()
    params = list(find(name).defaults.values())
    tensors, axis = ([x, rest[0]], 1) if name == "prelu" else ([x], None)
    assert set(torch.library.opcheck(operators.forward, (tensors, name, params, axis)).values()) == {"SUCCESS"}
    plain = (x.detach(), [tensor.detach() for tensor in tensors], name, params, axis)
    assert set(torch.library.opcheck(operators.backward, plain).values()) == {"SUCCESS"}


@each_device
@each_call
def test_compiles_without_a_graph_break(name, extra, device):
    torch.compiler.reset()
    compiled = torch.compile(getattr(ours, name), fullgraph=True, backend="aot_eager")
    arguments = inputs(extra, torch.float32, device)
    torch.testing.assert_close(results(compiled, arguments), results(getattr(F, name), arguments))


@each_call
def test_function_transforms(name, extra):
    x, *rest = inputs(extra)
    actual, expected = (
        torch.func.vmap(torch.func.grad(lambda v, m=m: getattr(m, name)(v[None], *rest).sum()))(x) for m in (ours, F)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(), (5,), (0, 1, 3)])
def test_prelu_without_a_channel_axis(shape):
    arguments = inputs(1, shape=shape)
    torch.testing.assert_close(results(ours.prelu, arguments), results(F.prelu, arguments))


def test_prelu_under_autocast():
    x, weight = inputs(3, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        y, dx, dweight = results(ours.prelu, (x, weight))
        assert y.dtype == F.prelu(x, weight).dtype == torch.bfloat16
    assert dx.dtype == dweight.dtype == torch.float32


def test_a_wrong_weight_is_named():
    with pytest.raises(oa.InputError, match=r"\(4,\) does not fit 3 channels"):
        ours.prelu(torch.ones(2, 3), torch.ones(4))


def test_other_types_and_devices_fall_to_pytorch():
    assert ours.relu(torch.tensor([-1, 2])).tolist() == [0, 2]
    assert ours.elu(torch.empty(3, device="meta")).is_meta


def test_results_do_not_depend_on_pytorchs_thread_count():
    arguments, before, runs = inputs(3, torch.float32, shape=(8, 3, 100, 100)), torch.get_num_threads(), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        runs.append(results(ours.prelu, arguments, arguments[0].detach()))
    torch.set_num_threads(before)
    torch.testing.assert_close(runs[1:], [runs[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["relu", "leaky_relu"])
def test_layers_that_would_gain_nothing_are_pytorchs_own(name):
    y = getattr(ours, name)(torch.ones(3, requires_grad=True))
    assert y.grad_fn.name() == getattr(F, name)(torch.ones(3, requires_grad=True)).grad_fn.name()
