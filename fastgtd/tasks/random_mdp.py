"""Random MDPs."""

from typing import Annotated, Literal

import numpy as np
from scipy import sparse

from fastgtd.algorithms.parameters import BelowOne, Fraction, whole
from fastgtd.errors import InputError
from fastgtd.tasks.dynamics import Outcomes
from fastgtd.tasks.model import Task
from fastgtd.tasks.registry import builtin
from fastgtd.tasks.validation import require_size

Size = Annotated[int, whole(1, 10**15)]


@builtin
def random_mdp(
    seed: int,
    states: Size = 30,
    actions: Size = 4,
    branching: Size = 4,
    n_features: Size = 8,
    active_features: Size | None = None,
    feature_values: Literal["uniform", "normal"] = "uniform",
    gamma: BelowOne = 0.95,
    mismatch: Fraction = 0.5,
) -> Task:
    """A random MDP for each seed, or the one that `instance` picks (after Dann, Neumann and Peters 2014).

    The target is the behavior, moved `mismatch` of the way to a random deterministic policy.
    """
    if active_features and active_features > n_features:
        raise InputError(f"active_features = {active_features} must be at most n_features = {n_features}.")
    require_size(states, states * actions * branching, n_features, states * (active_features or n_features))
    random = np.random.default_rng(seed)

    def distributions(*shape: int) -> np.ndarray:
        weights = 1 - random.random(shape)
        return weights / weights.sum(axis=-1, keepdims=True)

    next_state = random.integers(states, size=(states, actions, branching))
    # One ring through all the states keeps each of them reachable.
    next_state[:, 0, 0] = np.roll(np.arange(states), -1)
    state, action, _ = np.indices(next_state.shape, np.int32).reshape(3, -1)
    outcomes = Outcomes(state, action, distributions(states, actions, branching).ravel(), next_state.ravel())
    rewards = random.random((states, actions))[state, action]
    behavior = distributions(states, actions)
    preferred = np.arange(actions) == random.integers(actions, size=(states, 1))
    target = (1 - mismatch) * behavior + mismatch * preferred

    if active_features:
        # As in tile coding, one feature is on in each of `active_features` groups.
        edges = np.arange(active_features + 1) * n_features // active_features
        on = random.integers(edges[:-1], edges[1:], size=(states, active_features))
        row_starts = np.arange(states + 1) * active_features
        features = sparse.csr_array((np.ones(on.size), on.ravel(), row_starts), shape=(states, n_features))
    elif feature_values == "normal":
        features = random.normal(size=(states, n_features)) / np.sqrt(n_features)
    else:
        features = np.column_stack([random.random((states, n_features - 1)), np.ones(states)])
    return Task("random_mdp", outcomes, rewards, gamma, features, target, behavior)
