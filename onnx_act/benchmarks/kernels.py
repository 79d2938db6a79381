"""Times one kernel on the CPU beside its peers and a copy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnx_act_kernels.errors import InputError

from ..arrays import numpy_arrays
from ..definitions.element_types import element_code
from ..ort import runtime
from . import stock_models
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
        (work.check if name == OURS else work.check_peer)(name, contender.result())
    calls = {name: contender.call for name, contender in contenders.items()} | {COPY: lambda: np.copyto(out, x)}
    timings = interleave(calls, seconds)
    numpy_arrays.set_num_threads(threads_before)
    return {"kernel": work.entry.name, "case": case, "elements": x.size, "seconds": timings}


def stock(work: Workload, out: np.ndarray, threads: int) -> Contender | None:
    """ONNX Runtime's own operator through IO binding. It has no gradient operators."""
    if work.entry.backward or not out.flags.c_contiguous:
        return None
    try:
        make = stock_models.quantized_model if work.entry.quantized else stock_models.float_model
        model = make(work.entry, work.tensors, work.params)
        session = runtime.session(model.SerializeToString(), runtime.options(threads))
    except InputError:
        return None
    binding, code = session.io_binding(), element_code(out.dtype)
    for name in work.entry.signature.elements:
        binding.bind_input(name, "cpu", 0, code, out.shape, work.tensors[name].ctypes.data)
    binding.bind_output("y", "cpu", 0, code, out.shape, out.ctypes.data)
    # With no RunOptions: given one, ONNX Runtime spends 20 µs more on each call.
    return Contender(lambda: session.run_with_iobinding(binding), lambda: out)
