"""From a target's name and options to a bundle on disk."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx_act_kernels import targets, worker
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.errors import InputError
from onnx_act_kernels.targets import TARGETS, Target

from ..definitions.activation import DIRECTIONS
from ..definitions.catalogue import ACTIVATIONS, Named, entries
from . import cpu_bundle, cuda_bundle, manifest, tvm_targets

SYSTEMS = ("linux", "macos", "windows")


def compile_bundle(
    target: str,
    destination: str | os.PathLike,
    *,
    activations: Sequence[Named] = (),
    dtypes: Sequence[str] = (),
    directions: Sequence[str] = (),
    cpu: str | None = None,
    system: str | None = None,
    native_float16: bool = False,
) -> manifest.Bundle:
    """Build a bundle in a scratch folder, then move it into `destination`. An empty choice means all."""
    is_cuda = re.fullmatch(r"cuda-sm_\d{1,4}(,(cuda-)?sm_\d{1,4})*", target)
    available = tuple(DTYPES)
    if unknown := set(dtypes) - set(available):
        raise InputError(f"{target} has no {min(unknown)} kernels; choose from {', '.join(available)}")
    in_order = [direction for direction in DIRECTIONS if direction in (directions or DIRECTIONS)]
    chosen = entries(
        activations or ACTIVATIONS, in_order, [name for name in available if name in (dtypes or available)]
    )
    if repeated := [name for name, count in Counter(entry.name for entry in chosen).items() if count > 1]:
        raise InputError(f"two of the activations would both be the function onnx_act_{repeated[0]}; rename one")
    if not chosen:
        raise InputError("these choices leave no kernels: the integer types have no backward pass")
    if is_cuda and (cpu or system or native_float16):
        raise InputError("the processor, system and float16 options are for CPU targets")
    manifest.replaced_files(Path(destination))
    with tempfile.TemporaryDirectory() as scratch:
        if is_cuda:
            cuda_bundle.build(chosen, sorted({int(number) for number in re.findall(r"\d+", target)}), Path(scratch))
        else:
            cpu_bundle.build(chosen, resolve(target, cpu, system, native_float16), Path(scratch))
        manifest.install(Path(scratch), Path(destination))
    return manifest.read(destination)


def resolve(name: str, cpu: str | None = None, system: str | None = None, native_float16: bool = False) -> Target:
    extra: tuple[str, ...] = ()
    if name.lstrip().startswith(("{", "llvm")):
        target, raw_cpu, extra = tvm_targets.parse(name, system)
        cpu = cpu or raw_cpu
    elif name == "host" or name in TARGETS:
        target = TARGETS.get(name) or targets.host()
    else:
        raise InputError(f"unknown target {name!r}; choose from host, {', '.join(TARGETS)}, or cuda-sm_80 and its like")
    target = replace(target, system=system or target.system)
    possible = {"x86_64": SYSTEMS, "aarch64": SYSTEMS, "wasm32": ("wasm",)}.get(target.arch, ("linux",))
    if target.system not in possible:
        raise InputError(f"{target.name} can be built for {', '.join(possible)}, but not for {target.system}")
    if native_float16 and target.arch != "aarch64":
        raise InputError(f"native float16 is an option of aarch64, not of {target.name}")
    if native_float16:
        extra += ("fullfp16",)
    if not cpu and not extra:
        return target
    # A named processor may have more than the row, and LLVM would use it: so take the widest row that it has.
    (present,) = worker.call(
        "cpu.codegen", "implied_features", [(replace(target, cpu=cpu or target.cpu, features=extra),)]
    )
    wider = [row for row in TARGETS.values() if row.arch == target.arch and present >= set(row.features)]
    if target.arch == "x86_64" and not (wider and present >= set(target.features)):
        raise InputError(f"{cpu} lacks {' '.join(sorted(set(target.features) - present))}, which {target.name} needs")
    row = wider[-1] if wider else target
    features = tuple(dict.fromkeys((*row.features, *extra)))
    return replace(row, system=target.system, cpu=cpu or row.cpu, features=features)
