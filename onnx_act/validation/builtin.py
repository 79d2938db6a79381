"""The built-in suite: every catalogue entry, on our kernels and as exported models."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnx_act_kernels.errors import InputError
from onnx_act_kernels.targets import host

from ..definitions.catalogue import Entry, entries
from ..models.exporting import DEFAULT_OPSET, export, standard_opset
from ..ort import runtime
from ..progress import track
from .accuracy import CHUNK, GRAPH_FORM, NOTHING, STOCK, Standard, judge
from .cases import Case, cases
from .report import Check
from .suite import Outputs, call, check_cases, run_on_host

SUBJECT = "built-in suite"
BLOCK = 1 << 22
BLOCKS = (1 << 32) // BLOCK


def check_kernels(chosen: Sequence[Entry], max_ulp: float | None = None, seed: int = 0) -> Iterator[Check]:
    standard = Standard.of_target(host()).held_to(max_ulp)
    for entry in track(chosen, "kernels"):
        yield from check_cases(SUBJECT, "onnx-act", run_on_host, list(cases(entry, seed=seed)), standard)


def check_exports(
    chosen: Sequence[Entry], provider: str, max_ulp: float | None = None, seed: int = 0
) -> Iterator[Check]:
    for entry in track([entry for entry in chosen if not entry.quantized], "exported models"):
        batch = [_as_stored(case) for case in cases(entry, 8192, seed, lengths=False)]
        runs = {"standard": GRAPH_FORM if entry.backward else STOCK, "graph": GRAPH_FORM, "custom": GRAPH_FORM}
        runs["custom with the library"] = Standard.of_target(host())
        if standard_opset(entry) is None:
            del runs["standard"]
        for name, standard in runs.items():
            runner = partial(_run_exported, name.split()[0], "library" in name, provider)
            yield from check_cases(SUBJECT, name, runner, batch, standard.held_to(max_ulp))


def check_exhaustively(names: Iterable[str], shard: tuple[int, int], max_ulp: float | None) -> Iterator[Check]:
    """Every float32 input, or shard I of N of them, at the default parameters. dy is 1 and the slope 0.1."""
    number, count = shard
    if not 1 <= number <= count <= BLOCKS:
        raise InputError(f"a shard is I/N with 1 ≤ I ≤ N ≤ {BLOCKS}, not {number}/{count}")
    standard = Standard.of_target(host()).held_to(max_ulp)
    offsets = np.arange(CHUNK // 4, dtype=np.uint32)  # this small, NumPy's temporaries stay in the cache
    others = {"dy": np.ones(offsets.size, np.float32), "slope": np.array(0.1, np.float32)}
    for entry in entries(names, dtypes=["float32"]):
        verdict, params = NOTHING, dict(entry.activation.defaults)
        for block in track(range(number - 1, BLOCKS, count), entry.name):
            for first in range(block * BLOCK, (block + 1) * BLOCK, offsets.size):
                x = (offsets + np.uint32(first)).view(np.float32)
                tensors = {name: others.get(name, x) for name in entry.inputs}
                verdict = verdict.merge(judge(entry, tensors, params, call(entry, tensors, params)[:1], standard))
        yield Check.of(SUBJECT, entry.name, "onnx-act", f"every float32, shard {number}/{count}", verdict)


def _as_stored(case: Case) -> Case:
    """With the parameters and the slope rounded as a model holds them."""
    slope = case.tensors.get("slope")
    tensors = case.tensors | ({} if slope is None else {"slope": slope.astype(case.entry.dtype).astype(slope.dtype)})
    return replace(
        case, tensors=tensors, params={name: float(np.float32(value)) for name, value in case.params.items()}
    )


def _run_exported(form: str, library: bool, provider: str, batch: list[Case]) -> Iterator[Outputs]:
    for case in batch:
        entry, feed = case.entry, dict(case.tensors)
        opset = standard_opset(entry) or DEFAULT_OPSET
        settings = {
            "backward": entry.backward,
            "dtype": entry.dtype,
            "opset": opset,
            "form": form,
            "slope": feed.pop("slope", None),
        }
        model = export(entry.activation.name, shape=feed["x"].shape, **settings, **case.params)  # type: ignore[arg-type]
        yield runtime.run(runtime.session(model.SerializeToString(), runtime.options(1, library), provider), feed)
