"""Compute units on this machine's cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from threading import Event

from fastgtd.store.parts import Part
from fastgtd.store.unfinished import Unfinished
from fastgtd.sweep.computing import Report, compute
from fastgtd.sweep.units import Unit

Keep = Callable[[Part | Unfinished], None]


class Stopped(Exception):
    pass


def on_threads(units: Sequence[Unit], workers: int, keep: Keep, report: Report, seconds: float) -> None:
    """Each unit's state is kept every `seconds`.

    The kernels release the GIL. This thread only waits, so it answers Ctrl-C at once.
    """
    stop = Event()

    def report_or_stop(updates: int) -> None:
        if stop.is_set():
            raise Stopped
        report(updates)

    def finish(unit: Unit) -> None:
        try:
            report_or_stop(0)
            while isinstance(result := compute(unit, report_or_stop, seconds), Unfinished):
                keep(result)
                unit = replace(unit, unfinished=result)
            keep(result)
        except Stopped:
            pass
        except BaseException:
            # At once, or this worker would begin another unit before the waiting thread woke.
            stop.set()
            raise

    pool = ThreadPoolExecutor(workers)
    try:
        for future in as_completed([pool.submit(finish, unit) for unit in units]):
            future.result()
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)
