"""Builds CUDA bundles: source, cubins, PTX and a header of launchers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onnx_act_kernels import cache, worker
from onnx_act_kernels.cuda import geometry, nvrtc
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError, MissingToolError
from onnx_act_kernels.kernel import c_name

from ..definitions.activation import Entry
from . import cached, manifest, signatures

SOURCE = "onnx_act.cu"
LAUNCH_CONVENTION = 1
"""Changes when `geometry` does, since the Python launcher can then no longer drive an earlier bundle's kernels."""
HEADER = """\
/* Launchers for the onnx-act CUDA kernels, for C and C++. Link with -lcuda.
 *
 * Load onnx_act_sm_XX.cubin (or, for a newer GPU, a .ptx) with cuModuleLoad, and pass the module to each launcher.
 * They queue their work on the stream and return the driver's status. All pointers are to device memory.
{conventions}
 * A broadcast input's gradient needs `partials`: device scratch of as many bytes as its _workspace function says.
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


def build(chosen: list[Entry], architectures: list[int], folder: Path) -> None:
    from ..definitions import formulas

    nvrtc.check_architectures(architectures)
    tools = cache.tool_versions("apache-tvm") | {"nvrtc": nvrtc.version()}
    worker.call("cuda.codegen", "write_source", [([formulas.kernel(entry) for entry in chosen], folder / SOURCE)])
    source = (folder / SOURCE).read_bytes()
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(lambda architecture: nvrtc.compile_source(source, architecture), architectures)
        for architecture, (cubin, ptx) in zip(architectures, compiled, strict=True):
            (folder / f"onnx_act_sm_{architecture}.cubin").write_bytes(cubin)
            (folder / f"onnx_act_sm_{architecture}.ptx").write_bytes(ptx)
    header = HEADER.format(conventions=signatures.CONVENTIONS, launchers="\n".join(map(_launcher, chosen)))
    (folder / "onnx_act_cuda.h").write_text(header)
    name = ",".join(f"cuda-sm_{architecture}" for architecture in architectures)
    target = {"name": name, "architectures": architectures, "launch_convention": LAUNCH_CONVENTION}
    manifest.write(folder, target, {entry: _geometry(entry) for entry in chosen}, tools)


def for_one_kernel(entry: Entry, architecture: int) -> Path:
    """A bundle with just this entry, from the cache."""

    def announce_and_build(folder: Path) -> None:
        cached.announce([entry], f"sm_{architecture}")
        build([entry], [architecture], folder)

    label = f"{entry.kernel_name}-cuda-sm_{architecture}"
    return cached.folder(label, nvrtc.version(), [Path(__file__)], announce_and_build)


def image_for(bundle: manifest.Bundle, architecture: int) -> bytes:
    """A cubin runs on later GPUs of its own generation. The driver compiles PTX for later generations."""
    if bundle.target.get("launch_convention") != LAUNCH_CONVENTION:
        raise InputError(f"{bundle.folder} is not a CUDA bundle that this release can launch")
    usable = [built for built in bundle.target["architectures"] if built <= architecture]
    if not usable:
        raise MissingToolError(f"{bundle.folder} is for {bundle.target['name']}, but this GPU is sm_{architecture}")
    kind = "cubin" if max(usable) // 10 == architecture // 10 else "ptx"
    return (bundle.folder / f"onnx_act_sm_{max(usable)}.{kind}").read_bytes()


def _plan(entry: Entry) -> tuple[list[geometry.Launch], geometry.Size]:
    return geometry.symbolic_plan(entry.signature, DTYPES[entry.dtype].size)


def _geometry(entry: Entry) -> dict[str, Any]:
    """Sizes and grids are C expressions over the launcher's sizes."""
    launches, partials = _plan(entry)
    described = [
        {
            "symbol": geometry.symbol(entry.kernel_name, launch.layout),
            "arguments": [*geometry.pointers(launch.layout, entry.signature), *launch.sizes, *entry.params],
            "sizes": {name: str(size) for name, size in launch.sizes.items()},
            "blocks": str(launch.blocks),
            "threads": launch.threads,
        }
        for launch in launches
    ]
    return {"launches": described, "partial_sums": str(partials) if partials else 0}


def _launcher(entry: Entry) -> str:
    (launches, partials), name = _plan(entry), f"onnx_act_cuda_{entry.name}"
    declared = ["CUmodule module", *map(str, signatures.arguments(entry, size_type="int64_t"))]
    if partials:
        declared.append(f"void *{c_name(geometry.PARTIALS)}")
    lines = [signatures.comment(entry), f"static inline CUresult {name}({', '.join(declared)}, CUstream stream) {{"]
    lines.append("    CUresult status = CUDA_SUCCESS;")
    for launch in launches:
        arguments = list(map(c_name, geometry.pointers(launch.layout, entry.signature)))
        arguments += [*(f"sizes[{at}]" for at in range(len(launch.sizes))), *map(c_name, entry.params)]
        symbol, grid = geometry.symbol(entry.kernel_name, launch.layout), f"{launch.blocks}, {launch.threads}"
        lines += [
            "    if (!status) {",
            f"        int64_t sizes[] = {{{', '.join(map(str, launch.sizes.values()))}}};",
            f"        void *arguments[] = {{{', '.join(f'&{argument}' for argument in arguments)}}};",
            f'        status = onnx_act_launch(module, "{symbol}", {grid}, stream, arguments);',
            "    }",
        ]
    lines += ["    return status;", "}", ""]
    if partials:
        lines.append(f"static inline size_t {name}_workspace(int64_t outer, int64_t channels, int64_t inner) {{")
        lines += [f"    return sizeof(double) * (size_t){partials};", "}", ""]
    return "\n".join(lines)
