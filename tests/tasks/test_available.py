"""Actions that are not available."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgtd
from fastgtd import Task
from fastgtd.algorithms import RULES
from tests.support import LAYOUTS, runs

ONE_STATE = np.ones((1, 2, 1)), [[-1, -100]], 0.9


def test_control_never_bootstraps_from_an_action_that_is_never_taken():
    algorithm = {"name": "q_learning", "alpha": 0.1}
    with pytest.raises(fastgtd.InputError, match="available"):
        runs(Task("t", *ONE_STATE, behavior=[1, 0]), algorithm)
    with pytest.raises(fastgtd.InputError, match="available"):
        runs(lambda seed: Task("t", *ONE_STATE, behavior=[1, 0] if seed else None), algorithm)
    for task in (Task("t", *ONE_STATE, available=[[1, 0]]), Task("t", *ONE_STATE).replace(available=[[1, 0]])):
        row = runs(task, algorithm, 10_000, 1, keep="weights").iloc[0]
        assert (row["weights"][0], row["greedy_value"], row["optimal_value"]) == pytest.approx((-10, -10, -10))


def twins():
    """A task with two actions, and the same with a third, tempting one that is nowhere available."""
    random = np.random.default_rng(0)
    moves, rewards = random.dirichlet(np.ones(4), (4, 2)), -random.random((4, 2))
    features, masked = random.random((4, 2, 5)) / 2, np.arange(3) != np.array([[0], [1], [2], [2]])
    wider = np.zeros((4, 3, 4)), np.full((4, 3), -np.inf), -np.ones((4, 3, 5))
    for wide, narrow in zip(wider, (moves, rewards, features)):
        wide[masked] = narrow.reshape(8, *narrow.shape[2:])
    return Task("t", moves, rewards, 0.9, features), Task("t", *wider[:2], 0.9, wider[2], available=masked)


def assert_alike(algorithm):
    narrow, wide = (runs(task, algorithm | {"alpha": 0.05}, keep="weights") for task in twins())
    assert_allclose(np.stack(wide["weights"]), np.stack(narrow["weights"]), rtol=1e-8)
    figures = narrow.columns.intersection(["mean_rmsve", "peak_value", "greedy_value", "optimal_value"])
    assert_allclose(wide[figures], narrow[figures], rtol=1e-8)


CASES = [
    {"name": name} | ({"lam": 0.5} if "lam" in rule.parameters else {})
    for name, rule in RULES.items()
    if rule.learns != "state_values"
]


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "greedy_gq", "lam": 0.5, "exploration": 0.3},
        *(pytest.param(each, marks=pytest.mark.thorough) for each in CASES),
        pytest.param({"name": "double_q_learning", "width": 4, "buffer": 9}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_an_action_that_is_not_available_might_as_well_not_exist(algorithm):
    assert_alike(algorithm)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", LAYOUTS.values())
def test_in_every_layout(layout, force_layout):
    force_layout(layout)
    assert_alike({"name": "greedy_gq", "lam": 0.5})


@fastgtd.rule(learns="optimal_values")
def soft_q(step, state, heeds=True, hard=False):
    q = np.array(step.values(state.w, step.next_actions))
    odds = np.exp(q) * (np.array(step.next_available) if heeds else 1)
    return (step.reward + step.gamma * (q.max() if hard else odds @ q / odds.sum()) - step.value(state.w)) * step.x


def test_a_users_maximum_is_right_and_a_sum_that_ignores_the_mask_is_refused():
    assert_alike({"name": soft_q, "heeds": False, "hard": True})
    assert_alike({"name": soft_q})
    with pytest.raises(fastgtd.InputError, match=r"step\.next_available"):
        runs(twins()[1], {"name": soft_q, "alpha": 0.1, "heeds": False})


def test_the_theory_and_a_file_know_the_mask(tmp_path):
    narrow, wide = twins()
    fastgtd.save_task(wide, tmp_path / "wide.npz")
    found = [fastgtd.analyze(task, "gq", alpha=0.1).fixed_point for task in (narrow, tmp_path / "wide.npz")]
    assert_allclose(*found)
