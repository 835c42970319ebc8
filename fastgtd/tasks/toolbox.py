"""Tasks from arrays in the order that MDP toolboxes use, with the action first."""

from typing import Any

import numpy as np
from scipy import sparse

from fastgtd.errors import InputError
from fastgtd.tasks import validation
from fastgtd.tasks.dynamics import Outcomes
from fastgtd.tasks.model import Task


def _matrices(name: str, arrays: Any) -> list[sparse.csr_array]:
    """One square matrix for each action."""
    try:
        matrices = [sparse.csr_array(each, dtype=float) for each in arrays]
    except (TypeError, ValueError):
        matrices = []
    if not matrices or any(each.shape != (matrices[0].shape[0],) * 2 for each in matrices):
        raise InputError(f"`{name}` must be [actions, states, states], or a list of one square matrix for each action.")
    return matrices


def from_toolbox(
    transitions: Any,
    rewards: Any,
    discount: float,
    features: Any = None,
    target: Any = None,
    behavior: Any = None,
    *,
    name: str = "toolbox",
    **others: Any,
) -> Task:
    """The task with P[a, s, s′], given as one array or as a list of dense or sparse matrices.

    `rewards` is a number, [s], [s, a], or [a, s, s′] in either form. A policy is probabilities [s, a], or a list of
    one action for each state. The other arguments are those of `Task`.
    """
    matrices = [each.tocoo() for each in _matrices("transitions", transitions)]
    shape = matrices[0].shape[0], len(matrices)
    state, next_state, probability = (
        np.concatenate([getattr(each, part) for each in matrices]) for part in ("row", "col", "data")
    )
    action = np.repeat(np.arange(len(matrices)), [each.nnz for each in matrices])
    # An outcome that cannot happen, so that a last state or action with no entries is still counted.
    last = shape[0] - 1, shape[1] - 1, 0.0, 0
    outcomes = Outcomes(*map(np.append, (state, action, probability, next_state), last))

    rewards = validation.dense(rewards)
    if np.iterable(rewards) and np.ndim(next(iter(rewards), 0)) == 2:
        paid = _matrices("rewards", rewards)
        if (paid[0].shape[0], len(paid)) != shape:
            raise InputError("`rewards` has a matrix for each action, and so must have the shape of `transitions`.")
        rewards = sparse.vstack(paid, format="csr")[outcomes.action * shape[0] + outcomes.state, outcomes.next_state]
    else:
        rewards = validation.floats("rewards", rewards, (), shape[:1], shape)

    def probabilities(what: str, policy: Any) -> Any:
        if policy is None:
            return None
        policy = validation.numbers(what, policy)
        is_listed = policy.shape == shape[:1] and not (policy % 1).any()
        return validation.one_hot(what, policy, shape[1]) if is_listed else policy

    policies = probabilities("target", target), probabilities("behavior", behavior)
    return Task(name, outcomes, rewards, discount, features, *policies, **others)
