"""The exact values, errors and fixed points of a task."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from fastgtd.algorithms.models import n_weights
from fastgtd.algorithms.registry import Learns
from fastgtd.errors import InputError, spelling
from fastgtd.tasks import Task
from fastgtd.tasks.dynamics import Dynamics
from fastgtd.tasks.registry import TaskLike, one_task
from fastgtd.tasks.stacks import work_out
from fastgtd.tasks.validation import Rows, dense, numbers
from fastgtd.tasks.weighting import DEFAULT, Weighting, is_default, shares
from fastgtd.theory import ERRORS

MOST_DENSE_FEATURES = 10_000


def seen_by(task: Task, learns: Learns) -> Task:
    """The task with the features that a rule of this kind needs."""
    if learns != "state_values":
        return task.with_actions
    if task.by_action:
        raise InputError(
            f"The task {task.name} has features of actions. Choose a rule for action values, such as gq or q_learning."
        )
    return task


def dynamics_for(task: Task, learns: Learns) -> Dynamics:
    return task.dynamics.optimal if learns == "optimal_values" else task.dynamics


def rank_tolerance(n_features: int) -> float:
    """Features of unit length count as dependent along a direction in which C is below this."""
    return 1e-15 * (n_features + 16)


def pivoted_cholesky(gram: np.ndarray, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """Of some features at unit length: a largest independent set, and its factor in a lower triangle.

    `gram` may be overwritten.
    """
    from scipy.linalg import lapack

    if not len(gram):
        return np.zeros(0, int), gram
    factor, order, rank, _ = lapack.dpstrf(gram, lower=1, tol=rank_tolerance(n_features), overwrite_a=True)
    return order[:rank] - 1, factor[:rank, :rank]


def _scaled(weights: np.ndarray, rows: Rows) -> Rows:
    return sparse.diags_array(weights) @ rows if sparse.issparse(rows) else weights[:, None] * rows


class Geometry:
    """One policy's geometry. A row is a state, or for action values a state and action, at s × actions + a.

    Errors take weights [d] or [..., d]. They, A, b and C are weighted by `distribution`, the task's `weighting`.
    """

    def __init__(self, task: Task, policy: int, learns: Learns, weighting: Weighting) -> None:
        dynamics = dynamics_for(task, learns)
        self._dynamics, self._policy, self._model = dynamics, policy, task.model
        self._by_action = learns != "state_values"
        self.worth = (dynamics.action_values if self._by_action else dynamics.state_values)[policy]
        self.features = task.feature_rows
        self.true_values = self.worth.values
        if not (dynamics.distribution * dynamics.active[policy]).any():
            raise InputError(f"In the long run the behavior never visits a state where policy {policy} is active.")
        dynamics.require_lasting_rewards()
        self.distribution = shares(weighting, dynamics, policy, self._by_action)
        self._sampled = None if is_default(weighting) else Geometry(task, policy, learns, DEFAULT)
        self.reachable = dynamics.reachable
        if self._by_action:
            self.reachable = (self.reachable[:, None] & dynamics.allowed).ravel()
        # R·H, which no true value can exceed.
        self.value_bound = dynamics.largest_reward * self.worth.horizon[self.reachable].max()

    @property
    def sampled(self) -> "Geometry":
        """The same, weighted as the behavior's samples are, which is what decides where a rule goes."""
        return self._sampled or self

    @property
    def mean_over_actions(self) -> sparse.csr_array | None:
        """Takes action values to the target's state values. None if the rows are states already."""
        if not self._by_action:
            return None
        target = self._dynamics.targets[self._policy]
        row_starts = np.arange(0, target.size + 1, target.shape[1])
        return sparse.csr_array((target.ravel(), np.arange(target.size), row_starts))

    @cached_property
    def state_features(self) -> Rows:
        """Each state's features; with action values, their mean under the target."""
        return self.mean_over_actions @ self.features if self._by_action else self.features

    @cached_property
    def _difference(self) -> Rows:
        """(I − P)X."""
        if not self._model.is_linear:
            raise InputError("This task's values are not linear in the weights, so only rmsve is defined.")
        discounted = (
            sparse.csr_array(self.worth.discounted) if sparse.issparse(self.features) else self.worth.discounted
        )
        return self.features - discounted @ self.state_features

    @cached_property
    def weighted_features(self) -> Rows:
        """XᵀD."""
        if self.features.shape[1] > MOST_DENSE_FEATURES:
            raise InputError(
                f"A, C and the Bellman errors are limited to {MOST_DENSE_FEATURES:,} features. "
                'In a sweep, set errors = ["rmsve"].'
            )
        return _scaled(self.distribution, self.features).T

    @cached_property
    def A(self) -> np.ndarray:
        return dense(self.weighted_features @ self._difference)

    @cached_property
    def b(self) -> np.ndarray:
        return self.weighted_features @ self.worth.reward

    @cached_property
    def C(self) -> np.ndarray:
        return dense(self.weighted_features @ self.features)

    @cached_property
    def _cholesky(self) -> tuple[np.ndarray, np.ndarray]:
        """A largest independent set of features, and the Cholesky factor of C on them."""
        # At unit length, so that the rank does not depend on a feature's units.
        lengths = np.sqrt(np.diag(self.C))
        lengths = np.where(lengths > 0, lengths, 1)
        kept, factor = pivoted_cholesky(self.C / lengths / lengths[:, None], len(lengths))
        return kept, lengths[kept, None] * np.tril(factor)

    def _whitened(self, rows: np.ndarray) -> np.ndarray:
        """C^(−1/2) `rows`, for rows in the span of C."""
        from scipy.linalg import blas

        kept, factor = self._cholesky
        return blas.dtrsm(1.0, factor, rows[kept], lower=1) if len(kept) else rows[:0]

    @cached_property
    def feature_span(self) -> np.ndarray:
        """Orthonormal columns that span the features of the states that are visited."""
        return np.linalg.qr(self.sampled.C[:, self.sampled._cholesky[0]])[0]

    @cached_property
    def projection(self) -> np.ndarray:
        """Π = XC⁺XᵀD."""
        return self._whitened(dense(self.features).T).T @ self._whitened(dense(self.weighted_features))

    @cached_property
    def _projected_residual(self) -> tuple[np.ndarray, np.ndarray]:
        whitened = self._whitened(np.column_stack([self.A, self.b]))
        return whitened[:, :-1], whitened[:, -1]

    def residual(self, error: str) -> tuple[Rows, np.ndarray]:
        """The M and c for which the error is ‖Mw − c‖."""
        root = np.sqrt(self.distribution)
        match spelling(error, (*ERRORS, "rmstde"), "error"):
            case "rmsve":
                return _scaled(root, self.features), root * self.true_values
            case "rmspbe":
                return self._projected_residual
            case "rmsbe":
                return _scaled(root, self._difference), root * self.worth.reward
        dynamics, policy = self._dynamics, self._policy
        state, _, _, next_state = dynamics.outcomes
        if self._by_action:
            root = np.sqrt(self.distribution[dynamics.pair] * dynamics.outcomes.probability)
        else:
            root = np.sqrt(self.distribution[state] * dynamics.chance(dynamics.targets[policy]))
        x = self.features[dynamics.pair if self._by_action else state]
        y = _scaled(dynamics.discount[policy], self.state_features[next_state])
        return _scaled(root, x - y), root * dynamics.reward[policy]

    def _error(self, error: str, w: ArrayLike) -> Any:
        w = self._weights(w)
        matrix, offset = self.residual(error)
        sizes = np.linalg.norm((matrix @ w.reshape(-1, w.shape[-1]).T).T - offset, axis=1)
        return sizes.reshape(w.shape[:-1])[()]

    def _weights(self, w: ArrayLike) -> np.ndarray:
        w, size = numbers("w", w), n_weights(self._model, self.features.shape[1])
        if w.shape[-1:] != (size,):
            raise InputError(f"`w` has shape {w.shape}, and this task has {size} weights.")
        return w

    def rmsve(self, w: ArrayLike) -> Any:
        """The value error ‖Xw − v‖."""
        if self._model.is_linear:
            return self._error("rmsve", w)
        weights: Any = self._weights(w).T
        values = np.stack([self._model.value(weights, x) for x in self.features]).T
        return np.sqrt((values - self.true_values) ** 2 @ self.distribution)

    def rmspbe(self, w: ArrayLike) -> Any:
        """The projected Bellman error √((b − Aw)ᵀC⁺(b − Aw))."""
        return self._error("rmspbe", w)

    def rmsbe(self, w: ArrayLike) -> Any:
        """The Bellman error ‖r̄ + PXw − Xw‖."""
        return self._error("rmsbe", w)

    def rmstde(self, w: ArrayLike) -> Any:
        """The TD error √E[ρδ²]."""
        return self._error("rmstde", w)

    def mspbe_gradient(self, w: ArrayLike) -> np.ndarray:
        """The gradient of the squared projected error, −2AᵀC⁺(b − Aw)."""
        matrix, offset = self._projected_residual
        return 2 * (self._weights(w) @ matrix.T - offset) @ matrix

    def minimizer(self, error: str) -> np.ndarray:
        """The shortest w that minimises "rmsve", "rmspbe", "rmsbe" or "rmstde"."""
        matrix, offset = self.residual(error)
        return np.linalg.lstsq(dense(matrix), offset, rcond=1e-12)[0]

    @cached_property
    def td_fixed_point(self) -> np.ndarray:
        """The shortest w for which Aw = b under the behavior's weighting."""
        w = self.sampled.minimizer("rmspbe")
        if self.sampled.rmspbe(w) > 1e-6 * self.sampled.rmspbe(0 * w):
            raise InputError("TD has no fixed point on this task: A is singular, and b lies outside its range.")
        return w


_known: WeakKeyDictionary[Task, dict[tuple[int, str], Geometry]] = WeakKeyDictionary()


def geometry(
    task: TaskLike, policy: int | None = None, seed: int | None = None, learns: Learns | None = None
) -> Geometry:
    """The exact geometry of a task, or of the one with that name.

    Give `policy` if it has several, and `seed` if each seed draws its own. `learns` is "state_values",
    "action_values" (of the target) or "optimal_values"; by default it follows the task's features.
    """
    task = one_task(task, seed)
    if (policy is None and task.n_policies > 1) or (policy or 0) not in range(task.n_policies):
        raise InputError(f"Say which policy of {task.name} to use: policy=0 to {task.n_policies - 1}.")
    kind: Any = learns or ("action_values" if task.by_action else "state_values")
    kind = spelling(kind, ("state_values", "action_values", "optimal_values"), "value of `learns`")
    return _geometry(task, int(policy or 0), kind)


def _geometry(task: Task, policy: int, learns: Learns) -> Geometry:
    known = _known.setdefault(task, {})
    if (policy, learns) not in known:
        known[policy, learns] = Geometry(seen_by(task, learns), policy, learns, task.weighting)
    return known[policy, learns]


def geometries(tasks: Sequence[Task], learns: Learns) -> list[list[Geometry]]:
    """For each task and policy."""
    work_out(task.dynamics for task in tasks)
    return [[_geometry(task, policy, learns) for policy in range(task.n_policies)] for task in tasks]
