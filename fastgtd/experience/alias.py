"""Walker's alias method, which draws from any finite distribution in constant time."""

import numpy as np

UNIT = 1 << 32


def alias_table(probability: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds and aliases for many distributions, which lie end to end with `counts` outcomes each.

    A draw of 32 bits picks an outcome evenly, and keeps it if what is left over falls below its threshold; else it
    takes its alias. Weights are whole numbers, so that each distribution's surplus equals its deficit exactly, and one
    pair of running sums matches them up for all distributions at once.
    """
    counts = counts[counts > 0]
    first = np.cumsum(counts) - counts
    share = probability / np.repeat(np.add.reduceat(probability, first), counts)
    weight = np.rint(share * np.repeat(counts, counts) * UNIT).astype(np.int64)
    is_largest = weight == np.repeat(np.maximum.reduceat(weight, first), counts)
    largest = np.flatnonzero(is_largest)
    weight[largest[np.searchsorted(largest, first)]] += counts * UNIT - np.add.reduceat(weight, first)

    alias = np.arange(len(weight))
    light, heavy = np.flatnonzero(weight < UNIT), np.flatnonzero(weight > UNIT)
    deficit, surplus = np.cumsum(UNIT - weight[light]), np.cumsum(weight[heavy] - UNIT)
    alias[light] = heavy[np.searchsorted(surplus, deficit - (UNIT - weight[light]), side="right")]
    overdrawn = deficit[np.searchsorted(deficit, surplus)] - surplus
    weight[heavy] = UNIT - overdrawn
    alias[heavy[overdrawn > 0]] = heavy[np.flatnonzero(overdrawn > 0) + 1]
    return np.minimum(weight, UNIT - 1).astype(np.uint32), alias
