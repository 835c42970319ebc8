"""The almost-sure growth rate of an affine rule, estimated by the compiled kernels."""

from collections.abc import Mapping

import numpy as np

from fastgtd.codegen.protocols import NEVER
from fastgtd.devices import find_device
from fastgtd.devices.base import Workload
from fastgtd.engine import simulate
from fastgtd.evaluation.exact import ExactEvaluation
from fastgtd.evaluation.schedule import Schedule
from fastgtd.experience.finite import FiniteSource
from fastgtd.learning.program import Program
from fastgtd.tasks import Task
from fastgtd.theory.affine import Recursion, Unavailable, is_vector, visible_basis
from fastgtd.theory.geometry import geometry

# At this length the rewards are lost in rounding, which leaves the linear part of the update.
LENGTH = 1e100
MOST_LOG_CHANGE = 20
BURN_IN = 0.25


def lyapunov(
    program: Program, task: Task, policy: int, columns: Mapping[str, np.ndarray], steps: int, seeds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each setting's exponent per step, and its standard error over seeds."""
    recursion = Recursion(program)
    weights, basis = recursion.weights, visible_basis(recursion, geometry(task, policy, None, program.learns))
    source, schedule = FiniteSource([task], program.learns), Schedule(steps, np.inf, stride=steps, grows=True)
    # One layout for any number of settings, so that a search compiles once.
    layout = find_device("cpu").layout(Workload(program, source.profile, schedule, 16, seeds))
    runs = simulate(program, source, ExactEvaluation(source, schedule), columns, np.arange(seeds), layout=layout)
    random = np.random.default_rng(0)
    for part in map(runs.state.part, weights):
        part[:] = random.normal(size=part.shape[1:])

    def renormalise() -> np.ndarray:
        """The logarithm of how much each run has grown, as [setting, seed, policy]."""
        parts = [runs.state.part(each) for each in weights]
        for each, part in zip(weights, parts):
            part /= LENGTH
            if is_vector(each):
                part[..., 0, :] = part[..., 0, :] @ basis @ basis.T
        length = np.sqrt(sum((part**2).sum(axis=(-2, -1), keepdims=True) for part in parts))
        for part in parts:
            part *= LENGTH / np.where(length > 0, length, 1)
        runs.commit()
        return np.log(length[..., 0, 0])

    total, counted, span = np.zeros((runs.n_settings, seeds)), 0, 4
    with np.errstate(all="ignore"):
        renormalise()
        while runs.now < steps:
            began = runs.now
            runs.advance(min(began + span, steps))
            if (runs.diverged_at != NEVER).any():
                raise Unavailable("the weights overflow within a few steps")
            change = renormalise()
            if began >= BURN_IN * steps:
                total, counted = total + change[..., policy], counted + runs.now - began
            largest = abs(change[np.isfinite(change)]).max(initial=0)
            span = int(np.clip(span * MOST_LOG_CHANGE / max(largest, 1e-9), 1, min(2 * span, max(steps // 16, 1))))
        rates = total / counted
        return rates.mean(axis=1), np.nan_to_num(rates.std(axis=1, ddof=1)) / np.sqrt(seeds)
