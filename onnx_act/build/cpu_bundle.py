"""Builds CPU bundles: a header, libraries, a CMake package and the custom-op library."""

import tempfile
from dataclasses import asdict, fields, replace
from pathlib import Path

from onnx_act_kernels import cache, toolchain
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.kernel import c_name
from onnx_act_kernels.targets import Target

from ..definitions.activation import Entry
from . import cached, manifest, operators, signatures

ARCHIVE = "libonnx_act.a"
HEADER = """\
/* onnx-act kernels for {target}. They are thread-safe, run on the calling thread, and allocate nothing.
 *
{conventions}
 * manifest.json has the error bounds at other parameters.
 */
#ifndef ONNX_ACT_H
#define ONNX_ACT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Nonzero if this processor can run the kernels. They need: {features}. */
int onnx_act_cpu_supported(void);

{prototypes}
#ifdef __cplusplus
}}
#endif

#endif
"""
CMAKE_LIBRARY = """\
if(NOT TARGET onnx_act::{name})
  add_library(onnx_act::{name} {kind} IMPORTED)
  set_target_properties(onnx_act::{name} PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/{file}"
    IMPORTED_IMPLIB "${{CMAKE_CURRENT_LIST_DIR}}/{file_to_link}"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
endif()
"""


def build(chosen: list[Entry], target: Target, folder: Path) -> None:
    tools = cache.tool_versions("apache-tvm", "ziglang")
    prototypes = "\n".join(f"{signatures.comment(entry)}\n{signatures.prototype(entry)};\n" for entry in chosen)
    names = {"target": target.name, "features": " ".join(target.features), "conventions": signatures.CONVENTIONS}
    (folder / "onnx_act.h").write_text(HEADER.format(prototypes=prototypes, **names))
    cmake = CMAKE_LIBRARY.format(name="onnx_act", kind="STATIC", file=ARCHIVE, file_to_link=ARCHIVE)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        kernels = cached.kernels(chosen, target, compiler=tools["apache-tvm"])
        operator_inputs = operators.link_inputs(kernels, target, work)
        objects = _compile_wrappers(chosen, target, work)
        objects += [path for kernel in kernels.values() for path in kernel.objects]
        toolchain.archive(target, folder / ARCHIVE, objects, work)
        if target.system != "wasm":
            shared = target.shared_name("onnx_act")
            toolchain.link_shared(target, folder / shared, objects, work)
            toolchain.link_shared(target, folder / target.shared_name(operators.STEM), operator_inputs, work)
            to_link = "onnx_act.lib" if target.system == "windows" else shared
            cmake += CMAKE_LIBRARY.format(name="shared", kind="SHARED", file=shared, file_to_link=to_link)
    (folder / "onnx_actConfig.cmake").write_text(cmake)
    recorded = {name: value for name, value in asdict(target).items() if name != "byte_shuffle"}
    manifest.write(folder, recorded, {entry: {} for entry in chosen}, tools)


def target_of(bundle: manifest.Bundle) -> Target:
    try:
        recorded = {field.name: bundle.target[field.name] for field in fields(Target) if field.name in bundle.target}
        return replace(Target(**recorded), features=tuple(recorded["features"]))
    except (KeyError, TypeError) as error:
        raise InputError(f"the bundle {bundle.folder} is damaged: its manifest's target is incomplete") from error


def _compile_wrappers(chosen: list[Entry], target: Target, work: Path) -> list[Path]:
    """One object per function, so that a program links only what it calls."""
    query = '#include "cpu_features.h"\nOA_PUBLIC int onnx_act_cpu_supported(void) { return oa_cpu_supported(); }'
    sources = {"cpu_supported": query} | {f"call_{entry.name}": _wrapper(entry) for entry in chosen}
    for name, source in sources.items():
        (work / f"{name}.c").write_text(f'#include "kernels.h"\n{source}\n')
    toolchain.compile_freestanding(target, list(sources), work)
    return [work / f"{name}.o" for name in sources]


def _wrapper(entry: Entry) -> str:
    arrays = [f"job.inputs[{at}] = (const char *){c_name(name)};" for at, name in enumerate(entry.inputs)]
    arrays += [f"job.outputs[{at}] = (char *){c_name(name)};" for at, name in enumerate(entry.outputs)]
    # The narrowest way in, so that the object holds only the glue that this kernel needs.
    if entry.signature.summed_outputs:
        run = "oa_run_alone(&job)"
    else:
        run = "oa_run_channels(&job, OA_NO_SUMS)" if entry.signature.broadcasts else "oa_run_flat(&job)"
    return f"""OA_PUBLIC {signatures.prototype(entry)} {{
        const double scalars[] = {{{", ".join((*map(c_name, entry.params), "0"))}}};
        oa_job job;
        job.kernel = &oa_{entry.kernel_name}, job.scalars = scalars;
        {" ".join(arrays)}
        oa_set_sizes(&job, {"outer, channels, inner" if entry.signature.broadcasts else "1, 1, n"});
        {run};
    }}"""
