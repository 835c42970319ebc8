"""The columns that a log uses, from a table in memory, a file or a folder of files."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, feather, parquet
from pyarrow import csv as arrow_csv

from fastgtd.errors import InputError
from fastgtd.tasks.logs.limits import require_size
from fastgtd.tasks.logs.names import MEANING, SYNONYMS, used

# By their names in lower case. A column is whatever its table holds, or one value for every row.
Columns = dict[str, Any]
COMPRESSIONS = (".gz", ".bz2", ".zst", ".lz4")
# A line of text must fit in one.
BLOCK_BYTES = 1 << 24


def _chosen(pairs: Iterable[tuple[object, Any]]) -> Columns:
    listed = list(pairs)
    return {name: listed[position][1] for name, position in used(name for name, _ in listed).items()}


def table_columns(table: Any) -> Columns:
    if hasattr(table, "items"):
        # A DataFrame is often indexed by episode.
        levels = [name for name in getattr(getattr(table, "index", None), "names", ()) if name and name not in table]
        return _chosen([*table.items(), *((name, table.index.get_level_values(name)) for name in levels)])
    if isinstance(table, np.ndarray) and table.dtype.names:
        return _chosen((name, table[name]) for name in table.dtype.names)
    if isinstance(table, list) and table and all(isinstance(each, pa.RecordBatch) for each in table):
        table = pa.Table.from_batches(table)
    if hasattr(table, "__arrow_c_stream__"):
        # A single column offers a stream too.
        with suppress(pa.ArrowInvalid):
            table = pa.table(table)
    if not isinstance(table, pa.Table):
        raise InputError(
            "The transitions must be a DataFrame, an Arrow table, a dict of columns, or the path of a file or folder, "
            f"not {type(table).__name__}."
        )
    return _chosen(zip(table.column_names, table.columns))


def _parquet(path: Path) -> Columns:
    with parquet.ParquetFile(path) as file:
        header, metadata = file.schema_arrow.names, file.metadata
        names = [header[position] for position in used(header).values()]
        wanted, groups = set(names), map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(number) for group in groups for number in range(group.num_columns))
        count = sum(each.num_values for each in chunks if each.path_in_schema.partition(".")[0] in wanted)
        require_size(numbers=count, rows=metadata.num_rows)
        return table_columns(file.read(names))


def _feather(path: Path) -> Columns:
    return table_columns(feather.read_table(path))


def _npz(path: Path) -> Columns:
    with zipfile.ZipFile(path) as archive:
        require_size(file_bytes=sum(each.file_size for each in archive.infolist()))
    with np.load(path) as arrays:
        return {name: arrays[arrays.files[position]] for name, position in used(arrays.files).items()}


def _text(path: Path) -> Columns:
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        line = file.readline(BLOCK_BYTES)
    # No name that matters holds any of these, so the header shows which one separates.
    delimiter = max(",;\t|", key=line.count)
    header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    try:
        positions = used(header)
    except InputError as error:
        raise InputError(f"{error} The header must be the first line.") from None
    names = {position: name for name, position in positions.items()}
    table = arrow_csv.read_csv(
        path,
        arrow_csv.ReadOptions(
            column_names=[names.get(position, str(position)) for position in range(len(header))],
            skip_rows=1,
            block_size=BLOCK_BYTES,
        ),
        # NumPy wraps a long vector over several lines.
        arrow_csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank),
        arrow_csv.ConvertOptions(
            include_columns=list(positions),
            column_types=dict.fromkeys(SYNONYMS["episode"], pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    # A spreadsheet saves an empty row as bare separators.
    if all(column.null_count for column in table.columns):
        table = table.filter(reduce(compute.or_, map(compute.is_valid, table.columns)))
    return dict(zip(table.column_names, table.columns))


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


READERS: dict[str, Callable[[Path], Columns]] = {
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    **dict.fromkeys((".csv", ".tsv", ".txt"), _text),
    **dict.fromkeys((".feather", ".arrow", ".ipc"), _feather),
    ".npz": _npz,
}
ADVICE: dict[Callable[[Path], Columns], str] = {
    _parquet: "Give a .parquet, .csv, .tsv, .feather or .npz file, or a folder of them.",
    _text: "Every line needs one value for each name in the header, with quotes around any that holds a separator.",
    _feather: "Save it with pyarrow.feather.write_feather.",
    _npz: "Save arrays of numbers or text with numpy.savez.",
}


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix.lower()


def file_columns(path: Path, root: Path) -> Columns:
    """`path` is one of `files_of(root)`."""
    reader = READERS.get(_suffix(path), _parquet)
    try:
        columns = reader(path)
    except InputError:
        raise
    except UnicodeError:
        raise InputError("It is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, EOFError, ValueError, pa.ArrowException, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        cause = " ".join(str(error).split())[:160].rstrip(".")
        raise InputError(f"It cannot be read ({cause}). {ADVICE[reader]}") from None
    # A partitioned dataset keeps some columns in the names of its folders, such as episode=3.
    keys = (folder.partition("=") for folder in path.relative_to(root).parts[:-1])
    return {name.lower(): value for name, _, value in keys if value and name.lower() in MEANING} | columns


def files_of(root: Path) -> list[Path]:
    """The file itself, or a folder's parts in numerical order."""
    try:
        files = [root / each for each in _parts(root)] if root.is_dir() else [root]
        require_size(file_bytes=sum(each.stat().st_size for each in files))
    except OSError as error:
        raise InputError(f"Cannot open {str(root)[:200]}: {error.strerror}. Check the path.") from None
    return files


def _parts(folder: Path) -> list[Path]:
    found = (each.relative_to(folder) for each in folder.rglob("*") if each.is_file())
    visible = (each for each in found if not any(name.startswith((".", "_")) for name in each.parts))
    numbers = {each: [int(run) for run in re.findall("[0-9]+", str(each))] for each in visible}
    # A README is no part, but a numbered file of an unknown kind may well be one.
    parts = sorted((each for each in numbers if numbers[each] or _suffix(each) in READERS), key=numbers.__getitem__)
    if not parts:
        raise InputError(f"The folder {folder} holds no log. Give one with parts such as part-0.parquet or part-0.csv.")
    for pair in pairwise(parts):
        if numbers[pair[0]] == numbers[pair[1]] or len({re.split("[0-9]", str(each))[0] for each in pair}) > 1:
            raise InputError(
                f"In {folder}, the order of {pair[0]} and {pair[1]} is unclear. "
                "Name the parts alike, each with its own number, and move other files out."
            )
    return parts
