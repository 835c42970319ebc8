"""Exact answers about Markov chains.

A large chain is a sparse matrix. A small one is a dense array, since SciPy takes longer to make a sparse matrix than to
solve it, and may have leading axes for many chains at once.
"""

from typing import Any

import numpy as np
from scipy import sparse

from fastgtd.errors import InputError

MOST_DENSE_STATES = 600
Matrix = Any


def _transposed(matrix: Matrix) -> Matrix:
    return matrix.T.tocsr() if sparse.issparse(matrix) else matrix.mT


def _without_rows(matrix: Matrix, rows: np.ndarray) -> Matrix:
    return sparse.diags_array(1.0 * ~rows) @ matrix if sparse.issparse(matrix) else matrix * ~rows[..., None]


def _paths(matrix: np.ndarray) -> np.ndarray:
    """Whether each state leads to each other one, or is it."""
    size = matrix.shape[-1]
    paths = (matrix > 0) | np.eye(size, dtype=bool)
    for _ in range((size - 1).bit_length()):
        paths = (ones := 1.0 * paths) @ ones > 0
    return paths


def reached(matrix: Matrix, sources: np.ndarray) -> np.ndarray:
    """Which states a path of non-zero entries leads to from `sources`, a mask."""
    if sources.all() or not sources.any():
        return sources
    if not sparse.issparse(matrix):
        return (_paths(matrix) & sources[..., None]).any(axis=-2)
    from scipy.sparse import csgraph

    return np.isfinite(csgraph.dijkstra(matrix > 0, indices=np.flatnonzero(sources), min_only=True))


def resolvent(matrix: Matrix, right: np.ndarray) -> np.ndarray:
    """The x for which x = right + matrix @ x, for each column of `right`."""
    if (size := matrix.shape[-1]) <= MOST_DENSE_STATES:
        return np.linalg.solve(np.eye(size) - (matrix.toarray() if sparse.issparse(matrix) else matrix), right)
    from scipy.sparse import linalg

    system = (sparse.eye_array(size) - matrix).tocsr()
    # Iteration is quick on chains that mix fast, and those that do not have sparse factors.
    columns = []
    for column in right.T:
        solution, _ = linalg.gmres(system, column, rtol=1e-13, restart=40, maxiter=5)
        if abs(system @ solution - column).max() > 1e-13 * abs(solution).max():
            return linalg.splu(system.tocsc()).solve(right)
        columns.append(solution)
    return np.stack(columns, axis=1)


def _closed_classes(matrix: Matrix) -> np.ndarray:
    """For each state, a number that names its class; or −1 if the chain can leave that class for good."""
    if not sparse.issparse(matrix):
        paths = _paths(matrix)
        return np.where((paths <= paths.mT).all(axis=-1), paths.argmax(axis=-1), -1)
    from scipy.sparse import csgraph

    _, component = csgraph.connected_components(matrix > 0, connection="strong")
    source, destination = matrix.nonzero() if component.any() else np.zeros((2, 0), int)
    leaky = component[source[component[source] != component[destination]]]
    return np.where(np.isin(component, leaky), -1, component)


def stationary(matrix: Matrix, reachable: np.ndarray, policy: str = "behavior") -> np.ndarray:
    """The long-run share of time in each state, periodic chains included."""
    classes = np.where(reachable, _closed_classes(matrix), -1)
    members = classes == classes.max(axis=-1, keepdims=True)
    if (others := (classes >= 0) & ~members).any():
        *chain, first = np.argwhere(others)[0]
        raise InputError(
            f"The {policy} can be trapped for good around state {first} or around state {members[*chain].argmax()}, "
            "so the errors have no one weighting. Connect them, or start in only one."
        )
    inner = matrix if members.all() else _without_rows(matrix, ~members)
    # Count visits between returns to one state: a much-visited one, for accuracy.
    anchor = np.arange(members.shape[-1]) == inner.sum(axis=inner.ndim - 2).argmax(axis=-1)[..., None]
    visits = resolvent(_without_rows(_transposed(inner), anchor), 1.0 * anchor[..., None])[..., 0]
    visits = np.maximum(visits, 0) * members
    return visits / visits.sum(axis=-1, keepdims=True)


def evaluate(discounted: Matrix, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each state's value, and its expected discounted number of remaining steps.

    Where a return may never end, the second is inf, and so is the first unless the rewards have stopped.
    """
    backward = _transposed(discounted)
    # From these, no discount or ending ever comes.
    stuck = ~reached(backward, discounted.sum(axis=discounted.ndim - 1) < 1 - 1e-12)
    finite = _without_rows(discounted, stuck) if stuck.any() else discounted
    solved = resolvent(finite, np.stack([reward * ~stuck, np.ones_like(reward)], axis=-1))
    values, horizon = solved[..., 0], solved[..., 1]
    if stuck.any():
        horizon[reached(backward, stuck)] = np.inf
        values[reached(backward, stuck & (reward > 0))] = np.inf
        values[reached(backward, stuck & (reward < 0))] = -np.inf
    return values, horizon
