"""Runs a CPU bundle's machine code: natively, in an emulator, or through the user's own command."""

import secrets
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnx_act_kernels import toolchain
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError, MismatchError, MissingToolError
from onnx_act_kernels.kernel import counts
from onnx_act_kernels.targets import Target, runs_here

from ..build import cpu_bundle, signatures
from ..build.manifest import Bundle
from .cases import Case
from .suite import Outputs, Runner

GREETING = b"onnx-act checker "
QEMU_CPUS = {"x86_64": "max", "aarch64": "max", "arm": "cortex-a15", "riscv64": "rv64,v=true,vlen=128,vext_spec=v1.0"}
SECONDS_PER_CALL = 600
PADDING = 0


def local_command(target: Target) -> list[str]:
    """What to put before a program for this target to run it here. Nothing, if it runs natively."""
    if runs_here(target):
        return []
    if target.system == "wasm":
        command, package = ["node", "--no-warnings", str(Path(__file__).with_name("run_wasi.cjs"))], "nodejs"
    elif target.system == sys.platform == "linux" and "avx512f" not in target.features:
        command, package = [f"qemu-{target.arch}", "-cpu", QEMU_CPUS[target.arch]], "qemu-user"
    else:
        raise MissingToolError(f"nothing here runs or emulates {target.name} for {target.system}; use --runner")
    if not shutil.which(command[0]):
        raise MissingToolError(f"{command[0]} is needed to run {target.name} code here: apt-get install {package}")
    return command


def link(bundle: Bundle, program: Path, is_native: bool) -> None:
    """A program around the bundle's own header and archive. For another machine or an emulator it is static."""
    calls = []
    for number, entry in enumerate(bundle.entries):
        given = [f"arrays[{at}]" for at in range(len(entry.inputs) + len(entry.outputs))]
        given += [*signatures.sizes(entry), *(f"r->scalars[{at}]" for at in range(len(entry.params)))]
        calls.append(f"case {number}: onnx_act_{entry.name}({', '.join(given)}); break;\n")
    (program.parent / "calls.h").write_text("".join(calls))
    folder, source = bundle.folder.absolute(), Path(__file__).with_suffix(".c")
    arguments = ("-s", "-I", folder, source, folder / cpu_bundle.ARCHIVE, "-o", program)
    libc = "gnu" if is_native else "musl"  # zig takes up to a minute to build musl, the first time
    toolchain.cc(cpu_bundle.target_of(bundle), *arguments, cwd=program.parent, libc=libc)


@contextmanager
def runner(bundle: Bundle, user_command: str | None = None) -> Iterator[tuple[str, Runner]]:
    """How the code is run, and the function that runs cases on it."""
    prefix = _split(user_command) if user_command else local_command(cpu_bundle.target_of(bundle))
    with tempfile.TemporaryDirectory() as scratch:
        link(bundle, program := Path(scratch, "check"), is_native=not prefix)
        with _reachable(prefix, program, may_upload=bool(user_command)) as command:
            yield Path(prefix[0]).name if prefix else "native", lambda cases: run_cases(command, bundle, cases)


def run_cases(command: list[str], bundle: Bundle, cases: list[Case]) -> Iterator[Outputs | None]:
    done = _execute(command, b"".join(_request(bundle, case) for case in cases))
    supported, _, answers = done.stdout.partition(GREETING)[2].partition(b"\n")
    position = 0
    for case in cases:
        signature = case.entry.signature
        shapes = [case.tensors["x"] for _ in signature.element_outputs]
        shapes += [case.tensors[name] for name in signature.broadcasts if signature.summed_outputs]
        if position + 1 + sum(like.nbytes for like in shapes) > len(answers):
            if supported == b"0":
                raise MissingToolError(f"that processor lacks features of {bundle.target['name']}")
            raise MismatchError(f"the checker stopped in {case.entry.name}: {_last_words(done)}")
        intact, position, outputs = answers[position], position + 1, []
        for like in shapes:
            outputs.append(np.frombuffer(answers, like.dtype, like.size, position).reshape(like.shape))
            position += like.nbytes
        yield outputs if intact else None


def _request(bundle: Bundle, case: Case) -> bytes:
    """A `request` of `checker.c`, and then the inputs."""
    entry, x = case.entry, case.tensors["x"]
    sizes = x.shape if entry.signature.broadcasts else (1, 1, x.size)
    item_sizes = x.itemsize, DTYPES[entry.computing].size
    fields = (*sizes, case.offset, case.in_place, *item_sizes, *counts(entry.signature, DTYPES[entry.dtype]).values())
    scalars = [case.params[name] for name in entry.params]
    header = struct.pack(f"<14I{len(scalars)}d", bundle.entries.index(entry), *fields, PADDING, *scalars)
    return header + b"".join(case.tensors[name].tobytes() for name in entry.inputs)


@contextmanager
def _reachable(prefix: list[str], program: Path, may_upload: bool) -> Iterator[list[str]]:
    """A command such as ssh does not see our files. It does run shell commands, so the program is sent through it."""
    direct = _execute([*prefix, shlex.quote(str(program)) if may_upload else str(program)], b"")
    if GREETING in direct.stdout:
        yield list(direct.args)
        return
    if may_upload:
        remote = f'"${{TMPDIR:-/tmp}}"/onnx-act-check-{secrets.token_hex(8)}'
        try:
            sent = _execute([*prefix, f"cat > {remote} && chmod +x {remote} && {remote}"], program.read_bytes())
            if GREETING in sent.stdout:
                yield [*prefix, remote]
                return
        finally:
            _execute([*prefix, f"rm -f {remote}"], b"")
        direct = sent
    raise MissingToolError(f"{' '.join(prefix) or 'this machine'} cannot run the checker: {_last_words(direct)}")


def _execute(command: list[str], request: bytes) -> subprocess.CompletedProcess:
    # Files, because Node's WASI drops data on pipes.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
        stdin.write(request)
        stdin.seek(0)
        try:
            done = subprocess.run(command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, timeout=SECONDS_PER_CALL)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MissingToolError(f"cannot run {command[0]}: {error}") from error
        stdout.seek(0)
        done.stdout = stdout.read()
    return done


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read the runner {command!r}: {error}") from error


def _last_words(done: subprocess.CompletedProcess) -> str:
    return (done.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {done.returncode}"])[-1]
