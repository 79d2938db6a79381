"""Every CPU target is compiled, disassembled and run."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest

import onnx_act as oa
from count_instructions import disassemble, loops
from helpers import EVERYTHING, FLOAT_PRIMITIVES, activations_for, assert_passed, one_primitive
from onnx_act.build import cpu_bundle
from onnx_act.build.bundles import compile_bundle
from onnx_act.definitions import formulas
from onnx_act.definitions.catalogue import entries
from onnx_act.validation import checker
from onnx_act.validation.cases import cases
from onnx_act.validation.suite import check_cases
from onnx_act.validation.verdicts import Standard
from onnx_act_kernels import toolchain
from onnx_act_kernels.primitives import PRIMITIVES
from onnx_act_kernels.targets import TARGETS

# A float32 instruction on whole vectors, and the byte lookup of the int8 kernels.
INSTRUCTIONS = {
    "x86-64-v2": (r"ps\s.*%xmm", r"^pshufb"),
    "x86-64-v3": (r"ps\s.*%ymm", r"^vpshufb.*%ymm"),
    "x86-64-v4": (r"ps\s.*%zmm", r"^vperm[it]2w.*%zmm"),
    "aarch64": (r"v\d+\.4s", r"^tbl"),
    "armv7": (r"\.[fisu]32\s+q\d", r"^vtbl"),
    "riscv64": (r"^v(m?f|merge)", r"^vluxei"),
    "wasm32": (r"^f32x4\.", r"^i8x16\.swizzle"),
}
WIDE_TYPES = ("float32", "float64")
each_target = pytest.mark.parametrize("name", TARGETS)


def need(tool):
    if not shutil.which(tool):
        pytest.fail(f"CI must install {tool}") if os.environ.get("CI") else pytest.skip(f"needs {tool}")


def need_runner(target):
    try:
        if checker.local_command(target) and not EVERYTHING:
            pytest.skip("set ONNX_ACT_TEST_EVERYTHING; building an emulated target's C library takes up to a minute")
    except oa.MissingToolError as error:
        if os.environ.get("CI") and "apt-get" in str(error):
            raise
        pytest.skip(str(error))


@each_target
def test_it_keeps_the_bounds(name, whole_bundle):
    need_runner(TARGETS[name])
    report = oa.validate(whole_bundle(name).folder)
    assert_passed(report.checks)
    assert {check.name for check in report.checks} == {entry.name for entry in entries(activations_for(name))}


@each_target
def test_every_primitive_keeps_its_bound_and_calls_nothing(name, tmp_path):
    if not EVERYTHING:
        pytest.skip("set ONNX_ACT_TEST_EVERYTHING")
    need_runner(TARGETS[name])
    own = {op: one_primitive(op) for op in FLOAT_PRIMITIVES}
    bundle = compile_bundle(name, tmp_path, activations=list(own.values()), directions=["forward"], dtypes=WIDE_TYPES)
    assert_needs_no_library(bundle)
    with checker.runner(bundle) as (how, run):
        for op, activation in own.items():
            standard = Standard.of_target(TARGETS[name]).held_to(PRIMITIVES[op].max_ulp)
            for entry in entries([activation], ["forward"], WIDE_TYPES):
                assert_passed(check_cases(name, how, run, list(cases(entry, lengths=False)), standard))


@pytest.mark.parametrize("aliasing_bytes", [0, 4096], ids=["upwards", "downwards"])
def test_the_512_bit_schedules_split_onto_narrower_registers(aliasing_bytes, tmp_path, monkeypatch):
    """No emulator has AVX-512, so where the processor lacks it this is as near as its loops can be run."""
    wide = replace(TARGETS["x86-64-v3"], vector_bytes=64, byte_shuffle=None, aliasing_bytes=aliasing_bytes)
    monkeypatch.setitem(TARGETS, "wide", wide)
    need_runner(TARGETS["wide"])
    assert_passed(oa.validate(compile_bundle("wide", tmp_path, activations=["prelu", "selu"]).folder).checks)


@each_target
def test_main_loops_are_vectorised_and_nothing_is_called(name, whole_bundle):
    need("llvm-objdump")
    machine_code = disassemble(whole_bundle(name))
    kernels = map(formulas.kernel, entries(activations_for(name), dtypes=("float32", "int8", "uint8")))
    for kernel, layout in [(each, loop) for each in kernels for loop in each.layouts]:
        key = f"{kernel.name}_{layout}"
        arithmetic, lookup = INSTRUCTIONS[name]
        code, wanted = machine_code[key], lookup if kernel.is_tabulated else arithmetic
        assert any(re.search(wanted, text) for loop in loops(code) for text in loop), key
        assert not [text for _, text in code if re.match(r"(call\w*|blx?|blr|jalr?|tail)\s", text)], key


@each_target
def test_the_kernels_need_no_library(name, whole_bundle):
    assert_needs_no_library(whole_bundle(name))


def assert_needs_no_library(bundle):
    need("llvm-nm")
    listing = subprocess.run(
        ["llvm-nm", "-u", bundle.folder / cpu_bundle.ARCHIVE], capture_output=True, text=True, check=True
    )
    needed = {symbol for symbol in re.findall(r" U (\S+)", listing.stdout) if not symbol.startswith("onnx_act_tvm_")}
    # The linker's own symbols, the compiler's integer helpers on 32-bit Arm, the feature query, and struct copies.
    assert all(
        re.match(
            r"_GLOBAL_OFFSET|__(stack_pointer|indirect_function|memory_base|table_base|aeabi_)|getauxval|memcpy", s
        )
        for s in needed
    ), needed


def test_five_float32_forward_kernels_add_under_16_kb_on_aarch64(tmp_path):
    five, others = ("relu", "leaky_relu", "prelu", "elu", "selu"), ("gelu", "snake")
    calls = "".join(
        f"(void *)onnx_act_{entry.name}, " for entry in entries(five, directions=["forward"], dtypes=["float32"])
    )
    folder, sizes = (
        compile_bundle("aarch64", tmp_path / "bundle", activations=five + others, dtypes=["float32"]).folder,
        [],
    )
    for used in ("0", calls):
        (tmp_path / "main.c").write_text(
            f'#include "onnx_act.h"\nvoid *volatile f[] = {{{used}}};\nint main(void) {{ return !f[0]; }}'
        )
        toolchain.cc(
            TARGETS["aarch64"], "-s", "-I", folder, "main.c", folder / cpu_bundle.ARCHIVE, "-o", "main", cwd=tmp_path
        )
        sizes.append((tmp_path / "main").stat().st_size)
    assert 2000 < sizes[1] - sizes[0] < 16_000


@pytest.mark.parametrize(
    ("name", "system", "magic"),
    [
        ("aarch64", "macos", b"\xcf\xfa\xed\xfe"),
        ("x86-64-v3", "macos", b"\xcf\xfa\xed\xfe"),
        ("x86-64-v3", "windows", b"MZ"),
    ],
)
def test_other_systems_link(name, system, magic, tmp_path):
    if system == "windows" and not os.environ.get("ONNX_ACT_TEST_WINDOWS"):
        pytest.skip("set ONNX_ACT_TEST_WINDOWS; building its C library takes two minutes")
    bundle = compile_bundle(name, tmp_path, system=system, activations=["prelu", "elu"], dtypes=["float16", "int8"])
    for stem in ("onnx_act", "onnx_act_ort"):
        assert (tmp_path / cpu_bundle.target_of(bundle).shared_name(stem)).read_bytes().startswith(magic)


@pytest.mark.parametrize(
    ("target", "options", "features", "cpu_name"),
    [
        ("aarch64", {"native_float16": True, "cpu": "cortex-a76"}, {"neon", "fullfp16"}, "cortex-a76"),
        (
            '{"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}',
            {},
            set(TARGETS["x86-64-v3"].features),
            "haswell",
        ),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+neon,+fullfp16", {}, {"neon", "fullfp16"}, "generic"),
    ],
)
def test_named_processors_and_raw_tvm_targets(target, options, features, cpu_name, tmp_path):
    bundle = compile_bundle(target, tmp_path, activations=["selu"], dtypes=["float16"], **options)
    assert (set(bundle.target["features"]), bundle.target["cpu"]) == (features, cpu_name)
    need_runner(cpu_bundle.target_of(bundle))
    assert_passed(oa.validate(tmp_path).checks)


def test_a_processor_without_the_features_is_refused_and_does_not_crash(whole_bundle, tmp_path):
    need("qemu-x86_64")
    if platform.machine() != "x86_64":
        pytest.skip("runs this Python under an emulated older x86")
    folder = whole_bundle("x86-64-v3").folder
    runtime_library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
    # Through ONNX Runtime's C interface: its Python one imports NumPy, whose BLAS may be set to a newer processor.
    code = """if True:
        import sys
        from ctypes import CDLL, CFUNCTYPE, POINTER, c_char_p, c_uint32, c_void_p, cast
        print(CDLL(sys.argv[1] + "/libonnx_act.so").onnx_act_cpu_supported())
        base = CFUNCTYPE(POINTER(c_void_p))(("OrtGetApiBase", CDLL(sys.argv[2])))()
        api = CFUNCTYPE(POINTER(c_void_p), c_uint32)(base[0])(1)
        get_error_message = CFUNCTYPE(c_char_p, c_void_p)(api[2])
        library = CDLL(sys.argv[1] + "/libonnx_act_ort.so")
        status = CFUNCTYPE(c_void_p, c_void_p, c_void_p)(("RegisterCustomOps", library))(None, cast(base, c_void_p))
        print(get_error_message(status).decode())"""
    emulated = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", code, folder, runtime_library]
    done = subprocess.run(emulated, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("0\nthis onnx-act library needs a processor with: ")
    with pytest.raises(oa.MissingToolError, match="lacks features of x86-64-v3"):
        oa.validate(folder, runner="qemu-x86_64 -cpu Nehalem")
