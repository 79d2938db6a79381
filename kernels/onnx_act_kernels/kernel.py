"""A formula in one type, and what follows from the two for its machine code."""

from dataclasses import dataclass
from functools import cached_property

from . import primitives
from .dtypes import DTYPES, DType
from .formula import CONSTANT, INPUT, Description, Formula, Signature, Step
from .targets import Target

COSTLY_FROM = 12
"""From this cost on, arithmetic and not memory limits a kernel's speed."""
VERY_COSTLY_FROM = 100
"""Such a formula fills the registers and the pipelines by itself, so unrolling would only slow the build."""
PLAIN_C_NAMES = frozenset(
    ("x", "y", "dy", "dx", "slope", "dslope", "alpha", "gamma", "partials", *Signature(("x",)).quantization())
)


def c_name(name: str) -> str:
    """An input's or output's name in C. The suffix keeps a user's name from being a keyword or a macro."""
    return name if name in PLAIN_C_NAMES else f"{name}_arg"


def counts(signature: Signature, dtype: DType) -> dict[str, int]:
    """The fields of an `oa_counts` in `glue/kernel.h`."""
    return {
        "elements": len(signature.elements),
        "broadcasts": len(signature.broadcasts),
        "scalars": len(signature.scalars_for(dtype)),
        "element_outputs": len(signature.element_outputs),
        "sums": len(signature.summed_outputs),
    }


@dataclass(frozen=True)
class Kernel:
    """It is compiled to one loop per layout; `glue/kernel.h` describes those."""

    name: str
    source: Formula
    dtype: DType
    short_polynomials: bool = False
    """Whether polynomials need only be accurate for a 16-bit result. That is unsafe where a formula cancels digits."""
    takes_table: bool = False
    """Whether the memory of its scalars holds the results of all 256 codes, so that its formula is not used."""

    @property
    def signature(self) -> Signature:
        return self.source.signature

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.signature.scalars_for(self.dtype)

    @property
    def is_tabulated(self) -> bool:
        """Whether each call computes the results of all 256 codes, and then looks them up."""
        return self.dtype.quantized and len(self.signature.tensors) == 1

    @cached_property
    def computing(self) -> str:
        """The type of the arithmetic. A code must be that of the correctly rounded float32 value."""
        if self.dtype.quantized and (self.is_tabulated or not _rounds_once(self.source)):
            return "float64"
        return self.dtype.computing

    @property
    def precision(self) -> str:
        """The type that its polynomials are accurate for."""
        if self.short_polynomials and self.dtype.size == 2:
            return self.dtype.name
        return self.computing

    @cached_property
    def formula(self) -> Formula:
        return primitives.lowerable(self.source, self.precision)

    @cached_property
    def cost(self) -> int:
        return primitives.cost(self.formula)

    @property
    def is_costly(self) -> bool:
        return self.cost >= COSTLY_FROM

    @property
    def term_type(self) -> str:
        """For the terms of a sum: a type in which the product of two elements can neither round nor leave the range."""
        return "float32" if self.dtype.name == "float16" else "float64"

    @property
    def layouts(self) -> tuple[str, ...]:
        signature = self.signature
        if not signature.broadcasts:
            return ("flat",)
        if self.dtype.name == "float32" and not signature.summed_outputs:
            return ("planar", "packed", "blocked")
        return ("planar", "packed")

    def unroll(self, target: Target) -> int:
        """How many vectors one pass of the main loop takes."""
        if self.is_tabulated:
            return 2
        if self.cost >= VERY_COSTLY_FROM or self.computing != self.dtype.computing:
            return 1
        if self.signature.summed_outputs and self.term_type == "float64":  # the terms need many registers
            return 2
        if not self.is_costly:
            return target.light_unroll
        if len(self.signature.elements) > 1 and self.dtype.size > 2:  # longer passes slow these down out of the cache
            return min(target.unroll, 4)
        return target.unroll

    def is_sign_test(self, step: Step) -> bool:
        """Whether the step compares an element input with zero."""
        if step.op not in ("Less", "Greater"):
            return False
        tested, bound = step.arguments
        return tested < len(self.signature.elements) and self.formula.is_zero(bound)

    @property
    def only_selects(self) -> bool:
        """Whether it picks between its inputs and zero by their signs, and so needs no float arithmetic."""
        return all(
            step.op in (INPUT, "Where") or self.formula.is_zero(position) or self.is_sign_test(step)
            for position, step in enumerate(self.formula.steps)
        )

    def symbol(self, layout: str) -> str:
        return f"onnx_act_tvm_{self.name}_{layout}"

    def description(self) -> Description:
        return {
            "loops": {layout: self.symbol(layout) for layout in self.layouts},
            "counts": counts(self.signature, self.dtype),
            "item_size": self.dtype.size,
            "broadcast_size": DTYPES[self.dtype.computing].size,
            "work": 16 if self.is_costly else 4,
        }


def _rounds_once(formula: Formula) -> bool:
    """Whether at most one step rounds, and it does so correctly. Then nothing is gained in a wider type."""
    bounds = [primitives.PRIMITIVES[step.op].max_ulp for step in formula.steps if step.op not in (INPUT, CONSTANT)]
    has_plain_constants = all(step.constant in (0, 1) for step in formula.steps)
    return sum(bounds) <= 0.5 and has_plain_constants
