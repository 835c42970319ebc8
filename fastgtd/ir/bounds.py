"""What is known of a value's range before the run."""

import math
import sys
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

# Features, ratios and parameters are taken to be at most this large, and nonzero parameters at least its inverse.
MODERATE = 1e15
# Kernels treat anything smaller as 0.
SMALLEST = sys.float_info.min


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    may_be_nan: bool = False
    gap: float = 0.0  # no value is nearer to 0 than this

    @property
    def is_finite(self) -> bool:
        return not self.may_be_nan and math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def least_size(self) -> float:
        return max(self.low, -self.high, self.gap)

    @property
    def most_size(self) -> float:
        return max(-self.low, self.high)

    def within(self, size: float) -> "Bounds":
        """The same, for a value that is known to be finite and is taken to be at most `size`."""
        return Bounds(min(max(self.low, -size), size), max(min(self.high, size), -size), gap=self.gap)


UNKNOWN = Bounds(may_be_nan=True)
UNIT = Bounds(0.0, 1.0)


def spanning(values: Iterable[float], *sources: Bounds) -> Bounds:
    """The range of `values`, which are computed from `sources`."""
    values = list(values)
    if any(map(math.isnan, values)):
        return UNKNOWN
    return Bounds(min(values), max(values), not all(each.is_finite for each in sources))


def monotone(function: Callable[..., float], *args: Bounds) -> Bounds:
    """For a function whose extremes lie at the ends of its arguments' ranges."""
    with np.errstate(all="ignore"):
        return spanning((float(function(*corner)) for corner in product(*(each[:2] for each in args))), *args)


def added(a: Bounds, b: Bounds) -> Bounds:
    return spanning((a.low + b.low, a.high + b.high), a, b)


def multiplied(a: Bounds, b: Bounds, is_square: bool = False) -> Bounds:
    if is_square:
        return spanning((a.least_size * a.least_size, a.most_size * a.most_size), a)
    return spanning((x * y if x and y else 0.0 for x in a[:2] for y in b[:2]), a, b)


def inverted(a: Bounds) -> Bounds:
    if a.least_size < SMALLEST:
        return Bounds(0.0 if a.low >= 0 else -math.inf, math.inf, may_be_nan=True)
    largest = 1 / a.least_size
    return spanning((-largest if a.low < 0 else 0.0, largest if a.high > 0 else 0.0), a)


def either(*choices: Bounds) -> Bounds:
    return Bounds(
        min(each.low for each in choices),
        max(each.high for each in choices),
        any(each.may_be_nan for each in choices),
        min(each.least_size for each in choices),
    )
