"""Does `fastgtd bench` stay quiet when nothing has changed, and catch a 20% slowdown? python -m bench.sensitivity

It takes about two minutes, and needs a quiet machine. Exits with 1 after a false alarm or a miss.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import typer

import fastgtd
from bench import machine
from fastgtd.benchmarking.verdicts import Ratio

PLANTED, CLIPS = 1.2, 20
SWEEP = """
steps = 10_000
seeds = 32
task = {name = "random_mdp", instance = 0}
algorithm = {name = "rules.py:clipped_tdc", alpha = {start = 0.001, stop = 0.005, num = 32}, beta = 0.005}
"""
# Each clip costs the same and changes little, so their number sets the rule's time finely.
RULE = """
def clipped_tdc(step, state):
    x, h, delta = step.x, state.h, step.rho * step.td_error(state.w)
    for _ in range({clips}):
        delta = delta / (1 + 0.001 * abs(delta))
    return delta * x - step.rho * (x @ h) * step.gamma * step.x_next, (delta - x @ h) * x
"""


def written(folder, clips):
    folder.mkdir(exist_ok=True)
    (folder / "rules.py").write_text(RULE.format(clips=clips))
    (folder / "sweep.toml").write_text(SWEEP)
    return folder / "sweep.toml"


def true_ratio(new, old, rounds):
    """Measured apart from the command: whole runs of the two sweeps take turns in this process."""
    with machine.pinned():
        times = [
            [fastgtd.run(each, workers=1).timings["seconds"].sum() for each in (new, old)] for _ in range(rounds + 1)
        ]
    # The first pair only warms up.
    return Ratio.of([np.log(ours / theirs) for ours, theirs in times[1:]])


def planted_clips(folder, old):
    doubled = true_ratio(written(folder, 2 * CLIPS), old, 5).centre
    return CLIPS + round(CLIPS * (PLANTED - 1) / (doubled - 1))


def bench(sweep, *options):
    environment = os.environ | {"PYTHONPATH": str(Path(fastgtd.__file__).parents[1])}
    command = [sys.executable, "-m", "fastgtd", "bench", sweep, *options]
    done = subprocess.run(command, cwd=sweep.parent, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        sys.exit(done.stderr)
    return done.returncode


def alarms(title, sweep, baseline, times):
    out, verdicts, count = baseline.with_name("after.parquet"), Counter(), 0
    for _ in range(times):
        status = bench(sweep, "--against", baseline, "--out", out)
        row = pd.read_parquet(out).iloc[0]
        print(f"{title:<12}status {status}  {row['verdict']:<8}{row['reason']}", flush=True)
        verdicts[row["verdict"]] += 1
        count += status
    print(f"{title}: {count} of {times} raised an alarm; verdicts {dict(verdicts)}")
    return count


def main(unchanged: int = 10, planted: int = 3):
    with tempfile.TemporaryDirectory() as name:
        folder, baseline = Path(name, "edited"), Path(name, "before.parquet")
        original = written(Path(name, "original"), CLIPS)
        clips = planted_clips(folder, original)
        ratio = true_ratio(written(folder, clips), original, 15)
        print(f"The planted rule takes {ratio.centre:.3f}x the time ({ratio.low:.3f} to {ratio.high:.3f}).", flush=True)

        bench(written(folder, CLIPS), "--out", baseline)
        false_alarms = alarms("Unchanged", written(folder, CLIPS), baseline, unchanged)
        caught = alarms("Planted", written(folder, clips), baseline, planted)
    raise typer.Exit(false_alarms > 0 or caught < planted)


if __name__ == "__main__":
    typer.run(main)
