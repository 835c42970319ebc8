"""Endings: transitions with discount 0 that lead to the next start. An absorbing state is turned into them."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from fastgtd.errors import InputError
from fastgtd.tasks import chains
from fastgtd.tasks.dynamics import Dynamics, Outcomes
from fastgtd.tasks.validation import MOST_OUTCOMES


def with_endings(given: Dynamics) -> Dynamics:
    """Entering an absorbing state ends the episode, and no episode starts in one."""
    state, _, _, next_state = given.outcomes
    absorbing = np.ones(given.n_states, bool)
    absorbing[state[state != next_state]] = False
    # A task that starts nowhere else, such as a bandit, has no episodes.
    if not absorbing.any() or not given.start[~absorbing].any():
        return given
    absorbing &= chains.reached(given.chain(np.ones_like(given.behavior)), given.start > 0)
    if not absorbing.any():
        return given
    if (pays := absorbing[state] & given.reward.any(axis=0)).any():
        raise InputError(
            f"State {state[pays][0]} is absorbing and has a reward, so a run would stay there for good. To end the "
            "episode there, set its reward to 0, and pay any last reward on the transitions that lead to it."
        )

    start = given.start * ~absorbing
    return _restarting(replace(given, start=start / start.sum()), absorbing[next_state] & ~absorbing[state])


def with_moved_restarts(given: Dynamics, old_start: np.ndarray) -> Dynamics:
    """If every transition with discount 0 leads to `old_start`, the task in which they lead to its own start."""
    ends = given.discount.max(axis=0) == 0
    if ends.all() or not ends.any() or not given.active.all() or (given.start == old_start).all():
        return given
    _, _, probability, next_state = given.outcomes
    landing = sparse.csr_array((probability[ends], (given.pair[ends], next_state[ends]))).tocoo()
    expected = np.bincount(landing.row, landing.data)[landing.row] * old_start[landing.col]
    return _restarting(given, ends) if np.allclose(landing.data, expected, atol=0) else given


def _restarting(given: Dynamics, ending: np.ndarray) -> Dynamics:
    """The outcomes that are `ending` get discount 0, and lead to the start."""
    (state, action, probability, next_state), firsts = given.outcomes, np.flatnonzero(given.start)
    copies = np.where(ending, len(firsts), 1)
    if copies.sum() > MOST_OUTCOMES:
        raise InputError(
            f"Each of {ending.sum():,} ways to end an episode leads to {len(firsts):,} start states, which makes over "
            f"{MOST_OUTCOMES:,} outcomes. Give a `start` on fewer states."
        )
    old = np.repeat(np.arange(len(state)), copies)
    outcomes, ends = Outcomes(state[old], action[old], probability[old], next_state[old]), ending[old]
    outcomes.next_state[ends] = np.tile(firsts, ending.sum())
    outcomes.probability[ends] *= given.start[outcomes.next_state[ends]]
    return replace(given, outcomes=outcomes, reward=given.reward[:, old], discount=given.discount[:, old] * ~ends)
