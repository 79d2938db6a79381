"""Runs only where there is a GPU. With ONNX_ACT_CUDA_BUNDLE set, it needs no TVM."""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import onnx_act as oa
from emulated_gpu import TWO_SUMS
from onnx_act.build import manifest
from onnx_act.definitions.catalogue import entries
from onnx_act.validation.accuracy import judge
from onnx_act.validation.bundles import gpu_transfers
from onnx_act.validation.cases import Case, cases, channel_tensors
from onnx_act.validation.suite import check_cases, run_guarded
from onnx_act.validation.verdicts import OUR_BOUNDS
from onnx_act_kernels.dtypes import FLOAT_TYPES

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and PyTorch with CUDA")


def assert_bounds(batch, place, fetch):
    checks = check_cases(
        "gpu", "gpu", lambda given: (run_guarded(case, place, fetch) for case in given), batch, OUR_BOUNDS
    )
    assert [check.describe() for check in checks if check.status != "pass"] == []


def own_entries():
    """A user's own activation must be in the bundle, if there is one."""
    bundle = os.environ.get("ONNX_ACT_CUDA_BUNDLE")
    if not bundle:
        return entries([TWO_SUMS])
    return [entry for entry in manifest.read(bundle).entries if entry.activation.user_graph]


@pytest.mark.parametrize("entry", entries() + own_entries(), ids=lambda entry: entry.name)
def test_the_bounds_on_torch_tensors(entry):
    batch = list(cases(entry, 8192))
    assert_bounds([case for at, case in enumerate(batch) if not case.prefix_of_first or at % 9 == 0], *gpu_transfers())


@pytest.mark.parametrize("entry", entries(dtypes=("float32", "float16", "uint8")), ids=lambda entry: entry.name)
def test_the_bounds_on_cupy_arrays(entry):
    cupy = pytest.importorskip("cupy")
    assert_bounds(list(cases(entry, 8192, lengths=False)), cupy.asarray, cupy.asnumpy)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    "shape",
    [(8, 64, 3136), (70000, 64, 1), (1, 1, 3000001), (64, 512, 49), (3, 5, 70001), (500000, 3, 1), (8, 200704, 1)],
)
def test_large_slope_gradients_are_right_and_repeatable(shape, dtype):
    (entry,) = entries(["prelu"], ["backward"], [dtype])
    tensors = channel_tensors(entry, shape, np.random.default_rng(0))
    runs = [run_guarded(Case(entry, tensors, offset=offset), *gpu_transfers()) for offset in (0, 0, 1)]
    assert judge(entry, tensors, {}, runs[0]).ok
    assert len({outputs[1].tobytes() for outputs in runs}) == 1


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    x = torch.full((2**31 + 2**20 + 6,), -1.0, dtype=torch.float16, device="cuda")
    assert oa.leaky_relu(x, 0.5).aminmax() == (-0.5, -0.5)
    slope = torch.tensor([0.25, 2.0], device="cuda")
    for view, axis in ((x.view(2, -1), 0), (x.view(-1, 2), 1)):
        for channel, y in enumerate(oa.prelu(view, slope, axis).unbind(axis)):
            assert y.aminmax() == (-slope[channel], -slope[channel])
        dx, dslope = oa.prelu_backward(view, view, slope, axis)
        assert dslope.tolist() == [float(np.float32(x.numel() // 2))] * 2
        assert dx[-1, -1] == -2


def test_strided_tensors_and_any_broadcast():
    x = torch.randn(4, 6, 5, 7, device="cuda")
    for view in (x.contiguous(memory_format=torch.channels_last), x[:, :, ::2], x.transpose(0, 3)):
        slope = torch.rand(view.shape[1], 1, view.shape[3], device="cuda")
        expected = oa.reference.prelu_backward(view.cpu().numpy(), view.cpu().numpy(), slope.cpu().numpy())
        for actual, wanted in zip(oa.prelu_backward(view, view, slope), expected, strict=True):
            np.testing.assert_allclose(actual.cpu().numpy(), wanted, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
def test_a_16_bit_slope_gives_what_its_float32_copy_gives(dtype, memory_format):
    x = torch.randn(8, 6, 20, 20, device="cuda").to(getattr(torch, dtype), memory_format=getattr(torch, memory_format))
    slope = torch.rand(6, device="cuda").to(x.dtype)
    wide_dx, wide_dslope = oa.prelu_backward(x, x, slope.float(), axis=1)
    dx, dslope = oa.prelu_backward(x, x, slope, axis=1)
    assert dx.stride() == x.stride()
    assert torch.equal(dx, wide_dx) and torch.equal(dslope, wide_dslope.to(x.dtype))


def test_autograd_notices_a_saved_tensor_that_was_overwritten():
    for _ in range(2):  # the second call takes the short way
        y = torch.randn(10, device="cuda", requires_grad=True).exp()
        oa.elu(y.detach(), out=y.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_large_layers_run_our_kernels_and_train_as_pytorchs_do(compiled):
    from onnx_act import torch as layers

    x = torch.randn(48, 64, 56, 56, device="cuda")
    results = []
    for nn in (torch.nn, layers):
        model = torch.nn.Sequential(nn.PReLU(64, init=0.3), nn.GELU(), nn.ELU(inplace=True), nn.Mish()).cuda()
        y = (torch.compile(model, fullgraph=True) if compiled else model)(x)
        results.append((y, *torch.autograd.grad(y.mean(), model[0].weight)))
    assert compiled or "SavingInput" in y.grad_fn.name()
    torch.testing.assert_close(*results)


def test_runs_on_the_callers_stream_without_waiting():
    x, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    oa.leaky_relu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        y = oa.leaky_relu(x.fill_(-2.0), 0.5)
        assert not stream.query()
    stream.synchronize()
    assert y.aminmax() == (-1, -1)


def test_graph_capture_even_of_the_first_call():
    from onnx_act.cuda import use_bundle

    x, graph = torch.zeros(8, 4, 100, device="cuda"), torch.cuda.CUDAGraph()
    use_bundle(None)
    with torch.cuda.graph(graph):
        y, (_, dslope) = oa.elu(x), oa.prelu_backward(x, x, 0.25)
    x.fill_(-1.0)
    graph.replay()
    torch.testing.assert_close(y, torch.nn.functional.elu(x))
    assert dslope == x.numel()


def test_from_a_fresh_thread():
    x, results = torch.full((100,), -1.0, device="cuda"), []
    thread = threading.Thread(target=lambda: results.append(oa.leaky_relu(x, 2.0, out=x)))
    thread.start()
    thread.join()
    assert results[0].aminmax() == (-2, -2)


def test_tensors_on_different_devices_are_refused():
    with pytest.raises(oa.InputError, match="dy is on cpu"):
        oa.relu_backward(torch.ones(3), torch.ones(3, device="cuda"))


def test_c_launchers(tmp_path):
    bundle, nvcc = os.environ.get("ONNX_ACT_CUDA_BUNDLE"), shutil.which("nvcc")
    if not bundle or not nvcc:
        pytest.skip("needs nvcc and ONNX_ACT_CUDA_BUNDLE")
    program = tmp_path / "launch"
    subprocess.run([nvcc, "-I", bundle, Path(__file__).with_name("launch.c"), "-lcuda", "-o", program], check=True)
    major, minor = torch.cuda.get_device_capability()
    subprocess.run([program, f"{bundle}/onnx_act_sm_{major}{minor}.cubin"], check=True)
