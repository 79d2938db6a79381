"""The C launchers of a CUDA bundle, and the same launches as data for its manifest."""

from typing import Any

from onnx_act_kernels.cuda import geometry
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.kernel import c_name

from ..definitions.activation import Entry
from . import signatures

HEADER = """\
/* Launchers for the onnx-act CUDA kernels, for C and C++. Link with -lcuda.
 *
 * Load onnx_act_sm_XX.cubin (or, for a newer GPU, a .ptx) with cuModuleLoad, and pass the module to each launcher.
 * They queue their work on the stream and return the driver's status. All pointers are to device memory.
{conventions}
 * A broadcast input's gradient needs `partials`: device scratch of as many bytes as its _workspace function says,
 * which may be none.
 */
#ifndef ONNX_ACT_CUDA_H
#define ONNX_ACT_CUDA_H

#include <cuda.h>
#include <stddef.h>
#include <stdint.h>

static inline int64_t onnx_act_min(int64_t a, int64_t b) {{ return a < b ? a : b; }}
static inline int64_t onnx_act_positive(int64_t a) {{ return a < 1 ? 1 : a; }}

static inline CUresult onnx_act_launch(CUmodule module, const char *name, int64_t blocks, unsigned threads,
                                       CUstream stream, void **arguments) {{
    CUfunction function;
    CUresult status;
    if (!blocks) return CUDA_SUCCESS;
    if (blocks > INT32_MAX) return CUDA_ERROR_INVALID_VALUE;
    status = cuModuleGetFunction(&function, module, name);
    if (status) return status;
    return cuLaunchKernel(function, (unsigned)blocks, 1, 1, threads, 1, 1, 0, stream, arguments, NULL);
}}

{launchers}
#endif
"""


def text(chosen: list[Entry]) -> str:
    return HEADER.format(conventions=signatures.CONVENTIONS, launchers="\n".join(map(_launcher, chosen)))


def described_launches(entry: Entry) -> dict[str, Any]:
    """Sizes and grids are C expressions over the launcher's sizes and the variables."""
    plan = _plan(entry)
    launches = [
        {
            "symbol": geometry.symbol(entry.kernel_name, launch.layout),
            "arguments": [*geometry.pointers(launch.layout, entry.signature), *launch.sizes, *entry.params],
            "sizes": {name: str(size) for name, size in launch.sizes.items()},
            "blocks": str(launch.blocks),
            "threads": launch.threads,
        }
        for launch in plan.launches
    ]
    return {
        "variables": [[name, str(size)] for name, size in plan.variables.items()],
        "launches": launches,
        "partial_sums": str(plan.partial_sums) if plan.partial_sums else 0,
    }


def _plan(entry: Entry) -> geometry.Plan:
    return geometry.symbolic_plan(entry.signature, DTYPES[entry.dtype])


def _launcher(entry: Entry) -> str:
    plan, name = _plan(entry), f"onnx_act_cuda_{entry.name}"
    declared = ["CUmodule module", *map(str, signatures.arguments(entry, size_type="int64_t"))]
    if plan.partial_sums:
        declared.append(f"void *{c_name(geometry.PARTIALS)}")
    variables = [f"    const int64_t {variable} = {size};" for variable, size in plan.variables.items()]
    lines = [signatures.comment(entry), f"static inline CUresult {name}({', '.join(declared)}, CUstream stream) {{"]
    lines += ["    CUresult status = CUDA_SUCCESS;", *variables]
    if entry.params:
        real = DTYPES[entry.computing].c_type  # which the kernels take the zero points as too
        lines.append(f"    {real} scalars[] = {{{', '.join(f'({real}){c_name(each)}' for each in entry.params)}}};")
    for launch in plan.launches:
        lines += _launch_lines(entry, launch)
    lines += ["    return status;", "}", ""]
    if plan.partial_sums:
        lines.append(f"static inline size_t {name}_workspace(int64_t outer, int64_t channels, int64_t inner) {{")
        lines += [*variables, f"    {', '.join(f'(void){variable}' for variable in plan.variables)};"]
        lines += [f"    return sizeof(double) * (size_t){plan.partial_sums};", "}", ""]
    return "\n".join(lines)


def _launch_lines(entry: Entry, launch: geometry.Launch) -> list[str]:
    arguments = list(map(c_name, geometry.pointers(launch.layout, entry.signature)))
    arguments += [f"sizes[{at}]" for at in range(len(launch.sizes))]
    arguments += [f"scalars[{at}]" for at in range(len(entry.params))]
    symbol, grid = geometry.symbol(entry.kernel_name, launch.layout), f"{launch.blocks}, {launch.threads}"
    return [
        "    if (!status) {",
        f"        int64_t sizes[] = {{{', '.join(map(str, launch.sizes.values()))}}};",
        f"        void *arguments[] = {{{', '.join(f'&{argument}' for argument in arguments)}}};",
        f'        status = onnx_act_launch(module, "{symbol}", {grid}, stream, arguments);',
        "    }",
    ]
