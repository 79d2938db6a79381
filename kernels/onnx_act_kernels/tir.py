"""Small helpers for writing TIR that is the same for one lane and for many."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

Expr = Any


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def lane_count(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def splat(scalar: Expr, lanes: int) -> Expr:
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def like(value: Expr, number: float) -> Expr:
    """A constant with the type and lanes of `value`."""
    if element_type(value) == "float64" and number:  # TVM prints a double into CUDA source with only 15 decimals
        (pattern,) = struct.unpack("q", struct.pack("d", number))
        return splat(view("float64", tirx.const(pattern, "int64")), lane_count(value))
    return splat(tirx.const(number, element_type(value)), lane_count(value))


def cast(element: str, value: Expr) -> Expr:
    return value if element_type(value) == element else tirx.Cast(vector_type(element, lane_count(value)), value)


def view(element: str, value: Expr) -> Expr:
    """The same bits as lanes of another type."""
    if element_type(value) == element:
        return value
    lanes = lane_count(value) * value.ty.dtype.bits // tirx.const(0, element).ty.dtype.bits
    return tirx.reinterpret(vector_type(element, lanes), T.Bind(value))  # CUDA's code generator takes its address


def bits(value: Expr) -> Expr:
    return view(f"uint{value.ty.dtype.bits}", value)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Fused wherever the current target can."""
    if tvm.target.Target.current().kind.name == "cuda":
        return T.Bind(tirx.call_pure_extern(element_type(a), "fma", a, b, c))
    return T.Bind(tirx.call_llvm_pure_intrin(str(a.ty.dtype), "llvm.fmuladd", a, b, c))


def ramp(start: Expr, lanes: int) -> Expr:
    return start if lanes == 1 else tirx.Ramp(start, like(start, 1), lanes)


def pick(value: Expr, lanes: range | list[int]) -> Expr:
    return tirx.Shuffle([value], list(lanes))


def pieces(value: Expr, lanes: int) -> list[Expr]:
    count = lane_count(value)
    return [value] if count == lanes else [pick(value, range(at, at + lanes)) for at in range(0, count, lanes)]


def join(values: list[Expr]) -> Expr:
    return values[0] if len(values) == 1 else tirx.Shuffle(values, list(range(sum(map(lane_count, values)))))


def interleaved_halves(even: Expr, odd: Expr) -> tuple[Expr, Expr]:
    """The low halves of two vectors' lanes, taken in turn, and the high halves. Shifts beat a shuffle on AVX2."""
    width = even.ty.dtype.bits // 2
    shift, mask = like(even, width), (1 << width) - 1
    low, high = even & like(even, mask) | odd << shift, even >> shift | odd & like(odd, mask << width)
    return view(f"uint{width}", low), view(f"uint{width}", high)


def arguments(pointers: dict[str, str], scalars: dict[str, str]) -> dict[str, Any]:
    """Declare the function's arguments by name and type. Pointers come back as buffers of unknown alignment."""
    handles = {name: T.arg(name, T.handle(element)) for name, element in pointers.items()}
    values = {name: T.arg(name, tirx.Var(name, element)) for name, element in scalars.items()}
    return values | {
        name: T.decl_buffer((1,), pointers[name], data=handle, align=1, layout=None) for name, handle in handles.items()
    }


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield
