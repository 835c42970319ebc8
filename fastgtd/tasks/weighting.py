"""How much each state, or each state and action, counts in the errors."""

from typing import Any

import numpy as np

from fastgtd.errors import InputError, spelling
from fastgtd.tasks import chains, validation
from fastgtd.tasks.dynamics import Dynamics

DEFAULT = "behavior"
NAMED = (DEFAULT, "target", "uniform", "interest", "emphatic")
Weighting = str | np.ndarray


def checked_weighting(weighting: Any, dynamics: Dynamics) -> Weighting:
    if isinstance(weighting, str):
        return spelling(weighting, NAMED, "weighting")
    weights = validation.within(
        "weighting", validation.numbers("weighting", weighting, dynamics.start.shape), 0, np.inf
    )
    if (unseen := (weights > 0) & ~dynamics.reachable).any():
        raise InputError(
            f"`weighting` counts state {np.argmax(unseen)}, from which no run takes a step. Give it 0, or use "
            '"uniform", which counts all the other states evenly.'
        )
    return weights


def is_default(weighting: object) -> bool:
    return isinstance(weighting, str) and weighting == DEFAULT


def shares(weighting: Weighting, dynamics: Dynamics, policy: int, by_action: bool) -> np.ndarray:
    """Over the states, or with `by_action` over the states and actions. They sum to 1."""
    name = weighting if isinstance(weighting, str) else "given"
    target, active, actions = dynamics.targets[policy], dynamics.active[policy], dynamics.behavior
    match name:
        case "given":
            states = np.asarray(weighting)
        case "target":
            # Where the policy is not active it has no say, and the behavior goes on.
            actions = np.where(active[:, None], target, actions)
            chain = dynamics.chain(actions)
            states = chains.stationary(chain, chains.reached(chain, dynamics.start > 0), "target")
        case "uniform":
            states, actions = 1.0 * dynamics.reachable, (actions > 0) / (actions > 0).sum(axis=1, keepdims=True)
        case _:
            states = dynamics.distribution * (1 if name == DEFAULT else dynamics.interest)
    states = states * active
    if not states.any():
        where = f"where policy {policy} is active" if not active.all() else "that matters"
        raise InputError(f"The {name} weighting gives no weight to any state {where}. Choose another `weighting`.")
    states = states / states.sum()
    weights = (states[:, None] * actions).ravel() if by_action else states
    if name != "emphatic":
        return weights

    # The follow-on trace's mean: the interest, and what flows on from it under the target.
    arriving = (dynamics.action_values if by_action else dynamics.state_values)[policy].discounted.T @ weights
    met = np.flatnonzero(dynamics.reachable)
    onward = dynamics.state_values[policy].discounted[met][:, met].T
    arriving[met] = np.maximum(chains.resolvent(onward, arriving[met, None])[:, 0], 0)
    weights = weights + ((arriving[:, None] * target).ravel() if by_action else arriving)
    return weights / weights.sum()
