"""Absorbing states, with which MDP toolboxes end an episode, turned into endings that lead to the next start."""

from dataclasses import replace

import numpy as np

from fastgtd.errors import InputError
from fastgtd.tasks import chains
from fastgtd.tasks.dynamics import Dynamics, Outcomes
from fastgtd.tasks.validation import MOST_OUTCOMES


def with_endings(given: Dynamics) -> Dynamics:
    """Entering an absorbing state ends the episode, and no episode starts in one."""
    state, action, probability, next_state = given.outcomes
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
    start, firsts = start / start.sum(), np.flatnonzero(start)
    enters = absorbing[next_state] & ~absorbing[state]
    copies = np.where(enters, len(firsts), 1)
    if copies.sum() > MOST_OUTCOMES:
        raise InputError(
            f"Each of {enters.sum():,} ways to end an episode leads to {len(firsts):,} start states, which makes over "
            f"{MOST_OUTCOMES:,} outcomes. Give a `start` on fewer states."
        )
    old = np.repeat(np.arange(len(state)), copies)
    outcomes, ends = Outcomes(state[old], action[old], probability[old], next_state[old]), enters[old]
    outcomes.next_state[ends] = np.tile(firsts, enters.sum())
    outcomes.probability[ends] *= start[outcomes.next_state[ends]]
    return replace(
        given, outcomes=outcomes, reward=given.reward[:, old], discount=given.discount[:, old] * ~ends, start=start
    )
