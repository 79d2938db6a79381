"""Builds CUDA bundles: source, cubins, PTX and a header of launchers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onnx_act_kernels import cache, worker
from onnx_act_kernels.cuda import geometry, nvrtc
from onnx_act_kernels.dtypes import DTYPES, FLOAT_TYPES
from onnx_act_kernels.errors import InputError, MissingToolError

from ..definitions.catalogue import Entry, entries
from ..validation.accuracy import CONTRACT
from . import host, manifest, signatures

SOURCE = "onnx_act.cu"
LAUNCH_CONVENTION = 1
"""Changes when `geometry` does, since the Python launcher can then no longer drive an earlier bundle's kernels."""
HEADER = """\
/* Launchers for the onnx-act CUDA kernels, for C and C++. Link with -lcuda.
 *
 * Load onnx_act_sm_XX.cubin (or, for a newer GPU, a .ptx) with cuModuleLoad, and pass the module to each launcher.
 * They queue their work on the stream and return the driver's status. All pointers are to device memory.
{conventions}
 * A slope gradient also needs `partials`, device scratch of as many bytes as its _workspace function says.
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
    manifest.write(folder, target, [manifest.describe(entry, CONTRACT) | _geometry(entry) for entry in chosen], tools)


def cached(architecture: int) -> Path:
    """A whole bundle for this GPU, from the cache."""
    settings = (nvrtc.version(), cache.tool_versions("apache-tvm"))
    return host.cached_build(
        f"cuda-sm_{architecture}",
        settings,
        [Path(__file__)],
        lambda folder: build(entries(dtypes=FLOAT_TYPES), [architecture], folder),
    )


def image_for(bundle: manifest.Bundle, architecture: int) -> bytes:
    """A cubin runs on later GPUs of its own generation. The driver compiles PTX for later generations."""
    if bundle.target.get("launch_convention") != LAUNCH_CONVENTION:
        raise InputError(f"{bundle.folder} is not a CUDA bundle that this release can launch")
    usable = [built for built in bundle.target["architectures"] if built <= architecture]
    if not usable:
        raise MissingToolError(f"{bundle.folder} is for {bundle.target['name']}, but this GPU is sm_{architecture}")
    kind = "cubin" if max(usable) // 10 == architecture // 10 else "ptx"
    return (bundle.folder / f"onnx_act_sm_{max(usable)}.{kind}").read_bytes()


def _geometry(entry: Entry) -> dict[str, Any]:
    """Sizes and grids are C expressions over the launcher's sizes."""
    launches, partials = geometry.symbolic_plan(entry.inputs, DTYPES[entry.dtype].size)
    described = [
        {
            "symbol": geometry.symbol(entry.name, launch.layout),
            "arguments": [*geometry.pointers(launch.layout, entry.inputs), *launch.sizes, *entry.params],
            "sizes": launch.sizes,
            "blocks": launch.blocks,
            "threads": launch.threads,
        }
        for launch in launches
    ]
    return {"launches": described, "partial_sums": partials}


def _launcher(entry: Entry) -> str:
    plan, name = _geometry(entry), f"onnx_act_cuda_{entry.name}"
    declared = [str(argument).replace("size_t", "int64_t") for argument in signatures.arguments(entry)]
    declared = ["CUmodule module", *declared, *["void *partials"] * entry.reduces, "CUstream stream"]
    lines = [signatures.comment(entry, entry.bound()), f"static inline CUresult {name}({', '.join(declared)}) {{"]
    lines.append("    CUresult status = CUDA_SUCCESS;")
    for launch in plan["launches"]:
        places = {"out": entry.outputs[0]} | {size: f"sizes[{at}]" for at, size in enumerate(launch["sizes"])}
        grid = f"{launch['blocks']}, {launch['threads']}"
        lines += [
            "    if (!status) {",
            f"        int64_t sizes[] = {{{', '.join(launch['sizes'].values())}}};",
            f"        void *arguments[] = {{{', '.join('&' + places.get(a, a) for a in launch['arguments'])}}};",
            f'        status = onnx_act_launch(module, "{launch["symbol"]}", {grid}, stream, arguments);',
            "    }",
        ]
    lines += ["    return status;", "}", ""]
    if entry.reduces:
        lines.append(f"static inline size_t {name}_workspace(int64_t outer, int64_t channels, int64_t inner) {{")
        lines += [f"    return sizeof(double) * (size_t){plan['partial_sums']};", "}", ""]
    return "\n".join(lines)
