"""What holds for every row of the catalogue."""

import inspect
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx_act as oa
from onnx_act.build import host
from onnx_act.definitions import operators
from onnx_act.definitions.activation import Entry
from onnx_act.definitions.catalogue import ROWS, entries
from onnx_act.definitions.reading import COMPOSITES
from onnx_act.models import finder
from onnx_act.models.loading import open_model
from onnx_act.models.scope import Scope
from onnx_act.validation.suite import call
from onnx_act_kernels import cache
from onnx_act_kernels.primitives import PRIMITIVES

GRAPH = """

@define
def Bent(x, height, alpha):
    return height * op.Abs(x) + alpha
"""
REFERENCE = """

@reference()
def bent(x, height, alpha=1.0):
    return np.where(x < 0, -height, height) * x + alpha
"""
ROW = 'ROWS = (Activation("bent", "Bent", _within(3), defaults={"alpha": 1.0}, broadcasts={"height": 0.5}),'
USES = """if True:
    import importlib.util, numpy as np, onnx_act as oa
    from onnx_act.build.bundles import compile_bundle

    x, expected = np.float32([0, 3, -3]), [16, 22, 22]
    assert oa.forward("bent", x, height=2, alpha=16).tolist() == expected
    assert np.allclose(oa.backward("bent", np.ones_like(x), x, 2, alpha=16)[0], [0, 2, -2])
    assert oa.quantized("bent", np.int8(x), 1, 0, 1, 0, height=2, alpha=16).tolist() == expected
    session = oa.InferenceSession(oa.export("bent", height=2, alpha=16, form="custom"))
    assert (session.replaced, session.run(None, {"x": x})[0].tolist()) == (1, expected)
    bundle = compile_bundle("host", "bundle", activations=["bent"], dtypes=["float16"], directions=["forward"])
    assert "void onnx_act_bent_f16(" in (bundle.folder / "onnx_act.h").read_text()
    assert oa.validate(oa.export("bent", form="graph")).ok
    if importlib.util.find_spec("torch"):
        import torch, onnx_act.torch

        layer = onnx_act.torch.Activation("bent", height=2, alpha=16)
        assert layer(torch.tensor(x)).tolist() == torch.vmap(layer)(torch.tensor(x)).tolist() == expected
"""


def test_a_new_activation_is_a_graph_a_reference_and_a_row(tmp_path):
    package = Path(shutil.copytree(Path(oa.__file__).parent, tmp_path / "onnx_act"))
    for name, edit in (
        ("definitions/graphs.py", lambda text: text + GRAPH),
        ("reference/__init__.py", lambda text: text + REFERENCE),
        ("definitions/catalogue.py", lambda text: text.replace("ROWS = (", ROW)),
    ):
        (package / name).write_text(edit((package / name).read_text("utf-8")), "utf-8")
    caches = {"ONNX_ACT_CACHE_DIR": str(tmp_path / "cache"), "ZIG_GLOBAL_CACHE_DIR": str(cache.root() / "zig")}
    done = subprocess.run(
        [sys.executable, "-c", USES], cwd=tmp_path, env=os.environ | caches, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("entry", entries(dtypes=["float32"]), ids=lambda entry: entry.function)
@pytest.mark.parametrize("library", [oa, oa.reference], ids=["kernels", "reference"])
def test_the_named_functions_have_the_rows_inputs_and_defaults(entry, library):
    parameters = inspect.signature(getattr(library, entry.function)).parameters
    assert [name for name in parameters if name not in ("axis", "out")] == list(entry.signature.inputs)
    assert {name: parameters[name].default for name in entry.params} == entry.activation.defaults


@pytest.mark.parametrize("entry", entries(dtypes=["float32"]), ids=lambda entry: entry.function)
def test_the_named_functions_pass_their_arguments_on(entry):
    random = np.random.default_rng(0)
    arguments = [*(random.normal(0, 2, 50).astype("f4") for _ in entry.inputs), *(0.3, 1.1)[: len(entry.params)]]
    actual, expected = (getattr(library, entry.function)(*arguments) for library in (oa, oa.reference))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def official_cases():
    """ONNX's own node cases, for each operator that an activation can have, on floats."""
    from onnx.backend.test.case import node

    known = {*operators.OP_TYPES, *PRIMITIVES, *COMPOSITES, "IsInf"}
    spelled = {op.lower() for op in known} | {"greater_equal", "less_equal"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for path in Path(node.__file__).parent.glob("*.py"):
            if path.stem in spelled:
                __import__(f"{node.__name__}.{path.stem}")
    return [
        case
        for case in node._NodeTestCases
        if len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in known
        and all("float" in tensor.dtype.name or tensor.dtype == bool for tensor in as_arrays(case.data_sets[0][0]))
    ]


def as_arrays(tensors):
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each) for each in tensors
    ]


def assert_as_expected(actual, case):
    (expected,) = as_arrays(case.data_sets[0][1])
    rtol, atol = (2e-2, 1e-2) if actual.itemsize == 2 else (1e-5, 3e-7)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=atol, err_msg=case.name)


def test_the_official_cases_of_each_activations_operator(official_cases):
    seen = set()
    for case in (case for case in official_cases if operators.activation_of(case.model.graph.node[0])):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        given = dict(zip([value.name for value in model.graph.input], as_arrays(case.data_sets[0][0]), strict=True))
        for value in list(model.graph.input[1:]):  # Clip's limits must be constants
            model.graph.initializer.append(onnx.numpy_helper.from_array(given[value.name], value.name))
            model.graph.input.remove(value)
        (site,) = finder.find(Scope.of(open_model(model)))
        tensors = {role: given[name] for role, name in site.free_inputs.items()} | site.constants
        assert_as_expected(call(site.entry, tensors, site.params)[0], case)
        seen.add(site.entry.activation)
    newest = onnx.defs.onnx_opset_version()
    assert seen == {row for row in ROWS if row.operator and row.operator.since <= newest}


def on_floats(case):
    """The case's node between casts, since an activation's inputs and output are floats."""
    node, inputs = case.model.graph.node[0], as_arrays(case.data_sets[0][0])
    names = [value.name for value in case.model.graph.input]
    casts = [
        onnx.helper.make_node("Cast", [f"float_{name}"], [name], to=onnx.TensorProto.BOOL if each.dtype == bool else 1)
        for name, each in zip(names, inputs, strict=True)
    ]
    nodes = [*casts, node, onnx.helper.make_node("Cast", node.output, ["float_output"], to=1)]
    given = [f"float_{name}" for name in names]
    return oa.define(onnx.helper.make_function("own", "Case", given, ["float_output"], nodes, case.model.opset_import))


def test_the_official_cases_of_every_operator_through_define(official_cases):
    calls = []
    for case in official_cases:
        inputs = as_arrays(case.data_sets[0][0])
        dtype = next((each.dtype for each in inputs if each.dtype != bool), np.dtype("f4"))
        x = np.broadcast_to(inputs[0], np.broadcast_shapes(*(each.shape for each in inputs)))
        calls.append((case, on_floats(case), [each.astype(dtype) for each in (x, *inputs[1:])]))
    host.prepare([Entry(activation.definition, "forward", inputs[0].dtype.name) for _, activation, inputs in calls])
    for case, activation, inputs in calls:
        assert_as_expected(activation(*inputs), case)
        assert_as_expected(activation.reference(*inputs), case)
    assert {"Add", "Pow", "Erf", "Cos", "Where", "Xor", "Clip", "Max"} <= {
        case.model.graph.node[0].op_type for case in official_cases
    }
