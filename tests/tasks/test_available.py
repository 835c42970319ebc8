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


def test_a_rule_that_explores_needs_no_behavior_to_cover_it():
    algorithm = {"name": "q_learning", "alpha": 0.1, "exploration": 0.5}
    row = runs(Task("t", *ONE_STATE, behavior=[1, 0]), algorithm, 10_000, 1, keep="weights").iloc[0]
    assert_allclose(row["weights"], [-10, -109])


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


def plan(target, **grid):
    """Of a rule that bootstraps from `target(step, q, mask, c)`."""

    @fastgtd.rule(learns="optimal_values")
    def mine(step, state, c=1.0):
        q, mask = np.array(step.values(state.w, step.next_actions)), np.array(step.next_available)
        return (step.reward + step.gamma * target(step, q, mask, c) - step.value(state.w)) * step.x

    algorithm = {"name": mine, "alpha": 0.1} | grid
    return fastgtd.dry_run({"steps": 10, "seeds": 1, "task": twins()[1], "algorithm": algorithm})


def softmax(step, q, mask, c):
    odds = np.exp((q - q.max()) / c)
    return odds @ q / odds.sum()


def noisy(step, q):
    return np.array([each + step.random.normal() for each in q])


def best(q, mask):
    return np.argmax(np.where(mask, q, -np.inf))


def sampled(step, q, mask, c):
    edges = np.array([mask[: action + 1].sum() for action in range(len(q))])
    return q[np.argmax(edges > step.random.uniform(0, mask.sum()))]


WRONG = {
    "a mean of exactly three": lambda s, q, mask, c: q @ np.full(3, 1 / 3),
    "the other state's mask": lambda s, q, mask, c: q @ np.array(s.available) / mask.sum(),
    "first argmax": lambda s, q, mask, c: (q * mask)[np.argmax(q)],
    "last argmax": lambda s, q, mask, c: (q * mask)[::-1][np.argmax(q[::-1])],
    "late": lambda s, q, mask, c: q.mean() if s.t > 1_000_000 else q.max(),
    "for a while": lambda s, q, mask, c: q.mean() if 200 < s.t < 900 else q.max(),
    "dividing by the time": lambda s, q, mask, c: q.mean() * (1 / s.t),
    "a draw for each action": lambda s, q, mask, c: q[np.argmax(noisy(s, q))] * s.random.uniform(),
    "one draw for all": lambda s, q, mask, c: q[np.argmax(q + s.random.normal(size=len(q)))],
}
RIGHT = {
    "a masked mean of exactly three": lambda s, q, mask, c: (q * mask) @ np.ones(3) / mask.sum(),
    "value at argmax": lambda s, q, mask, c: q[np.argmax(q)],
    "masked argmax": lambda s, q, mask, c: (q * mask)[best(q, s.next_available)],
    "annealed": lambda s, q, mask, c: q.max() * (1 - 1 / 1.1**s.t),
    "a draw for each action": lambda s, q, mask, c: q[best(noisy(s, q), mask)] * s.random.uniform(),
    "one draw for all": lambda s, q, mask, c: q[best(q + s.random.normal(size=len(q)), mask)],
    "two draws for each": lambda s, q, mask, c: q[best(q + s.random.normal(size=(2, len(q))).sum(0), mask)],
    "sampled": sampled,
}


@pytest.mark.parametrize("name", WRONG)
def test_a_rule_that_sees_such_an_action_is_refused(name):
    with pytest.raises(fastgtd.InputError, match=r"argmax.*np\.where"):
        plan(WRONG[name])


@pytest.mark.parametrize("name", RIGHT)
def test_a_rule_that_does_not_is_accepted(name):
    plan(RIGHT[name], c=[0.5, 2])


@pytest.mark.parametrize(
    ("target", "grid"),
    [
        (softmax, {"c": [1e-9, 1, 2e-9]}),
        (softmax, {"alpha": [0, 0.1]}),
        (lambda s, q, mask, c: c * (1 - c) * q.mean(), {"c": [1, 0.5, 1e-20]}),
        (lambda s, q, mask, c: q.mean() if c > 5 else q.max(), {"c": [1, 10, 2]}),
    ],
)
def test_no_setting_hides_the_others(target, grid):
    with pytest.raises(fastgtd.InputError, match="not available"):
        plan(target, **grid)


@pytest.mark.parametrize("masked_seed", [0, 1])
def test_a_mask_for_only_some_seeds_is_refused(masked_seed):
    def family(seed):
        return Task("t", *ONE_STATE, available=[[1, 0]] if seed == masked_seed else None)

    with pytest.raises(fastgtd.InputError, match="only one has `available`"):
        runs(family, {"name": "q_learning", "alpha": 0.1})


def test_the_theory_and_a_file_know_the_mask(tmp_path):
    narrow, wide = twins()
    fastgtd.save_task(wide, tmp_path / "wide.npz")
    found = [fastgtd.analyze(task, "gq", alpha=0.1).fixed_point for task in (narrow, tmp_path / "wide.npz")]
    assert_allclose(*found)
