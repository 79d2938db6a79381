"""The inputs that are timed, and the check that a timed result is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx_act_kernels.errors import MismatchError

from ..arrays import by_name, functions
from ..definitions.activation import Entry
from ..reference.widening import widened
from ..validation import exact
from ..validation.accuracy import judge
from ..validation.cases import mixed_signs, parameter_sets
from ..validation.ulp import epsilon
from ..validation.verdicts import OUR_BOUNDS, STOCK, Standard

SHAPES = {"100K": (1, 32, 56, 56), "1M": (5, 64, 56, 56), "32M": (160, 64, 56, 56)}
PAGE = 4096
PEER_TOLERANCE = 1e-4
CHECKED_ELEMENTS = 1 << 18


def placed(shape: tuple[int, ...], dtype: str, role: str, shift: int = 0) -> np.ndarray:
    """On a cache line, each role at its own place in a page: some chance placements slow even a copy tenfold."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = np.empty(size + 2 * PAGE, np.uint8)
    start = -block.ctypes.data % PAGE + {"x": 2048, "dy": 1024, "out": 0}.get(role, 3072) + shift
    return block[start : start + size].view(dtype).reshape(shape)


@dataclass
class Workload:
    entry: Entry
    tensors: dict[str, np.ndarray]
    """The element inputs have mixed signs. The broadcast inputs are per channel, on axis 1."""
    params: dict[str, float]

    @classmethod
    def of(cls, entry: Entry, shape: tuple[int, ...]) -> Workload:
        random = np.random.default_rng(0)
        # A prime period: too long for a branch predictor, and quick to make at any size.
        sample = partial(mixed_signs, (min(int(np.prod(shape)), 1_000_003),), entry.dtype, random)
        tensors = {name: placed(shape, entry.dtype, name) for name in entry.signature.elements}
        for tensor in tensors.values():
            tensor[...] = np.resize(sample(), shape)
        for name in entry.signature.broadcasts:
            values = random.uniform(0.05, 0.5, (shape[1],) + (1,) * (len(shape) - 2))
            tensors[name] = values.astype(entry.computing if entry.quantized else entry.dtype)
        # Rounded as a model holds them, so that every contender computes the same thing.
        return cls(entry, tensors, {name: float(np.float32(value)) for name, value in parameter_sets(entry)[0].items()})

    def empty(self) -> np.ndarray:
        x = self.tensors["x"]
        return placed(x.shape, self.entry.dtype, "out") if x.flags.c_contiguous else np.empty_like(x)

    def call(self, tensors: dict[str, Any], out: Any) -> Callable[[], Any]:
        """The public function that a user would call, on these tensors or on copies of them elsewhere."""
        if self.entry.quantized or self.entry.activation.user_graph:
            function = getattr(by_name, "quantized" if self.entry.quantized else self.entry.direction)
            return partial(function, self.entry.activation, **tensors, **self.params, out=out)
        arguments = *map(tensors.get, self.entry.inputs), *self.params.values()
        return partial(getattr(functions, self.entry.function), *arguments, out=out)

    def check(self, name: str, output: np.ndarray, standard: Standard = OUR_BOUNDS) -> None:
        """Judge the first and last images of y or dx, or all of a small one."""
        tensors, output = self._sample(output)
        verdict = judge(self.entry, tensors, self.params, [output], standard)
        if not verdict.ok:
            raise MismatchError(f"{name} gave a wrong {self.entry.name} while it was timed: {verdict.witness}")

    def check_peer(self, name: str, output: np.ndarray) -> None:
        """Only that it computes the same function. Many give up digits in the tails."""
        if self.entry.quantized:
            self.check(name, output, STOCK)
            return
        tensors, output = self._sample(output)
        wide = {key: widened(value, output.dtype) for key, value in (tensors | self.params).items()}
        with np.errstate(all="ignore"):
            expected = exact.per_element(self.entry, wide)[0]
        tolerance = max(PEER_TOLERANCE, 8 * epsilon(self.entry.dtype))
        if not np.allclose(output.astype(expected.dtype), expected, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise MismatchError(f"{name} gave a wrong {self.entry.name} while it was timed")

    def _sample(self, output: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        picked: Sequence[int] | slice = slice(None) if output.size <= CHECKED_ELEMENTS else [0, -1]
        return self.tensors | {name: self.tensors[name][picked] for name in self.entry.signature.elements}, output[
            picked
        ]
