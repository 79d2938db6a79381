"""The inputs that every implementation of a catalogue entry is tried on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from math import prod

import ml_dtypes
import numpy as np

from ..definitions.activation import Entry

LONGEST_TILE = 128
"""Elements in one pass of the widest unrolled loop."""
BROADCAST_VALUES = (0.2, -2.0, 0.0, 37.3)
"""Besides the one that the activation starts with."""
QUANTIZATIONS = (
    ((0.05, 3), (0.05, -7)),
    ((0.0371, -20), (0.0213, -100)),
    ((1.0, 0), (1.0, 0)),
    ((0.013, 127), (0.19, -128)),
)
"""The scale and the int8 zero point of x, and of y."""
OTHER_QUANTIZATION = (0.021, -5)
"""For any further input of codes."""
# fmt: off
CHANNEL_LAYOUTS = (
    (1, 1, 1), (1, 1, 1031), (2, 3, 49), (1, 32, 196), (3, 5, 7), (5, 3, 2), (40, 7, 3), (2, 2, 257), (1, 600, 4),
    (100, 3, 1), (700, 5, 1), (1, 7, 1), (9, 16, 1), (49, 64, 1), (3, 67, 1), (35, 130, 1), (2, 1100, 1), (0, 3, 2),
    (2, 3, 0),
)
# fmt: on


@dataclass(frozen=True)
class Case:
    """One call. With broadcast inputs, x is [outer][channels][inner], and each of those is [channels][1]."""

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
    sizes += [0.7518, 1.1924, 1.2785, 2, 2.5, 3, 5, 6, 9.1, 10, 13.2, 14.5, 21, 38.6, 256, 314159.3, 2**22]
    sizes += [16.6, 17.4, 20, 37.5, 80, 87.3, 88.8, 100, 104, 700, 708.5, 710, 746, 1e4, 1e30]
    with np.errstate(over="ignore"):
        values = np.array([float(size) * sign for size in sizes for sign in (-1, 1)]).astype(dtype)
    values.flags.writeable = False
    return values


def dense_values(dtype: str, count: int, random: np.random.Generator) -> np.ndarray:
    """Every value of a type of up to 16 bits. Otherwise the hard values, and samples of each scale. Shuffled."""
    size = np.dtype(dtype).itemsize
    if size <= 2:
        return random.permutation(np.resize(np.arange(256**size, dtype=f"u{size}"), max(256**size, 1024))).view(dtype)
    part = count // 10
    samples = [
        np.frombuffer(random.bytes(2 * part * size), dtype),
        hard_values(dtype),
        random.normal(0, 2, part),
        random.uniform(-1.1, 0, 2 * part),
        random.uniform(-20, 0, part),
        random.uniform(-110 if size == 4 else -760, 0, part),
        -np.exp(random.uniform(-45, 0, part)),
    ]
    samples += [-sample[::3] for sample in samples[3:]]
    return random.permutation(np.concatenate([sample.astype(dtype) for sample in samples]))


def parameter_sets(entry: Entry) -> list[dict[str, float]]:
    """The defaults, and then parameters that are small, negative, zero and large."""
    sets = [dict(params) for params in (entry.activation.defaults, *entry.activation.other_params)]
    if not entry.quantized:
        return sets
    quantized_sets = []
    for of_x, of_y in QUANTIZATIONS:
        pairs = [of_x, *[OTHER_QUANTIZATION] * len(entry.signature.elements[1:]), of_y]
        shift = 128 if entry.dtype == "uint8" else 0
        values = [number for scale, zero_point in pairs for number in (scale, zero_point + shift)]
        quantized_sets += [dict(zip(entry.signature.quantization(), values, strict=True)) | own for own in sets[:3]]
    return quantized_sets


def usual_broadcasts(entry: Entry) -> dict[str, np.ndarray]:
    """One value for each broadcast input: the first of those that it starts with."""
    return {
        name: np.full((1, 1), np.ravel(value)[0], entry.computing)
        for name, value in entry.activation.broadcasts.items()
    }


def cases(entry: Entry, count: int = 65536, seed: int = 0, lengths: bool = True) -> Iterator[Case]:
    """Dense values at each set of parameters; then every short length; then, with broadcast inputs, many layouts."""
    random, sets, usual = np.random.default_rng(seed), parameter_sets(entry), usual_broadcasts(entry)
    elements = _dense_elements(entry, count, random)
    broadcast_sets = [usual]
    if usual:
        elements = {name: tensor.reshape(1, 1, -1) for name, tensor in elements.items()}
        values = BROADCAST_VALUES if entry.quantized else (*BROADCAST_VALUES, np.inf)
        for first in range(len(values)):
            shifted = {name: values[(first + at) % len(values)] for at, name in enumerate(usual)}
            broadcast_sets.append({name: np.full((1, 1), value, entry.computing) for name, value in shifted.items()})
    for broadcasts in broadcast_sets:
        yield from (Case(entry, elements | broadcasts, params) for params in sets)

    def prefix(length: int, offset: int, in_place: bool) -> Case:
        tensors = {name: tensor[..., :length] for name, tensor in elements.items()} | usual
        return Case(entry, tensors, sets[0], offset, in_place, prefix_of_first=True)

    if lengths:
        for length in range(2 * LONGEST_TILE + 20):
            yield prefix(length, offset=length % 7, in_place=False)
            yield prefix(length, offset=length % 5, in_place=True)
        for length in (700, 1023):  # long enough for the kernel to align its stores
            yield from (prefix(length, offset, in_place=offset % 2 == 0) for offset in range(1, 18))
    for number, shape in enumerate(CHANNEL_LAYOUTS if usual else ()):
        yield Case(entry, channel_tensors(entry, shape, random), sets[0], offset=number % 3, in_place=number % 2 == 1)


def _dense_elements(entry: Entry, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Any input but x is mostly ordinary, and otherwise of any size."""
    x, tensors = dense_values(entry.dtype, count, random), {}
    for name in entry.signature.elements:
        if name == "x":
            tensors[name] = x
        else:
            tensors[name] = np.where(
                random.random(x.size) < 0.25, random.permutation(x), mixed_signs(x.shape, entry.dtype, random)
            )
    return tensors


def channel_tensors(entry: Entry, shape: tuple[int, int, int], random: np.random.Generator) -> dict[str, np.ndarray]:
    """Finite values, so that each sum says something."""
    tensors = {name: mixed_signs(shape, entry.dtype, random) for name in entry.signature.elements}
    broadcasts = entry.signature.broadcasts
    return tensors | {name: random.normal(0.1, 1, (shape[1], 1)).astype(entry.computing) for name in broadcasts}


def mixed_signs(shape: tuple[int, ...], dtype: str, random: np.random.Generator) -> np.ndarray:
    if np.dtype(dtype).itemsize == 1:
        return random.integers(0, 256, shape, np.uint8).view(dtype)
    return (
        random.standard_normal(prod(shape), np.float64 if dtype == "float64" else np.float32)
        .astype(dtype)
        .reshape(shape)
    )
