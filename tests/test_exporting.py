import numpy as np
import onnx
import pytest

import onnx_act as oa
from helpers import assert_passed, normal, op_types, run
from onnx_act.definitions.catalogue import ACTIVATIONS, FLOAT_TYPES, entries
from onnx_act.models.exporting import FLOAT64_OPSETS
from onnx_act.validation import builtin
from onnx_act.validation.accuracy import GRAPH_FORM, STOCK, judge

each_entry = pytest.mark.parametrize("entry", entries(dtypes=FLOAT_TYPES), ids=lambda entry: entry.name)


@each_entry
def test_every_form_is_accurate_in_onnx_runtime(entry):
    assert_passed(builtin.check_exports([entry], "CPUExecutionProvider"))


@each_entry
@pytest.mark.parametrize("form", ["standard", "graph", "custom"])
def test_every_opset_passes_the_checker_and_runs_with_dynamic_dimensions(entry, form):
    name, slope = entry.activation.name, np.float32([[0.25], [-2], [0.5]]) if entry.activation.has_slope else None
    tensors = {role: slope if role == "slope" else normal(2, 3, 4).astype(entry.dtype) for role in entry.inputs}
    params = {key: float(np.float32(value)) for key, value in entry.activation.defaults.items()}
    stock = form == "standard" and not entry.backward
    for opset in range(13, 24):
        settings = {
            "backward": entry.backward,
            "dtype": entry.dtype,
            "slope": slope,
            "shape": ("N", 3, None),
            "opset": opset,
            "form": form,
        }
        if stock and entry.dtype == "float64" and opset not in FLOAT64_OPSETS.get(entry.activation.op_type, [opset]):
            with pytest.raises(oa.InputError, match="use the form 'graph' or 'custom', or opset 18"):
                oa.export(name, **settings)
            continue
        model = oa.export(name, **settings)
        onnx.checker.check_model(model, full_check=True)
        outputs = run(model, {role: tensor for role, tensor in tensors.items() if role != "slope"})
        assert [value.name for value in model.graph.output] == list(entry.outputs)
        assert judge(entry, tensors, params, outputs, STOCK if stock else GRAPH_FORM).ok


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_the_standard_form_is_one_node_with_its_attributes_spelled_out(activation):
    model = oa.export(activation.name)
    assert (model.ir_version, model.opset_import[0].version, op_types(model)) == (8, 17, [activation.op_type])
    assert {attribute.name: attribute.f for attribute in model.graph.node[0].attribute} == pytest.approx(
        activation.defaults
    )
    assert activation.op_type not in op_types(oa.export(activation.name, form="graph"))


def test_a_slope_on_an_axis_keeps_its_own_shape_in_the_gradient():
    model = oa.export("prelu", backward=True, slope=[2, 3], axis=1, shape=(1, 2, 2))
    dx, dslope = run(model, {"dy": np.ones((1, 2, 2), "f4"), "x": -np.ones((1, 2, 2), "f4")})
    assert (dx.ravel().tolist(), dslope.tolist()) == ([2, 2, 3, 3], [-2, -2])
    assert oa.validate(model).ok


@each_entry
@pytest.mark.parametrize("form", ["graph", "custom"])
def test_the_validator_accepts_what_is_exported(entry, form):
    report = oa.validate(oa.export(entry.activation.name, backward=entry.backward, dtype=entry.dtype, form=form))
    assert_passed(report.checks)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gelu", {}, "unknown activation"),
        ("relu", {"alpha": 1}, "relu has no parameter alpha"),
        ("elu", {"slope": 1}, "elu has no slope"),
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
