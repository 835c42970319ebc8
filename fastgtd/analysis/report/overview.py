"""What the parts of a report share."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fastgtd.analysis.scores import Criterion, scored
from fastgtd.analysis.settings import Settings, label, settings_of
from fastgtd.analysis.statistics import best
from fastgtd.analysis.tuning import fresh_directory
from fastgtd.errors import InputError

# Axes along which the divergence rate is itself the finding, as it is along a task's parameters.
CONDITIONS = ("width", "n", "period", "tau", "buffer", "exploration")


@dataclass(frozen=True)
class Overview:
    settings: Settings
    criterion: Criterion
    directory: Path | None

    @cached_property
    def problems(self) -> list[Settings]:
        return list(self.settings.split(self.settings.problem))

    @cached_property
    def _distinguishing(self) -> dict[str, list[str]]:
        return {each.first["task"]: each.distinguishing for each in self.settings.split(["task"])}

    def problem_name(self, row: Mapping[str, Any]) -> str:
        return label(row, self._distinguishing[row["task"]])

    @cached_property
    def _named(self) -> dict[str, list[str]]:
        """For each algorithm, the parameters that name one of its settings."""
        return {
            each.first["algorithm"]: [
                name for name in each.algorithm_parameters if name in ("alpha", "beta") or each.varying([name])
            ]
            for each in self.settings.split(["algorithm"])
        }

    def setting_name(self, row: Mapping[str, Any], without: tuple[str, ...] = ()) -> str:
        return label(row, [name for name in self._named[row["algorithm"]] if name not in without])

    @cached_property
    def by(self) -> list[str]:
        return self.settings.varying(["remedy"])

    @cached_property
    def best(self) -> pd.DataFrame:
        return best(self.settings, self.criterion, by=self.by)

    @cached_property
    def conditions(self) -> list[tuple[Settings, str]]:
        """Each such axis, with the settings that differ along it."""
        found = []
        for task in self.settings.split(["task"]):
            for name in (*task.task_parameters, *(each for each in CONDITIONS if each in task.parameters)):
                if task.table[name].nunique() > 1:
                    found.append((task.subset(task.table[name].notna()), name))
        return found

    @cached_property
    def fresh(self) -> dict[str, dict[str, Any]]:
        """By `config_id`, the scores that `tune` left, from seeds that the sweep itself has not used."""
        if self.directory is None:
            return {}
        try:
            fresh = settings_of(fresh_directory(self.directory, self.criterion))
            used = self.settings.rows("runs", "seed")["seed"].unique()
            if fresh.rows("runs", "seed")["seed"].isin(used).any():
                return {}
            return {row["config_id"]: row for row in scored(fresh, self.criterion).to_dict("records")}
        except InputError:
            return {}
