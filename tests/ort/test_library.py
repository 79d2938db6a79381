"""The custom-op library on its own."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnx_act as oa
from helpers import conv_net, model, normal, run, saved
from onnx_act.build import operators
from onnx_act.ort import runtime
from onnx_act_kernels import toolchain

OURS = ', "onnx_act": 1'


def setting(name):
    return os.environ.get(name) or pytest.skip(f"set {name}; .ci/run shows how")


def test_the_kernel_runs_with_the_library_and_the_body_without():
    exported, x = oa.optimize(oa.export("elu")), {"x": np.float32([-1e-8])}
    assert run(exported, x, library=True)[0] == np.float32(-1e-8)
    assert run(exported, x)[0] == 0


@pytest.mark.parametrize("slope_shape", [(), (1,), (5,), (3, 1, 1), (4, 1), (3, 1, 5), (2, 1, 4, 1), (2, 3, 4, 5)])
@pytest.mark.parametrize("batch", [2, 0])
def test_any_broadcast_given_at_run_time(slope_shape, batch):
    graph = model(
        "g (float[] dy, float[] x, float[] s) => (float[] a, float[] b) { a, b = onnx_act.PReluBackward(dy, x, s) }",
        domains=OURS,
    )
    x, slope = normal(batch, 3, 4, 5), np.asarray(normal(*slope_shape, seed=1))
    slope = slope[:batch] if slope.ndim == 4 else slope
    for actual, expected in zip(
        run(graph, {"dy": x, "x": x, "s": slope}, True), oa.reference.prelu_backward(x, x, slope), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_an_illegal_slope_at_run_time_names_both_shapes():
    graph = model("g (float[] x, float[] s) => (float[] y) { y = onnx_act.PRelu(x, s) }", domains=OURS)
    with pytest.raises(oa.InputError, match=r"slope of shape \(3, 2\) does not fit x of shape \(1, 2\)"):
        run(graph, {"x": normal(1, 2), "s": normal(3, 2)}, True)


def test_shapes_are_inferred_but_an_unknown_rank_is_not_taken_for_a_scalar():
    text = "g (float%s x) => (float[] y, int64[] s) { y = onnx_act.Relu(x) s = Shape(y) }"
    session = ort.InferenceSession(
        model(text % "[N, 3]", domains=OURS).SerializeToString(), runtime.options(1, oa.get_library_path())
    )
    assert session.get_outputs()[0].shape == ["N", 3]
    assert run(model(text % "[]", domains=OURS), {"x": normal(2, 3)}, True)[1].tolist() == [2, 3]


def test_an_input_that_is_still_needed_is_not_overwritten():
    graph = model("g (float[4] x) => (float[4] y) { a = Neg(x) b = onnx_act.Relu(a) y = Add(a, b) }", domains=OURS)
    assert run(graph, {"x": np.float32([1, -1, 2, -2])}, True)[0].tolist() == [-1, 2, -2, 4]


def test_on_the_sessions_threads_and_registered_twice():
    options, x = runtime.options(3, oa.get_library_path()), normal(1_000_003)
    options.register_custom_ops_library(oa.get_library_path())
    session = ort.InferenceSession(oa.export("selu", form="custom").SerializeToString(), options)
    del options
    assert np.array_equal(session.run(None, {"x": x})[0], oa.selu(x))


def test_our_declarations_match_the_real_header(tmp_path):
    include = setting("ONNX_ACT_ORT_INCLUDE")
    fields = re.findall(r"\*(\w+)", (operators.GLUE / "abi.h").read_text().rpartition("uint32_t version;")[2])
    assert len(fields) == 25
    lines = ['#include <onnxruntime_c_api.h>\n#include "abi.h"']
    lines.append(
        "#define SLOT(slot, name, parameters) _Static_assert(offsetof(OrtApi, name) == slot * sizeof(void *), #name);"
    )
    lines.append("OA_EACH_FUNCTION(SLOT)")
    equal = [(f"offsetof(OrtCustomOp, {name})", f"offsetof(oa_custom_op, {name})") for name in fields]
    equal += [("offsetof(OrtApiBase, GetVersionString)", "offsetof(oa_api_base, GetVersionString)")]
    equal += [
        ("(int)ORT_FAIL", "OA_FAIL"),
        ("(int)ORT_INVALID_ARGUMENT", "OA_INVALID_ARGUMENT"),
        ("INPUT_OUTPUT_VARIADIC", "2"),
    ]
    (tmp_path / "abi.c").write_text("\n".join(lines + [f'_Static_assert({a} == {b}, "{a}");' for a, b in equal]))
    toolchain.zig("cc", "-c", "-I", include, "-I", operators.GLUE, "abi.c", "-o", "abi.o", cwd=tmp_path)
    assert (tmp_path / "abi.o").exists()


def test_it_loads_from_c_with_no_python(tmp_path):
    include = Path(setting("ONNX_ACT_ORT_INCLUDE"))
    runtime_library = next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so*"))
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime_library)
    toolchain.zig(
        "cc", "-w", "-I", include, Path(__file__).with_name("load.c"), "libonnxruntime.so.1", "-o", "load", cwd=tmp_path
    )
    path = saved(oa.optimize(oa.export("elu")), tmp_path / "elu.onnx")
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [tmp_path / "load", oa.get_library_path(), path], capture_output=True, text=True, env=environment, cwd=tmp_path
    )
    assert done.stdout == "-1e-08\n", done.stderr


def test_it_loads_in_an_older_release(tmp_path):
    python_with_older, x = setting("ONNX_ACT_OLD_ORT"), normal(1, 3, 8, 8)
    np.save(tmp_path / "x.npy", x)
    saved(oa.optimize(conv_net()), tmp_path / "net.onnx")
    saved(oa.optimize(oa.export("elu")), tmp_path / "elu.onnx")
    code = """if True:
        import sys, numpy as np, onnxruntime as ort
        options = ort.SessionOptions()
        options.register_custom_ops_library(sys.argv[1])
        run = lambda path, options, x: ort.InferenceSession(path, options).run(None, {"x": x})[0]
        np.save("y.npy", [run("net.onnx", each, np.load("x.npy")) for each in (options, None)])
        print(ort.__version__[:4], *run("elu.onnx", options, np.float32([-1e-8])))"""
    command = [python_with_older, "-I", "-c", code, oa.get_library_path()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "1.18 -1e-08\n", done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), run(conv_net(), {"x": x}) * 2, rtol=1e-4, atol=1e-5)


def test_nameless_dimensions_are_not_taken_to_be_equal():
    text = """g (float[?] x) => (float[?] y) {
        a = onnx_act.Relu(x) b = Concat<axis = 0>(a, a) c = Concat<axis = 0>(b, b) d = onnx_act.Relu(c) y = Neg(d) }"""
    assert run(model(text, domains=OURS), {"x": np.float32([1, -1])}, True)[0].tolist() == [-1, 0] * 4
