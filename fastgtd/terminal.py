"""Tables for the terminal. Names are shown as text, never read as markup."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from fastgtd.store.results import Results

MOST_ROWS = 40


def say(text: str, error: bool = False) -> None:
    Console(stderr=error).print(Text(text), soft_wrap=True)


def shown(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " ".join(map(shown, value))
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def print_table(rows: Iterable[Mapping[str, Any]], title: str = "") -> None:
    rows = list(rows)
    table = Table(title=Text(title) if title else None, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    names = [name for name in rows[0] if any(shown(row[name]) for row in rows)] if rows else []
    for name in names:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(shown(row[name])) for name in names))
    console = Console()
    # A log or a pipe has no width to fit.
    (console if console.is_terminal else Console(width=200)).print(table)


def percent(share: float) -> str:
    """Never rounds some runs to none, or most to all."""
    digits = next((d for d in range(1, 7) if share in (0, 1) or 0 < round(100 * share, d) < 100), 7)
    return f"{100 * share:.{digits}f}".removesuffix(".0") + "%"


def problem_columns(task_parameters: Iterable[str]) -> list[str]:
    """The columns in which settings must agree if they are to compete."""
    return ["task", *task_parameters, "steps", "expected", "learns"]


def _setting(row: Mapping[str, Any], names: Sequence[str], defaults: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={shown(row[name])}" for name in names if row[name] not in (None, defaults.get(name)))


def _best_rows(summary: Any, problem: list[str]) -> list[int]:
    """For each problem and algorithm, the row with the lowest mean error."""
    errors = (summary[name].to_pylist() for name in summary.column_names if re.fullmatch("mean_.*_mean", name))
    scores = [next(score for score in row if score is not None) for row in zip(*errors)]
    best: dict[str, int] = {}
    keys = summary.select([name for name in (*problem, "algorithm") if name in summary.column_names])
    for index, key in enumerate(map(str, keys.to_pylist())):
        best[key] = min(best.get(key, index), index, key=scores.__getitem__)
    return list(best.values())


def print_summary(results: "Results") -> None:
    from fastgtd.store.assembly import option_defaults
    from fastgtd.store.schema import RESERVED

    summary, order = results.arrow("summary"), results.manifest.order
    parameters = [name for name in summary.column_names if name not in (*RESERVED, "eta")] + ["steps"]
    varying = {name for name in parameters if len(set(map(str, summary[name].drop_null().to_pylist()))) > 1}
    named = [name for name in parameters if name in (*varying, "alpha", "beta")]
    learns = {name: results.manifest.learns[name] for name in summary["algorithm"].unique().to_pylist()}
    tasks, defaults = summary["task"].unique().to_pylist(), option_defaults(order)
    title = f"{', '.join(tasks)}: {sum(summary['n_runs'].to_pylist()):,} runs"
    if len(summary) > MOST_ROWS:
        title += f" of {len(summary):,} settings, {sum(summary['n_diverged'].to_pylist()):,} diverged."
        rows = _best_rows(summary, problem_columns(order.task_parameters))
        title += " Each algorithm's setting with the lowest mean error"
        title += f" (the first {MOST_ROWS} of {len(rows):,}):" if len(rows) > MOST_ROWS else ":"
        summary = summary.take(rows[:MOST_ROWS])
    print_table(
        (
            {
                "task": row["task"] if len(tasks) > 1 else None,
                "algorithm": row["algorithm"],
                "learns": learns[row["algorithm"]].replace("_", " ") if len({*learns.values()}) > 1 else None,
                "setting": _setting(row, named, defaults),
                "diverged": percent(row["divergence_rate"]),
                "95% interval": f"{percent(row['divergence_low'])} to {percent(row['divergence_high'])}",
                "soft": percent(row["soft_divergence_rate"]),
                "final RMSVE": row["final_rmsve_mean"],
                "final RMSPBE": row["final_rmspbe_mean"],
                "final RMSBE": row.get("final_rmsbe_mean"),
                "greedy value": row.get("greedy_value_mean"),
            }
            for row in summary.to_pylist()
        ),
        title,
    )
    timings = results.arrow("timings")
    updates, seconds = (sum(timings[name].to_pylist()) for name in ("updates", "seconds"))
    say(f"{updates:,} updates at {shown(updates / seconds / 1e6)} million per second per worker.")
    for notice in results.notices:
        say(notice)
