"""Compares a model with the one that it was made from, and finds where they first part."""

import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnx_act_kernels.dtypes import DTYPES, FLOAT_TYPES
from onnx_act_kernels.errors import InputError

from ..accuracy import Witness
from ..models.loading import Model
from ..models.scope import Scope, is_standard
from ..ort import runtime
from ..ort.taps import Taps
from .inputs import Feed, declared
from .report import FAIL, PASS, UNPROVEN, Check
from .running import has_custom_nodes

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
QUANTIZED_TOLERANCE = {"both": 5e-2, "one": 3e-1}
AGAINST = "against the original"


def compare(
    model: Model, original: Model, feeds: list[Feed], provider: str = runtime.CPU, tolerance: float | None = None
) -> Iterator[Check]:
    """The feeds are for `model`. One with our nodes is run twice: in stock ONNX Runtime, and with the library."""
    for kind in ("inputs", "outputs"):
        ours, theirs = (
            sorted(declared(m) if kind == "inputs" else (v.name for v in m.proto.graph.output))
            for m in (model, original)
        )
        if ours != theirs:
            raise InputError(f"{model.label} has the {kind} {ours}, but {original.label} has {theirs}")
    types = declared(original)
    their_feeds = [{name: _as_declared(name, array, types) for name, array in feed.items()} for feed in feeds]
    tolerance = default_tolerance(model, original) if tolerance is None else tolerance
    expected = _outputs(original, their_feeds, runtime.CPU, False)
    for library in (False, True)[: 1 + has_custom_nodes(model)]:
        runner = "ONNX Runtime" + " with the library" * library
        checks = [
            check_tensors(model.label, name, runner, arrays, expected[name], tolerance)
            for name, arrays in _outputs(model, feeds, provider, library).items()
        ]
        if any(check.status == FAIL for check in checks):
            yield from _first_divergence((model, original), (feeds, their_feeds), provider, library, tolerance, runner)
        yield from checks


def _as_declared(name: str, array: np.ndarray, types: dict) -> np.ndarray:
    wanted = types[name].dtype if name in types else None
    return array.astype(wanted) if wanted in FLOAT_TYPES and array.dtype.name in FLOAT_TYPES else array


def default_tolerance(*models: Model) -> float:
    """By the coarsest type that either computes in."""
    scopes = [list(Scope.of(model).walk()) for model in models]
    operators = [" ".join({node.op_type for scope in each for node in scope.nodes}) for each in scopes]
    if all("QuantizeLinear" in names for names in operators):
        return QUANTIZED_TOLERANCE["both"]
    if len({bool(re.search("[Qq]uantizeLinear|NBits", names)) for names in operators}) > 1:  # weights alone count too
        return QUANTIZED_TOLERANCE["one"]
    used = {scope.type(name).dtype for each in scopes for scope in each for name in scope.values}
    return max((limit for dtype, limit in TOLERANCES.items() if dtype in used), default=0)


def _outputs(model: Model, feeds: list[Feed], provider: str, library: bool) -> dict[str, list]:
    session = runtime.session(model.proto.SerializeToString(), runtime.options(library=library), provider, model.folder)
    results = zip(*(runtime.run(session, feed) for feed in feeds), strict=True)
    return {value.name: list(result) for value, result in zip(session.get_outputs(), results, strict=True)}


def _arrays(value: Any) -> Iterator[np.ndarray]:
    """Sequences and maps count as the tensors in them."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays(item)
    elif value is not None:
        yield np.asarray(value)


def check_tensors(subject: str, name: str, runner: str, actual: list, expected: list, tolerance: float) -> Check:
    check, actual, expected = partial(Check, subject, name, runner, AGAINST), [*_arrays(actual)], [*_arrays(expected)]
    if (shapes := [a.shape for a in actual]) != (wanted := [e.shape for e in expected]):
        return check(FAIL, message=f"has shape {', '.join(map(str, shapes))}, not {', '.join(map(str, wanted))}")
    measured = [_deviation(name, *pair) for pair in zip(actual, expected, strict=True)]
    worst, witness, _ = max(measured, key=lambda item: item[0], default=(0.0, None, 0))
    elements = sum(item[2] for item in measured)
    if worst > tolerance:
        advice = f"--tolerance {worst * 1.01:.3g} would pass" if math.isfinite(worst) else "no tolerance would pass"
        return check(FAIL, elements, witness=witness, message=f"differs by {worst:.3g}, over {tolerance:g}; {advice}")
    if not elements and witness:
        return check(UNPROVEN, message="is all NaN, which proves nothing")
    return check(PASS, elements, witness=witness, message=f"differs by {worst:.2g}" if worst else "equal")


def _deviation(name: str, actual: np.ndarray, expected: np.ndarray) -> tuple[float, Witness | None, int]:
    """The worst difference relative to the element's size plus the tensor's mean size; and how many are not NaN."""
    if not expected.size or expected.dtype.kind in "OUSc":
        return 0 if np.array_equal(actual, expected) else math.inf, None, expected.size
    with np.errstate(all="ignore"):
        got, wanted = np.atleast_1d(actual).astype(np.float64), np.atleast_1d(expected).astype(np.float64)
        typical = np.abs(wanted[np.isfinite(wanted)]).mean() if np.isfinite(wanted).any() else 0
        scale = 255 if expected.dtype.name in ("int8", "uint8") else np.abs(wanted) + typical
        deviation = np.abs(got - wanted) / scale
    deviation[np.isnan(deviation)] = np.inf
    deviation[(got == wanted) | (np.isnan(got) & np.isnan(wanted))] = 0
    at = tuple(map(int, np.unravel_index(deviation.argmax(), deviation.shape)))
    return float(deviation[at]), Witness(name, at, {}, float(wanted[at]), float(got[at])), int((wanted == wanted).sum())


def _first_divergence(
    models: tuple[Model, Model],
    feeds: tuple[list[Feed], list[Feed]],
    provider: str,
    library: bool,
    tolerance: float,
    runner: str,
) -> Iterator[Check]:
    """Among the tensors that have the same name in both. The original's wait on disk, not in memory."""
    root, original = (Scope.of(model.copy()) for model in models)
    names = [
        name
        for name in root.producers
        if name in original.producers and not is_standard(root.producers[name], "Constant")
    ]
    names = [name for name in names if {root.type(name).dtype, original.type(name).dtype} <= DTYPES.keys()]
    failures: dict[int, Check] = {}
    with tempfile.TemporaryDirectory() as folder:
        stored: dict[int, list[tuple[Path, np.dtype, tuple]]] = {at: [] for at in range(len(names))}

        def store(at: int, arrays: list[np.ndarray]) -> None:
            stored[at].append((path := Path(folder, f"{at}-{len(stored[at])}"), arrays[0].dtype, arrays[0].shape))
            path.write_bytes(arrays[0].tobytes())

        def match(at: int, arrays: list[np.ndarray]) -> None:
            path, dtype, shape = stored[at].pop(0)
            node = root.producers[names[at]]
            label = f"{names[at]}, the first tensor to diverge, from {node.op_type} {node.name!r}"
            expected = [np.fromfile(path, dtype).reshape(shape)]
            if (check := check_tensors(models[0].label, names[at], runner, arrays, expected, tolerance)).status == FAIL:
                failures.setdefault(at, replace(check, name=label))

        for scope, listener, given, on, ours in (
            (original, store, feeds[1], runtime.CPU, False),
            (root, match, feeds[0], provider, library),
        ):
            taps = Taps(scope)
            for at, name in enumerate(names):
                taps.add(scope, scope.producers[name], [name], partial(listener, at))
            taps.run(given, on, ours)
    if failures:
        yield failures[min(failures)]
