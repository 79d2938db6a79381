"""Holds a bundle's real machine code to the reference."""

import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnx_act_kernels.errors import MissingToolError

from ..build import cpu_bundle, manifest
from ..cuda import driver, use_bundle
from ..progress import track
from . import checker
from .cases import cases
from .report import Check
from .suite import Runner, check_cases, run_guarded
from .verdicts import OUR_BOUNDS, Standard


def check_bundle(folder: Path, max_ulp: float | None, seed: int, runner: str | None = None) -> Iterator[Check]:
    bundle = manifest.read(folder)

    def check(name: str, run: Runner, standard: Standard) -> Iterator[Check]:
        for entry in track(bundle.entries, f"{bundle.target['name']} ({name})"):
            yield from check_cases(str(folder), name, run, list(cases(entry, seed=seed)), standard.held_to(max_ulp))

    if not bundle.is_cuda:
        with checker.runner(bundle, runner) as (name, run):
            yield from check(name, run, Standard.of_target(cpu_bundle.target_of(bundle)))
        return
    card, (place, fetch) = driver.device(0).name, gpu_transfers()
    use_bundle(folder)
    try:
        yield from check(card, lambda batch: (run_guarded(case, place, fetch) for case in batch), OUR_BOUNDS)
    finally:
        use_bundle(None)


def gpu_transfers() -> tuple[Callable[[np.ndarray], Any], Callable[[Any], np.ndarray]]:
    """To the GPU and back, with whichever array library is installed."""
    if importlib.util.find_spec("torch"):
        import torch

        from ..arrays.torch_tensors import from_numpy, to_numpy

        if torch.cuda.is_available():
            return lambda array: from_numpy(array).cuda(), to_numpy
    if importlib.util.find_spec("cupy"):
        import cupy

        return cupy.asarray, cupy.asnumpy
    raise MissingToolError("validating on a GPU needs CuPy, or PyTorch with CUDA")
