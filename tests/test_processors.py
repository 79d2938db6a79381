import os

import pytest

from onnx_act_kernels import processors

VERSION_1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "25000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/app\n", {"pod/cpu.max": "250000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 3),
        ("5:memory:/\n4:cpu,cpuacct:/docker/1f\n", VERSION_1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("4:cpu,cpuacct:/\n", VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 16),
        (None, {}, 16),
    ],
)
def test_a_containers_quota_limits_the_threads(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setattr(processors, "CGROUPS", tmp_path)
    monkeypatch.setattr(processors, "MEMBERSHIP", tmp_path / "membership")
    if membership:
        processors.MEMBERSHIP.write_text(membership)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert processors.usable() == expected
