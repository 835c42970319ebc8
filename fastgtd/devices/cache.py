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
from typing import Any, TypeVar

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache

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
T = TypeVar("T")
_kernels: dict[str, Any] = {}
_locks: dict[str, Lock] = {}
# Numba times its own lock with counters that all threads share unguarded, so this lock is taken first.
NUMBA_LOCK = Lock()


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


class KernelFile:
    """Any trouble with the file costs a compilation, and nothing more."""

    def __init__(self, name: str) -> None:
        self._name, self._folder = name, cache_folder()

    def _checksum(self, content: bytes) -> bytes:
        return digest_bytes([self._name.encode(), content], CHECKSUM_LENGTH // 2).encode()

    def read(self) -> Any:
        """None if there is nothing that can be trusted."""
        if self._folder:
            with suppress(OSError), (self._folder / self._name).open("rb") as file:
                checksum, content = file.read(CHECKSUM_LENGTH), file.read()
                if _is_private(os.fstat(file.fileno())) and checksum == self._checksum(content):
                    return pickle.loads(content)
        return None

    def write(self, reduce: Callable[[], object]) -> None:
        if self._folder:
            unsaved = suppress(OSError, RuntimeError, pickle.PicklingError)
            with unsaved, tempfile.TemporaryDirectory(dir=self._folder) as folder:
                staged, content = Path(folder, "kernel"), serialize.dumps(reduce())
                staged.write_bytes(self._checksum(content) + content)
                staged.chmod(0o600)
                staged.replace(self._folder / self._name)


class _DispatcherCache(NullCache):
    def __init__(self, name: str, reduce: Callable[[Compiled], object], rebuild: Callable[..., Compiled]) -> None:
        self._file, self._reduce, self._rebuild = KernelFile(name), reduce, rebuild

    def load_overload(self, signature: object, context: Any) -> Compiled | None:
        stored = self._file.read()
        return None if stored is None else self._rebuild(context, stored)

    def save_overload(self, signature: object, compiled: Compiled) -> None:
        self._file.write(lambda: self._reduce(compiled))


def name_for(key: object) -> str:
    """`key` says all that the code depends on, the hardware included."""
    return f"kernel_{digest(TOOLCHAIN, key, size=16)}"


def once(name: str, make: Callable[[], T]) -> T:
    """Threads that want different kernels do not wait for each other here."""
    with _locks.setdefault(name, Lock()):
        if name not in _kernels:
            _kernels[name] = make()
    return _kernels[name]


def compiled(
    key: object,
    make: Callable[[], Dispatcher],
    signature: str,
    reduce: Callable[[Compiled], object],
    rebuild: Callable[..., Compiled],
) -> Dispatcher:
    """`make` gives a dispatcher not yet compiled."""
    name = name_for(key)

    def ready() -> Dispatcher:
        dispatcher = make()
        # Kernels from many processes meet in one, where their symbols must differ.
        dispatcher.py_func.__qualname__ = name
        dispatcher._cache = _DispatcherCache(name, reduce, rebuild)
        with NUMBA_LOCK:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return once(name, ready)
