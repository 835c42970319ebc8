"""Absorbing states, and other endings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastgtd
from fastgtd import Task, geometry
from tests.support import runs

CHAIN = np.eye(3)[[1, 2, 2]][:, None]


@pytest.mark.parametrize(("gamma", "first"), [(0.9, -1.9), (1, -2)])
def test_an_absorbing_state_ends_the_episode(gamma, first):
    chain = Task("chain", CHAIN, [-1, -1, 0], gamma, start=[1, 0, 0])
    table = runs(chain, {"name": "td", "alpha": [0, 0.1]}, 5000, 1, keep="weights")
    assert table["final_rmsve"][0] == pytest.approx(np.sqrt((first**2 + 1) / 2))
    assert_allclose(table["weights"][1], [first, -1, 0])


def test_an_absorbing_state_hides_no_divergence():
    moves = np.eye(3)[[[1, 1], [1, 2], [2, 2]]]
    task = Task("w_2w", moves, 0, 0.99, [[1], [2], [0]], [1, 0], start=[1, 0, 0], initial_weights=[1])
    assert runs(task, {"name": "td", "alpha": 0.1}, 10_000, 20)["diverged"].all()
    assert fastgtd.analyze(task, "td", alpha=0.1).expected_radius > 1


@given(st.integers(0, 1000), st.integers(1, 3), st.booleans())
def test_values_and_visits_are_those_of_the_fundamental_matrix(seed, n_absorbing, has_start):
    random, size = np.random.default_rng(seed), 4 + n_absorbing
    moves, rewards = random.dirichlet(np.ones(size), size), random.normal(size=(size, size))
    moves[4:], rewards[4:] = np.eye(size)[4:], 0
    start = random.dirichlet(np.ones(size)) if has_start else np.full(size, 1 / size)
    task = Task("t", moves[:, None], rewards[:, None], 1, start=start if has_start else None)
    visits, space = np.linalg.inv(np.eye(4) - moves[:4, :4]), geometry(task)
    assert_allclose(space.true_values[:4], visits @ (moves * rewards).sum(axis=1)[:4])
    assert_allclose(space.distribution[:4], start[:4] @ visits / (start[:4] @ visits).sum())


def test_a_new_start_and_a_file_keep_the_endings(tmp_path):
    chain = Task("chain", CHAIN, [-1, -1, 0], 0.9, start=[1, 0, 0])
    assert geometry(chain.replace(start=[0, 1, 0])).distribution.tolist() == [0, 1, 0]
    assert geometry(chain.replace(discount=0.5)).true_values.tolist() == [-1.5, -1, 0]
    fastgtd.save_task(chain, tmp_path / "chain.npz")
    assert fastgtd.make_task(tmp_path / "chain.npz").fingerprint == chain.fingerprint


def test_a_new_discount_keeps_endings_that_have_discount_0():
    lake = fastgtd.from_gymnasium("FrozenLake-v1", 0.9, "uniform", "uniform")
    assert lake.replace(discount=0.99).fingerprint == fastgtd.from_gymnasium("FrozenLake-v1", 0.99).fingerprint
    assert geometry(Task("myopic", [[[1]]], 1, 0).replace(discount=0.5)).true_values == 2


def test_a_new_start_moves_restarts_and_no_other_transition():
    cycle, paid = np.eye(3)[[1, 2, 0]][:, None], np.zeros((3, 1, 3))
    paid[2, 0, 0] = 4
    shorter = Task("t", cycle, paid, [[1], [1], [0]], start=[1, 0, 0]).replace(start=[0, 1, 0]).replace(discount=0.5)
    assert geometry(shorter).distribution.tolist() == [0, 0.5, 0.5]
    assert geometry(shorter).true_values.tolist() == [1, 2, 4]
    assert (Task("t", cycle, paid, [[1], [1], [0]]).replace(start=[0, 1, 0]).transitions == cycle).all()


@pytest.mark.parametrize(
    ("moves", "behavior"), [([[1, 1], [0, 1], [2, 2]], [[0.5, 0.5], [0, 1], [1, 0]]), ([[1, 1], [2, 2], [1, 1]], None)]
)
def test_a_trap_that_hides_every_reward_is_refused(moves, behavior):
    task = Task("trap", np.eye(3)[moves], [1, 0, 0], 0.9, behavior=behavior, start=[1, 0, 0])
    with pytest.raises(fastgtd.InputError, match=r"trapped for good around state 1.*make every action lead back"):
        runs(task, {"name": "td", "alpha": 0.1}, 10)


def test_an_absorbing_state_with_a_reward_is_refused_unless_it_is_the_whole_task():
    with pytest.raises(fastgtd.InputError, match=r"State 2 is absorbing.*set its reward to 0"):
        Task("chain", CHAIN, [0, 0, 1], 0.9)
    assert geometry(Task("bandit", [[[1]]], 1, 0.5)).true_values == 2
