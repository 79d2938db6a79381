"""This machine's kernels, as functions that Python can call."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from onnx_act_kernels import cache as store
from onnx_act_kernels import targets
from onnx_act_kernels.host import Launcher, Runtime, load_kernel
from onnx_act_kernels.targets import Target

from ..definitions.activation import Entry
from . import cached


@cache
def launcher(entry: Entry, target: Target | None = None) -> Launcher:
    """`target` is another that this machine can run."""
    return _runtime().launcher(kernel_address(entry, target))


def kernel_address(entry: Entry, target: Target | None = None) -> int:
    """Loads the kernel into this process, as an `oa_kernel` in `glue/kernel.h`."""
    (compiled,) = cached.kernels([entry], target or targets.host()).values()
    library = shared_library(entry.kernel_name, compiled.folder.name, [], lambda work: compiled.objects)
    return load_kernel(library, compiled.description)


def prepare(entries: Sequence[Entry], target: Target | None = None) -> None:
    """Compile many kernels at once, which is far quicker than each at its first call."""
    cached.kernels(entries, target or targets.host())


def shared_library(
    stem: str, settings: object, sources: Sequence[Path], inputs: Callable[[Path], Sequence[str | Path]]
) -> Path:
    """A library for this machine, from the cache. If it must be linked, `inputs` is called with a scratch folder."""
    target = targets.host()
    name = target.shared_name(stem)

    def link(folder: Path) -> None:
        from onnx_act_kernels import toolchain

        with tempfile.TemporaryDirectory() as scratch:
            toolchain.link_shared(target, Path(scratch, name), inputs(Path(scratch)), Path(scratch))
            shutil.copy(Path(scratch, name), folder)

    return cached.folder(f"lib{stem}", (target, settings), sources, link) / name


@cache
def _runtime() -> Runtime:
    glue = Path(store.__file__).parent / "glue" / "python.c"
    return Runtime(shared_library("onnx_act_python", None, [], lambda work: [glue]))
