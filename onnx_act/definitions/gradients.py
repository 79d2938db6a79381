"""Derives a formula's gradient, by the rule of each step, from the output backwards.

Each gradient carries the condition under which it flows. The branch not taken is thus selected away, and never
multiplied by zero, so an infinity or a NaN in it leaves no trace.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onnx_act_kernels.expression import Builder, Expression
from onnx_act_kernels.formula import Formula
from onnx_act_kernels.primitives import PRIMITIVES, Gradient, Only


class _Flow(NamedTuple):
    gradient: Expression
    condition: Expression | None
    """None if it flows everywhere."""

    def or_zero(self) -> Expression:
        return self.gradient if self.condition is None else self.condition.choose(self.gradient, 0)


def derive(forward: Formula) -> Formula:
    """A step that calls the catalogue activation `name` gives one that calls `name_backward`."""
    signature = forward.signature.backward()
    builder = Builder(signature.inputs)
    values = builder.replay(forward, [builder.inputs[name] for name in forward.signature.inputs])
    flows: dict[int, list[_Flow]] = defaultdict(list)
    flows[forward.results[0]].append(_Flow(builder.inputs["dy"], condition=None))
    for position in reversed(range(len(forward.signature.inputs), len(forward.steps))):
        step = forward.steps[position]
        if position not in flows or not step.arguments:
            continue
        flow = _total(flows[position])
        gradients = _rule(step.op, flow.gradient, values[position], [values[at] for at in step.arguments])
        for argument, gradient in zip(step.arguments, gradients, strict=False):
            if isinstance(gradient, Only):
                condition = gradient.condition if flow.condition is None else flow.condition & gradient.condition
                flows[argument].append(_Flow(gradient.gradient, condition))
            elif gradient is not None:
                flows[argument].append(_Flow(gradient, flow.condition))
    tensors = range(len(forward.signature.tensors))
    return builder.finish(
        signature, [_total(flows[at]).or_zero() if at in flows else builder.constant(0) for at in tensors]
    )


def _rule(op: str, gradient: Expression, result: Expression, arguments: list[Expression]) -> Sequence[Gradient]:
    if op not in PRIMITIVES:
        return [gradient.apply(f"{op}_backward", *arguments)]  # its other arguments are scalars
    derivative = PRIMITIVES[op].derivative
    return derivative(gradient, result, *arguments) if derivative else []


def _total(flows: list[_Flow]) -> _Flow:
    return functools.reduce(_sum, flows)


def _sum(a: _Flow, b: _Flow) -> _Flow:
    if a.condition is None or b.condition is None:
        return _Flow(a.or_zero() + b.or_zero(), condition=None)
    if a.condition.position == b.condition.position:
        return _Flow(a.gradient + b.gradient, a.condition)
    if _are_opposite(a.condition, b.condition):
        return _Flow(a.condition.choose(a.gradient, b.gradient), condition=None)
    return _Flow(a.or_zero() + b.or_zero(), a.condition | b.condition)


def _are_opposite(a: Expression, b: Expression) -> bool:
    return any(one.step.op == "Not" and one.step.arguments == (other.position,) for one, other in ((a, b), (b, a)))
