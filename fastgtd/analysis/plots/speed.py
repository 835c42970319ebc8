"""The plot of how fast a sweep ran."""

from typing import TYPE_CHECKING

from fastgtd.analysis.plots import style
from fastgtd.analysis.settings import ResultsLike, settings_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def throughput(source: ResultsLike, *, ax: "Axes | None" = None) -> "Axes":
    """Each algorithm's updates per second of one worker, counting those really made, and no compiling."""
    timings = settings_of(source).read("timings").to_pandas()
    keys = ["algorithm", *(name for name in ("task", "device") if timings[name].nunique() > 1)]
    sums = timings.groupby(keys)[["updates", "seconds"]].sum().reset_index()
    if len(sums) > 20:
        keys = [name for name in keys if name != "task"]
        sums = sums.groupby(keys)[["updates", "seconds"]].sum().reset_index()
    speed, ax = sums["updates"] / sums["seconds"] / 1e6, style.axes(ax)
    bars = ax.barh(range(len(sums)), speed, 0.7, color=[style.color(name) for name in sums["algorithm"]])
    ax.bar_label(bars, [f"{each:,.0f}" if each >= 100 else f"{each:.3g}" for each in speed], padding=3, fontsize=8)
    ax.set_yticks(range(len(sums)), sums[keys].agg(", ".join, axis=1), parse_math=False, fontsize=9)
    ax.yaxis.set_inverted(True)
    ax.margins(x=0.1)
    return style.titled(ax, ", ".join(timings["processor"].unique()), "million updates per second per worker", "")
