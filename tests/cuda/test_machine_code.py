"""The kernels are compiled for each architecture, and their machine code is read."""

import importlib.metadata
import json
import re
import subprocess

import pytest

import onnx_act as oa
from emulated_gpu import ENTRIES
from helpers import EVERY_TARGET, EVERYTHING, ONE_OF_EACH_KIND
from onnx_act.build import cuda_bundle, manifest
from onnx_act.build.bundles import compile_bundle
from onnx_act.definitions.catalogue import entries
from onnx_act_kernels.cuda import geometry, nvrtc
from onnx_act_kernels.dtypes import DTYPES
from onnx_act_kernels.kernel import c_name

QUICK_INSTRUCTIONS = r"MUFU\.(EX2|LG2|SIN|COS|TANH)"
if EVERY_TARGET:
    ON_OTHER_GPUS = ENTRIES
elif EVERYTHING:
    ON_OTHER_GPUS = entries([*ONE_OF_EACH_KIND, "snake"], dtypes=["bfloat16", "int8"])
else:
    ON_OTHER_GPUS = entries(["prelu", "gelu"], dtypes=["bfloat16"])


def launches(chosen):
    for entry in chosen:
        for launch in geometry.symbolic_plan(entry.signature, DTYPES[entry.dtype]).launches:
            yield geometry.symbol(entry.kernel_name, launch.layout), entry, launch


def cuobjdump(cubin, option):
    try:
        files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm")
    tool = next(file.locate() for file in files if file.name == "cuobjdump")
    command = [tool, option, cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": str(tool.parent)}).stdout


def disassembled(cubin):
    return dict(part.split("\n", 1) for part in cuobjdump(cubin, "-sass").split("Function : ")[1:])


def check_machine_code(cubin, chosen):
    code = disassembled(cubin)
    assert code.keys() == {symbol for symbol, _, _ in launches(chosen)}
    assert [symbol for symbol, text in code.items() if re.search(r"\b(STL|LDL)\b", text)] == []
    for symbol, entry, launch in launches(chosen):
        text, dtype = code[symbol], DTYPES[entry.dtype]
        if dtype.size != 2:
            assert not re.search(QUICK_INSTRUCTIONS, text), symbol
        if launch.layout != "finish":
            vectors = geometry.vectors_per_pass(launch.layout, entry.signature, dtype)
            assert min(text.count("LDG.E.128"), text.count("STG.E.128")) >= vectors, symbol


def test_the_bundle_has_128_bit_accesses_and_no_spills(bundle):
    check_machine_code(bundle / "onnx_act_sm_90.cubin", ENTRIES)


@pytest.mark.parametrize("architecture", [75, 80, 87, 89])
def test_so_has_the_code_for_other_gpus(bundle, architecture, tmp_path):
    source = cuda_bundle.source_of(ON_OTHER_GPUS, (bundle / cuda_bundle.SOURCE).read_text())
    cubin, _ = nvrtc.compile_source(source.encode(), architecture)
    (tmp_path / "cubin").write_bytes(cubin)
    check_machine_code(tmp_path / "cubin", ON_OTHER_GPUS)


def test_only_16_bit_kernels_flush_subnormals(bundle):
    kernels = (bundle / "onnx_act_sm_90.ptx").read_text().split(".entry ")[1:]
    flushing = [kernel.partition("(")[0] for kernel in kernels if ".ftz" in kernel]
    assert flushing and [name for name in flushing if not re.search("_(f16|bf16)_", name)] == []


def test_the_arguments_have_the_sizes_that_the_launcher_gives_them(bundle):
    listing = cuobjdump(bundle / "onnx_act_sm_90.cubin", "-elf") + "."
    sections = dict(re.findall(r"^\.nv\.info\.(\w+)\n(.*?)(?=^\.)", listing, re.M | re.S))
    for symbol, entry, launch in launches(ENTRIES):
        found = re.findall(r"Ordinal\s*:\s*(\w+)\s+Offset\s*:\s*\w+\s+Size\s*:\s*(\w+)", sections[symbol])
        sizes = [8] * (len(geometry.pointers(launch.layout, entry.signature)) + len(launch.sizes))
        sizes += [DTYPES[entry.computing].size] * len(entry.params)
        assert sorted((int(at, 16), int(size, 16)) for at, size in found) == list(enumerate(sizes)), symbol


def test_the_manifest_gives_each_kernels_argument_order_and_the_compilers_version(bundle):
    source, document = (bundle / cuda_bundle.SOURCE).read_text(), json.loads((bundle / manifest.NAME).read_text())
    headings = re.findall(r"\((\d+)(?:, \d+)?\) (onnx_act_\w+)\((.*?)\)", source)
    declared = {symbol: (int(threads), re.findall(r"(\w+)(?:,|$)", names)) for threads, symbol, names in headings}
    described = {
        launch["symbol"]: (
            launch["threads"],
            [name if name in launch["sizes"] else c_name(name) for name in launch["arguments"]],
        )
        for kernel in document["kernels"]
        for launch in kernel["launches"]
    }
    assert described == declared
    assert document["tools"]["nvrtc"] == nvrtc.version()


def test_the_oldest_and_newest_architectures_of_nvrtc_compile_and_no_others(bundle, tmp_path):
    known = nvrtc.known_architectures()
    target = f"cuda-sm_{min(known)},sm_{max(known)}"
    built = compile_bundle(target, tmp_path, activations=["silu"], dtypes=["float16", "bfloat16"])
    assert built.target["architectures"] == [min(known), max(known)]
    with pytest.raises(oa.InputError, match=r"unknown target cuda-sm_35; NVRTC .* has .*sm_75"):
        compile_bundle("cuda-sm_35", tmp_path)
