"""What a timing process does: it loads one sample of a sweep at a time, and times rounds of it."""

from collections.abc import Callable
from functools import partial

from fastgtd.benchmarking import machine
from fastgtd.blas import one_blas_thread
from fastgtd.store import schema
from fastgtd.sweep.execution import runner_for
from fastgtd.sweep.plan import Plan

_job: Callable[[], int]
_workers: int


def _run(plan: Plan, workers: int, device: str) -> int:
    runner = runner_for(None, workers, device)
    with one_blas_thread(), runner.working():
        results = runner.results(plan)
    tables = {name: results.arrow(name) for name in schema.TABLES}
    return sum(tables["timings"]["updates"].to_pylist())


def load(plan: Plan, workers: int, device: str) -> int:
    """Runs it once, so that no round compiles a kernel or solves a task. Gives the updates that it does."""
    global _job, _workers
    _job, _workers = partial(_run, plan, workers, device), workers
    return _job()


def seconds() -> float:
    with machine.pinned(_workers):
        return machine.seconds(_job)


def timed_round(at_least: float) -> dict[str, float]:
    return machine.timed_round(_job, _workers, at_least)
