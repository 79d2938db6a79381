"""The same activations in PyTorch's own operators, for every call that our kernels do not serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from onnx_act_kernels.formula import CONSTANT, Formula
from onnx_act_kernels.primitives import portable

from ..definitions.activation import Activation, Entry
from ..definitions.catalogue import SELU_ALPHA, SELU_GAMMA
from .kernels import KNOWN, Settings


def selu(
    x: Tensor,
    alpha: float,
    gamma: float,
    inplace: bool = False,
    usual_alpha: float = SELU_ALPHA,  # these two are arguments because TorchScript cannot read globals
    usual_gamma: float = SELU_GAMMA,
) -> Tensor:
    if alpha == usual_alpha and gamma == usual_gamma:
        return functional.selu(x, inplace)
    if inplace:
        return x.copy_(functional.elu(x.clone(), alpha) * gamma)
    return functional.elu(x, alpha) * gamma


def shrink(x: Tensor, lambd: float, bias: float) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0.0))


def hard_sigmoid(x: Tensor, alpha: float, beta: float, inplace: bool = False) -> Tensor:
    if alpha == 1 / 6 and beta == 0.5:
        return functional.hardsigmoid(x, inplace)
    y = functional.hardtanh(alpha * x + beta, 0.0, 1.0)
    return x.copy_(y) if inplace else y


def silu(x: Tensor, alpha: float, inplace: bool = False) -> Tensor:
    if alpha == 1.0:
        return functional.silu(x, inplace)
    if inplace:
        return x.copy_(x.clone() * torch.sigmoid(alpha * x))
    return x * torch.sigmoid(alpha * x)


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """α·x² has the value and the derivatives of the other term at α = 0."""
    is_zero = alpha == 0
    return x + torch.where(is_zero, alpha * x * x, torch.sin(alpha * x).square() / torch.where(is_zero, 1.0, alpha))


# Each takes the tensors and then the parameters. Those that our functions call in place take `inplace` too.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "prelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "elu": functional.elu,
    "selu": selu,
    "clip": torch.clamp,
    "thresholded_relu": lambda x, alpha: torch.where(x > alpha, x, 0.0),
    "shrink": shrink,
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": functional.hardswish,
    "softsign": functional.softsign,
    "celu": functional.celu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "silu": silu,
    "mish": functional.mish,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "snake": snake,
    "swiglu": lambda x, value, alpha: silu(x, alpha) * value,
    "geglu": lambda x, value: functional.gelu(x) * value,
}
ON_CHANNELS: dict[str, Callable[..., Tensor]] = {"prelu": functional.prelu}
"""Those that take their weight along axis 1 by themselves."""
PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Neg": torch.neg,
    "Abs": torch.abs,
    "Min": torch.minimum,
    "Max": torch.maximum,
    "Sign": torch.sign,
    "Floor": torch.floor,
    "Round": torch.round,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Equal": torch.eq,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "Where": torch.where,
    "Sqrt": torch.sqrt,
    "Pow": torch.pow,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Erf": torch.erf,
    "Sin": torch.sin,
    "Cos": torch.cos,
}


def apply(settings: Settings, tensors: Sequence[Tensor], in_place: bool = False) -> Tensor:
    activation, x = KNOWN[settings.key], tensors[0]
    count = len(activation.elements)
    elements, weights = list(tensors[:count]), [_in_type_of(x, weight) for weight in tensors[count:]]
    if settings.axis == 1 and settings.key in ON_CHANNELS:
        return ON_CHANNELS[settings.key](*elements, *weights)
    if settings.axis is not None:
        weights = [_along(settings.axis, weight, x) for weight in weights]
    if activation.user_graph:
        return _evaluate(activation.user_graph.formula, [*elements, *weights], settings.params)
    if settings.key not in FUNCTIONS:
        return _evaluate(_in_primitives(activation), [*elements, *weights], settings.params)
    if in_place:
        return FUNCTIONS[settings.key](x, *settings.params, inplace=True)
    return FUNCTIONS[settings.key](*elements, *weights, *settings.params)


def _in_primitives(activation: Activation) -> Formula:
    from ..definitions import formulas

    return portable(formulas.formula(Entry(activation, "forward", "float64")), "float64", kept=PRIMITIVES)


def _in_type_of(x: Tensor, weight: Tensor) -> Tensor:
    """Our kernels take a float32 weight beside a 16-bit x. Under `torch.fx`, x is no tensor and its type is unknown."""
    if isinstance(x, Tensor) and x.is_floating_point() and weight.dtype != x.dtype:
        return weight.to(x.dtype)
    return weight


def _along(axis: int, weight: Tensor, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):  # under `torch.fx` its rank is known only at run time
        return x.tracer.create_proxy("call_function", _along, (axis, weight, x), {})
    if x.ndim <= axis:
        return weight.reshape(())
    return weight.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))


def _evaluate(formula: Formula, tensors: list[Tensor], params: Sequence[float]) -> Tensor:
    """A graph, step by step. A catalogue activation in it takes its parameters as numbers."""
    x = tensors[0]
    numbers = dict(enumerate(params, len(tensors)))
    values = tensors + [x.new_full((), number) for number in params]
    for step in formula.steps[len(values) :]:
        if step.op == CONSTANT:
            numbers[len(values)] = step.constant
            values.append(x.new_full((), step.constant, dtype=torch.float64).to(x.dtype))
        elif step.op in PRIMITIVES:
            values.append(PRIMITIVES[step.op](*[values[at] for at in step.arguments]))
        else:
            values.append(FUNCTIONS[step.op](values[step.arguments[0]], *[numbers[at] for at in step.arguments[1:]]))
    return values[formula.results[0]]


def gradients(settings: Settings, tensors: Sequence[Tensor], dy: Tensor) -> Sequence[Tensor]:
    """One for each tensor. Where gradients are enabled, autograd can differentiate them again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [_differentiable(tensor) for tensor in tensors]
        y = apply(settings, tensors).expand_as(dy)
        return torch.autograd.grad(y, tensors, dy, create_graph=create_graph, materialize_grads=True)


def _differentiable(tensor: Tensor) -> Tensor:
    """A view, so that the hooks on the tensor itself do not see this inner backward pass."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
