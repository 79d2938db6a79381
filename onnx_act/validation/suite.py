"""Runs the cases of each catalogue entry on some implementation, and judges what comes back."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..arrays import dispatch
from ..definitions.activation import Entry
from .accuracy import judge
from .cases import Case
from .report import Check
from .verdicts import NOTHING, Standard, Verdict, Witness

Outputs = list[np.ndarray]
Runner = Callable[[list[Case]], Iterable[Outputs | None]]
"""Gives each case's outputs, or None if the call wrote outside them."""
GUARD, GUARD_BYTE = 64, 0xA5


def check_cases(subject: str, runner_name: str, runner: Runner, cases: list[Case], standard: Standard) -> list[Check]:
    """One check for the default parameters, and one for the others, which have their own bound.

    Only our own kernels promise the same bits at every position. Another runtime's need only keep the bound.
    """
    entry = cases[0].entry
    first: Outputs = []
    verdicts: dict[str, Verdict] = {}
    for case, outputs in zip(cases, runner(cases), strict=True):
        group = "default parameters" if entry.activation.are_defaults(case.params) else "other parameters"
        if outputs is None:
            verdict, cause = Verdict(False, np.inf, 0, 1), "wrote outside its output"
        elif case.prefix_of_first and not standard.foreign:
            verdict = NOTHING
            for name, actual, whole in zip(entry.signature.element_outputs, outputs, first, strict=False):
                verdict = verdict.merge(_same_bits(name, case.tensors["x"], actual, whole[..., : actual.shape[-1]]))
            cause = "a result depends on its position"
        else:
            verdict, cause = judge(entry, case.tensors, case.params, outputs, standard), ""
            first = outputs if case is cases[0] else first
        if cause and not verdict.ok:
            where = f"shape {case.tensors['x'].shape}, offset {case.offset}"
            if case.in_place:
                where += ", in place"
            return [Check.of(subject, entry.name, runner_name, group, verdict, f"{cause} at {where}")]
        verdicts[group] = verdicts.get(group, NOTHING).merge(verdict)
    return [Check.of(subject, entry.name, runner_name, group, verdict) for group, verdict in verdicts.items()]


def call(entry: Entry, tensors: dict[str, Any], params: dict[str, float], out: Any = None) -> list[Any]:
    return dispatch.call(entry, tensors | params, out)


def run_guarded(
    case: Case, place: Callable[[np.ndarray], Any], fetch: Callable[[Any], np.ndarray], call: Callable[..., list] = call
) -> Outputs | None:
    """Call the public functions on buffers that have guard elements on both sides. `place` moves one to a device."""
    x, start = case.tensors["x"], GUARD + case.offset

    def guarded(content: np.ndarray | None) -> tuple[Any, Any]:
        buffer = np.full((start + x.size + GUARD) * x.itemsize, GUARD_BYTE, np.uint8).view(x.dtype)
        if content is not None:
            buffer[start : start + x.size] = content.ravel()
        placed = place(buffer)
        return placed, placed[start : start + x.size].reshape(x.shape)

    buffers = {name: guarded(case.tensors[name]) for name in case.entry.signature.elements}
    whole, out = buffers[case.entry.inputs[0]] if case.in_place else guarded(None)
    tensors = {name: buffers[name][1] if name in buffers else place(tensor) for name, tensor in case.tensors.items()}
    outputs = [fetch(output) for output in call(case.entry, tensors, case.params, out)]
    after = fetch(whole)
    intact = all((side.view(np.uint8) == GUARD_BYTE).all() for side in (after[:start], after[start + x.size :]))
    return outputs if intact else None


def run_on_host(cases: list[Case]) -> Iterable[Outputs | None]:
    return (run_guarded(case, np.asarray, np.asarray) for case in cases)


def _same_bits(output: str, x: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> Verdict:
    unsigned = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (actual.view(unsigned) != expected.view(unsigned)) & ~((actual != actual) & (expected != expected))
    if not differs.any():
        return NOTHING._replace(elements=actual.size)
    at = tuple(map(int, np.argwhere(differs)[0]))
    witness = Witness(output, at, {"x": float(x[at])}, float(expected[at]), float(actual[at]))
    return Verdict(False, np.inf, 0, actual.size, witness)
