"""Instructions that TIR cannot spell, as LLVM helpers that are inlined into the kernel."""

from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from ..targets import Target, WordShuffle
from ..tir import Expr, cast, element_type, interleaved_halves, join, lane_count, like, pieces, ramp, view

LINE = 64
_BARRIER = 'call void asm sideeffect "", "~{memory}"()'


class Machine:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.index_type = f"int{target.pointer_bits}"
        self._helpers: dict[str, str] = {}

    def index(self, number: int) -> Expr:
        return tirx.const(number, self.index_type)

    def address(self, buffer: Any, index: Expr) -> Expr:
        unsigned = tirx.reinterpret("uint64", tirx.address_of(buffer[index]))
        return tirx.Cast(self.index_type, unsigned & like(unsigned, 0xFFFF))

    def with_helpers(self, function: Any) -> Any:
        source = tvm.ir.StringImm("\n".join([*self._helpers.values(), "!0 = !{i32 1}"]))
        return function.with_body(tirx.AttrStmt(0, "pragma_import_llvm", source, function.body))

    def barrier(self) -> None:
        """TVM tells LLVM that buffers never overlap. In place they do, so early loads must not sink past this."""
        T.evaluate(self._call("void", "barrier", "void", "", f"{_BARRIER}\nret void"))

    def stream(self, buffer: Any, index: Expr, value: Expr, alignment: int) -> None:
        """Store past the cache, at an address that is a multiple of `alignment`."""
        words = view("int32", value)
        vector = f"<{lane_count(words)} x i32>"
        # The barrier keeps LLVM from merging this with the plain store in the other branch.
        body = f"store {vector} %v, ptr %p, align {alignment}, !nontemporal !0\n{_BARRIER}\nret void"
        name, pointer = f"stream{lane_count(words)}", tirx.address_of(buffer[index])
        T.evaluate(self._call("void", name, "void", f"ptr %p, {vector} %v", body, pointer, words))

    def prefetch(self, buffer: Any, index: Expr, size: int, direction: Expr) -> None:
        """Ask early for as many bytes as one pass uses. Asking past the end is harmless."""
        self._helpers["llvm.prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        body = (
            "%q = getelementptr i8, ptr %p, i32 %d\ncall void @llvm.prefetch.p0(ptr %q, i32 0, i32 3, i32 1)\nret void"
        )
        if not self.target.prefetch_bytes:
            return
        for line in range(0, size, LINE):
            arguments = tirx.address_of(buffer[index]), cast("int32", direction) * self.target.prefetch_bytes + line
            T.evaluate(self._call("void", "prefetch", "void", "ptr %p, i32 %d", body, *arguments))

    def end_streaming(self) -> None:
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.sfence"))

    def look_up(self, table: Any, codes: Expr) -> Expr:
        """`table[codes]` for a table of 256 bytes."""
        shuffle = self.target.byte_shuffle
        if isinstance(shuffle, WordShuffle):
            return join([self._look_up_words(shuffle, table, part) for part in pieces(codes, 64)])
        if shuffle is None:
            return self._gather(table, codes)
        register = self.target.vector_bytes if shuffle.zeroes_by_top_bit else shuffle.table_bytes
        parts = pieces(codes, register)
        found = [like(parts[0], 0)] * len(parts)
        for first in range(0, 256, shuffle.tables * shuffle.table_bytes):
            starts = range(first, first + shuffle.tables * shuffle.table_bytes, shuffle.table_bytes)
            copies = register // shuffle.table_bytes
            tables = [T.Bind(join([table[ramp(self.index(at), shuffle.table_bytes)]] * copies)) for at in starts]
            for number, part in enumerate(parts):
                index = part - like(part, first) if first else part
                if shuffle.zeroes_by_top_bit:
                    index = self._intrinsic("llvm.uadd.sat", index, like(index, 0x70))
                found[number] = T.Bind(found[number] | self._intrinsic(shuffle.intrinsic, *tables, index))
        return join(found)

    def _look_up_words(self, shuffle: WordShuffle, table: Any, codes: Expr) -> Expr:
        """Each code fetches the 16-bit word that holds its byte: even lanes first, then odd ones."""
        quarters = [view("uint16", table[ramp(self.index(at), 64)]) for at in range(0, 256, 64)]
        codes = T.Bind(codes)
        pairs = view("uint16", codes)

        def fetch(shift: int) -> Expr:
            index = T.Bind(pairs >> like(pairs, shift))
            lower, upper = (self._intrinsic(shuffle.intrinsic, quarters[at], index, quarters[at + 1]) for at in (0, 2))
            return T.Bind(tirx.Select(tirx.EQ(index & like(index, 64), like(index, 0)), lower, upper))

        low, high = interleaved_halves(fetch(1), fetch(9))
        return tirx.Select(tirx.EQ(codes & like(codes, 1), like(codes, 0)), low, high)

    def _gather(self, table: Any, codes: Expr) -> Expr:
        n = lane_count(codes)
        signature = f"<{n} x i8> @llvm.masked.gather.v{n}i8.v{n}p0"
        self._helpers[signature] = f"declare {signature}(<{n} x ptr>, <{n} x i1>, <{n} x i8>)"
        body = f"""%i = zext <{n} x i8> %codes to <{n} x i64>
            %p = getelementptr i8, ptr %table, <{n} x i64> %i
            %v = call {signature}(<{n} x ptr> align 1 %p, <{n} x i1> splat (i1 true), <{n} x i8> poison)
            ret <{n} x i8> %v"""
        parameters, pointer = f"ptr %table, <{n} x i8> %codes", tirx.address_of(table[0])
        return self._call(f"{element_type(codes)}x{n}", f"gather{n}", f"<{n} x i8>", parameters, body, pointer, codes)

    @staticmethod
    def _intrinsic(name: str, *arguments: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(str(arguments[-1].ty.dtype), name, *arguments)

    def _call(self, dtype: str, name: str, returns: str, parameters: str, body: str, *arguments: Expr) -> Expr:
        self._helpers[name] = f"define linkonce_odr {returns} @{name}({parameters}) alwaysinline {{\n{body}\n}}"
        return tirx.call_extern(dtype, name, *arguments)
