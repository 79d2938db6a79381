"""Sixteen bytes of a tensor in one thread's registers."""

from typing import Any, NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from ..dtypes import DType
from ..storage import decode
from ..tir import Expr, cast, like, local, pick, view, when
from .geometry import VECTOR_BYTES


def word_type(dtype: DType) -> str:
    return "uint64" if dtype.size == 8 else "uint32"


class Window(NamedTuple):
    """The elements `start + lane` for the lanes from `first` up to `end`, which may leave none."""

    start: Expr
    first: Expr
    end: Expr

    @classmethod
    def clipped(cls, start: Expr, low: Expr, high: Expr, lanes: int) -> "Window":
        """The part of the vector at `start` that lies from `low` up to `high`."""
        start = T.Bind(start)
        first, end = (tirx.Max(tirx.Min(edge - start, like(start, lanes)), like(start, 0)) for edge in (low, high))
        return cls(start, T.Bind(cast("int32", first)), T.Bind(cast("int32", end)))

    def holds(self, lane: int) -> Expr:
        return tirx.all(self.first <= lane, self.end > lane)


class Tensor:
    """A pointer argument. Whole aligned vectors take one 128-bit access, and all others one access per element."""

    def __init__(self, buffer: Any, dtype: DType) -> None:
        self.buffer, self.dtype = buffer, dtype
        self.lanes, self.word = VECTOR_BYTES // dtype.size, word_type(dtype)
        self.words = min(self.lanes, 4)
        self.address = T.Bind(cast("int64", tirx.reinterpret("uint64", buffer.data)))

    def misalignment(self) -> Expr:
        return tirx.truncdiv(self.address & (VECTOR_BYTES - 1), self.dtype.size)

    def load(self, window: Window) -> Any:
        """The raw words, zero outside the window. Nothing waits for them until `values`."""
        words = local(self.words, self.word)
        with T.If(self._is_whole(window)):
            with T.Then():
                vector = T.Bind(self._vector_at(window)[0])
                for at in range(self.words):
                    T.buffer_store(words, pick(vector, [at]), [at])
            with T.Else():
                stored = [
                    T.Bind(tirx.if_then_else(window.holds(lane), self.buffer[window.start + lane], self._zero()))
                    for lane in range(self.lanes)
                ]
                for at, word in enumerate(self._pack(stored)):
                    T.buffer_store(words, word, [at])
        return words

    def values(self, words: Any) -> list[Expr]:
        if self.dtype.size > 2:
            return [T.Bind(view(self.dtype.name, words[at])) for at in range(self.lanes)]
        halves = [cast("uint16", words[lane // 2] >> like(words[0], 16 * (lane % 2))) for lane in range(self.lanes)]
        if self.dtype.name == "float16":
            return [T.Bind(tirx.call_pure_extern("float32", "onnx_act_from_f16", half)) for half in halves]
        return [T.Bind(decode(half, self.dtype, converts_half=False)) for half in halves]

    def store(self, window: Window, values: list[Expr]) -> None:
        if self.dtype.size == 2:
            values = [tirx.call_pure_extern("uint16", f"onnx_act_to_{self.dtype.suffix}", value) for value in values]
        stored = [T.Bind(value) for value in values]
        with T.If(self._is_whole(window)):
            with T.Then():
                # Written as an assignment, the compiler would split it to share code with the other branch.
                address = tirx.address_of(self.buffer[window.start])
                T.evaluate(tirx.call_extern("void", "onnx_act_store", address, *map(T.Bind, self._pack(stored))))
            with T.Else():
                for lane, element in enumerate(stored):
                    with when(window.holds(lane)):
                        T.buffer_store(self.buffer, element, [window.start + lane])

    def _zero(self) -> Expr:
        return tirx.const(0, self.buffer.ty.dtype)

    def _pack(self, stored: list[Expr]) -> list[Expr]:
        if self.dtype.size > 2:
            return [view(self.word, element) for element in stored]
        wide = [cast("uint32", element) for element in stored]
        return [low | high << like(high, 16) for low, high in zip(wide[::2], wide[1::2], strict=True)]

    def _is_whole(self, window: Window) -> Expr:
        address = cast("int32", self.address) + cast("int32", window.start) * self.dtype.size
        is_aligned = (address & (VECTOR_BYTES - 1)) == 0
        return tirx.all(window.end - window.first == self.lanes, is_aligned)

    def _vector_at(self, window: Window) -> Any:
        vector = f"{self.word}x{self.words}"
        pointer = T.handle(vector)
        T.Bind(tirx.reinterpret(pointer.ty, tirx.address_of(self.buffer[window.start])), var=pointer)
        return T.decl_buffer((1,), vector, data=pointer, layout=None)
