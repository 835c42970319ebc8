"""Read and check a log of transitions."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fastgtd.errors import InputError
from fastgtd.tasks.logs.episodes import flagged_ends, unflagged_ends
from fastgtd.tasks.logs.features import feature_matrix, finite, stacked
from fastgtd.tasks.logs.limits import MOST_ACTIVE_ENTRIES, require_size
from fastgtd.tasks.logs.names import MEANING, SIDES, feature_columns
from fastgtd.tasks.logs.tables import Columns, file_columns, files_of, table_columns
from fastgtd.tasks.logs.values import floats, labels, per_row, require
from fastgtd.tasks.validation import Rows, most_active

FLAGS = ("terminated", "truncated", "done")
FRACTION, NONNEGATIVE = (0, 1, "between 0 and 1"), (0, np.inf, "a finite number, 0 or more")
RANGES = {
    "reward": (-np.inf, np.inf, "a finite number"),
    **dict.fromkeys(("gamma", "pi", "b"), FRACTION),
    **dict.fromkeys(("rho", "interest"), NONNEGATIVE),
}
# By what they mean: a matrix for each side, labels for `episode`, and a number or a flag in each row for the others.
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Log:
    x: Rows
    x_next: Rows  # sparse if `x` is
    fields: dict[str, np.ndarray]  # a column for each that the log has
    # Words on where episodes are mixed together, if they are. The log then has no field `truncated`.
    interleaving: str = ""

    def __len__(self) -> int:
        return int(self.x.shape[0])

    @cached_property
    def truncates(self) -> bool:
        """Whether some episode's last row does not lead to the next one's start, as it does in a task."""
        if self.interleaving or self.fields["truncated"].any():
            return True
        ends = np.flatnonzero(self.fields["gamma"][:-1] == 0)
        return bool((self.x_next[ends] != self.x[ends + 1]).sum())

    def require(self, names: Set[str]) -> None:
        """Those that a rule reads."""
        if self.interleaving and "truncated" in names:
            raise InputError(
                f"{self.interleaving}, and this rule needs each episode's rows together. Sort them, as with "
                "frame.sort_values('episode', kind='stable'), or give different episodes different names."
            )
        if missing := sorted(names - self.fields.keys()):
            raise InputError(f"The rule also needs the columns: {', '.join(missing)}. Add them to the transitions.")


def read_log(transitions: Any, gamma: float | None = None) -> Log:
    """`gamma` stands in for a missing column."""
    is_path = isinstance(transitions, str | PathLike)
    arrays = _from_files(Path(transitions).expanduser()) if is_path else _arrays(table_columns(transitions))
    # Arrow keeps what it has freed, which NumPy cannot reuse.
    pa.default_memory_pool().release_unused()
    n_rows = arrays["x"].shape[0]
    if not n_rows:
        raise InputError("The log has no rows. Give at least one transition.")

    fields = {"interest": 1.0, "active": 1.0} | {name: arrays[name] for name in RANGES if name in arrays}
    terminated, truncated = flagged_ends({name: arrays[name] for name in FLAGS if name in arrays}, n_rows)
    discount = _discount(arrays, gamma) * ~terminated
    interleaving = ""
    if "episode" in arrays:
        is_left, interleaving = unflagged_ends(arrays["episode"], truncated | (discount == 0))
        truncated = truncated | is_left
    fields |= {"gamma": discount, "rho": _ratio(arrays)} | ({} if interleaving else {"truncated": truncated * 1.0})

    # Many logs have no state after a terminal one.
    x, x_next = finite("x", arrays["x"], np.zeros(n_rows, bool)), finite("x_next", arrays["x_next"], discount == 0)
    if sparse.issparse(x) != sparse.issparse(x_next):
        x, x_next = sparse.csr_array(x), sparse.csr_array(x_next)
    if n_rows * x.shape[1] > MOST_ACTIVE_ENTRIES:
        require_size(rows=n_rows, active=max(most_active(x), most_active(x_next)))
    return Log(x, x_next, {name: np.broadcast_to(column, n_rows) for name, column in fields.items()}, interleaving)


def _arrays(columns: Columns) -> Arrays:
    sides = {side: {name: columns[name] for name in names} for side, names in feature_columns(columns).items()}
    x = feature_matrix(sides["x"])
    arrays: Arrays = {"x": x, "x_next": feature_matrix(sides["x_next"], x.shape[1])}
    if arrays["x_next"].shape != x.shape:
        raise InputError(f"`x_next` has shape {arrays['x_next'].shape}, and must have that of `x`, {x.shape}.")
    first_names: dict[str, str] = {}
    for name, column in columns.items():
        meaning = MEANING.get(name)
        if meaning == "continues":
            arrays[meaning] = name
        elif meaning and meaning not in SIDES:
            values = _checked(name, meaning, column, x.shape[0])
            first, earlier = first_names.setdefault(meaning, name), arrays.setdefault(meaning, values)
            if first != name and (differs := np.asarray(earlier) != np.asarray(values)).any():
                raise InputError(
                    f"`{first}` and `{name}` mean the same, but disagree in row {np.argmax(differs)}. "
                    "Keep whichever is right, and drop the other."
                )
    return arrays


def _checked(name: str, meaning: str, column: Any, n_rows: int) -> Any:
    if meaning == "episode":
        return labels(name, column, n_rows)
    values = per_row(name, floats(name, column), n_rows)
    if meaning in FLAGS:
        require(name, values, (values == 0) | (values == 1), "true or false, or 1 or 0")
        return values == 1
    low, high, wanted = RANGES[meaning]
    require(name, values, np.isfinite(values) & (low <= values) & (values <= high), wanted)
    if meaning == "b" and not values.all():
        raise InputError(f"`b` is 0 in row {np.argmin(values)}, but the behavior took that action. Correct it.")
    return values + 0.0  # so that −0 is 0


def _from_files(root: Path) -> Arrays:
    files, parts, count = files_of(root), list[Arrays](), 0
    for file in files:
        try:
            parts.append(part := _arrays(file_columns(file, root)))
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        if odd := sorted(part.keys() ^ parts[0].keys()):
            odd = [(parts[0] | part)[name] if name == "continues" else name for name in odd]
            raise InputError(f"Only one of {files[0]} and {file} has `{odd[0]}`. Give all parts the same columns.")
        require_size(numbers=(count := count + 2 * part["x"].size))

    filled = {file: part for file, part in zip(files, parts) if part["x"].shape[0]} or {files[0]: parts[0]}
    widths = {part["x"].shape[1]: file for file, part in filled.items()}
    if len(widths) > 1:
        (width, file), (other_width, other), *_ = widths.items()
        raise InputError(f"{file} has {width} features and {other} has {other_width}. Give all parts the same columns.")
    joins = {"episode": pa.concat_arrays, "continues": min}
    return {name: joins.get(name, stacked)([part[name] for part in filled.values()]) for name in parts[0]}


def _discount(arrays: Arrays, gamma: float | None) -> Any:
    if "gamma" in arrays:
        column = arrays["gamma"]
        if gamma is not None and not (agrees := np.isclose(column, gamma, rtol=1e-7) | (column == 0)).all():
            row = np.argmin(agrees)
            raise InputError(f"gamma = {gamma}, but the column `gamma` is {column[row]} in row {row}. Give only one.")
        return column
    if "continues" in arrays and not arrays.keys() & {"terminated", "done"}:
        raise InputError(
            f"`{arrays['continues']}` may or may not include γ, so it is not read. "
            "Add a column `gamma` with each row's whole discount, or a column `terminated`."
        )
    if gamma is None:
        raise InputError(
            "The transitions lack gamma. Add that column, or pass gamma=0.9 if the rule has no parameter of that name."
        )
    return gamma


def _ratio(arrays: Arrays) -> np.ndarray:
    if not arrays.keys() >= {"pi", "b"}:
        return arrays["rho"]
    with np.errstate(over="ignore"):
        ratio = arrays["pi"] / arrays["b"]
    require("pi / b", ratio, np.isfinite(ratio), "a finite number")
    if "rho" in arrays and not (agrees := np.isclose(arrays["rho"], ratio)).all():
        raise InputError(
            f"`rho` is not pi / b in row {np.argmin(agrees)}. Keep whichever is right, and drop the other."
        )
    return ratio
