"""`validate`: the one way in, for Python, the command line and the test assertions."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_act_kernels.errors import InputError

from ..definitions.activation import DIRECTIONS
from ..definitions.catalogue import ACTIVATIONS, Named, entries
from .report import Check, Report

if TYPE_CHECKING:
    from ..models.loading import Source
    from .inputs import Inputs, Shapes


def check_bound(name: str, value: float | None) -> None:
    """Nothing is over NaN or infinity, so either would pass anything."""
    if value is not None and not 0 <= value < math.inf:
        raise InputError(f"{name} must be a finite number, zero or more, not {value}")


def validate(
    *subjects: Source,
    against: Source | None = None,
    inputs: Inputs = None,
    shapes: Shapes | None = None,
    seed: int = 0,
    max_ulp: float | None = None,
    tolerance: float | None = None,
    provider: str = "CPUExecutionProvider",
    runner: str | None = None,
    activations: Sequence[Named] = (),
    directions: Sequence[str] = (),
    exhaustive: bool = False,
    shard: tuple[int, int] | None = None,
) -> Report:
    """Check models and bundle folders or, with none, this machine's kernels and the exported models.

    A disagreement is reported, not raised: see `Report.ok` and `Report.summary()`.
    """
    folders = [isinstance(subject, str | os.PathLike) and os.path.isdir(subject) for subject in subjects]
    for used, is_allowed, rule in (
        (
            against is not None or inputs is not None or shapes,
            not all(folders),
            "against, inputs and shapes need a model",
        ),
        (
            exhaustive or activations or directions,
            not subjects,
            "exhaustive, activations and directions are for the built-in suite",
        ),
        (shard, exhaustive, "a shard is a part of an exhaustive run"),
        (runner, any(folders), "a runner is for a bundle"),
        (tolerance is not None, against is not None, "a tolerance is for comparing against an original"),
        (True, seed >= 0, "a seed must be zero or more"),
    ):
        if used and not is_allowed:
            raise InputError(rule)
    if unknown := set(directions) - set(DIRECTIONS):
        raise InputError(f"unknown direction {unknown.pop()!r}; choose from {', '.join(DIRECTIONS)}")
    check_bound("a bound in ULP", max_ulp)
    check_bound("a tolerance", tolerance)

    def check_model(source: Source) -> Iterator[Check]:
        from . import comparison, nodes, running
        from .inputs import feeds_for

        model = running.open_runnable(source)
        feeds = feeds_for(model, inputs, shapes, seed)
        if against is not None:
            original = running.open_runnable(against)
            yield from comparison.compare(model, original, feeds, provider, tolerance, generated=inputs is None)
        # A model that agrees with its original has been checked, even if it has no activation.
        checks = nodes.check_nodes(model, feeds, provider, max_ulp, generated=inputs is None)
        yield from (check for check in checks if against is None or check.message != nodes.NO_ACTIVATION)

    report = Report(seed=seed)
    for subject, is_folder in zip(subjects, folders, strict=True):
        if is_folder:
            from .bundles import check_bundle

            report.checks += check_bundle(Path(subject), max_ulp, seed, runner)  # type: ignore[arg-type]
        else:
            report.checks += check_model(subject)
    if not subjects:
        from . import builtin

        chosen = entries(activations or ACTIVATIONS, directions or DIRECTIONS)
        if exhaustive:
            in_float32 = [entry for entry in chosen if entry.dtype == "float32"]
            report.checks += builtin.check_exhaustively(in_float32, shard or (1, 1), max_ulp)
        else:
            report.checks += builtin.check_kernels(chosen, max_ulp, seed)
            report.checks += builtin.check_exports(chosen, provider, max_ulp, seed)
    return report
