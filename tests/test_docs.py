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

from helpers import conv_net, normal, saved
from onnx_act.definitions.catalogue import ACTIVATIONS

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
        rows = {"forward": activation.forward_bound, "backward": activation.backward_bound}
        rows |= {"forward, default parameters": activation.bound_at_defaults} if activation.bound_at_defaults else {}
        for label, bound in rows.items():
            assert f"| `{activation.name}` {label} | {' | '.join(f'{ulp:g}' for ulp in bound)} |" in text


def test_the_main_job(tmp_path):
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
