"""Intervals and tests for means over seeds. Errors are heavy-tailed, so both resample where they can.

Each function takes a row for each seed and a column for each quantity. All columns share the same resamples, so a
column's answer repeats, and does not depend on the others.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from scipy import special

RESAMPLES = 9999
# With fewer seeds, resamples vary too little to give a 95% interval.
FEWEST_SEEDS = 10
# These bound time and memory.
MOST_BLOCKS, COLUMNS_AT_ONCE, RESAMPLES_AT_ONCE = 250, 250, 1000
# How many standard deviations out a limit may lie and still have ten resamples beyond it.
FARTHEST = -special.ndtri(10 / RESAMPLES)


def _options() -> dict[str, Any]:
    return {"n_resamples": RESAMPLES, "batch": RESAMPLES_AT_ONCE, "vectorized": True, "rng": np.random.default_rng(0)}


def _blocks(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sums and sizes of blocks of seeds. Blocks are independent too, so they can be resampled in the seeds' place."""
    edges = np.linspace(0, len(values), min(len(values), MOST_BLOCKS) + 1).round().astype(int)
    return np.add.reduceat(values, edges[:-1]), np.diff(edges)


def _in_chunks(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    starts = range(0, max(values.shape[1], 1), COLUMNS_AT_ONCE)
    return np.concatenate([function(values[:, start : start + COLUMNS_AT_ONCE]) for start in starts], axis=-1)


def _student(count: Any, confidence: float) -> Any:
    return -special.stdtrit(count - 1, (1 - confidence) / 2)


def moment_interval(mean: Any, error: Any, count: Any, confidence: float = 0.95, *, is_signed: bool) -> np.ndarray:
    """The low and high limits from a mean and its standard error alone.

    They are Student's. What cannot be negative gets those of a gamma distribution with the same moments, which tend to
    Student's as the standard error shrinks.
    """
    mean, error, reach = np.asarray(mean, float), np.asarray(error, float), _student(np.asarray(count), confidence)
    with np.errstate(all="ignore"):
        limits = np.array([mean - reach * error, mean + reach * error])
        if is_signed:
            return limits
        shape, tail = (mean / error) ** 2, special.ndtr(-reach)
        skewed = np.array([special.gammaincinv(shape, tail), special.gammainccinv(shape, tail)]) * mean / shape
        return np.where(error > 1e-6 * mean, skewed, limits)


def _bootstrap(values: np.ndarray, confidence: float) -> np.ndarray:
    from scipy import stats

    sums, sizes = _blocks(values)
    n = len(sizes)

    def means(drawn: np.ndarray, axis: int) -> np.ndarray:
        """One product serves every column, which is much cheaper than resampling each."""
        cells = drawn.reshape(-1, n) + n * np.arange(drawn.size // n)[:, None]
        counts = np.bincount(cells.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)
        return sums.T @ counts.T / (counts @ sizes)

    # Plain percentiles are too narrow by this much, so go further out (the expanded percentile interval).
    reach = _student(n, confidence) * np.sqrt(n / (n - 1))
    # Where the resamples do not reach that far, the interval is stretched for the rest of the way.
    resolved, mean = min(reach, FARTHEST), values.mean(axis=0)
    level = 1 - 2 * special.ndtr(-resolved)
    found = stats.bootstrap((np.arange(n),), means, confidence_level=level, method="percentile", **_options())
    limits = mean + (np.array(found.confidence_interval) - mean) * reach / resolved
    return limits.clip(values.min(axis=0), values.max(axis=0))


def mean_interval(values: np.ndarray, confidence: float = 0.95, *, is_signed: bool) -> np.ndarray:
    """The low and high limits for each column's mean. They are NaN if it has one seed, or is not finite."""
    n, is_finite = len(values), np.isfinite(values).all(axis=0)
    limits, finite = np.full((2, values.shape[1]), np.nan), values[:, is_finite]
    if n >= FEWEST_SEEDS and is_finite.any():
        limits[:, is_finite] = _in_chunks(lambda chunk: _bootstrap(chunk, confidence), finite)
    elif n > 1:
        error = finite.std(axis=0, ddof=1) / np.sqrt(n)
        is_signed = is_signed or bool((finite < 0).any())
        limits[:, is_finite] = moment_interval(finite.mean(axis=0), error, n, confidence, is_signed=is_signed)
    return limits


def _chernoff(gaps: np.ndarray) -> float:
    """An upper bound on the p-value that trying every change of signs would give."""
    scaled = gaps * np.sign(gaps.sum()) / abs(gaps).max()
    rates = 2 ** np.arange(-4, 48, 0.5)
    return 2 * np.exp((np.logaddexp(0, -np.outer(rates, scaled)) - np.log(2)).sum(axis=1).min())


def _permutation(gaps: np.ndarray) -> np.ndarray:
    from scipy import stats

    sums, sizes = _blocks(gaps)
    # Given one sample, SciPy changes its signs. As in the bootstrap, one product then serves every column.
    p = stats.permutation_test(
        (np.ones(len(sizes)),), lambda signs, axis: signs @ sums, permutation_type="samples", **_options()
    ).pvalue
    # Resampling gives no smaller p than this, and a correction for many pairs needs one.
    for column in np.flatnonzero(p <= 2 / RESAMPLES):
        p[column] = min(p[column], _chernoff(sums[:, column]))
    return p


def paired_p_values(gaps: np.ndarray) -> np.ndarray:
    """For each column of finite differences, the two-sided p-value of a paired permutation test of their mean."""
    return _in_chunks(_permutation, gaps) if len(gaps) > 1 else np.ones(gaps.shape[1])


def alike(keys: Sequence[Hashable]) -> dict[Any, list[int]]:
    """The places of each key. Samples of one size are much cheaper to resample together."""
    places: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places
