"""Plots of the divergence rate, with the limits that theory predicts."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastgtd.analysis.plots import style
from fastgtd.analysis.predictions import builtin_recipe, stable_limits
from fastgtd.analysis.settings import Columns, ResultsLike, Settings, Where, pooled, settings_of
from fastgtd.errors import InputError
from fastgtd.stability.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BOUNDARIES: dict[str, dict[str, Any]] = {
    "expected": {"label": "limit of the expected update", "color": "#117733", "ls": (0, (3, 1, 1, 1)), "lw": 2},
    "mean_square": {"label": "limit in mean square", "color": "#0072B2", "ls": (0, (4, 1.5)), "lw": 2},
    "lyapunov": {"label": "almost-sure limit (Lyapunov)", "color": "#000000", "ls": "-", "lw": 1.6},
}
SHADES = ["#FDEBD3", "#F9C784", "#F0964B", "#D9622B"]


def _has_theory(settings: Settings, *shown: str) -> bool:
    """Whether the runs differ only in the algorithm's parameters `shown`, of which alpha is the first."""
    is_single = not settings.varying(settings.contestant()) and set(settings.axes) <= set(shown)
    return shown[0] == "alpha" and is_single and set(shown) <= set(settings.algorithm_parameters)


def _ends(rows: list[list[Interval] | None], ruler: style.Ruler) -> np.ndarray:
    """The lower and the upper ends, each as [interval, row], of the intervals that reach the ruler's values."""
    shown = [[each for each in row or () if each[0] <= ruler.values[-1]] for row in rows]
    shown = [[each for each in row if each[1] >= ruler.values[0]] or row[-1:] for row in shown]
    ends = np.full((max(1, *map(len, shown)), len(rows), 2), np.nan)
    for place, row in enumerate(shown):
        ends[: len(row), place] = np.reshape(row, (-1, 2))
    return np.moveaxis(ends, -1, 0)


def _draw_limits(
    ax: "Axes", limits: list[dict[str, list[Interval] | None]], heights: Any, ruler: style.Ruler, **where: Any
) -> list[Any]:
    """`limits` has the stable intervals at each of `heights`. The legend accounts for unseen lines."""
    handles, (left, right) = [], ruler.edges()[[0, -1]]
    effects, solid = style.matplotlib("patheffects"), {"dash_offset": 0, "dash_list": None}
    outline = [effects.Stroke(linewidth=3.6, foreground="white", dashes=solid), effects.Normal()]

    def placed(ends: np.ndarray) -> np.ndarray:
        return ruler.place(np.where((ends > 0) & np.isfinite(ends), ends, np.nan))

    def is_seen(x: np.ndarray) -> bool:
        return bool(((left <= x) & (x <= right)).any())

    def draw(x: np.ndarray, look: dict[str, Any]) -> list[Any]:
        return ax.plot(x.T, heights, path_effects=outline, zorder=4, **look, **where)[:1]

    for criterion, look in BOUNDARIES.items():
        rows = [each[criterion] for each in limits]
        lows, highs = _ends(rows, ruler)
        x, has_lower_end, note = placed(highs), is_seen(placed(lows)), ""
        if all(row is None for row in rows):
            note = ": unavailable"
        elif not any(rows):
            note = ": no alpha is stable" + " where it is known" * (None in rows)
        elif np.isnan(lows).all():
            note = ": only larger alphas are stable"
        elif not is_seen(x):
            note = ": beyond this range"
        elif not has_lower_end:
            # Where no alpha is stable, the line leaves by the left edge.
            x[0, [row == [] for row in rows]] = left
        pointer = {"marker": "<", "ms": 6} if has_lower_end else {}
        handles += draw(x, look | pointer | {"label": look["label"] + note})
        if has_lower_end:
            lower = {"label": f"lower {look['label']}", "marker": ">", "ms": 6}
            handles += draw(placed(lows), look | lower)
    return handles


def _pooling(settings: Settings, *shown: str) -> str:
    names = [name for name in settings.axes if name not in shown]
    hidden = [name for name in names if any(len(each.varying([name])) for each in settings.split(["algorithm"]))]
    if {"beta", "eta"} & set(shown):
        hidden = [name for name in hidden if name not in ("beta", "eta")]
    return f" (pooled over {', '.join(hidden)})" if hidden else ""


def divergence_map(
    source: ResultsLike,
    x: str = "alpha",
    y: str | None = None,
    *,
    boundaries: int = 17,
    where: Where = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """One algorithm's divergence rate over two parameters. By default `y` is the other one with most values.

    A dot's area is the share of runs that diverged only softly. For a built-in task and rule, with x =
    "alpha" and no third parameter varying, lines give the ends of `analyze`'s `stable_alphas`. Where a
    lower end shows, arrowheads point to the stable side. The lines are computed at up to `boundaries` values
    of `y`, and 0 leaves them out.
    """
    settings, x, across = style.along(settings_of(source, where), x)
    if settings.varying(["algorithm"]):
        raise InputError('A map shows one algorithm. Choose it, as in where={"algorithm": "tdc"}.')
    others = [name for name in (*settings.axes, *settings.varying(settings.task_parameters)) if name != x]
    if (y is None and not others) or y == x:
        raise InputError(f"A map needs a second parameter besides {x}. For one alone, use divergence_rate.")
    settings, y, up = style.along(settings, y or max(others, key=lambda name: settings.table[name].nunique()))
    if mixed := [name for name in settings.varying(settings.problem) if name not in (x, y)]:
        raise InputError(f"These settings differ in {mixed[0]}. Choose one value of it with `where`.")
    cells = pooled(settings.table, [x, y])
    rates = np.full((len(up.values), len(across.values)), np.nan)
    rates[cells[y].map(up.values.index), cells[x].map(across.values.index)] = cells["divergence_rate"]

    ax = style.axes(ax)
    # Only a rate of exactly 0 is white, so that one run in a thousand still shows.
    shades = style.matplotlib("colors").LinearSegmentedColormap.from_list("diverged", SHADES)
    shades = shades.with_extremes(under="white", bad="#cccccc")
    mesh = ax.pcolormesh(across.edges(), up.edges(), rates, cmap=shades, vmin=1e-12, vmax=1, rasterized=True)
    bar = ax.figure.colorbar(mesh, ax=ax, label="runs diverged (white: none)", pad=0.02, ticks=[0.25, 0.5, 0.75, 1])
    style.percent_axis(bar.ax.yaxis)
    only_soft = cells["soft_divergence_rate"] - cells["divergence_rate"]
    area = min(40, (130 / max(rates.shape)) ** 2) * only_soft
    ax.scatter(across.place(cells[x]), up.place(cells[y]), area, color="#555555", lw=0)
    handles = [style.key("soft divergence only (area: share)", marker="o", ls="", ms=4, color="#555555")]

    if boundaries and _has_theory(settings, x, y) and (recipe := builtin_recipe(settings)):
        places = np.unique(np.linspace(0, len(up.values) - 1, max(boundaries, 2)).round().astype(int))
        values = [up.values[place] for place in places]
        limits = [stable_limits(recipe, **{y: value}) for value in values]
        handles = _draw_limits(ax, limits, up.place(values), across) + handles
    across.mark(ax, "x")
    up.mark(ax, "y")
    ax.set(xlim=across.edges()[[0, -1]], ylim=up.edges()[[0, -1]])
    ax.spines[:].set_visible(True)
    style.legend(ax, handles, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2)
    title = f"{settings.first['algorithm']} on {style.shared_title(settings)}{_pooling(settings, x, y)}"
    return style.titled(ax, title, x, y)


def divergence_rate(
    source: ResultsLike,
    over: str = "alpha",
    *,
    boundaries: bool = True,
    by: Columns = (),
    where: Where = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The hard rate, with its 95% band, and the soft rate against one parameter, pooled over the others.

    For a single algorithm, `boundaries` marks the same limits as `divergence_map`.
    """
    settings, over, ruler = style.along(settings_of(source, where), over)
    keys, ax, handles = [k for k in settings.contestant(by) if k != over], style.axes(ax), []
    for line in style.series(settings, keys):
        rows = pooled(line.settings.table, [over]).sort_values(over)
        x = ruler.place(rows[over])
        look: dict[str, Any] = {"color": line.color, "marker": line.marker}
        handles += ax.plot(x, rows["divergence_rate"], ms=3.5, label=line.name, **look)
        ax.plot(x, rows["soft_divergence_rate"], ls="--", lw=1, ms=6, mfc="none", **look)
        # Settings share their seeds, so pooled runs are not the independent trials that the interval assumes.
        if (rows["settings"] == 1).all():
            ax.fill_between(x, rows["divergence_low"], rows["divergence_high"], color=line.color, alpha=0.2, lw=0)
    handles += [style.key("diverged", marker="o", ms=3.5), style.key("soft", ls="--", lw=1, marker="o", mfc="none")]
    if boundaries and _has_theory(settings, over) and (recipe := builtin_recipe(settings)):
        heights = np.linspace(0, 1, 5)
        limits = [stable_limits(recipe)] * len(heights)
        handles += _draw_limits(ax, limits, heights, ruler, transform=ax.get_xaxis_transform())
    ruler.mark(ax)
    ax.set(xlim=ruler.edges()[[0, -1]], ylim=(-0.03, 1.03))
    style.percent_axis(ax.yaxis)
    style.legend(ax, handles)
    title = style.shared_title(settings)
    return style.titled(ax, (title + _pooling(settings, over, *keys)).strip(), over, "runs diverged")
