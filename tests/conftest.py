import os
from pathlib import Path

import pytest
from hypothesis import settings

import onnx_act  # noqa: F401  (turns ONNX Runtime's telemetry off before any test imports it)
from onnx_act.build import host
from onnx_act.definitions.catalogue import entries
from onnx_act.ort import savings
from onnx_act_kernels.targets import TARGETS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """All at once, which is far quicker than each at its first call."""
    host.prepare(entries())


@pytest.fixture
def catalogue_kernels_only(monkeypatch):
    """For tests of many random models, which would otherwise compile a kernel for nearly each."""
    monkeypatch.setattr(savings, "MOST_FUSED_KERNELS", 0)


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("ONNX_ACT_TEST_DATA")
    if not folder or not Path(folder, "models").is_dir():
        pytest.skip("set ONNX_ACT_TEST_DATA to a folder with models/ and onnx-opset6-cases/")
    return Path(folder).absolute()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With pytest-xdist, keep each file on one worker, so that its bundles are built once. The CUDA files share one.

    The targets go apart, because with an empty cache each one's C library takes most of a minute to build.
    """
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        named = [target for target in TARGETS if item.path.stem == "test_targets" and target in item.name]
        group = "cuda" if item.path.parent.name == "cuda" and item.path.stem != "test_gpu" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(named[0] if named else group))
