"""Which code each GPU is given, and what happens when its driver refuses it."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import onnx_act as oa
from emulated_gpu import SOURCES, EmulatedDevice, call, plugged_in
from onnx_act.build import cuda_bundle, manifest
from onnx_act.build.bundles import compile_bundle
from onnx_act.cuda import launcher
from onnx_act.definitions.catalogue import entries
from onnx_act_kernels import toolchain
from onnx_act_kernels.cuda import nvrtc
from onnx_act_kernels.cuda.architectures import images_for

(ENTRY,) = entries(["leaky_relu"], ["forward"], ["float32"])


@pytest.fixture(scope="module")
def small(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return compile_bundle("cuda-sm_80,sm_87", folder, activations=["leaky_relu"], dtypes=["float32"]).folder


def run_on(device, folder):
    with plugged_in(device, folder):
        return call(ENTRY, {"x": np.float32([-4, 1])}, {"alpha": 0.5})[0].tolist()


def is_cubin(image):
    return image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("gpu", "available", "expected"),
    [
        (89, [80, 87, 90], [(80, "cubin"), (87, "ptx")]),  # Ada cannot run Orin's cubin
        (87, [80, 86], [(86, "ptx")]),  # nor Orin a desktop's
        (87, [80, 87], [(87, "cubin"), (87, "ptx")]),
        (86, [75, 80, 89], [(80, "cubin"), (80, "ptx")]),
        (103, [100, 101], [(100, "cubin"), (101, "ptx")]),
        (120, [80, 90], [(90, "ptx")]),
        (75, [80, 90], []),
    ],
)
def test_images_are_chosen_by_nvidias_rules(gpu, available, expected):
    assert images_for(gpu, available) == expected


def test_a_refused_cubin_is_followed_by_the_ptx(small, emulator):
    device = EmulatedDevice(emulator, architecture=89, refuses=is_cubin)
    assert run_on(device, small) == [-2, 1]
    assert device.offered_images == [(small / f"onnx_act_sm_{name}").read_bytes() for name in ("80.cubin", "87.ptx")]


@pytest.mark.parametrize(("architecture", "attempts"), [(89, 3), (75, 1)])
def test_the_source_is_compiled_for_a_gpu_that_loads_nothing_in_the_bundle(small, emulator, architecture, attempts):
    shipped = [path.read_bytes() for path in small.iterdir()]
    device = EmulatedDevice(emulator, architecture, refuses=lambda image: image in shipped)
    assert run_on(device, small) == [-2, 1]
    assert len(device.offered_images) == attempts
    source = cuda_bundle.source_of([ENTRY], (small / cuda_bundle.SOURCE).read_text())
    assert device.offered_images[-1] == nvrtc.compile_source(source.encode(), architecture)[0]


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(emulator):
    device = EmulatedDevice(emulator, architecture=990)
    assert run_on(device, None) == [-2, 1]
    assert f".target sm_{max(nvrtc.known_architectures())}".encode() in device.offered_images[0]


def test_an_older_driver_is_named_as_the_cause(small, emulator):
    device = EmulatedDevice(emulator, driver_version=(12, 2), refuses=lambda image: True)
    cause = rf"NVRTC {nvrtc.version()} compiled it, but the driver is for CUDA 12.2.*cuda12 extra.*==12\.2\.\*"
    with pytest.raises(oa.MissingToolError, match=cause):
        run_on(device, small)


def test_a_gpu_that_is_older_than_nvrtc_is_an_obstacle(emulator):
    with plugged_in(EmulatedDevice(emulator, architecture=35), None):
        assert "this GPU is sm_35, but NVRTC" in launcher.obstacle(ENTRY, 0)


def test_a_bundle_with_the_first_launch_convention_opens_and_says_how_to_upgrade(small, emulator, tmp_path):
    shutil.copytree(small, tmp_path, dirs_exist_ok=True)
    document = json.loads((tmp_path / manifest.NAME).read_text())
    document["target"]["launch_convention"] = 1
    (tmp_path / manifest.NAME).write_text(json.dumps(document))
    assert ENTRY in manifest.read(tmp_path).entries
    with pytest.raises(oa.InputError, match="onnx-act compile --target cuda-sm_80,cuda-sm_87"):
        run_on(EmulatedDevice(emulator), tmp_path)


def test_the_cuda12_extra_admits_what_jetpack_6_and_pytorchs_wheels_have():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["optional-dependencies"]["cuda12"])}
    assert all(version in allowed["nvidia-cuda-nvrtc-cu12"] for version in ("12.6.77", "12.8.93", "12.9.86"))
    assert "12.9.4" in allowed["cuda-bindings"]


def test_no_gpu_is_exit_status_3(small):
    command = [sys.executable, "-m", "onnx_act", "validate", small]
    done = subprocess.run(command, capture_output=True, text=True, env=dict(os.environ, CUDA_VISIBLE_DEVICES=""))
    assert done.returncode == 3
    assert "NVIDIA" in done.stderr


def test_the_driver_calls_go_through_the_real_bindings_and_are_checked(emulator, bundle, tmp_path):
    sources = (SOURCES / "fake_driver.c", emulator.with_name("emulator.o"))
    toolchain.zig("cc", "-w", "-shared", "-fPIC", *sources, "-lm", "-o", "libcuda.so.1", cwd=tmp_path)
    code = """if True:
        import sys, numpy as np
        from onnx_act.definitions.catalogue import entries
        from onnx_act.cuda import driver, launcher
        x, (entry,) = np.float32([-4, 1, -2]), entries(["leaky_relu"], ["forward"], ["float32"])
        for stream in (77, 5):
            launcher.prepare(entry, (1, 1, 3), 0).run([x.ctypes.data] * 2, (0.5,), stream)
            device = driver.device(0)
            print(device.name, device.architecture, device.driver_version, x.tolist(), "tvm" in sys.modules)"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "ONNX_ACT_CUDA_BUNDLE": str(bundle)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.stdout == "Emulated 90 (12, 6) [-2.0, 1.0, -1.0] False\n", done.stderr
    assert "cuLaunchKernelEx failed with CUDA_ERROR_INVALID_HANDLE" in done.stderr
