"""Importance-sampling ratios: how wild a task's are, and recognizers, which tame them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastgtd.algorithms.parameters import Parameter, whole
from fastgtd.errors import InputError
from fastgtd.tasks import validation
from fastgtd.tasks.model import Task

if TYPE_CHECKING:
    import pandas as pd

    from fastgtd.tasks.registry import TaskLike


def with_recognizer(task: Task, recognizer: Any) -> Task:
    """The task whose target is the behavior, filtered by c[s, a] or c[a]: π = cb/Σcb (Precup et al. 2006)."""
    if task.n_policies > 1:
        shapes = [task.dynamics.targets.shape, task.behavior.shape, (task.n_actions,)]
    else:
        shapes = [task.behavior.shape, (task.n_actions,)]
    weights = (
        validation.within("recognizer", validation.numbers("recognizer", recognizer, *shapes), 0, 1) * task.behavior
    )
    weights = np.broadcast_to(weights, task.dynamics.targets.shape)
    mass = weights.sum(axis=-1, keepdims=True)
    empty = (mass[..., 0] == 0) & task.dynamics.reachable & task.dynamics.active
    if empty.any():
        raise InputError(
            f"In state {np.argwhere(empty)[0][1]} the recognizer accepts nothing that the behavior does. "
            "Recognise at least one action there."
        )
    return task.replace(target=np.where(mass > 0, weights / np.where(mass > 0, mass, 1), task.behavior))


def ratio_statistics(task: "TaskLike", n: int = 10, seed: int = 0) -> "pd.DataFrame":
    """The exact mean, largest value and variance of ρ, and of its product over up to `n` steps.

    A row is a policy and a number of steps. Products start in the stationary distribution, and stop
    growing where the return ends.
    """
    import pandas as pd

    from fastgtd.tasks.registry import one_task

    n = Parameter("n", range=whole(1, 100_000), is_integer=True).checked(n, "ratio_statistics")
    dynamics = one_task(task, seed).dynamics
    state, _, _, next_state = dynamics.outcomes
    chance = dynamics.chance(dynamics.behavior)
    rows = []
    for policy, target in enumerate(dynamics.targets):
        rho = np.divide(dynamics.chance(target), chance, out=np.zeros_like(chance), where=chance > 0)
        weight = dynamics.distribution * dynamics.active[policy]
        goes_on = dynamics.discount[policy] > 0
        ones: Any = np.ones(dynamics.n_states)
        mean = square = largest = ones
        for steps in range(1, n + 1):
            with np.errstate(over="ignore", invalid="ignore"):
                later = (np.where(goes_on & (rho > 0), each[next_state], 1) for each in (mean, square, largest))
                mean = np.bincount(state, chance * rho * next(later))
                square = np.bincount(state, chance * rho**2 * next(later))
                largest = np.maximum.reduceat(rho * next(later), np.searchsorted(state, range(len(weight))))
            met = weight > 0
            first, second = (np.average(each[met], weights=weight[met]) for each in (mean, square))
            rows.append((policy, steps, first, largest[met].max(), max(second - first**2, 0.0)))
    return pd.DataFrame(rows, columns=["policy", "steps", "mean", "largest", "variance"])
