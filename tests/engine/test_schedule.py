"""When runs are measured."""

import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastgtd
from fastgtd.evaluation.schedule import Schedule, events
from tests.support import DATA, runs, spec

DENSE = {"name": "random_mdp", "instance": 0, "states": 100, "n_features": 60}


def resets(step, state, alpha):
    state.w = (state.w + alpha * step.td_error(state.w) * step.x) * (step.t % 10 > 0)


@pytest.mark.parametrize(
    ("task", "algorithm", "steps"),
    [
        ("baird", {"name": "tdc", "alpha": 0.005, "beta": 0.05}, 100_000),
        (DENSE, {"name": "td", "alpha": [2**-9, 2**-6]}, 10_000),
        (DENSE | {"states": 400, "n_features": 8}, {"name": "td", "width": 32, "alpha": [2**-8, 2**-7]}, 3000),
        # A stride that kept time with the period would see one phase alone.
        (DENSE, {"name": resets, "alpha": 2**-6}, 16_000),
    ],
)
def test_the_default_mean_is_the_mean_over_every_step(task, algorithm, steps):
    default, exact = (fastgtd.run(spec(task, algorithm, steps, 12, **more)) for more in ({}, {"measure_every": 1}))
    ours, theirs = (each.summary[["mean_rmsve_mean", "mean_rmspbe_mean"]] for each in (default, exact))
    np.testing.assert_allclose(ours, theirs, rtol=0.01)
    assert not ours.equals(theirs)
    assert default.curves["step"].nunique() > 30


@given(st.integers(10**3, 10**9), st.floats(0, 1))
def test_growing_strides_follow_a_decay_of_any_speed(steps, exponent):
    launch = events(Schedule(steps, stride=steps // 100 | 1, grows=True), 0, steps)
    time = float(steps) ** exponent
    exact = np.expm1(-steps / time) / np.expm1(-1 / time)
    assert launch["event_weight"] @ np.exp(-launch["event_step"] / time) == pytest.approx(exact, rel=0.01)


@given(
    st.integers(1, 5000), st.integers(1, 300), st.booleans(), st.integers(1, 700), st.sampled_from(["linear", "log"])
)
def test_measurements_stand_for_every_step_once_however_launches_fall(steps, stride, grows, span, spacing):
    schedule = Schedule(steps, n_checkpoints=7, stride=stride, grows=grows, spacing=spacing)
    launches = [events(schedule, start, min(start + span, steps)) for start in range(0, steps, span)]
    assert sum(each["event_weight"].sum() for each in launches) == steps
    checkpoints = np.concatenate([each["event_checkpoint"] for each in launches])
    assert checkpoints[checkpoints >= 0].tolist() == list(range(min(7, steps) + 1))
    assert schedule.checkpoints[-1] == steps


def test_log_spaced_checkpoints_and_what_the_manifest_records(tmp_path):
    sweep = spec(
        "boyan", {"name": "td", "alpha": 0.1}, 10_000, 50, checkpoints=5, checkpoint_spacing="log", keep="curves"
    )
    results = fastgtd.run(sweep, tmp_path)
    assert results.curves["step"].tolist() == [0, 1, 10, 100, 1000, 10_000]
    assert results.curves["rmsve_mean"][3] == pytest.approx(
        runs("boyan", sweep["algorithm"], 100, 50)["final_rmsve"].mean()
    )
    assert fastgtd.tolerance_band(results, "curve_rmsve")["step"].equals(results.curves["step"])
    with pytest.raises(fastgtd.InputError, match="log-spaced"):
        fastgtd.best(results, "late")
    (group,) = fastgtd.load(tmp_path).manifest.plan.groups
    assert dict(group.measured) == {"measure_every": 10, "strides_grow": False, "checkpoints": 5, "check_every": 64}
    with pytest.raises(fastgtd.InputError, match="checkpoint_spacing"):
        fastgtd.run(sweep | {"checkpoint_spacing": "linear"}, tmp_path)


def test_the_first_releases_rough_rows_open_and_are_computed_again(tmp_path):
    """It ran td at widths 0 and 4, and q_learning, whose features are four times as many, on this task."""
    out, task = shutil.copytree(DATA / "format_1_large", tmp_path / "out"), DENSE | {"n_features": 10}
    pd.testing.assert_frame_equal(fastgtd.load(out).runs, pd.read_parquet(DATA / "format_1_large/runs.parquet"))
    results = fastgtd.run(spec(task, {"name": "td", "alpha": 0.01, "width": [0, 4]}, 300, 2), out)
    assert (results.computed, results.superseded_runs, len(results.runs)) == (2, 4, 4)
    assert results.curves.groupby("config_id").size().tolist() == [101, 101]
