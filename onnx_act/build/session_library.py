"""The session's own custom-op library. It has one operator for each type, and a node names the kernel that it runs."""

import ctypes
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from onnx_act_kernels import processors, targets
from onnx_act_kernels.dtypes import DTYPES

from ..definitions.activation import Entry
from ..definitions.element_types import element_code
from . import host, operators

DOMAIN = "onnx_act.session"
BLOCKED_CONCAT, MOST_JOINED = "BlockedConcat", 16
"""The operator in `glue/blocked_concat.h`, and its limit of inputs."""
_listed: set[str] = set()


def op_type(dtype: str) -> str:
    """For the nodes whose result has that type."""
    return f"Kernel_{DTYPES[dtype].suffix}"


@cache
def path() -> str:
    def inputs(work: Path) -> list[str | Path]:
        rows = [
            {"name": f'"{op_type(name)}"', "type": element_code(name), "item_size": dtype.size}
            for name, dtype in DTYPES.items()
        ]
        operators.write_operator_table(rows, work)
        return [operators.GLUE / "session.c", *operators.link_flags(targets.host())]

    return str(host.shared_library("onnx_act_session", None, [Path(__file__), *operators.SOURCES], inputs))


def provide(entries: Iterable[Entry]) -> None:
    """Make these kernels known to the library, by their `kernel_name`. Missing ones are compiled side by side."""
    from concurrent.futures import ThreadPoolExecutor

    missing = [entry for entry in dict.fromkeys(entries) if entry.kernel_name not in _listed]
    if not missing:
        return
    host.prepare(missing)
    add_kernel = ctypes.CDLL(path()).onnx_act_add_kernel
    with ThreadPoolExecutor(processors.usable()) as pool:  # each is linked at its first use
        for entry, address in zip(missing, pool.map(host.kernel_address, missing), strict=True):
            if not add_kernel(entry.kernel_name.encode(), ctypes.c_void_p(address)):
                raise MemoryError
            _listed.add(entry.kernel_name)
