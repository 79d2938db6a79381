"""Times one kernel on the CPU beside its peers and a copy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from onnx_act_kernels.errors import InputError

from ..arrays import numpy_arrays
from ..definitions.element_types import element_code
from ..models.exporting import export, standard_opset
from ..ort import runtime
from ..validation.accuracy import STOCK as STOCK_STANDARD
from .timing import interleave
from .workloads import Workload

OURS, STOCK, COPY = "onnx-act", "ONNX Runtime", "copy"


class Contender(NamedTuple):
    call: Callable[[], Any]
    result: Callable[[], np.ndarray]
    """y or dx of the last call."""


Peer = Callable[[Workload, np.ndarray, int], Contender | None]
"""From the workload, an output array to write into if it can, and a thread count. None if it lacks the operation."""


def measure(
    work: Workload, case: str, peers: Mapping[str, Peer], threads: int = 1, seconds: float = 0.3
) -> dict[str, Any]:
    """Every contender's result is checked before it is timed."""
    x = work.tensors["x"]
    out, threads_before = work.empty(), numpy_arrays.get_num_threads()
    numpy_arrays.set_num_threads(threads)
    contenders = {OURS: Contender(work.call(work.tensors, out), lambda: out)}
    contenders |= {name: made for name, peer in peers.items() if (made := peer(work, out, threads))}
    for name, contender in contenders.items():
        out.view(f"u{out.itemsize}").fill(0x55)
        contender.call()
        work.check(name, contender.result(), *[STOCK_STANDARD] * (name != OURS))
    calls = {name: contender.call for name, contender in contenders.items()} | {COPY: lambda: np.copyto(out, x)}
    timings = interleave(calls, seconds)
    numpy_arrays.set_num_threads(threads_before)
    return {"kernel": work.entry.name, "case": case, "elements": x.size, "seconds": timings}


def stock_model(work: Workload) -> Any:
    """At opset 22, where ONNX Runtime runs its own operator for every type that it has."""
    entry = work.entry
    opset = standard_opset(entry, 22) or 22
    settings = {"backward": entry.backward, "dtype": entry.dtype, "opset": opset, "slope": work.tensors.get("slope")}
    return export(entry.activation.name, shape=work.tensors["x"].shape, **settings, **work.params)  # type: ignore[arg-type]


def stock(work: Workload, out: np.ndarray, threads: int) -> Contender | None:
    """ONNX Runtime's own operator through IO binding. It has no gradient operators."""
    if work.entry.backward or not out.flags.c_contiguous:
        return None
    try:
        model = quantized_model(work) if work.entry.quantized else stock_model(work)
        session = runtime.session(model.SerializeToString(), runtime.options(threads))
    except InputError:
        return None
    binding, code = session.io_binding(), element_code(out.dtype)
    binding.bind_input("x", "cpu", 0, code, out.shape, work.tensors["x"].ctypes.data)
    binding.bind_output("y", "cpu", 0, code, out.shape, out.ctypes.data)
    settings = ort.RunOptions()
    return Contender(lambda: session.run_with_iobinding(binding, settings), lambda: out)


def quantized_model(work: Workload) -> Any:
    """DequantizeLinear, the standard operator, QuantizeLinear."""
    from onnx import helper, numpy_helper

    from ..models.forms import standard_node

    entry, own = work.entry, {name: work.params[name] for name in work.entry.activation.defaults}
    constants = {
        name: np.array(work.params[name], entry.dtype if "zero" in name else "f4") for name in entry.params[:4]
    }
    constants |= {name: tensor for name, tensor in work.tensors.items() if name == "slope"}
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "x_scale", "x_zero_point"], ["real"]),
        standard_node(entry, ["real", *entry.inputs[1:]], "result", own),
        helper.make_node("QuantizeLinear", ["result", "y_scale", "y_zero_point"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, element_code(entry.dtype), work.tensors["x"].shape) for name in "xy")
    graph = helper.make_graph(
        nodes, entry.name, [x], [y], [numpy_helper.from_array(v, n) for n, v in constants.items()]
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
