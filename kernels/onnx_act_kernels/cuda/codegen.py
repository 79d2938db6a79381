"""From schedules to one CUDA source file that needs no headers."""

import re
from pathlib import Path

import tvm

from ..kernel import Kernel
from . import geometry
from .schedules import schedule

PREAMBLE = Path(__file__).parents[1] / "glue" / "cuda_preamble.h"


def write_source(kernels: list[Kernel], path: Path) -> None:
    tvm.register_global_func("tvm_callback_cuda_compile", lambda source, *_: source, override=True)  # NVRTC comes later
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    definitions = [PREAMBLE.read_text()]
    for kernel in kernels:
        for launch in geometry.symbolic_plan(kernel.signature, kernel.dtype).launches:
            with target:
                module = tvm.IRModule({geometry.symbol(kernel.name, launch.layout): schedule(kernel, launch)})
                source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda")
            definition = re.split(r'^(?=extern "C" __global__)', source, flags=re.MULTILINE)[-1]
            if kernel.signature.summed_outputs:
                # Told that one block at a time will do, the assembler takes more registers and spills none.
                bounds = f"__launch_bounds__({launch.threads}"
                definition = definition.replace(bounds, f"{bounds}, 1")
            definitions.append(definition)
    path.write_text("\n".join(definitions))
