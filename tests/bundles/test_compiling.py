import json
import shlex
import shutil
import struct
import sys

import pytest

import onnx_act as oa
from helpers import EVERYTHING, command
from onnx_act.build import cpu_bundle, manifest
from onnx_act.build.bundles import compile_bundle, resolve
from onnx_act_kernels import files, toolchain

SMALL = {"activations": ["elu"], "dtypes": ["float32"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return compile_bundle("host", tmp_path_factory.mktemp("small"), **SMALL).folder


@pytest.fixture
def small(built, tmp_path):
    return shutil.copytree(built, tmp_path / "my bündle; $(x)")


def test_the_same_inputs_give_the_same_bytes(built, tmp_path):
    assert contents(compile_bundle("host", tmp_path / "else where", **SMALL).folder) == contents(built)


def test_the_manifest(built):
    document = json.loads((built / manifest.NAME).read_text())
    assert document["kernels"][0] == {
        "name": "elu_f32",
        "activation": "elu",
        "direction": "forward",
        "dtype": "float32",
        "max_ulp": {"default_parameters": 1, "other_parameters": 3},
        "conditioned": {"default_parameters": False, "other_parameters": False},
    }
    assert document["tools"].keys() == {"apache-tvm", "ziglang"}
    assert document["sha256"].keys() == contents(built).keys() - {manifest.NAME}
    assert {"onnx_act.h", "libonnx_act.a", "onnx_actConfig.cmake"} <= document["sha256"].keys()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--target", "z80"], "unknown target 'z80'; choose from host"),
        (["--target", "{broken"], "cannot read the TVM target"),
        (["--target", "llvm -mtriple=mips-linux-gnu"], "no schedules for mips"),
        (["--target", "aarch64", "--cpu", "pentium"], "no aarch64 processor named 'pentium'"),
        (["--target", "x86-64-v3", "--cpu", "nehalem"], "nehalem lacks avx"),
        (["--target", "armv7", "--os", "macos"], "not for macos"),
        (["--target", "wasm32", "--native-float16"], "an option of aarch64"),
        (["--target", "host", "--dtype", "int8", "--direction", "backward"], "leave no kernels"),
        (["--target", "cuda-sm_90", "--cpu", "znver4"], "are for CPU targets"),
    ],
)
def test_a_bad_request_leaves_the_earlier_bundle_whole(options, cause, small, built, capsys):
    status, _, error = command(capsys, "compile", *options, "-o", small)
    assert (status, contents(small)) == (2, contents(built))
    assert cause in error.splitlines()[-1]


@pytest.mark.parametrize(
    "triple",
    [
        "aarch64-linux-android",
        "aarch64-unknown-linux-android24",
        "armv7a-linux-androideabi",
        "arm64-apple-ios",
        "arm64-apple-ios17.0-simulator",
        "arm64-apple-watchos",
        "x86_64-apple-macosx10.13",
        "aarch64-none-elf",
        "riscv64-unknown-elf",
        "aarch64",
        "x86_64-unknown-freebsd",
        "x86_64-linux-musl",
        "x86_64-linux-gnux32",
        "x86_64-pc-windows-msvc",
        "armv7-linux-gnueabi",
        "wasm32-unknown-emscripten",
    ],
)
def test_a_system_that_we_cannot_build_for_is_refused(triple, tmp_path, capsys):
    for target in (f"llvm -mtriple={triple}", json.dumps({"kind": "llvm", "mtriple": triple})):
        status, _, error = command(capsys, "compile", "--target", target, "-o", tmp_path)
        assert (status, list(tmp_path.iterdir())) == (2, [])
        assert f"cannot build for {triple}" in error


@pytest.mark.parametrize(
    ("target", "system", "cause"),
    [
        ("llvm -mtriple=armv7-linux-gnueabihf -mfloat-abi=soft", None, "mfloat-abi=soft"),
        ("llvm -mtriple=riscv64-linux-gnu -mabi=lp64", None, "mabi=lp64"),
        ("llvm -mtriple=armv7em-linux-gnueabihf", None, "no schedules for armv7em"),
        ("llvm -mtriple aarch64-linux-gnu", None, "write -mtriple=VALUE"),
        ("llvm -mtriple=aarch64-linux-gnu", "macos", "is for linux"),
        ("llvm -mtriple=aarch64-unknown-unknown", None, "but not for wasm"),
    ],
)
def test_other_requests_that_would_be_ignored_are_refused(target, system, cause):
    with pytest.raises(oa.InputError, match=cause):
        resolve(target, system=system)


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ("aarch64-none-linux-gnu", ("aarch64", "linux")),
        ("arm64-apple-darwin23.1.0", ("aarch64", "macos")),
        ("arm64-apple-macosx11.0", ("aarch64", "macos")),
        ("x86_64-w64-mingw32", ("x86_64", "windows")),
        ("armv7l-linux-gnueabihf", ("arm", "linux")),
        ("wasm32-unknown-unknown-wasm", ("wasm32", "wasm")),
    ],
)
def test_a_triple_chooses_its_system(triple, expected):
    target = resolve(f"llvm -mtriple={triple}")
    assert (target.arch, target.system) == expected


def test_a_failed_link_leaves_the_earlier_bundle_whole(small, built, monkeypatch):
    monkeypatch.setattr(toolchain, "C_FLAGS", ("--no-such-flag",))
    with pytest.raises(oa.MissingToolError, match="zig compiler failed"):
        compile_bundle("host", small, activations=["relu"], dtypes=["int8"])
    assert contents(small) == contents(built)


def test_a_place_that_cannot_or_should_not_be_written(tmp_path):
    (tmp_path / manifest.NAME).write_text('{"name": "a web app"}')
    with pytest.raises(oa.InputError, match="is not a writable folder"):
        compile_bundle("host", tmp_path / manifest.NAME / "bundle")
    with pytest.raises(oa.InputError, match="will not overwrite"):
        compile_bundle("host", tmp_path)


def test_a_new_bundle_replaces_the_old_ones_files_and_no_others(small):
    (small / "notes.txt").write_text("mine")
    compile_bundle("wasm32", small, **SMALL)
    assert contents(small).keys() == {"notes.txt", "onnx_act.h", "libonnx_act.a", "onnx_actConfig.cmake", manifest.NAME}


def edit_manifest(folder, change):
    document = json.loads((folder / manifest.NAME).read_text())
    change(document)
    (folder / manifest.NAME).write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda folder: (folder / cpu_bundle.ARCHIVE).write_bytes(b"!<arch>\n"),
            "libonnx_act.a does not match its hash",
        ),
        (lambda folder: (folder / "onnx_act.h").unlink(), "onnx_act.h is missing"),
        (lambda folder: (folder / manifest.NAME).unlink(), "is not a bundle"),
        (lambda folder: (folder / manifest.NAME).write_text('{"format": '), "is damaged"),
        (lambda folder: edit_manifest(folder, lambda document: document.pop("kernels")), "is damaged"),
        (lambda folder: edit_manifest(folder, lambda document: document["target"].pop("arch")), "is damaged"),
        (lambda folder: edit_manifest(folder, lambda document: document.update(version=9)), "upgrade onnx-act"),
    ],
)
def test_a_damaged_bundle_is_named(damage, cause, small, capsys):
    damage(small)
    status, _, error = command(capsys, "validate", small)
    assert (status, error.count("\n")) == (2, 1)
    assert cause in error


def test_it_is_the_bundles_machine_code_that_is_judged(small, capsys):
    archive, constant = small / cpu_bundle.ARCHIVE, struct.pack("f", 0.16666516661643982)
    assert constant in archive.read_bytes()
    archive.write_bytes(archive.read_bytes().replace(constant, struct.pack("f", 0.1667)))
    edit_manifest(small, lambda document: document["sha256"].update({cpu_bundle.ARCHIVE: files.sha256(archive)}))
    status, text, _ = command(capsys, "validate", small)
    assert status == 1
    assert "elu_f32 (native" in text


def test_a_missing_emulator_is_status_3_and_never_a_pass(tmp_path, capsys, monkeypatch):
    compile_bundle("wasm32", tmp_path, **SMALL)
    monkeypatch.setenv("PATH", "")
    status, _, error = command(capsys, "validate", tmp_path)
    assert status == 3
    assert "apt-get install nodejs" in error


@pytest.mark.skipif(not EVERYTHING, reason="set ONNX_ACT_TEST_EVERYTHING; a static C library takes a minute to build")
def test_through_a_runner_that_sees_our_files_and_one_that_does_not(small, tmp_path, capsys):
    (board := tmp_path / "board").mkdir()
    (ssh := tmp_path / "stand-in for ssh.py").write_text(f"""if True:
        import os, sys
        command = " ".join(sys.argv[2:])
        if command.startswith("/"):
            sys.exit("no such file on the board")
        os.execve("/bin/sh", ["sh", "-c", command], dict(os.environ, TMPDIR={str(board)!r}))""")
    for runner in ("env", shlex.join([sys.executable, str(ssh), "board"])):
        status, text, _ = command(capsys, "validate", small, "--runner", runner)
        assert (status, text.splitlines()[-1]) == (0, "OK: 4 pass")
    assert not list(board.iterdir())
    for runner in ("true", "no-such-program"):
        assert command(capsys, "validate", small, "--runner", runner)[0] == 3
