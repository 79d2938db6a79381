"""Finds the first tensor at which a model parts from its original."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onnx_act_kernels.dtypes import FLOAT_TYPES

from ..models.scope import Node, Scope, is_standard
from ..ort.taps import Taps
from .closeness import Expected, Finding
from .precision import Precision, coarsest
from .running import Run

CLEAR_DIFFERENCE = {"float64": 1e-9, "float32": 1e-3, "float16": 5e-2, "bfloat16": 3e-1, "quantised": 1.0}
"""Where an inner tensor counts as diverged. Alone it decides nothing, and only points at the cause of a failure."""


def clear_difference(precisions: Sequence[Precision]) -> float:
    if any(each.quantizes_activations or each.weight_bits for each in precisions):
        return CLEAR_DIFFERENCE["quantised"]
    return CLEAR_DIFFERENCE[coarsest(*(each.float_type for each in precisions))]


def first_divergence(run: Run, original: Run, tolerance: float, least_mean: float = 0) -> tuple[Node, Finding] | None:
    """Among the float tensors that have the same name in both, and whose mean difference reaches `least_mean`.

    The original's wait on disk, not in memory.
    """
    root, original_root = Scope.of(run.model.copy()), Scope.of(original.model.copy())
    names = [
        name
        for name, node in root.producers.items()
        if name in original_root.producers and not is_standard(node, "Constant")
        if root.type(name).dtype in FLOAT_TYPES and original_root.type(name).dtype in FLOAT_TYPES
    ]
    stored: dict[int, list[tuple[Path, np.dtype, tuple]]] = defaultdict(list)
    failures: dict[int, Finding] = {}
    with tempfile.TemporaryDirectory() as folder:

        def store(at: int, arrays: list[np.ndarray]) -> None:
            path = Path(folder, f"{at}-{len(stored[at])}")
            path.write_bytes(arrays[0].tobytes())
            stored[at].append((path, arrays[0].dtype, arrays[0].shape))

        def match(at: int, arrays: list[np.ndarray]) -> None:
            path, dtype, shape = stored[at].pop(0)
            if shape == arrays[0].shape:  # otherwise the name has come to mean another layout, or another tensor
                finding = Expected(names[at], np.fromfile(path, dtype).reshape(shape)).judge(arrays[0], tolerance)
                if not finding.is_close and finding.typical >= least_mean:
                    failures.setdefault(at, finding)

        for scope, listener, how in ((original_root, store, original), (root, match, run)):
            taps = Taps(scope)
            for at, name in enumerate(names):
                taps.add(scope, scope.producers[name], [name], partial(listener, at))
            taps.run(how.feeds, how.provider, how.library)
    if not failures:
        return None
    return root.producers[names[min(failures)]], failures[min(failures)]
