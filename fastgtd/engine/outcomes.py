"""What a finished simulation shows. Whatever is not finite, or comes after a run diverged, is +inf."""

import numpy as np
from numpy.typing import ArrayLike

from fastgtd.codegen.protocols import NEVER
from fastgtd.engine.simulation import Simulation
from fastgtd.evaluation.errors import LATEST, SUM

SOFT_FACTOR = 2


def _or_infinite(values: np.ndarray, diverged: ArrayLike) -> np.ndarray:
    return np.where(np.isnan(values) | np.asarray(diverged), np.inf, values)


def _statistic(runs: Simulation, name: str, element: int = 0) -> np.ndarray:
    return runs.state.column(name, element).ravel()


def _overflowed(runs: Simulation) -> np.ndarray:
    """Which elements of such a run are still finite depends on the layout, since 0 × inf is NaN."""
    return np.isinf(_statistic(runs, "peak"))


def _errors_end(runs: Simulation) -> np.ndarray:
    """The step from which each run's errors are inf."""
    ends = np.where(runs.diverged_at == NEVER, np.inf, runs.diverged_at)
    return np.where(_overflowed(runs), np.minimum(_statistic(runs, "magnitude_at") + 1, ends), ends)


def final_variable(runs: Simulation, name: str) -> np.ndarray:
    return _or_infinite(runs.variable(name), _overflowed(runs)[:, None])


def run_columns(runs: Simulation) -> dict[str, np.ndarray]:
    """A column over the runs for each result. `diverged_at` is −1, and `growth_rate` NaN, where undefined."""
    diverged, magnitude = runs.diverged_at != NEVER, _statistic(runs, "magnitude")
    with np.errstate(all="ignore"):
        rise = np.log(magnitude) - np.log(_statistic(runs, "early_magnitude"))
        growth = rise / (_statistic(runs, "magnitude_at") - _statistic(runs, "early_at"))
    columns = {
        "diverged_at": runs.diverged_at.astype(np.int64),
        "soft_diverged": diverged | (magnitude > SOFT_FACTOR * _statistic(runs, "scale")),
        "growth_rate": np.where(np.isfinite(growth), growth, np.nan),
        "peak_value": _statistic(runs, "peak"),
        "max_abs_weight": abs(final_variable(runs, "w")).max(axis=1),
    }
    for number, name in enumerate(runs.plan.monitor.errors):
        columns[f"final_{name}"] = _or_infinite(_statistic(runs, LATEST, number), diverged)
        columns[f"mean_{name}"] = _or_infinite(_statistic(runs, SUM, number) / runs.schedule.steps, diverged)
    return columns


def curve_moments(runs: Simulation) -> dict[str, np.ndarray]:
    """For each setting and checkpoint, each error's mean and squared deviations."""
    gone = _errors_end(runs).reshape(runs.n_settings, -1).min(axis=1, keepdims=True) <= runs.schedule.checkpoints
    moments = runs.device.moments(runs.curves, runs.n_settings, runs.n_seeds).reshape(2, *gone.shape, -1)
    curves = {}
    for column, name in enumerate(runs.plan.monitor.errors):
        curves[f"{name}_mean"], curves[f"{name}_squares"] = _or_infinite(moments[..., column], gone)
    return curves


def run_curves(runs: Simulation) -> dict[str, np.ndarray]:
    """Each error as [run, checkpoint]."""
    gone = _errors_end(runs)[:, None] <= runs.schedule.checkpoints
    values = runs.device.download(runs.curves).reshape(*gone.shape, -1)
    return {name: _or_infinite(values[..., i], gone) for i, name in enumerate(runs.plan.monitor.errors)}
