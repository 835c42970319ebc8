"""For each error, the upper-triangular R for which it is ‖R (w, 1)‖, which is how kernels evaluate it."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from fastgtd.tasks.validation import dense
from fastgtd.theory.geometry import Geometry, rank_tolerance

MOST_STACKED_FEATURES = 32
_known: WeakKeyDictionary[Geometry, dict[str, np.ndarray]] = WeakKeyDictionary()


def triangles(spaces: Sequence[Geometry], errors: Sequence[str]) -> np.ndarray:
    """As [space, error, row, column]. A space's bits do not depend on which others come with it."""
    size = spaces[0].features.shape[1] + 1
    found, by_rows = np.zeros((len(spaces), len(errors), size, size)), dict[int, list[int]]()
    for number, space in enumerate(spaces):
        if isinstance(space.worth.discounted, np.ndarray) and size <= MOST_STACKED_FEATURES + 1:
            by_rows.setdefault(len(space.distribution), []).append(number)
        else:
            found[number] = [_in_slabs(space, error) for error in errors]
    for numbers in by_rows.values():
        residuals = _stacked_residuals([spaces[number] for number in numbers], errors)
        for place, error in enumerate(errors):
            factors = np.asarray(np.linalg.qr(residuals[error], mode="r"))
            found[numbers, place, : factors.shape[1]] = factors
    return found


def _in_slabs(space: Geometry, error: str) -> np.ndarray:
    """So that many states never need to be dense at once."""
    known = _known.setdefault(space, {})
    if error not in known:
        matrix, offset = space.residual(error)
        size = matrix.shape[1] + 1
        triangle = np.zeros((size, size))
        for first in range(0, len(offset), height := max(4 * size, 4096)):
            slab = np.column_stack([dense(matrix[first : first + height]), -offset[first : first + height]])
            factor = np.linalg.qr(np.vstack([triangle, slab]) if first else slab, mode="r")
            triangle[: len(factor)] = factor
        known[error] = triangle
    return known[error]


def _stacked_residuals(spaces: list[Geometry], errors: Sequence[str]) -> dict[str, np.ndarray]:
    """The [M −c] of `Geometry.residual`, for small spaces of one shape."""
    root = np.sqrt([each.distribution for each in spaces])[..., None]
    features = np.array([each.features for each in spaces])
    residuals = {"rmsve": root * np.dstack([features, -np.array([each.true_values for each in spaces])])}
    if set(errors) != {"rmsve"}:
        following = np.array([each.worth.discounted for each in spaces]) @ [each.state_features for each in spaces]
        residuals["rmsbe"] = root * np.dstack([features - following, -np.array([each.worth.reward for each in spaces])])
    if "rmspbe" in errors:
        # At unit length, so that the rank does not depend on a feature's units.
        lengths = np.linalg.norm(root * features, axis=1, keepdims=True)
        basis, sizes, _ = np.linalg.svd(root * features / np.where(lengths > 0, lengths, 1), full_matrices=False)
        is_seen = sizes**2 > rank_tolerance(features.shape[2])
        residuals["rmspbe"] = is_seen[..., None] * (basis.mT @ residuals["rmsbe"])
    return residuals
