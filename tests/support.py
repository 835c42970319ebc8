import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fastgtd
from fastgtd.codegen.layout import Layout, Place

DATA = Path(__file__).parent / "data"
LAYOUTS = {
    "settings": Layout(Place.BLOCK, Place.LANE, 8),
    "few_settings": Layout(Place.LOOP, Place.LANE, 4),
    "seeds": Layout(Place.LANE, Place.LOOP, 4),
    "seeds_together": Layout(Place.LANE, Place.LOOP, 8, samples_together=True),
    "runs": Layout(Place.LOOP, Place.LOOP, feature=Place.LANE),
    "thread": Layout(Place.THREAD, Place.THREAD),
}
ONE_RUN = Layout(Place.BLOCK, Place.LOOP, feature=Place.LANE)


def episodic_task():
    """Has endings, actions that the target never takes, sparse features, interest and non-zero initial weights."""
    random = np.random.default_rng(1)
    features = np.array([random.permutation([1.0, -0.5, 0, 0, 0]) for _ in range(6)]) * random.uniform(0.5, 1, (6, 1))
    return fastgtd.Task(
        "episodic",
        transitions=random.dirichlet(np.ones(6), (6, 2)),
        rewards=random.normal(size=(6, 2, 6)),
        discount=0.9 * (random.random((6, 2, 6)) > 0.15),
        features=features,
        target=[[0, 1], [0.3, 0.7], [1, 0], [0.5, 0.5], [0, 1], [0.8, 0.2]],
        behavior=random.dirichlet([8, 8], 6),
        initial_weights=random.normal(size=5),
        interest=random.random(6),
    )


EPISODIC = episodic_task()


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def spec(task, algorithm, steps=200, seeds=3, **others):
    return {"steps": steps, "seeds": seeds, "task": task, "algorithm": algorithm} | others


def runs(task, algorithm, steps=200, seeds=3, **others):
    return fastgtd.run(spec(task, algorithm, steps, seeds, **others)).runs


def assert_same(left, right, ignore=()):
    """Equal to the last bit."""
    left, right = (each.drop(columns=list(ignore), errors="ignore").reset_index(drop=True) for each in (left, right))
    for name in [name for name in left if name == "weights" or name.startswith("curve_")]:
        left[name], right[name] = left[name].map(list), right[name].map(list)
    pd.testing.assert_frame_equal(left, right, check_exact=True)


def command(*arguments):
    return [sys.executable, "-m", "fastgtd", *map(str, arguments)]


def cli(*arguments, cwd=None, **environment):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=200
    )


def python(code, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
