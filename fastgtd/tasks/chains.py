"""Exact answers about Markov chains, given as sparse matrices."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from fastgtd.errors import InputError

MOST_DENSE_STATES = 600


def reached(matrix: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    """Which states a path of non-zero entries leads to from `sources`, a mask."""
    if sources.all() or not sources.any():
        return sources
    return np.isfinite(csgraph.dijkstra(matrix > 0, indices=np.flatnonzero(sources), min_only=True))


def resolvent(matrix: sparse.csr_array, right: np.ndarray) -> np.ndarray:
    """The x for which x = right + matrix @ x, for each column of `right`."""
    if matrix.shape[0] <= MOST_DENSE_STATES:
        return np.linalg.solve(np.eye(matrix.shape[0]) - matrix.toarray(), right)
    from scipy.sparse import linalg

    system = (sparse.eye_array(matrix.shape[0]) - matrix).tocsr()
    # Iteration is quick on chains that mix fast, and those that do not have sparse factors.
    columns = []
    for column in right.T:
        solution, _ = linalg.gmres(system, column, rtol=1e-13, restart=40, maxiter=5)
        if abs(system @ solution - column).max() > 1e-13 * abs(solution).max():
            return linalg.splu(system.tocsc()).solve(right)
        columns.append(solution)
    return np.stack(columns, axis=1)


def stationary(matrix: sparse.csr_array, reachable: np.ndarray, policy: str = "behavior") -> np.ndarray:
    """The long-run share of time in each state, periodic chains included."""
    _, component = csgraph.connected_components(matrix > 0, connection="strong")
    source, destination = matrix.nonzero() if component.any() else np.zeros((2, 0), int)
    leaky = component[source[component[source] != component[destination]]]
    closed = np.setdiff1d(component[reachable], leaky)
    if len(closed) > 1:
        first, second = (np.argmax(component == each) for each in closed[:2])
        raise InputError(
            f"The {policy} can be trapped for good around state {first} or around state {second}, so the errors "
            "have no one weighting. Connect them, or start in only one."
        )
    members = np.flatnonzero(component == closed[0])
    inner = matrix if len(members) == len(reachable) else matrix[members][:, members]
    # Count visits between returns to one state: a much-visited one, for accuracy.
    anchor = np.argmax(inner.sum(axis=0))
    others = np.arange(len(members)) != anchor
    onward = (inner @ sparse.diags_array(1.0 * others)).T.tocsr()
    visits = np.maximum(resolvent(onward, 1.0 * ~others[:, None])[:, 0], 0)
    distribution = np.zeros(len(reachable))
    distribution[members] = visits / visits.sum()
    return distribution


def endless(discounted: sparse.csr_array) -> np.ndarray:
    """The states from which no discount or ending ever comes."""
    return ~reached(discounted.T.tocsr(), discounted.sum(axis=1) < 1 - 1e-12)


def leads_to(matrix: sparse.csr_array, states: np.ndarray) -> np.ndarray:
    return reached(matrix.T.tocsr(), states)


def evaluate(discounted: sparse.csr_array, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each state's value, and its expected discounted number of remaining steps.

    Where a return may never end, the second is inf, and so is the first unless the rewards have stopped.
    """
    stuck = endless(discounted)
    if stuck.any():
        finite = (sparse.diags_array(1.0 * ~stuck) @ discounted).tocsr()
        values = resolvent(finite, np.stack([reward * ~stuck, np.ones_like(reward)], axis=1))
        values[leads_to(discounted, stuck), 1] = np.inf
        values[leads_to(discounted, stuck & (reward > 0)), 0] = np.inf
        values[leads_to(discounted, stuck & (reward < 0)), 0] = -np.inf
    else:
        values = resolvent(discounted, np.stack([reward, np.ones_like(reward)], axis=1))
    return values[:, 0], values[:, 1]
