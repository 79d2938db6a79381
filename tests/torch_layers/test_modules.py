import copy
import io
import pickle

import pytest

import onnx_act as oa

torch = pytest.importorskip("torch")
nn = torch.nn
from onnx_act import torch as layers  # noqa: E402


def network():
    torch.manual_seed(0)
    activations = (nn.PReLU(6), nn.ReLU(inplace=True), nn.LeakyReLU(0.02, True), nn.ELU(0.7, inplace=True), nn.SELU())
    blocks = [nn.Sequential(nn.Conv2d(6, 6, 3, padding=1), activation) for activation in activations]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(96, 3))


def train(model, optimiser):
    torch.manual_seed(1)
    x, labels, losses = torch.randn(16, 6, 4, 4), torch.randint(3, (16,)), []
    for _ in range(25):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_a_converted_network_follows_the_originals_loss_with_its_existing_optimiser():
    original, converted = network(), network()
    optimisers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.9) for model in (original, converted)]
    assert layers.convert(converted) is converted
    assert [type(block[1]) for block in converted[:5]] == [layers.PReLU, nn.ReLU, nn.LeakyReLU, layers.ELU, layers.SELU]
    expected, actual = train(original, optimisers[0]), train(converted, optimisers[1])
    assert actual == pytest.approx(expected, rel=1e-4)
    assert actual[-1] < 0.95 * actual[0]
    slopes = converted[0][1].weight
    assert (slopes != 0.25).all()
    torch.testing.assert_close(slopes, original[0][1].weight)


def test_checkpoints_load_both_ways_and_copies_agree():
    original, converted, x = network(), layers.convert(network()), torch.randn(2, 6, 4, 4)
    assert not any(converted.load_state_dict(original.state_dict()))
    assert not any(original.load_state_dict(converted.state_dict()))
    for clone in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert isinstance(clone[3][1], layers.ELU)
        with torch.inference_mode():
            torch.testing.assert_close(clone(x), original(x))


def test_subclasses_are_left_alone():
    class Shifted(nn.ReLU):
        pass

    assert type(layers.convert(Shifted())) is Shifted


def test_defaults_are_the_packages():
    assert layers.LeakyReLU().negative_slope == 0.1
    assert layers.PReLU(2).weight.tolist() == pytest.approx([0.1, 0.1])
    assert layers.SELU(alpha=-2, gamma=3)(torch.tensor(-1.0)).item() == pytest.approx(3.792723)


def test_a_whole_model_compiles_as_one_graph():
    model, x = layers.convert(network()), torch.randn(2, 6, 4, 4)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(each(x).sum(), list(model.parameters())) for each in (compiled, model))
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_gives_the_standard_operators(dynamo):
    import onnx

    model, x, file = layers.convert(network()).eval(), torch.randn(1, 6, 4, 4), io.BytesIO()
    if dynamo:
        exported = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    else:
        torch.onnx.export(model, (x,), file, dynamo=False)
        exported = onnx.load_from_string(file.getvalue())
    assert {"PRelu", "Relu", "LeakyRelu", "Elu", "Selu"} <= {node.op_type for node in exported.graph.node}
    assert {node.domain for node in exported.graph.node} == {""}
    (y,) = oa.InferenceSession(exported).run(None, {exported.graph.input[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))
