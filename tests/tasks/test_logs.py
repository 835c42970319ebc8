"""Logs in the forms that people keep them in."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastgtd
from fastgtd.tasks.logs import limits, read_log
from fastgtd.tasks.validation import dense

RANDOM = np.random.default_rng(0)
# Eighths survive NumPy's printing, and with 20 features it wraps its lines.
X, X_NEXT = RANDOM.integers(-9, 9, (2, 24, 20)) / 8
DONE = np.arange(24) == 5
REST = {"reward": RANDOM.random(24), "rho": RANDOM.random(24), "done": DONE, "episode": np.arange(24) // 6}
LISTS = pd.DataFrame({"x": list(X), "x_next": list(X_NEXT), **REST})


def numbered(first=0):
    sides = {f"{side}_{j + first}": rows[:, j] for side, rows in (("x", X), ("x_next", X_NEXT)) for j in range(20)}
    return pd.DataFrame(sides | REST).sort_index(axis=1)


def saved(name, write):
    write(name)
    return name


def text(content, name="log.csv", encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return name


def folder(parts):
    for name, frame in parts.items():
        (path := Path("parts", name)).parent.mkdir(exist_ok=True, parents=True)
        frame.to_csv(path) if path.suffix == ".csv" else frame.to_parquet(path)
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md"):
        Path("parts", name).write_text("no log")
    return "parts"


def with_cells(convert):
    return LISTS.assign(x=[convert(row) for row in X], x_next=[convert(row) for row in X_NEXT])


def sparse_frame():
    sides = (pd.DataFrame.sparse.from_spmatrix(sparse.csr_matrix(rows)) for rows in (X, X_NEXT))
    return pd.concat([*map(pd.DataFrame.add_prefix, sides, ("x_", "x_next_")), pd.DataFrame(REST)], axis=1)


FORMS = {
    "columns": numbered,
    "columns from 1, in capitals": lambda: numbered(1).rename(columns=str.upper),
    "indexed by episode": lambda: LISTS.set_index("episode"),
    "categories and nullable types": lambda: numbered().convert_dtypes().astype({"episode": "category"}),
    "arrow": lambda: pa.Table.from_pandas(LISTS),
    "record batch": lambda: pa.RecordBatch.from_pandas(LISTS),
    "record batches": lambda: pa.Table.from_pandas(LISTS).to_batches(5),
    "polars": lambda: pl.DataFrame({"x": X, "x_next": X_NEXT.tolist(), **REST}),
    "polars categories": lambda: pl.from_pandas(numbered()).with_columns(
        pl.col("episode").cast(pl.String).cast(pl.Categorical)
    ),
    "records": lambda: numbered().to_records(),
    "sparse": lambda: {"x": sparse.coo_matrix(X), "x_next": X_NEXT, **REST},
    "sparse frame": lambda: {"x": sparse_frame().iloc[:, :20], "x_next": X_NEXT, **REST},
    "sparse rows": lambda: with_cells(sparse.csr_matrix),
    "sparse columns": sparse_frame,
    "replay buffer": lambda: {"x": X, "x_next": X_NEXT} | {name: each[:, None] for name, each in REST.items()},
    "npz": lambda: saved("log.npz", lambda name: np.savez(name, x=X, x_next=X_NEXT, gamma=0.9, info=[{}], **REST)),
    "feather": lambda: saved("log.feather", LISTS.to_feather),
    "csv": lambda: saved("log.csv", numbered().to_csv),
    "tsv": lambda: text(numbered().to_csv(sep="\t"), "log.tsv"),
    "gzip": lambda: saved("log.csv.gz", lambda name: Path(name).write_bytes(gzip.compress(LISTS.to_csv().encode()))),
    "spreadsheet": lambda: text(
        numbered().to_csv(sep=";", index=False, lineterminator="\r\n").upper() + ";" * 43, encoding="utf-8-sig"
    ),
    "spaces after commas": lambda: text(numbered().to_csv().replace(",", ", ")),
    "arrays in cells": lambda: text(LISTS.to_csv()),
    "lists in cells": lambda: text(with_cells(np.ndarray.tolist).to_csv()),
    "numpy's floats in cells": lambda: text(with_cells(list).to_csv()),
    "cells that pandas read": lambda: pd.read_csv(text(LISTS.to_csv())),
    "parts": lambda: folder({f"part-{n}.{'csv' if n % 3 else 'parquet'}": LISTS[2 * n : 2 * n + 2] for n in range(14)}),
    "partitions": lambda: folder(
        {f"episode={5 * n}/part-0.parquet": part.drop(columns="episode") for n, part in LISTS.groupby("episode")}
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_log(form):
    log = read_log(FORMS[form](), gamma=0.9)
    assert_array_equal([dense(log.x), dense(log.x_next)], [X, X_NEXT])
    assert_allclose([log.fields["reward"], log.fields["rho"]], [REST["reward"], REST["rho"]], rtol=1e-12)
    assert_array_equal(log.fields["gamma"], np.where(DONE, 0, 0.9))
    assert np.flatnonzero(log.fields["truncated"]).tolist() == [11, 17]


FOUR = {"x": np.eye(4), "x_next": np.eye(4)[::-1], "reward": [1, 2, 3, 4], "rho": 1}


@pytest.mark.parametrize(
    ("columns", "ends"),
    [
        ({"Terminals": ["TRUE", " false", "1.0", 0]}, "T.T."),
        ({"dones": [1, 1, 0, 0], "timeouts": [0, 1, 1, 0]}, "Tcc."),
        ({"terminated": [1, 1, 0, 0], "truncated": [0, 1, 1, 0], "done": [1, 1, 1, 0]}, "TTc."),
        ({"terminated": [1, 0, 0, 0], "terminal": [True, False, False, False], "done": [1, 1, 0, 0]}, "Tc.."),
        ({"episodes": ["a 1", "a\N{NO-BREAK SPACE}1", "b", "c"], "done": [0, 0, 1, 0]}, ".cT."),
        ({"episode": [2**60, 2**60 + 1, 2**60 + 1, 0]}, "c.c."),
        ({"episode": [0, 1, 0, 0], "done": [1, 1, 0, 0]}, "TT.."),
        ({"gamma": [0.9, 0, 0.9, 0.9]}, ".T.."),
    ],
)
def test_ends_are_terminations_or_cuts(columns, ends):
    fields = read_log(FOUR | columns, gamma=0.9).fields
    assert "".join(np.select([fields["gamma"] == 0, fields["truncated"] == 1], ["T", "c"], ".")) == ends


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pa.table, lambda log: text(pd.DataFrame(log).to_csv())])
def test_a_terminal_row_needs_no_next_state(form):
    log = {"x": [[1, 0], [0, 1]], "x_next": [[0, 1], None], "reward": [0, 1], "rho": [1, 1]}
    assert read_log(form(log | {"done": [0, 1]}), gamma=1).x_next.tolist() == [[0, 1], [0, 0]]
    with pytest.raises(fastgtd.InputError, match=r"`x_next` has an empty value.* row 1"):
        read_log(form(log | {"truncated": [0, 1]}), gamma=1)


@pytest.mark.parametrize("compiled", [True, False])
def test_interleaved_episodes_are_refused_only_where_order_matters(compiled):
    log, options = FOUR | {"episode": list("abab")}, {"gamma": 0.9, "alpha": 0.1, "compiled": compiled}
    with pytest.raises(fastgtd.InputError, match=r"Episode a breaks off after row 0.*sort_values"):
        fastgtd.replay("td", log, lam=0.5, **options)
    assert_array_equal(fastgtd.replay("td", log, **options).w, fastgtd.replay("td", FOUR, **options).w)


HEAD = "x,x_next,reward,rho\n"
REFUSED = {
    "`Done` and `done ` mean the same": lambda: FOUR | {"Done": 0, "done ": 0},
    "`reward` and `reward` mean the same": lambda: text("reward," + HEAD + "1,1,1,1,1"),
    "`terminated` and `terminal` mean the same, but disagree": lambda: FOUR | {"terminated": 0, "terminal": 1},
    "`done` and `terminated` disagree in row 0": lambda: FOUR | {"terminated": 1, "done": 0},
    "`done` is empty or NaN in row 2": lambda: FOUR | {"done": pd.array([True, False, None, True])},
    "`done` is 0.5 in row 0": lambda: FOUR | {"done": 0.5},
    "`done` holds 'maybe' in row 1": lambda: FOUR | {"done": ["true", "maybe", "true", "true"]},
    "`episode` is empty or NaN in row 1": lambda: FOUR | {"episode": ["a", np.nan, "a", "a"]},
    "the column `gamma` is 0.5 in row 0": lambda: FOUR | {"gamma": 0.5},
    "`not_done` may or may not include γ": lambda: FOUR | {"not_done": 1},
    "`x_next_7` is missing": lambda: numbered().drop(columns="x_next_7"),
    "`x_7` is missing": lambda: numbered().drop(columns=["x_7", "x_next_7"]),
    "`x_next_bias` looks like a feature": lambda: numbered().assign(x_bias=1, x_next_bias=1),
    "Both `x` and `x_0`": lambda: numbered().assign(x=1),
    "2 features in row 0 and 1 in row 1": lambda: text(HEAD + "[1 2],[1 2],1,1\n[1],[1 2],1,1"),
    r"cut short with '\.\.\.' in row 0": lambda: text(with_cells(lambda row: np.zeros(2000)).to_csv()),
    "`reward` holds '0,5' in row 1.*decimal point": lambda: text(HEAD.replace(",", ";") + "1;1;1;1\n1;1;0,5;1"),
    r"`x` holds '\(0.5\)'": lambda: text(HEAD + "(0.5),1,1,1"),
    "`reward` is empty or NaN in row 0": lambda: text(HEAD + "1,1,,1"),
    "`reward` holds '2024-01-02'": lambda: text(HEAD + "1,1,2024-01-02,1"),
    "header must be the first line": lambda: text("My log\n" + HEAD + "1,1,1,1"),
    "one value for each name": lambda: text(HEAD + "1,1,1,1\n1,1"),
    "not UTF-8": lambda: text(HEAD + "1,1,1,1", encoding="utf-16"),
    "no rows": lambda: text(HEAD),
    "Give a .parquet, .csv": lambda: text("no log", "log.xlsx"),
    "numpy.savez": lambda: text("no log", "log.npz"),
    "Cannot open absent.csv": lambda: "absent.csv",
    "has `done`. Give all parts": lambda: folder({"0.csv": LISTS.drop(columns="done"), "1.csv": LISTS}),
    "has 20 features and .* has 2": lambda: folder({"0.csv": LISTS, "1.csv": with_cells(lambda row: row[:2])}),
    "order of .* is unclear": lambda: folder({"train.csv": LISTS, "test.csv": LISTS}),
    "not Series": lambda: pl.Series([1, 2]),
    "10,000,000,000 numbers": lambda: FOUR | {"x": np.broadcast_to(1.0, (10**7, 1000))},
    "2,000,000 features": lambda: FOUR | {"x": sparse.csr_array((4, 2_000_000))},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_named(message):
    with pytest.raises(fastgtd.InputError, match=message) as caught:
        read_log(REFUSED[message](), gamma=0.9)
    assert len(str(caught.value)) < 330


def test_a_large_file_is_refused_unread(monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 5)
    with pytest.raises(fastgtd.InputError, match="6 bytes, and the limit is 5"):
        read_log(text("no log"))


@pytest.mark.parametrize(("compiled", "rows"), [(True, 200_000), (False, 100)])
def test_sparse_features_stay_sparse(compiled, rows):
    state, reward = np.random.default_rng(0).integers(100_000, size=rows + 1), np.random.default_rng(1).random(rows)
    features, w = sparse.eye_array(100_000, format="csr")[state], np.zeros(100_000)
    for here, after, r in zip(state, state[1:], reward):
        w[here] += 0.5 * (r + 0.9 * w[after] - w[here])
    log = {"x": features[:-1], "x_next": features[1:], "reward": reward, "rho": 1}
    learned = fastgtd.replay("td", log, gamma=0.9, alpha=0.5, compiled=compiled)
    assert_allclose(learned.w, w, rtol=1e-12)
    assert np.flatnonzero(learned.z).tolist() == [state[-2]]

    tracemalloc.start()
    try:
        fastgtd.replay("td", log, gamma=0.9, alpha=0.5, compiled=compiled)
        assert tracemalloc.get_traced_memory()[1] < 20e6 + 300 * rows
    finally:
        tracemalloc.stop()
