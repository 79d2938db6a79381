"""The GPU kernels. `geometry` says when each is launched."""

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..dtypes import DTYPES
from ..formula import Kernel
from ..lowering import evaluate, summand
from ..storage import stored_type
from ..summation import Sums
from ..tir import Expr, arguments, cast, like, when
from . import geometry
from .geometry import VECTORS, Launch
from .vectors import Tensor, Window, local

DEVICE_KERNEL = 2


def schedule(kernel: Kernel, launch: Launch) -> Any:
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"calling_conv": DEVICE_KERNEL, "global_symbol": geometry.symbol(kernel.name, launch.layout)})
        getattr(_Thread(kernel, launch), launch.layout)()
    return builder.get()


class _Thread:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.formula, self.dtype, self.threads = kernel.formula, kernel.dtype, launch.threads
        self.lanes = geometry.VECTOR_BYTES // self.dtype.size
        special = {"slope": self.dtype.computing, "dslope": self.dtype.computing, "partials": "float64"}
        names = geometry.pointers(launch.layout, self.formula.tensors)
        scalars = dict.fromkeys(launch.sizes, "int64") | dict.fromkeys(self.formula.params, self.dtype.computing)
        self.given = arguments({name: special.get(name, stored_type(self.dtype)) for name in names}, scalars)
        indices = T.env_thread("blockIdx.x"), T.env_thread("threadIdx.x")
        for index, extent in zip(indices, (2**31 - 1, launch.threads), strict=True):
            frame = T.launch_thread(index, extent)
            frame.add_callback(lambda frame=frame: frame.__exit__(None, None, None))
            frame.__enter__()
        self.block, self.thread = (T.Bind(cast("int64", index)) for index in indices)
        self.zero = like(self.block, 0)
        self.tensors: dict[str, Tensor] = {
            name: Tensor(self.given[name], self.dtype) for name in ("dy", "x", "out") if name in names
        }

    def flat(self) -> None:
        count = VECTORS["backward" if "dy" in self.tensors else "forward"]
        first = T.Bind(
            (self.block * count * self.threads + self.thread) * self.lanes - self.tensors["out"].misalignment()
        )
        starts = [first + at * self.threads * self.lanes for at in range(count)]
        windows = [Window.clipped(start, self.zero, self.given["n"], self.lanes) for start in starts]
        for window, loaded in self._load(windows):
            self._compute(window, loaded, self._slopes(window.start) if "slope" in self.given else None)

    def packed(self) -> None:
        n, width = self.given["n"], self.given["width"]
        column = T.Bind((self.block * self.threads + self.thread) * self.lanes)
        with when(column < tirx.Min(width, n)):
            slopes, sums = self._slopes(column), self._sums(self.lanes)
            with T.serial(column, n, step=width * VECTORS["packed"]) as start:
                starts = [start + at * width for at in range(VECTORS["packed"])]
                for window, loaded in self._load([Window.clipped(at, self.zero, n, self.lanes) for at in starts]):
                    for lane, term in enumerate(self._compute(window, loaded, slopes)):
                        sums.add(lane, term)
            for lane in range(self.lanes):
                with when(column + lane < n):
                    T.buffer_store(self.given["partials"], self._total(sums, lane), [column + lane])

    def planar(self) -> None:
        channels, inner, splits = (self.given[name] for name in ("channels", "inner", "splits"))
        channel, split = _divide(self.block, splits)
        per_row = T.Bind(tirx.truncdiv(inner + (self.lanes - 1), self.lanes))
        vectors, step = T.Bind(self.given["outer"] * per_row), self.threads * VECTORS["planar"]
        slopes, sums = [T.Bind(self.given["slope"][channel])] * self.lanes, self._sums(1)
        with T.serial(split * step + self.thread, vectors, step=splits * step) as first:
            windows = []
            for vector in (first + at * self.threads for at in range(VECTORS["planar"])):
                row, column = _divide(vector, per_row)
                base = T.Bind((row * channels + channel) * inner)
                end = tirx.Select(vector < vectors, base + inner, base)
                windows.append(Window.clipped(base + column * self.lanes, base, end, self.lanes))
            for window, loaded in self._load(windows):
                for term in self._compute(window, loaded, slopes):
                    sums.add(0, term)
        self._store_block_total(sums, self.given["partials"])

    def finish(self) -> None:
        """The partial sums are [rows][channels][run], and the last row may be cut short."""
        count, channels, run = (self.given[name] for name in ("count", "channels", "run"))
        period, sums = T.Bind(channels * run), self._sums(1)
        rows, _ = _divide(count + period - 1, period)
        with T.serial(self.thread, rows * run, step=like(run, self.threads)) as number:
            row, column = _divide(number, run)
            at = T.Bind(row * period + self.block * run + column)
            with when(at < count):
                sums.add(0, self.given["partials"][at])
        self._store_block_total(sums, self.given["dslope"])

    def _load(self, windows: list[Window]) -> list[tuple[Window, dict[str, Any]]]:
        inputs = {name: tensor for name, tensor in self.tensors.items() if name != "out"}
        return [(window, {name: tensor.load(window) for name, tensor in inputs.items()}) for window in windows]

    def _compute(self, window: Window, loaded: dict[str, Any], slopes: list[Expr] | None) -> list[Expr]:
        """Store one vector's results, and return its summands. Lanes outside the window hold zeros."""
        columns = {name: self.tensors[name].values(words) for name, words in loaded.items()}
        columns |= {name: [self.given[name]] * self.lanes for name in self.formula.params}
        columns |= {"slope": slopes} if slopes else {}
        lanes = [{name: values[lane] for name, values in columns.items()} for lane in range(self.lanes)]
        results = [evaluate(self.formula, self.formula.result, inputs, self.dtype) for inputs in lanes]
        self.tensors["out"].store(window, results)
        return [summand(self.formula, inputs, self.dtype) for inputs in lanes] if self.formula.summand else []

    def _slopes(self, start: Expr) -> list[Expr]:
        channels, inner, slope = (self.given[name] for name in ("channels", "inner", "slope"))
        # Whole periods are added, because the first vector may start before element 0.
        row, place = _divide(tirx.Select(start < 0, start + channels * inner * self.lanes, start), inner)
        _, channel = _divide(row, channels)
        found = local(self.lanes, self.dtype.computing)
        in_one_row, in_a_line = place + self.lanes <= inner, tirx.all(inner == 1, channel + self.lanes <= channels)
        with T.If(in_one_row):
            with T.Then():
                shared = T.Bind(slope[channel])
                for lane in range(self.lanes):
                    T.buffer_store(found, shared, [lane])
            with T.Else(), T.If(in_a_line):
                with T.Then():
                    tensor = Tensor(slope, DTYPES[self.dtype.computing])
                    for first in range(0, self.lanes, tensor.lanes):
                        words = tensor.load(Window(channel + first, T.int32(0), T.int32(tensor.lanes)))
                        for lane, value in enumerate(tensor.values(words), first):
                            T.buffer_store(found, value, [lane])
                with T.Else():
                    left = cast("int32", inner - place)  # under `lanes` here, as is any row that is then passed whole
                    row_length = T.Bind(cast("int32", tirx.Min(inner, like(inner, self.lanes))))
                    for lane in range(self.lanes):
                        T.buffer_store(found, slope[channel], [lane])
                        following = tirx.Select(channel + 1 == channels, self.zero, channel + 1)
                        channel = T.Bind(tirx.Select(left == 1, following, channel))
                        left = T.Bind(tirx.Select(left == 1, row_length, left - 1))
        return [found[lane] for lane in range(self.lanes)]

    def _sums(self, count: int) -> Sums:
        sums = Sums(local(count, "float64"), local(count, "float64") if self.dtype.size == 8 else None)
        for buffer in sums:
            for at in range(count if buffer is not None else 0):
                T.buffer_store(buffer, T.float64(0), [at])
        return sums

    @staticmethod
    def _total(sums: Sums, at: int) -> Expr:
        if sums.carries is None:
            return sums.totals[at]
        corrected = T.Bind(tirx.Add(sums.totals[at], sums.carries[at]))
        return tirx.Select(tirx.EQ(corrected, corrected), corrected, sums.totals[at])  # an infinity makes a NaN carry

    def _store_block_total(self, sums: Sums, destination: Any) -> None:
        """A fixed tree, so that the bits are the same on every run."""
        shared = T.alloc_buffer((self.threads,), "float64", scope="shared", layout=None)
        T.buffer_store(shared, self._total(sums, 0), [self.thread])
        for level in reversed(range(self.threads.bit_length() - 1)):
            T.evaluate(tirx.call_extern("void", "__syncthreads"))
            with when(self.thread < 2**level):
                T.buffer_store(shared, tirx.Add(shared[self.thread], shared[self.thread + 2**level]), [self.thread])
        with when(self.thread == 0):
            T.buffer_store(destination, cast(str(destination.ty.dtype), shared[0]), [self.block])


def _divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    a = T.Bind(a)
    quotient = T.Bind(tirx.truncdiv(a, b))
    return quotient, T.Bind(a - quotient * b)
