"""When a run is checked and measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from fastgtd.evaluation import Spacing
from fastgtd.tasks import Task

CHECK_STRIDE = 64
STRIDES = 1000
CHECKPOINTS = 100
# However large the task. Past this cost, the number of strides falls with the cost's square root.
FEWEST_STRIDES, FEWEST_CHECKPOINTS = 100, 40
LARGE_ERROR_COST = 10_000
# A growing stride is at most this share of the steps before it.
GROWTH = 1 / 4
# In multiply-adds: what a step of a large task costs at the least, and what a small task's errors cost at most.
STEP_COST = 600
SMALL_ERROR_COST = 1200


@dataclass(frozen=True)
class Schedule:
    steps: int
    threshold: float = 1e6
    check_stride: int = CHECK_STRIDE
    n_checkpoints: int = 1
    # The mean error is a sum over strides, each taken at its midpoint. A stride of 0 measures nothing.
    stride: int = 0
    # Errors move fastest at first. So strides grow to their full length, or else the first is measured at every step.
    grows: bool = False
    spacing: Spacing = "linear"

    @cached_property
    def checkpoints(self) -> np.ndarray:
        count = min(self.n_checkpoints, self.steps)
        if self.spacing == "linear":
            return np.array([self.steps * point // count for point in range(count + 1)])
        points = np.floor(np.geomspace(self.steps, 1, count)[::-1] + 0.5).astype(np.int64)
        return np.maximum(np.append(0, points), np.arange(count + 1))

    def _stretches(self) -> Iterator[tuple[int, int, int]]:
        """Each stretch of equal strides, as its start, its stop and the stride."""
        low, stride = 0, 1
        while stride < self.stride:
            # An odd stride has a step at its very middle.
            longer = min(2 * stride + 1, self.stride) if self.grows else self.stride
            count = math.ceil(((longer / GROWTH if self.grows else longer) - low) / stride)
            high = min(low + max(count, 0) * stride, self.steps)
            yield low, high, stride
            low, stride = high, longer
        if self.stride:
            yield low, self.steps, stride

    def _midpoints(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Those from `start` to `stop`, both included, and the lengths that they stand for."""
        steps, lengths = [np.zeros(0, int)], [np.zeros(0, int)]
        for low, high, stride in self._stretches():
            skipped = max(start - low, 0) // stride
            begins = np.arange(low + skipped * stride, min(high, stop + 1), stride)
            lengths.append(np.minimum(stride, high - begins))
            steps.append(begins + lengths[-1] // 2)
        step, length = np.concatenate(steps), np.concatenate(lengths)
        due = (start <= step) & (step <= stop)
        return step[due], length[due]

    def longest_launch(self, start: int) -> int:
        """The most steps whose events are worth listing at once."""
        stride = 1 if start < self.stride and not self.grows else self.stride
        return 50_000 * stride or self.steps


@lru_cache(maxsize=32)
def events(schedule: Schedule, start: int, stop: int) -> dict[str, np.ndarray]:
    """The measurements of a launch: those after `start`, or from 0, up to `stop`, and one that never comes."""
    first = start + (start > 0)
    midpoints, lengths = schedule._midpoints(first, stop)
    checkpoints = np.flatnonzero((first <= schedule.checkpoints) & (schedule.checkpoints <= stop))
    step = np.union1d(midpoints, [*schedule.checkpoints[checkpoints], stop + 1])
    weight, checkpoint = np.zeros(len(step)), np.full(len(step), -1)
    weight[np.searchsorted(step, midpoints)] = lengths
    checkpoint[np.searchsorted(step, schedule.checkpoints[checkpoints])] = checkpoints
    return {"event_step": step, "event_weight": weight, "event_checkpoint": checkpoint}


def sums_by_state(task: Task) -> bool:
    """Whether the value error costs less as a sum over states than from its factor."""
    rows = task.feature_rows
    return task.n_features > 32 and rows.size * (4 if task.is_sparse else 1) < task.n_features**2 / 2


def _error_cost(task: Task, width: int) -> float:
    if width:
        return task.feature_rows.shape[0] * (task.n_features + 2) * width
    triangle = task.n_features**2 / 2
    return triangle + (4 * task.feature_rows.size if sums_by_state(task) else triangle)


def is_large(task: Task, width: int) -> bool:
    """Whether its errors, with a network of that `width` if any, cost enough to be measured sparingly."""
    return bool(width) or _error_cost(task, width) > SMALL_ERROR_COST


def _off_beat(length: float) -> int:
    """A stride somewhat below `length` that does not keep time with a round period, such as a target network's."""
    stride = max(int(0.854 * length), 1)
    while math.gcd(stride, 30) > 1:
        stride -= 1
    return stride


def schedule_for(
    task: Task,
    steps: int,
    threshold: float,
    checkpoints: int | None,
    measure_every: int | None,
    width: int = 0,
    spacing: Spacing = "linear",
) -> Schedule:
    """The defaults depend on the task's size and a network's `width` alone."""
    n_rows, n_features = task.feature_rows.shape
    # A check evaluates every row, and an update about eight rows' worth.
    work = n_rows + n_features * n_rows / max(task.feature_rows.size, 1) / 8
    check_stride = CHECK_STRIDE if work <= (32 if width else 256) else 1 << int(2 * work).bit_length()
    if not is_large(task, width):
        stride = measure_every or max(1, round(steps / STRIDES))
        return Schedule(steps, threshold, check_stride, checkpoints or CHECKPOINTS, stride, spacing=spacing)

    cost, step_cost = _error_cost(task, width), max(STEP_COST, 4 * task.feature_rows.size / n_rows)
    # A long run can afford more, at a small share of what its learning costs.
    affordable = steps // (16 * n_rows) if width else steps * step_cost / cost / 24
    strides = min(max(affordable, STRIDES * math.sqrt(LARGE_ERROR_COST / cost), FEWEST_STRIDES), STRIDES)
    stride = measure_every or _off_beat(steps / strides)
    checkpoints = checkpoints or (CHECKPOINTS if strides >= 4 * CHECKPOINTS else FEWEST_CHECKPOINTS)
    return Schedule(steps, threshold, check_stride, checkpoints, stride, not measure_every, spacing)
