"""Criteria by which runs and settings are judged. A diverged run has the worst score that there is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fastgtd.analysis.inference import alike, mean_interval
from fastgtd.analysis.settings import Settings
from fastgtd.errors import InputError, spelling
from fastgtd.store import schema
from fastgtd.store.manifest import Sweep

SPANS = ("mean", "final", "late")
CRITERIA = (*SPANS, *(f"{span}_{error}" for span in SPANS for error in schema.ERRORS), "greedy_value")
LATE_SHARE = 0.1


@dataclass(frozen=True)
class Criterion:
    name: str

    @property
    def sign(self) -> int:
        """What turns a score into something to minimise."""
        return -1 if self.name == "greedy_value" else 1

    @property
    def error(self) -> str:
        return "rmsve" if self.name == "greedy_value" else self.name.partition("_")[2]

    @property
    def is_signed(self) -> bool:
        """An error cannot be negative."""
        return self.sign < 0

    @property
    def is_late(self) -> bool:
        return self.name.startswith("late")

    def __str__(self) -> str:
        return "greedy value" if self.sign < 0 else f"{self.name.partition('_')[0]} {self.error.upper()}"


def criteria_for(sweep: Sweep | None) -> list[str]:
    """Those that its checkpoints allow."""
    is_log = sweep is not None and sweep.checkpoint_spacing == "log"
    return [name for name in CRITERIA if not (is_log and Criterion(name).is_late)]


def criterion_named(name: str | Criterion, sweep: Sweep | None) -> Criterion:
    """A bare "mean", "final" or "late" is of the first error that the sweep measures."""
    if isinstance(name, Criterion):
        return name
    name = spelling(name, CRITERIA, "criterion")
    if name not in criteria_for(sweep):
        raise InputError(
            'The last tenth of a run has hardly any log-spaced checkpoints. Use "final", or space them evenly.'
        )
    return Criterion(f"{name}_{(sweep.errors if sweep else schema.ERRORS)[0]}" if name in SPANS else name)


def criterion_of(settings: Settings, name: str | Criterion) -> Criterion:
    return criterion_named(name, settings.sweep)


def unmeasured(what: object, who: str = "These results") -> InputError:
    return InputError(
        f"{who} did not measure {what}. Choose another criterion, or add the error to the sweep's `errors`."
    )


def kept_curves(settings: Settings, error: str) -> str:
    if not settings.has(column := f"curve_{error}"):
        raise InputError(f'This needs each run\'s {error} curve. Run the sweep with keep = ["curves"].')
    return column


def _late_mean(curve: np.ndarray | None) -> float:
    if curve is None:
        return np.nan
    return float(np.mean(curve[-max(1, round(LATE_SHARE * (len(curve) - 1))) :]))


def run_scores(settings: Settings, criterion: Criterion) -> pd.DataFrame:
    """`config_id`, `seed`, `diverged` and `score` of each run."""
    column = criterion.name
    if criterion.is_late and not settings.has(column):
        column = kept_curves(settings, criterion.error)
    if not settings.has(column):
        raise unmeasured(criterion)
    runs = settings.rows("runs", "seed", "diverged", column)
    values = runs.pop(column)
    values = values if column == criterion.name else values.map(_late_mean)
    return runs.assign(score=values.astype(float).mask(runs["diverged"], criterion.sign * np.inf))


def scores_by_seed(settings: Settings, criterion: Criterion) -> dict[str, pd.Series]:
    """For each `config_id`, its runs' scores in the order of their seeds."""
    runs = run_scores(settings, criterion).set_index("seed").sort_index(kind="stable")
    return dict(list(runs.groupby("config_id")["score"]))


def _moments(settings: Settings, criterion: Criterion) -> pd.DataFrame:
    name, table = criterion.name, settings.table.set_index("config_id")
    if f"{name}_mean" in table:
        return pd.DataFrame({"score": table[f"{name}_mean"], "score_se": table[f"{name}_se"]})
    if criterion.is_late and settings.sweep and not settings.has(f"curve_{criterion.error}"):
        # The mean curves give the score, but not its spread over seeds.
        if (column := f"{criterion.error}_mean") not in settings.read("curves").column_names:
            raise unmeasured(criterion)
        curves = settings.rows("curves", column)
        values, places = curves[column].to_numpy(), curves.groupby("config_id").indices
        late = pd.Series({config_id: _late_mean(values[rows]) for config_id, rows in places.items()})
        return pd.DataFrame({"score": late, "score_se": np.nan})
    scores = run_scores(settings, criterion).groupby("config_id")["score"]
    # pandas skips NaN, which would give the mean of the survivors.
    mean = scores.mean().where(scores.count() == scores.size())
    return pd.DataFrame({"score": mean, "score_se": scores.sem().where(np.isfinite(mean))})


def scored(settings: Settings, criterion: Criterion) -> pd.DataFrame:
    """The settings' table, with the mean `score` over seeds and its standard error `score_se`."""
    table = settings.table.join(_moments(settings, criterion), on="config_id")
    if (lacking := table["score"].isna()).any():
        raise unmeasured(criterion, f"Some runs of {table.loc[lacking, 'algorithm'].iloc[0]}")
    return table


def with_intervals(settings: Settings, criterion: Criterion) -> pd.DataFrame:
    """As `scored`, with the 95% interval of each score in `score_low` and `score_high`."""
    table = scored(settings, criterion)
    limits = np.full((2, len(table)), np.nan)
    # Without a standard error there is one seed, a diverged run, or no record of single runs.
    if len(known := np.flatnonzero(table["score_se"].notna())):
        by_seed = scores_by_seed(settings, criterion)
        samples = [by_seed[config_id] for config_id in table["config_id"].iloc[known]]
        for places in alike([len(each) for each in samples]).values():
            values = np.column_stack([samples[place] for place in places])
            limits[:, known[places]] = mean_interval(values, is_signed=criterion.is_signed)
    return table.assign(score_low=limits[0], score_high=limits[1])


def require_share(**shares: Any) -> None:
    for name, share in shares.items():
        if not isinstance(share, float) or not 0 < share < 1:
            raise InputError(f"{name} = {share!r} must be a number between 0 and 1, such as 0.9.")
