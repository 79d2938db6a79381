"""Runs TVM in a child process, so that its LLVM never meets another one, such as PyTorch's, in the user's."""

import importlib
import os
import pickle
import subprocess
import sys
from typing import Any

from .errors import MissingToolError, OnnxActError


def call(module: str, function: str, jobs: list[tuple]) -> list[Any]:
    """Call a function of this package once per tuple of arguments, side by side."""
    from concurrent.futures import ThreadPoolExecutor

    if getattr(sys, "frozen", False) or "python" not in os.path.basename(sys.executable or "").lower():
        # Starting it would only start the application again.
        raise MissingToolError(f"cannot compile kernels here: {sys.executable} is an application, and not Python")

    def run(arguments: tuple) -> Any:
        # The child must import what this process would, wherever the package came from.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        request = pickle.dumps((module, function, arguments))
        done = subprocess.run([sys.executable, "-Pm", __name__], input=request, capture_output=True, env=environment)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
            raise MissingToolError(f"TVM failed: {cause[-1]}") from RuntimeError("\n".join(cause))
        if isinstance(result := pickle.loads(done.stdout), OnnxActError):
            raise result
        return result

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would spend seconds importing it
    module, function, arguments = pickle.load(sys.stdin.buffer)
    try:
        result = getattr(importlib.import_module(f".{module}", __package__), function)(*arguments)
    except OnnxActError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
