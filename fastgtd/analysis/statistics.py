"""Best settings, paired comparisons and tolerance bands."""

import math
from collections.abc import Iterator
from itertools import combinations, count
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fastgtd.algorithms import RULES
from fastgtd.analysis.scores import Criterion, criterion_of, kept_curves, margin, require_share, run_scores, scored
from fastgtd.analysis.settings import Columns, ResultsLike, Settings, Where, label, settings_of
from fastgtd.errors import InputError, spelling
from fastgtd.learning.modifiers import OPTIONS
from fastgtd.store import schema

RATES = ["n_runs", "n_diverged", "divergence_rate", "divergence_low", "divergence_high", "soft_divergence_rate"]
FLAGS = ["settings", "at_edge", "unequal_budgets"]


def winners(settings: Settings, criterion: Criterion, keys: list[str]) -> pd.DataFrame:
    """The best setting's scored row for each value of `keys`. Of infinite scores, the least divergent."""
    table = scored(settings, criterion)
    group = table.groupby(keys, dropna=False, sort=False).ngroup()
    ranks = table["soft_divergence_rate"], table["divergence_rate"], criterion.sign * table["score"], group
    order = np.lexsort(ranks)
    return table.iloc[order[~group.iloc[order].duplicated().to_numpy()]]


def _can_pass(name: str, value: float, direction: float) -> bool:
    """Whether a grid could go on beyond `value`. Nothing lies beyond lam = 1."""
    declared = [each[name] for each in (OPTIONS, *(r.parameters for r in RULES.values())) if name in each]
    beyond = value + direction * (1 if declared and not declared[0].range.allows(value + 1e-9) else 1e-9)
    return math.isfinite(value) and (not declared or any(each.range.allows(beyond) for each in declared))


def _edges(rivals: Settings, winner: pd.Series) -> str:
    found = []
    for name in rivals.axes:
        values = rivals.table[name].dropna()
        if values.dtype.kind in "fi" and values.nunique() > 1:
            for word, edge, direction in (("smallest", values.min(), -1), ("largest", values.max(), 1)):
                if winner[name] == edge and _can_pass(name, edge, direction):
                    found.append(f"{word} {name}")
    return ", ".join(found)


def best(
    source: ResultsLike, criterion: str | Criterion = "mean", *, by: Columns = (), where: Where = None
) -> pd.DataFrame:
    """Each algorithm's best setting on each task, and for each value of the columns `by`.

    One diverged run makes a setting's `score` infinite. The score comes from the seeds that chose the
    setting, so it flatters: `tune` gives one that does not. `at_edge` names the parameters whose grid ends at
    the winner, and `unequal_budgets` says that the algorithms on this task had different numbers of
    `settings` to try.
    """
    settings = settings_of(source, where)
    keys = settings.contestant(by)
    table = winners(settings, criterion_of(settings, criterion), keys)
    groups = list(settings.split(keys))
    table = table.assign(
        settings=[len(rivals) for rivals in groups],
        at_edge=[_edges(rivals, winner) for rivals, (_, winner) in zip(groups, table.iterrows())],
    )
    budgets = table.groupby(settings.problem, dropna=False)["settings"]
    table["unequal_budgets"] = budgets.transform("nunique") > 1
    columns = dict.fromkeys([*settings.keys, *keys, "score", "score_se", *RATES, *FLAGS])
    return table[list(columns)].reset_index(drop=True)


def _require_paired(runs: dict[str, pd.DataFrame]) -> None:
    seeds = set().union(*(each.index for each in runs.values()))
    for name, each in runs.items():
        if each.index.has_duplicates:
            repeated = each.index[each.index.duplicated()][0]
            raise InputError(f"{name} has seed {repeated} more than once. Keep one run for each seed.")
        if missing := sorted(seeds - set(each.index)):
            others = f" and {len(missing) - 1:,} more" * (len(missing) > 1)
            raise InputError(
                f"{name} lacks seed {missing[0]}{others}, so its runs cannot be paired. "
                "Finish the sweep, or keep only the seeds that all share."
            )


def _paired(a: pd.DataFrame, b: pd.DataFrame, sign: int, confidence: float) -> dict[str, Any]:
    """`lead` is positive where the evidence favours a."""
    b, n = b.loc[a.index], len(a)
    row: dict[str, Any] = {"n_pairs": n, "a_diverged": int(a["diverged"].sum()), "b_diverged": int(b["diverged"].sum())}
    if row["a_diverged"] or row["b_diverged"]:
        # No mean exists, so ask whether the seeds on which just one diverged fall evenly.
        only_a, only_b = (int((x["diverged"] & ~y["diverged"]).sum()) for x, y in ((a, b), (b, a)))
        p = min(1.0, 2 * special.bdtr(min(only_a, only_b), only_a + only_b, 0.5))
        difference = sign * ((math.inf if row["a_diverged"] else 0) - (math.inf if row["b_diverged"] else 0))
        test, half, lead = "McNemar", math.nan, float(only_b - only_a)
    else:
        gaps = a["score"] - b["score"]
        difference, error = float(gaps.mean()), float(gaps.sem())
        p = 2 * special.stdtr(n - 1, -abs(difference) / error) if error else float(difference == 0)
        test, half, lead = "paired t", margin(error, n, confidence), -sign * difference
    interval = {"difference": difference, "low": difference - half, "high": difference + half}
    return row | interval | {"test": test, "p_value": p, "lead": lead}


def _comparisons(
    problem: Settings, criterion: Criterion, names: list[str], baseline: str | None, confidence: float
) -> Iterator[dict[str, Any]]:
    rows = problem.table.to_dict("records")
    ids = {label(row, names): row["config_id"] for row in rows}
    if len(ids) < len(rows):
        ids = {f"{label(row, names)} [{row['config_id']}]": row["config_id"] for row in rows}
    scores = dict(list(run_scores(problem, criterion).set_index("seed").groupby("config_id")))
    runs = {name: scores[config_id] for name, config_id in ids.items()}
    _require_paired(runs)
    pairs = list(combinations(ids, 2))
    if baseline is not None:
        baseline = spelling(baseline, ids, "baseline")
        pairs = [(name, baseline) for name in ids if name != baseline]
    shared = {name: rows[0][name] for name in problem.problem}
    for a, b in pairs:
        row = _paired(runs[a], runs[b], criterion.sign, 1 - (1 - confidence) / len(pairs))
        lead, adjusted = row.pop("lead"), np.minimum(row["p_value"] * len(pairs), 1.0)
        winner = (a if lead > 0 else b) if adjusted < 1 - confidence else None
        outcome = {"p_adjusted": adjusted, "winner": winner, "a_config_id": ids[a], "b_config_id": ids[b]}
        yield shared | {"a": a, "b": b} | row | outcome


def compare(
    source: ResultsLike,
    criterion: str | Criterion = "mean",
    *,
    baseline: str | None = None,
    by: Columns = (),
    where: Where = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Compare the algorithms' best settings by seed: all pairs on each task, or each against `baseline`.

    `difference` is the mean of a − b. Its intervals, `p_adjusted` and `winner` hold for all of a task's pairs
    at once (Bonferroni). If either side has a diverged run, the test is of which diverges more often.
    """
    require_share(confidence=confidence)
    settings = settings_of(source, where)
    criterion, keys = criterion_of(settings, criterion), settings.contestant(by)
    chosen = settings.subset(winners(settings, criterion, keys).index)
    names = [name for name in keys if name not in settings.problem]
    rows = [
        row
        for problem in chosen.split(settings.problem)
        for row in _comparisons(problem, criterion, names, baseline, confidence)
    ]
    if not rows:
        raise InputError(
            'No two algorithms learn the same values on the same task. To compare the settings of one, give by="alpha".'
        )
    return pd.DataFrame(rows)


def _tolerance_rank(n: int, coverage: float, confidence: float) -> int:
    """How far in from the ends of n sorted runs the limits may lie (Wilks 1941); 0 if there is no band."""
    ranks = np.arange(1, n // 2 + 1)
    return int(np.count_nonzero(special.bdtr(n - 2 * ranks, n, coverage) >= confidence))


def tolerance_band(
    source: ResultsLike,
    criterion: str | Criterion = "final",
    *,
    coverage: float = 0.9,
    confidence: float = 0.95,
    where: Where = None,
) -> pd.DataFrame:
    """For each setting, a `low` and a `high` that hold `coverage` of single runs, of any distribution.

    A `criterion` such as "curve_rmsve" gives a row for each checkpoint. Diverged runs count, so a limit may
    be inf.
    """
    require_share(coverage=coverage, confidence=confidence)
    settings = settings_of(source, where)
    is_curve = str(criterion).startswith("curve_")
    if is_curve:
        column = kept_curves(settings, spelling(str(criterion).removeprefix("curve_"), schema.ERRORS, "error"))
        runs = settings.rows("runs", column).rename(columns={column: "score"})
    else:
        runs = run_scores(settings, criterion_of(settings, criterion))
    if runs["score"].isna().any():
        raise InputError(f"Some runs have no {criterion} score. Choose another, or leave them out with `where`.")
    bands = []
    for config_id, scores in runs.groupby("config_id", sort=False)["score"]:
        values = np.sort(np.vstack(scores.tolist()), axis=0)
        if not (rank := _tolerance_rank(len(values), coverage, confidence)):
            needed = next(n for n in count(2) if special.bdtr(n - 2, n, coverage) >= confidence)
            raise InputError(
                f"This band needs {needed:,} runs of each setting, and one has {len(values):,}. "
                "Add seeds, or lower `coverage`."
            )
        limits = {"low": values[rank - 1], "median": np.median(values, axis=0), "high": values[-rank]}
        bands.append(pd.DataFrame({"config_id": config_id, **limits}))
    table = settings.table[[*settings.keys, *RATES]].merge(pd.concat(bands), on="config_id")
    if is_curve:
        points = table.groupby("config_id")["low"]
        step = table["steps"] * points.cumcount() // (points.transform("size") - 1)
        table.insert(len(settings.keys), "step", step)
    return table
