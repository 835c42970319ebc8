"""The report's tables, as text."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fastgtd.analysis.predictions import predictions
from fastgtd.analysis.report.overview import Overview
from fastgtd.analysis.scores import scored
from fastgtd.analysis.settings import REMEDIES, pooled
from fastgtd.analysis.statistics import compare
from fastgtd.errors import InputError
from fastgtd.store import schema
from fastgtd.terminal import percent, shown

MOST_LISTED_SETTINGS, MOST_COMPARED_PROBLEMS, MOST_PREDICTED_SETTINGS = 40, 12, 300


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    cells: pd.DataFrame


def number(value: float) -> str:
    return shown(float(value)).replace("inf", "∞")


def _spread(mean: float, error: float) -> float:
    """Identical runs differ from their mean by rounding alone."""
    return 0.0 if error < 1e-13 * abs(mean) else error


def estimate(mean: float, error: float) -> str:
    return f"{number(mean)} ± {_spread(mean, error):.2g}" if math.isfinite(error) else number(mean)


def both_rates(row: Mapping[str, Any]) -> str:
    return f"{percent(row['divergence_rate'])} ({percent(row['soft_divergence_rate'])} soft)"


def _cells(rows: Iterable[Mapping[str, str]]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows)).fillna("")
    return table.loc[:, (table != "").any()]


def _rates(row: Mapping[str, Any]) -> dict[str, str]:
    return {"diverged": percent(row["divergence_rate"]), "soft": percent(row["soft_divergence_rate"])}


def _names(overview: Overview, row: Mapping[str, Any]) -> dict[str, str]:
    return {
        "task": overview.problem_name(row),
        "algorithm": row["algorithm"],
        "remedy": row["remedy"] if overview.by else "",
    }


def _main_row(overview: Overview, row: Mapping[str, Any]) -> dict[str, str]:
    criterion, fresh = overview.criterion, overview.fresh.get(row["config_id"])
    cells = _names(overview, row) | {
        "setting": overview.setting_name(row, REMEDIES if overview.by else ()),
        "runs": f"{row['n_runs']:,}",
        **_rates(row),
        "diverged, 95%": f"{percent(row['divergence_low'])} to {percent(row['divergence_high'])}",
        "diverged, over all its settings": row.get("overall", ""),
        str(criterion): estimate(row["score"], row["score_se"]),
        "SD over seeds": number(_spread(row["score"], row["score_se"]) * math.sqrt(row["n_runs"])),
        "on fresh seeds": estimate(fresh["score"], fresh["score_se"]) if fresh else "",
    }
    finals = {f"final {error.upper()}": f"final_{error}" for error in schema.ERRORS}
    for title, score in (finals | {"greedy value": "greedy_value"}).items():
        cells.setdefault(title, number(row.get(f"{score}_mean", math.nan)))
    return cells | {"at the grid's edge": row.get("at_edge", "")}


def main_table(overview: Overview) -> Table:
    table = scored(overview.settings, overview.criterion)
    note = "± is one standard error. One diverged run makes a mean infinite."
    if len(table) <= MOST_LISTED_SETTINGS or len(table) == len(overview.best):
        title = "Every setting"
    else:
        overall = pooled(table, overview.settings.contestant(overview.by)).to_dict("records")
        best = overview.best[["config_id", "at_edge"]].assign(overall=[both_rates(row) for row in overall])
        table = best.merge(table, on="config_id")
        note += " A rate over all settings depends on the grid, so compare only those that share one."
        title = f"The best setting of each {' and '.join(['algorithm', *overview.by])}, by {overview.criterion}"
    places = [
        table.groupby(keys, dropna=False, sort=False).ngroup() for keys in ("algorithm", overview.settings.problem)
    ]
    remedy = pd.factorize(table["remedy"].replace("none", ""), sort=True)[0]
    rows = table.iloc[np.lexsort([remedy, *places])].to_dict("records")
    return Table(title, note, _cells(_main_row(overview, row) for row in rows))


def _comparison_rows(overview: Overview) -> Iterator[dict[str, str]]:
    for problem in overview.problems[:MOST_COMPARED_PROBLEMS]:
        try:
            pairs = compare(problem, overview.criterion)
        except InputError:
            # One algorithm alone, or an unfinished sweep whose seeds do not pair up.
            continue
        scores = scored(problem, overview.criterion).set_index("config_id")["score"] * overview.criterion.sign
        leader = scores[pd.unique(pairs[["a_config_id", "b_config_id"]].to_numpy().ravel())].idxmin()
        for pair in pairs[pairs["n_pairs"] > 1].to_dict("records"):
            if leader in (pair["a_config_id"], pair["b_config_id"]):
                has_interval = math.isfinite(pair["low"])
                yield {
                    "task": overview.problem_name(pair),
                    "a": pair["a"],
                    "b": pair["b"],
                    "a − b": number(pair["difference"]),
                    "95% interval": f"{pair['low']:.3g} to {pair['high']:.3g}" if has_interval else "",
                    "test": pair["test"],
                    "adjusted p": f"{pair['p_adjusted']:.2g}" if pair["p_adjusted"] >= 1e-4 else "< 0.0001",
                    "better": pair["winner"] if isinstance(pair["winner"], str) else "not clear",
                }


def prediction_tables(overview: Overview) -> Iterator[Table]:
    settings = overview.settings
    if not all(map(settings.has, schema.RADII)):
        return
    shown_settings = settings.subset(settings.table.index[:MOST_PREDICTED_SETTINGS])
    rows: dict[str, dict[str, str]] = {}
    for row in predictions(shown_settings).to_dict("records"):
        names = {"task": overview.problem_name(row), "algorithm": row["algorithm"]}
        cells = rows.setdefault(row["config_id"], names | {"setting": overview.setting_name(row)} | _rates(row))
        kind, is_known = row["criterion"].replace("_", " "), row["unavailable"] < row["n_runs"]
        for outcome in ("hits", "misses", "false_alarms"):
            cells[f"{kind}: {outcome.replace('_', ' ')}"] = f"{row[outcome]:,}" if is_known else "n/a"
    note = (
        "A criterion predicts divergence where its radius exceeds 1. A hit is a diverged run that it "
        "predicted, a miss is one that it did not, and a false alarm is a predicted run that stayed under "
        "the threshold."
    )
    if len(shown_settings) < len(settings):
        note += f" These are the first {len(shown_settings)} settings; fastgtd.predictions gives all."
    yield Table("Predicted and measured divergence", note, _cells(rows.values()))


def comparison_tables(overview: Overview) -> Iterator[Table]:
    if rows := list(_comparison_rows(overview)):
        note = (
            f"The {overview.criterion} of each algorithm's best setting, paired by seed, with a correction "
            "for all of a task's pairs. Where a run diverged, McNemar's test compares how often."
        )
        if len(overview.problems) > MOST_COMPARED_PROBLEMS:
            note += f" These are the first {MOST_COMPARED_PROBLEMS} tasks; fastgtd.compare gives all."
        yield Table("Each algorithm against the leader", note, _cells(rows))
