"""Arrays with one value per channel: the broadcast inputs and their gradients."""

from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from ..dtypes import DType
from ..tir import Expr, buffer_at, cast, like, local
from .vectors import narrowed_pair, widened


class PerChannel:
    """It holds the computing type. Beside a 16-bit x it may hold that type instead, which saves a converting launch."""

    def __init__(self, buffer: Any, dtype: DType, narrow: Expr) -> None:
        self.buffer, self.dtype, self.is_narrow = buffer, dtype, narrow != 0
        self.narrow_buffer = buffer_at(buffer.data, "uint16") if dtype.size == 2 else None

    def load(self, channels: list[Expr]) -> list[Expr]:
        if self.narrow_buffer is None:
            return [T.Bind(self.buffer[channel]) for channel in channels]
        values = local(len(channels), "float32")
        with T.If(self.is_narrow):
            with T.Then():
                for at, channel in enumerate(channels):
                    T.buffer_store(values, widened(T.Bind(self.narrow_buffer[channel]), self.dtype), [at])
            with T.Else():
                for at, channel in enumerate(channels):
                    T.buffer_store(values, self.buffer[channel], [at])
        return [T.Bind(values[at]) for at in range(len(channels))]

    def store(self, channel: Expr, total: Expr) -> None:
        value = T.Bind(cast(self.dtype.computing, total))
        if self.narrow_buffer is None:
            T.buffer_store(self.buffer, value, [channel])
            return
        with T.If(self.is_narrow):
            with T.Then():
                T.buffer_store(self.narrow_buffer, cast("uint16", narrowed_pair(value, value, self.dtype)), [channel])
            with T.Else():
                T.buffer_store(self.buffer, value, [channel])


def channels_of_vector(start: Expr, lanes: int, channels: Expr, inner: Expr) -> list[Expr]:
    """The channel of each lane. Rows are short here, so a place in one is a small number."""
    row, place = divide(start, inner)
    found = [divide(row, channels)[1]]
    place, row_length = T.Bind(cast("int32", place)), T.Bind(cast("int32", inner))
    for _ in range(1, lanes):
        ends_row = place + 1 == row_length
        following = tirx.Select(found[-1] + 1 == channels, like(channels, 0), found[-1] + 1)
        found.append(T.Bind(tirx.Select(ends_row, following, found[-1])))
        place = T.Bind(tirx.Select(ends_row, like(place, 0), place + 1))
    return found


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder."""
    a = T.Bind(a)
    quotient = T.Bind(tirx.truncdiv(a, b))
    return quotient, T.Bind(a - quotient * b)
