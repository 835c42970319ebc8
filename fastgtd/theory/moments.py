"""The second moments of the weights under Markov sampling, as a Markov jump linear system.

With θ̃ = (θ, 1), the moments Q(s) = E[θ̃θ̃ᵀ; the state is s] obey Q′(s′) = Σ p M̃ Q(s) M̃ᵀ over the outcomes
s → s′. The weights are stable in mean square if that map, on the θθᵀ corner, has a radius below 1.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from fastgtd.tasks.validation import dense
from fastgtd.theory.affine import AffineRule, Unavailable, spectral_radius

MOST_DENSE = 1000
MOST_NUMBERS = 3e7
MOST_WORK = 3e10  # multiply-adds for an iterative solver


def _iterated(step: Any, budget: int, forcing: np.ndarray) -> np.ndarray:
    """The x for which x = step(x) + forcing. Factoring would fill in, and take the cube of the states."""
    from scipy.sparse import linalg

    system = linalg.aslinearoperator(sparse.eye_array(forcing.size)) - linalg.aslinearoperator(step)
    solved, failed = linalg.gmres(system, forcing.ravel(), rtol=1e-9, restart=200, maxiter=max(budget // 200, 1))
    if failed:
        raise Unavailable("the task is too large for the linear solver to converge")
    return solved.reshape(forcing.shape)


class SecondMoments:
    def __init__(self, rule: AffineRule, values: Mapping[str, Any]) -> None:
        if rule.recursion.traces or rule.program.depth or rule.program.buffer:
            raise Unavailable("the update depends on earlier transitions, so its moments do not close over the states")
        (outcomes, self.chance), self.size = rule.paths, rule.visible.shape[1]
        if len(self.chance) * (self.size + 1) ** 2 > MOST_NUMBERS:
            raise Unavailable("the task is too large to hold a matrix for each of its transitions")
        self.rule, self.values = rule, values
        self.maps = np.zeros((len(self.chance), self.size + 1, self.size + 1))
        self.maps[:, -1, -1] = 1
        for paths, maps in rule.matrices(values, rule.visible):
            self.maps[paths, :-1] = maps
        self.states = np.flatnonzero(rule.task.dynamics.reachable)
        self.source = np.searchsorted(self.states, rule.state[outcomes[0]])
        self.destination = np.searchsorted(self.states, rule.chain.successor[outcomes[0]])
        # What happens in states that are left for good does not bear on stability.
        self.lasting = rule.task.dynamics.distribution[self.states][self.source] > 0

    @cached_property
    def _arrive(self) -> sparse.csr_array:
        return sparse.csr_array(
            (self.chance, (self.destination, np.arange(len(self.chance)))), (len(self.states), len(self.chance))
        )

    def _step(self, moments: np.ndarray, maps: np.ndarray) -> np.ndarray:
        moved = maps @ moments[self.source] @ maps.swapaxes(1, 2)
        return (self._arrive @ moved.reshape(len(maps), -1)).reshape(moments.shape)

    @cached_property
    def _linear_maps(self) -> np.ndarray:
        return self.maps[:, :-1, :-1] * self.lasting[:, None, None]

    @property
    def _is_small(self) -> bool:
        return len(self.states) * self.size * (self.size + 1) // 2 <= MOST_DENSE

    @cached_property
    def _matrix(self) -> np.ndarray:
        """The map on the upper triangles of the θθᵀ corners."""
        (i, j), count = np.triu_indices(self.size), len(self.states)
        matrix = np.zeros((count, len(i), count, len(i)))
        for m, chance, source, destination in zip(self._linear_maps, self.chance, self.source, self.destination):
            upper, lower = m[i], chance * m[j]
            matrix[destination, :, source] += upper[:, i] * lower[:, j] + (i != j) * upper[:, j] * lower[:, i]
        return matrix.reshape(count * len(i), -1)

    def _operator(self) -> tuple[Any, int]:
        """The same map without its matrix, and how many times it can be afforded."""
        from scipy.sparse import linalg

        shape, size = (len(self.states), self.size, self.size), len(self.states) * self.size**2
        operator = linalg.LinearOperator(
            (size, size), lambda q: self._step(q.reshape(shape), self._linear_maps), dtype=float
        )
        return operator, int(MOST_WORK / (len(self.maps) * (2 * self.size**3 + 4000)))

    @cached_property
    def radius(self) -> float:
        if self._is_small:
            return spectral_radius(self._matrix)
        from scipy.sparse import linalg

        operator, budget = self._operator()
        start = np.tile(np.eye(self.size).ravel(), len(self.states))
        try:
            # The radius is itself an eigenvalue, since the map keeps matrices positive.
            found = linalg.eigs(operator, 1, which="LR", v0=start, ncv=60, tol=1e-11, maxiter=max(budget // 30, 1))
        except linalg.ArpackError:
            raise Unavailable("the task is too large for the eigensolver to converge") from None
        return float(found[0][0].real)

    def _settled(self, forcing: np.ndarray) -> np.ndarray:
        """The corners Q for which Q = step(Q) + forcing."""
        if self._is_small:
            i, j = np.triu_indices(self.size)
            solved = np.linalg.solve(np.eye(len(self._matrix)) - self._matrix, forcing[:, i, j].ravel())
            corners = np.zeros_like(forcing)
            corners[:, i, j] = corners[:, j, i] = solved.reshape(len(forcing), -1)
            return corners
        return _iterated(*self._operator(), forcing)

    @property
    def is_stable(self) -> bool:
        if not self._is_small:
            return self.radius < 1
        # Lyapunov's test, which is one linear solve: constant forcing settles at a positive matrix.
        try:
            corners = self._settled(np.tile(np.eye(self.size), (len(self.states), 1, 1)))
            return bool(np.linalg.eigvalsh(corners).min() > 0)
        except np.linalg.LinAlgError:
            return False

    @cached_property
    def _error_form(self) -> np.ndarray:
        """The W for which the squared value error is θ̃ᵀWθ̃."""
        matrix, offset = self.rule.space.residual("rmsve")
        factor = np.column_stack([dense(matrix) @ self.rule.visible[: matrix.shape[1]], -offset])
        return factor.T @ factor

    def error_curve(self, steps: int) -> np.ndarray:
        start = np.append(self.rule.start(self.values) @ self.rule.visible, 1)
        moments = self.rule.task.dynamics.start[self.states, None, None] * np.outer(start, start)
        curve = np.empty(steps + 1)
        with np.errstate(all="ignore"):
            for step in range(steps + 1):
                curve[step] = (moments * self._error_form).sum()
                moments = self._step(moments, self.maps)
        return np.where(np.isnan(curve), np.inf, np.maximum(curve, 0))

    @property
    def noise_floor(self) -> float:
        if not self.is_stable:
            return np.inf
        count, size = len(self.states), self.size
        share = self.rule.task.dynamics.distribution[self.states]
        # The first moments settle on their own, and then force the second.
        rows = (self.destination[:, None] * size + np.arange(size))[:, :, None]
        columns = (self.source[:, None] * size + np.arange(size))[:, None, :]
        entries, rows, columns = np.broadcast_arrays(self.chance[:, None, None] * self._linear_maps, rows, columns)
        step = sparse.csc_array((entries.ravel(), (rows.ravel(), columns.ravel())), (count * size,) * 2)
        pushed = self._arrive @ (self.maps[:, :-1, -1] * share[self.source, None])
        if pushed.size <= MOST_DENSE:
            means = np.linalg.solve(np.eye(pushed.size) - step.toarray(), pushed.ravel()).reshape(count, size)
        else:
            means = _iterated(step, self._operator()[1], pushed)
        moments = np.zeros((count, size + 1, size + 1))
        moments[:, -1, :-1] = moments[:, :-1, -1] = means
        moments[:, -1, -1] = share
        moments[:, :-1, :-1] = self._settled(self._step(moments, self.maps)[:, :-1, :-1])
        return max(float((moments * self._error_form).sum()), 0.0)
