"""Run random networks in stock ONNX Runtime, in our session and in both forms of `optimize`, and compare them."""

import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np

import onnx_act as oa
from onnx_act.cli import main
from onnx_act.cli.output import table
from onnx_act.ort import runtime
from onnx_act.ort.options import as_written
from onnx_act.progress import track
from random_networks import FIRST_MODERN_SEED, Network, network

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "int8": 2e-2}
"""Over an output's largest value. In int8, one code that rounds the other way moves what follows by a few more."""


@dataclass
class Outcome:
    features: set[str] = field(default_factory=set)
    """Empty if stock ONNX Runtime, or its quantiser, cannot handle the network."""
    faults: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """For each activation, what the session did."""


CRASH = Outcome({"a crash"}, ["the process crashes, which stock alone does not"])


def in_stock(seed: int) -> tuple[Network, Any, list[np.ndarray]] | None:
    """The network, its stock session and its outputs."""
    try:
        net = network(seed)
        stock = runtime.StockSession(net.proto.SerializeToString(), runtime.options(1), enable_fallback=False)
        return net, stock, stock.run(None, net.feed)
    except Exception:  # the quantiser fails in many ways
        return None


def try_network(seed: int) -> Outcome:
    if not (found := in_stock(seed)):
        return Outcome()
    net, stock, expected = found
    content = net.proto.SerializeToString()
    outcome = Outcome(net.features)

    def session(source: Any) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            made = oa.InferenceSession(source, runtime.options(1))
        outcome.fallbacks += [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
        if source is content:
            outcome.reasons = [decision.reason for decision in made.decisions]
            if _metadata(made) != _metadata(stock):
                outcome.faults.append(f"the session has the metadata {_metadata(made)}, not {_metadata(stock)}")
        return made

    def optimized(form: str, library: bool) -> Any:
        file = oa.optimize(content, form)
        has_regions = any(function.doc_string for function in file.functions)
        path = oa.get_library_path(file if has_regions else None) if library else None
        return runtime.StockSession(file.SerializeToString(), runtime.options(1, path))

    ways: dict[str, Callable[[], Any]] = {
        "the session": lambda: session(content),
        "the standard form": lambda: optimized("standard", library=False),
        "the custom form": lambda: optimized("custom", library=False),
        "the custom form with the library": lambda: optimized("custom", library=True),
        "the custom form in the session": lambda: session(oa.optimize(content)),
    }
    for way, load in ways.items():
        try:
            actual = load().run(None, net.feed)
        except Exception as error:
            # A file keeps its inputs' declarations, and ONNX Runtime may rightly object to a feed that breaks them.
            if "other" in net.feed and "session" not in way and "re-use buffer" in str(error):
                outcome.features.add("a feed that breaks its declaration, refused by a file")
            else:
                outcome.faults.append(f"{way} fails: {runtime.one_line(error)}")
        else:
            if not _agree(actual, expected, net) and not _agree(actual, _unoptimized(net), net):
                outcome.faults.append(f"{way} gives other values")
    return outcome


def _unoptimized(net: Network) -> list[np.ndarray]:
    """ONNX Runtime's own fusions round differently, and trust stale shapes. Its plain operators are as right."""
    try:
        with as_written(runtime.options(1)) as options:
            return runtime.StockSession(net.proto.SerializeToString(), options).run(None, net.feed)
    except runtime.FAILURES:
        return []


def _agree(actual: list[np.ndarray], expected: list[np.ndarray], net: Network) -> bool:
    if [(each.shape, each.dtype) for each in actual] != [(each.shape, each.dtype) for each in expected]:
        return False
    for got, wanted in zip(actual, expected, strict=True):
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0.01))
        if not np.allclose(got, wanted, rtol=0, atol=TOLERANCES[net.kind] * scale, equal_nan=True):
            return False
    return True


def _metadata(session: Any) -> list[tuple]:
    values = (*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers())
    return [(value.name, value.type, value.shape) for value in values]


def _only_in_stock(seed: int) -> None:
    in_stock(seed)


def _quieten() -> None:
    import onnxruntime  # only after onnx_act, which turns its telemetry off

    onnxruntime.set_default_logger_severity(4)


def outcomes(first_seed: int) -> Iterator[tuple[int, Outcome]]:
    """From a child process, because some networks abort ONNX Runtime."""
    pool = ProcessPoolExecutor(1, initializer=_quieten)

    def in_child(function: Callable[[int], Any], seed: int) -> Any:
        nonlocal pool
        try:
            return pool.submit(function, seed).result()
        except BrokenProcessPool:
            pool = ProcessPoolExecutor(1, initializer=_quieten)
            return CRASH

    for seed in itertools.count(first_seed):
        outcome = in_child(try_network, seed)
        if outcome is CRASH and in_child(_only_in_stock, seed) is CRASH:
            outcome = Outcome()
        yield seed, outcome


@click.command(help=__doc__, epilog="Example: python tools/stress_models.py --count 5000")
@click.option("--count", default=5000, show_default=True, help="Of networks that stock ONNX Runtime runs.")
@click.option("--first-seed", default=FIRST_MODERN_SEED, show_default=True)
def stress(count: int, first_seed: int) -> None:
    results, tally = outcomes(first_seed), Counter[str]()
    for _ in track(range(count), "networks"):
        seed, outcome = next(results)
        while not outcome.features:
            tally["networks that stock cannot run"] += 1
            seed, outcome = next(results)
        for problem in (*outcome.faults, *outcome.fallbacks):
            click.echo(f"seed {seed}: {problem}")
        tally["networks with a fault"] += bool(outcome.faults)
        tally["networks that fell back"] += bool(outcome.fallbacks)
        tally.update(f"networks with: {feature}" for feature in outcome.features)
        tally.update(f"activations: {reason}" for reason in outcome.reasons)
    table(("", "count"), sorted(tally.items()))
    sys.exit(1 if tally["networks with a fault"] else 0)


if __name__ == "__main__":
    main(command=stress)
