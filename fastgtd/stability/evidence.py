"""What a sample of runs shows of the Lyapunov exponent, and whether longer runs could show more."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Trial(NamedTuple):
    steps: int
    seeds: int


# Each is four times the work of the one before.
TRIALS = (Trial(40_000, 64), Trial(640_000, 16), Trial(2_560_000, 16), Trial(10_240_000, 16))
# In standard errors. On 16 seeds, chance gives this about once in 2,000 tries.
SIGNIFICANT = 4
# −E log|g| for a standard normal g: the most by which E log‖Pv‖ falls short of log‖P‖, for a standard normal v.
SHORTFALL = (np.euler_gamma + np.log(2)) / 2
# In e-folds of every run. Asking for these, and not for a rate, lets the step size set how long the runs must be.
LEAST_DECAY, LEAST_GROWTH = 1, 3
# Transient growth is polynomial, so its rate halves when the steps double.
STEADY = 0.75


def _error(sample: np.ndarray) -> float:
    # A run that reaches exactly 0 has a logarithm of −inf.
    return float(sample.std(ddof=1) / np.sqrt(len(sample))) if np.isfinite(sample).all() else 0.0


def _upper(sample: np.ndarray) -> float:
    return float(sample.mean()) + SIGNIFICANT * _error(sample)


@dataclass(frozen=True)
class Evidence:
    """Each seed's log growth from standard normal weights, in the first quarter, second quarter and second half."""

    trial: Trial
    growth: np.ndarray  # [3, seed]
    overflowed: bool

    @property
    def _rates(self) -> np.ndarray:
        return self.growth[1:].sum(axis=0) / (0.75 * self.trial.steps)

    @property
    def exponent(self) -> float:
        return float(self._rates.mean())

    @property
    def error(self) -> float:
        return _error(self._rates)

    @property
    def shrinks(self) -> bool:
        """A negative rate is not enough, since fast modes that die out can hide a slow one that grows.

        The exponent is at most E log‖P‖ / steps, for the product P of a run's updates, however short the run. So
        the whole product must contract, and with room to spare for a burst too rare to have been sampled.
        """
        if self.overflowed:
            return False
        total = self.growth.sum(axis=0)
        return _upper(total) + SHORTFALL < -LEAST_DECAY and _upper(self._rates) < 0

    @property
    def grows(self) -> bool:
        if self.overflowed:
            return True
        _, early, late = self.growth
        return -_upper(-early - late) > LEAST_GROWTH and _upper(late / 2 - STEADY * early) > 0

    @property
    def is_in_doubt(self) -> bool:
        return not (self.shrinks or self.grows)

    def may_grow(self, steps: int) -> bool:
        """Whether runs of `steps` could show growth, at the highest rate that this evidence allows."""
        return (self.exponent + SIGNIFICANT * self.error) * steps > LEAST_GROWTH

    def may_shrink(self, steps: int, allowance: float = SIGNIFICANT) -> bool:
        """Whether they could show decay, at `allowance` standard errors below the estimate."""
        return (self.exponent - allowance * self.error) * steps < -LEAST_DECAY - SHORTFALL
