"""A GPU for the tests: a bundle's source, compiled for the CPU, behind the real launcher."""

import ctypes
import re
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from helpers import WHERE_SLOW, defined
from onnx_act.arrays import strides
from onnx_act.arrays.gpu_calls import GpuLibrary
from onnx_act.arrays.numpy_arrays import NumPy
from onnx_act.build import cuda_bundle
from onnx_act.cuda import driver, use_bundle
from onnx_act.definitions.catalogue import entries
from onnx_act.validation.suite import check_cases, run_guarded
from onnx_act.validation.verdicts import OUR_BOUNDS
from onnx_act_kernels import toolchain

SOURCES = Path(__file__).with_name("cuda")
TWO_SUMS = defined("s = Mul(x, b) t = Tanh(s) y = Mul(t, a)", "x a b", name="two_sums")
CHOSEN = [*dict.fromkeys(("leaky_relu", *WHERE_SLOW)), TWO_SUMS]
ENTRIES = entries(CHOSEN)
FLAGS = "-O1 -g0 -w -std=c++17 -fno-exceptions -fno-strict-aliasing -fwrapv -ffp-contract=off -U_FORTIFY_SOURCE -fPIC"
CHECKS = "-fsanitize=alignment,array-bounds -fsanitize-trap=all"


def build_emulator(source, folder):
    (folder / cuda_bundle.SOURCE).write_text(source)
    kernels = re.findall(r"\) (onnx_act_\w+)\((.*?)^}", source, re.M | re.S)
    listed = (f"KERNEL({name}, {str('__syncthreads' in body).lower()})\n" for name, body in kernels)
    (folder / "kernel_list.h").write_text("".join(listed))
    options = [*FLAGS.split(), *CHECKS.split(), "-I.", "-x", "c++"]
    toolchain.zig("cc", *options, "-c", SOURCES / "emulator.cpp", "-o", "emulator.o", cwd=folder)
    toolchain.zig("cc", "-shared", "emulator.o", "-lm", "-o", "libemulator.so", cwd=folder)
    return folder / "libemulator.so"


class EmulatedDevice:
    def __init__(self, library_path, architecture=90, driver_version=(99, 0), refuses=lambda image: False):
        self.architecture, self.driver_version, self.refuses = architecture, driver_version, refuses
        self.library = ctypes.CDLL(str(library_path))
        self.library.emulator_find.restype = ctypes.c_void_p
        self.offered_images, self.context_address = [], None

    def load(self, image):
        self.offered_images.append(image)
        if self.refuses(image):
            raise driver.DriverError("the driver refused it")
        return self.library

    def function(self, module, name):
        return module.emulator_find(name.encode())

    def get_context(self, pointer):
        """Leaves it at `context_address`."""

    def launch_kernel(self, configuration, function, table, extra):
        self.library.emulator_launch(function, configuration._obj.grid[0], configuration._obj.block[0], table)
        return 0


@contextmanager
def plugged_in(device, bundle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "device", lambda ordinal: device)
        use_bundle(bundle)
        try:
            yield device
        finally:
            use_bundle(None)


class EmulatedArrays(NumPy):
    """NumPy's arrays, taken to be on the GPU."""

    def empty(self, shape, dtype, x):
        # NaN shows a partial sum that is read but was never written.
        return np.full(shape, np.nan if np.dtype(dtype).itemsize > 1 else 0, dtype)

    def gpu_of(self, array):
        return 0

    def stream(self, gpu):
        return 0

    def launch(self, entry, inputs, outputs, sizes, params):
        GpuLibrary.launch_on_gpu(self, entry, (*inputs, *outputs), sizes, params)


def call(entry, tensors, params, out=None):
    inputs, values = [tensors[name] for name in entry.inputs], tuple(params[name] for name in entry.params)
    return strides.run(EmulatedArrays(), entry, inputs, values, axis=None, out=out)


def failures_on(library_path, bundle, batch, standard=OUR_BOUNDS):
    def run(given):
        return (run_guarded(case, np.asarray, np.asarray, call) for case in given)

    with plugged_in(EmulatedDevice(library_path), bundle):
        checks = check_cases("cuda", "emulator", run, batch, standard)
    return [check.describe() for check in checks if check.status != "pass"]
