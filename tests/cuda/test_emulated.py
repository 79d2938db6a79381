"""The kernels' source is run on the CPU, block by block."""

import re
import subprocess

import numpy as np
import pytest

from emulated_gpu import ENTRIES, SOURCES, build_emulator, failures_on
from helpers import EVERYTHING, FLOAT_PRIMITIVES, one_primitive
from onnx_act.build import cuda_bundle
from onnx_act.build.bundles import compile_bundle
from onnx_act.definitions.catalogue import entries
from onnx_act.validation.cases import Case, cases, channel_tensors
from onnx_act.validation.verdicts import OUR_BOUNDS
from onnx_act_kernels import toolchain
from onnx_act_kernels.primitives import PRIMITIVES

# Several teams for a channel, ragged rows, channels last, a slope for each element, and more channels than a block.
SHAPES = [(3, 2, 4100), (20, 3, 70), (2, 5, 601), (5000, 8, 1), (3000, 3, 1), (3, 2500, 1), (9, 40, 49), (1, 300, 64)]


def batch_for(entry):
    batch = [case for at, case in enumerate(cases(entry, 8192)) if not case.prefix_of_first or at < 80 or at % 13 == 0]
    shapes = SHAPES if entry.signature.broadcasts else []
    random = np.random.default_rng(0)
    return batch + [Case(entry, channel_tensors(entry, shape, random), batch[0].params) for shape in shapes]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_the_kernels_logic_keeps_the_bounds(entry, emulator, bundle):
    assert failures_on(emulator, bundle, batch_for(entry)) == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1e-22, 1e-15, 1, 1e6, 1e17])
@pytest.mark.parametrize("shape", [(2, 2, 30000), (30000, 2, 1)])
def test_float32_sums_keep_the_bound_at_any_scale_and_where_every_term_has_one_sign(
    shape, scale, dtype, emulator, bundle
):
    (entry,) = entries(["prelu"], ["backward"], [dtype])
    tensors = channel_tensors(entry, shape, np.random.default_rng(0))
    tensors |= {name: (-abs(tensors[name].astype(float)) * scale).astype(dtype) for name in ("x", "dy")}
    assert failures_on(emulator, bundle, [Case(entry, tensors)]) == []


@pytest.mark.skipif(not EVERYTHING, reason="set ONNX_ACT_TEST_EVERYTHING")
def test_every_primitive_keeps_its_bound_and_calls_nothing(emulator, tmp_path):
    own, types = {op: one_primitive(op) for op in FLOAT_PRIMITIVES}, ("float32", "float64")
    folder = compile_bundle(
        "cuda-sm_90", tmp_path / "bundle", activations=list(own.values()), directions=["forward"], dtypes=types
    ).folder
    assert not re.search(r"\bcall\b|\.approx|\.ftz", (folder / "onnx_act_sm_90.ptx").read_text())
    library = build_emulator((folder / cuda_bundle.SOURCE).read_text(), tmp_path)
    for op, activation in own.items():
        for entry in entries([activation], ["forward"], types):
            batch = list(cases(entry, lengths=False))
            assert failures_on(library, folder, batch, OUR_BOUNDS.held_to(PRIMITIVES[op].max_ulp)) == []


@pytest.mark.parametrize(
    ("kernel", "pattern", "broken", "symptom"),
    [
        ("elu_f32", r"min\(\(n - ", "min((n + 1 - ", "wrote outside its output"),
        ("prelu_backward_f32", r"(for \(int \w+ = )0(; \w+ < 7;)", r"\g<1>1\2", "dslope"),
        ("prelu_backward_f32", r"__syncthreads\(\);\n(    for )", r"\1", "dslope"),
    ],
    ids=["tail guard", "reduction level", "barrier"],
)
def test_a_planted_fault_is_caught(kernel, pattern, broken, symptom, bundle, emulator, tmp_path):
    entry = next(entry for entry in ENTRIES if entry.name == kernel)
    source, count = re.subn(pattern, broken, cuda_bundle.source_of([entry], (bundle / cuda_bundle.SOURCE).read_text()))
    assert count
    assert symptom in failures_on(build_emulator(source, tmp_path), bundle, batch_for(entry))[0]


def test_the_c_launchers_drive_the_kernels(emulator, bundle, tmp_path):
    sources = (SOURCES / "launch.c", emulator.with_name("emulator.o"))
    warnings = ("-Wunused-variable", "-Werror=unused-variable")
    toolchain.zig("cc", *warnings, "-I", SOURCES, "-I", bundle, *sources, "-lm", "-o", "launch", cwd=tmp_path)
    done = subprocess.run([tmp_path / "launch"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
