"""Compiled kernels in the cache: one entry for each formula, type and target, built when it is first needed."""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from onnx_act_kernels import cache as store
from onnx_act_kernels.formula import Description
from onnx_act_kernels.targets import Target

from ..definitions.activation import Entry
from ..progress import track

DESCRIPTION = "kernel.json"
SOURCES = [Path(__file__), *sorted(Path(__file__).parents[1].glob("definitions/*.py"))]


class Compiled(NamedTuple):
    """One kernel's folder in the cache. It holds an object file for each loop."""

    folder: Path
    description: Description

    @property
    def objects(self) -> list[Path]:
        return [self.folder / f"{symbol}.o" for symbol in self.description["loops"].values()]


def kernels(entries: Sequence[Entry], target: Target, compiler: str | None = None) -> dict[Entry, Compiled]:
    """Those that are missing are compiled side by side. Any release of TVM may have made them, unless it is named."""
    key = store.key((target, compiler, _definitions_key()))
    names = {entry: f"{entry.kernel_name}-{target.name}-{key}" for entry in entries}
    if not all(map(store.has, names.values())):
        with store.locked(f"kernels-{target.name}"):
            if missing := {entry: name for entry, name in names.items() if not store.has(name)}:
                _compile(missing, target)
    folders = {entry: store.root() / name for entry, name in names.items()}
    return {entry: Compiled(path, json.loads((path / DESCRIPTION).read_bytes())) for entry, path in folders.items()}


def folder(label: str, settings: object, sources: Iterable[Path], build: Callable[[Path], None]) -> Path:
    """For anything else that is built from the definitions. `build` fills a fresh folder, if need be."""
    return store.folder(f"{label}-{store.key((settings, _definitions_key()), sources)}", build)


def announce(entries: Sequence[Entry], target_name: str) -> None:
    what = entries[0].name if len(entries) == 1 else f"{len(entries)} kernels"
    print(f"onnx-act: compiling {what} for {target_name}; this happens once", file=sys.stderr, flush=True)


@cache
def _definitions_key() -> str:
    """The formulas follow from these files, and reading the files is far quicker than importing ONNX."""
    return store.key(None, SOURCES)


def _compile(names: dict[Entry, str], target: Target) -> None:
    from concurrent.futures import ThreadPoolExecutor, wait

    from onnx_act_kernels import toolchain

    from ..definitions import formulas

    store.tool_versions("apache-tvm")  # names it, if it is missing
    announce(list(names), target.name)
    made = {entry: formulas.kernel(entry) for entry in names}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        job = pool.submit(toolchain.compile_kernels, list(made.values()), target, Path(scratch))
        for kernel in track(toolchain.in_compiling_order(made.values()), "onnx-act: compiling kernels"):
            last_object = Compiled(Path(scratch), kernel.description()).objects[-1]
            while not job.done() and not last_object.exists():
                wait([job], timeout=0.1)
        job.result()
        for entry, kernel in made.items():
            store.store(names[entry], partial(_fill, Compiled(Path(scratch), kernel.description())))


def _fill(compiled: Compiled, fresh: Path) -> None:
    for path in compiled.objects:
        shutil.copy(path, fresh)
    (fresh / DESCRIPTION).write_text(json.dumps(compiled.description))
