"""PyTorch's own operators at their best: into a preallocated output wherever they allow it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..torch import kernels, stock
from .workloads import Workload

aten = torch.ops.aten


def eager(work: Workload, tensors: dict[str, Any], out: Any) -> Callable[[], Any]:
    """The call returns y or dx or, if there are several, all gradients."""
    own = None if work.entry.activation.user_graph else _own_operator(work, tensors, out)
    if own:
        return own
    inputs = [tensors[name] for name in work.entry.activation.signature.tensors]
    if not work.entry.backward:
        return partial(_formula(work), *inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = _formula(work)(*leaves)

    def backward() -> Any:
        gradients = torch.autograd.grad(y, leaves, tensors["dy"], retain_graph=True)
        return gradients if len(gradients) > 1 else gradients[0]

    return backward


def compiled(work: Workload, tensors: dict[str, Any], out: Any) -> Callable[[], Any]:
    """The same operators through `torch.compile`, fused with the store into `out`."""
    formula = _formula(work)

    def forward(target: Any, *inputs: Any) -> Any:
        return target.copy_(formula(*inputs))

    def backward(target: Any, dy: Any, *inputs: Any) -> Any:
        dx, *others = torch.func.vjp(formula, *inputs)[1](dy)
        return (target.copy_(dx), *others) if others else target.copy_(dx)

    torch.compiler.reset()  # or it would give up after a few shapes, and run eagerly
    function = torch.compile(backward if work.entry.backward else forward, fullgraph=True, dynamic=False)
    return partial(function, out, *(tensors[name] for name in work.entry.inputs))


def _formula(work: Workload) -> Callable[..., Any]:
    """As a user would write it."""
    activation, params = work.entry.activation, work.params
    usual = {
        "prelu": aten._prelu_kernel,
        "selu": lambda x: aten.elu(x, params["alpha"], params["gamma"]),
        "snake": lambda x, alpha: x + alpha.reciprocal() * torch.sin(alpha * x).square(),
    }
    key = kernels.key_of(activation)
    settings = kernels.Settings(key, tuple(params.values()))
    return usual.get(key, lambda *inputs: stock.apply(settings, inputs))


def _own_operator(work: Workload, tensors: dict[str, Any], out: Any) -> Callable[[], Any] | None:
    x, dy, params = tensors["x"], tensors.get("dy"), work.params
    alpha, gamma = params.get("alpha", 1.0), params.get("gamma", 1.0)

    def prelu_backward() -> Any:
        dx, terms = aten._prelu_kernel_backward(dy, x, tensors["slope"])
        return dx, terms.sum_to_size(tensors["slope"].shape)

    operators: dict[str, Callable[[], Any]] = {
        "relu": partial(torch.clamp_min, x, 0, out=out),
        "leaky_relu": partial(torch._C._nn.leaky_relu, x, alpha, out=out),
        "elu": partial(torch._C._nn.elu, x, alpha, gamma, 1, out=out),
        "clip": partial(torch.clamp, x, params.get("min"), params.get("max"), out=out),
        "thresholded_relu": partial(aten.threshold.out, x, alpha, 0, out=out),
        "shrink": partial(aten.hardshrink.out, x, params.get("lambd"), out=out),
        "hard_swish": partial(aten.hardswish.out, x, out=out),
        "sigmoid": partial(torch.sigmoid, x, out=out),
        "tanh": partial(torch.tanh, x, out=out),
        "softplus": partial(aten.softplus.out, x, out=out),
        "silu": partial(aten.silu.out, x, out=out),
        "mish": partial(aten.mish.out, x, out=out),
        "gelu": partial(aten.gelu.out, x, out=out),
        "gelu_tanh": partial(aten.gelu.out, x, approximate="tanh", out=out),
        "relu_backward": partial(aten.threshold_backward.grad_input, dy, x, 0, grad_input=out),
        "leaky_relu_backward": partial(aten.leaky_relu_backward.grad_input, dy, x, alpha, False, grad_input=out),
        "prelu_backward": prelu_backward,
        "elu_backward": partial(aten.elu_backward.grad_input, dy, alpha, gamma, 1, False, x, grad_input=out),
        "thresholded_relu_backward": partial(aten.threshold_backward.grad_input, dy, x, alpha, grad_input=out),
        "shrink_backward": partial(aten.hardshrink_backward.grad_input, dy, x, params.get("lambd"), grad_input=out),
        "hard_swish_backward": partial(aten.hardswish_backward, dy, x),
        "softplus_backward": partial(aten.softplus_backward.grad_input, dy, x, 1, 20, grad_input=out),
        "silu_backward": partial(aten.silu_backward.grad_input, dy, x, grad_input=out),
        "mish_backward": partial(aten.mish_backward, dy, x),
        "gelu_backward": partial(aten.gelu_backward.grad_input, dy, x, grad_input=out),
        "gelu_tanh_backward": partial(aten.gelu_backward.grad_input, dy, x, approximate="tanh", grad_input=out),
        # These two take the forward pass's output, which is computed here, outside the timing.
        "sigmoid_backward": partial(aten.sigmoid_backward.grad_input, dy, torch.sigmoid(x), grad_input=out),
        "tanh_backward": partial(aten.tanh_backward.grad_input, dy, torch.tanh(x), grad_input=out),
    }
    return operators.get(work.entry.function.replace("selu", "elu"))
