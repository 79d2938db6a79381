"""No command writes over a file that it reads, however the path is spelled."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import command, conv_net, normal, run, saved

FEED = {"x": normal(1, 3, 8, 8)}
EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}
COMMANDS = [
    "optimize net.onnx -o",
    "validate net.onnx --json",
    "validate other.onnx net.onnx --junit",
    "validate other.onnx --against net.onnx --json",
    "inspect net.onnx --html",
    "inspect net.onnx --json",
    "bench net.onnx --json",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(conv_net(), "net.onnx", location="weights.bin", **EXTERNAL)
    saved(conv_net(), "other.onnx")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, *arguments):
    before = contents()
    status, _, error = command(capsys, *arguments)
    assert (status, "choose another name" in error) == (2, True), error
    assert contents() == before


@pytest.mark.parametrize("words", COMMANDS)
@pytest.mark.parametrize("victim", ["net.onnx", "weights.bin"])
def test_the_model_and_its_weights(words, victim, capsys):
    os.symlink(victim, "soft")
    os.link(victim, "hard")
    os.symlink(".", "here")
    for spelling in (victim, f"missing/../{victim}", Path(victim).absolute(), "soft", "hard", f"here/{victim}"):
        assert_refused(capsys, *words.split(), spelling)


def test_the_weights_of_a_model_that_is_refused(capsys):
    os.truncate("weights.bin", 100)
    assert_refused(capsys, "validate", "other.onnx", "net.onnx", "--json", "weights.bin")


def test_input_arrays_and_slopes(capsys):
    np.save("x.npy", FEED["x"])
    os.makedirs("data/test_data_set_0")
    onnx.save_tensor(onnx.numpy_helper.from_array(FEED["x"]), tensor := "data/test_data_set_0/input_0.pb")
    assert_refused(capsys, "validate", "net.onnx", "--inputs", "x.npy", "--json", "missing/../x.npy")
    assert_refused(capsys, "optimize", "net.onnx", "--inputs", "data", "-o", tensor)
    assert_refused(capsys, "export", "prelu", "--slope", "x.npy", "-o", "missing/../x.npy")
    for _ in range(2):
        assert command(capsys, "validate", "net.onnx", "--inputs", "data", "--json", "data/report.json")[0] == 0


def test_a_bundles_files(capsys):
    command(capsys, "compile", "--target", "host", "--activation", "relu", "--dtype", "int8", "-o", "bundle")
    for name in ("manifest.json", "onnx_act.h"):
        assert_refused(capsys, "validate", "bundle", "--json", f"bundle/{name}")


def test_two_reports_of_one_name(capsys):
    assert_refused(capsys, "validate", "net.onnx", "--json", "report", "--junit", "./report")


def test_optimizing_again_leaves_one_data_file(capsys):
    for _ in range(3):
        assert command(capsys, "optimize", "net.onnx", "-o", "out/fast.onnx")[0] == 0
        assert len(os.listdir("out")) == 2
        np.testing.assert_allclose(run("out/fast.onnx", FEED)[0], run("other.onnx", FEED)[0], atol=1e-5)


def test_data_that_the_earlier_output_shares_with_the_input_stays(capsys):
    saved(conv_net(), "fast.onnx", location="fast.onnx.data", **EXTERNAL)
    Path("copy.onnx").write_bytes(Path("fast.onnx").read_bytes())
    assert command(capsys, "optimize", "copy.onnx", "-o", "fast.onnx")[0] == 0
    np.testing.assert_allclose(run("copy.onnx", FEED)[0], run("fast.onnx", FEED)[0], atol=1e-5)


def test_data_that_a_backup_needs_or_that_nothing_replaces_stays(capsys):
    command(capsys, "optimize", "net.onnx", "-o", "fast.onnx")
    Path("backup.onnx").write_bytes(Path("fast.onnx").read_bytes())
    assert command(capsys, "optimize", "net.onnx", "-o", "fast.onnx")[0] == 0
    np.testing.assert_array_equal(run("backup.onnx", FEED)[0], run("fast.onnx", FEED)[0])
    saved(conv_net(), "theirs.onnx", location="theirs.onnx.data", **EXTERNAL)
    assert command(capsys, "export", "elu", "-o", "theirs.onnx")[0] == 0
    assert Path("theirs.onnx.data").exists()
