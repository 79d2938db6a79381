"""The CUDA bundle is compiled for real, its machine code is read, and its source is run on the CPU."""

import ctypes
import importlib.metadata
import json
import os
import re
import struct
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import onnx_act as oa
from helpers import EVERYTHING, FLOAT_PRIMITIVES, WHERE_SLOW, defined, one_primitive
from onnx_act.arrays import strides
from onnx_act.arrays.numpy_arrays import NumPy
from onnx_act.build import cuda_bundle, manifest
from onnx_act.build.bundles import compile_bundle
from onnx_act.cuda import driver, launcher
from onnx_act.definitions.catalogue import entries
from onnx_act.validation.cases import Case, cases, channel_tensors
from onnx_act.validation.suite import check_cases, run_guarded
from onnx_act.validation.verdicts import OUR_BOUNDS
from onnx_act_kernels import toolchain
from onnx_act_kernels.cuda import geometry
from onnx_act_kernels.dtypes import DTYPES, FLOAT_TYPES
from onnx_act_kernels.kernel import c_name
from onnx_act_kernels.primitives import PRIMITIVES

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda extra")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator is for Linux")
HERE = Path(__file__).parent
ARCHITECTURES = (80, 87, 90)
TWO_SUMS = defined("s = Mul(x, b) t = Tanh(s) y = Mul(t, a)", "x a b", name="two_sums")
CHOSEN = [*dict.fromkeys(("leaky_relu", *WHERE_SLOW)), TWO_SUMS]
ENTRIES = entries(CHOSEN, dtypes=FLOAT_TYPES)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return compile_bundle("cuda-sm_80,sm_87,cuda-sm_90", tmp_path_factory.mktemp("cuda"), activations=CHOSEN).folder


def launches():
    for entry in ENTRIES:
        for launch in geometry.symbolic_plan(entry.signature, DTYPES[entry.dtype].size)[0]:
            yield geometry.symbol(entry.kernel_name, launch.layout), entry, launch


def cuobjdump(bundle, architecture, option):
    try:
        files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm")
    tool = next(file.locate() for file in files if file.name == "cuobjdump")
    command = [tool, option, bundle / f"onnx_act_sm_{architecture}.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": str(tool.parent)}).stdout


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_machine_code_has_128_bit_accesses_and_no_spills(bundle, architecture):
    code = dict(part.split("\n", 1) for part in cuobjdump(bundle, architecture, "-sass").split("Function : ")[1:])
    assert code.keys() == {symbol for symbol, _, _ in launches()}
    for symbol, entry, launch in launches():
        text = code[symbol]
        assert not re.search(r"\b(STL|LDL)\b|MUFU\.(EX2|LG2|SIN|COS|TANH)", text), symbol
        per_layout = {"planar": geometry.PLANAR_VECTORS, "packed": geometry.PACKED_VECTORS, "finish": 0}
        vectors = per_layout.get(launch.layout, geometry.flat_vectors(entry.signature))
        assert min(text.count("LDG.E.128"), text.count("STG.E.128")) >= vectors, symbol
    assert ".ftz" not in (bundle / f"onnx_act_sm_{architecture}.ptx").read_text()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_launcher_packs_arguments_as_each_cubin_lays_them_out(bundle, architecture):
    sections = dict(
        re.findall(r"^\.nv\.info\.(\w+)\n(.*?)(?=^\.)", cuobjdump(bundle, architecture, "-elf") + ".", re.M | re.S)
    )
    for symbol, entry, launch in launches():
        found = re.findall(r"Ordinal\s*:\s*(\w+)\s+Offset\s*:\s*(\w+)\s+Size\s*:\s*(\w+)", sections[symbol])
        codes = launcher.argument_codes(entry, launch)
        packed = [
            (at, offset, struct.calcsize(codes[at])) for at, offset in enumerate(launcher.argument_offsets(codes))
        ]
        assert sorted(tuple(int(number, 16) for number in row) for row in found) == packed, symbol


def test_the_manifest_gives_each_kernels_argument_order(bundle):
    source = (bundle / cuda_bundle.SOURCE).read_text()
    described = [
        launch
        for kernel in json.loads((bundle / manifest.NAME).read_text())["kernels"]
        for launch in kernel["launches"]
    ]
    assert len(described) == len(list(launches()))
    for launch in described:
        expected = [name if name in launch["sizes"] else c_name(name) for name in launch["arguments"]]
        threads, parameters = re.search(rf"\((\d+)(?:, 1)?\) {launch['symbol']}\((.*?)\)", source).groups()
        assert (int(threads), re.findall(r"(\w+)(?:,|$)", parameters)) == (launch["threads"], expected)


def build_emulator(source, folder):
    (folder / cuda_bundle.SOURCE).write_text(source)
    kernels = re.findall(r"\) (onnx_act_\w+)\((.*?)^}", source, re.M | re.S)
    (folder / "kernel_list.h").write_text(
        "".join(f"KERNEL({name}, {int('__syncthreads' in body)})\n" for name, body in kernels)
    )
    flags = [
        "-O1",
        "-w",
        "-std=c++17",
        "-fno-exceptions",
        "-fno-strict-aliasing",
        "-fwrapv",
        "-ffp-contract=off",
        "-U_FORTIFY_SOURCE",
    ]
    checks = ["-fsanitize=alignment,array-bounds", "-fsanitize-trap=all"]
    toolchain.zig(
        "cc", *flags, *checks, "-fPIC", "-c", "-I.", "-x", "c++", HERE / "emulator.cpp", "-o", "emulator.o", cwd=folder
    )
    toolchain.zig("cc", "-shared", "emulator.o", "-lm", "-o", "libemulator.so", cwd=folder)
    return folder / "libemulator.so"


class EmulatedDevice:
    architecture = 90

    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.emulator_find.restype = ctypes.c_void_p

    def load(self, image):
        return self.library

    def function(self, module, name):
        return ctypes.c_void_p(module.emulator_find(name.encode()))

    def launch(self, function, blocks, threads, stream, arguments):
        self.library.emulator_launch(function, blocks, threads, ctypes.c_void_p(arguments))


class EmulatedArrays(NumPy):
    def empty(self, shape, dtype, x):
        return np.full(shape, np.nan, dtype)  # shows a partial sum that is read but was never written

    def launch(self, entry, inputs, outputs, sizes, params):
        addresses, queue = [array.ctypes.data for array in (*inputs, *outputs)], launcher.Queue(device=0, stream=0)
        launcher.launch(entry, addresses, sizes, params, queue, partial(self.scratch, inputs[0]))


def failures_on(library, bundle, batch, standard=OUR_BOUNDS):
    """Through the real launcher, with only the driver replaced."""

    def call(entry, tensors, params, out):
        inputs = [tensors[name] for name in entry.inputs]
        return strides.run(EmulatedArrays(), entry, inputs, tuple(params.values()), axis=None, out=out)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "device", cache(lambda ordinal: EmulatedDevice(library)))
        launcher.use_bundle(bundle)
        checks = check_cases(
            "cuda",
            "emulator",
            lambda given: (run_guarded(c, np.asarray, np.asarray, call) for c in given),
            batch,
            standard,
        )
        launcher.use_bundle(None)
    return [check.describe() for check in checks if check.status != "pass"]


def batch_for(entry):
    batch = [case for at, case in enumerate(cases(entry, 8192)) if not case.prefix_of_first or at < 80 or at % 13 == 0]
    shapes = [(3, 2, 4100), (20, 3, 70), (5000, 8, 1)] if entry.signature.broadcasts else []
    return batch + [Case(entry, channel_tensors(entry, shape, np.random.default_rng(0))) for shape in shapes]


@pytest.fixture(scope="module")
def emulator(bundle, tmp_path_factory):
    return build_emulator((bundle / cuda_bundle.SOURCE).read_text(), tmp_path_factory.mktemp("emulator"))


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_the_kernels_logic_keeps_the_bounds(entry, emulator, bundle):
    assert failures_on(emulator, bundle, batch_for(entry)) == []


@pytest.mark.skipif(not EVERYTHING, reason="set ONNX_ACT_TEST_EVERYTHING")
def test_every_primitive_keeps_its_bound_and_calls_nothing(tmp_path):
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
        ("prelu_backward_f32", r"if \(\w+ < \(int64_t\)32\)", "if (false)", "dslope"),
        ("prelu_backward_f32", r"__syncthreads\(\);\n(  if \(\w+ < \(int64_t\)64\))", r"\1", "dslope"),
    ],
    ids=["tail guard", "reduction level", "barrier"],
)
def test_a_planted_fault_is_caught(kernel, pattern, broken, symptom, bundle, tmp_path):
    preamble, *definitions = (bundle / cuda_bundle.SOURCE).read_text().split('extern "C"')
    source = 'extern "C"'.join([preamble, *(text for text in definitions if f" onnx_act_{kernel}_" in text)])
    source, count = re.subn(pattern, broken, source)
    assert count
    entry = next(entry for entry in ENTRIES if entry.name == kernel)
    assert symptom in failures_on(build_emulator(source, tmp_path), bundle, batch_for(entry))[0]


def test_the_c_launchers_drive_the_kernels(emulator, bundle, tmp_path):
    toolchain.zig(
        "cc",
        "-w",
        "-I",
        HERE,
        "-I",
        bundle,
        HERE / "launch.c",
        emulator.with_name("emulator.o"),
        "-lm",
        "-o",
        "launch",
        cwd=tmp_path,
    )
    done = subprocess.run([tmp_path / "launch"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_right_image_is_chosen_for_each_gpu(bundle):
    opened = manifest.read(bundle)
    for gpu, name in ((86, "80.cubin"), (89, "87.cubin"), (90, "90.cubin"), (120, "90.ptx")):
        assert cuda_bundle.image_for(opened, gpu) == (bundle / f"onnx_act_sm_{name}").read_bytes()
    with pytest.raises(oa.MissingToolError, match="this GPU is sm_75"):
        cuda_bundle.image_for(opened, 75)


def test_no_gpu_is_exit_status_3(bundle):
    command = [sys.executable, "-m", "onnx_act", "validate", bundle]
    done = subprocess.run(command, capture_output=True, text=True, env=dict(os.environ, CUDA_VISIBLE_DEVICES=""))
    assert done.returncode == 3
    assert "NVIDIA" in done.stderr


def test_an_unknown_architecture_is_refused(tmp_path):
    with pytest.raises(oa.InputError, match="unknown target cuda-sm_61; choose from sm_80"):
        compile_bundle("cuda-sm_61", tmp_path)


def test_the_driver_calls_go_through_the_real_bindings_and_are_checked(emulator, bundle, tmp_path):
    sources = (HERE / "fake_driver.c", emulator.with_name("emulator.o"))
    toolchain.zig("cc", "-w", "-shared", "-fPIC", *sources, "-lm", "-o", "libcuda.so.1", cwd=tmp_path)
    code = """if True:
        import sys, numpy as np
        from onnx_act.definitions.catalogue import entries
        from onnx_act.cuda import driver, launcher
        x, (entry,) = np.float32([-4, 1, -2]), entries(["leaky_relu"], ["forward"], ["float32"])
        for stream in (77, 5):
            launcher.launch(entry, [x.ctypes.data] * 2, (1, 1, 3), (0.5,), launcher.Queue(0, stream), None)
            print(driver.device(0).name, driver.device(0).architecture, x.tolist(), "tvm" in sys.modules)"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "ONNX_ACT_CUDA_BUNDLE": str(bundle)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.stdout == "Emulated 90 [-2.0, 1.0, -1.0] False\n", done.stderr
    assert "cuLaunchKernel failed with CUDA_ERROR_INVALID_HANDLE" in done.stderr
