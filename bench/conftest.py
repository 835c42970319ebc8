"""Options of the suite, and the Parquet table that it leaves."""

from pathlib import Path

import pandas as pd
import pytest

from bench import machine

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the headline benchmarks")
    parser.addoption("--table", default="results/bench/timings.parquet", help="where the timings go")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if item.get_closest_marker("quick")]


@pytest.fixture
def share(benchmark):
    """How much of the full size to run. Untimed, a little shows that it works."""
    return 0.002 if benchmark.disabled else 1.0


@pytest.fixture
def timed(benchmark, request):
    """Times a job, with the yardstick before each round, and adds a row for each round."""

    def time(job, name, implementation, updates=None, cores=1, is_headline=False):
        if benchmark.disabled:
            return benchmark(job)
        sticks = []
        with machine.pinned(cores):
            job()
            rounds = 7 if is_headline and not request.config.getoption("quick") else 3
            benchmark.group = name
            benchmark.pedantic(job, setup=lambda: sticks.append(machine.yardstick()), rounds=rounds)
        row = {"benchmark": name, "implementation": implementation, "updates": updates}
        ROWS.extend(
            row | {"seconds": each, "yardstick_seconds": stick}
            for each, stick in zip(benchmark.stats.stats.data, sticks)
        )

    return time


def pytest_sessionfinish(session):
    if ROWS:
        path = Path(session.config.getoption("table"))
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(ROWS).astype({"updates": "Int64"}).assign(**machine.provenance()).to_parquet(path, index=False)
