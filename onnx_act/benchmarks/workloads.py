"""The inputs that are timed, and the check that a timed result is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnx_act_kernels.errors import MismatchError

from ..arrays import functions
from ..definitions.catalogue import Entry
from ..validation.accuracy import CONTRACT, Standard, judge
from ..validation.cases import mixed_signs, parameter_sets
from ..validation.suite import by_name

SHAPES = {"100K": (1, 32, 56, 56), "1M": (5, 64, 56, 56), "32M": (160, 64, 56, 56)}
PAGE = 4096
CHECKED_ELEMENTS = 1 << 18


def placed(shape: tuple[int, ...], dtype: str, role: str, shift: int = 0) -> np.ndarray:
    """On a cache line, each role at its own place in a page: some chance placements slow even a copy tenfold."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = np.empty(size + 2 * PAGE, np.uint8)
    start = -block.ctypes.data % PAGE + {"x": 2048, "dy": 1024, "out": 0}[role] + shift
    return block[start : start + size].view(dtype).reshape(shape)


@dataclass
class Workload:
    entry: Entry
    tensors: dict[str, np.ndarray]
    """x and dy have mixed signs. The slope is per channel, on axis 1."""
    params: dict[str, float]

    @classmethod
    def of(cls, entry: Entry, shape: tuple[int, ...]) -> "Workload":
        random = np.random.default_rng(0)
        # A prime period: too long for a branch predictor, and quick to make at any size.
        sample = partial(mixed_signs, (min(int(np.prod(shape)), 1_000_003),), entry.dtype, random)
        tensors = {name: placed(shape, entry.dtype, name) for name in entry.inputs if name != "slope"}
        for tensor in tensors.values():
            tensor[...] = np.resize(sample(), shape)
        if entry.activation.has_slope:
            slope = random.uniform(0.05, 0.5, (shape[1],) + (1,) * (len(shape) - 2))
            tensors["slope"] = slope.astype(entry.computing if entry.quantized else entry.dtype)
        # Rounded as a model holds them, so that every contender computes the same thing.
        return cls(entry, tensors, {name: float(np.float32(value)) for name, value in parameter_sets(entry)[0].items()})

    def empty(self) -> np.ndarray:
        x = self.tensors["x"]
        return placed(x.shape, self.entry.dtype, "out") if x.flags.c_contiguous else np.empty_like(x)

    def call(self, tensors: dict[str, Any], out: Any) -> Callable[[], Any]:
        """The public function that a user would call, on these tensors or on copies of them elsewhere."""
        if self.entry.quantized or not hasattr(functions, self.entry.function):
            return partial(by_name(self.entry), **tensors, **self.params, out=out)
        arguments = *map(tensors.get, self.entry.inputs), *self.params.values()
        return partial(getattr(functions, self.entry.function), *arguments, out=out)

    def check(self, name: str, output: np.ndarray, standard: Standard = CONTRACT) -> None:
        """Judge the first and last images of y or dx, or all of a small one."""
        picked: Sequence[int] | slice = slice(None) if output.size <= CHECKED_ELEMENTS else [0, -1]
        tensors = {key: tensor if key == "slope" else tensor[picked] for key, tensor in self.tensors.items()}
        verdict = judge(self.entry, tensors, self.params, [output[picked]], standard)
        if not verdict.ok:
            raise MismatchError(f"{name} gave a wrong {self.entry.name} while it was timed: {verdict.witness}")
