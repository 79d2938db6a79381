"""Our layers mean what PyTorch's mean under each tracer, exporter, transform and hook."""

import copy
import io

import pytest

from helpers import run

torch = pytest.importorskip("torch")
nn = torch.nn
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from onnx_act import torch as layers  # noqa: E402
from onnx_act.torch import kernels  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = {
    "ReLU in place": lambda library: library.ReLU(inplace=True),
    "LeakyReLU in place": lambda library: library.LeakyReLU(0.2, inplace=True),
    "PReLU": lambda library: library.PReLU(3, 0.3),
    "ELU": lambda library: library.ELU(0.7),
    "ELU in place": lambda library: library.ELU(0.7, inplace=True),
    "SELU": lambda library: library.SELU(),
    "SELU in place": lambda library: library.SELU(inplace=True),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


class Reusing(nn.Module):
    """It reads h after the activation, so it shows whether that worked in place."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        h = 2 * x
        return self.activation(h) + h


def both(layer):
    return Reusing(LAYERS[layer](layers)), Reusing(LAYERS[layer](nn))


def sample(seed, requires_grad=False):
    return torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(seed), requires_grad=requires_grad)


def through_onnx(model, x, dynamo):
    if dynamo:
        content = torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        content = file.getvalue()
    return lambda x: torch.from_numpy(run(content, {"x": x.numpy()})[0])


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


TRACERS = {
    "jit.trace": torch.jit._trace.trace,  # PyTorch 2.16 has dropped the public names of these two
    "jit.script": lambda model, x: torch.jit._script.script(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "ONNX": lambda model, x: through_onnx(model, x, dynamo=True),
    "ONNX by TorchScript": lambda model, x: through_onnx(model, x, dynamo=False),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx before dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "functionalize": lambda model, x: torch.func.functionalize(model),
    "compile": lambda model, x: compiled(model),
}


@each_layer
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_layer_is_right_on_other_inputs(layer, tracer):
    if (layer, tracer) == ("SELU in place", "functionalize"):
        pytest.skip("PyTorch cannot functionalize its own SELU in place")
    ours, stock = both(layer)
    traced = TRACERS[tracer](ours.eval(), sample(0))
    torch.testing.assert_close(traced(sample(1)), stock(sample(1)))


@pytest.mark.parametrize("tracer", TRACERS)
def test_selu_with_its_own_parameters_in_place(tracer):
    model = Reusing(layers.SELU(inplace=True, alpha=1.5, gamma=2.0)).eval()
    torch.testing.assert_close(TRACERS[tracer](model, sample(0))(sample(1)), 4 * nn.functional.elu(2 * sample(1), 1.5))


def gradients(model, x):
    return torch.autograd.grad(model(x), [x, *model.parameters()], sample(2))


def with_hooks(pack, unpack):
    def differentiate(model, x):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return gradients(model, x)

    return differentiate


def traced_backward(model, x):
    y = model(x)
    return make_fx(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(sample(3))(sample(2))


def compiled_backward(model, x):
    torch.compiler.reset()
    loss = (model(x) * sample(2)).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    return x.grad


def calls_of_a_tensor_hook(model, x):
    h, seen = x * 1, []
    h.register_hook(lambda gradient: seen.append(gradient.detach().clone()))
    torch.autograd.grad(model.activation(h).sum(), x, create_graph=True)
    return seen


DIFFERENTIATIONS = {
    "saved in bfloat16": with_hooks(lambda t: (t.bfloat16(), t.dtype), lambda saved: saved[0].to(saved[1])),
    "saved with other strides": with_hooks(lambda t: t.mT.contiguous().mT if t.ndim > 1 else t, lambda t: t),
    "checkpoint": lambda model, x: torch.autograd.grad(checkpoint(model, x, use_reentrant=False), x, sample(2)),
    "make_fx of both passes": lambda model, x: make_fx(lambda x: gradients(model, x))(sample(3, True))(x),
    "make_fx of backward alone": traced_backward,
    "compiled autograd": compiled_backward,
    "compiled torch.func": lambda model, x: compiled(torch.func.grad(lambda x: model(x).sum()))(x.detach()),
    "gradient of known zeros": lambda model, x: torch.autograd.grad(
        model.activation(x * 1), x, torch._efficientzerotensor(x.shape)
    ),
    "tensor hook": calls_of_a_tensor_hook,
}


@each_layer
@pytest.mark.parametrize("way", DIFFERENTIATIONS)
def test_gradients_are_pytorchs(layer, way):
    actual, expected = (DIFFERENTIATIONS[way](model, sample(0, requires_grad=True)) for model in both(layer))
    torch.testing.assert_close(actual, expected)


def test_a_hook_that_hands_back_a_narrower_type():
    differentiate = with_hooks(lambda tensor: tensor.bfloat16(), lambda tensor: tensor)
    actual, expected = (differentiate(model, sample(0, requires_grad=True)) for model in both("ELU"))
    torch.testing.assert_close(actual, expected)


@each_layer
def test_a_dispatch_mode_sees_the_same_operators(layer):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen[-1].append(operator)
            return operator(*arguments, **options or {})

    seen, x = [], sample(0)
    for model in both(layer):
        seen.append([])
        with Recorder():
            model(x)
    assert seen[0] == seen[1]


def inference_tensor():
    with torch.inference_mode():
        return -torch.ones(2, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.full((2, 3), -1.0, requires_grad=True)[0],
        lambda: (-torch.ones(2, 3, requires_grad=True)).unbind()[0],
        lambda: torch.tensor([-1.0]).expand(3),
        inference_tensor,
    ],
)
def test_what_pytorch_refuses_in_place_is_refused_alike(make):
    outcomes = []
    for library in (layers, nn):
        x = make()
        with pytest.raises(RuntimeError) as raised:
            library.ELU(inplace=True)(x)
        outcomes.append((str(raised.value), x.tolist()))
    assert outcomes[0] == outcomes[1]


def test_ordinary_calls_still_reach_the_kernels(monkeypatch):
    names, run_kernel = [], kernels.run
    monkeypatch.setattr(
        kernels, "run", lambda call, *rest, **named: names.append(call.key) or run_kernel(call, *rest, **named)
    )
    x = sample(0, requires_grad=True)
    with torch.device("cpu"):
        layers.ELU(inplace=True)(x * 1).sum().backward()
    checkpoint(layers.PReLU(3), x, use_reentrant=False).sum().backward()
    compiled(layers.SELU())(x).sum().backward()
    assert [names.count(name) >= 2 for name in ("elu", "prelu", "selu")] == [True] * 3


def test_fusing_and_eager_quantisation_after_convert():
    quantization = pytest.importorskip("torch.ao.quantization")
    torch.manual_seed(0)
    block = (nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ELU(), nn.PReLU(4))
    original = nn.Sequential(quantization.QuantStub(), *block, quantization.DeQuantStub()).eval()
    x, results = torch.randn(4, 3, 5, 5), []
    for model in (layers.convert(copy.deepcopy(original)), original):
        model = quantization.fuse_modules(model, ["1", "2", "3"])
        model.qconfig = quantization.default_qconfig
        model = quantization.prepare(model)
        model(x)
        model = quantization.convert(model)
        results.append(([type(layer) for layer in model], model(x)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1])


def test_fx_keeps_a_layer_whole_with_its_hooks():
    model, seen = layers.convert(nn.Sequential(nn.ELU(), nn.PReLU(3), layers.SELU(), layers.LeakyReLU())), []
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(type(output)))
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["0", "1", "2", "3"]
    traced(sample(0))
    assert seen == [torch.Tensor]
