"""Judges one tensor against the original's. No element's leeway comes from larger elements elsewhere in the tensor."""

import math
from typing import NamedTuple

import numpy as np

from .jitter import RELATIVE_NOISE
from .precision import coarsest
from .ulp import smallest_normal
from .verdicts import Witness

SHORTEST_SLICE = 8
SAMPLES = 1 << 16
FAR = 4


class Finding(NamedTuple):
    is_close: bool
    elements: int
    """How many expected values were not NaN."""
    worst: float = 0
    """The largest difference: in whole units for integers, and else over the size of the element's neighbourhood."""
    typical: float = 0
    """The mean difference, where no element counts for more than 1."""
    witness: Witness | None = None
    far_share: float = 0
    """Of the elements, those that are off by several times their leeway."""


class _Measures(NamedTuple):
    """Each holds one value per element."""

    deviation: np.ndarray
    failed: np.ndarray
    far: np.ndarray


class Expected:
    """One of the original's tensors, and the range over which each element has been seen to move under rounding."""

    def __init__(self, name: str, values: np.ndarray, float_type: str = "float64") -> None:
        self.name, self.values, self.float_type = name, np.atleast_1d(values), float_type
        self.shape, self.is_float = values.shape, values.dtype.name in RELATIVE_NOISE
        self._lowest = self._highest = self.values
        self.shape_varies = False

    @property
    def is_numeric(self) -> bool:
        return self.is_float or self.values.dtype.kind in "iub"

    def observe(self, draw: np.ndarray) -> None:
        """Take in the same tensor from a jittered run. One of another shape says nothing about single elements."""
        if draw.shape != self.shape:
            self.shape_varies = True
            return
        if not self.is_numeric:
            return
        draw = np.atleast_1d(draw)
        if self.is_float:
            draw = np.where(np.isfinite(draw), draw, self.values)
        with np.errstate(invalid="ignore"):
            self._lowest, self._highest = np.minimum(self._lowest, draw), np.maximum(self._highest, draw)

    def judge(self, actual: np.ndarray, tolerance: float | None) -> Finding:
        """With no tolerance, an element may differ as far as rounding has moved the original."""
        actual = np.atleast_1d(actual)
        if not self.values.size or not self.is_numeric:
            is_equal = np.array_equal(actual, self.values)
            return Finding(is_equal, self.values.size, 0 if is_equal else math.inf)
        with np.errstate(all="ignore"):
            measure = self._measure_floats if self.is_float else self._measure_integers
            deviation, failed, far = measure(actual, tolerance)
        shown = np.where(failed, deviation, -1) if failed.any() else deviation
        at = tuple(map(int, np.unravel_index(shown.argmax(), shown.shape)))
        return Finding(
            is_close=not failed.any(),
            elements=int(np.count_nonzero(self.values == self.values)),
            worst=float(deviation.max()),
            typical=float(deviation.clip(0, 1).mean()),
            witness=Witness(self.name, at, {}, float(self.values[at]), float(actual[at])),
            far_share=float(far.mean()),
        )

    def _measure_integers(self, actual: np.ndarray, tolerance: float | None) -> _Measures:
        """Labels and ids have no scale, so an element may differ only if rounding has changed that very element."""
        larger, smaller = np.maximum(actual, self.values), np.minimum(actual, self.values)
        distance = (larger.astype(np.uint64) - smaller.astype(np.uint64)).astype(np.float64)  # exact at any size
        is_outside = (actual < self._lowest) | (actual > self._highest)
        if actual.itemsize > 1:  # not pixels or codes, but indices: where a top-k list is shuffled, any may come up
            is_outside &= self._lowest == self._highest
        return _Measures(distance, is_outside & (distance > (tolerance or 0)), far=np.zeros(1, bool))

    def _measure_floats(self, actual: np.ndarray, tolerance: float | None) -> _Measures:
        got, wanted = actual.astype(np.float64), self.values.astype(np.float64)
        distance = np.abs(got - wanted)
        distance[np.isnan(distance)] = np.inf
        distance[(got == wanted) | (np.isnan(got) & np.isnan(wanted))] = 0
        if not distance.any():
            return _Measures(distance, distance > 0, distance > 0)
        last_type = coarsest(self.float_type, self.values.dtype.name, actual.dtype.name)
        sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        scale = sizes + _neighbourhood(sizes) + smallest_normal(last_type)
        if tolerance is None:
            movement = np.maximum(self._highest.astype(np.float64) - wanted, wanted - self._lowest.astype(np.float64))
            leeway = _leeway(np.nan_to_num(movement), sizes) + 2 * RELATIVE_NOISE[last_type] * scale
        else:
            leeway = tolerance * scale
        return _Measures(distance / scale, distance > leeway, distance > FAR * leeway)


def _leeway(movement: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A few runs show too little of one element. So it may move as far as any that is no larger, in its own slices.

    The first condition keeps a masked logit from excusing the others, and the second a box from excusing a score.
    """
    octaves = np.frexp(np.maximum(sizes, np.finfo(np.float64).smallest_subnormal))[1]
    octaves -= octaves.min()
    most = np.zeros(octaves.max() + 1)
    np.maximum.at(most, octaves.ravel(), movement.ravel())
    return _within_slices(np.maximum.accumulate(most)[octaves], movement)


def _neighbourhood(sizes: np.ndarray) -> np.ndarray:
    """A size that is usual around each element: the lower quartile, in which a repeated mask value counts once."""
    distinct = np.unique(np.random.default_rng(0).choice(sizes.ravel(), SAMPLES) if sizes.size > SAMPLES else sizes)
    distinct = distinct[distinct > 0]
    return _within_slices(np.array(distinct[(len(distinct) - 1) // 4] if len(distinct) else 0.0), sizes)


def _within_slices(limit: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Lower each element's limit to the largest amount among those that share one of its indices, such as its channel.

    A slice that is short or mostly zero, as after a Relu, says too little and is passed over.
    """
    for axis, length in enumerate(amounts.shape):
        slice_size = amounts.size // length
        if slice_size >= SHORTEST_SLICE:
            others = tuple(other for other in range(amounts.ndim) if other != axis)
            is_telling = np.count_nonzero(amounts, axis=others, keepdims=True) > slice_size // 2
            limit = np.minimum(limit, np.where(is_telling, amounts.max(others, keepdims=True), np.inf))
    return limit
