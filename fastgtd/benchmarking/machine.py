"""The machine under a benchmark: its cores, and a fixed job that shows how fast it is right now.

`bench/` loads this file beside other releases of fastgtd, so it imports nothing from the package.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from numba import njit

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextmanager
def pinned(cores: int = 1) -> Iterator[None]:
    """Threads that start meanwhile inherit this."""
    if CORES:
        os.sched_setaffinity(0, CORES[-cores:])
    try:
        yield
    finally:
        if CORES:
            os.sched_setaffinity(0, CORES)


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


@njit(fastmath=True)
def _busy(table: np.ndarray, rounds: int) -> np.ndarray:
    w = np.ones(8)
    for t in range(rounds):
        x, total = table[t * 2654435761 % 61], 0.0
        for i in range(w.size):
            total += w[i] * x[i]
        for i in range(w.size):
            w[i] += 0.001 * (1 - total) * x[i]
    return w


@cache
def _table() -> np.ndarray:
    table = np.random.default_rng(0).random((61, 8))
    _busy(table, 1)
    return table


def yardstick() -> float:
    """The seconds of a job that no change to fastgtd can affect. Saved tables hold these, so it must never change."""
    table = _table()
    return seconds(lambda: _busy(table, 2_000_000))


def timed_round(job: Callable[[], object], cores: int, at_least: float = 0.0) -> dict[str, float]:
    """The seconds of the yardstick, and of one pass of `job`, which is repeated until it has taken `at_least`."""
    with pinned(cores):
        stick, spent, repeats = yardstick(), seconds(job), 1
        while spent < at_least:
            spent, repeats = spent + seconds(job), repeats + 1
    return {"seconds": spent / repeats, "yardstick_seconds": stick, "repeats": repeats}
