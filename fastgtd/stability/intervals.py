"""Searches for the intervals of stable step sizes. A `unit` is the step size that the features' length suggests."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from fastgtd.stability.evidence import SIGNIFICANT, Evidence, Trial

Interval = tuple[float, float]

# The step sizes tried first, as powers of two times the unit. They are closest where the ends usually lie.
EXACT_GRID = (-20, -14, -10, -8, *range(-6, 13))
SAMPLED_GRID = (*np.arange(-12, 4, 0.5), 4, 6, 8, 10, 12)
TOLERANCE = 1e-3
# A sampled end is moved by this many octaves at a time, and looks ahead by as many as the grid's own spacing.
FINE, COARSE = 1 / 16, 0.5


def exact_intervals(is_stable: Callable[[float], bool | None], unit: float) -> list[Interval]:
    """`is_stable` gives None where it cannot tell. An interval starts at 0 if no smaller step is unstable."""

    def end(inside: float, outside: float) -> float:
        while abs(outside - inside) > TOLERANCE * inside:
            middle = float(np.sqrt(inside * outside))
            inside, outside = (middle, outside) if is_stable(middle) else (inside, middle)
        return inside

    grid = [float(unit * 2.0**power) for power in EXACT_GRID]
    found = {alpha: is_stable(alpha) for alpha in reversed(grid)}
    intervals = []
    for stable, group in groupby(range(len(grid)), lambda place: found[grid[place]]):
        if stable:
            places = list(group)
            first, last = places[0], places[-1]
            is_first = all(found[alpha] is None for alpha in grid[:first])
            low = 0.0 if is_first else end(grid[first], grid[first - 1])
            intervals.append((low, np.inf if last == len(grid) - 1 else end(grid[last], grid[last + 1])))
    return intervals


class SampledSearch:
    """The step sizes that are shown to be stable almost surely. Only those that could move an end are run longer.

    `proven` are stable without sampling. Below `averaged`, the expected update is stable at every step size.
    """

    def __init__(
        self,
        sample: Callable[[list[float], Trial], list[Evidence]],
        trials: Sequence[Trial],
        unit: float,
        proven: list[Interval],
        averaged: float,
    ) -> None:
        self._sample, self._trials, self._unit, self._proven, self._averaged = sample, trials, unit, proven, averaged
        self.grid = [self._alpha(power) for power in SAMPLED_GRID]
        self.found: dict[float, Evidence] = {}

    def _alpha(self, power: float) -> float:
        return float(self._unit * 2.0**power)

    def intervals(self) -> list[Interval]:
        while due := {alpha: trial for alpha in self._candidates() if (trial := self._next_trial(alpha))}:
            trial = min(due.values())
            alphas = sorted(alpha for alpha in due if due[alpha] == trial)
            self.found.update(zip(alphas, self._sample(alphas, trial)))
        return self._joined()

    def _tried_between(self, low: float, high: float) -> list[Evidence]:
        return [each for alpha, each in self.found.items() if low < alpha < high]

    def _grows_between(self, low: float, high: float) -> bool:
        return any(each.grows for each in self._tried_between(low, high))

    def _joined(self) -> list[Interval]:
        pieces = sorted([*self._proven, *((alpha, alpha) for alpha, each in self.found.items() if each.shrinks)])
        joined = pieces[:1]
        for low, high in pieces[1:]:
            start, end = joined[-1]
            # Doubt in a gap no wider than the grid's says no more against it than not having looked.
            is_close = low <= end * 2**COARSE * (1 + TOLERANCE)
            if not (self._grows_between(end, low) if is_close else self._tried_between(end, low)):
                joined[-1] = start, max(end, high)
            else:
                joined.append((low, high))
        # As alpha falls, runs follow the expected update, and move too slowly to sample.
        if joined and joined[0][0] <= self._averaged and not self._grows_between(0, joined[0][0]):
            joined[0] = 0.0, joined[0][1]
        return [(low, np.inf if high >= self.grid[-1] else high) for low, high in joined]

    def _candidates(self) -> list[float]:
        """The grid, and finer steps outward from each end, less what is known to be stable."""
        intervals, alphas = self._joined(), list(self.grid)
        for interval in intervals if self.found else ():
            for end, outward in zip(interval, (-FINE, FINE)):
                if 0 < end < np.inf and not (outward < 0 and end <= self.grid[0]):
                    nearest = round(np.log2(end / self._unit) / FINE) * FINE
                    ahead = [self._alpha(nearest + outward * count) for count in range(round(COARSE / FINE))]
                    alphas += [each for each in ahead if not self._grows_between(*sorted((end, each)))]
        return [alpha for alpha in alphas if not any(low <= alpha <= high for low, high in intervals)]

    def _next_trial(self, alpha: float) -> Trial | None:
        if (evidence := self.found.get(alpha)) is None:
            return self._trials[0]
        longer = [each for each in self._trials if each > evidence.trial]
        # Some step size near an end is always in doubt, so the dearest trial is kept for those that look stable.
        allowance = SIGNIFICANT if len(longer) > 1 else -1
        is_worth_it = longer and evidence.is_in_doubt and evidence.may_shrink(longer[-1].steps, allowance)
        return longer[0] if is_worth_it else None
