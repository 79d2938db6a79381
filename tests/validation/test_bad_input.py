"""Bad input gets one line that names the cause, and status 2."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import command, conv_net, model, normal, saved


def nested(depth):
    graph = model("g (bool c, float[1] x) => (float[1] y) { y = Relu(x) }")
    for _ in range(depth):
        inner = onnx.helper.make_graph(graph.graph.node, "inner", [], graph.graph.output)
        other = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "other", [], graph.graph.output)
        del graph.graph.node[:]
        graph.graph.node.append(onnx.helper.make_node("If", ["c"], ["y"], then_branch=inner, else_branch=other))
    return graph


def calling(levels, body):
    header = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    functions = "".join(f"{header} F{at} (x) => (y) {{ {body.format(at + 1, at)} }}" for at in range(levels))
    last = f"{header} F{levels} (x) => (y) {{ y = Relu(x) }}"
    return model(f"g (float[1] x) => (float[1] y) {{ y = f.F0(x) }} {functions} {last}", domains=', "f": 1')


def escaping():
    net = conv_net()
    onnx.external_data_helper.set_external_data(net.graph.initializer[0], "../secret")
    net.graph.initializer[0].ClearField("raw_data")
    return net


BAD_MODELS = {
    "empty": (b"", "is empty"),
    "truncated": (conv_net().SerializeToString()[:500], "cut short"),
    "text": (b"hello, world\n" * 9, "not an ONNX model"),
    "a tensor": (onnx.numpy_helper.from_array(normal(3)).SerializeToString(), "not an ONNX model"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    "cycle": (
        model("g (float[1] x) => (float[1] y) { [loop] a = Add(x, y) [loop] y = Relu(a) }"),
        "cycle through the node 'loop'",
    ),
    "data outside": (escaping(), "outside its folder"),
    "deep": (nested(26), "over 24 deep"),
    "recursive": (calling(1, "y = f.F{1}(x)"), "over 24 deep, or without end"),
    "doubling": (calling(23, "a = f.F{0}(x) y = f.F{0}(a)"), "over 1,000,000 nodes"),
    "unknown operator": (model("g (float[1] x) => (float[1] y) { a = Nonesuch(x) y = Elu(a) }"), "Nonesuch"),
    "unknown domain": (
        model("g (float[1] x) => (float[1] y) { a = my.Op(x) y = Elu(a) }", domains=', "my": 1'),
        "'Op' of the domain 'my'",
    ),
    "undefined value": (model("g (float[1] x) => (float[1] y) { y = Elu(ghost) }"), "ghost"),
    "huge input": (model("g (float[99999, 99999] x) => (float[1] y) { a = ReduceSum(x) y = Elu(a) }"), "elements"),
    "huge tensor": (
        model("g (float[1] x) => (float[] y) { a = Expand(x, to) y = Elu(a) }", to=[99999, 99999]),
        "elements",
    ),
    "later release": (
        model("g (float[1] x) => (float[1] y) { y = Elu(x) }", domains=', "onnx_act": 2'),
        "upgrade onnx-act",
    ),
}


def assert_refused(result, cause):
    status, _, error = result
    assert (status, error.count("\n")) == (2, 1), error
    assert cause in error


@pytest.mark.parametrize("kind", BAD_MODELS)
@pytest.mark.parametrize("verb", ["validate", "inspect", "optimize"])
def test_bad_models(kind, verb, tmp_path, capsys):
    content, cause = BAD_MODELS[kind]
    (path := tmp_path / "my modèle.onnx").write_bytes(
        content if isinstance(content, bytes) else content.SerializeToString()
    )
    output = ["-o", tmp_path / "out.onnx"] if verb == "optimize" else []
    assert_refused(command(capsys, verb, path, *output), cause)
    assert list(tmp_path.iterdir()) == [path]


X = normal(1, 3, 8, 8)
BAD_INPUTS = {
    "pickle": (lambda file: pickle.dump(X, file), "pickled"),
    "objects": (lambda file: np.savez(file, x=np.array([{}], object)), "pickled"),
    "object array": (lambda file: np.save(file, np.array([{}], object)), "pickled"),
    "empty": (lambda file: None, "cannot read"),
    "cut": (lambda file: (np.savez(file, x=X), file.truncate(300)), "cannot read"),
    "lying header": (
        lambda file: np.lib.format.write_array_header_1_0(
            file, {"descr": "f4", "fortran_order": False, "shape": (1 << 40,)}
        ),
        "cannot read",
    ),
    "name": (lambda file: np.savez(file, image=X), "takes the inputs ['x'], but got ['image']"),
    "type": (lambda file: np.savez(file, x=X.astype("u1")), "is uint8, but the model takes float32"),
    "range": (lambda file: np.savez(file, x=X * np.float64(1e300)), "float32, which cannot hold its values"),
    "shape": (lambda file: np.save(file, X[0]), "has shape (3, 8, 8)"),
}


@pytest.mark.parametrize("kind", BAD_INPUTS)
def test_bad_input_files(kind, tmp_path, capsys):
    with (path := tmp_path / "inputs.npz").open("wb") as file:
        BAD_INPUTS[kind][0](file)
    assert_refused(
        command(capsys, "validate", saved(conv_net(), tmp_path / "net.onnx"), "--inputs", path), BAD_INPUTS[kind][1]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--shape", "N=999999999"], "over 268,435,456 elements"),
        (["--shape", "N=-1"], "negative size"),
        (["--shape", "1,4,8,8"], "the model takes ('N', 3, 8, 8)"),
        (["--shape", "M=2"], "not 'M'"),
        (["--shape", "big"], "--shape takes"),
        (["--inputs", "missing.npy"], "No such file"),
        (["--shard", "1/2"], "part of an exhaustive run"),
        (["--max-ulp", "nan"], "zero or more"),
        (["--against", "net.onnx", "--tolerance", "nan"], "zero or more"),
        (["--against", "net.onnx", "--tolerance", "inf"], "finite"),
        (["--json", "net.onnx"], "inputs are never changed"),
        (["--json", "net.onnx/report.json"], "cannot write"),
    ],
)
def test_bad_options(options, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(command(capsys, "validate", saved(conv_net(), "net.onnx"), *options), cause)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("kind", ["doubling", "huge input", "huge tensor", "deep"])
def test_limits_are_met_under_a_memory_cap(kind, tmp_path):
    code = (
        "import resource, onnx_act.cli; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2); onnx_act.cli.main()"
    )
    arguments = [sys.executable, "-c", code, "validate", saved(BAD_MODELS[kind][0], tmp_path / "big.onnx")]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert_refused((done.returncode, done.stdout, done.stderr), BAD_MODELS[kind][1])


def test_nesting_up_to_the_limit_and_unsorted_nodes_are_accepted(tmp_path, capsys):
    assert command(capsys, "validate", saved(calling(22, "y = f.F{0}(x)"), tmp_path / "deep.onnx"))[0] == 0
    unsorted = model("g (float[4] x) => (float[4] y) { y = Elu(a) a = Neg(x) }")
    assert command(capsys, "validate", saved(unsorted, tmp_path / "unsorted.onnx"))[0] == 0
