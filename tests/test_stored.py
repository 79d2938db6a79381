"""One sample of each stored format's every version. Add new ones beside them, and never change one."""

import re
from pathlib import Path

import numpy as np
import onnx

import onnx_act as oa
from helpers import run
from onnx_act.build import cpu_bundle, manifest
from onnx_act.validation.report import Report

STORED = Path(__file__).parent / "stored"


def test_a_version_1_model():
    text = (STORED / "model_v1.onnxtxt").read_text()
    model = onnx.parser.parse_model(re.sub(r"(: float = \d+)(?=[,>])", r"\1.0", text))  # older parsers need the point
    assert {node.op_type for node in model.graph.node} == {"FinitePRelu", "Selu", "Elu_u8"}
    feed = {"x": np.float32([[-1, -1], [4, 0]]), "codes": np.uint8([[0, 120], [128, 200]])}
    for y, z in (run(model, feed), run(model, feed, library=True), oa.InferenceSession(model).run(None, feed)):
        np.testing.assert_allclose(y, [[np.expm1(-2), np.expm1(-3)], [2, 0]], rtol=1e-6)
        assert z.tolist() == [[120, 123], [128, 200]]


def test_a_version_1_report(tmp_path):
    report = Report.read_json(STORED / "report_v1.json")
    assert [check.status for check in report.checks] == ["fail", "fail", "pass", "pass"]
    report.write_json(tmp_path / "again.json")
    assert Report.read_json(tmp_path / "again.json") == report


def test_a_version_1_manifest():
    bundle = manifest.read(STORED / "bundle_v1")
    assert [entry.name for entry in bundle.entries] == ["elu_f32", "elu_backward_f32"]
    assert (cpu_bundle.target_of(bundle).arch, cpu_bundle.target_of(bundle).features) == ("aarch64", ("neon",))


def test_a_version_2_manifest():
    bundle = manifest.read(STORED / "bundle_v2")
    assert [entry.name for entry in bundle.entries] == [
        "gelu_f32",
        "gelu_backward_f32",
        "bent_f32",
        "bent_backward_f32",
    ]
    assert bundle.entries[-1].outputs == ("dx", "dbeta")


def test_a_version_1_definition_in_a_model():
    session, x = oa.InferenceSession(onnx.load(STORED / "definition_v1.textproto")), np.float32([[1, 3]])
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x * np.tanh(x * [2, -1]), rtol=1e-6)
    assert session.replaced == 1


def test_a_version_1_definition_of_a_fused_region():
    stored, x = onnx.load(STORED / "fused_region_v1.textproto"), np.linspace(-3, 3, 4096, dtype="f4").reshape(-1, 2)
    session, biased = oa.InferenceSession(stored), x + np.float32([1, -1])
    for (y,) in (run(stored, {"x": x}), run(stored, {"x": x}, library=True), session.run(None, {"x": x})):
        np.testing.assert_allclose(y, np.where(biased > 0, biased, 0.5 * np.expm1(biased)), atol=1e-6)
    assert session.replaced == 1
