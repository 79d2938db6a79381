"""The GPU kernels. `geometry` describes their layouts, and says when each is launched."""

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..kernel import Kernel, c_name
from ..storage import stored_type
from ..summation import Sums
from ..tir import Expr, arguments, cast, like, when
from . import geometry
from .channels import PerChannel, channels_of_vector, divide
from .elements import Elements, Lanes
from .geometry import PARTIALS, Launch
from .sums import BlockSums, RunningSums, corrected_total, synchronise
from .vectors import Window

DEVICE_KERNEL = 2


def schedule(kernel: Kernel, launch: Launch) -> Any:
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"calling_conv": DEVICE_KERNEL, "global_symbol": geometry.symbol(kernel.name, launch.layout)})
        getattr(_Thread(kernel, launch), launch.layout)()
    return builder.get()


class _Thread:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.signature, self.dtype, self.threads = kernel.signature, kernel.dtype, launch.threads
        self.lanes = geometry.lanes_of(self.dtype)
        self.per_pass = geometry.vectors_per_pass(launch.layout, self.signature, self.dtype)
        self.has_table = geometry.has_table(launch.layout, self.signature, self.dtype)
        self._declare_arguments(kernel, launch)
        indices = T.env_thread("blockIdx.x"), T.env_thread("threadIdx.x")
        for index, extent in zip(indices, (2**31 - 1, launch.threads), strict=True):
            frame = T.launch_thread(index, extent)
            frame.add_callback(lambda frame=frame: frame.__exit__(None, None, None))
            frame.__enter__()
        self.block, self.thread = T.Bind(cast("int64", indices[0])), T.Bind(indices[1])
        self.zero = like(self.block, 0)
        if launch.layout != "finish":
            self.elements = Elements(kernel, self.given)

    def flat(self) -> None:
        def run_from(first: Expr) -> None:
            starts = [T.Bind(first + at * self.threads * self.lanes) for at in range(self.per_pass)]
            self._pass(
                [Window(start, self.zero, self.sizes["n"], self.lanes) for start in starts], broadcasts=[], sums=[]
            )

        in_block = cast("int64", self.thread * self.lanes - self.elements.outputs[0].misalignment)
        first = T.Bind(self.block * (self.per_pass * self.threads * self.lanes) + in_block)
        if not self.has_table:
            run_from(first)
            return
        self.elements.tabulate(self.thread, self.threads, broadcasts=[])
        with T.serial(first, self.sizes["n"], step=self.sizes["step"]) as start:
            run_from(start)

    def packed(self) -> None:
        n, width, channels, inner = (self.sizes[name] for name in ("n", "width", "channels", "inner"))
        first_column = T.Bind(self.block * (self.threads * self.lanes))
        column, sums = T.Bind(first_column + cast("int64", self.thread * self.lanes)), self._new_sums(self.lanes)
        with when(column < width):
            own_channels = channels_of_vector(column, self.lanes, channels, inner)
            broadcasts = [self._per_channel(name).load(own_channels) for name in self.signature.broadcasts]
            with T.serial(column, n, step=width * self.per_pass) as first:
                starts = [T.Bind(first + at * width) for at in range(self.per_pass)]
                self._pass([Window(start, start, n, self.lanes) for start in starts], broadcasts, sums)
        if sums:
            self._leave_packed_sums(sums, first_column)

    def planar(self) -> None:
        channels, splits, vectors = (self.sizes[name] for name in ("channels", "splits", "vectors"))
        teams = T.Bind(cast("int32", self.sizes["teams"]))
        members = T.Bind(tirx.truncdiv(self.threads, teams))
        team, member = divide(self.thread, members)
        split, channel = divide(self.block * self.sizes["teams"] + cast("int64", team), channels)
        values = [self._per_channel(name).load([channel])[0] for name in self.signature.broadcasts]
        if self.has_table:
            self.elements.tabulate(self.thread, self.threads, values)
        sums, step = self._new_sums(1), T.Bind(cast("int64", members * self.per_pass))
        has_work = tirx.all(team < teams, split < splits)
        with when(has_work), T.serial(split * step + cast("int64", member), vectors, step=splits * step) as first:
            places = [first + cast("int64", at * members) for at in range(self.per_pass)]
            windows = [self._window_in_channel(channel, place) for place in places]
            self._pass(windows, [[value] * self.lanes for value in values], sums)
        for number, total in enumerate(self._team_totals([each.total(0) for each in sums], teams, team, member)):
            with when(tirx.all(has_work, member == 0)):
                self._leave(number, split * channels + channel, total)

    def finish(self) -> None:
        channels, terms, run = (self.sizes[name] for name in ("channels", "terms", "run"))
        teams = T.Bind(cast("int32", self.sizes["teams"]))
        members = T.Bind(tirx.truncdiv(self.threads, teams))
        member, team = divide(self.thread, teams)  # neighbouring channels lie side by side, and so do their threads
        channel = T.Bind(self.block * self.sizes["teams"] + cast("int64", team))
        names, is_float64 = self.signature.summed_outputs, self.dtype.name == "float64"
        sums, has_work = Sums.zeros(len(names), with_carries=is_float64), tirx.all(member < members, channel < channels)
        with when(has_work), T.serial(cast("int64", member), terms, step=cast("int64", members)) as term:
            row, place = divide(term, run)
            at = T.Bind((row * channels + channel) * run + place)
            for number in range(len(names)):
                sums.add(number, self.given[PARTIALS][at * len(names) + number])
        own_totals = [corrected_total(sums, number) for number in range(len(names))]
        for name, total in zip(names, self._team_totals(own_totals, teams, team, member), strict=True):
            with when(tirx.all(has_work, member == 0)):
                self._per_channel(name).store(channel, total)

    def _declare_arguments(self, kernel: Kernel, launch: Launch) -> None:
        signature, computing = self.signature, self.dtype.computing
        names = geometry.pointers(launch.layout, signature)
        types = dict.fromkeys((*signature.broadcasts, *signature.summed_outputs), computing) | {PARTIALS: "float64"}
        pointers = {c_name(name): types.get(name, stored_type(self.dtype)) for name in names}
        scalars = dict.fromkeys(launch.sizes, "int64") | dict.fromkeys(map(c_name, kernel.scalars), computing)
        declared = arguments(pointers, scalars)
        self.given = {name: declared[c_name(name)] for name in (*names, *kernel.scalars)}
        self.sizes = {name: declared[name] for name in launch.sizes}

    def _per_channel(self, name: str) -> PerChannel:
        return PerChannel(self.given[name], self.dtype, self.sizes["narrow"])

    def _new_sums(self, count: int) -> list[RunningSums]:
        return [RunningSums(count, self.dtype.computing) for _ in self.signature.summed_outputs]

    def _pass(self, windows: list[Window], broadcasts: list[Lanes], sums: list[RunningSums]) -> None:
        """All loads come first, so that they are in flight together."""
        for window, loaded in [(window, self.elements.load(window)) for window in windows]:
            with when(window.has_elements()):
                for total, terms in zip(sums, self.elements.compute(window, loaded, broadcasts), strict=True):
                    total.add(window, terms)

    def _window_in_channel(self, channel: Expr, place: Expr) -> Window:
        """The vector at that place among a channel's. It starts at a multiple of its length, wherever the row does."""
        row, column = divide(place, self.sizes["per_row"])
        low = T.Bind((row * self.sizes["channels"] + channel) * self.sizes["inner"])
        high = T.Bind(tirx.Select(place < self.sizes["vectors"], low + self.sizes["inner"], self.zero))
        return Window(T.Bind((low & -self.lanes) + column * self.lanes), low, high, self.lanes)

    def _team_totals(self, own_totals: list[Expr], teams: Expr, team: Expr, member: Expr) -> list[Expr]:
        """For each sum, the total of this thread's team."""
        if not own_totals:
            return []
        shared = BlockSums(self.threads, self.thread, self.threads)
        totals: list[Expr] = []
        members = T.Bind(tirx.truncdiv(self.threads, teams))
        for own in own_totals:
            if totals:
                synchronise()
            with when(tirx.all(team < teams, member < members)):
                T.buffer_store(shared.values, own, [member * teams + team])
            shared.fold(used=members * teams, period=teams)
            totals.append(T.Bind(shared.values[team]))
        return totals

    def _leave_packed_sums(self, sums: list[RunningSums], first_column: Expr) -> None:
        """One partial sum for each channel if the block meets them all, and otherwise one for each of its columns."""
        channels, inner, length = self.sizes["channels"], self.sizes["inner"], self.threads * self.lanes
        shared = BlockSums(length, self.thread, self.threads)
        period = T.Bind(cast("int32", tirx.Min(channels * inner, like(inner, length))))
        for number, total in enumerate(sums):
            if number > 0:
                synchronise()
            for lane in range(self.lanes):
                T.buffer_store(shared.values, total.total(lane), [self.thread * self.lanes + lane])
            shared.fold(used=like(period, length), period=period)
            with T.If(period < length):
                with T.Then():
                    self._leave_channel_sums(number, shared, period, first_column)
                with T.Else(), T.serial(self.thread, length, step=self.threads) as place:
                    column = T.Bind(first_column + cast("int64", place))
                    with when(column < self.sizes["count"]):
                        self._leave(number, column, shared.values[place])

    def _leave_channel_sums(self, number: int, shared: BlockSums, period: Expr, first_column: Expr) -> None:
        """The shared values are one period, which starts wherever the block does."""
        channels, inner = (T.Bind(cast("int32", self.sizes[name])) for name in ("channels", "inner"))
        phase = T.Bind(cast("int32", divide(first_column, cast("int64", period))[1]))
        with T.serial(self.thread, channels, step=self.threads) as channel:
            row = Sums.zeros(1, with_carries=self.dtype.name == "float64")
            with T.serial(0, inner) as place:
                at = T.Bind(channel * inner + place - phase)
                row.add(0, shared.values[tirx.Select(at < 0, at + period, at)])
            self._leave(number, self.block * self.sizes["channels"] + cast("int64", channel), corrected_total(row, 0))

    def _leave(self, number: int, index: Expr, total: Expr) -> None:
        """Store a partial sum. If a channel has no other, it is the gradient itself."""
        names = self.signature.summed_outputs
        with T.If(self.sizes["count"] == self.sizes["channels"]):
            with T.Then():
                self._per_channel(names[number]).store(index, total)
            with T.Else():
                T.buffer_store(self.given[PARTIALS], total, [index * len(names) + number])
