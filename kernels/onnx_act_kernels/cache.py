"""The per-user cache of built folders."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .errors import MissingToolError
from .files import sha256, staged

CHECKSUMS = "checksums.json"


def root() -> Path:
    if chosen := os.environ.get("ONNX_ACT_CACHE_DIR"):
        return Path(chosen).absolute()
    import platformdirs

    return platformdirs.user_cache_path("onnx-act")


def tool_versions(*distributions: str) -> dict[str, str]:
    try:
        return {name: version(name) for name in distributions}
    except PackageNotFoundError as error:
        raise MissingToolError(f"{error.name} is not installed, and is needed to build kernels") from error


def key(settings: object, sources: Iterable[Path]) -> str:
    """A digest of the settings, the given sources and this package."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in (*sources, *sorted(Path(__file__).parent.rglob("*"))):
        if path.suffix in (".py", ".c", ".h"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def folder(name: str, build: Callable[[Path], None]) -> Path:
    """The cached folder of that name. `build` fills a fresh one if it is missing or damaged."""
    entry = root() / name
    if _is_whole(entry):
        return entry
    from filelock import FileLock

    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(root() / f"{name}.lock").acquire()  # the system releases it if its holder is killed
    except OSError as error:
        raise MissingToolError(f"cannot use the cache {root()}: {error.strerror}; set ONNX_ACT_CACHE_DIR") from error
    with lock:
        if not _is_whole(entry):
            with staged(entry) as fresh:
                fresh.mkdir()
                build(fresh)
                (fresh / CHECKSUMS).write_text(json.dumps(_checksums(fresh)))
    return entry


def _checksums(entry: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in entry.iterdir() if path.name != CHECKSUMS}


def _is_whole(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / CHECKSUMS).read_bytes()) == _checksums(entry))
    except (OSError, ValueError):
        return False
