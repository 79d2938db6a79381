"""How ONNX Runtime treats the standard operators that the session and `optimize` may replace."""

from contextlib import suppress
from typing import NamedTuple

import onnx

from onnx_act_kernels.errors import InputError

from ..definitions.activation import Entry
from ..models import finder
from ..models.exporting import DEFAULT_OPSET, NEWEST_OPSET, export, has_own_operator
from ..models.forms import GRAPH_OPSET
from ..models.scope import Scope
from ..models.site import Site
from . import runtime


class Habits(NamedTuple):
    always_fused: bool = False
    """Into a neighbour, or into a quantisation that starts at zero. Alone, it keeps the blocked layout."""
    fused_after_convolution: bool = False
    slow_when_fused_with_gemm: bool = False
    faster_as_relus: bool = False
    breaks_beside: str | None = None
    """In float64, an operator that ONNX Runtime fails to fuse it with."""


REPLACED = {
    "Relu": Habits(always_fused=True, breaks_beside="Clip"),
    "LeakyRelu": Habits(fused_after_convolution=True),
    "PRelu": Habits(faster_as_relus=True),
    "Elu": Habits(slow_when_fused_with_gemm=True),
    "Selu": Habits(slow_when_fused_with_gemm=True),
}


def replaceable_sites(root: Scope, quantized: bool = True, custom: finder.CustomEntries | None = None) -> list[Site]:
    """Those of the operators above, and all of our own nodes."""
    return finder.find(root, quantized, REPLACED, custom)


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
    operator = site.entry.activation.operator
    return REPLACED.get(operator.op_type, Habits()) if operator else Habits()


def lacks_kernel(site: Site) -> bool:
    """ONNX Runtime has none for bfloat16, and few for float64."""
    operator = site.entry.activation.operator
    if site.is_custom or operator is None:
        return False
    if site.entry.dtype == "float64":
        return not operator.has_float64_kernel or habits(site).breaks_beside in site.scope.operators_in_model
    return site.entry.dtype == "bfloat16"
