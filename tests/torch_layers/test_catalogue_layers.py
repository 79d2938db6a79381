"""The layers of the activations beyond the five rectifiers, against PyTorch's own."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
from onnx_act import torch as layers  # noqa: E402
from onnx_act.torch import kernels, operators  # noqa: E402


class Plain(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Gate(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x[:, :, :2], x[:, :, 2:])


def twins(name, *arguments, **settings):
    return getattr(layers, name)(*arguments, **settings), getattr(nn, name)(*arguments, **settings)


PAIRS = {
    **{name: twins(name) for name in ("Softsign", "Sigmoid", "Tanh", "Softplus", "GELU")},
    **{name: twins(name) for name in ("Hardsigmoid", "Hardswish", "CELU", "SiLU", "Mish")},
    **{f"{name} in place": twins(name, inplace=True) for name in ("Hardsigmoid", "Hardswish", "SiLU", "Mish")},
    "CELU in place": twins("CELU", 0.5, inplace=True),
    "GELU, tanh": twins("GELU", "tanh"),
    "Clip": (layers.Clip(-1, 0.5), nn.Hardtanh(-1, 0.5)),
    "ThresholdedReLU": (layers.ThresholdedReLU(0.3), nn.Threshold(0.3, 0)),
    "Shrink": (layers.Shrink(0.4, 0.4), nn.Softshrink(0.4)),
    "Snake": (layers.Snake(3, 0.5), Plain(lambda x: x + 2 * torch.sin(x / 2) ** 2)),
    "SwiGLU": (Gate(layers.SwiGLU()), Gate(lambda x, value: F.silu(x) * value)),
    "GeGLU": (Gate(layers.GeGLU()), Gate(lambda x, value: F.gelu(x) * value)),
    "by name": (layers.Activation("silu", alpha=1.702), Plain(lambda x: x * torch.sigmoid(1.702 * x))),
}
each_pair = pytest.mark.parametrize("name", PAIRS)


def outcome(layer, dtype=torch.float32, memory_format=torch.contiguous_format):
    torch.manual_seed(0)
    x = (3 * torch.randn(2, 3, 4, 5)).to(dtype, memory_format=memory_format).requires_grad_()
    y = layer(x * 1)
    return y.detach(), torch.autograd.grad(y, x, torch.cos(y.detach().round()))[0]


@each_pair
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_kernels_give_pytorchs_values_and_gradients(name, memory_format, monkeypatch):
    ours, theirs = PAIRS[name]
    calls, run = [], kernels.run
    monkeypatch.setattr(kernels, "run", lambda *arguments, **named: calls.append(1) or run(*arguments, **named))
    torch.testing.assert_close(*(outcome(layer, memory_format=memory_format) for layer in (ours, theirs)))
    assert len(calls) == 2


@each_pair
def test_tracers_and_second_derivatives(name):
    ours, theirs = PAIRS[name]
    x = torch.randn(2, 3, 4, 5)
    torch.compiler.reset()
    whole = nn.Sequential(ours)
    traced = [
        torch.compile(whole, fullgraph=True, backend="aot_eager"),
        torch.fx.symbolic_trace(whole),
        torch.jit._trace.trace(whole, x.clone()),  # PyTorch 2.16 has dropped TorchScript's public names
    ]
    if name != "by name":
        traced.append(torch.jit._script.script(whole))
        torch.jit._serialization.save(traced[-1], io.BytesIO())
    for way in (*traced, torch.export.export(nn.Sequential(nn.Identity(), ours), (x,)).module()):
        torch.testing.assert_close(outcome(way), outcome(theirs))
    if "Hardsigmoid" not in name:  # PyTorch has no second derivative for it
        wide = copy.deepcopy(ours).double()
        assert torch.autograd.gradgradcheck(lambda x: wide(x * 1), x[:1, :, :, :1].double().requires_grad_())


def test_snake_learns_its_alpha_as_plain_pytorch_does():
    torch.manual_seed(0)
    x, layer = torch.randn(4, 3, 50), layers.Snake(3, init=0.7)
    alpha = layer.alpha.detach().clone().requires_grad_()
    layer(x).square().sum().backward()
    (x + torch.sin(alpha[:, None] * x) ** 2 / alpha[:, None]).square().sum().backward()
    torch.testing.assert_close(layer.alpha.grad, alpha.grad)


def test_other_settings_and_broadcast_gates_are_served_by_pytorch():
    torch.testing.assert_close(*map(outcome, twins("Softplus", 2.0, 5.0)))
    x, value = torch.randn(2, 3), torch.randn(3, dtype=torch.float64)
    torch.testing.assert_close(layers.swiglu(x, value), F.silu(x) * value)
    with pytest.raises(RuntimeError, match="approximate"):
        layers.gelu(x, approximate="fast")


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck_with_two_element_inputs(transposed):
    x, value = torch.randn(4, 6, requires_grad=True), torch.randn(6, 4).T if transposed else torch.randn(4, 6)
    assert set(torch.library.opcheck(operators.forward, ([x, value], "swiglu", [1.0], None)).values()) == {"SUCCESS"}
    plain = (value, [x.detach(), value], "swiglu", [1.0], None)
    assert set(torch.library.opcheck(operators.backward, plain).values()) == {"SUCCESS"}
