"""The machine under a benchmark: its cores, its name, and two fixed jobs that show how fast it is right now."""

import os
import subprocess
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from numba import njit

import fastgtd

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextmanager
def pinned(cores=1):
    """Threads inherit this, so it holds JAX to one core too."""
    if CORES:
        os.sched_setaffinity(0, CORES[-cores:])
    try:
        yield
    finally:
        if CORES:
            os.sched_setaffinity(0, CORES)


@cache
def provenance():
    checkout = Path(fastgtd.__file__).parent
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=checkout, capture_output=True, text=True)
    sweep = {"steps": 1, "seeds": 1, "task": "two_state", "algorithm": {"name": "td", "alpha": 0}}
    timing = fastgtd.run(sweep).timings.iloc[0]
    return {
        "commit": commit.stdout.strip() or "unknown",
        "processor": timing["processor"],
        "versions": timing["versions"],
    }


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


@njit(fastmath=True)
def _busy(table, rounds):
    w = np.ones(8)
    for t in range(rounds):
        x, total = table[t * 2654435761 % 61], 0.0
        for i in range(w.size):
            total += w[i] * x[i]
        for i in range(w.size):
            w[i] += 0.001 * (1 - total) * x[i]
    return w


@cache
def _table():
    table = np.random.default_rng(0).random((61, 8))
    _busy(table, 1)
    return table


def yardstick():
    """The seconds of a job that no change to fastgtd can affect."""
    table = _table()
    return seconds(lambda: _busy(table, 2_000_000))
