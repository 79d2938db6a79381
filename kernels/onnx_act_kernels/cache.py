"""The per-user cache of built folders."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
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
    from importlib.metadata import PackageNotFoundError, version

    try:
        return {name: version(name) for name in distributions}
    except PackageNotFoundError as error:
        raise MissingToolError(f"{error.name} is not installed, and is needed to build kernels") from error


def key(settings: object, sources: Iterable[Path] = ()) -> str:
    """A digest of the settings, the given sources and this package."""
    digest = hashlib.sha256(repr(settings).encode() + _own_digest())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def folder(name: str, build: Callable[[Path], None]) -> Path:
    """The cached folder of that name. `build` fills a fresh one if it is missing or damaged."""
    if not has(name):
        with locked(name):
            if not has(name):
                store(name, build)
    return root() / name


def has(name: str) -> bool:
    """Whether the folder of that name is there and whole."""
    entry = root() / name
    try:
        return bool(json.loads((entry / CHECKSUMS).read_bytes()) == _checksums(entry))
    except OSError, ValueError:
        return False


def locked(name: str) -> AbstractContextManager:
    """Keeps other processes from the same work. The system releases the lock if its holder is killed."""
    from filelock import FileLock

    try:
        root().mkdir(mode=0o700, parents=True, exist_ok=True)
        return FileLock(root() / f"{name}.lock").acquire()
    except OSError as error:
        raise MissingToolError(f"cannot use the cache {root()}: {error.strerror}; set ONNX_ACT_CACHE_DIR") from error


def store(name: str, build: Callable[[Path], None]) -> None:
    """Put a fresh folder in place, which `build` fills. The caller holds a lock."""
    with staged(root() / name) as fresh:
        fresh.mkdir()
        build(fresh)
        (fresh / CHECKSUMS).write_text(json.dumps(_checksums(fresh)))


@functools.cache
def _own_digest() -> bytes:
    sources = [path for path in sorted(Path(__file__).parent.rglob("*")) if path.suffix in (".py", ".c", ".h")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _checksums(entry: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in entry.iterdir() if path.name != CHECKSUMS}
