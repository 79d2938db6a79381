"""What a kernel computes, as plain data: a signature, and the element-wise steps from its inputs to its outputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .dtypes import DType

INPUT, CONSTANT = "Input", "Constant"
MAX_TENSORS = 8
"""The most inputs, and the most outputs, that a kernel has. `glue/kernel.h` has the same limit."""
Description = dict[str, Any]
"""The fields of a compiled formula's `oa_kernel` in `glue/kernel.h`. A loop is given by its symbol."""


class Signature(NamedTuple):
    """The names of a formula's inputs and outputs, by their kind. Every caller passes them in this order."""

    elements: tuple[str, ...]
    """Inputs with one value per element."""
    broadcasts: tuple[str, ...] = ()
    """Inputs with one value per channel, such as a slope."""
    scalars: tuple[str, ...] = ()
    """Inputs with one value for the whole call."""
    element_outputs: tuple[str, ...] = ("y",)
    summed_outputs: tuple[str, ...] = ()
    """Outputs that are summed over each channel. There are none, or one for each broadcast input, with its shape."""

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.elements + self.broadcasts

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.elements + self.broadcasts + self.scalars

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.element_outputs + self.summed_outputs

    def backward(self) -> Signature:
        """The signature of the gradient: `dy` comes first, and each tensor input gives one output."""
        return self._replace(
            elements=("dy", *self.elements),
            element_outputs=tuple(f"d{name}" for name in self.elements),
            summed_outputs=tuple(f"d{name}" for name in self.broadcasts),
        )

    def quantization(self) -> tuple[str, ...]:
        """The extra scalars of a quantised kernel, which come before the formula's own."""
        quantized = self.elements + self.element_outputs
        return tuple(f"{name}_{part}" for name in quantized for part in ("scale", "zero_point"))

    def scalars_for(self, dtype: DType) -> tuple[str, ...]:
        return self.quantization() + self.scalars if dtype.quantized else self.scalars


class Step(NamedTuple):
    """One operation. Its arguments are the positions of earlier steps."""

    op: str
    arguments: tuple[int, ...] = ()
    constant: float = 0.0


@dataclass(frozen=True)
class Formula:
    signature: Signature
    steps: tuple[Step, ...]
    """The first ones are the inputs, in the signature's order."""
    results: tuple[int, ...]
    """For each output, the position of its step. For a summed output, that step gives one term."""

    @property
    def element_results(self) -> tuple[int, ...]:
        return self.results[: len(self.signature.element_outputs)]

    @property
    def summed_results(self) -> tuple[int, ...]:
        return self.results[len(self.signature.element_outputs) :]

    def is_zero(self, position: int) -> bool:
        step = self.steps[position]
        return step.op == CONSTANT and step.constant == 0

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """The positions of the steps that those results depend on, in order."""
        needed = set(results)
        for position in reversed(range(len(self.steps))):
            if position in needed:
                needed.update(self.steps[position].arguments)
        return sorted(needed)
