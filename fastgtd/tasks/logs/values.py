"""A column of any kind as an array of numbers, flags or labels."""

import sys
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fastgtd.errors import InputError

# From a value's position to its row, where a row holds several.
RowOf = Callable[[int], int]
WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "": None}


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_missing(cell: Any) -> bool:
    # pandas has a missing value of its own, which can only be met if pandas has been imported.
    return (
        cell is None
        or cell is getattr(sys.modules.get("pandas"), "NA", None)
        or (isinstance(cell, float) and cell != cell)
    )


def as_arrow(column: Any) -> pa.Array:
    """Values that are not Arrow's become text."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return pa.array([None if is_missing(cell) else str(cell) for cell in column], pa.large_string())
    if pa.types.is_dictionary(column.type):
        values = column.type.value_type
        column = column.cast(pa.dictionary(pa.int64(), pa.large_string()) if values == pa.string_view() else values)
        return as_arrow(column)
    column = column.cast(pa.large_string()) if is_text(column) else column
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _cast(column: pa.Array) -> np.ndarray | None:
    try:
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def floats(name: str, column: Any, row_of: RowOf = int) -> np.ndarray:
    """With NaN where a value is missing. True and false, as text too, are 1 and 0."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            if (array := np.asarray(column)).dtype.kind in "biuf":
                return array.astype(float, copy=False)
        except ValueError:
            raise InputError(f"`{name}` must be numbers, in rows of equal length.") from None
        cells = as_arrow(array.ravel())
        return floats(name, cells, lambda at: at * len(np.atleast_1d(array)) // array.size).reshape(array.shape)
    cells = given = as_arrow(column)
    if (numbers := _cast(cells)) is None and is_text(cells):
        cells = compute.utf8_lower(compute.utf8_trim_whitespace(cells))
        word = compute.index_in(cells, pa.array(list(WORDS), cells.type))
        cells = compute.if_else(word.is_null(), cells, pa.array(list(WORDS.values()), cells.type).take(word))
        numbers = _cast(cells)
    if numbers is not None:
        return numbers
    if not len(cells):
        return np.empty(0)
    first = bisect_left(range(len(cells)), True, key=lambda last: _cast(cells[: last + 1]) is None)
    raise InputError(
        f"`{name}` holds {str(given[first])[:40]!r} in row {row_of(first)}. "
        "Write a plain number with a decimal point, such as 1234.5, or true or false."
    )


def per_row(name: str, values: np.ndarray, n_rows: int) -> np.ndarray:
    """Replay buffers often keep these as [row, 1]."""
    if values.shape not in ((), (n_rows,), (n_rows, 1)):
        raise InputError(f"`{name}` has shape {values.shape}. Give one value, or one for each of the {n_rows:,} rows.")
    return np.broadcast_to(values.ravel(), n_rows)


def require(name: str, values: np.ndarray, is_right: np.ndarray, wanted: str) -> None:
    if not is_right.all():
        row = int(np.argmin(is_right))
        found = "empty or NaN" if np.isnan(values[row]) else f"{values[row]:g}"
        raise InputError(f"`{name}` is {found} in row {row}, where it must be {wanted}.")


def labels(name: str, column: Any, n_rows: int) -> pa.Array:
    """As text, so that parts compare alike whatever their types."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        array = per_row(name, np.asarray(column, object if isinstance(column, list) else None), n_rows)
        column = pa.array(array) if array.dtype.kind in "iuf" else array
    cells = as_arrow(column)
    per_row(name, np.empty(len(cells), bool), n_rows)
    try:
        text = compute.utf8_trim_whitespace(cells.cast(pa.large_string()))
    except pa.ArrowException:
        text = as_arrow(cells.to_pylist())
    text = compute.replace_substring(text, "\N{NO-BREAK SPACE}", " ")
    is_absent = compute.is_in(text, pa.array([None, "", "nan", "NaN", "NaT"], text.type))
    if (row := compute.index(is_absent, True).as_py()) >= 0:
        raise InputError(f"`{name}` is empty or NaN in row {row}. Name the episode in every row.")
    return text
