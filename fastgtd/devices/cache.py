"""Compile each kernel once, on any device, and never run stale or damaged code.

Numba's own cache misses edits to callees and to flags, can pair one kernel's index with another's code, and goes
wherever NUMBA_CACHE_DIR says. Here a kernel is one file, named by all that its code depends on. It appears by an
atomic rename, so no lock is needed: processes that race write the same kernel.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache

from fastgtd.codegen.loop import SIGNATURE
from fastgtd.digests import digest, digest_bytes, source_digest

# A Numba dispatcher, and what it compiles.
Dispatcher = Any
Compiled = Any
# Read on import, so that it describes the code that is loaded even if the files change later.
TOOLCHAIN = digest(
    source_digest(),
    (sys.version, numba.__version__, llvmlite.__version__),
    sorted((name, value) for name, value in os.environ.items() if name.startswith("NUMBA_") and "CACHE" not in name),
    size=16,
)
CHECKSUM_LENGTH = 32
_dispatchers: dict[str, Dispatcher] = {}
_lock = Lock()


def _is_private(status: os.stat_result) -> bool:
    """Cached kernels are code, so nobody else may be able to replace them."""
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o002)


def cache_folder() -> Path | None:
    with suppress(OSError, RuntimeError):
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastgtd")
        folder = Path(os.environ.get("FASTGTD_CACHE") or usual).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    return None


class KernelFile(NullCache):
    """Takes the place of a dispatcher's cache. Any trouble with the file costs a compilation, and nothing more."""

    def __init__(self, path: Path, reduce: Callable[[Compiled], object], rebuild: Callable[..., Compiled]) -> None:
        self._path, self._reduce, self._rebuild = path, reduce, rebuild

    def _checksum(self, content: bytes) -> bytes:
        return digest_bytes([self._path.name.encode(), content], CHECKSUM_LENGTH // 2).encode()

    def load_overload(self, signature: object, context: Any) -> Compiled | None:
        with suppress(OSError), self._path.open("rb") as file:
            checksum, content = file.read(CHECKSUM_LENGTH), file.read()
            if _is_private(os.fstat(file.fileno())) and checksum == self._checksum(content):
                context.refresh()
                return self._rebuild(context, pickle.loads(content))
        return None

    def save_overload(self, signature: object, compiled: Compiled) -> None:
        unsaved = suppress(OSError, RuntimeError, pickle.PicklingError)
        with unsaved, tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            staged, content = Path(folder, "kernel"), serialize.dumps(self._reduce(compiled))
            staged.write_bytes(self._checksum(content) + content)
            staged.chmod(0o600)
            staged.replace(self._path)


def compiled(
    key: object,
    make: Callable[[], Dispatcher],
    reduce: Callable[[Compiled], object],
    rebuild: Callable[..., Compiled],
) -> Dispatcher:
    """`key` says all that the code depends on, the hardware included. `make` gives a dispatcher not yet compiled."""
    name = digest(TOOLCHAIN, key, size=16)
    if name not in _dispatchers:
        with _lock:
            if name not in _dispatchers:
                dispatcher = make()
                # Kernels from many processes meet in one, where their symbols must differ.
                dispatcher.py_func.__qualname__ = f"kernel_{name}"
                if folder := cache_folder():
                    dispatcher._cache = KernelFile(folder / f"{name}.kernel", reduce, rebuild)
                dispatcher.compile(SIGNATURE)
                dispatcher.disable_compile()
                _dispatchers[name] = dispatcher
    return _dispatchers[name]
