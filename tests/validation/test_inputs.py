import numpy as np
import onnx
import pytest

import onnx_act as oa
from helpers import conv_net, model, normal
from onnx_act.models.loading import open_model
from onnx_act.validation.inputs import feeds_for

X = normal(2, 3, 8, 8)


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, X),
        lambda file: np.save(file, np.asfortranarray(X)),
        lambda file: np.save(file, X.astype(">f4")),
        lambda file: np.savez(file, x=X),
        lambda file: np.savez_compressed(file, X),
    ],
)
def test_arrays_as_users_save_them(save, tmp_path):
    with (tmp_path / "my données").open("wb") as file:
        save(file)
    (feed,) = feeds_for(open_model(conv_net()), tmp_path / "my données")
    assert feed["x"].tobytes() == X.tobytes()


def test_test_data_set_folders(tmp_path):
    for at in range(2):
        (tmp_path / f"test_data_set_{at}").mkdir()
        onnx.save_tensor(onnx.numpy_helper.from_array(X + at), tmp_path / f"test_data_set_{at}/input_0.pb")
    assert [feed["x"].flat[0] for feed in feeds_for(open_model(conv_net()), tmp_path)] == [X.flat[0], (X + 1).flat[0]]
    assert len(feeds_for(open_model(conv_net()), tmp_path / "test_data_set_1")) == 1
    assert oa.validate(conv_net(), inputs=tmp_path).checks[0].elements == 2 * 2 * 8 * 8 * 8


def test_generated_inputs_are_seeded_signed_and_valid_as_indices():
    text = """g (float[B, T] x, int64[B, T] ids, bool[B, T] keep) => (float[B, T] y) {
        e = Gather(table, ids) a = Where(keep, x, e) y = Elu(a) }"""
    graph = model(text, table=[-1.0, 1.0])
    first, again, other = (feeds_for(open_model(graph), None, {"x": (3, 50)}, seed)[0] for seed in (1, 1, 2))
    assert {array.shape for array in first.values()} == {(3, 50)}
    assert first["x"].tobytes() == again["x"].tobytes() != other["x"].tobytes()
    assert first["x"].min() < -1 < 1 < first["x"].max()
    assert set(first["ids"].flat) == set(first["keep"].flat) == {0, 1}
    assert oa.validate(graph, shapes={"T": 7}).checks[0].elements == 7


def test_float64_arrays_and_labels_beside_the_inputs_are_used_with_a_note(tmp_path, capsys):
    np.savez(tmp_path / "batch.npz", x=X.astype(float), labels=[3, 4], names=np.array(["cat", None], object))
    (feed,) = feeds_for(open_model(conv_net()), tmp_path / "batch.npz")
    assert (list(feed), feed["x"].tobytes()) == (["x"], X.tobytes())
    unused, converted = capsys.readouterr().err.splitlines()
    assert "'labels' or 'names'" in unused
    assert "is float64, and was converted to float32" in converted


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Gather(table, ids)", range(20)),
        ("y = Gather<axis = 1>(table, ids)", range(3)),
        ("n = Add(ids, two) y = Gather(table, n)", range(18)),
        ("a = Gather(table, ids) b = Gather<axis = -1>(table, ids) y = ReduceSum(a)", range(3)),
        ("n = Mul(ids, two) y = Gather(table, n)", range(2)),
    ],
)
def test_generated_integers_cover_the_smallest_table_that_they_index(body, expected):
    graph = model(f"g (int64[50] ids) => (float[] y) {{ {body} }}", table=normal(20, 3), two=2)
    assert set(feeds_for(open_model(graph))[0]["ids"]) == set(expected)
