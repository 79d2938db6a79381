"""Compares a model's outputs with those of the one that it was made from."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from onnx_act_kernels.dtypes import FLOAT_TYPES
from onnx_act_kernels.errors import InputError

from ..definitions.element_types import element_name
from ..models.loading import Model
from ..models.traversal import weights
from ..ort import runtime
from ..ort.portability import has_our_nodes
from ..progress import track
from .closeness import Expected, Finding
from .divergence import clear_difference, first_divergence
from .inputs import Feed, declared
from .jitter import JitteredModel
from .precision import Grid, Precision, coarsest, precision_of
from .randomness import random_nodes, with_fixed_seeds
from .report import FAIL, PASS, UNPROVEN, Check
from .running import Outputs, Run, collect_outputs, output_names

AGAINST = "against the original"
MAX_DRAWS = 32
LOST_IN_NOISE = 0.25
"""A mean difference beyond this is never a pass, even if rounding moves the original as far."""
HOPELESS_AFTER_DRAWS, HOPELESS_SHARE = 4, 0.1
"""With this share of the elements still far off by then, more draws would only make the failure slower."""


def compare(
    model: Model,
    original: Model,
    feeds: list[Feed],
    provider: str = runtime.CPU,
    tolerance: float | None = None,
    generated: bool = False,
) -> Iterator[Check]:
    """The feeds are for `model`. One with our nodes is run twice: in stock ONNX Runtime, and with the library."""
    names, their_names = output_names(model), output_names(original)
    for kind, ours, theirs in (("inputs", declared(model), declared(original)), ("outputs", names, their_names)):
        if sorted(ours) != sorted(theirs):
            raise InputError(f"{model.label} has the {kind} {sorted(ours)}, but {original.label} has {sorted(theirs)}")
    if names != their_names:
        message = f"are in the order {names}, not {their_names}"
        yield Check(model.label, "the outputs", "ONNX Runtime", AGAINST, FAIL, message=message)
        return
    precisions = precision_of(original), precision_of(model)
    if generated:
        feeds = [_spread_over_grids(feed, precisions[0].grids | precisions[1].grids) for feed in feeds]
    baseline = Baseline(original, model, feeds, precisions)
    model = with_fixed_seeds(model)
    runners = {"ONNX Runtime": False}
    if has_our_nodes(model):
        runners["ONNX Runtime with the library"] = True
    for runner, library in runners.items():
        run = Run(model, feeds, provider, library)
        checks = baseline.check(run.outputs(), model.label, runner, tolerance)
        if any(check.status == FAIL and check.witness for check in checks):
            yield from baseline.locate_fault(run, runner, tolerance)
        elif baseline.is_blank:  # rounding is not measured for inner tensors, so only a gross difference counts
            yield from baseline.locate_fault(run, runner, tolerance, least_mean=LOST_IN_NOISE)
        for check in checks:
            if generated and check.status == PASS:
                check = replace(check, message=f"{check.message} on generated inputs")
            yield check


class _Judged(NamedTuple):
    check: Check
    may_pass_later: bool
    """Whether it is a failure that more draws of rounding noise may turn into a pass."""


class Baseline:
    """The original's outputs, and how far they move when it rounds as coarsely as either model does."""

    def __init__(
        self, original: Model, other: Model, feeds: list[Feed], precisions: tuple[Precision, Precision]
    ) -> None:
        types = declared(original)
        own_feeds = [{name: _as_declared(name, array, types) for name, array in feed.items()} for feed in feeds]
        self._run = Run(with_fixed_seeds(original), own_feeds)
        self._precisions = precisions
        self._converted_types = _stored_types(other) - _stored_types(original)
        self._is_random = any(random_nodes(model) for model in (original, other))
        float_type = coarsest(*(each.float_type for each in self._precisions))
        self._expected = [
            [Expected(name, array, float_type) for array in arrays]
            for name, arrays in zip(output_names(original), self._run.outputs(), strict=True)
        ]
        self._draws = 0

    @property
    def is_blank(self) -> bool:
        """Whether every output is empty or zero, as a detector's may be. Then only inner tensors can show a fault."""
        return all(each.is_numeric and not each.values.any() for output in self._expected for each in output)

    def check(self, outputs: Outputs, subject: str, runner: str, tolerance: float | None = None) -> list[Check]:
        """Each draw of rounding noise can only add leeway, so no more are made than it takes to pass."""
        judged = self._judge(outputs, subject, runner, tolerance)
        if any(each.may_pass_later for each in judged):
            for _ in track(range(self._draws, MAX_DRAWS), "measuring the effect of rounding"):
                self._draw()
                judged = self._judge(outputs, subject, runner, tolerance)
                if not any(each.may_pass_later for each in judged):
                    break
        return [_as_inconclusive(check) if self._is_random else check for check, _ in judged]

    def locate_fault(self, run: Run, runner: str, tolerance: float | None, least_mean: float = 0) -> Iterator[Check]:
        limit = clear_difference(self._precisions) if tolerance is None else tolerance
        if found := first_divergence(run, self._run, limit, least_mean):
            node, finding = found
            assert finding.witness
            name = f"{finding.witness.output}, the first tensor to diverge, from {node.op_type} {node.name!r}"
            message = _explain_failure(finding.worst, limit, are_floats=True)
            yield Check(
                run.model.label, name, runner, AGAINST, FAIL, finding.elements, witness=finding.witness, message=message
            )

    @cached_property
    def _jittered(self) -> JitteredModel:
        return JitteredModel(self._run.model, *self._precisions)

    def _draw(self) -> None:
        self._draws += 1
        run = self._run._replace(model=self._jittered.next_draw())
        session = run.session(optimize=False)
        with suppress(InputError):  # noise may push a computed index out of range, and such a run shows nothing
            for arrays, expected in zip(collect_outputs(session, run.feeds), self._expected, strict=True):
                for array, each in zip(arrays, expected, strict=False):
                    each.observe(array)

    def _judge(self, outputs: Outputs, subject: str, runner: str, tolerance: float | None) -> list[_Judged]:
        return [
            self._judge_output(partial(Check, subject, name, runner, AGAINST), actual, expected, tolerance)
            for name, actual, expected in zip(output_names(self._run.model), outputs, self._expected, strict=True)
        ]

    def _judge_output(
        self, check: Callable[..., Check], actual: list[np.ndarray], expected: list[Expected], tolerance: float | None
    ) -> _Judged:
        is_early = self._draws < HOPELESS_AFTER_DRAWS
        if mismatch := self._mismatch(actual, expected):
            if any(each.shape_varies for each in expected):
                cause = "rounding changes the original's shape too, so we cannot tell"
                return _Judged(check(UNPROVEN, message=f"{mismatch}, but {cause}"), may_pass_later=False)
            return _Judged(check(FAIL, message=mismatch), may_pass_later=is_early)
        finding = _merged([each.judge(array, tolerance) for array, each in zip(actual, expected, strict=True)])
        are_floats = all(each.is_float for each in expected)
        # Quantised codes differ by one in many places, whereas other integers rarely differ at all.
        are_codes = self._precisions[0].quantizes_activations and all(array.itemsize == 1 for array in actual)
        is_lost = tolerance is None and finding.typical > LOST_IN_NOISE and not are_codes
        status, message = _verdict(finding, tolerance, are_floats, is_lost)
        is_hopeless = not is_early and (is_lost or finding.far_share > HOPELESS_SHARE)
        goes_by_draws = finding.witness is not None and (tolerance is None or not are_floats)
        return _Judged(
            check(status, finding.elements, witness=finding.witness, message=message),
            may_pass_later=status == FAIL and goes_by_draws and not is_hopeless,
        )

    def _mismatch(self, actual: list[np.ndarray], expected: list[Expected]) -> str | None:
        if (shapes := [array.shape for array in actual]) != (wanted := [each.shape for each in expected]):
            return f"has shape {', '.join(map(str, shapes))}, not {', '.join(map(str, wanted))}"
        for array, each in zip(actual, expected, strict=True):
            is_conversion = each.is_float and array.dtype.name in self._converted_types
            if array.dtype != each.values.dtype and not is_conversion:
                return f"is {array.dtype.name}, not {each.values.dtype.name}"
        return None


def _merged(findings: list[Finding]) -> Finding:
    shown = max(findings, key=lambda each: (not each.is_close, each.worst), default=Finding(True, 0))
    return shown._replace(
        elements=sum(each.elements for each in findings),
        worst=max((each.worst for each in findings), default=0),
        typical=max((each.typical for each in findings), default=0),
    )


def _verdict(finding: Finding, tolerance: float | None, are_floats: bool, is_lost: bool) -> tuple[str, str]:
    if not finding.is_close:
        return FAIL, _explain_failure(finding.worst, tolerance, are_floats)
    if finding.witness and not finding.elements:
        return UNPROVEN, "is all NaN, which proves nothing"
    if is_lost:
        cause = "rounding moves the original as far, so we cannot tell; try real inputs, or a finer precision"
        return UNPROVEN, f"differs by {finding.worst:.3g}, but {cause}"
    if not finding.worst:
        return PASS, "equal"
    return PASS, f"differs by {finding.worst:.2g}" + (" (within rounding)" if tolerance is None else "")


def _as_inconclusive(check: Check) -> Check:
    if check.status != FAIL or not check.witness:
        return check
    return replace(check, status=UNPROVEN, message="differs, but the model has random nodes, so we cannot tell why")


def _explain_failure(worst: float, tolerance: float | None, are_floats: bool) -> str:
    if not are_floats:
        return "has other values, which rounding does not explain"
    limit = "more than rounding explains" if tolerance is None else f"over {tolerance:g}"
    advice = f"--tolerance {worst * 1.01:.3g} would pass" if math.isfinite(worst) else "no tolerance would pass"
    return f"differs by {worst:.3g}, {limit}; {advice}"


def _spread_over_grids(feed: Feed, grids: dict[str, Grid]) -> Feed:
    """A quantised input was calibrated for some range. Standard normal values may be cut off, or lost in one step."""
    spread = dict(feed)
    for name, array in feed.items():
        if name in grids and array.dtype.name in FLOAT_TYPES:
            _, low, high = grids[name]
            standard_deviation = (high - low) / 8
            spread[name] = np.asarray(np.clip(array * standard_deviation + (low + high) / 2, low, high), array.dtype)
    return spread


def _stored_types(model: Model) -> set[str]:
    """The float types of its inputs and weights. An output may follow these to a new type, as in a float16 version."""
    found = {kind.dtype for kind in declared(model).values()}
    found |= {element_name(tensor.data_type) for tensor in weights(model.proto) if len(tensor.dims) > 1}
    return {dtype for dtype in FLOAT_TYPES if dtype in found}


def _as_declared(name: str, array: np.ndarray, types: dict) -> np.ndarray:
    wanted = types[name].dtype if name in types else None
    return array.astype(wanted) if wanted in FLOAT_TYPES and array.dtype.name in FLOAT_TYPES else array
