import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgtd
from fastgtd import geometry, make_task
from tests.support import EPISODIC, runs, spec


@pytest.mark.parametrize(
    ("weighting", "shares"),
    [
        ("behavior", [0.5, 0.5]),
        ("target", [0, 1]),
        ("uniform", [0.5, 0.5]),
        ("interest", [0.75, 0.25]),
        ([1, 4], [0.2, 0.8]),
    ],
)
def test_the_shares_of_two_states(weighting, shares):
    assert_allclose(geometry(make_task("two_state", weighting=weighting, interest=[3, 1])).distribution, shares)


def test_the_emphasis_is_the_one_that_sutton_mahmood_and_white_give():
    assert_allclose(geometry(make_task("two_state", weighting="emphatic")).distribution, np.array([0.5, 9.5]) / 10)


def test_the_emphasis_of_actions_solves_its_own_equation():
    task = EPISODIC.replace(weighting="emphatic")
    state, action, probability, after = task.dynamics.outcomes
    flow = np.zeros((6, 2, 6))
    np.add.at(flow, (state, action, after), probability * task.dynamics.discount[0])
    onward = (flow[..., None] * task.target).reshape(12, 12)
    interest = geometry(EPISODIC, learns="action_values").distribution * np.repeat(task.dynamics.interest, 2)
    emphasis = np.linalg.solve(np.eye(12) - onward.T, interest)
    assert_allclose(geometry(task, learns="action_values").distribution, emphasis / emphasis.sum())


def test_a_weighting_changes_the_errors_and_nothing_that_is_learned():
    task = {"name": "boyan", "weighting": ["behavior", "Uniform"]}
    usual, even = runs(task, {"name": "td", "alpha": 0.1}, seeds=1, keep="weights").itertuples()
    assert (usual.weights == even.weights).all()
    gaps = make_task("boyan").features @ even.weights + 2 * np.arange(12, 0, -1)
    assert even.final_rmsve == pytest.approx(np.sqrt(np.mean(gaps**2)))
    assert even.final_rmsve != pytest.approx(usual.final_rmsve)


def test_the_theory_still_follows_the_behavior():
    skewed = EPISODIC.replace(weighting=[1, 0, 0, 0, 0, 0])
    assert_allclose(geometry(skewed).td_fixed_point, geometry(EPISODIC).td_fixed_point)
    assert len({fastgtd.analyze(task, "td", alpha=0.1).expected_radius for task in (skewed, EPISODIC)}) == 1


def test_writing_the_default_out_computes_nothing_and_a_file_keeps_a_weighting(tmp_path):
    algorithm = {"name": "td", "alpha": 0.1}
    fastgtd.run(spec("boyan", algorithm), tmp_path)
    assert fastgtd.run(spec({"name": "boyan", "weighting": "behavior"}, algorithm), tmp_path).computed == 0
    for weighting in ("uniform", np.arange(12)):
        fastgtd.save_task(task := make_task("boyan", weighting=weighting), tmp_path / "task.npz")
        assert make_task(tmp_path / "task.npz").fingerprint == task.fingerprint != make_task("boyan").fingerprint


def test_a_weight_on_a_state_that_no_run_leaves_is_refused():
    with pytest.raises(fastgtd.InputError, match="counts state 1"):
        fastgtd.Task("t", [[[0, 1]], [[0, 1]]], [1, 0], 0.9, weighting=[1, 1])
