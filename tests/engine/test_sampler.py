import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastgtd
from fastgtd.experience.alias import UNIT, alias_table
from fastgtd.ir.operations import GOLDEN, splitmix
from tests.support import runs


def test_splitmix_gives_its_published_outputs():
    # Vigna's splitmix64.c, from the state 1234567.
    states = 1234567 + np.arange(3, dtype=np.uint64) * GOLDEN
    assert splitmix(states).tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@given(st.lists(st.lists(st.floats(1e-12, 1), min_size=1, max_size=12), min_size=1, max_size=6))
def test_alias_tables_hold_each_distribution(groups):
    counts = np.array([len(group) for group in groups])
    threshold, alias = alias_table(np.concatenate(groups), counts)
    kept = threshold / UNIT
    implied = (kept + np.bincount(alias, 1 - kept, len(kept))) / np.repeat(counts, counts)
    np.testing.assert_allclose(implied, np.concatenate([np.divide(g, sum(g)) for g in groups]), rtol=0, atol=2e-9)
    owner = np.repeat(np.arange(len(groups)), counts)
    assert (owner[alias] == owner).all()


@fastgtd.rule
def tally(step, state):
    """The reward names the next state and action, and the features name the state."""
    which = np.arange(24.0)
    state.w += np.where(which == step.reward + step.x @ which, 1.0, 0.0)


def tallies(steps, seeds):
    random = np.random.default_rng(0)
    transitions, behavior = random.dirichlet(np.ones(3), (3, 2)), random.dirichlet([2, 2], 3)
    rewards = np.broadcast_to(np.arange(6).reshape(2, 3), (3, 2, 3))
    task = fastgtd.Task("tally", transitions, rewards, 0.5, np.eye(24)[[0, 6, 12]], behavior=behavior)
    counts = np.stack(runs(task, tally, steps, seeds, keep="weights")["weights"])[:, :18].reshape(-1, 3, 6)
    return counts, (behavior[..., None] * transitions).reshape(3, 6)


@pytest.mark.parametrize(("steps", "seeds"), [(4_000_000, 1), (50, 20_000)])
def test_transitions_pass_a_chi_square_test(steps, seeds):
    counts, chances = tallies(steps, seeds)
    observed = counts.sum(axis=0)
    assert observed.sum() == steps * seeds
    test = stats.chisquare(observed.ravel(), (observed.sum(axis=1, keepdims=True) * chances).ravel(), ddof=2)
    assert test.pvalue > 1e-3


@pytest.mark.parametrize("steps", [1, 200])
def test_neighbouring_seeds_are_uncorrelated(steps):
    counts = tallies(steps, 20_000)[0].reshape(20_000, -1).sum(axis=1, where=np.arange(18) % 2 == 0)
    for gap in (1, 2, 256):
        assert abs(np.corrcoef(counts[:-gap], counts[gap:])[0, 1]) < 4 / np.sqrt(20_000)
