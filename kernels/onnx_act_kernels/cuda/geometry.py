"""Which kernels one call launches, with what arguments and on what grid.

The same functions give numbers to the Python launcher and, fed with `Text`, C expressions to the header.
"""

from typing import Any, NamedTuple

THREADS = 128
FINISH_THREADS = 512
VECTOR_BYTES = 16
VECTORS = {"forward": 4, "backward": 2, "planar": 2, "packed": 4}
"""Vectors per thread and input that are loaded before any is used."""
PACKED_THREADS, PLANAR_BLOCKS = 65536, 8192
"""These depend on no device, so neither does the order of a sum."""

Size = Any


class Text(str):
    """A C expression of type int64_t."""


def _operator(symbol: str, swapped: bool) -> Any:
    return lambda a, b: Text(f"({b} {symbol} {a})" if swapped else f"({a} {symbol} {b})")


for _name, _symbol in zip(("add", "sub", "mul", "floordiv", "mod", "lt", "gt", "and", "or"), "+-*/%<>&|", strict=True):
    setattr(Text, f"__{_name}__", _operator(_symbol, False))
    setattr(Text, f"__r{_name}__", _operator(_symbol, True))


def _choose(condition: Size, yes: Size, no: Size) -> Size:
    return Text(f"({condition} ? {yes} : {no})") if isinstance(condition, Text) else yes if condition else no


def _least(a: Size, b: Size) -> Size:
    return Text(f"onnx_act_min({a}, {b})") if Text in (type(a), type(b)) else min(a, b)


def _positive(a: Size) -> Size:
    return Text(f"onnx_act_positive({a})") if isinstance(a, Text) else max(a, 1)


def _ceil(a: Size, b: int) -> Size:
    return (a + (b - 1)) // b


class Launch(NamedTuple):
    layout: str
    blocks: Size
    """Nothing is launched if this is 0."""
    threads: int
    sizes: dict[str, Size]


def pointers(layout: str, tensors: tuple[str, ...]) -> tuple[str, ...]:
    """A kernel's arguments are these pointers, then its launch's sizes, then the parameters."""
    if layout == "finish":
        return ("partials", "dslope")
    return (*tensors, "out") + ("partials",) * (layout in ("planar", "packed"))


def plan(
    tensors: tuple[str, ...], item_size: int, outer: Size, channels: Size, inner: Size
) -> tuple[list[Launch], Size]:
    """The launches in order, and how many float64 partial sums they need room for."""
    lanes, period = VECTOR_BYTES // item_size, channels * inner
    n = outer * period
    if "slope" not in tensors or "dy" not in tensors:
        tile = THREADS * lanes * VECTORS["backward" if "dy" in tensors else "forward"]
        sizes = {"n": n} | ({"channels": channels, "inner": inner} if "slope" in tensors else {})
        # The first vector starts before the data if that aligns the output.
        return [Launch("flat", _choose(n > 0, _ceil(n + (lanes - 1), tile), 0), THREADS, sizes)], 0

    # Short or ragged rows: each thread keeps the same few slopes and strides over the whole tensor.
    packed = (inner < 64) | ((inner % lanes > 0) & (period < 131073) & (outer > 15))
    unit = _positive(_choose(period % lanes > 0, period * lanes, period))
    width = unit * _positive(_least(PACKED_THREADS * lanes, n // VECTORS["packed"]) // unit)
    # Long rows: each block works on one channel.
    passes = _ceil(outer * _ceil(inner, lanes), THREADS * VECTORS["planar"])
    splits = _least(_ceil(passes, 2), _positive(PLANAR_BLOCKS // _positive(channels)))
    count, shape = _choose(packed, _least(width, n), channels * splits), {"channels": channels, "inner": inner}
    run = _positive(_choose(packed, inner, splits))
    return [
        Launch("packed", _choose(packed, _ceil(count, lanes * THREADS), 0), THREADS, {"n": n, **shape, "width": width}),
        Launch("planar", _choose(packed, 0, count), THREADS, {"outer": outer, **shape, "splits": splits}),
        Launch("finish", channels, FINISH_THREADS, {"count": count, "channels": channels, "run": run}),
    ], count


def symbolic_plan(tensors: tuple[str, ...], item_size: int) -> tuple[list[Launch], Size]:
    sizes = map(Text, ("outer", "channels", "inner")) if "slope" in tensors else (1, 1, Text("n"))
    return plan(tensors, item_size, *sizes)


def symbol(name: str, layout: str) -> str:
    return f"onnx_act_{name}_{layout}"
