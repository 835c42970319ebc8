"""The machine under a benchmark: its name, and this checkout's means of timing it."""

import subprocess
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import fastgtd

# By its path, since the fastgtd under test may be another checkout's, which lacks this file or has it otherwise.
_spec = spec_from_file_location("machine", Path(__file__).parents[1] / "fastgtd/benchmarking/machine.py")
_ours = module_from_spec(_spec)
_spec.loader.exec_module(_ours)
CORES, pinned, seconds = _ours.CORES, _ours.pinned, _ours.seconds
yardstick, timed_round = _ours.yardstick, _ours.timed_round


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
