"""Which GPUs and tensors the PyTorch layers leave to PyTorch. The tensors only claim to be on a GPU."""

import pytest

from emulated_gpu import EmulatedDevice, plugged_in

torch = pytest.importorskip("torch")
from onnx_act.torch import calls, functional, gpus, kernels  # noqa: E402

LARGE = gpus.FEWEST_ELEMENTS


@pytest.fixture
def reaches_our_kernel(monkeypatch):
    """Runs a layer's function, and tells who served it."""
    served = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: True), raising=False)
    monkeypatch.setattr(kernels, "run", lambda settings, tensors, in_place: served.append(settings) or tensors)
    monkeypatch.setattr(calls.stock, "apply", lambda settings, tensors, in_place: tensors[0])

    def run(function, size, *others):
        served.clear()
        function(torch.empty(1).expand(size), *others)
        return bool(served)

    return run


def test_small_tensors_go_to_pytorch_unless_it_needs_many_launches(reaches_our_kernel, emulator):
    with plugged_in(EmulatedDevice(emulator), None):
        assert reaches_our_kernel(functional.elu, LARGE)
        assert not reaches_our_kernel(functional.elu, LARGE - 1)
        assert reaches_our_kernel(functional.snake, 1, torch.ones(1))


def test_a_gpu_that_we_cannot_serve_goes_to_pytorch_with_the_reason(reaches_our_kernel, emulator):
    with plugged_in(EmulatedDevice(emulator, architecture=35), None), pytest.warns(match="this GPU is sm_35"):
        assert not reaches_our_kernel(functional.elu, LARGE)


def test_rocm_goes_to_pytorch(reaches_our_kernel, emulator, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with plugged_in(EmulatedDevice(emulator), None):
        assert not reaches_our_kernel(functional.elu, LARGE)
