"""The built-in suite: every catalogue entry, on our kernels and as exported models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_act_kernels.errors import InputError
from onnx_act_kernels.targets import host

from ..build.host import prepare
from ..definitions.activation import Entry
from ..models.exporting import DEFAULT_OPSET, export_entry
from ..ort import library, runtime, stock
from ..progress import track
from .accuracy import CHUNK, judge
from .cases import Case, cases, usual_broadcasts
from .report import Check
from .suite import Outputs, call, check_cases, run_on_host
from .verdicts import FUNCTION_BODY, GRAPH_FORM, NOTHING, STOCK, Standard

SUBJECT = "built-in suite"
BLOCK = 1 << 22
BLOCKS = (1 << 32) // BLOCK


def check_kernels(chosen: Sequence[Entry], max_ulp: float | None = None, seed: int = 0) -> Iterator[Check]:
    standard = Standard.of_target(host()).held_to(max_ulp)
    prepare(chosen)
    for entry in track(chosen, "kernels"):
        yield from check_cases(SUBJECT, "onnx-act", run_on_host, list(cases(entry, seed=seed)), standard)


def check_exports(
    chosen: Sequence[Entry], provider: str, max_ulp: float | None = None, seed: int = 0
) -> Iterator[Check]:
    floats = [entry for entry in chosen if not entry.quantized]
    path = library.for_entries(chosen)
    for entry in track(floats, "exported models"):
        batch = [_as_stored(case) for case in cases(entry, 8192, seed, lengths=False)]
        opset = stock.opset_that_runs(entry)
        runs = {
            "graph": ("graph", GRAPH_FORM, None),
            "custom": ("custom", GRAPH_FORM, None),
            "custom with the library": ("custom", Standard.of_target(host()), path),
        }
        if opset is not None:
            runs = {"standard": ("standard", STOCK, None)} | runs
        elif entry.activation.user_graph and not entry.backward:
            runs = {"standard": ("standard", FUNCTION_BODY, None)} | runs
        for name, (form, standard, library_path) in runs.items():
            runner = partial(_run_exported, form, opset or DEFAULT_OPSET, library_path, provider)
            yield from check_cases(SUBJECT, name, runner, batch, standard.held_to(max_ulp))


def check_exhaustively(chosen: Sequence[Entry], shard: tuple[int, int], max_ulp: float | None) -> Iterator[Check]:
    """Every float32 input, or shard I of N of them, at the default parameters. Any other element input is 1."""
    number, count = shard
    if not 1 <= number <= count <= BLOCKS:
        raise InputError(f"a shard is I/N with 1 ≤ I ≤ N ≤ {BLOCKS}, not {number}/{count}")
    standard = Standard.of_target(host()).held_to(max_ulp)
    offsets = np.arange(CHUNK // 4, dtype=np.uint32)  # this small, NumPy's temporaries stay in the cache
    prepare(chosen)
    for entry in chosen:
        verdict, params = NOTHING, dict(entry.activation.defaults)
        others: dict[str, np.ndarray] = {name: np.ones(offsets.size, np.float32) for name in entry.signature.elements}
        others |= {name: value.reshape(()) for name, value in usual_broadcasts(entry).items()}
        for block in track(range(number - 1, BLOCKS, count), entry.name):
            for first in range(block * BLOCK, (block + 1) * BLOCK, offsets.size):
                tensors = others | {"x": (offsets + np.uint32(first)).view(np.float32)}
                outputs = call(entry, tensors, params)[: len(entry.signature.element_outputs)]
                verdict = verdict.merge(judge(entry, tensors, params, outputs, standard))
        yield Check.of(SUBJECT, entry.name, "onnx-act", f"every float32, shard {number}/{count}", verdict)


def _as_stored(case: Case) -> Case:
    """With the parameters and the broadcast inputs rounded as a model holds them."""
    entry = case.entry
    rounded = {
        name: case.tensors[name].astype(entry.dtype).astype(entry.computing) for name in entry.signature.broadcasts
    }
    params = {name: float(np.float32(value)) for name, value in case.params.items()}
    return replace(case, tensors=case.tensors | rounded, params=params)


def _run_exported(
    form: str, opset: int, library_path: str | None, provider: str, batch: list[Case]
) -> Iterator[Outputs]:
    for case in batch:
        feed = {name: case.tensors[name] for name in case.entry.signature.elements}
        stored = {name: case.tensors[name] for name in case.entry.signature.broadcasts}
        model = export_entry(case.entry, stored, case.params, feed["x"].shape, opset, form)
        settings = runtime.options(threads=1, library=library_path)
        yield runtime.run(runtime.session(model.SerializeToString(), settings, provider), feed)
