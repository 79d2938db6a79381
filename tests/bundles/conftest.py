from functools import cache

import pytest

from helpers import activations_for
from onnx_act.build.bundles import compile_bundle


@pytest.fixture(scope="session")
def whole_bundle(tmp_path_factory):
    """Every direction and type for a target, built once."""
    return cache(
        lambda target: compile_bundle(target, tmp_path_factory.mktemp(target), activations=activations_for(target))
    )
