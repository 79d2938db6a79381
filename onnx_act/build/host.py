"""This machine's kernels: built on first use, then loaded from the cache."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from ..definitions.catalogue import Entry, entries

HERE = Path(__file__).parents[1]
DEFINITIONS = [HERE / "definitions" / name for name in ("catalogue.py", "graphs.py", "formulas.py")]


def get_library_path() -> str:
    """The ONNX Runtime custom-op library for this machine, for `SessionOptions.register_custom_ops_library`."""
    return str(library_path("onnx_act_ort"))


@cache
def kernel(entry: Entry) -> Callable[..., bool]:
    return _host_library()(entry.name)


def cached_build(label: str, settings: object, sources: Iterable[Path], build: Callable[[Path], None]) -> Path:
    """The cache's folder for this build of the definitions, built first if need be."""
    from onnx_act_kernels import cache

    def announce_and_build(folder: Path) -> None:
        print(f"onnx-act: compiling the kernels for {label}; this happens once", file=sys.stderr, flush=True)
        build(folder)

    return cache.folder(f"{label}-{cache.key(settings, [*DEFINITIONS, *sources])}", announce_and_build)


@cache
def _host_library() -> Callable[[str], Callable[..., bool]]:
    from onnx_act_kernels.host import HostLibrary

    return HostLibrary(library_path("onnx_act_python")).kernel


@cache
def _folder() -> Path:
    from onnx_act_kernels import cache, targets

    target = targets.host()
    settings = (target, cache.tool_versions("apache-tvm", "ziglang"))
    return cached_build(
        target.name, settings, [Path(__file__), HERE / "build/operators.py", *sorted(HERE.glob("build/glue/*"))], _build
    )


def library_path(stem: str) -> Path:
    from onnx_act_kernels import targets

    return _folder() / targets.host().shared_name(stem)


def _build(folder: Path) -> None:
    import tempfile

    from onnx_act_kernels import targets, toolchain

    from ..definitions import formulas
    from . import operators

    target = targets.host()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        objects = toolchain.compile_kernels([formulas.kernel(entry) for entry in entries()], target, work)
        inputs: list[str | Path] = [toolchain.GLUE / "python.c", *objects]
        toolchain.link_shared(target, folder / target.shared_name("onnx_act_python"), inputs, work)
        operators.link(entries(), target, objects, work, folder)
        operators.link_tap(target, work, folder)
