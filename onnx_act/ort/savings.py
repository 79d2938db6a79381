"""Estimates what a kernel saves on a region, and chooses the regions that get one."""

from collections import Counter
from collections.abc import Callable, Hashable

from ..models.regions import Part, Region
from . import stock

MOST_KERNELS = 14
"""For one model. It bounds the time of a first load."""
MOST_FUSED_KERNELS = 10
"""Of those, so many may be for regions of more than one activation's own nodes."""
FEWEST_ELEMENTS = 2048
"""A smaller tensor gains too little to be worth compiling for."""
SLOW_PRIMITIVES = {"Sin": 4, "Cos": 4, "Less": 6, "LessOrEqual": 6, "Greater": 6, "GreaterOrEqual": 6}
"""The passes over a tensor that ONNX Runtime takes longer than a kernel does."""
KEEP_LAYOUT = ("Add", "Sub", "Mul", "BatchNormalization", "relu", "clip")
"""Alone, these gain only where a kernel spares them a change of layout."""


def passes_saved(region: Region) -> float:
    return len(region.nodes) - 1 + sum(map(_slowness, region.parts))


def _slowness(part: Part) -> float:
    return stock.slowness(part.site) if part.site else SLOW_PRIMITIVES.get(part.op, 0)


def is_optional(region: Region) -> bool:
    return passes_saved(region) == 0


def choose(regions: list[Region], helps_layout: Callable[[Region], bool]) -> tuple[list[Region], list[Region]]:
    """Those that are worth a kernel, and those that would be but for the limit."""

    def gains(region: Region) -> bool:
        if is_optional(region):
            return region.parts[0].op in KEEP_LAYOUT and helps_layout(region)
        return bool(region.lone_site) or region.estimated_size >= FEWEST_ELEMENTS

    grown = [region for region in regions if len(region.parts) > 1 and gains(region)]
    kept_whole = set(map(id, best(grown, MOST_FUSED_KERNELS)))
    pieces = [piece for region in regions for piece in ([region] if id(region) in kept_whole else region.split())]
    worthwhile = list(filter(gains, pieces))
    chosen = best(worthwhile, MOST_KERNELS)
    chosen_ids = set(map(id, chosen))
    return chosen, [region for region in worthwhile if id(region) not in chosen_ids]


def best(regions: list[Region], limit: int) -> list[Region]:
    """The regions of the kernels that save most."""
    keys = list(map(_kernel_of, regions))
    saved: Counter[Hashable] = Counter()
    for key, region in zip(keys, regions, strict=True):
        saved[key] += int(max(passes_saved(region), 1) * region.estimated_size)
    kept = {key for key, _ in saved.most_common(limit)}
    return [region for key, region in zip(keys, regions, strict=True) if key in kept]


def _kernel_of(region: Region) -> Hashable:
    return region.lone_site.entry if region.lone_site else (region.inputs.formula, region.dtype)
