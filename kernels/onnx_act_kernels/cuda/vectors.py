"""Sixteen bytes of a tensor in one thread's registers."""

from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from ..dtypes import DType
from ..storage import decode
from ..tir import Expr, cast, like, local, pick, view, when
from .geometry import VECTOR_BYTES, lanes_of


class Window(NamedTuple):
    """The lanes of the vector at `start` that lie from element `low` up to `high`, which may leave none."""

    start: Expr
    low: Expr
    high: Expr
    lanes: int

    def is_whole(self) -> Expr:
        return tirx.all(self.start >= self.low, self.start + self.lanes <= self.high)

    def has_elements(self) -> Expr:
        return self.start < self.high

    def held_lanes(self) -> list[Expr]:
        """A condition for each lane."""
        edges = (tirx.Min(edge - self.start, like(self.start, self.lanes)) for edge in (self.low, self.high))
        first, end = (T.Bind(cast("int32", tirx.Max(edge, like(edge, 0)))) for edge in edges)
        return [tirx.all(first <= lane, end > lane) for lane in range(self.lanes)]


class Tensor:
    """A pointer argument. Whole aligned vectors take one 128-bit access, and all others one access per element."""

    def __init__(self, buffer: Any, dtype: DType) -> None:
        self.buffer, self.dtype, self.lanes = buffer, dtype, lanes_of(dtype)
        self.word, self.word_count = ("uint64", 2) if dtype.size == 8 else ("uint32", 4)
        self.per_word = self.lanes // self.word_count
        address = cast("int64", tirx.reinterpret("uint64", buffer.data))
        self.misalignment = T.Bind(cast("int32", tirx.truncdiv(address & (VECTOR_BYTES - 1), dtype.size)))
        """In elements."""

    def load(self, window: Window) -> Any:
        """The raw words, zero outside the window. Nothing waits for them until `elements`."""
        words = local(self.word_count, self.word)
        with T.If(self._takes_one_access(window)):
            with T.Then():
                vector = T.Bind(self._vector_at(window)[0])
                for at in range(self.word_count):
                    T.buffer_store(words, pick(vector, [at]), [at])
            with T.Else():
                zero = tirx.const(0, self.buffer.ty.dtype)
                stored = [
                    T.Bind(tirx.if_then_else(is_held, self.buffer[window.start + lane], zero))
                    for lane, is_held in enumerate(window.held_lanes())
                ]
                for at, word in enumerate(self.packed(stored)):
                    T.buffer_store(words, word, [at])
        return words

    def store(self, window: Window, words: list[Expr]) -> None:
        words = [T.Bind(word) for word in words]
        with T.If(self._takes_one_access(window)):
            with T.Then():
                # Written as an assignment, the compiler would split it to share code with the other branch.
                address = tirx.address_of(self.buffer[window.start])
                T.evaluate(tirx.call_extern("void", "onnx_act_store", address, *words))
            with T.Else():
                for lane, (element, is_held) in enumerate(zip(self.elements(words), window.held_lanes(), strict=True)):
                    with when(is_held):
                        T.buffer_store(self.buffer, element, [window.start + lane])

    def elements(self, words: Any) -> list[Expr]:
        """As they are stored."""
        stored = str(self.buffer.ty.dtype)
        if self.per_word == 1:
            return [T.Bind(view(stored, words[at])) for at in range(self.lanes)]
        shifts = [like(words[0], 8 * self.dtype.size * place) for place in range(self.per_word)]
        return [T.Bind(cast(stored, words[at] >> shift)) for at in range(self.word_count) for shift in shifts]

    def packed(self, stored: list[Expr]) -> list[Expr]:
        """The opposite of `elements`."""
        if self.per_word == 1:
            return [view(self.word, element) for element in stored]
        words = [cast("uint32", element) for element in stored[:: self.per_word]]
        for place in range(1, self.per_word):
            shift = like(words[0], 8 * self.dtype.size * place)
            for at, element in enumerate(stored[place :: self.per_word]):
                words[at] = words[at] | cast("uint32", element) << shift
        return words

    def _takes_one_access(self, window: Window) -> Expr:
        is_aligned = ((self.misalignment + cast("int32", window.start & (self.lanes - 1))) & (self.lanes - 1)) == 0
        return tirx.all(window.is_whole(), is_aligned)

    def _vector_at(self, window: Window) -> Any:
        vector = f"{self.word}x{self.word_count}"
        pointer = T.handle(vector)
        T.Bind(tirx.reinterpret(pointer.ty, tirx.address_of(self.buffer[window.start])), var=pointer)
        return T.decl_buffer((1,), vector, data=pointer, layout=None)


def widened(stored: Expr, dtype: DType) -> Expr:
    """A float element in the computing type."""
    if dtype.name == "float16":
        return T.Bind(tirx.call_pure_extern("float32", "onnx_act_from_f16", stored))
    return T.Bind(decode(stored, dtype, converts_half=False))


def narrowed_pair(low: Expr, high: Expr, dtype: DType) -> Expr:
    """Two float32 values as one word of 16-bit elements."""
    return tirx.call_pure_extern("uint32", f"onnx_act_to_{dtype.suffix}_pair", low, high)
