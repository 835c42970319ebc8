from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from numpy.testing import assert_allclose
from scipy import sparse

import fastgtd
from fastgtd import InputError, geometry, make_task
from tests.support import runs


def table_env(ending):
    table = {0: {0: [(0.25, 0, 0, False), (0.25, 0, 2, False), (ending, 1, 4, True)]}, 1: {0: [(1, 1, 100, False)]}}
    return SimpleNamespace(P=table, initial_state_distrib=[1, 0])


@fastgtd.rule
def count_rewards(step, state):
    state.w += np.where(np.arange(5.0) == step.reward, 1.0, 0.0)


def test_an_imported_table_keeps_endings_and_separate_rewards():
    task = fastgtd.from_gymnasium(table_env(0.5), gamma=0.5, features=np.ones((2, 5)))
    assert geometry(task).true_values[0] == pytest.approx(10 / 3)
    (counts,) = runs(task, count_rewards, 10_000, 1, keep="weights")["weights"]
    assert counts.sum() == 10_000
    assert_allclose(counts, [2500, 0, 2500, 0, 5000], rtol=0.06)
    with pytest.raises(fastgtd.InputError, match=r"state 0 and action 0 sum to 0\.9"):
        fastgtd.from_gymnasium(table_env(0.4))


@pytest.mark.parametrize("family", ["FrozenLake-v", "CliffWalking-v", "Taxi-v"])
def test_real_environments_have_the_values_that_their_own_simulators_give(family):
    env = gymnasium.make(max(name for name in gymnasium.registry if name.startswith(family)))
    task = fastgtd.from_gymnasium(env, gamma=0.9, target="optimal")
    random, returns, inner = np.random.default_rng(0), np.zeros(600), env.unwrapped
    for episode in range(len(returns)):
        (state, _), weight, ended = inner.reset(seed=episode), 1.0, False
        while not ended and weight > 1e-5:
            state, reward, ended, *_ = inner.step(random.choice(task.n_actions, p=task.target[state]))
            returns[episode] += weight * reward
            weight *= 0.9
    exact = task.dynamics.start @ geometry(task).true_values
    assert abs(returns.mean() - exact) <= 4 * returns.std() / np.sqrt(len(returns)) + 1e-9


def lake(name="FrozenLake-v1", **options):
    return gymnasium.make(name, **options)


class Favours(gymnasium.Wrapper):
    """Changes the probabilities of a slippery lake, and not which outcomes can happen."""

    def step(self, action):
        inner = self.unwrapped
        if self.np_random.random() > 0.3:
            return self.env.step(action)
        _, inner.s, reward, ends = inner.P[inner.s][action][0]
        return inner.s, reward, ends, False, {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "which the table lacks"),
        (lambda: wrappers.TransformReward(lake(), lambda r: 10 * r - 1), "with reward -1"),
        # A random walk all but never finds this goal.
        (
            lambda: wrappers.TransformReward(lake(desc=["S" + "HF" * 9 + "F", "F" * 19 + "G"]), lambda r: 2 * r),
            "reward 2",
        ),
        (lambda: wrappers.StickyAction(lake(is_slippery=False), 0.25), "which the table lacks"),
        (lambda: Favours(lake()), "other probabilities"),
        (lambda: wrappers.FlattenObservation(lake()), "give `features`"),
        (lambda: "Blackjack-v1", "no table of its transitions.*fastgtd.Task"),
    ],
)
def test_an_environment_that_is_not_its_table_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        fastgtd.from_gymnasium(make(), 0.9, "optimal")


def test_harmless_wrappers_pass_and_the_callers_environment_is_left_alone():
    env = wrappers.RecordEpisodeStatistics(lake(max_episode_steps=3))
    assert fastgtd.from_gymnasium(env, target="optimal").fingerprint == make_task("gymnasium:FrozenLake-v1").fingerprint
    assert env.episode_count == 0


def test_an_environments_options_are_parameters():
    assert geometry(make_task("gymnasium:FrozenLake-v1", is_slippery=False)).true_values[0] == pytest.approx(0.9**5)
    task = {"name": "gymnasium:FrozenLake-v1", "desc": ["SG", "HH"], "is_slippery": [False, True], "gamma": 0}
    table = runs(task, {"name": "q_learning", "alpha": 0.1}, seeds=1)
    assert_allclose(table[["is_slippery", "optimal_value"]].astype(float), [[0, 1], [1, 1 / 3]])
    for options, message in (({"slippery": 0}, "mean 'is_slippery'"), ({"is_slippery": "no"}, "true or false")):
        with pytest.raises(InputError, match=message):
            make_task("gymnasium:FrozenLake-v1", **options)


WAIT, CUT = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
HARVEST = np.array([[0, 0], [0, 1], [4, 2]])
BY_OUTCOME = np.repeat(HARVEST.T[..., None], 3, axis=2)


@pytest.mark.parametrize("rewards", [HARVEST, BY_OUTCOME, list(map(sparse.csr_matrix, BY_OUTCOME)), [0, 0, 4]])
@pytest.mark.parametrize("form", [np.array, lambda each: list(map(sparse.csr_matrix, each))])
def test_the_forest_has_the_values_that_pymdptoolbox_publishes(form, rewards):
    task = fastgtd.from_toolbox(form([WAIT, CUT]), rewards, 0.9, target=(0, 0, 0))
    assert_allclose(geometry(task).true_values, [26.244, 29.484, 33.484])


def test_a_toolbox_policy_lists_actions_even_when_there_are_as_many_as_states():
    task = fastgtd.from_toolbox(np.full((2, 2, 2), 0.5), [[1, 2], [3, 4]], 0, target=[1, 0])
    assert geometry(task).true_values.tolist() == [2, 3]
    with pytest.raises(InputError, match=r"\[actions, states, states\]"):
        fastgtd.from_toolbox(np.full((3, 2, 3), 1 / 3), 0, 0.9)
    with pytest.raises(InputError, match=r"needs one number or \(3,\) or \(3, 2\)\.$"):
        fastgtd.from_toolbox([WAIT, CUT], np.transpose(HARVEST), 0.9)
