"""A task as a stream of transitions: the outcomes that the behavior can meet, as a rule sees them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastgtd.tasks.dynamics import Dynamics


@dataclass(frozen=True)
class Chain:
    """Outcomes, in groups of those that compete. Before its first step, a run is on a blank outcome.

    A group is a state's outcomes or, if the action `is_chosen` by the learner, those of a state and an action.
    Columns are made on request, since a large task's are large.
    """

    dynamics: Dynamics
    kept: np.ndarray | slice  # the numbers of the outcomes that can happen
    probability: np.ndarray
    actions: int  # rows of features for each state
    is_chosen: bool

    def _column(self, name: str) -> np.ndarray:
        return getattr(self.dynamics.outcomes, name)[self.kept]

    def slab(self, first: int, stop: int) -> "Chain":
        """Some of its outcomes, for their columns."""
        kept = slice(first, stop) if isinstance(self.kept, slice) else self.kept[first:stop]
        return replace(self, kept=kept, probability=self.probability[first:stop])

    @property
    def _groups_per_state(self) -> int:
        return self.actions if self.is_chosen else 1

    @property
    def group(self) -> np.ndarray:
        """The first group of each outcome's own state."""
        return self._column("state") * self._groups_per_state

    @cached_property
    def counts(self) -> np.ndarray:
        groups = self.group + self._column("action") if self.is_chosen else self.group
        return np.bincount(groups, minlength=self.dynamics.n_states * self._groups_per_state)

    @property
    def successor(self) -> np.ndarray:
        """The first group of the state that follows each outcome."""
        return self._column("next_state") * self._groups_per_state

    def _first_row(self, states: np.ndarray) -> np.ndarray:
        own = self.dynamics.own_state
        return (states if own is None else own[states]) * self.actions

    def rows(self, side: str) -> np.ndarray:
        """Each outcome's row of features, within its own task."""
        first = self._first_row(self._column("next_state" if side == "next" else "state"))
        return first + self._column("action") if side == "x" and self.actions > 1 else first

    def field(self, name: str) -> np.ndarray:
        """[policy, outcome]."""
        dynamics, state, action = self.dynamics, self._column("state"), self._column("action")
        columns = {
            "reward": lambda: dynamics.reward[:, self.kept],
            "gamma": lambda: dynamics.discount[:, self.kept],
            "pi": lambda: dynamics.targets[:, state, action] * dynamics.active[:, state],
            "b": lambda: dynamics.behavior[state, action],
            "rho": lambda: self.field("pi") / np.where((b := self.field("b")) > 0, b, np.inf),
            "interest": lambda: dynamics.interest[state],
            "active": lambda: 1.0 * dynamics.active[:, state],
            "action": lambda: 1.0 * action,
        }
        return np.broadcast_to(columns[name](), (len(dynamics.targets), len(state)))

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.flatnonzero(self.dynamics.start)

    @property
    def start_group(self) -> np.ndarray:
        return self._starts * self._groups_per_state

    @property
    def start_row(self) -> np.ndarray:
        return self._first_row(self._starts)

    @property
    def start_probability(self) -> np.ndarray:
        return self.dynamics.start[self._starts]

    @property
    def is_even(self) -> bool:
        """Whether the outcomes of each group are equally likely, to well within what a draw can resolve."""
        counts = self.counts[self.counts > 0]
        extremes = (each.reduceat(self.probability, np.cumsum(counts) - counts) for each in (np.minimum, np.maximum))
        return all((abs(each * counts - 1) < 1e-12).all() for each in extremes)


def chain_of(dynamics: Dynamics, by_action: bool, is_chosen: bool = False) -> Chain:
    chance = dynamics.outcomes.probability if is_chosen else dynamics.chance(dynamics.behavior)
    kept = slice(0, len(chance)) if chance.all() else np.flatnonzero(chance)
    return Chain(dynamics, kept, chance[kept], dynamics.n_actions if by_action else 1, is_chosen)
