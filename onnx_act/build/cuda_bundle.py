"""Builds CUDA bundles: source, cubins, PTX and a header of launchers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnx_act_kernels import cache, processors, worker
from onnx_act_kernels.cuda import geometry, nvrtc
from onnx_act_kernels.cuda.architectures import images_for
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError, MissingToolError

from ..definitions.activation import Entry
from . import cached, cuda_header, manifest

SOURCE = "onnx_act.cu"
KERNEL_START = 'extern "C"'
LAUNCH_CONVENTION = 2
"""Changes when `geometry` does, since the Python launcher can then no longer drive an earlier bundle's kernels."""


def build(chosen: list[Entry], architectures: list[int], folder: Path) -> None:
    from ..definitions import formulas

    nvrtc.check_architectures(architectures)
    tools = cache.tool_versions("apache-tvm")
    worker.call("cuda.codegen", "write_source", [([formulas.kernel(entry) for entry in chosen], folder / SOURCE)])
    _complete(chosen, architectures, folder, tools)


def for_one_kernel(entry: Entry, gpu: int) -> Path:
    """A bundle with just this entry, for the GPU of that architecture, from the cache."""
    return _cached(entry, gpu, [], lambda architecture, folder: build([entry], [architecture], folder))


def recompiled(bundle: manifest.Bundle, entry: Entry, gpu: int) -> Path:
    """The same from a bundle's source, which needs no TVM."""

    def compile_part(architecture: int, folder: Path) -> None:
        (folder / SOURCE).write_text(source_of([entry], (bundle.folder / SOURCE).read_text()))
        _complete([entry], [architecture], folder, bundle.tools)

    return _cached(entry, gpu, [bundle.folder / SOURCE], compile_part)


def source_of(chosen: list[Entry], source: str) -> str:
    """A bundle's source without the kernels of its other entries."""
    symbols = [
        geometry.symbol(entry.kernel_name, launch.layout)
        for entry in chosen
        for launch in geometry.symbolic_plan(entry.signature, DTYPES[entry.dtype]).launches
    ]
    preamble, *kernels = source.split(KERNEL_START)
    kept = [kernel for kernel in kernels if any(f" {symbol}(" in kernel for symbol in symbols)]
    return KERNEL_START.join([preamble, *kept])


def image_path(folder: Path, architecture: int, kind: str) -> Path:
    return folder / f"onnx_act_sm_{architecture}.{kind}"


def check_launchable(bundle: manifest.Bundle) -> None:
    if not bundle.is_cuda:
        raise InputError(f"{bundle.folder} is not a CUDA bundle")
    if bundle.target.get("launch_convention") != LAUNCH_CONVENTION:
        raise InputError(
            f"another release compiled {bundle.folder}, and only the bundle's own C header can launch its kernels; "
            f"run `onnx-act compile --target {bundle.target['name']}` again"
        )


def _cached(entry: Entry, gpu: int, sources: list[Path], fill: Callable[[int, Path], None]) -> Path:
    known = nvrtc.known_architectures()
    images = images_for(gpu, known)
    if not images:
        raise MissingToolError(
            f"this GPU is sm_{gpu}, but NVRTC {nvrtc.version()} starts at sm_{min(known)}; "
            "the cuda12 extra starts at sm_50"
        )
    architecture, _ = images[0]

    def announce_and_fill(folder: Path) -> None:
        cached.announce([entry], f"sm_{architecture}")
        fill(architecture, folder)

    label = f"{entry.kernel_name}-cuda-sm_{architecture}"
    return cached.folder(label, nvrtc.version(), [Path(__file__), *sources], announce_and_fill)


def _complete(chosen: list[Entry], architectures: list[int], folder: Path, tools: dict[str, str]) -> None:
    """Add everything else to a folder that has the source."""
    source = (folder / SOURCE).read_bytes()
    with ThreadPoolExecutor(processors.usable()) as pool:
        compiled = pool.map(lambda architecture: nvrtc.compile_source(source, architecture), architectures)
        for architecture, (cubin, ptx) in zip(architectures, compiled, strict=True):
            image_path(folder, architecture, "cubin").write_bytes(cubin)
            image_path(folder, architecture, "ptx").write_bytes(ptx)
    (folder / "onnx_act_cuda.h").write_text(cuda_header.text(chosen))
    name = ",".join(f"cuda-sm_{architecture}" for architecture in architectures)
    target = {"name": name, "architectures": architectures, "launch_convention": LAUNCH_CONVENTION}
    kernels = {entry: cuda_header.described_launches(entry) for entry in chosen}
    manifest.write(folder, target, kernels, tools | {"nvrtc": nvrtc.version()})
