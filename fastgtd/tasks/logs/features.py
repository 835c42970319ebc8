"""Feature vectors as a matrix, from lists, text, sparse rows or one column for each feature.

A missing value is NaN, and so is all of a missing vector.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from scipy import sparse

from fastgtd.errors import InputError
from fastgtd.tasks.logs.limits import require_size
from fastgtd.tasks.logs.values import as_arrow, floats, is_missing, is_text, per_row
from fastgtd.tasks.validation import Rows


def feature_matrix(columns: Mapping[str, Any], width: int = 1) -> Rows:
    """From the columns of one side, in order. `width` is for where every vector is missing."""
    (name, column), *others = columns.items()
    rows = _side_by_side(columns) if others else _vectors(name, column, width)
    rows = rows.reshape(-1, 1) if rows.ndim == 1 else rows
    if rows.ndim != 2 or not rows.shape[1]:
        raise InputError(f"`{name}` has shape {rows.shape}, and must hold a feature vector for each row.")
    require_size(features=rows.shape[1], rows=rows.shape[0])
    if sparse.issparse(rows):
        rows = sparse.csr_array(rows, dtype=float, copy=True)
        rows.sum_duplicates()
    return rows


def stacked(blocks: Sequence[Rows]) -> Rows:
    if len(blocks) == 1:
        return blocks[0]
    if any(map(sparse.issparse, blocks)):
        return sparse.vstack([sparse.csr_array(each) for each in blocks], format="csr")
    return np.concatenate(blocks)


def _length(value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        return 1


def _side_by_side(columns: Mapping[str, Any]) -> Rows:
    n_rows = max(map(_length, columns.values()))
    if any(hasattr(each, "sparse") for each in columns.values()):
        return sparse.vstack([_sparse_column(name, each, n_rows) for name, each in columns.items()]).T
    require_size(numbers=n_rows * len(columns))
    rows = np.empty((len(columns), n_rows))
    for row, (name, column) in zip(rows, columns.items()):
        row[:] = per_row(name, floats(name, column), n_rows)
    return rows.T


def _sparse_column(name: str, column: Any, n_rows: int) -> Rows:
    """As one sparse row. pandas fills with NaN what SciPy's matrices leave out, so that too stands for 0."""
    if hasattr(column, "sparse") and len(column) == n_rows and not np.nan_to_num(column.sparse.fill_value):
        values, positions = floats(name, column.sparse.sp_values), column.array.sp_index.to_int_index().indices
        return sparse.csr_array((values, positions, [0, len(values)]), shape=(1, n_rows))
    return sparse.csr_array(per_row(name, floats(name, column), n_rows)[None])


def _vectors(name: str, column: Any, width: int) -> Rows:
    if sparse.issparse(column):
        return column
    if hasattr(column, "columns") and hasattr(column, "sparse"):
        return _side_by_side({f"{name}_{number}": each for number, (_, each) in enumerate(column.items())})
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return _from_arrow(name, as_arrow(column), width)
    if not isinstance(column, list | tuple):
        column = np.asarray(column)
        require_size(numbers=column.size)
        if column.ndim != 1 or column.dtype.kind not in "OUT":
            return floats(name, column)
    present = np.array([not is_missing(cell) for cell in column], bool)
    cells = list(column) if present.all() else [cell for cell, is_there in zip(column, present) if is_there]
    if not cells or isinstance(cells[0], str):
        return _from_arrow(name, as_arrow(column), width)
    if all(map(sparse.issparse, cells)):
        blank = sparse.csr_array(([np.nan], ([0], [0])), shape=(1, cells[0].shape[-1]))
        rows = [blank if is_missing(cell) else sparse.csr_array(cell.reshape(1, -1)) for cell in column]
        _common_length(name, np.array([each.shape[1] for each in rows]), np.ones(len(rows), bool))
        return stacked(rows)
    length = _common_length(name, np.array(list(map(_length, cells))), present)
    require_size(numbers=length * len(present))
    return _spread(floats(name, cells), present)


def _from_arrow(name: str, column: pa.Array, width: int) -> np.ndarray:
    if column.null_count == len(column):
        return np.full((len(column), width), np.nan)
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    # A tuple has a comma, whereas (0.5) is how a spreadsheet may write −0.5.
    if is_text(column) and compute.any(compute.match_substring_regex(column, r"^\s*(\[|\{|\(.*,)")).as_py():
        column = _split(name, column)
    if not hasattr(column, "value_lengths"):
        return floats(name, column)
    present = column.is_valid().to_numpy(zero_copy_only=False)
    length = _common_length(name, compute.list_value_length(column).drop_null().to_numpy(), present)
    values = floats(name, column.flatten(), lambda at: int(np.flatnonzero(present)[at // length]))
    return _spread(values.reshape(present.sum(), length), present)


def _split(name: str, text: pa.Array) -> pa.Array:
    """Lists of words, from what Python prints for a list or a tuple, or NumPy for an array."""
    if (row := compute.index(compute.match_substring_regex(text, r"\.\.\."), True).as_py()) >= 0:
        raise InputError(
            f"`{name}` is cut short with '...' in row {row}, so the file lacks some features. "
            "Save the log again as Parquet, or with one column for each feature."
        )
    text = compute.replace_substring_regex(text, r"np\.(?:\w+\(([^)]*)\)|(True|False)_)", r"\1\2")
    text = compute.replace_substring(compute.ascii_trim(text, "[](){}, \t\r\n"), ",", " ")
    return compute.ascii_split_whitespace(text)


def _common_length(name: str, lengths: np.ndarray, present: np.ndarray) -> int:
    """Of the vectors in the rows where one is `present`."""
    if (lengths != lengths[0]).any():
        odd, rows = np.argmax(lengths != lengths[0]), np.flatnonzero(present)
        raise InputError(
            f"`{name}` has {lengths[0]} features in row {rows[0]} and {lengths[odd]} in row {rows[odd]}. "
            "Give rows of equal length."
        )
    return int(lengths[0])


def _spread(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    if present.all():
        return values
    rows = np.full((len(present), *values.shape[1:]), np.nan)
    rows[present] = values
    return rows


def finite(name: str, rows: Rows, is_unused: np.ndarray) -> Rows:
    """`rows`, with 0 for what is missing from those that are unused."""
    values = rows.data if sparse.issparse(rows) else rows
    if np.isfinite(values).all():
        return rows
    places = np.nonzero(~np.isfinite(values))
    row = np.searchsorted(rows.indptr, places[0], "right") - 1 if sparse.issparse(rows) else places[0]
    is_wrong = ~is_unused[row] | np.isinf(values[places])
    if is_wrong.any():
        raise InputError(
            f"`{name}` has an empty value, a NaN or an infinity in row {row[is_wrong][0]}. Give a finite number."
        )
    rows = rows.copy()
    (rows.data if sparse.issparse(rows) else rows)[places] = 0
    return rows
