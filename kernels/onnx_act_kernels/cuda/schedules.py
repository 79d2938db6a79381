"""The GPU kernels. `geometry` says when each is launched."""

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..dtypes import DTYPES
from ..kernel import Kernel, c_name
from ..lowering import Lowering
from ..storage import stored_type
from ..summation import Sums
from ..tir import Expr, arguments, cast, like, local, opaque, when
from . import geometry
from .geometry import PACKED_VECTORS, PARTIALS, PLANAR_VECTORS, Launch
from .vectors import Tensor, Window

DEVICE_KERNEL = 2
Lanes = list[Expr]
"""One value for each lane of a vector."""


def schedule(kernel: Kernel, launch: Launch) -> Any:
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"calling_conv": DEVICE_KERNEL, "global_symbol": geometry.symbol(kernel.name, launch.layout)})
        getattr(_Thread(kernel, launch), launch.layout)()
    return builder.get()


class _Thread:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.formula, self.signature, self.dtype = kernel.formula, kernel.signature, kernel.dtype
        self.lowering, self.threads = Lowering(kernel, has_fma=True), launch.threads
        self.lanes = geometry.VECTOR_BYTES // self.dtype.size
        self._declare_arguments(launch)
        indices = T.env_thread("blockIdx.x"), T.env_thread("threadIdx.x")
        for index, extent in zip(indices, (2**31 - 1, launch.threads), strict=True):
            frame = T.launch_thread(index, extent)
            frame.add_callback(lambda frame=frame: frame.__exit__(None, None, None))
            frame.__enter__()
        self.block, self.thread = (T.Bind(cast("int64", index)) for index in indices)
        self.zero = like(self.block, 0)
        elements = (*self.signature.elements, *self.signature.element_outputs)
        self.tensors = {name: Tensor(self.given[name], self.dtype) for name in elements if name in self.given}

    def flat(self) -> None:
        count, misalignment = (
            geometry.flat_vectors(self.signature),
            self.tensors[self.signature.outputs[0]].misalignment(),
        )
        first = T.Bind((self.block * count * self.threads + self.thread) * self.lanes - misalignment)
        starts = [first + at * self.threads * self.lanes for at in range(count)]
        windows = [Window.clipped(start, self.zero, self.sizes["n"], self.lanes) for start in starts]
        for window, loaded in self._load(windows):
            self._compute(window, loaded, self._broadcasts_from(window.start))

    def packed(self) -> None:
        n, width = self.sizes["n"], self.sizes["width"]
        column = T.Bind((self.block * self.threads + self.thread) * self.lanes)
        with when(column < tirx.Min(width, n)):
            broadcasts, sums = self._broadcasts_from(column), self._new_sums(self.lanes)
            with T.serial(column, n, step=width * PACKED_VECTORS) as start:
                starts = [start + at * width for at in range(PACKED_VECTORS)]
                for window, loaded in self._load([Window.clipped(at, self.zero, n, self.lanes) for at in starts]):
                    for total, terms in zip(sums, self._compute(window, loaded, broadcasts), strict=True):
                        for lane, term in enumerate(terms):
                            total.add(lane, term)
            for lane in range(self.lanes):
                with when(column + lane < n):
                    for number, total in enumerate(sums):
                        T.buffer_store(self.partials, self._total(total, lane), [(column + lane) * len(sums) + number])

    def planar(self) -> None:
        channels, inner, splits = (self.sizes[name] for name in ("channels", "inner", "splits"))
        channel, split = _divide(self.block, splits)
        per_row = T.Bind(tirx.truncdiv(inner + (self.lanes - 1), self.lanes))
        vectors, step = T.Bind(self.sizes["outer"] * per_row), self.threads * PLANAR_VECTORS
        broadcasts = [[T.Bind(self.given[name][channel])] * self.lanes for name in self.signature.broadcasts]
        sums = self._new_sums(1)
        with T.serial(split * step + self.thread, vectors, step=splits * step) as first:
            windows = []
            for vector in (first + at * self.threads for at in range(PLANAR_VECTORS)):
                row, column = _divide(vector, per_row)
                base = T.Bind((row * channels + channel) * inner)
                end = tirx.Select(vector < vectors, base + inner, base)
                windows.append(Window.clipped(base + column * self.lanes, base, end, self.lanes))
            for window, loaded in self._load(windows):
                for total, terms in zip(sums, self._compute(window, loaded, broadcasts), strict=True):
                    for term in terms:
                        total.add(0, term)
        for number, total in enumerate(sums):
            self._store_block_total(total, self.partials, self.block * len(sums) + number)

    def finish(self) -> None:
        """The partial sums are [rows][channels][run][sums], and the last row may be cut short."""
        count, channels, run = (self.sizes[name] for name in ("count", "channels", "run"))
        period, sums = T.Bind(channels * run), self._new_sums(1)
        rows, _ = _divide(count + period - 1, period)
        with T.serial(self.thread, rows * run, step=like(run, self.threads)) as place:
            row, column = _divide(place, run)
            at = T.Bind(row * period + self.block * run + column)
            with when(at < count):
                for number, total in enumerate(sums):
                    total.add(0, self.partials[at * len(sums) + number])
        for name, total in zip(self.signature.summed_outputs, sums, strict=True):
            self._store_block_total(total, self.given[name], self.block)

    def _declare_arguments(self, launch: Launch) -> None:
        signature, computing = self.signature, self.dtype.computing
        names = geometry.pointers(launch.layout, signature)
        types = dict.fromkeys((*signature.broadcasts, *signature.summed_outputs), computing) | {PARTIALS: "float64"}
        pointers = {c_name(name): types.get(name, stored_type(self.dtype)) for name in names}
        scalars = dict.fromkeys(launch.sizes, "int64") | dict.fromkeys(map(c_name, signature.scalars), computing)
        declared = arguments(pointers, scalars)
        self.given = {name: declared[c_name(name)] for name in (*names, *signature.scalars)}
        self.sizes = {name: declared[name] for name in launch.sizes}
        self.partials: Any = self.given.get(PARTIALS)

    def _load(self, windows: list[Window]) -> list[tuple[Window, list[Any]]]:
        return [(window, [self.tensors[name].load(window) for name in self.signature.elements]) for window in windows]

    def _compute(self, window: Window, loaded: list[Any], broadcasts: list[Lanes]) -> list[Lanes]:
        """Store one vector's results, and return the terms of each sum. Those outside the window are zero."""
        signature = self.signature
        inputs = [self.tensors[name].values(words) for name, words in zip(signature.elements, loaded, strict=True)]
        inputs += broadcasts + [[self.given[name]] * self.lanes for name in signature.scalars]
        lanes = [{at: opaque(values[lane]) for at, values in enumerate(inputs)} for lane in range(self.lanes)]
        for name, result in zip(signature.element_outputs, self.formula.element_results, strict=True):
            self.tensors[name].store(window, [self.lowering.value(result, known) for known in lanes])
        sums = [[self.lowering.term(result, known) for known in lanes] for result in self.formula.summed_results]
        return [
            [tirx.Select(window.holds(lane), term, like(term, 0)) for lane, term in enumerate(terms)] for terms in sums
        ]

    def _broadcasts_from(self, start: Expr) -> list[Lanes]:
        return [self._channel_values(self.given[name], start) for name in self.signature.broadcasts]

    def _channel_values(self, values: Any, start: Expr) -> Lanes:
        channels, inner = self.sizes["channels"], self.sizes["inner"]
        # Whole periods are added, because the first vector may start before element 0.
        row, place = _divide(tirx.Select(start < 0, start + channels * inner * self.lanes, start), inner)
        _, channel = _divide(row, channels)
        found = local(self.lanes, self.dtype.computing)
        in_one_row, in_a_line = place + self.lanes <= inner, tirx.all(inner == 1, channel + self.lanes <= channels)
        with T.If(in_one_row):
            with T.Then():
                shared = T.Bind(values[channel])
                for lane in range(self.lanes):
                    T.buffer_store(found, shared, [lane])
            with T.Else(), T.If(in_a_line):
                with T.Then():
                    tensor = Tensor(values, DTYPES[self.dtype.computing])
                    for first in range(0, self.lanes, tensor.lanes):
                        words = tensor.load(Window(channel + first, T.int32(0), T.int32(tensor.lanes)))
                        for lane, value in enumerate(tensor.values(words), first):
                            T.buffer_store(found, value, [lane])
                with T.Else():
                    left = cast("int32", inner - place)  # under `lanes` here, as is any row that is then passed whole
                    row_length = T.Bind(cast("int32", tirx.Min(inner, like(inner, self.lanes))))
                    for lane in range(self.lanes):
                        T.buffer_store(found, values[channel], [lane])
                        following = tirx.Select(channel + 1 == channels, self.zero, channel + 1)
                        channel = T.Bind(tirx.Select(left == 1, following, channel))
                        left = T.Bind(tirx.Select(left == 1, row_length, left - 1))
        return [found[lane] for lane in range(self.lanes)]

    def _new_sums(self, count: int) -> list[Sums]:
        return [Sums.zeros(count, with_carries=self.dtype.name == "float64") for _ in self.signature.summed_outputs]

    @staticmethod
    def _total(sums: Sums, at: int) -> Expr:
        if sums.carries is None:
            return sums.totals[at]
        corrected = T.Bind(tirx.Add(sums.totals[at], sums.carries[at]))
        return tirx.Select(tirx.EQ(corrected, corrected), corrected, sums.totals[at])  # an infinity makes a NaN carry

    def _store_block_total(self, sums: Sums, destination: Any, index: Expr) -> None:
        """A fixed tree, so that the bits are the same on every run."""
        shared = T.alloc_buffer((self.threads,), "float64", scope="shared", layout=None)
        T.buffer_store(shared, self._total(sums, 0), [self.thread])
        for level in reversed(range(self.threads.bit_length() - 1)):
            T.evaluate(tirx.call_extern("void", "__syncthreads"))
            with when(self.thread < 2**level):
                T.buffer_store(shared, tirx.Add(shared[self.thread], shared[self.thread + 2**level]), [self.thread])
        with when(self.thread == 0):
            T.buffer_store(destination, cast(str(destination.ty.dtype), shared[0]), [index])


def _divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    a = T.Bind(a)
    quotient = T.Bind(tirx.truncdiv(a, b))
    return quotient, T.Bind(a - quotient * b)
