"""Writing into a results directory. Every file appears whole or not at all, so nothing needs a lock."""

import errno
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastgtd.errors import InputError

WORK = ".work"


class Writer:
    """`owner` names the work, such as a shard, so that its successor can clear away what it left half written."""

    def __init__(self, directory: Path, owner: str) -> None:
        self.directory, self.work, self._owner = directory, directory / WORK, owner

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)
            advice = "Free some space, and run the same command again. Finished runs are kept."
            raise InputError(
                f"Cannot write to {self.directory}: {error.strerror or error}. "
                + (advice if is_full else "Choose a directory that you can write to.")
            ) from None

    def publish(self, path: Path, write: Callable[[BinaryIO], object]) -> None:
        with self.explaining():
            try:
                self._publish(path, write)
            except FileNotFoundError:
                # A second process on the same work took the staged file for an abandoned one.
                self._publish(path, write)

    def _publish(self, path: Path, write: Callable[[BinaryIO], object]) -> None:
        staged = self.work / f"{self._owner}.{uuid.uuid4().hex}.tmp"
        try:
            with staged.open("w+b") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with self.explaining():
            self.work.mkdir(parents=True, exist_ok=True)
            claim = (self.work / f"{self._owner}.lock").open("ab")
        with claim:
            if _is_taken(claim):
                raise InputError(
                    f"Another process is doing this work in {self.directory}. Wait for it, or split it with --shard."
                )
            for abandoned in self.work.glob(f"{self._owner}.*.tmp"):
                abandoned.unlink(missing_ok=True)
            yield


def _is_taken(file: BinaryIO) -> bool:
    """Only spares a second process from repeating the first one's work, so where there are no locks it is never so.

    The system releases such a lock when its process dies, on whichever machine that was.
    """
    with suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
