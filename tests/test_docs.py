"""The docs' `sh` and `python` blocks run as written. `console` blocks install, need a GPU or take minutes."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import EVERYTHING, FLOAT_PRIMITIVES, conv_net, normal, saved
from onnx_act.definitions.catalogue import ACTIVATIONS
from onnx_act_kernels.primitives import PRIMITIVES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if {"sh", "python"} & {b[0] for b in blocks(p)}], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path):
    if page.stem == "pytorch" and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    if page.stem == "bundles" and not (platform.machine() == "x86_64" and all(map(shutil.which, ("cmake", "c++")))):
        pytest.skip("needs x86-64, CMake and a C++ compiler")
    saved(conv_net(), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=normal(1, 3, 8, 8))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, file, text in blocks(page):
        if file:
            (tmp_path / file).write_text(text)
        elif command := {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}.get(language):
            done = subprocess.run([*command, text], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, text + done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_accuracy_table_is_the_catalogues():
    text = (ROOT / "docs/accuracy.md").read_text()
    for activation in ACTIVATIONS.values():
        usual, other, backward = map(as_documented, activation.bounds)
        cells = f"| `{activation.name}` | {usual} | {other if activation.defaults else ''} | {backward} |"
        assert cells.replace("|  |", "| |") in text
        assert [bound.half for bound in activation.bounds] == [1 if bound.float32 else 0 for bound in activation.bounds]


def as_documented(bound):
    figure = (
        f"{bound.float32:g}" if bound.float32 == bound.float64 else f"{bound.float32:g}; {bound.float64:g} in float64"
    )
    return f"{figure} \\*" if bound.conditioned else figure


def test_the_primitives_table_has_their_bounds():
    text = (ROOT / "docs/accuracy.md").read_text()
    documented = {
        op: float(bound) for bound, ops in re.findall(r"^\| ([\d.]+) \| (.*) \|$", text, re.M) for op in ops.split(", ")
    }
    rounding = [op for op in FLOAT_PRIMITIVES if PRIMITIVES[op].max_ulp]
    assert {op: documented[op] for op in rounding} == {op: PRIMITIVES[op].max_ulp for op in rounding}


def test_the_main_job(tmp_path):
    if not EVERYTHING:
        pytest.skip("set ONNX_ACT_TEST_EVERYTHING; the job repeats the checks of other tests")
    arguments = [
        ROOT / "tools/export_and_validate.py",
        saved(conv_net(), tmp_path / "net.onnx"),
        "-o",
        tmp_path / "out",
    ]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "OK: 4 pass"), done.stderr
    assert len(list(tmp_path.glob("out/*.onnx"))) == 2 * len(ACTIVATIONS)


def test_the_training_experiment(tmp_path):
    if not all(map(importlib.util.find_spec, ("torch", "sklearn"))):
        pytest.skip("needs PyTorch and scikit-learn")
    arguments = [ROOT / "tools/train_digits.py", "--seeds", "1", "--epochs", "4", "-o", tmp_path]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    accuracies = [float(line.split()[1].rstrip("%")) for line in done.stdout.splitlines() if line.endswith("valid")]
    assert len(accuracies) == 5
    assert min(accuracies) > 85
