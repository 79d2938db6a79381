"""What a kernel computes, as plain data."""

from dataclasses import dataclass
from typing import NamedTuple

from .dtypes import DType

QUANTIZATION = ("x_scale", "x_zero_point", "y_scale", "y_zero_point")


class Step(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    output: str
    constant: float = 0.0


@dataclass(frozen=True)
class Formula:
    """Element-wise steps over the tensors `x`, `dy` and `slope`, and over scalar parameters."""

    steps: tuple[Step, ...]
    tensors: tuple[str, ...]
    params: tuple[str, ...]
    result: str
    summand: str | None = None
    """The value that is summed over all elements that share a slope."""

    def step(self, output: str) -> Step | None:
        return next((step for step in self.steps if step.output == output), None)

    def is_sign_test(self, step: Step) -> bool:
        bound = self.step(step.inputs[1]) if step.op in ("Less", "Greater") else None
        return bound is not None and bound.op == "Constant" and bound.constant == 0

    @property
    def only_selects(self) -> bool:
        """Whether it picks between its inputs and zero by their signs, and so needs no float arithmetic."""
        return all(
            step.op == "Where" or (step.op == "Constant" and step.constant == 0) or self.is_sign_test(step)
            for step in self.steps
        )

    @property
    def transcendental(self) -> bool:
        return any(step.op in ("Exp", "Expm1") for step in self.steps)


@dataclass(frozen=True)
class Kernel:
    """One formula in one type. It is compiled once per layout; `glue/kernel.h` describes those."""

    name: str
    formula: Formula
    dtype: DType
    layouts: tuple[str, ...]

    @property
    def params(self) -> tuple[str, ...]:
        return (QUANTIZATION if self.dtype.quantized else ()) + self.formula.params

    def symbol(self, layout: str) -> str:
        return f"onnx_act_tvm_{self.name}_{layout}"
