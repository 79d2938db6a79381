"""Measures each activation of a model: its cost, and the values that pass through it."""

from typing import Any

import numpy as np

from ..arrays import numpy_arrays
from ..benchmarks import models
from ..benchmarks.timing import interleave
from ..build import host
from ..definitions import broadcasting
from ..models.loading import Source
from ..models.scope import Scope
from ..models.site import Site
from ..ort import runtime
from ..ort.session import InferenceSession
from ..ort.taps import Taps
from ..validation.inputs import Inputs, Shapes, feeds_for
from ..validation.nodes import MAX_VISITS, sites_of, split_tapped, tapped_names
from ..validation.running import open_runnable
from ..validation.suite import call
from . import costs

FORMAT = {"format": "onnx-act inspection", "version": 1}
SATURATED_BELOW = -3.0
"""There exp(x), and so the gradient, is under 5% of its value at zero."""
BINS, SAMPLES = 40, 1 << 14


def inspect(source: Source, inputs: Inputs = None, shapes: Shapes | None = None, seed: int = 0) -> dict[str, Any]:
    """Times are for one thread and the first set of inputs. Values are gathered over all sets."""
    model = open_runnable(source)
    feeds = feeds_for(model, inputs, shapes, seed)
    root = Scope.of(model.copy())
    sites = sites_of(root)
    observers = [_Observer(site) for site in sites]
    host.prepare([site.entry for site in sites])
    node_seconds = costs.profile(root, sites, feeds[0])
    taps, threads = Taps(root), numpy_arrays.get_num_threads()
    for observer in observers:
        taps.add(observer.site.scope, observer.site.nodes[-1], tapped_names(observer.site), observer.visit)
    numpy_arrays.set_num_threads(1)
    try:
        taps.run(feeds)
    finally:
        numpy_arrays.set_num_threads(threads)

    total, rows = sum(node_seconds.values()) or 1, []
    for observer, stock in zip(
        observers, costs.by_site(node_seconds, sites, [o.count for o in observers]), strict=True
    ):
        ours = observer.seconds * observer.visits / len(feeds)
        rows.append(observer.summary() | {"time_share": stock / total, "gain_share": max(stock - ours, 0) / total})
    stock_session = runtime.session(model.proto.SerializeToString(), models.options(1), folder=model.folder)
    seconds = models.time_calls(
        {"stock": stock_session, "ours": InferenceSession(source, models.options(1))}, feeds[0], 0.5
    )
    return FORMAT | {"model": model.label, "generated_inputs": inputs is None, "seconds": seconds, "activations": rows}


class _Observer:
    def __init__(self, site: Site) -> None:
        self.site, self.label = site, site.label
        self.visits, self.seconds, self.total, self.count = 0, 0.0, 0.0, 0
        self.highest: np.ndarray | None = None
        self.slope_range: list[float] | None = None
        self.samples: dict[str, list[np.ndarray]] = {"input": [], "output": []}

    def visit(self, tapped: list[np.ndarray]) -> None:
        self.visits += 1
        tensors, outputs = split_tapped(self.site, tapped)
        if self.visits > MAX_VISITS or not tensors["x"].size:
            return
        if not self.seconds:
            out = np.empty_like(tensors["x"])
            self.seconds = interleave({"": lambda: call(self.site.entry, tensors, self.site.params, out)}, 0, 1)[""]
        x, y, axis = self._real(tensors["x"], "x"), self._real(outputs[0], "y"), 1
        for name in self.site.entry.signature.broadcasts[:1]:
            values = tensors[name]
            self.slope_range = [float(values.min()), float(values.max())]
            if values.size > 1:
                axis = int(np.argmax(broadcasting.aligned_shape(name, values.shape, x.shape)))
        highest = np.atleast_1d(x if x.ndim < 2 else x.max(tuple(at for at in range(x.ndim) if at != axis)))
        known = self.highest if self.highest is not None and self.highest.shape == highest.shape else highest
        self.highest = np.maximum(known, highest)
        self.total += float(y.sum(dtype=np.float64, where=np.isfinite(y)))
        self.count += int(np.isfinite(y).sum())
        picked = (
            np.random.default_rng(0).integers(0, x.size, SAMPLES // self.visits) if x.size > SAMPLES else slice(None)
        )
        for name, values in (("input", x), ("output", y)):
            self.samples[name].append(values.ravel()[picked])

    def _real(self, values: np.ndarray, side: str) -> np.ndarray:
        params = self.site.params
        return (values.astype(np.float32) - params.get(f"{side}_zero_point", 0)) * params.get(f"{side}_scale", 1)

    def summary(self) -> dict[str, Any]:
        activation = self.site.entry.activation
        highest = self.highest if activation.is_rectifier else None
        saturates = activation.exponential is not None
        return {
            "node": self.label,
            "kernel": self.site.entry.name,
            "params": self.site.params,
            "output_mean": self.total / self.count if self.count else None,
            "dead_share": None if highest is None else float(np.mean(highest <= 0)),
            "saturated_share": float(np.mean(highest < SATURATED_BELOW)) if highest is not None and saturates else None,
            "slope_range": self.slope_range,
            "histograms": {name: _histogram(np.concatenate(parts)) for name, parts in self.samples.items() if parts},
        }


def _histogram(values: np.ndarray) -> dict[str, Any]:
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = map(float, np.quantile(finite, [0.001, 0.999])) if finite.size else (0.0, 0.0)
    high = max(high, low + 1e-6 * max(abs(low), 1))
    return {"low": low, "high": high, "counts": np.histogram(finite.clip(low, high), BINS, (low, high))[0].tolist()}
