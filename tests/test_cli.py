import json
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from helpers import command, conv_net, model, normal, op_types, run, saved
from onnx_act.cli import cli
from onnx_act.ort import rewrites
from onnx_act.validation.report import Report

ODD_NAME = "a<script>&\"'[bold]\x1b[31m\x00é\\"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    (tmp_path / "my földer").mkdir()
    monkeypatch.chdir(tmp_path / "my földer")


@pytest.mark.parametrize("name", cli.commands)
def test_every_help_has_examples_that_parse(name, capsys):
    status, text, _ = command(capsys, name, "--help")
    examples = [shlex.split(line) for line in text.partition("Example:")[2].strip().splitlines()]
    assert status == 0
    assert examples
    for words in examples:
        assert words[:2] == ["onnx-act", name]
        cli.commands[name].make_context(name, words[2:])


def test_export_then_validate(capsys):
    np.save("slope.npy", [0.1, 0.2, 0.3])
    assert (
        command(capsys, "export", "prelu", "--slope", "slope.npy", "--axis", "1", "--shape", "N,3,H,W", "-o", "p.onnx")[
            0
        ]
        == 0
    )
    assert run("p.onnx", {"x": -np.ones((2, 3, 1, 5), "f4")})[0][1, :, 0, 4] == pytest.approx([-0.1, -0.2, -0.3])
    status, text, _ = command(capsys, "validate", "p.onnx")
    assert (status, text.splitlines()[-1]) == (0, "OK: 4 pass")


def test_many_models_with_reports_and_odd_names(capsys):
    net = conv_net("Elu(a)")
    net.graph.node[1].name = ODD_NAME
    arguments = ["validate", saved(net, "elu <1>.onnx"), saved(conv_net(), "prelu.onnx"), "--max-ulp", "4"]
    status, text, _ = command(capsys, *arguments, "--json", "r.json", "--junit", "r.xml")
    assert status == 1
    assert "\x1b" not in text
    report, tree = Report.read_json("r.json"), ElementTree.parse("r.xml").getroot()
    assert report.problems[0].name == f"{ODD_NAME} [elu_f32]"
    assert (tree.get("tests"), tree.get("failures")) == ("8", str(len(report.problems)))
    assert [suite.get("name") for suite in tree] == ["elu <1>.onnx", "prelu.onnx"]
    assert tree[0][0].get("name").startswith("a<script>&\"'[bold]\\x1b[31m\\x00é")
    status, text, _ = command(capsys, *arguments, "missing.onnx", "--json", "r.json")
    assert (status, len(Report.read_json("r.json").checks)) == (2, 9)
    assert "cannot read missing.onnx" in text


def test_a_missing_provider_is_status_3(capsys):
    status, _, error = command(
        capsys, "validate", saved(conv_net(), "net.onnx"), "--provider", "NoSuchExecutionProvider"
    )
    assert status == 3
    assert "not installed" in error


def test_optimize_reports_what_it_did_and_left(capsys):
    status, text, _ = command(
        capsys, "optimize", saved(conv_net("PRelu(a, slope) c = Relu(b)"), "net.onnx"), "-o", "out/fast.onnx"
    )
    assert status == 0
    assert all(
        words in text for words in ("changed", "left", "Checked against the original", "optimised file + library")
    )
    assert "FinitePRelu" in op_types(onnx.load("out/fast.onnx"))
    assert "Nothing to gain" in command(capsys, "optimize", "out/fast.onnx", "-o", "again.onnx")[1]
    assert (
        "Nothing to gain" in command(capsys, "optimize", saved(conv_net("Relu(a)"), "relu.onnx"), "-o", "same.onnx")[1]
    )
    assert onnx.load("same.onnx") == conv_net("Relu(a)")


def test_optimize_never_changes_its_input_and_copies_external_data(capsys, tmp_path):
    saved(conv_net(), "net.onnx", save_as_external_data=True, location="fast.onnx.data", size_threshold=0)
    before, feed = onnx.load("net.onnx"), {"x": normal(1, 3, 8, 8)}
    for output in ("net.onnx", "./fast.onnx.data"):
        assert command(capsys, "optimize", "net.onnx", "-o", output)[0] == 2
    for output in ("fast.onnx", tmp_path / "elsewhere.onnx"):
        assert command(capsys, "optimize", "net.onnx", "-o", output)[0] == 0
        np.testing.assert_allclose(run(output, feed)[0], run("net.onnx", feed)[0], atol=1e-5)
    assert onnx.load("net.onnx") == before


def test_optimize_writes_nothing_if_its_check_fails(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(rewrites, "two_relus", lambda x, slope, y, fresh: [onnx.helper.make_node("Relu", [x], [y])])
    (earlier := tmp_path / "fast.onnx").write_text("earlier")
    assert command(capsys, "optimize", saved(conv_net(), "net.onnx"), "-o", earlier)[0] == 1
    assert earlier.read_text() == "earlier"


def test_inspect(capsys):
    graph = model(
        "g (float[2, 4] x) => (float[2, 4] y, float[2, 4] z) { y = Elu(x) z = PRelu(x, k) }", k=[0.5, 0.25, 1.0, -1.0]
    )
    graph.graph.node[0].name = ODD_NAME
    np.save("x.npy", x := np.float32([[1, -1, -4, -5], [-1, -2, -9, 3]]))
    status, text, _ = command(
        capsys, "inspect", saved(graph, "m.onnx"), "--inputs", "x.npy", "--json", "i.json", "--html", "i.html"
    )
    assert status == 0
    assert "-1 to 1" in text
    with open("i.json") as file:
        elu, prelu = json.load(file)["activations"]
    assert (elu["dead_share"], elu["saturated_share"], prelu["saturated_share"]) == (0.5, 0.25, None)
    assert elu["output_mean"] == pytest.approx(np.where(x < 0, np.expm1(x), x).mean())
    assert elu["time_share"] + prelu["time_share"] == pytest.approx(1)
    assert sum(elu["histograms"]["input"]["counts"]) == 8
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    with open("i.html", encoding="utf-8") as file:
        parser.feed(file.read())
    assert (tags.count("script"), tags.count("svg")) == (0, 4)


def test_inspect_times_a_float16_node_that_onnx_runtime_expands(capsys):
    command(capsys, "export", "prelu", "--dtype", "float16", "--shape", "100000", "-o", "m.onnx")
    command(capsys, "inspect", "m.onnx", "--json", "i.json")
    with open("i.json") as file:
        assert json.load(file)["activations"][0]["time_share"] > 0


def test_plot(capsys):
    from onnx_act.inspection import plots

    values = plots.curves(**plots.classic(activations=(), params={}, x_range=None, y_range=None)).axes[0]
    assert (values.get_xlim(), values.get_ylim()) == ((-10, 10), (-1, 1.6))
    assert [line.get_ydata()[0] for line in values.lines] == pytest.approx([0, -1, -2.5, -0.2, -0.5], abs=1e-4)
    stock, ours = plots.errors(["elu"], {}).axes[0].lines
    assert ours.get_ydata().max() <= 1 < 1e6 < stock.get_ydata().max()
    assert command(capsys, "plot", "--set", "elu.alpha=2", "--x-range=-3,1", "-o", "c.svg")[0] == 0
    assert ElementTree.parse("c.svg").getroot().tag.endswith("svg")
    for bad in (["-o", "c.gif"], ["--set", "relu.alpha=1", "-o", "c.png"], ["--x-range", "3,1", "-o", "c.png"]):
        assert command(capsys, "plot", *bad)[0] == 2


def test_bench(capsys):
    assert (
        command(
            capsys, "bench", "--activation", "prelu", "--dtype", "bfloat16,uint8", "--size", "100K", "--json", "b.json"
        )[0]
        == 0
    )
    with open("b.json") as file:
        results = {result["kernel"]: set(result["seconds"]) for result in json.load(file)["results"]}
    both = {"onnx-act", "ONNX Runtime", "copy"}
    assert results == {"prelu_bf16": both, "prelu_u8": both, "prelu_backward_bf16": {"onnx-act", "copy"}}
    assert "InferenceSession" in command(capsys, "bench", saved(conv_net(), "net.onnx"))[1]


def test_targets(capsys):
    status, text, _ = command(capsys, "targets")
    assert status == 0
    assert "natively" in text.splitlines()[1]
    assert all(name in text for name in ("x86-64-v4", "aarch64", "armv7", "riscv64", "wasm32", "cuda-sm_80"))
