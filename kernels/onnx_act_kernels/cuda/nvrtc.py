"""Compiles CUDA source with NVIDIA's NVRTC wheel. Needs no driver."""

from typing import Any

from ..errors import InputError, MissingToolError

INSTALL = "install the cuda extra for CUDA 13, or the cuda12 extra for CUDA 12"


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MissingToolError(f"compiling for CUDA needs NVRTC: {INSTALL}") from error
    return nvrtc


def _checked(status: Any, *results: Any) -> Any:
    if status:
        raise MissingToolError(f"NVRTC failed: {status!r}")
    return results


def version() -> str:
    return ".".join(map(str, _checked(*_nvrtc().nvrtcVersion())))


def known_architectures() -> list[int]:
    return list(_checked(*_nvrtc().nvrtcGetSupportedArchs())[0])


def check_architectures(architectures: list[int]) -> None:
    known = known_architectures()
    if unknown := set(architectures) - set(known):
        choices = ", ".join(f"sm_{architecture}" for architecture in known)
        raise InputError(f"unknown target cuda-sm_{min(unknown)}; NVRTC {version()} has {choices}")


def compile_source(source: bytes, architecture: int) -> tuple[bytes, bytes]:
    """The cubin and the PTX."""
    nvrtc = _nvrtc()
    (program,) = _checked(*nvrtc.nvrtcCreateProgram(source, b"onnx_act.cu", 0, [], []))

    def fetch(kind: str) -> bytes:
        content = bytes(_checked(*getattr(nvrtc, f"nvrtcGet{kind}Size")(program))[0])
        _checked(*getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
        return content

    try:
        flags = [f"--gpu-architecture=sm_{architecture}".encode(), b"--fmad=false", b"--disable-warnings"]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            raise MissingToolError(f"NVRTC failed: {fetch('ProgramLog').decode(errors='replace')[:800]}")
        return fetch("CUBIN"), fetch("PTX").rstrip(b"\0")
    finally:
        _checked(*nvrtc.nvrtcDestroyProgram(program))
