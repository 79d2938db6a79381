"""Which kernels one call launches, with what arguments and on what grid.

x is [outer][channels][inner], and a vector is 16 bytes of it. Each kernel has one of four layouts:

- flat: there are no broadcast inputs, and each block takes the next vectors.
- planar: the rows are long, and each team of threads works on one channel.
- packed: the rows are short. Each thread keeps the channels of one vector, and moves on by whole periods of them.
- finish: each team of threads adds up one channel's partial sums.

Nothing here depends on the device, and so neither does the order of a sum.
"""

from typing import NamedTuple

from ..dtypes import DType
from ..formula import Signature
from .sizes import CExpression, Size, Variables, at_least_one, choose, divided_up, equal, least

THREADS, FINISH_THREADS = 128, 256
VECTOR_BYTES, VECTORS_PER_PASS = 16, 2
PARTIALS = "partials"
SHORT_ROW, LONGEST_RAGGED_ROW = 64, 512
"""Rows below the first length are packed. So are those below the second, unless they are whole vectors."""
SUMMING_PASSES, SUMMING_BLOCKS, SUMMING_THREADS = 4, 8192, 65536
"""With sums, a planar thread makes that many passes, or more past that many blocks. The last limits a packed grid."""
PLAIN_PASSES = 1
"""Without sums."""
FINISH_TERMS = 4
"""Partial sums for each thread, where a channel has no more than one block can take so."""
TABLE_BLOCKS, FEWEST_PER_TABLE = 1024, 1024
"""Each block computes its own table in float64, so there are few of them, and each has many elements."""


class Launch(NamedTuple):
    layout: str
    blocks: Size
    """Nothing is launched if this is 0."""
    threads: int
    sizes: dict[str, Size]


class Plan(NamedTuple):
    launches: list[Launch]
    partial_sums: Size
    """How many float64 values the launches need room for."""
    variables: Variables


def symbol(name: str, layout: str) -> str:
    return f"onnx_act_{name}_{layout}"


def pointers(layout: str, signature: Signature) -> tuple[str, ...]:
    """A kernel's arguments are these pointers, then its launch's sizes, then the parameters."""
    if layout == "finish":
        return (*signature.summed_outputs, PARTIALS)
    if signature.summed_outputs:
        return (*signature.tensors, *signature.outputs, PARTIALS)
    return (*signature.tensors, *signature.outputs)


def lanes_of(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.size


def has_table(layout: str, signature: Signature, dtype: DType) -> bool:
    """Whether each block works out the results of all 256 codes, and then looks them up."""
    return dtype.quantized and len(signature.elements) == 1 and layout != "packed"


def vectors_per_pass(layout: str, signature: Signature, dtype: DType) -> int:
    """How many of each input a thread loads before it uses any."""
    if has_table(layout, signature, dtype):
        return 4
    if dtype.quantized:
        return 1
    return VECTORS_PER_PASS


def plan(signature: Signature, dtype: DType, sizes: tuple[Size, Size, Size], narrow: bool = False) -> Plan:
    """`sizes` are outer, channels and inner. With `narrow`, broadcast inputs and their gradients have the type of x."""
    if not signature.broadcasts:
        return Plan([_flat(signature, dtype, sizes[-1])], 0, Variables())
    call = _CallWithBroadcasts(signature, dtype, sizes, narrow)
    packed, planar = call.packed(), call.planar()
    if not signature.summed_outputs:
        return Plan([packed, planar], 0, call.variables)
    finish = call.finish(packed, planar)
    partial_sums = choose(finish.blocks > 0, finish.sizes["count"] * len(signature.summed_outputs), 0)
    return Plan([packed, planar, finish], partial_sums, call.variables)


def symbolic_plan(signature: Signature, dtype: DType) -> Plan:
    if not signature.broadcasts:
        return plan(signature, dtype, (1, 1, CExpression("n")))
    return plan(signature, dtype, (CExpression("outer"), CExpression("channels"), CExpression("inner")))


def _flat(signature: Signature, dtype: DType, n: Size) -> Launch:
    tile = THREADS * lanes_of(dtype) * vectors_per_pass("flat", signature, dtype)
    # The first vector starts before the data if that aligns the output.
    blocks = choose(n > 0, divided_up(n + (lanes_of(dtype) - 1), tile), 0)
    if not has_table("flat", signature, dtype):
        return Launch("flat", blocks, THREADS, {"n": n})
    blocks = least(blocks, TABLE_BLOCKS)
    return Launch("flat", blocks, THREADS, {"n": n, "step": blocks * tile})


class _CallWithBroadcasts:
    """Either the packed or the planar launch has blocks.

    With sums, that one leaves `count` partial sums of each. If that is one per channel, they are the gradient itself.
    """

    def __init__(self, signature: Signature, dtype: DType, sizes: tuple[Size, Size, Size], narrow: bool) -> None:
        self.signature, self.dtype, self.lanes = signature, dtype, lanes_of(dtype)
        self.outer, self.channels, self.inner = sizes
        self.variables = Variables()
        self.define = self.variables.define
        self.period = self.define("period", self.channels * self.inner)
        self.n = self.define("n", self.outer * self.period)
        self.is_ragged = self.inner % self.lanes > 0
        is_packed = (self.inner < SHORT_ROW) | (self.is_ragged & (self.inner < LONGEST_RAGGED_ROW) & (self.outer > 15))
        if has_table("planar", signature, dtype):
            is_packed = is_packed | (self.outer * self.inner < FEWEST_PER_TABLE)
        self.is_packed = self.define("is_packed", is_packed | equal(self.n, 0))
        self.is_folded = self.period < THREADS * self.lanes
        """Whether a packed block meets each channel, and so can leave one partial sum for each."""
        self.shared_sizes = {"channels": self.channels, "inner": self.inner, "narrow": 1 if narrow else 0}

    def packed(self) -> Launch:
        """x is read as a matrix whose width is a multiple of both the period and the vector."""
        unit = self.define(
            "unit", at_least_one(choose(self.period % self.lanes > 0, self.period * self.lanes, self.period))
        )
        units = divided_up(self.n, unit * (PLAIN_PASSES * vectors_per_pass("packed", self.signature, self.dtype)))
        if self.signature.summed_outputs:
            units = least(units, SUMMING_THREADS * self.lanes // unit)
        width = self.define("width", unit * at_least_one(units))
        columns = self.define("columns", least(width, self.n))
        blocks = self.define("packed_blocks", choose(self.is_packed, divided_up(columns, THREADS * self.lanes), 0))
        sizes = {"n": self.n, "width": width} | self.shared_sizes
        if self.signature.summed_outputs:
            sizes["count"] = self.define("packed_count", choose(self.is_folded, blocks * self.channels, columns))
        return Launch("packed", blocks, THREADS, sizes)

    def planar(self) -> Launch:
        """Each channel's vectors are shared out among `splits` teams, of which a block has `teams`."""
        # A ragged row shares its first and last vector with its neighbours.
        per_row = self.define("per_row", divided_up(self.inner + choose(self.is_ragged, self.lanes - 1, 0), self.lanes))
        vectors = self.define("vectors", at_least_one(self.outer * per_row))
        per_pass = vectors_per_pass("planar", self.signature, self.dtype)
        tabulates = has_table("planar", self.signature, self.dtype)
        teams = 1 if tabulates else self.define("teams", at_least_one(THREADS // divided_up(vectors, per_pass)))
        splits = divided_up(vectors, THREADS * per_pass)
        if tabulates:
            splits = least(splits, at_least_one(TABLE_BLOCKS // at_least_one(self.channels)))
        elif self.signature.summed_outputs:
            splits = least(
                divided_up(splits, SUMMING_PASSES), at_least_one(SUMMING_BLOCKS // at_least_one(self.channels))
            )
        else:
            splits = divided_up(splits, PLAIN_PASSES)
        splits = self.define("splits", splits)
        sizes = {"vectors": vectors, "per_row": per_row, "teams": teams, "splits": splits} | self.shared_sizes
        if self.signature.summed_outputs:
            sizes["count"] = self.channels * splits
        return Launch("planar", choose(self.is_packed, 0, divided_up(self.channels * splits, teams)), THREADS, sizes)

    def finish(self, packed: Launch, planar: Launch) -> Launch:
        """The partial sums are [rows][channels][run][sums]."""
        count = self.define("count", choose(self.is_packed, packed.sizes["count"], planar.sizes["count"]))
        run = choose(self.is_packed, choose(self.is_folded, 1, self.inner), 1)
        terms = self.define("terms", count // at_least_one(self.channels))
        members = divided_up(at_least_one(terms), FINISH_TERMS)
        teams = self.define("finish_teams", at_least_one(FINISH_THREADS // members))
        blocks = self.define("finish_blocks", choose(equal(count, self.channels), 0, divided_up(self.channels, teams)))
        sizes = {"terms": terms, "run": run, "teams": teams, "count": count} | self.shared_sizes
        return Launch("finish", blocks, FINISH_THREADS, sizes)
