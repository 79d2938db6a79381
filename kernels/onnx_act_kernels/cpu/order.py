"""Loops that choose at run time whether to go upwards or downwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from ..tir import Expr, like, opaque
from .machine import LINE, Machine

PAGE = 4096


def direction_for(machine: Machine, inputs: list[Any], out: Any, stream: Expr) -> Expr:
    """−1 if the output lies just after an input within a page, as consecutive allocations do, and else 1.

    Going upwards there, each load would wait for the stores before it, whose addresses end in the same bits.
    Streaming stores combine well only upwards.
    """
    zero, ahead = machine.index(0), machine.index(machine.target.aliasing_bytes)
    distances = [machine.address(out, zero) - machine.address(buffer, zero) - LINE for buffer in inputs]
    aliases = tirx.any(*((distance & (PAGE - 1)) < ahead for distance in distances))
    return T.Bind(tirx.Select(tirx.all(aliases, stream == 0), machine.index(-1), machine.index(1)))


@contextmanager
def passes(machine: Machine, first: Expr, stop: Expr, width: int, direction: Expr) -> Iterator[Expr]:
    """A loop over the offsets from `first` up to `stop`, or the same ones downwards."""
    origin = T.Bind(tirx.Select(direction < 0, stop - width, first))
    with T.serial(like(first, 0), stop - first, step=like(first, width)) as done:
        yield opaque(origin + direction * done)
        machine.barrier()  # also stops LLVM from unrolling further
