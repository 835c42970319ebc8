"""Check that a user's rule is blind to an action that is not available.

Such an action repeats the features of one that is, which leaves any maximum right, and a sum over actions wrong.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fastgtd.algorithms.models import Model, n_weights
from fastgtd.algorithms.registry import Rule
from fastgtd.algorithms.step import Scalar
from fastgtd.digests import digest
from fastgtd.errors import InputError
from fastgtd.ir.leaves import Lag, Side
from fastgtd.learning.learner import Learner

TRIALS = 8


@dataclass(frozen=True)
class _Invented:
    """Random transitions, in which only the first `n_available` actions are."""

    time: int
    n_features: int
    n_available: int
    n_actions: int
    truncates: bool = False

    def _drawn(self, *name: object) -> np.random.Generator:
        return np.random.default_rng(int(digest(self.time, *name), 16))

    def field(self, name: str, lag: Lag) -> np.float64:
        drawn = self._drawn(name, lag)
        return np.float64(drawn.integers(self.n_available) if name == "action" else drawn.uniform(0.5, 1))

    def features(self, side: Side, lag: Lag, action: int) -> np.ndarray:
        action = int(self.field("action", lag)) if side == "x" else action * (action < self.n_available)
        return self._drawn(side == "next", lag, action).normal(size=self.n_features) / np.sqrt(self.n_features)

    def next_target(self, lag: Lag, action: int) -> float:
        return (action < self.n_available) / self.n_available

    def available(self, side: Side, lag: Lag, action: int) -> np.float64:
        return np.float64(action < self.n_available)

    def uniform(self, draw: int, count: int) -> np.ndarray:
        return self._drawn(draw).random(count or ())[()]


def require_heeding(rule: Rule, values: Mapping[str, Scalar], model: Model, n_features: int, n_actions: int) -> None:
    """Runs a few steps as Python, with and without one more action that is not available."""
    learner = Learner(rule, {**values, "steps": np.float64(TRIALS)}, model)
    size = n_weights(learner.setup.model, n_features)

    def learned(n_available: int, n_offered: int) -> np.ndarray:
        weights = np.random.default_rng(0).normal(size=size)
        state = {name: each.initial(learner.values, weights, size) for name, each in learner.variables.items()}
        for time in range(TRIALS):
            state, _ = learner.update(_Invented(time, n_features, n_available, n_offered), state)
        return state["w"] - weights

    with np.errstate(all="ignore"):
        for count in range(1, min(n_actions, 3)):
            try:
                without = learned(count, count)
            except (IndexError, ValueError):
                # It is written for the task's own number of actions.
                continue
            if not np.allclose(learned(count, n_actions), without, rtol=1e-6, atol=1e-12, equal_nan=True):
                raise InputError(
                    f"The rule {rule.name} counts actions that are not available. Where it sums over actions or shares "
                    "ties, multiply each action's weight by its entry of step.available or step.next_available."
                )
