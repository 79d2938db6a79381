"""A user's own activation, through every interface."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxscript import FLOAT, script
from onnxscript import opset18 as op

import onnx_act as oa
from helpers import assert_passed, command, defined, model, normal, op_types, run, saved
from onnx_act.build import host
from onnx_act.definitions.catalogue import entries
from onnx_act.ort import runtime
from onnx_act.testing import assert_activation


@script()
def LearnedSwish(x: FLOAT[...], beta: FLOAT[...], gain: float = 1.5) -> FLOAT[...]:
    return gain * x * op.Sigmoid(beta * x)


X, DY, BETA = normal(2, 3, 4, 5), normal(2, 3, 4, 5, seed=1), np.float32([0.5, 1, -2]).reshape(3, 1, 1)
GATE = 1 / (1 + np.exp(-BETA * X.astype(float)))
Y = 1.5 * X * GATE
DX = 1.5 * DY * (GATE + X * BETA * GATE * (1 - GATE))
DBETA = (1.5 * DY * X * X * GATE * (1 - GATE)).sum((0, 2, 3)).reshape(3, 1, 1)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def swish():
    activation = oa.define(LearnedSwish)
    host.prepare(entries([activation]))
    return activation


@pytest.fixture
def swish_file(swish, tmp_path):
    swish.save(tmp_path / "my swish.onnx")
    onnx.checker.check_model(tmp_path / "my swish.onnx")
    return tmp_path / "my swish.onnx"


def test_values_gradients_and_the_reference(swish):
    for forward, backward in ((swish, swish.backward), (swish.reference, swish.reference_backward)):
        assert_close(forward(X, BETA), Y)
        assert_close(forward(X, BETA.ravel(), 3.0, axis=1), 2 * Y)
        dx, dbeta = backward(DY, X, beta=BETA)
        assert_close(dx, DX)
        assert_close(dbeta, DBETA)
    x = X.copy()
    assert swish(x, BETA, out=x) is x
    assert_close(x, Y)
    assert_close(oa.forward(swish, X.transpose(0, 2, 3, 1), BETA.ravel()), Y.transpose(0, 2, 3, 1))
    codes = np.int8([-20, 0, 50])
    expected = oa.reference.quantized(swish.reference, codes, 0.1, 0, 0.1, 0, beta=2)
    assert oa.quantized(swish, codes, 0.1, 0, 0.1, 0, beta=2).tolist() == expected.tolist() == [-1, 0, 75]
    assert_close(pickle.loads(pickle.dumps(swish))(X, BETA), Y)


def test_every_kind_of_source(tmp_path):
    as_model = model(
        "g (float[] v, float[] b) => (float[] y) { z = Mul(b, v) s = Sigmoid(z) p = Mul(v, s) y = Mul(p, gain) }",
        gain=1.5,
    )
    external = saved(as_model, tmp_path / "external.onnx", save_as_external_data=True, size_threshold=0)
    for source in (
        LearnedSwish.to_function_proto(),
        saved(onnx.load(external), tmp_path / "text.onnxtxt"),
        str(external),
    ):
        assert_close(oa.define(source).reference(X, BETA), Y)


def test_the_validator_passes_its_kernels_and_exports(swish):
    report = swish.validate()
    assert_passed(report.checks)
    assert {check.runner for check in report.checks} == {
        "onnx-act",
        "standard",
        "graph",
        "custom",
        "custom with the library",
    }


def test_the_validator_is_not_fooled(swish):
    def one_part_in_100_000_off(x, beta, gain):
        return swish.reference(x, beta, gain) * np.float32(1.00001)

    def forgets_a_term(dy, x, beta, gain):
        return dy * gain / (1 + np.exp(-beta * x)), swish.reference_backward(dy, x, beta, gain)[1]

    def has_a_wrong_sum(dy, x, beta, gain):
        dx, dbeta = swish.reference_backward(dy, x, beta, gain)
        return dx, dbeta * np.float32(1.001)

    assert_activation(swish, swish.reference)
    for wrong, backward in ((one_part_in_100_000_off, False), (forgets_a_term, True), (has_a_wrong_sum, True)):
        with pytest.raises(AssertionError, match="ULP against a bound"):
            assert_activation(swish, wrong, backward=backward)
    tampered = swish.export(form="graph", beta=1.0)
    next(node for node in tampered.graph.node if node.op_type == "Div").op_type = "Mul"
    assert not oa.validate(tampered).ok


@pytest.mark.parametrize("form", ["standard", "graph", "custom"])
def test_exports(swish, form):
    stored, free = swish.export(form=form, beta=BETA, shape=X.shape), swish.export(form=form, shape=("N", 3, 4, 5))
    backward = swish.export(form=form, backward=True, shape=X.shape)
    for exported in (stored, free, backward):
        onnx.checker.check_model(exported, full_check=True)
    assert_close(run(stored, {"x": X})[0], Y)
    assert_close(run(free, {"x": X, "beta": BETA[None]})[0], Y)
    assert_close(run(backward, {"dy": DY, "x": X, "beta": BETA[None]})[1], DBETA[None])
    assert ("Sigmoid" in op_types(stored)) == (form == "standard")
    assert oa.validate(stored).ok
    assert oa.validate(backward, inputs={"dy": DY, "x": X, "beta": BETA[None]}).ok


def test_a_custom_node_runs_on_its_kernel_from_the_file_alone(swish, tmp_path):
    path = saved(swish.export(form="custom", beta=BETA, shape=X.shape), tmp_path / "net.onnx")
    np.savez(tmp_path / "arrays.npz", x=X, y=swish(X, BETA))
    code = """if True:
        import numpy as np, onnx_act as oa
        arrays, session = np.load("arrays.npz"), oa.InferenceSession("net.onnx")
        print(session.replaced, np.array_equal(session.run(None, {"x": arrays["x"]})[0], arrays["y"]))"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "1 True\n"
    without_body = onnx.load(path)
    del without_body.functions[:]
    session = ort.InferenceSession(without_body.SerializeToString(), runtime.options(1, oa.get_library_path(path)))
    assert_close(session.run(None, {"x": X})[0], Y)
    standard = oa.optimize(path, "standard")
    assert {node.domain for node in standard.graph.node} == {""}
    assert_close(run(standard, {"x": X})[0], Y)


def test_its_path_stands_for_a_name_on_the_command_line(swish_file, tmp_path, capsys):
    np.save(tmp_path / "beta.npy", BETA)
    exported, bundle, chosen = tmp_path / "out.onnx", tmp_path / "bundle", ("--activation", swish_file)
    for arguments in (
        ("export", swish_file, "--set", f"beta={tmp_path / 'beta.npy'}", "--set", "gain=3", "-o", exported),
        ("compile", "--target", "host", *chosen, "--dtype", "float32,int8", "-o", bundle),
        ("validate", bundle),
        ("plot", *chosen, "--set", "my_swish.beta=2", "-o", tmp_path / "curve.png"),
        ("bench", *chosen, "--size", "100K", "--direction", "forward"),
        ("validate", *chosen, "--exhaustive", "--shard", "255/1024", "--direction", "forward"),
    ):
        status, text, error = command(capsys, *arguments)
        assert status == 0, text + error
    assert_close(run(str(exported), {"x": X})[0], 2 * Y)
    assert "void onnx_act_my_swish_backward_f32(" in (bundle / "onnx_act.h").read_text()
    assert json.loads((bundle / "manifest.json").read_text())["definitions"].keys() == {"my_swish"}
    assert "is also an input" in command(capsys, "export", swish_file, "-o", swish_file)[2]


def test_a_pytorch_layer_learns_and_is_traced(swish, tmp_path):
    torch = pytest.importorskip("torch")
    from onnx_act.torch import Activation

    layer, x = Activation(swish, beta=torch.tensor(BETA)), torch.tensor(X, requires_grad=True)
    assert list(layer.state_dict()) == [name for name, _ in layer.named_parameters()] == ["beta"]
    ways = [layer, torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.export.export(layer, (x,)).module()]
    for way in ways:
        y = way(x)
        dx, dbeta = torch.autograd.grad(y, (x, *way.parameters()), torch.tensor(DY))
        for actual, expected in ((y, Y), (dx, DX), (dbeta, DBETA)):
            assert_close(actual.detach().numpy(), expected)
    assert torch.autograd.gradgradcheck(layer.double(), x[:1, :, :1].double())
    torch.save(layer, tmp_path / "layer.pt")
    code = "import torch; print(torch.load('layer.pt', weights_only=False)(torch.zeros(3, 1, 1).double()).sum().item())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "0.0\n"


@pytest.fixture(scope="module")
def many_inputs():
    return defined("p = Mul(x, a) q = Mul(p, v) s = Mul(b, b) y = Add(q, s)", "x a v b", per_element=["v"])


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((), ()), ((3, 1, 1), (3, 1, 1)), ((3, 1, 1), (5,)), ((2, 1, 4, 1), ()), (X.shape, (4, 1))]
)
def test_inputs_of_different_shapes(many_inputs, a_shape, b_shape):
    a, b = np.asarray(normal(*a_shape, seed=2)), np.asarray(normal(*b_shape, seed=3))
    expected = many_inputs.reference_backward(DY, X, a, DY, b)
    assert [gradient.shape for gradient in expected] == [X.shape, a_shape, X.shape, b_shape]
    for x in (X, np.asfortranarray(X)):
        assert_close(many_inputs(x, a, DY, b), X * a * DY + b * b)
        for actual, wanted in zip(many_inputs.backward(DY, x, a, DY, b), expected, strict=True):
            assert_close(actual, wanted)
    exported = many_inputs.export(form="custom", backward=True, a=a, b=b, shape=X.shape)
    dx, dv, da, db = oa.InferenceSession(exported).run(None, {"dy": DY, "x": X, "v": DY})
    for actual, wanted in zip((dx, da, dv, db), expected, strict=True):
        assert_close(actual, wanted)


def test_a_stored_tensor_is_an_input_with_a_default():
    activation = defined("y = Mul(x, weights)", weights=BETA)
    assert activation.inputs == ("x", "weights")
    assert_close(activation.reference(X), X * BETA)
    assert_close(activation.reference(X, weights=2), X * 2)
    assert_close(run(activation.export(), {"x": X})[0], X * BETA)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_what_pytorch_exports(dynamo, is_dynamic, tmp_path):
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.tensor([1.0, 2, 3]))

        def forward(self, x, alpha):
            snake = x + alpha.reciprocal() * torch.sin(alpha * x) ** 2
            positive = torch.where(x > 0, snake, torch.zeros_like(x))
            return positive * self.gain.unsqueeze(-1).unsqueeze(-1) + torch.nn.functional.logsigmoid(x)

    x, alpha = torch.tensor(X * 40, requires_grad=True), torch.tensor(BETA / 40, requires_grad=True)
    axes = {"input_names": ["x", "alpha"], "dynamic_axes": {"x": {0: "N"}} if is_dynamic else None}
    torch.onnx.export(
        Module().eval(), (x, alpha), tmp_path / "own.onnx", dynamo=dynamo, do_constant_folding=False, **axes
    )
    activation, y = oa.define(tmp_path / "own.onnx"), Module()(x, alpha)
    assert activation.inputs[:2] == ("x", "alpha")
    assert len(activation.inputs) == 3
    np.testing.assert_allclose(activation.reference(X[:1] * 40, BETA / 40), y.detach()[:1], rtol=1e-4, atol=1e-5)
    gradients = activation.reference_backward(DY, X * 40, BETA / 40)
    for actual, expected in zip(gradients, torch.autograd.grad(y, (x, alpha), torch.tensor(DY)), strict=False):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_a_graph_that_overflows_at_ordinary_inputs_is_noted():
    activation = defined("e = Exp(x) s = Add(e, one) y = Log(s)", one=1.0)
    report = assert_activation(activation, activation)
    assert re.match(r"NOTE own_f32: a step of the graph leaves the range at x = 88\.[78]", report.summary())
    written_out = defined("n = Neg(x) e = Exp(n) s = Add(e, one) y = Div(x, s)", one=1.0)
    assert written_out.backward(np.float32([1, 1]), np.float32([-100, 0])).tolist() == [0, 0.5]


def test_names_from_a_graph_never_reach_c_as_they_are(tmp_path, capsys):
    graph = model("g (float[] v, float[] a, float[] b, float[] c) => (float[] y) { y = Sum(v, a, b, c) }")
    graph.graph.name = '*/ #include "x"'
    for value, name in zip(graph.graph.input[1:], ("int", "out", 'a);\nbad("é'), strict=True):
        graph.graph.node[0].input[list(graph.graph.node[0].input).index(value.name)] = value.name = name
    activation = oa.define(graph)
    assert (activation.name, activation.inputs) == ("include_x", ("x", "int", "out_", "a_bad"))
    activation.save(tmp_path / "int.onnx")
    options = ("--activation", tmp_path / "int.onnx", "--dtype", "float32", "-o", tmp_path / "bundle")
    assert command(capsys, "compile", "--target", "host", *options)[0] == 0
    assert oa.validate(tmp_path / "bundle").ok


def test_two_activations_of_one_name_keep_their_own_kernels():
    impostor = defined("y = Neg(x)", name="relu")
    assert (impostor([1.0]), oa.relu([1.0])) == (-1, 1)


def chain(op_type, length):
    return (
        " ".join(f"[n{at}] v{at + 1} = {op_type}(v{at})" for at in range(length)).replace("v0", "x")
        + f" y = Neg(v{length})"
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[mix] y = Softmax(x)", "the Softmax node 'mix' is not an element-wise operator"),
        ("m = ReduceMean(x) y = Sub(x, m)", "the ReduceMean node 'm' is not an element-wise"),
        ("[odd] y = my.Thing(x)", "the Thing node 'odd' is of the domain 'my'"),
        ("[ours] y = onnx_act.NormalTailRatio(x)", "'ours' is of the domain 'onnx_act'"),
        ("[whole] i = Cast<to = 7>(x) y = Cast<to = 1>(i)", "'whole' casts to int64"),
        ("[half] h = Cast<to = 10>(x) y = Exp(h)", "'half' rounds to float16"),
        ("[pick] y = Where(x, x, x)", "'pick' needs a condition as its input 1"),
        ("[few] y = Add(x)", "'few' needs 2 inputs"),
        ("[lost] y = Add(x, nothing)", "'lost' reads 'nothing'"),
        ("y = Less(x, x)", "the output 'y' must be floats"),
        ("s = Shape(x) [size] f = Cast<to = 1>(s) y = Mul(x, f)", "'size' computes on a shape"),
        ("s = Shape(x) [back] y = Reshape(x, s)", "'back' "),
        ("z = Neg(x)", "no node makes the output 'y'"),
        (chain("Neg", 300), "the Neg node 'n256' is past the limit of 256 nodes"),
        (chain("Erf", 100), "the Erf node 'n44' is past the limit"),
    ],
)
def test_a_graph_that_cannot_be_compiled_is_refused_with_its_node(body, message):
    with pytest.raises(oa.InputError, match=message):
        defined(body)


def test_functions_that_multiply_or_call_themselves_are_refused_at_once():
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    doubling = " ".join(
        f"{header} F{at} (a) => (c) {{ b = own.F{at + 1}(a) c = own.F{at + 1}(b) }}" for at in range(14)
    )
    for functions, message in (
        (f"{doubling} {header} F14 (a) => (b) {{ b = Neg(a) }}", "past the limit of 256 nodes"),
        (f"{header} F0 (a) => (b) {{ b = own.F0(a) }}", "nests functions more than 16 deep"),
    ):
        with pytest.raises(oa.InputError, match=message):
            oa.define(model(f"g (float[] x) => (float[] y) {{ y = own.F0(x) }} {functions}", domains=', "own": 1'))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda swish: swish(X), "learned_swish needs beta"),
        (lambda swish: swish(X, 1, 2, 3), "takes x, beta, gain"),
        (lambda swish: swish(X, 1, beta=2), "given beta twice"),
        (lambda swish: swish(X, 1, delta=2), "has no parameter delta"),
        (lambda swish: swish(X, np.ones(3)), r"the beta of shape \(3,\) does not broadcast"),
        (lambda swish: swish.reference(X, np.ones(3)), "cannot take these arguments"),
        (lambda swish: oa.forward("clip", X, max=None), "real numbers"),
        (lambda swish: oa.define(print), "not builtin_function"),
        (lambda swish: oa.define("missing.onnx"), "missing.onnx: cannot read it"),
        (lambda swish: oa.define(__file__), "is not an ONNX model"),
        (
            lambda swish: defined("y = Sum(x, a, b, c, d, e, f, g)", "x a b c d e f g"),
            "'g' is past the limit of 7 inputs",
        ),
        (lambda swish: defined("y = Neg(x)", per_element=["v"]), "'v', which is no input"),
    ],
)
def test_bad_arguments_are_named(call, message, swish):
    with pytest.raises(oa.InputError, match=message):
        call(swish)
