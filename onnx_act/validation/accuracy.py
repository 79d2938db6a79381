"""The one judge of an activation's outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..definitions.activation import Entry
from ..reference.widening import against, summed, widened
from . import allowances, exact, rounding
from .allowances import Doubtful
from .ulp import spacing, ulp_error
from .verdicts import NOTHING, OUR_BOUNDS, Standard, Verdict, Witness

Tensors = Mapping[str, np.ndarray]
Params = Mapping[str, float]
SUM_TOLERANCE = {"float32": 1e-6, "float64": 1e-14}
CHUNK = 1 << 16
"""Elements judged at once, so that the wide copies stay small and in the cache."""
CORRECTLY_ROUNDED = 0.5
ORDINARY_SIZE = 1e4


def judge(
    entry: Entry, tensors: Tensors, params: Params, outputs: Sequence[np.ndarray], standard: Standard = OUR_BOUNDS
) -> Verdict:
    """Hold a call's outputs, or its first few, to the reference. The broadcast inputs must be ready to broadcast."""
    x, signature = tensors["x"], entry.signature
    elements = outputs[: len(signature.element_outputs)]
    shapes = [x.shape] * len(signature.element_outputs) + [np.shape(tensors[name]) for name in signature.broadcasts]
    if [output.shape for output in outputs] != shapes[: len(outputs)] or any(e.dtype != x.dtype for e in elements):
        return Verdict(False, math.inf, standard.bound(entry, params) or 0, max(x.size, 1))
    if not x.ndim:
        tensors, outputs = {name: t.reshape(1) for name, t in tensors.items()}, [out.reshape(1) for out in outputs]
    if x.size > CHUNK and len(outputs) == len(elements):
        return _judge_halves(entry, tensors, params, outputs, standard)
    with np.errstate(all="ignore"):
        if entry.quantized:
            codes, bound = exact.codes(entry, {**tensors, **params}).astype(np.float64), standard.bound(entry)
            error = np.abs(outputs[0] - codes)
            return _verdict("y", tensors, outputs[0], codes, error, error > bound, bound)
        call, verdict = _Call(entry, tensors, params, standard), NOTHING
        for number, actual in enumerate(outputs):
            if number < len(elements):
                verdict = call.judge_elements(number, actual).merge(verdict)
            elif verdict.ok and not (sums := call.judge_sums(number, actual)).ok:
                return sums
        return verdict


def _judge_halves(
    entry: Entry, tensors: Tensors, params: Params, outputs: Sequence[np.ndarray], standard: Standard
) -> Verdict:
    shape = outputs[0].shape
    axis = next(axis for axis, size in enumerate(shape) if size > 1)
    verdict, middle = NOTHING, shape[axis] // 2
    for first, end in ((0, middle), (middle, None)):
        part = (slice(None),) * axis + (slice(first, end),)
        given = {name: np.broadcast_to(tensor, shape)[part] for name, tensor in tensors.items()}
        half = judge(entry, given, params, [output[part] for output in outputs], standard)
        if witness := half.witness:
            position = list(witness.position)
            position[axis] += first
            half = half._replace(witness=witness._replace(position=tuple(position)))
        verdict = half.merge(verdict)
    return verdict


class _Call:
    """One call's inputs, with its exact results."""

    def __init__(self, entry: Entry, tensors: Tensors, params: Params, standard: Standard) -> None:
        self.entry, self.tensors, self.standard, x = entry, tensors, standard, tensors["x"]
        self.given = {name: np.broadcast_to(widened(tensor, x.dtype), x.shape) for name, tensor in tensors.items()}
        self.given |= {name: widened(value, x.dtype) for name, value in params.items()}
        self.expected = exact.per_element(entry, self.given)
        self.bound, own = standard.bound(entry, params), entry.bound(params)
        self.is_conditioned = own is not None and own.conditioned
        self.allowed = rounding.allowed_errors(entry, self.given, standard) if self.bound is None else []

    def judge_elements(self, number: int, actual: np.ndarray) -> Verdict:
        entry, expected = self.entry, self.expected[number]
        error = ulp_error(actual, expected)
        if self.bound is None:
            return self._judge_by_steps(number, actual, error)
        everything = Doubtful(entry, number, self.given, actual, expected)
        # Only the few that are in doubt are looked at again. An excused one has no figure, which would only mislead.
        if entry.activation.exponential and (doubted := error > 1).any():
            error[doubted & allowances.exponential_out_of_range(everything)] = 0
        if self.is_conditioned and (doubted := error > CORRECTLY_ROUNDED).any():
            error[doubted] = allowances.conditioned_error(everything.subset(doubted), self.bound)
        promises_sign = entry.activation.keeps_zero_sign and not entry.backward and not self.standard.foreign
        if promises_sign and (zero := self.given["x"] == 0).any():
            has_other_sign = np.signbit(actual.astype(expected.dtype)) != np.signbit(expected)
            error[zero & (expected == 0) & has_other_sign] = np.inf
        if self.standard.flushes_subnormals and (doubted := error > self.bound).any():
            error[doubted] = np.where(allowances.flushed(everything.subset(doubted), self.bound), 0, error[doubted])
        failed = error > self.bound
        if self.standard.allows_stock_error and failed.any():
            failed[failed] = ~allowances.stock_error(everything.subset(failed), self.bound)
        return _verdict(entry.outputs[number], self.tensors, actual, expected, error, failed, self.bound)

    def _judge_by_steps(self, number: int, actual: np.ndarray, error: np.ndarray) -> Verdict:
        entry, allowed, expected = self.entry, self.allowed[number], self.expected[number]
        bound = np.where(np.isfinite(expected), allowed / spacing(expected, entry.dtype), 0).astype(np.float64)
        if entry.dtype != entry.computing:
            bound += 1
        is_judged = np.isfinite(allowed)
        error, judged = np.where(is_judged, error, 0), np.where(is_judged, expected, np.nan)
        verdict = _verdict(
            entry.outputs[number], self.tensors, actual, judged, error, is_judged & (error > bound), bound
        )
        is_lost = ~is_judged & np.isfinite(expected.astype(actual.dtype)) & ~np.isfinite(actual)
        for name in entry.inputs:
            is_lost &= np.abs(self.given[name]) < ORDINARY_SIZE
        return verdict._replace(overflows_at=float(min(self.given["x"][is_lost], key=abs, default=math.inf)))

    def judge_sums(self, number: int, actual: np.ndarray) -> Verdict:
        entry, terms = self.entry, self.expected[number]
        slack = np.abs(terms) * SUM_TOLERANCE[entry.computing]
        if self.allowed:
            slack = slack + self.allowed[number]
        elif self.is_conditioned:
            low, high = allowances.nearby_range(Doubtful(entry, number, self.given, terms, terms))
            slack = slack + (high - low)
        placed = against(actual, terms, axis=None)
        expected, slack = (summed(each, placed, actual.shape).astype(terms.dtype) for each in (terms, slack))
        error = ulp_error(actual, expected)
        final_rounding = 1.5 if self.standard.foreign else 0.5  # a foreign sum has passed through two types
        bound = final_rounding + slack / spacing(expected, actual.dtype.name)
        failed = (error > 0) & ~(error <= bound)
        if self.allowed:
            failed &= np.isfinite(slack)
        return _verdict(entry.outputs[number], {}, actual, expected, error, failed, bound)


def _verdict(
    output: str, tensors: Tensors, actual: np.ndarray, expected: np.ndarray, error: Any, failed: Any, bound: Any
) -> Verdict:
    """`bound` is one number, or one for each element."""
    if not error.size:
        return NOTHING._replace(bound=float(np.max(bound, initial=0)))
    ok = not failed.any()
    at = np.unravel_index(np.argmax(error if ok else np.where(failed, error, -1)), error.shape)
    inputs = {name: float(np.broadcast_to(tensor, error.shape)[at]) for name, tensor in tensors.items()}
    witness = Witness(output, tuple(map(int, at)), inputs, float(expected[at]), float(actual[at]))
    judged = int(error.size - np.count_nonzero(np.isnan(expected)))
    return Verdict(ok, float(error[at]), float(np.broadcast_to(bound, error.shape)[at]), judged, witness)
