"""The inputs that every implementation of a catalogue entry is tried on."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod

import ml_dtypes
import numpy as np

from ..definitions.catalogue import Entry

LONGEST_TILE = 128
"""Elements in one pass of the widest unrolled loop."""
SLOPES = (0.1, 0.2, -2.0, 0.0, 37.3)
QUANTIZATIONS = ((0.05, 3, 0.05, -7), (0.0371, -20, 0.0213, -100), (1.0, 0, 1.0, 0), (0.013, 127, 0.19, -128))
# fmt: off
SLOPE_LAYOUTS = (
    (1, 1, 1), (1, 1, 1031), (2, 3, 49), (1, 32, 196), (3, 5, 7), (5, 3, 2), (40, 7, 3), (2, 2, 257), (1, 600, 4),
    (100, 3, 1), (700, 5, 1), (1, 7, 1), (9, 16, 1), (49, 64, 1), (3, 67, 1), (35, 130, 1), (2, 1100, 1), (0, 3, 2),
    (2, 3, 0),
)
# fmt: on


@dataclass(frozen=True)
class Case:
    """One call. With a slope, x is [outer][channels][inner] and the slope is [channels][1]."""

    entry: Entry
    tensors: dict[str, np.ndarray]
    params: dict[str, float] = field(default_factory=dict)
    offset: int = 0
    """By how many elements to move the buffers off their alignment."""
    in_place: bool = False
    """Whether the output goes over the first input."""
    prefix_of_first: bool = False
    """The inputs begin the entry's first case, so the output must begin that one's output, bit for bit."""


@cache
def hard_values(dtype: str) -> np.ndarray:
    """Special values, and those near which implementations go wrong, in both signs."""
    info = ml_dtypes.finfo(dtype)
    sizes: list = [0, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal, info.eps]
    sizes += [1e-30, 1e-20, 1e-12, 1e-8, 1e-6, 1e-4, 0.01, 0.1, 0.25, 0.3465, 0.3467, 0.5, 0.6931, 1, 1.0397, 1.5]
    sizes += [2, 3, 5, 10, 16.6, 17.4, 20, 37.5, 80, 87.3, 88.8, 100, 104, 700, 708.5, 710, 746, 1e4, 1e30]
    with np.errstate(over="ignore"):
        values = np.array([float(size) * sign for size in sizes for sign in (-1, 1)]).astype(dtype)
    values.flags.writeable = False
    return values


def dense_values(dtype: str, count: int, random: np.random.Generator) -> np.ndarray:
    """Every value of a type of up to 16 bits. Otherwise the hard values, and samples of each scale. Shuffled."""
    size = np.dtype(dtype).itemsize
    if size <= 2:
        return random.permutation(np.resize(np.arange(256**size, dtype=f"u{size}"), max(256**size, 1024))).view(dtype)
    part = count // 8
    samples = [
        np.frombuffer(random.bytes(2 * part * size), dtype),
        hard_values(dtype),
        random.normal(0, 2, part),
        random.uniform(-1.1, 0, 2 * part),
        random.uniform(-20, 0, part),
        random.uniform(-110 if size == 4 else -760, 0, part),
        -np.exp(random.uniform(-45, 0, part)),
    ]
    return random.permutation(np.concatenate([sample.astype(dtype) for sample in samples]))


def parameter_sets(entry: Entry) -> list[dict[str, float]]:
    """The defaults, and then parameters that are small, negative, zero and large."""
    sets = [dict(params) for params in (entry.activation.defaults, *entry.activation.other_params)]
    if not entry.quantized:
        return sets
    shift = 128 * (entry.dtype == "uint8")
    return [
        dict(zip(entry.params, (x_scale, x_zero + shift, y_scale, y_zero + shift, *params.values()), strict=True))
        for x_scale, x_zero, y_scale, y_zero in QUANTIZATIONS
        for params in sets[:3]
    ]


def cases(entry: Entry, count: int = 65536, seed: int = 0, lengths: bool = True) -> Iterator[Case]:
    """Dense values at each set of parameters; then every short length; then, with a slope, many layouts."""
    random = np.random.default_rng(seed)
    x = dense_values(entry.dtype, count, random)
    tensors = {"x": x}
    if entry.backward:
        usual = random.normal(0, 1, x.size).astype(entry.dtype)
        tensors["dy"] = np.where(random.random(x.size) < 0.25, random.permutation(x), usual)
    sets = parameter_sets(entry)
    if entry.activation.has_slope:
        tensors = {name: tensor.reshape(1, 1, -1) for name, tensor in tensors.items()}
        for slope in (*SLOPES, *[np.inf] * (not entry.quantized)):
            yield from (Case(entry, tensors | {"slope": np.full((1, 1), slope, entry.computing)}, p) for p in sets)
        tensors["slope"] = np.full((1, 1), 0.1, entry.computing)
    else:
        yield from (Case(entry, tensors, params) for params in sets)
    for length in range(2 * LONGEST_TILE + 20 if lengths else 0):
        prefix = {name: tensor if name == "slope" else tensor[..., :length] for name, tensor in tensors.items()}
        case = Case(entry, prefix, sets[0], offset=length % 7, prefix_of_first=True)
        yield from (case, replace(case, offset=length % 5, in_place=True))
    for length in (700, 1023) if lengths else ():  # long enough for the kernel to align its stores
        prefix = {name: tensor if name == "slope" else tensor[..., :length] for name, tensor in tensors.items()}
        yield from (Case(entry, prefix, sets[0], offset, offset % 2 == 0, True) for offset in range(1, 18))
    if entry.activation.has_slope:
        for number, shape in enumerate(SLOPE_LAYOUTS):
            yield Case(entry, sloped_tensors(entry, shape, random), sets[0], number % 3, number % 2 == 1)


def sloped_tensors(entry: Entry, shape: tuple[int, int, int], random: np.random.Generator) -> dict[str, np.ndarray]:
    """Finite values, so that each sum says something."""
    tensors = {name: mixed_signs(shape, entry.dtype, random) for name in entry.inputs if name != "slope"}
    return tensors | {"slope": random.normal(0.1, 1, (shape[1], 1)).astype(entry.computing)}


def mixed_signs(shape: tuple[int, ...], dtype: str, random: np.random.Generator) -> np.ndarray:
    if np.dtype(dtype).itemsize == 1:
        return random.integers(0, 256, shape, np.uint8).view(dtype)
    return (
        random.standard_normal(prod(shape), np.float64 if dtype == "float64" else np.float32)
        .astype(dtype)
        .reshape(shape)
    )
