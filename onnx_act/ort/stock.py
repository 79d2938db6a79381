"""How ONNX Runtime treats the activations that the session and `optimize` may replace."""

from contextlib import suppress
from typing import NamedTuple

import onnx

from onnx_act_kernels.errors import InputError

from ..definitions.activation import Entry
from ..models.exporting import DEFAULT_OPSET, NEWEST_OPSET, export, has_own_operator
from ..models.forms import GRAPH_OPSET
from ..models.site import Site
from . import runtime


class Habits(NamedTuple):
    slowness: float = 1
    """The passes over a tensor that its operator takes longer than our kernel, roughly."""
    always_fused: bool = False
    """Into a neighbour, or into a quantisation that starts at zero. Alone, it is as fast as our kernel."""
    fused_after_convolution: bool = False
    stays_blocked: bool = False
    """Whether it runs in the blocked layout of a convolution before it, which a custom node would end."""
    slow_when_fused_with_gemm: bool = False
    faster_as_relus: bool = False
    breaks_beside: str | None = None
    """In float64, an operator that ONNX Runtime fails to fuse it with."""


HABITS = {
    "relu": Habits(slowness=0, always_fused=True, breaks_beside="Clip"),
    "clip": Habits(slowness=0, always_fused=True),
    "leaky_relu": Habits(fused_after_convolution=True),
    "prelu": Habits(slowness=10, faster_as_relus=True),
    "elu": Habits(slowness=8, slow_when_fused_with_gemm=True),
    "selu": Habits(slowness=8, slow_when_fused_with_gemm=True),
    "hard_sigmoid": Habits(fused_after_convolution=True),
    "hard_swish": Habits(fused_after_convolution=True),
    "sigmoid": Habits(slowness=2, fused_after_convolution=True),
    "tanh": Habits(slowness=2, fused_after_convolution=True),
    "silu": Habits(stays_blocked=True),
    "gelu": Habits(slowness=2, stays_blocked=True),
    "softplus": Habits(slowness=100, slow_when_fused_with_gemm=True),
    "mish": Habits(slowness=100),
    "snake": Habits(slowness=10),
}

NO_FLOAT64_KERNEL = ("Elu", "HardSigmoid", "Softplus", "Erf")
"""Of the operators that activations are spelled in."""


def opset_that_runs(entry: Entry, preferred: int = DEFAULT_OPSET) -> int | None:
    """One at which the installed ONNX Runtime runs the entry's own operator. It has no way to ask but to try."""
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    for opset in (*range(preferred, newest + 1), *range(preferred - 1, GRAPH_OPSET, -1)):
        if has_own_operator(entry, opset):
            model = export(entry.activation, dtype=entry.dtype, opset=opset)
            with suppress(InputError):
                runtime.session(model.SerializeToString(), runtime.options(threads=1))
                return opset
    return None


def habits(site: Site) -> Habits:
    activation = site.entry.activation
    return Habits() if activation.user_graph else HABITS.get(activation.name, Habits())


def slowness(site: Site) -> float:
    """Zero if our kernel gains nothing on the site alone."""
    is_plain = not (site.entry.quantized or site.is_custom or lacks_kernel(site))
    return habits(site).slowness if is_plain else max(habits(site).slowness, 1)


def lacks_kernel(site: Site) -> bool:
    """ONNX Runtime has none for bfloat16, and few for float64."""
    operator = site.entry.activation.operator
    if site.is_custom or operator is None:
        return False
    if site.entry.dtype == "float64" and site.is_spelled_out:
        return any(node.op_type in NO_FLOAT64_KERNEL for node in site.nodes)
    if site.entry.dtype == "float64":
        return not operator.has_float64_kernel or habits(site).breaks_beside in site.scope.operators_in_model
    return site.entry.dtype == "bfloat16"
