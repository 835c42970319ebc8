"""Many small tasks as one, so that NumPy is called once for all of them. Each gets the bits that it would alone."""

from collections.abc import Iterable, Sequence

import numpy as np

from fastgtd.tasks import chains
from fastgtd.tasks.dynamics import Dynamics, Outcomes, Values

MOST_NUMBERS = 500_000


def side_by_side(parts: Sequence[Dynamics]) -> Dynamics:
    """One task that has all their states, in order. They have the same actions and numbers of policies."""
    if len(parts) == 1:
        return parts[0]
    sizes = np.array([each.n_states for each in parts])
    first_states = np.cumsum(sizes) - sizes
    shift = np.repeat(first_states, [len(each.outcomes.state) for each in parts])
    state, action, probability, next_state = map(np.concatenate, zip(*(each.outcomes for each in parts)))

    def joined(name: str, axis: int = 0) -> np.ndarray:
        return np.concatenate([getattr(each, name) for each in parts], axis)

    return Dynamics(
        Outcomes(state + shift, action, probability, next_state + shift),
        **{name: joined(name, axis=1) for name in ("reward", "discount", "targets", "active")},
        **{name: joined(name) for name in ("behavior", "start", "interest")},
        own_state=np.arange(sizes.sum()) - np.repeat(first_states, sizes),
    )


def work_out(parts: Iterable[Dynamics]) -> None:
    """Fills in the distributions and state values of those that are small, which they would compute one by one."""
    by_shape: dict[tuple[int, ...], list[Dynamics]] = {}
    for each in dict.fromkeys(parts):
        if each.is_small and "distribution" not in vars(each):
            by_shape.setdefault(each.targets.shape, []).append(each)
    for (_, size, _), alike in by_shape.items():
        # In slabs, which bound the memory.
        for first in range(0, len(alike) - 1, count := MOST_NUMBERS // size**2):
            _work_out(alike[first : first + count], size)


def _work_out(parts: list[Dynamics], size: int) -> None:
    whole = side_by_side(parts)
    state, next_state = whole.outcomes.state, whole.outcomes.next_state % size

    def matrices(entries: np.ndarray) -> np.ndarray:
        return np.bincount(state * size + next_state, entries, whole.n_states * size).reshape(-1, size, size)

    behavior = matrices(whole.chance(whole.behavior))
    reachable = chains.reached(behavior, whole.start.reshape(-1, size) > 0)
    distribution, worths = chains.stationary(behavior, reachable), []
    for target, rewards, discount in zip(whole.targets, whole.reward, whole.discount):
        chance = whole.chance(target)
        discounted, reward = matrices(chance * discount), np.bincount(state, chance * rewards).reshape(-1, size)
        worths.append(Values(discounted, reward, *chains.evaluate(discounted, reward)))
    is_finite = np.all([np.isfinite(each.horizon).all(axis=1) for each in worths], axis=0)
    for number, each in enumerate(parts):
        vars(each).update(reachable=reachable[number], distribution=distribution[number])
        if is_finite[number]:
            vars(each)["state_values"] = [Values(*(array[number] for array in worth)) for worth in worths]
