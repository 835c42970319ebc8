import os
import tempfile

import pytest
from hypothesis import settings

# Workers and child processes inherit it, so one cold cache serves the whole run and the user's is left alone.
if "FASTGTD_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fastgtd-tests-")
    os.environ["FASTGTD_CACHE"] = _cache.name

# The tests already keep every core busy, and a BLAS thread that waits for one spins.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def force_layout(monkeypatch):
    """For whole sweeps. `simulate` takes a layout as an argument."""
    from fastgtd.devices.cpu import Cpu

    return lambda layout: monkeypatch.setattr(Cpu, "layout", lambda *_: layout)
