"""What the bounds allow besides a number of ULP. Each function looks again at the few elements that are in doubt."""

from typing import NamedTuple

import numpy as np

from ..definitions.activation import Entry
from . import exact
from .ulp import epsilon, largest, smallest_normal, spacing, ulp_error

NEARBY_ULP = 4
PROBE_COUNTS = (13, 201)
"""The second is for the few elements where the first search closed in on the wrong turn of a sine."""
MOST_PROBES = 1 << 22
"""With more than this to search, the outputs are plainly wrong."""
ZOOMS, ZOOM_FACTOR = 5, 4
STOCK_ROUNDINGS = 2


class Doubtful(NamedTuple):
    """Some elements of one output."""

    entry: Entry
    output: int
    given: exact.Wide
    actual: np.ndarray
    expected: np.ndarray

    def subset(self, chosen: np.ndarray) -> Doubtful:
        at = np.flatnonzero(chosen)  # several times quicker than a mask for each array
        given = {name: value.take(at) if value.ndim else value for name, value in self.given.items()}
        return self._replace(given=given, actual=self.actual.take(at), expected=self.expected.take(at))

    @property
    def x(self) -> np.ndarray:
        return self.given["x"]

    @property
    def params(self) -> dict[str, np.ndarray]:
        return {name: self.given[name] for name in self.entry.params}

    @property
    def gap(self) -> np.ndarray:
        return np.abs(self.actual.astype(self.expected.dtype) - self.expected)

    def expected_at(self, **changed: np.ndarray) -> np.ndarray:
        return exact.per_element(self.entry, {**self.given, **changed})[self.output]


def nearby_range(doubtful: Doubtful) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest of the exact results at x, and at 4 ULP to either side."""
    reach = NEARBY_ULP * spacing(doubtful.x, doubtful.entry.computing)
    below, above = doubtful.expected_at(x=doubtful.x - reach), doubtful.expected_at(x=doubtful.x + reach)
    return np.fmin(np.fmin(below, above), doubtful.expected), np.fmax(np.fmax(below, above), doubtful.expected)


def conditioned_error(doubtful: Doubtful, bound: float) -> np.ndarray:
    """In ULP, from the nearest exact result for an input within 4 ULP of x."""
    error = _distance(doubtful.actual, *nearby_range(doubtful))
    for count in PROBE_COUNTS:
        far = (error > bound) & np.isfinite(doubtful.x)
        if 0 < np.count_nonzero(far) <= MOST_PROBES // count:
            error[far] = np.fmin(error[far], _searched_error(doubtful.subset(far), count))
    return error


def _searched_error(doubtful: Doubtful, count: int) -> np.ndarray:
    """For where the results turn round between the two ends. It closes in on the input whose result is nearest."""
    x, got = doubtful.x, doubtful.actual.astype(doubtful.expected.dtype)
    reach = NEARBY_ULP * spacing(x, doubtful.entry.computing)
    centre, width, low, high = x, reach, doubtful.expected, doubtful.expected
    probes = np.sin(np.linspace(-np.pi / 2, np.pi / 2, count))  # evenly spaced ones could all meet one phase
    for _ in range(ZOOMS):
        inputs = np.array([np.clip(centre + probe * width, x - reach, x + reach) for probe in probes])
        results = np.array([doubtful.expected_at(x=row) for row in inputs])
        low, high = np.fmin(low, results.min(axis=0)), np.fmax(high, results.max(axis=0))
        nearest = np.abs(results - got).argmin(axis=0)
        centre, width = inputs[nearest, np.arange(x.size)], width / ZOOM_FACTOR
    unresolved = np.ptp(results, axis=0)
    return _distance(doubtful.actual, low - unresolved, high + unresolved)


def _distance(actual: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    got = actual.astype(low.dtype)
    return ulp_error(actual, np.where(np.isnan(got), low, np.clip(got, low, high)))


def exponential_out_of_range(everything: Doubtful) -> np.ndarray:
    """Where the formula's exponential is subnormal, the bound is absolute. Where it overflows, there is none."""
    exponential, computing = everything.entry.activation.exponential, everything.entry.computing
    assert exponential is not None
    argument, tiny = exponential.argument(everything.x, **everything.params), smallest_normal(computing)
    excused = argument > np.log(largest(computing))
    if (is_subnormal := argument < np.log(tiny)).any():
        doubtful = everything.subset(is_subnormal)
        factors = _size_of_factors(doubtful)
        slack = exponential.scale(doubtful.x, **doubtful.params) * tiny * factors
        # Zero times an infinite factor is NaN.
        excused[is_subnormal] = ((doubtful.gap <= slack) & np.isfinite(slack)) | np.isinf(factors)
    return excused


def flushed(doubtful: Doubtful, bound: np.ndarray | float) -> np.ndarray:
    """Where subnormal inputs, results and exponentials count as zero."""
    tiny = smallest_normal(doubtful.entry.computing)
    tensors = {name: doubtful.given[name] for name in doubtful.entry.inputs}
    expected = doubtful.expected_at(**{name: np.where(np.abs(v) < tiny, v * 0, v) for name, v in tensors.items()})
    excused = (ulp_error(doubtful.actual, expected) <= bound) | (doubtful._replace(expected=expected).gap <= tiny)
    if len(doubtful.entry.activation.elements) > 1:  # a gate multiplies once more after a product was flushed
        slack = 2 * tiny * np.maximum(_size_of_factors(doubtful), 1)
        excused |= (doubtful.actual == 0) & (np.abs(doubtful.expected) <= slack)
    if exponential := doubtful.entry.activation.exponential:
        excused |= (exponential.argument(doubtful.x, **doubtful.params) < np.log(tiny)) & (doubtful.actual == 0)
    return excused


def stock_error(doubtful: Doubtful, bound: np.ndarray | float) -> np.ndarray:
    """Where the error is the rounding of a term that the usual formula cancels."""
    entry, size_of_term = doubtful.entry, doubtful.entry.activation.stock_error
    if size_of_term is None or entry.backward:
        return np.zeros(doubtful.x.shape, bool)
    term = size_of_term(doubtful.x, **doubtful.params) * _size_of_factors(doubtful)
    rounding = bound * spacing(doubtful.actual.astype(doubtful.expected.dtype), entry.dtype)
    return np.isinf(term) | (doubtful.gap <= STOCK_ROUNDINGS * epsilon(entry.dtype) * term + rounding)


def _size_of_factors(doubtful: Doubtful) -> np.ndarray:
    """Of the inputs that the result is proportional to: dy, and a gate's value."""
    size = np.ones_like(doubtful.x)
    for name in doubtful.entry.signature.elements:
        is_own_gradient = doubtful.entry.outputs[doubtful.output] == f"d{name}"
        if name != "x" and not is_own_gradient:
            size = size * np.abs(doubtful.given[name])
    return size
