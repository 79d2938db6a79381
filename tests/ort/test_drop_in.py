"""Whatever stock ONNX Runtime loads, the session loads; ordinary files are sped up, and the rest fall back."""

import os
import pickle
import subprocess
import sys
import tempfile
import textwrap

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile

import onnx_act as oa
from helpers import assert_same, command, conv_net, model, normal, op_types, run, saved
from onnx_act.build import session_library
from onnx_act.ort import attempt, runtime, swapping
from random_networks import quantized

FEED = {"x": normal(2, 3, 8, 8)}
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def assert_runs_conv_net(session, replaced=1):
    np.testing.assert_allclose(session.run(None, FEED)[0], run(conv_net(), FEED)[0], rtol=1e-5, atol=1e-5)
    assert session.replaced == replaced


def in_new_process(code, *arguments, **environment):
    preamble = "import os, sys, warnings, numpy as np, onnx_act as oa, onnxruntime as ort\n"
    words = [sys.executable, "-c", preamble + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_branches_that_read_a_converted_value(kind):
    onnx_type, dtype = ("float16", "f2") if kind == "float16" else ("float", "f4")
    text = f"""g ({onnx_type}[1, 16, 8, 8] x, bool c) => ({onnx_type}[1, 16, 8, 8] y) {{ a = Conv(x, w)
        y = If(c) <then_branch = t () => ({onnx_type}[1, 16, 8, 8] p) {{ q = Conv(a, w) p = Elu(q) }},
            else_branch = e () => ({onnx_type}[1, 16, 8, 8] r) {{ s = Conv(a, w) r = Elu(s) }}> }}"""
    net = model(text, w=normal(16, 16, 1, 1, scale=0.25).astype(dtype))
    feed = {"x": normal(1, 16, 8, 8).astype(dtype), "c": np.array(True)}
    if kind == "int8":
        net = quantized(net, [feed], extra_options={"EnableSubgraph": True})
    assert_same(net, feed, replaced=2, tolerance=1e-2)


def linked_like_a_hugging_face_cache(path):
    (blobs := path.parent / "blobs").mkdir()
    (snapshot := path.parent / "snapshots/1f").mkdir(parents=True)
    for blob, name in (("aa", path.name), ("bb", "weights.bin")):
        (path.parent / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / path.name


def hard_linked(path):
    os.link(path.with_name("weights.bin"), path.with_name("second name"))
    return path


def in_a_linked_folder(path):
    path.with_name("link").symlink_to(path.parent)
    return path.with_name("link") / path.name


@pytest.mark.parametrize("link", [linked_like_a_hugging_face_cache, hard_linked, in_a_linked_folder])
@pytest.mark.parametrize("slope", [normal(8, 1, 1), np.full((8, 1, 1), 0.5, "f4")])
def test_linked_external_data(link, slope, tmp_path, capsys):
    net = conv_net("PRelu(a, slope) c = Elu(b)", slope=slope)
    net.graph.node[-1].input[0] = "c"
    expected = run(net, FEED)
    path = link(saved(net, tmp_path / "net.onnx", **EXTERNAL))
    assert_same(path, FEED, expected)
    assert oa.InferenceSession(path).decisions[-1].changed
    assert oa.validate(path).ok
    assert command(capsys, "optimize", path, "-o", tmp_path / "out/fast.onnx")[0] == 0
    np.testing.assert_allclose(run(tmp_path / "out/fast.onnx", FEED)[0], expected[0], atol=1e-5)


@pytest.mark.parametrize("use", [oa.InferenceSession, oa.optimize, oa.validate])
def test_a_link_to_a_strangers_file_is_not_followed(use, tmp_path):
    (tmp_path / "model").mkdir()
    path = saved(conv_net(), tmp_path / "model/net.onnx", **EXTERNAL)
    path.with_name("weights.bin").rename(tmp_path / "secret")
    path.with_name("weights.bin").symlink_to(tmp_path / "secret")
    with pytest.raises(oa.InputError, match="outside its folder"):
        use(path)


def test_a_constant_of_shape_value_in_external_data(tmp_path):
    text = """g (float[2] x) => (float[2] y) {
        s = Shape(x) c = ConstantOfShape<value = float[1] {0}>(s) a = Add(x, c) y = Elu(a) }"""
    graph = model(text)
    graph.graph.node[1].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([3])))
    path = saved(graph, tmp_path / "net.onnx", convert_attribute=True, **EXTERNAL)
    assert (tmp_path / "weights.bin").stat().st_size == 4
    assert_same(path, {"x": np.float32([-1, 2])}, [[2, 5]], replaced=1)
    assert oa.validate(path).ok


@pytest.mark.parametrize("opset", [14, 16])
def test_a_function_at_an_older_opset_than_its_model(opset):
    text = f"""g (float[2] x) => (float[2] y) {{ y = local.F(x, k) }}
        <domain: "local", opset_import: ["": {opset}]> F (x, k) => (y) {{ a = PRelu(x, k) y = Elu(a) }}"""
    graph = model(text, domains=', "local": 1', k=[0.01, 2.0])
    assert_same(graph, {"x": np.float32([-100, 2])}, replaced=2)
    assert oa.validate(graph).ok


@pytest.mark.parametrize("library", [False, True])
def test_a_graph_that_onnx_runtime_saved_after_our_library_was_loaded(library, tmp_path):
    oa.InferenceSession(conv_net())
    options = runtime.options(1, oa.get_library_path() if library else None)
    options.optimized_model_filepath = str(path := tmp_path / "saved.onnx")
    ort.InferenceSession((oa.optimize(conv_net()) if library else conv_net()).SerializeToString(), options)
    assert library or {item.domain: item.version for item in onnx.load(path).opset_import}["onnx_act"] == 1000
    assert_runs_conv_net(oa.InferenceSession(path))
    np.testing.assert_allclose(run(oa.optimize(path, "standard"), FEED)[0], run(conv_net(), FEED)[0], atol=1e-5)


@pytest.mark.parametrize("name", ["net.ort", "NET.ORT", "net.bin"])
@pytest.mark.parametrize("with_our_nodes", [False, True])
def test_the_runtimes_own_format(name, with_our_nodes, tmp_path):
    options = runtime.options(1, oa.get_library_path() if with_our_nodes else None)
    options.optimized_model_filepath = str(path := tmp_path / name)
    options.add_session_config_entry("session.save_model_format", "ORT")
    if with_our_nodes:
        ort.InferenceSession(oa.optimize(conv_net()).SerializeToString(), options)
    else:
        assert_runs_conv_net(oa.InferenceSession(conv_net(), options))
    assert path.read_bytes()[4:8] == b"ORTM"
    loading = ort.SessionOptions()
    if name == "net.bin":
        loading.add_session_config_entry("session.load_model_format", "ORT")
    assert_runs_conv_net(oa.InferenceSession(path, loading), replaced=0)
    assert_runs_conv_net(oa.InferenceSession(path.read_bytes()), replaced=0)


@pytest.mark.parametrize("old", [b"NODE", b"VALUE", b"SLOPE"])
def test_a_name_that_is_not_utf_8(old):
    text = "g (float[2] x) => (float[2] y) { [NODE] VALUE = PRelu(x, SLOPE) y = Neg(VALUE) }"
    content = model(text, SLOPE=[2.0, 3.0]).SerializeToString().replace(old, b"\xe9\xff" + old[2:])
    assert_same(content, {"x": np.float32([-1, -1])}, replaced=1)
    assert oa.validate(content).ok


def test_an_ordinary_load_prints_nothing(tmp_path, capfd):
    oa.get_library_path(conv_net())
    capfd.readouterr()
    oa.InferenceSession(saved(conv_net(), tmp_path / "net.onnx", **EXTERNAL))
    oa.InferenceSession(conv_net(), ort.SessionOptions())
    assert capfd.readouterr() == ("", "")


def test_what_wrappers_read_is_what_was_given(tmp_path):
    path, options = saved(conv_net(), tmp_path / "net.onnx"), ort.SessionOptions()
    for source in (path, path.read_bytes()):
        ours, stock = oa.InferenceSession(source, options), ort.InferenceSession(source, options)
        assert (ours._model_path, ours._model_bytes) == (stock._model_path, stock._model_bytes)
        assert ours._sess_options.graph_optimization_level == stock._sess_options.graph_optimization_level
        assert vars(stock).keys() <= vars(ours).keys()


def test_set_providers_keeps_the_fallback_off_and_does_not_construct_a_subclass_again():
    class Wrapper(oa.InferenceSession):
        def __init__(self):
            super().__init__(conv_net())

    session = Wrapper()
    session.disable_fallback()
    session.set_providers([runtime.CPU])
    assert not session._enable_fallback
    assert_runs_conv_net(session)


def test_errors_are_stocks_with_our_explanation(tmp_path, capsys):
    with pytest.raises(NoSuchFile, match="cannot read") as raised:
        oa.InferenceSession(tmp_path / "missing.onnx")
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), oa.InputError)
    with pytest.raises(InvalidProtobuf, match="Git LFS pointer"):
        oa.InferenceSession(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(TypeError):
        oa.InferenceSession(3)
    assert capsys.readouterr().out == ""


def test_patching_by_function_by_context_and_by_assignment(monkeypatch):
    content, stock = conv_net().SerializeToString(), ort.InferenceSession
    monkeypatch.setattr(ort, "InferenceSession", stock)  # so that it is put back whatever happens
    with oa.patch_onnxruntime():
        with oa.patch_onnxruntime():
            assert ort.InferenceSession(content).replaced == 1
        assert oa.validate(conv_net("Elu(a)"), max_ulp=4).problems  # the validator still judges the real stock
    assert ort.InferenceSession is stock
    oa.patch_onnxruntime()
    assert ort.InferenceSession is oa.InferenceSession
    code = "ort.InferenceSession = oa.InferenceSession; print(ort.InferenceSession(oa.export('elu')).replaced)"
    assert in_new_process(code) == "1\n"


def broken(*arguments, **options):
    raise KeyError("the unforeseen")


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (swapping.Swap, "prepare", broken, "the unforeseen"),
        (swapping.Swap, "finish", broken, "the unforeseen"),
        (swapping.Swap, "finish", lambda swap, optimized: optimized.proto.graph.node.pop(0), "input"),
        (tempfile, "tempdir", "/no/such/folder", "/no/such/folder"),
        (session_library, "path", lambda: __file__, "Failed to load library"),
    ],
)
def test_a_failed_step_loads_the_callers_model_with_one_warning(owner, name, value, cause, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    options = runtime.options(2)
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        session = oa.InferenceSession(conv_net(), options)
    assert [each.filename for each in warned] == [__file__]
    assert [(each.node, each.changed, cause in each.reason) for each in session.decisions] == [("act", False, True)]
    assert (options.intra_op_num_threads, options.optimized_model_filepath) == (2, "")
    assert_runs_conv_net(session, replaced=0)


FALLS_BACK = """
    {}
    for source in (oa.export("elu"), oa.export("elu", form="custom"), oa.export("elu", dtype="float64", opset=18)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            session = oa.InferenceSession(source)
        dtype = "f8" if "double" in session.get_inputs()[0].type else "f4"
        print(f"{{session.run(None, {{'x': -np.ones(1, dtype)}})[0][0]:.4f}}", len(caught), caught[0].message)
"""


@pytest.mark.parametrize(
    ("setup", "cache", "cause"),
    [
        ("", "a file/cache", "cannot use the cache"),
        ("sys.frozen = True", "cache", "is an application"),
        ("sys.executable = '/opt/my-server'", "cache", "is an application"),
    ],
)
def test_without_a_cache_or_a_compiler(setup, cache, cause, tmp_path):
    (tmp_path / "a file").touch()
    lines = in_new_process(FALLS_BACK.format(setup), ONNX_ACT_CACHE_DIR=str(tmp_path / cache)).splitlines()
    assert [line.startswith("-0.6321 1 ") and cause in line for line in lines] == [True] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE")
def test_a_full_temporary_folder():
    setup = (
        "import resource; oa.InferenceSession(oa.export('elu')); resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))"
    )
    assert [line[:10] for line in in_new_process(FALLS_BACK.format(setup)).splitlines()] == ["-0.6321 1 "] * 3


def test_a_model_that_stock_refuses_still_loads_without_our_library(monkeypatch):
    monkeypatch.setattr(attempt, "for_model", broken)
    with pytest.warns(RuntimeWarning, match="the unforeseen"):
        session = oa.InferenceSession(
            model("g (double[1] x) => (double[1] y) { y = Selu<gamma = 2.0, alpha = 1.0>(x) }", 11)
        )
    assert session.run(None, {"x": -np.ones(1)})[0] == pytest.approx(2 * np.expm1(-1), rel=1e-14)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_while_another_thread_loads_with_options():
    code = """
        import signal, threading, time
        from onnx_act.ort import options as borrowing
        model, options, inside = oa.export("elu"), ort.SessionOptions(), threading.Event()
        oa.InferenceSession(model, options)

        def slow_load():
            with borrowing.borrowed(options, intra_op_num_threads=7):
                inside.set()
                time.sleep(0.3)

        threading.Thread(target=slow_load).start()
        inside.wait()
        if not os.fork():
            signal.alarm(30)
            print(options.intra_op_num_threads, oa.InferenceSession(model, options).replaced, flush=True)
            os._exit(0)
        os.wait()"""
    assert in_new_process(code) == "0 1\n"


@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "backward", "bfloat16"])
def test_another_provider_sees_standard_operators_in_an_optimised_file(kind, monkeypatch, tmp_path):
    net, feed = conv_net(), FEED
    if kind == "int8":
        net = quantized(net, [feed])
    optimised = oa.optimize(net)
    if kind in ("float16", "bfloat16", "backward"):
        dtype = "float32" if kind == "backward" else kind
        optimised = net = oa.export("prelu", backward=kind == "backward", dtype=dtype, form="custom", slope=[0.5, 2])
        feed = {value.name: normal(3, 2).astype(dtype) for value in net.graph.input}
    assert "onnx_act" in {node.domain for node in optimised.graph.node}
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", runtime.CPU])
    options = runtime.options(1, oa.get_library_path())
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "seen.onnx")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = oa.InferenceSession(optimised, options, ["CUDAExecutionProvider", runtime.CPU])
    seen = onnx.load(tmp_path / "seen.onnx")
    assert {node.domain for node in seen.graph.node} == {""}
    assert ("PRelu" in op_types(seen)) == (kind not in ("backward", "bfloat16"))
    assert {(each.changed, each.reason) for each in session.decisions} == {
        (False, "another provider has the whole model")
    }
    for actual, expected in zip(runtime.run(session, feed), run(net, feed), strict=True):
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=0.2 if kind == "int8" else 1e-5)


@pytest.mark.parametrize("between", ["Identity(a)", "Dropout(a)"])
@pytest.mark.parametrize("opset", [12, 17])
def test_a_float64_relu_before_a_clip_runs_everywhere(between, opset):
    text = f"g (double[2] x) => (double[2] y) {{ a = Relu(x) b = {between} y = Clip(b, low, high) }}"
    graph = model(text, opset, low=np.array(-1.0), high=np.array(1.0))
    assert_same(graph, {"x": np.array([-1.0, 2])}, [[0, 1]], tolerance=0)
    assert oa.validate(graph).ok


@pytest.mark.parametrize("opset", [7, 11, 13])
def test_a_float64_elu_at_an_old_opset_runs_everywhere(opset, tmp_path, capsys):
    graph = model("g (double[2] x) => (double[2] y) { y = Elu(x) }", opset)
    assert_same(graph, {"x": np.array([-1.0, 2])}, [[np.expm1(-1), 2]], replaced=1, tolerance=1e-14)
    path = saved(graph, tmp_path / "elu.onnx")
    assert command(capsys, "validate", path)[0] == 0
    for form in ("custom", "standard"):
        assert command(capsys, "optimize", path, "--form", form, "-o", tmp_path / "out.onnx")[0] == 0
        assert run(tmp_path / "out.onnx", {"x": np.array([-1.0, 2])})[0][0] == pytest.approx(np.expm1(-1))


@pytest.mark.parametrize("activation", ["PRelu(a, slope)", "Elu(a)"])
def test_optimize_then_quantize_then_validate(activation, tmp_path, capsys):
    quantised = quantized(oa.optimize(conv_net(activation)), [FEED])
    assert command(capsys, "validate", saved(quantised, tmp_path / "last.onnx"))[0] == 0
    assert_same(quantised, FEED, replaced=1, tolerance=2e-2)


def test_an_optimised_file_reports_the_shapes_that_stock_infers():
    content, shapes = oa.optimize(conv_net("PRelu(a, slope)")).SerializeToString(), []
    for make in (oa.InferenceSession, ort.InferenceSession):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("N", 2)
        shapes.append(make(content, options).get_outputs()[0].shape)
    assert shapes[0] == shapes[1]


def test_memory_statistics_are_written_beside_the_callers_model(tmp_path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.collect_node_memory_stats_to_file", "statistics.csv")
    with pytest.warns(RuntimeWarning, match="beside the model"):
        session = oa.InferenceSession(saved(conv_net(), tmp_path / "net.onnx"), options)
    assert_runs_conv_net(session, replaced=0)
    assert (tmp_path / "statistics.csv").exists()
