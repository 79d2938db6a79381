import numpy as np
import onnx
import pytest

import onnx_act as oa
from helpers import EVERYTHING, WHERE_SLOW, assert_passed, normal, op_types, run
from onnx_act.definitions.catalogue import ROWS, entries
from onnx_act.models import finder
from onnx_act.models.exporting import has_own_operator
from onnx_act.models.loading import open_model
from onnx_act.models.scope import Scope
from onnx_act.validation import builtin
from onnx_act.validation.accuracy import judge
from onnx_act.validation.verdicts import GRAPH_FORM, STOCK
from onnx_act_kernels.dtypes import FLOAT_TYPES

each_entry = pytest.mark.parametrize("entry", entries(dtypes=FLOAT_TYPES), ids=lambda entry: entry.name)


@pytest.mark.parametrize(
    "entry",
    dict.fromkeys(entries(dtypes=["float32"]) + entries(WHERE_SLOW, dtypes=FLOAT_TYPES)),
    ids=lambda entry: entry.name,
)
def test_every_form_is_accurate_in_onnx_runtime(entry):
    assert_passed(builtin.check_exports([entry], "CPUExecutionProvider"))


@each_entry
@pytest.mark.parametrize("form", ["standard", "graph", "custom"])
def test_every_opset_passes_the_checker_and_runs_with_dynamic_dimensions(entry, form):
    feed = {name: normal(2, 3, 4, seed=at).astype(entry.dtype) for at, name in enumerate(entry.signature.elements)}
    stored = {name: np.float32([[0.25], [-2], [0.5]]) for name in entry.signature.broadcasts}
    params = {key: float(np.float32(value)) for key, value in entry.activation.defaults.items()}
    settings = {"backward": entry.backward, "dtype": entry.dtype, "shape": ("N", 3, None), "form": form}
    for opset in (13, 14, 17, 18, 20, 22, 24) if EVERYTHING else (13, 22):
        model = oa.export(entry.activation.name, opset=opset, **settings, **stored)
        onnx.checker.check_model(model, full_check=True)
        assert [value.name for value in model.graph.output] == list(entry.outputs)
        if opset <= 23 or entry.dtype == "float32":
            standard = STOCK if form == "standard" and has_own_operator(entry, opset) else GRAPH_FORM
            assert judge(entry, feed | stored, params, run(model, feed), standard).ok, opset


@pytest.mark.parametrize("activation", [row for row in ROWS if row.operator], ids=lambda row: row.name)
def test_the_standard_form_is_the_operator_from_its_first_opset_on(activation):
    operator = activation.operator
    if operator.since > onnx.defs.onnx_opset_version():
        pytest.skip("this onnx is too old for the operator")
    model = oa.export(activation.name, opset=max(operator.since, 13))
    onnx.checker.check_model(model, full_check=True)
    assert [op for op in op_types(model) if op != "Constant"] == [operator.op_type]
    (site,) = finder.find(Scope.of(open_model(model)))
    assert (site.entry.activation, site.params) == (activation, pytest.approx(activation.defaults))
    if not operator.scalars_are_inputs:
        assert {attribute.name for attribute in site.nodes[0].attribute} == {*activation.defaults, *operator.settings}
    if operator.since > 13:
        assert operator.op_type not in op_types(oa.export(activation.name, opset=operator.since - 1))


def test_the_default_versions():
    model = oa.export("elu")
    assert (model.ir_version, model.opset_import[0].version) == (8, 17)
    assert "Elu" not in op_types(oa.export("elu", form="graph"))


def test_a_slope_on_an_axis_keeps_its_own_shape_in_the_gradient():
    model = oa.export("prelu", backward=True, slope=[2, 3], axis=1, shape=(1, 2, 2))
    dx, dslope = run(model, {"dy": np.ones((1, 2, 2), "f4"), "x": -np.ones((1, 2, 2), "f4")})
    assert (dx.ravel().tolist(), dslope.tolist()) == ([2, 2, 3, 3], [-2, -2])
    assert oa.validate(model).ok


@pytest.mark.parametrize("entry", entries(WHERE_SLOW, dtypes=FLOAT_TYPES), ids=lambda entry: entry.name)
@pytest.mark.parametrize("form", ["standard", "graph", "custom"])
def test_the_validator_accepts_what_is_exported(entry, form):
    report = oa.validate(oa.export(entry.activation.name, backward=entry.backward, dtype=entry.dtype, form=form))
    assert_passed(report.checks)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("swoosh", {}, "unknown activation"),
        ("relu", {"alpha": 1}, "relu has no parameter alpha"),
        ("elu", {"slope": 1}, "elu has no parameter slope"),
        ("elu", {"opset": 12}, "choose one from 13"),
        ("elu", {"opset": 99}, "choose one from 13"),
        ("elu", {"form": "fast"}, "unknown form"),
        ("elu", {"dtype": "int8"}, "cannot export int8"),
        ("elu", {"shape": (-1, 3)}, "each dimension"),
        ("prelu", {"slope": [1, 2], "shape": (1, 2, 3)}, r"\(2, 1\)"),
        ("prelu", {"slope": np.ones((3, 2)), "shape": (1, 2)}, "does not broadcast"),
    ],
)
def test_what_cannot_work_is_refused(name, settings, message):
    with pytest.raises(oa.InputError, match=message):
        oa.export(name, **settings)
