import sys

import pytest

from onnx_act.build import cuda_bundle
from onnx_act.build.bundles import compile_bundle


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """These tests need no CPU kernels, and a machine with a GPU may lack TVM to compile them."""


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    from emulated_gpu import CHOSEN

    pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda extra")
    return compile_bundle("cuda-sm_90", tmp_path_factory.mktemp("cuda"), activations=CHOSEN).folder


@pytest.fixture(scope="session")
def emulator(bundle, tmp_path_factory):
    from emulated_gpu import build_emulator

    if sys.platform != "linux":
        pytest.skip("the emulator is for Linux")
    return build_emulator((bundle / cuda_bundle.SOURCE).read_text(), tmp_path_factory.mktemp("emulator"))
