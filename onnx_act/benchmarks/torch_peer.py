"""PyTorch's own operators at their best: into a preallocated output wherever they allow it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .workloads import Workload

aten = torch.ops.aten


def eager(work: Workload, tensors: dict[str, Any], out: Any) -> Callable[[], Any]:
    """The call returns y or dx, or `(dx, dslope)`."""
    x, dy, slope = map(tensors.get, ("x", "dy", "slope"))
    alpha, gamma = work.params.get("alpha", 1.0), work.params.get("gamma", 1.0)

    def prelu_backward() -> Any:
        dx, terms = aten._prelu_kernel_backward(dy, x, tensors["slope"])
        return dx, terms.sum_to_size(tensors["slope"].shape)

    per_channel = None if slope is None else slope.flatten()
    return {
        "relu": lambda: torch.clamp_min(x, 0, out=out),
        "leaky_relu": lambda: torch._C._nn.leaky_relu(x, alpha, out=out),
        "prelu": lambda: functional.prelu(x, per_channel),
        "elu": lambda: torch._C._nn.elu(x, alpha, gamma, 1, out=out),
        "relu_backward": lambda: aten.threshold_backward.grad_input(dy, x, 0, grad_input=out),
        "leaky_relu_backward": lambda: aten.leaky_relu_backward.grad_input(dy, x, alpha, False, grad_input=out),
        "prelu_backward": prelu_backward,
        "elu_backward": lambda: aten.elu_backward.grad_input(dy, alpha, gamma, 1, False, x, grad_input=out),
    }[work.entry.function.replace("selu", "elu")]


def compiled(work: Workload, tensors: dict[str, Any], out: Any) -> Callable[[], Any]:
    """The same operators through `torch.compile`, fused with the store into `out`."""
    alpha, gamma = work.params.get("alpha", 1.0), work.params.get("gamma", 1.0)
    formula: Callable[..., Any] = {
        "relu": torch.relu,
        "leaky_relu": lambda x: functional.leaky_relu(x, alpha),
        "prelu": aten._prelu_kernel,
        "elu": lambda x: aten.elu(x, alpha, gamma),
        "relu_backward": lambda dy, x: aten.threshold_backward(dy, x, 0),
        "leaky_relu_backward": lambda dy, x: aten.leaky_relu_backward(dy, x, alpha, False),
        "prelu_backward": aten._prelu_kernel_backward,
        "elu_backward": lambda dy, x: aten.elu_backward(dy, alpha, gamma, 1, False, x),
    }[work.entry.function.replace("selu", "elu")]
    reduces = work.entry.reduces

    def into(target: Any, *inputs: Any) -> Any:
        result = formula(*inputs)
        return (target.copy_(result[0]), result[1].sum_to_size(inputs[2].shape)) if reduces else target.copy_(result)

    torch.compiler.reset()  # or it would give up after a few shapes, and run eagerly
    function, inputs = torch.compile(into, fullgraph=True, dynamic=False), [tensors[name] for name in work.entry.inputs]
    return lambda: function(out, *inputs)
