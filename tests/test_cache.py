import os
import subprocess
import sys
from dataclasses import replace

import pytest

import onnx_act as oa
from onnx_act_kernels import cache, files
from onnx_act_kernels.targets import TARGETS

BUILDER = """
import os, sys, time
from onnx_act_kernels import cache
def build(folder):
    print("building", flush=True)
    (folder / "part").write_text("whole")
    time.sleep(float(sys.argv[1]))
print((cache.folder("entry", build) / "part").read_text())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(cache.root() / "zig"))
    monkeypatch.setenv("ONNX_ACT_CACHE_DIR", str(tmp_path / "cäche dir"))
    return tmp_path / "cäche dir"


def start(code, *arguments, **options):
    return subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True, **options)


def test_processes_that_start_together_build_once(empty_cache):
    outputs = [process.communicate()[0] for process in [start(BUILDER, "1") for _ in range(3)]]
    assert sorted(outputs) == ["building\nwhole\n", "whole\n", "whole\n"]


def test_a_killed_build_leaves_nothing_that_is_used(empty_cache):
    with start(BUILDER, "60") as process:
        process.stdout.readline()
        process.kill()
    assert start(BUILDER, "0").communicate()[0] == "building\nwhole\n"


@pytest.mark.parametrize("victim", ["part", cache.CHECKSUMS])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text("who")])
def test_a_damaged_entry_is_rebuilt(empty_cache, victim, damage):
    def build(folder):
        (folder / "part").write_text("whole")

    damage(cache.folder("entry", build) / victim)
    assert (cache.folder("entry", build) / "part").read_text() == "whole"
    cache.folder("entry", lambda folder: pytest.fail("built again"))


def test_the_key_follows_features_and_sources(tmp_path):
    source, target = tmp_path / "graphs.py", TARGETS["x86-64-v3"]
    source.write_text("a")
    keys = {cache.key(target, [source]), cache.key(replace(target, features=("avx2",)), [source])}
    source.write_text("b")
    assert len(keys | {cache.key(target, [source])}) == 3


def test_an_unusable_cache_names_the_way_out(empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(oa.MissingToolError, match="set ONNX_ACT_CACHE_DIR"):
        cache.folder("entry", print)


def test_first_use_needs_no_compiler_and_later_use_loads_nothing_heavy(empty_cache):
    code = "import sys, onnx_act as oa; print(oa.elu([-1e-8]), {'tvm', 'onnx', 'onnxruntime'} & sys.modules.keys())"
    settings = {"stderr": subprocess.PIPE, "env": os.environ | {"PATH": ""}}
    assert "compiling elu_f64 for" in start(code, **settings).communicate()[1]
    assert start(code, **settings).communicate() == ("[-9.99999995e-09] set()\n", "")


def test_telemetry_is_off_before_onnx_runtime_loads():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import os, sys, onnx_act; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert start(code, env=environment).communicate()[0] == "1 False\n"


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    files.write(path := tmp_path / "report.json", "earlier")
    with pytest.raises(oa.InputError, match="No space left"), files.staged(path) as scratch:
        scratch.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(item.name, item.read_text()) for item in tmp_path.iterdir()] == [("report.json", "earlier")]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_or_device_is_never_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(oa.InputError, match="not a regular file"):
        files.write(pipe, "report")
    assert pipe.is_fifo()
