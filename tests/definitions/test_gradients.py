"""Each gradient against finite differences, against the derived one, and against PyTorch."""

import numpy as np
import onnx
import onnx.reference
import pytest

import onnx_act as oa
from helpers import EVERYTHING, assert_passed, defined, model
from onnx_act.build import host
from onnx_act.definitions import formulas, gradients
from onnx_act.definitions.activation import Entry
from onnx_act.definitions.catalogue import ROWS, entries
from onnx_act.reference import interpreter
from onnx_act.validation.cases import cases, parameter_sets
from onnx_act.validation.suite import call, check_cases, run_on_host
from onnx_act.validation.verdicts import Standard
from onnx_act_kernels import primitives, targets

each_row = pytest.mark.parametrize("activation", ROWS, ids=lambda row: row.name)
STEP = 1e-6
SEEDS = range(30 if EVERYTHING else 6)


def smooth_inputs(activation):
    """Away from every kink."""
    random = np.random.default_rng(0)
    tensors = {name: random.uniform(-7, 7, (4, 3, 25)) for name in activation.elements}
    return tensors | {name: np.array([[0.2], [-1.5], [3.0]]) for name in activation.broadcasts}


def finite_differences(forward, tensors, dy):
    """For a broadcast input, each of its values is spread over its elements first, and the changes are summed."""
    for name, tensor in tensors.items():
        spread = np.broadcast_to(tensor, dy.shape)
        changes = (
            dy * (forward(**tensors | {name: spread + STEP}) - forward(**tensors | {name: spread - STEP})) / (2 * STEP)
        )
        yield changes if tensor.shape == dy.shape else changes.sum((0, 2))[:, None]


@each_row
def test_the_kernel_and_the_reference_agree_with_finite_differences(activation):
    entry, tensors = Entry(activation, "backward", "float64"), smooth_inputs(activation)
    dy, forward = np.cos(tensors["x"] * 5), getattr(oa.reference, activation.name)
    for params in parameter_sets(entry)[:3]:
        expected = list(finite_differences(lambda params=params, **given: forward(**given, **params), tensors, dy))
        of_reference = getattr(oa.reference, entry.function)(dy, **tensors, **params)
        for actual in (
            call(entry, tensors | {"dy": dy}, params),
            of_reference if len(expected) > 1 else [of_reference],
        ):
            for gradient, wanted in zip(actual, expected, strict=True):
                np.testing.assert_allclose(gradient, wanted, rtol=1e-6, atol=1e-6)


@each_row
def test_a_rows_own_gradient_agrees_with_the_one_derived_from_its_graph(activation):
    entry, tensors = Entry(activation, "backward", "float64"), smooth_inputs(activation)
    derived = primitives.portable(gradients.derive(formulas.formula(entry._replace(direction="forward"))), "float64")
    tensors["dy"] = np.cos(tensors["x"] * 5)
    given = {name: np.asarray(value, np.longdouble) for name, value in (tensors | dict(activation.defaults)).items()}
    with np.errstate(all="ignore"):
        values = interpreter.values(derived, given)
    for own, position in zip(call(entry, tensors, dict(activation.defaults)), derived.results, strict=True):
        terms = values[position].astype(float)
        np.testing.assert_allclose(own, terms if own.ndim == 3 else terms.sum((0, 2))[:, None], rtol=1e-9, atol=1e-12)


def pytorchs(torch):
    functional = torch.nn.functional
    return [
        ("relu", {}, functional.relu),
        ("leaky_relu", {"alpha": 0.3}, lambda x: functional.leaky_relu(x, 0.3)),
        ("prelu", {}, lambda x, slope: functional.prelu(x, slope.flatten())),
        ("elu", {"alpha": 0.7}, lambda x: functional.elu(x, 0.7)),
        ("selu", {}, functional.selu),
        ("clip", {"min": -1, "max": 6}, lambda x: functional.hardtanh(x, -1, 6)),
        ("thresholded_relu", {}, lambda x: functional.threshold(x, 1, 0)),
        ("shrink", {}, functional.hardshrink),
        ("shrink", {"bias": 0.5}, functional.softshrink),
        ("hard_sigmoid", {"alpha": 1 / 6}, functional.hardsigmoid),
        ("hard_swish", {}, functional.hardswish),
        ("softsign", {}, functional.softsign),
        ("celu", {"alpha": 0.7}, lambda x: functional.celu(x, 0.7)),
        ("sigmoid", {}, torch.sigmoid),
        ("tanh", {}, torch.tanh),
        ("softplus", {}, functional.softplus),
        ("silu", {}, functional.silu),
        ("mish", {}, functional.mish),
        ("gelu", {}, functional.gelu),
        ("gelu_tanh", {}, lambda x: functional.gelu(x, approximate="tanh")),
        ("snake", {}, lambda x, alpha: x + torch.sin(alpha * x) ** 2 / alpha),
        ("swiglu", {}, lambda x, value: functional.silu(x) * value),
        ("geglu", {}, lambda x, value: functional.gelu(x) * value),
    ]


@each_row
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients_are_pytorchs_at_the_kinks_too(activation, dtype):
    torch = pytest.importorskip("torch")
    tensors = {name: tensor.astype(dtype) for name, tensor in smooth_inputs(activation).items()}
    tensors["x"][0, :, :10] = [0, -0.0, 0.5, -0.5, 1, -1, 3, -3, 6, -6]
    dy, tolerance = np.cos(tensors["x"] * 5), 1e-4 if dtype == "float32" else 1e-7
    rows = [row for row in pytorchs(torch) if row[0] == activation.name]
    assert rows
    for name, params, function in rows:
        leaves = [torch.tensor(tensor, requires_grad=True) for tensor in tensors.values()]
        y = function(*leaves)
        expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(dy))]
        ours = oa.backward(name, dy, **tensors, **params)
        actual = [oa.forward(name, **tensors, **params), *(ours if len(leaves) > 1 else [ours])]
        for result, wanted in zip(actual, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)


def test_the_branch_not_taken_leaves_no_trace():
    body = "negative = Less(x, zero) e = Exp(x) m = Sub(e, one) r = Sqrt(x) a = Add(x, r) y = Where(negative, m, a)"
    activation, x = defined(body, zero=0.0, one=1.0), np.float32([100, -1, np.inf, 4])
    for gradient in (activation.backward, activation.reference_backward):
        np.testing.assert_allclose(gradient(np.ones_like(x), x), [1.05, np.exp(-1), 1, 1.25], rtol=1e-6)


def test_derived_gradients_at_kinks_are_pytorchs():
    """Max halves a tie, Abs and Clip have zero, and PRelu takes its slope."""
    body = "m = Max(x, zero) a = Abs(x) c = Clip(x, zero, one) p = PRelu(x, slope) s = Sum(m, a, c) y = Add(s, p)"
    activation = defined(body, zero=0.0, one=1.0, slope=0.125)
    for gradient in (activation.backward, activation.reference_backward):
        assert gradient(np.ones(2), np.array([0.0, 1.0])).tolist() == [0.5 + 0 + 0 + 0.125, 3]


ANYWHERE = ("Neg", "Abs", "Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Floor", "Sign", "Relu", "Elu", "Softplus", "Gelu")
OF_POSITIVE = ("Sqrt", "Log", "Log1p", "Reciprocal")
BINARY = ("Add", "Sub", "Mul", "Min", "Max")


def random_graph(seed):
    """Each step keeps its arguments in the operator's domain, and its value of a moderate size."""
    random, values, lines = np.random.default_rng(seed), ["x", "a", "x", "k"], []
    for number in range(random.integers(4, 12)):
        first, second, third = values[-1 if number else 0], *random.choice(values, 2)
        new = f"v{number}"
        positive = f"{new}s = Mul({second}, {second}) {new}p = Add({new}s, half)"
        of_positive, logic = random.choice(OF_POSITIVE), random.choice(("And", "Or", "Xor"))
        test = f"{new}c = Less({second}, half) {new}d = Greater(x, a) {new}e = {logic}({new}c, {new}d)"
        choices = [
            f"{new} = {random.choice(ANYWHERE)}({first})",
            f"{new}t = Sin({first}) {new} = {random.choice(('Exp', 'Expm1'))}({new}t)",
            f"{new} = {random.choice(BINARY)}({first}, {second})",
            f"{positive} {new} = Div({first}, {new}p)",
            f"{positive} {new}u = {of_positive}({new}p) {new} = Add({first}, {new}u)",
            f"{positive} {new}t = Tanh({first}) {new} = Pow({new}p, {new}t)",
            f"{test} {new} = Where({new}e, {first}, {third})",
        ]
        lines.append(random.choice(choices, p=[0.3, 0.1, 0.25, 0.08, 0.1, 0.05, 0.12]))
        values.append(new)
    text = f"random (double[] x, double[] a) => (double[] y) {{ {' '.join(lines)} y = Add({values[-1]}, x) }}"
    return model(text, opset=22, half=np.array(0.5), k=np.array(random.normal()))


@pytest.fixture(scope="module")
def random_activations():
    made = [oa.define(random_graph(seed)) for seed in SEEDS]
    host.prepare(entries(made, dtypes=["float32", "float64"]))
    return made


def random_inputs(seed):
    random = np.random.default_rng(seed)
    return {"x": random.normal(0, 1.5, (2, 3, 20)), "a": random.normal(0, 1, (3, 1))}, random.normal(0, 1, (2, 3, 20))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graphs_gradients_agree_with_finite_differences(seed, random_activations):
    activation, (tensors, dy) = random_activations[seed], random_inputs(seed)
    expected = finite_differences(activation.reference, tensors, dy)
    for gradient, wanted in zip(activation.backward(dy, **tensors), expected, strict=True):
        np.testing.assert_allclose(gradient, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_keeps_its_bound_and_is_read_as_onnx_reads_it(seed, random_activations):
    activation, graph = random_activations[seed], random_graph(seed)
    for entry in entries([activation], dtypes=["float32", "float64"]):
        assert_passed(
            check_cases("random", "host", run_on_host, list(cases(entry, 4096)), Standard.of_target(targets.host()))
        )
    if {"Expm1", "Log1p"}.isdisjoint(node.op_type for node in graph.graph.node):  # those came after its opset
        tensors, _ = random_inputs(seed)
        (expected,) = onnx.reference.ReferenceEvaluator(graph).run(None, tensors)
        np.testing.assert_allclose(activation(**tensors), expected, rtol=1e-5, atol=1e-5)  # its Erf is in float32


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graphs_gradients_agree_with_pytorch_at_kinks_too(seed, random_activations):
    torch = pytest.importorskip("torch")
    from onnx_act.torch import Activation

    (tensors, dy), layer = random_inputs(seed), Activation(random_activations[seed])
    tensors["x"][0, :, :3] = np.hstack([tensors["a"], np.zeros((3, 1)), np.full((3, 1), 0.5)])
    leaves = [torch.tensor(tensor, requires_grad=True) for tensor in tensors.values()]
    ours = torch.autograd.grad(layer(*leaves), leaves, torch.tensor(dy))
    theirs = torch.func.vjp(layer, *leaves)[1](torch.tensor(dy))  # under torch.func, its own operators serve the layer
    torch.testing.assert_close(ours, theirs)
