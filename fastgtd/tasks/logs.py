"""Read and check a log of transitions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from fastgtd.errors import InputError
from fastgtd.tasks.validation import numbers, within

MOST_ROWS = 200_000_000
FIELD_RANGES = {
    "reward": (-np.inf, np.inf),
    "gamma": (0, 1),
    "rho": (0, np.inf),
    "pi": (0, 1),
    "b": (0, 1),
    "interest": (0, np.inf),
    "terminated": (0, 1),
    "truncated": (0, 1),
}


@dataclass(frozen=True)
class Log:
    x: np.ndarray
    x_next: np.ndarray
    fields: dict[str, np.ndarray]  # a column for each that the log has

    @property
    def truncates(self) -> bool:
        return bool(self.fields["truncated"].any())


def _array(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray) and hasattr(column.type, "value_type"):
        lists = column.combine_chunks()
        if len(lists) and not lists.null_count and len(lists.value_lengths().unique()) == 1:
            return lists.flatten().to_numpy(zero_copy_only=False).reshape(len(lists), -1)
    array = np.asarray(column) if not isinstance(column, list) else column
    return list(array) if getattr(array, "dtype", None) is np.dtype(object) else array


def read_log(transitions: Any) -> Log:
    if isinstance(transitions, str | Path):
        try:
            table = parquet.read_table(transitions)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Cannot read {transitions} as Parquet: {error}") from None
        transitions = dict(zip(table.column_names, table.columns))
    if not (isinstance(transitions, Mapping) or hasattr(transitions, "columns")):
        raise InputError("The transitions must be a DataFrame, a dict of columns, or the path of a Parquet file.")
    columns = {str(name).strip().lower(): transitions[name] for name in getattr(transitions, "columns", transitions)}
    needed = ["x", "x_next", "reward", "gamma", *([] if "rho" in columns else ["pi", "b"])]
    if missing := [name for name in needed if name not in columns]:
        raise InputError(
            f"The transitions lack {', '.join(missing)}. They need x, x_next, reward, gamma, and rho or both pi and b."
        )
    x = numbers("x", _array(columns["x"]))
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or not x.size or len(x) > MOST_ROWS:
        raise InputError(
            f"`x` has shape {x.shape}, and must hold a feature vector for each of 1 to {MOST_ROWS:,} rows."
        )
    x_next = numbers("x_next", _array(columns["x_next"]), x.shape, *[(len(x),)] * (x.shape[1] == 1)).reshape(x.shape)
    fields = {"interest": np.ones(1), "active": np.ones(1), "truncated": np.zeros(1)}
    for name in FIELD_RANGES.keys() & columns.keys():
        fields[name] = within(name, numbers(name, _array(columns[name]), (len(x),), ()), *FIELD_RANGES[name])
    for name in ("terminated", "truncated"):
        if (fields.get(name, np.zeros(1)) % 1).any():
            raise InputError(f"`{name}` must be true or false, or 1 or 0, in every row.")
    fields["gamma"] = fields["gamma"] * (1 - fields.pop("terminated", 0))
    if "b" in fields and not fields["b"].all():
        raise InputError(f"`b` is 0 in row {np.argmin(fields['b'])}, but the behavior took that action. Correct it.")
    if "pi" in fields and "b" in fields:
        if "rho" in fields and not np.allclose(fields["rho"], fields["pi"] / fields["b"]):
            raise InputError("`rho` is not pi / b. Keep whichever is right, and drop the other.")
        fields["rho"] = fields["pi"] / fields["b"]
    return Log(x, x_next, {name: np.broadcast_to(column, len(x)) for name, column in fields.items()})
