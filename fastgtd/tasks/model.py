"""The finite task."""

import copy
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fastgtd.algorithms.models import Linear, Model, n_weights
from fastgtd.digests import digest_bytes
from fastgtd.errors import InputError, respelled
from fastgtd.tasks import validation
from fastgtd.tasks.dynamics import Dynamics, Outcomes

OF_DYNAMICS = ("transitions", "rewards", "discount", "target", "behavior", "start", "interest", "active")


class Task:
    """A finite MDP with features, a behavior policy, and a target policy or several.

    `transitions` is P[s, a, s′], or `Outcomes`. `rewards` and `discount` are each a number, [s, a] or
    [s, a, s′], or with `Outcomes` one per outcome. An episode ends on a transition with discount 0, which
    leads to the next episode's start. `features` is [s, d], dense or sparse, or [s, a, d] for action values;
    None is tabular. Policies are [s, a], or [a] for the same in every state. The behavior and `start` are
    uniform by default, and the target is the behavior. Several targets [k, s, a] learn from one stream,
    each only where `active`[k, s].
    """

    def __init__(
        self,
        name: str,
        transitions: ArrayLike | Outcomes,
        rewards: ArrayLike,
        discount: ArrayLike,
        features: Any = None,
        target: ArrayLike | None = None,
        behavior: ArrayLike | None = None,
        start: ArrayLike | None = None,
        initial_weights: ArrayLike | None = None,
        *,
        interest: ArrayLike | None = None,
        active: ArrayLike | None = None,
        model: Model = Linear(),  # noqa: B008
    ) -> None:
        self.name, self.model = str(name), model
        self.dynamics = _dynamics(transitions, rewards, discount, target, behavior, start, interest, active)
        self._set_features(features, initial_weights)

    def _set_features(self, features: Any, initial_weights: ArrayLike | None) -> None:
        self.feature_rows, self.by_action = validation.feature_rows(features, self.n_states, self.n_actions)
        shape = (n_weights(self.model, self.n_features),)
        given = np.zeros(shape) if initial_weights is None else initial_weights
        self.initial_weights = np.broadcast_to(validation.numbers("initial_weights", given, shape, ()), shape)
        if not self.is_sparse:
            # Exact answers are kept, and an edit in place would leave them stale.
            self.feature_rows.flags.writeable = False

    def __repr__(self) -> str:
        return f"<Task {self.name!r}: {self.n_states} states, {self.n_actions} actions, {self.n_features} features>"

    @property
    def n_states(self) -> int:
        return self.dynamics.n_states

    @property
    def n_actions(self) -> int:
        return self.dynamics.n_actions

    @property
    def n_features(self) -> int:
        return self.feature_rows.shape[1]

    @property
    def n_policies(self) -> int:
        return len(self.dynamics.targets)

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.feature_rows)

    @property
    def features(self) -> Any:
        if self.by_action and not self.is_sparse:
            return self.feature_rows.reshape(self.n_states, self.n_actions, -1)
        return self.feature_rows

    @property
    def target(self) -> np.ndarray:
        return self.dynamics.targets[0] if self.n_policies == 1 else self.dynamics.targets

    @property
    def behavior(self) -> np.ndarray:
        return self.dynamics.behavior

    @property
    def transitions(self) -> np.ndarray:
        """P[s, a, s′], made on request."""
        state, action, probability, next_state = self.dynamics.outcomes
        table = np.zeros((self.n_states, self.n_actions, self.n_states))
        np.add.at(table, (state, action, next_state), probability)
        return table

    def arguments(self) -> dict[str, Any]:
        """What would build this task again, apart from its name and model."""
        dynamics = self.dynamics
        return {
            "transitions": dynamics.outcomes,
            "rewards": dynamics.reward,
            "discount": dynamics.discount,
            "target": dynamics.targets,
            "behavior": dynamics.behavior,
            "start": dynamics.start,
            "interest": dynamics.interest,
            "active": dynamics.active,
            "features": self.features,
            "initial_weights": self.initial_weights,
        }

    def replace(self, **changes: Any) -> "Task":
        """A copy with some of the constructor's arguments changed."""
        changes = respelled(changes, ["name", *self.arguments()], "argument of Task")
        task = copy.copy(self)
        for cached in ("fingerprint", "with_actions"):
            vars(task).pop(cached, None)
        task.name = changes.get("name", self.name)
        arguments = self.arguments() | changes
        if changes.keys() & OF_DYNAMICS:
            task.dynamics = _dynamics(*(arguments[name] for name in OF_DYNAMICS))
        keeps_weights = "initial_weights" in changes or self.initial_weights.any()
        task._set_features(arguments["features"], arguments["initial_weights"] if keeps_weights else None)
        return task

    @cached_property
    def with_actions(self) -> "Task":
        """The task for action values. If its features are of states, each action gets a copy of its own."""
        if self.by_action or self.n_actions == 1:
            return self
        if not self.model.is_linear:
            raise InputError(f"The task {self.name} has state values only. Choose a prediction rule.")
        copies = sparse.kron(sparse.eye_array(self.n_actions), sparse.csr_array(self.feature_rows), format="csr")
        by_state = np.arange(copies.shape[0]).reshape(self.n_actions, -1).T.ravel()
        return self.replace(features=copies[by_state], initial_weights=np.tile(self.initial_weights, self.n_actions))

    @cached_property
    def fingerprint(self) -> str:
        """Of its content. Stored results hold this, so it must stay the same for any task that they can name."""
        rows = self.feature_rows
        features = (rows.data, rows.indices, rows.indptr) if self.is_sparse else (rows,)
        outcomes, *others, _, weights = self.arguments().values()
        arrays = (*outcomes, *others, *features, weights)
        pieces = (repr(each.shape).encode() + np.ascontiguousarray(each, dtype="<f8").tobytes() for each in arrays)
        return digest_bytes(chain([repr((self.model, rows.shape)).encode()], pieces))

    def draw(self, seed: int) -> "Task":
        """The task that `seed` learns on, which here is the same for all."""
        return self


def _dynamics(
    transitions: ArrayLike | Outcomes,
    rewards: ArrayLike,
    discount: ArrayLike,
    target: ArrayLike | None,
    behavior: ArrayLike | None,
    start: ArrayLike | None,
    interest: ArrayLike | None,
    active: ArrayLike | None,
) -> Dynamics:
    outcomes, shape = validation.listed_outcomes(transitions)
    (states, actions), (state, action, probability, next_state) = shape, outcomes

    behavior = np.full(actions, 1 / actions) if behavior is None else behavior
    behavior = np.broadcast_to(validation.probabilities("behavior", behavior, shape, (actions,)), shape).copy()
    target = behavior if target is None else validation.numbers("target", target)
    policies = len(target) if target.ndim == 3 else 1
    target = validation.probabilities("target", target, shape, (actions,), (policies, *shape))
    active = validation.numbers("active", 1 if active is None else active, (), (policies, states))
    active = np.broadcast_to(active != 0, (policies, states))

    def per_outcome(name: str, value: ArrayLike) -> np.ndarray:
        shapes = [(), shape, (*shape, states)]
        listed = [state.shape, (policies, len(state))] if isinstance(transitions, Outcomes) else []
        array = validation.numbers(name, value, *shapes, *listed)
        if array.shape not in listed:
            array = array[(state, action, next_state)[: array.ndim]]
        return np.broadcast_to(array, (policies, len(state)))

    reward = per_outcome("rewards", rewards) * active[:, state] + 0.0
    discount = validation.within("discount", per_outcome("discount", discount), 0, 1)
    discount = discount * active[:, state] * active[:, next_state]
    order: np.ndarray | slice = slice(None)
    # Large tasks usually come in order, and are then not copied again.
    if not probability.all() or (np.diff(state * actions + action) < 0).any():
        order = np.lexsort((action, state))
        order = order[probability[order] > 0]
    interest = validation.numbers("interest", 1 if interest is None else interest, (), (states,))
    dynamics = Dynamics(
        outcomes=Outcomes(*(column[order] for column in outcomes)),
        reward=reward[:, order],
        discount=discount[:, order],
        targets=np.broadcast_to(target, (policies, *shape)).copy(),
        active=active,
        behavior=behavior,
        start=validation.probabilities("start", np.full(states, 1 / states) if start is None else start, (states,)),
        interest=np.broadcast_to(validation.within("interest", interest, 0, np.inf), (states,)),
    )
    for array in (dynamics.targets, dynamics.behavior):
        array.flags.writeable = False
    dynamics.require_coverage()
    return dynamics
