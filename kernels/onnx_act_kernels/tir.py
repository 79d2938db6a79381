"""Small helpers for writing TIR that is the same for one lane and for many."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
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
    element = element_type(value)
    is_positive_zero = number == 0 and not np.signbit(float(number))
    if element.startswith("float") and not is_positive_zero:
        # As its bits, since TVM prints a double into CUDA source with 15 decimals, and an infinity as a macro.
        with np.errstate(over="ignore"):
            pattern = np.array(number, element).view(element.replace("float", "int"))
        constant = view(element, tirx.const(int(pattern), pattern.dtype.name))
    elif element == "uint64" and number >= 2**63:  # TVM holds constants as int64
        constant = view(element, tirx.const(number - 2**64, "int64"))
    else:
        constant = tirx.const(number, element)
    return splat(constant, lane_count(value))


def local(count: int, element: str) -> Any:
    return T.alloc_buffer((count,), element, scope="local", layout=None)


def opaque(value: Expr) -> Expr:
    """The value, through a variable. TVM's analyser would expand a plain binding at every use, for minutes."""
    if _is_for_cuda():  # that code generator does not
        return T.Bind(value)
    lanes = lane_count(value)
    variable, index = local(lanes, element_type(value)), ramp(tirx.const(0, "int32"), lanes)
    T.buffer_store(variable, value, [index])
    return T.Bind(variable[index])


def buffer_at(address: Expr, element: str) -> Any:
    """The memory at a pointer, or at an address in an integer, with no alignment assumed."""
    pointer = T.handle(element)
    T.Bind(tirx.reinterpret(pointer.ty, address), var=pointer)
    return T.decl_buffer((1,), element, data=pointer, align=1, layout=None)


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
    """Rounded once. Only for targets that have the instruction, as others would call the C library."""
    return _instruction("fma", a, b, c)


def sqrt(x: Expr) -> Expr:
    return _instruction("sqrt", x)


def round_to_even(x: Expr) -> Expr:
    return _instruction("rint" if _is_for_cuda() else "roundeven", x)


def in_any_lane(flags: Expr) -> Expr:
    """Whether some lane of an integer vector is not zero."""
    if lane_count(flags) > 1:
        flags = tirx.call_llvm_pure_intrin(element_type(flags), "llvm.vector.reduce.or", flags)
    return flags != 0


def fenced(value: Expr) -> Expr:
    """Rounded here, whatever uses it. NVRTC is told not to fuse anything."""
    return value if _is_for_cuda() else _instruction("arithmetic.fence", value)


def _is_for_cuda() -> bool:
    return bool(tvm.target.Target.current().kind.name == "cuda")


def _instruction(name: str, *arguments: Expr) -> Expr:
    if _is_for_cuda():
        return tirx.call_pure_extern(element_type(arguments[0]), name, *arguments)
    return tirx.call_llvm_pure_intrin(str(arguments[0].ty.dtype), f"llvm.{name}", *arguments)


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
