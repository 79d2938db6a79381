"""The one way of counting ULP, and the one judge of an activation's outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.targets import Target

from .. import reference
from ..definitions.catalogue import Entry

Tensors = Mapping[str, np.ndarray]
Params = Mapping[str, float]
SUM_TOLERANCE = {"float32": 1e-6, "float64": 1e-14}
CHUNK = 1 << 16
"""Elements judged at once, so that the wide copies stay small and in the cache."""


@dataclass(frozen=True)
class Standard:
    """What outputs are held to. The default is the contract of our kernels."""

    max_ulp: float | None = None
    flushes_subnormals: bool = False
    absolute_near_zero: bool = False
    """Allow for exp(x) − 1, which is accurate only in absolute terms."""
    foreign: bool = False
    """Another runtime's: a zero may have either sign, and a quantised tie may go either way."""

    @classmethod
    def of_target(cls, target: Target) -> "Standard":
        return cls(flushes_subnormals=target.flushes_subnormals)

    def held_to(self, max_ulp: float | None) -> "Standard":
        return self if max_ulp is None else replace(self, max_ulp=max_ulp, absolute_near_zero=False)

    def bound(self, entry: Entry, params: Params | None = None) -> float:
        if self.max_ulp is not None:
            return min(self.max_ulp, self.foreign) if entry.quantized else self.max_ulp
        return entry.bound(params)


CONTRACT = Standard()
GRAPH_FORM = Standard(max_ulp=8, foreign=True)
STOCK = Standard(max_ulp=4, flushes_subnormals=True, absolute_near_zero=True, foreign=True)


class Witness(NamedTuple):
    """The element that shows a verdict best."""

    output: str
    position: tuple[int, ...]
    inputs: dict[str, float]
    expected: float
    actual: float


class Verdict(NamedTuple):
    ok: bool
    worst_ulp: float
    bound: float
    elements: int
    """How many expected values were not NaN. Agreement on NaN alone proves nothing."""
    witness: Witness | None = None

    def merge(self, other: "Verdict") -> "Verdict":
        worse = max(self, other, key=lambda verdict: (not verdict.ok, verdict.worst_ulp, verdict.elements > 0))
        return worse._replace(elements=self.elements + other.elements)


NOTHING = Verdict(True, 0, 0, 0)


def epsilon(dtype: str) -> float:
    return 2.0 ** -DTYPES[dtype].fraction_bits


def smallest_normal(dtype: str) -> float:
    return 2.0 ** {"float16": -14, "float64": -1022}.get(dtype, -126)


def spacing(exact: np.ndarray, dtype: str) -> np.ndarray:
    """The distance between neighbouring values of `dtype` around each exact value."""
    if exact.dtype == np.float64:
        power = (exact.view(np.int64) & 0x7FF << 52).view(np.float64)
    else:
        power = np.where(exact == 0, 0, np.ldexp(exact.dtype.type(0.5), np.frexp(exact)[1]))
    return np.maximum(power, smallest_normal(dtype)) * epsilon(dtype)


def ulp_error(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The error of each element in the spacing of its own type. A NaN or infinity must be met exactly."""
    dtype = actual.dtype.name
    with np.errstate(all="ignore"):
        wide = actual.astype(exact.dtype)
        error = np.abs(wide - exact) / spacing(exact, dtype)
        if (odd := ~np.isfinite(error)).any():
            # A result that overflowed stands for the first power of two past the range.
            limit = exact.dtype.type(4) / smallest_normal(dtype)
            got, wanted = wide[odd], exact[odd]
            clipped = np.clip(wanted, -limit, limit)
            distance = np.abs(np.clip(got, -limit, limit) - clipped) / spacing(clipped, dtype)
            same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            error[odd] = np.where(same, 0, np.where(np.isfinite(wanted) & ~np.isnan(got), distance, np.inf))
        return error.astype(np.float64, copy=False)


def judge(
    entry: Entry, tensors: Tensors, params: Params, outputs: Sequence[np.ndarray], standard: Standard = CONTRACT
) -> Verdict:
    """Hold one call's outputs to the reference. `tensors` are the entry's inputs, the slope ready to broadcast."""
    bound, x = standard.bound(entry, params), tensors["x"]
    wanted_shapes = [x.shape, np.shape(tensors["slope"])] if entry.reduces else [x.shape]
    if [output.shape for output in outputs] != wanted_shapes[: len(outputs)] or outputs[0].dtype != x.dtype:
        return Verdict(False, math.inf, bound, max(x.size, 1))
    if not x.ndim:
        tensors, outputs = {name: t.reshape(1) for name, t in tensors.items()}, [out.reshape(1) for out in outputs]
    if x.size > CHUNK and len(outputs) == 1:
        return _judge_halves(entry, tensors, params, outputs[0], standard)
    with np.errstate(all="ignore"):
        if entry.quantized:
            arguments: dict[str, Any] = {**tensors, **params}
            codes = reference.quantized(entry.activation.name, **arguments).astype(np.float64)
            error = np.abs(outputs[0] - codes)
            return _verdict("y", tensors, outputs[0], codes, error, error > bound, bound)
        exact = _exact(entry, tensors, params)
        verdict = _judge_elements(entry, tensors, params, outputs[0], exact[0], standard)
        if len(outputs) > 1 and verdict.ok:
            sums = _judge_sums(entry, tensors, outputs[1], exact[1], standard)
            return verdict if sums.ok else sums
        return verdict


def _judge_halves(entry: Entry, tensors: Tensors, params: Params, actual: np.ndarray, standard: Standard) -> Verdict:
    axis = next(axis for axis, size in enumerate(actual.shape) if size > 1)
    verdict, middle = NOTHING, actual.shape[axis] // 2
    for first, end in ((0, middle), (middle, None)):
        part = (slice(None),) * axis + (slice(first, end),)
        given = {name: np.broadcast_to(tensor, actual.shape)[part] for name, tensor in tensors.items()}
        half = judge(entry, given, params, [actual[part]], standard)
        if witness := half.witness:
            position = tuple(at + first * (number == axis) for number, at in enumerate(witness.position))
            half = half._replace(witness=witness._replace(position=position))
        verdict = half.merge(verdict)
    return verdict


def _exact(entry: Entry, tensors: Tensors, params: Params) -> tuple[np.ndarray, ...]:
    result = getattr(reference, entry.function)(**tensors, **params, exact=True)
    return result if isinstance(result, tuple) else (result,)


def _judge_elements(
    entry: Entry, tensors: Tensors, params: Params, actual: np.ndarray, exact: np.ndarray, standard: Standard
) -> Verdict:
    x, bound, tiny = tensors["x"], standard.bound(entry, params), smallest_normal(entry.computing)
    error = ulp_error(actual, exact)
    if not entry.backward and not standard.foreign and entry.activation.keeps_zero_sign and (zero := x == 0).any():
        error[zero & (np.signbit(actual.astype(exact.dtype)) != np.signbit(exact))] = np.inf
    failed, underflows = error > bound, entry.backward and entry.activation.exponential
    if underflows:  # where exp(x) is subnormal the bound is absolute, and a figure in ULP would mislead
        failed |= error > 1
    if failed.any():
        # Only the few that failed are looked at again, for what the standard excuses.
        given = {name: np.broadcast_to(tensor, x.shape)[failed] for name, tensor in tensors.items()}
        wide_x, got = given["x"].astype(exact.dtype), actual[failed].astype(exact.dtype)
        gap, excused = np.abs(got - exact[failed]), np.zeros(got.shape, bool)
        if underflows:
            # The gradient falls from its value at zero by the factor exp(x).
            ones = np.ones_like(given["x"])
            here, at_zero = (np.abs(_exact(entry, {"dy": ones, "x": at}, params)[0]) for at in (given["x"], ones * 0))
            slack = at_zero * np.abs(given["dy"].astype(exact.dtype)) * tiny
            excused |= (wide_x < 0) & (here < at_zero * tiny) & ((gap <= slack) | np.isinf(slack))
        if standard.flushes_subnormals:
            flushed = {name: _flush(tensor, tiny) for name, tensor in given.items()}
            on_flushed = _exact(entry, flushed, params)[0]
            excused |= (ulp_error(actual[failed], on_flushed) <= bound) | (np.abs(got - on_flushed) <= tiny)
        error[failed] = np.where(excused, 0, error[failed])
        if standard.absolute_near_zero and entry.activation.exponential and not entry.backward:
            floor = np.abs(_exact(entry, {"x": np.full(1, -np.inf, x.dtype)}, params)[0])
            excused |= (wide_x <= 0) & (gap <= 2 * epsilon(entry.dtype) * floor + bound * spacing(got, entry.dtype))
        failed[failed] = ~excused & (error[failed] > bound)
    return _verdict(entry.outputs[0], tensors, actual, exact, error, failed, bound)


def _flush(tensor: np.ndarray, tiny: float) -> np.ndarray:
    wide = tensor.astype(np.float64)
    return np.where(np.abs(wide) < tiny, wide * 0, wide).astype(tensor.dtype)


def _judge_sums(entry: Entry, tensors: Tensors, actual: np.ndarray, exact: np.ndarray, standard: Standard) -> Verdict:
    x, dy = tensors["x"], tensors["dy"]
    magnitudes = {**tensors, "x": np.where(x > 0, x, -np.abs(x)), "dy": -np.abs(dy)}
    slack = np.abs(_exact(entry, magnitudes, {})[1]) * SUM_TOLERANCE[entry.computing]
    error = ulp_error(actual, exact)
    # One more ULP is for the final rounding, where a foreign sum has passed through two types.
    rounding = 0.5 + standard.foreign + slack / spacing(exact, actual.dtype.name)
    failed = (error > 0) & ~(error <= rounding)
    return _verdict("dslope", {}, actual, exact, error, failed, float(np.max(rounding[failed], initial=0)))


def _verdict(
    output: str, tensors: Tensors, actual: np.ndarray, exact: np.ndarray, error: Any, failed: Any, bound: float
) -> Verdict:
    if not error.size:
        return NOTHING._replace(bound=bound)
    ok = not failed.any()
    at = np.unravel_index(np.argmax(error if ok else np.where(failed, error, -1)), error.shape)
    inputs = {name: float(np.broadcast_to(tensor, error.shape)[at]) for name, tensor in tensors.items()}
    witness = Witness(output, tuple(map(int, at)), inputs, float(exact[at]), float(actual[at]))
    return Verdict(ok, float(error[at]), bound, int(error.size - np.count_nonzero(np.isnan(exact))), witness)
