"""A sweep's results."""

from collections.abc import Callable
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from fastgtd.store import schema
from fastgtd.store.manifest import Manifest

if TYPE_CHECKING:
    import pandas as pd


class Results:
    """The four tables as pandas DataFrames, each converted when it is first read.

    `directory` is None if nothing was written, and `computed` is how many runs the call that made this computed.
    After a run, `superseded_runs` counts stored rows that an edit to the sweep has left out of the tables.
    """

    def __init__(
        self,
        table: Callable[[str], pa.Table],
        manifest: Manifest,
        directory: Path | None,
        computed: int = 0,
        notices: Callable[[Manifest], list[str]] | None = None,
    ) -> None:
        self.arrow, self.manifest, self.directory, self.computed = table, manifest, directory, computed
        self.superseded_runs, self._notices = 0, notices

    @cached_property
    def notices(self) -> list[str]:
        """What to know before trusting the tables: that some rows are from before corrections, and unchecked."""
        # This spares most directories the reading of their parts.
        is_old = any(each.startswith("fastgtd 0.1.") for each in self.arrow("timings")["versions"].to_pylist())
        return self._notices(self.manifest) if self._notices and is_old else []

    @cached_property
    def runs(self) -> "pd.DataFrame":
        return self.arrow("runs").to_pandas()

    @cached_property
    def summary(self) -> "pd.DataFrame":
        return self.arrow("summary").to_pandas()

    @cached_property
    def curves(self) -> "pd.DataFrame":
        return self.arrow("curves").to_pandas()

    @cached_property
    def timings(self) -> "pd.DataFrame":
        return self.arrow("timings").to_pandas()

    @property
    def parameters(self) -> list[str]:
        """The columns that hold parameters of tasks and algorithms."""
        return [name for name in self.summary.columns if name not in schema.RESERVED]

    def _overview(self) -> tuple[str, "pd.DataFrame"]:
        summary = self.summary
        title = (
            f"{summary['n_runs'].sum():,} runs of {len(summary):,} settings; {summary['n_diverged'].sum():,} diverged"
        )
        figures = ["n_runs", "divergence_rate", "soft_divergence_rate", "final_rmsve_mean", "final_rmspbe_mean"]
        return title, summary[["task", "algorithm", *self.parameters, *figures]]

    def __repr__(self) -> str:
        title, table = self._overview()
        return "\n".join([f"Results: {title}", table.to_string(max_rows=20, index=False, na_rep=""), *self.notices])

    def _repr_html_(self) -> str:
        title, table = self._overview()
        # The classes keep a notebook from reading $…$ in a name as mathematics.
        html = table.to_html(max_rows=20, index=False, na_rep="", classes=["tex2jax_ignore", "mathjax_ignore"])
        tables = ", ".join(f"<code>.{name}</code>" for name in schema.TABLES)
        notices = "".join(f"<p>{escape(each)}</p>" for each in self.notices)
        return f"<p><b>{title}</b>. See {tables}.</p>{html}{notices}"
