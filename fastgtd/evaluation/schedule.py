"""When a run is checked and measured."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from fastgtd.tasks import Task

CHECK_STRIDE = 64
STRIDES = 1000
CHECKPOINTS = 100
# In multiply-adds: what a step of a large task costs at the least, and what a small task's errors cost at most.
STEP_COST = 600
SMALL_ERROR_COST = 1200


@dataclass(frozen=True)
class Schedule:
    steps: int
    threshold: float = 1e6
    check_stride: int = CHECK_STRIDE
    n_checkpoints: int = 1
    # The mean error is a sum over strides, each taken at its midpoint. The first stride, in which the error
    # moves fastest, is cut into pieces of `first_stride`. A stride of 0 measures nothing.
    stride: int = 0
    first_stride: int = 1

    @cached_property
    def checkpoints(self) -> np.ndarray:
        count = min(self.n_checkpoints, self.steps)
        return np.array([self.steps * point // count for point in range(count + 1)])

    def _midpoints(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Those from `start` to `stop`, both included, and the lengths that they stand for."""
        steps, lengths = [], []
        first_end = min(self.stride, self.steps)
        for low, high, stride in ((0, first_end, self.first_stride), (first_end, self.steps, self.stride)):
            if stride:
                skipped = max(start - low, 0) // stride
                begins = np.arange(low + skipped * stride, min(high, stop + 1), stride)
                lengths.append(np.minimum(stride, high - begins))
                steps.append(begins + lengths[-1] // 2)
        step, length = np.concatenate(steps), np.concatenate(lengths)
        due = (start <= step) & (step <= stop)
        return step[due], length[due]

    def longest_launch(self, start: int) -> int:
        """The most steps whose events are worth listing at once."""
        stride = self.first_stride if start < self.stride else self.stride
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


def schedule_for(
    task: Task, steps: int, threshold: float, checkpoints: int | None, measure_every: int | None, width: int = 0
) -> Schedule:
    """Defaults depend on the task's size and a network's `width` alone, and keep watching cheaper than learning."""
    n_rows, n_features = task.feature_rows.shape
    # A check evaluates every row, and an update about eight rows' worth.
    work = n_rows + n_features * n_rows / max(task.feature_rows.size, 1) / 8
    check_stride = CHECK_STRIDE if work <= (32 if width else 256) else 1 << int(2 * work).bit_length()

    cost = n_features**2 / 2 + (4 * task.feature_rows.size if sums_by_state(task) else n_features**2 / 2)
    step_cost = max(STEP_COST, 4 * task.feature_rows.size / n_rows)
    affordable = int(steps * step_cost / cost / 24) if cost > SMALL_ERROR_COST else None
    if width:
        affordable = steps // (16 * n_rows)
    points = STRIDES if affordable is None else min(max(affordable, 2), STRIDES)
    stride = measure_every or max(1, round(steps / points))
    first_stride = 1 if measure_every or affordable is None else -(-stride // max(points // 2, 2))
    return Schedule(steps, threshold, check_stride, checkpoints or min(CHECKPOINTS, points), stride, first_stride)
