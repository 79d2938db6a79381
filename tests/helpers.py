"""Small models and commands for the tests."""

import os
import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import onnx_act as oa
from onnx_act.cli import main
from onnx_act.definitions.catalogue import ACTIVATIONS
from onnx_act.models.loading import open_model
from onnx_act.models.scope import attributes
from onnx_act.ort import runtime, swapping
from onnx_act_kernels.primitives import IN_ONNX, PRIMITIVES

EVERYTHING = bool(os.environ.get("ONNX_ACT_TEST_EVERYTHING"))
EVERY_TARGET = bool(os.environ.get("ONNX_ACT_TEST_EVERY_TARGET"))
ONE_OF_EACH_KIND = ("prelu", "elu", "gelu", "swiglu")
"""With a sum, with a parameter, with a long formula, and with two inputs."""
WHERE_SLOW = tuple(ACTIVATIONS) if EVERYTHING else ONE_OF_EACH_KIND
"""The activations for tests that take seconds for each."""
FLOAT_PRIMITIVES = [op for op, row in IN_ONNX.items() if row.arguments in ("f", "ff")]


def activations_for(target):
    """Each target tries every primitive, but a whole catalogue takes minutes, so only the two most used get that."""
    return WHERE_SLOW if EVERY_TARGET or target in ("aarch64", "x86-64-v3") else ONE_OF_EACH_KIND


def model(text, opset=17, ir_version=8, domains="", **constants):
    """From ONNX's text syntax. The keyword arguments become initializers; floats that are not arrays are float32."""
    proto = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset} {domains}]> {text}')
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 and not isinstance(value, np.ndarray) else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def defined(body, inputs="x", name="own", per_element=(), opset=22, **constants):
    """An activation from nodes in ONNX's text syntax. Its output is y."""
    declared = ", ".join(f"float[] {each}" for each in inputs.split())
    return oa.define(
        model(f"{name} ({declared}) => (float[] y) {{ {body} }}", opset, **constants), per_element=per_element
    )


def one_primitive(op):
    row = PRIMITIVES[op]
    inputs = ["x", "other"][: len(row.arguments)]
    call = f"{op}({', '.join(inputs)})"
    body = f"c = {call} y = Cast<to = 1>(c)" if row.gives_condition else f"y = {call}"
    return defined(body, " ".join(inputs), name=f"just_{op}", per_element=inputs[1:])


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def conv_net(activation="PRelu(a, slope)", channels=8, **constants):
    text = f"""net (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {{
        [first] a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        [act] b = {activation}
        [last] y = Conv(b, w2)
    }}"""
    weights = {"w1": normal(channels, 3, 3, 3, scale=0.3), "w2": normal(4, channels, 1, 1, seed=1)}
    if "slope" in activation:
        weights["slope"] = normal(channels, 1, 1, seed=2)
    return model(text, **weights | constants)


def run(source, feed, library=False):
    """In stock ONNX Runtime."""
    content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    options = runtime.options(1, library_for(content) if library else None)
    return runtime.run(ort.InferenceSession(content, options), feed)


def library_for(source):
    """The catalogue's where that serves, because each model's own takes a moment to link."""
    has_own_kernels = any(function.doc_string for function in open_model(source).proto.functions)
    return oa.get_library_path(source if has_own_kernels else None)


def final_graph(source, monkeypatch, threads=1):
    """The operators that the session ends up with. One of our kernels goes by its name, such as `elu_f32`."""
    seen, finish = [], swapping.Swap.finish

    def spy(swap, optimized):
        seen.append(optimized.proto)
        return finish(swap, optimized)

    with monkeypatch.context() as patch:
        patch.setattr(swapping.Swap, "finish", spy)
        oa.InferenceSession(source, runtime.options(threads))
    names = [attributes(node).get("kernel", node.op_type.encode()).decode() for node in seen[0].graph.node]
    return [re.sub(r"_[0-9a-f]{12}$", "", name) for name in names]


def op_types(proto):
    return [node.op_type for node in proto.graph.node]


def saved(proto, path, **options):
    onnx.save(proto, path, **options)
    return path


def command(capsys, *arguments):
    """The exit status, standard output and standard error of `onnx-act`."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return (stop.value.code, *capsys.readouterr())


def assert_passed(checks):
    checks = list(checks)
    assert checks
    problems = [check.describe() for check in checks if check.status != "pass"]
    assert not problems, "\n".join(problems)


def each_way(source, feed):
    """The outputs through the session and through each optimised file."""
    custom, standard = oa.optimize(source), oa.optimize(source, "standard")
    for rewritten in (custom, standard):
        if all(value.type.tensor_type.HasField("shape") for value in (*rewritten.graph.input, *rewritten.graph.output)):
            onnx.checker.check_model(rewritten, full_check=True)
    assert {node.domain for node in standard.graph.node} <= {"", "com.microsoft"}
    sessions = [runtime.run(oa.InferenceSession(each, runtime.options(1)), feed) for each in (source, custom)]
    return [*sessions, run(custom, feed), run(custom, feed, library=True), run(standard, feed)]


def assert_same(source, feed, expected=None, replaced=None, tolerance=2e-5):
    expected = run(source, feed) if expected is None else expected
    for way, outputs in enumerate(each_way(source, feed)):
        for actual, wanted in zip(outputs, expected, strict=True):
            scale = np.abs(np.nan_to_num(np.asarray(wanted, float), posinf=0, neginf=0)).max(initial=1)
            assert actual.shape == np.shape(wanted)
            np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance * scale, err_msg=f"way {way}")
    assert replaced is None or oa.InferenceSession(source).replaced == replaced
