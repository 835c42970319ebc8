"""A task apart from its features: outcomes, policies, and the exact quantities that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastgtd.errors import InputError
from fastgtd.tasks import chains

# Up to this size of P[s, a, s′], a task's chains are dense arrays.
MOST_DENSE_ENTRIES = 8192


class Outcomes(NamedTuple):
    """What can follow each state and action, an entry an outcome. Two outcomes may share a next state."""

    state: np.ndarray
    action: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray


class Values(NamedTuple):
    """What one target policy is worth. `discounted[row, s′]` and `reward[row]` look one step ahead."""

    discounted: chains.Matrix
    reward: np.ndarray
    values: np.ndarray
    horizon: np.ndarray


@dataclass(frozen=True, eq=False)
class Dynamics:
    outcomes: Outcomes  # in order of state, then action
    reward: np.ndarray  # [policy, outcome]
    discount: np.ndarray  # [policy, outcome]
    targets: np.ndarray  # [policy, state, action]
    active: np.ndarray  # [policy, state]
    behavior: np.ndarray  # [state, action]
    start: np.ndarray  # [state]
    interest: np.ndarray  # [state]
    available: np.ndarray | None = None  # [state, action]; any others have no outcomes
    own_state: np.ndarray | None = None  # where several tasks lie side by side: each state's number in its own

    @property
    def n_states(self) -> int:
        return self.behavior.shape[0]

    @property
    def n_actions(self) -> int:
        return self.behavior.shape[1]

    @property
    def is_small(self) -> bool:
        return self.n_states * self.behavior.size <= MOST_DENSE_ENTRIES

    @cached_property
    def pair(self) -> np.ndarray:
        """Each outcome's state and action, as one number."""
        return self.outcomes.state * self.n_actions + self.outcomes.action

    def chance(self, policy: np.ndarray) -> np.ndarray:
        """Each outcome's probability, given its state."""
        return policy.ravel()[self.pair] * self.outcomes.probability

    @property
    def allowed(self) -> np.ndarray:
        """Whether each action is available in each state."""
        return np.ones(self.behavior.shape, bool) if self.available is None else self.available

    def chain(self, policy: np.ndarray) -> chains.Matrix:
        return self._matrix(self.chance(policy), self.outcomes.state, self.n_states)

    @cached_property
    def reachable(self) -> np.ndarray:
        return self.start > 0 if self.start.all() else chains.reached(self.chain(self.behavior), self.start > 0)

    @cached_property
    def distribution(self) -> np.ndarray:
        return chains.stationary(self.chain(self.behavior), self.reachable)

    @cached_property
    def largest_reward(self) -> float:
        is_all = self.reachable.all() and self.behavior.all()
        met = slice(None) if is_all else self.reachable[self.outcomes.state] & (self.chance(self.behavior) > 0)
        return float(abs(self.reward[:, met]).max())

    def worth(self, target: np.ndarray, policy: int = 0) -> Values:
        """The state values of `target`, under the rewards and discounts of `policy`."""
        chance, state = self.chance(target), self.outcomes.state
        discounted = self._matrix(chance * self.discount[policy], state, self.n_states)
        reward = np.bincount(state, chance * self.reward[policy], self.n_states)
        return Values(discounted, reward, *chains.evaluate(discounted, reward))

    @cached_property
    def state_values(self) -> list[Values]:
        return [self._finite(self.worth(target, policy)) for policy, target in enumerate(self.targets)]

    @cached_property
    def action_values(self) -> list[Values]:
        return [self._one_step_before(values, policy) for policy, values in enumerate(self.state_values)]

    @cached_property
    def optimal(self) -> "Dynamics":
        """The same, with the optimal policy as the target, by policy iteration. Ties are shared evenly."""
        if len(self.targets) > 1:
            raise InputError("Control needs one reward to maximise, and this task has several policies.")
        target, before = self.allowed / self.allowed.sum(axis=1, keepdims=True), None
        while True:
            worth = self._finite(self.worth(target))
            q = self._one_step_before(worth, 0).values.reshape(target.shape)
            slack = 1e-11 * abs(q).max()
            q = np.where(self.allowed, q, -np.inf)
            best = q >= q.max(axis=1, keepdims=True) - slack
            target = best / best.sum(axis=1, keepdims=True)
            if before is not None and (worth.values <= before + slack).all():
                return replace(self, targets=target[None])
            before = worth.values

    def require_coverage(self) -> None:
        if self.behavior.all():
            return
        uncovered = (self.targets > 0) & (self.behavior == 0) & (self.active & self.reachable)[..., None]
        if uncovered.any():
            _, state, action = np.argwhere(uncovered)[0]
            raise InputError(
                f"In state {state} the target takes action {action}, which the behavior never takes, "
                "so nothing can be learned about it. Give the behavior some probability there."
            )

    def require_coverage_for_control(self) -> None:
        uncovered = self.allowed & (self.behavior == 0) & self.reachable[:, None]
        if uncovered.any():
            state, action = np.argwhere(uncovered)[0]
            raise InputError(
                f"In state {state} the behavior never takes action {action}, so control would bootstrap from a value "
                "that is never learned. Give the behavior some probability there, rule it out with `available`, or "
                "set `exploration`."
            )

    def require_lasting_rewards(self) -> None:
        """A trap with no reward is where episodes were meant to end, and would take all the errors' weight."""
        if self.distribution.all() or not self.largest_reward:
            return
        lasts = self.distribution[self.outcomes.state] * self.chance(self.behavior) > 0
        if not self.reward[:, lasts].any():
            raise InputError(
                f"The behavior is trapped for good around state {self.distribution.argmax()}, where nothing is paid, "
                "and the errors would count nothing else. To end episodes there, make every action lead back to it."
            )

    def _finite(self, worth: Values) -> Values:
        if not (unbounded := np.isinf(worth.horizon)).any():
            return worth
        if (unbounded & self.reachable).any():
            raise InputError(
                f"From state {np.argmax(unbounded & self.reachable)} the target can go on forever with no discount, "
                "so its values are not defined. Use a discount below 1, or 0 on a transition that ends the episode."
            )
        return worth._replace(
            values=np.where(unbounded, 0, worth.values), horizon=np.where(unbounded, 0, worth.horizon)
        )

    def _one_step_before(self, worth: Values, policy: int) -> Values:
        probability, pairs = self.outcomes.probability, self.behavior.size
        discounted = self._matrix(probability * self.discount[policy], self.pair, pairs)
        reward = np.bincount(self.pair, probability * self.reward[policy], pairs)
        return Values(discounted, reward, reward + discounted @ worth.values, 1 + discounted @ worth.horizon)

    def _matrix(self, entries: np.ndarray, rows: np.ndarray, n_rows: int) -> chains.Matrix:
        if self.is_small:
            cells = rows * self.n_states + self.outcomes.next_state
            return np.bincount(cells, entries, n_rows * self.n_states).reshape(n_rows, -1)
        return sparse.csr_array((entries, (rows, self.outcomes.next_state)), shape=(n_rows, self.n_states))
