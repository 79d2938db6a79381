"""Measure what using the package costs: start-up, validation time and memory, and memory over many runs. Linux only."""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import onnx_act as oa
from onnx_act.validation.inputs import feeds_for
from onnx_act.validation.running import open_runnable

REPORT_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
VALIDATE = "import sys, onnx_act.cli; onnx_act.cli.main(['validate', sys.argv[1]])"
RUN_ONCE = """import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
shapes = {value.name: [d if isinstance(d, int) else 1 for d in value.shape] for value in session.get_inputs()}
session.run(None, {name: numpy.ones(shape, "f4") for name, shape in shapes.items()})"""


def megabytes(status: str, field: str) -> float:
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def compare(title: str, programs: dict[str, tuple[str, object]]) -> None:
    """Fresh processes, in turn. The last is given over the first."""
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    peaks = {}
    for _ in range(7):
        for name, (code, argument) in programs.items():
            start = time.perf_counter()
            output = subprocess.check_output([sys.executable, "-c", REPORT_PEAK + code, str(argument)], text=True)
            seconds[name].append(time.perf_counter() - start)
            peaks[name] = megabytes(output, "VmHWM")
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    first, *_, last = medians.values()
    print(
        f"{title}: {last / first:.1f}×;",
        "; ".join(f"{name} {medians[name]:.2f} s, {peaks[name]:.0f} MB" for name in programs),
    )


def chain(length: int, path: Path) -> Path:
    """Each activation's output is 1 MB."""
    nodes = " ".join(f"n{at} = Neg(v{at}) v{at + 1} = Elu(n{at})" for at in range(length))
    header = (
        f'<ir_version: 8, opset_import: ["": 17]> chain (float[1, 64, 64, 64] v0) => (float[1, 64, 64, 64] v{length})'
    )
    onnx.save(onnx.parser.parse_model(f"{header} {{ {nodes} }}"), path)
    return path


def memory_over_runs(path: str) -> None:
    sessions, feed = [oa.InferenceSession(path) for _ in range(4)], feeds_for(open_runnable(path))[0]
    sizes = []
    with ThreadPoolExecutor(len(sessions)) as pool:
        for _ in range(5):
            assert all(
                pool.map(
                    lambda session: all(np.isfinite(session.run(None, feed)[0]).all() for _ in range(500)), sessions
                )
            )
            sizes.append(f"{megabytes(Path('/proc/self/status').read_text(), 'VmRSS'):.1f}")
    print("MB after each 2,000 runs of four concurrent sessions:", ", ".join(sizes))


if __name__ == "__main__":
    (model,) = sys.argv[1:] or sys.exit(f"{__doc__}\nArgument: a float32 MODEL")
    first_call = "import onnx_act, numpy; onnx_act.elu(numpy.ones(3, 'f4'))"
    compare("start-up", {"import numpy": ("import numpy", ""), "import and first call": (first_call, "")})
    compare("validation", {"load and run once": (RUN_ONCE, model), "validate": (VALIDATE, model)})
    with tempfile.TemporaryDirectory() as folder:
        compare("scaling", {f"{n} activations": (VALIDATE, chain(n, Path(folder, f"{n}.onnx"))) for n in (50, 500)})
    memory_over_runs(model)
