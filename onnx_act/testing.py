"""Assertions for your own test suite. Each raises an AssertionError that says where the fault is."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_act_kernels.errors import MismatchError

from .definitions.activation import Entry
from .definitions.catalogue import Named, find
from .validation.api import check_bound, validate
from .validation.cases import cases
from .validation.report import Report
from .validation.suite import check_cases
from .validation.verdicts import OUR_BOUNDS, STOCK

__all__ = ["assert_activation", "assert_same_model", "assert_valid"]


def assert_valid(*subjects: Any, **options: Any) -> Report:
    """The models or bundles pass `onnx_act.validate`, which takes the same options."""
    __tracebackhide__ = True
    return _assert_ok(validate(*subjects, **options))


def assert_same_model(model: Any, original: Any, **options: Any) -> Report:
    """The model is valid, and gives the original's outputs."""
    __tracebackhide__ = True
    return assert_valid(model, against=original, **options)


def assert_activation(
    name: Named,
    function: Callable[..., Any],
    *,
    backward: bool = False,
    dtype: Any = "float32",
    max_ulp: float | None = None,
    strict: bool = False,
) -> Report:
    """Your own implementation keeps every promise of our kernels or, with `max_ulp`, is as good as a stock operator.

    A stock operator may flush subnormals, round differently at the end of an array, and be accurate near zero only in
    absolute terms. `strict` withdraws those allowances.

    It is called like `onnx_act.reference`'s function of that name: the arrays by position, the parameters by name.

    >>> assert_activation("relu", lambda x: np.maximum(x, 0)).ok
    True
    """
    __tracebackhide__ = True
    entry = Entry(find(name), "backward" if backward else "forward", np.dtype(dtype).name)

    def run(batch: list) -> Any:
        for case in batch:
            with np.errstate(all="ignore"):
                result = function(*(case.tensors[name].copy() for name in entry.inputs), **case.params)
            yield [np.asarray(output) for output in (result if len(entry.outputs) > 1 else [result])]

    check_bound("max_ulp", max_ulp)
    standard = OUR_BOUNDS.held_to(max_ulp) if strict or max_ulp is None else replace(STOCK, max_ulp=max_ulp)
    label = getattr(function, "__name__", "function")
    return _assert_ok(Report(check_cases(label, "your function", run, list(cases(entry)), standard)))


def _assert_ok(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.ok:
        raise MismatchError(report.summary())
    return report
