"""The errors of a large sparse task, for a batch of weight vectors at a time.

A learning kernel may hold one run in its lanes, and then measures at a small share of the processor's speed. So it
only records its weights, and this code takes many of them side by side. It follows the errors' definitions through
sparse products, and needs just one dense factor, that of C.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastgtd.codegen.packing import Pack, padded, rounded_up
from fastgtd.ir.assembler import FLOAT, INT, Cells, Memory, Value, Variable
from fastgtd.theory.geometry import Geometry, pivoted_cholesky

HEIGHT = 6
# The work array starts with w and 1. Each row of a sparse matrix over it appends a number.
TABLES = Pack(
    sizes="i8",  # the weights, the rows, the errors, and the last rows that the factor acts on
    row_starts="i8",
    columns="u4",
    values="f8",
    spans="i8",  # [error, 3]: where its numbers start in the work array, how many there are, and their place in `terms`
    terms="f8",  # [number, 2]: the weight of its square, and what is taken from it first
)


class Batch(NamedTuple):
    tables: Memory
    factor: Memory  # lower triangular, in panels of HEIGHT rows, each column by column up to its diagonal
    offsets: Memory  # of each vector in `weights`
    weights: Memory
    errors: Memory
    work: Memory


ELEMENTS = (INT, FLOAT, INT, FLOAT, FLOAT, FLOAT)


@dataclass(frozen=True)
class ErrorTables:
    words: np.ndarray
    factor: np.ndarray
    work_length: int


def _whitening(space: Geometry) -> tuple[sparse.csr_array, np.ndarray]:
    """The G and the L for which RMSPBE is the length of Gδ, once L⁻¹ has been applied to its last elements."""
    weighted = sparse.csr_array(space.weighted_features)
    gram = weighted @ space.features
    lengths = np.sqrt(gram.diagonal())
    seen = np.flatnonzero(lengths)
    # A feature that shares no state with another needs no factor, so a table needs none at all.
    is_coupled = np.diff(gram.indptr)[seen] > 1
    alone, coupled = seen[~is_coupled], seen[is_coupled]

    def at_unit_length(features: np.ndarray, n_rows: int) -> sparse.csr_array:
        return sparse.csr_array((1 / lengths[features], (np.arange(len(features)), features)), (n_rows, len(lengths)))

    choice = at_unit_length(coupled, len(coupled))
    independent, lower = pivoted_cholesky((choice @ gram @ choice.T).toarray(order="F"), len(lengths))
    kept = np.concatenate([alone, coupled[independent]])
    return at_unit_length(kept, len(alone) + rounded_up(len(lower), HEIGHT)) @ weighted, lower


def _panels(lower: np.ndarray) -> np.ndarray:
    """With rows of the identity to fill the last one."""
    panels = [lower[top : top + HEIGHT, : top + HEIGHT] for top in range(0, len(lower), HEIGHT)]
    if missing := -len(lower) % HEIGHT:
        last = np.eye(HEIGHT, len(lower) + missing, len(lower) + missing - HEIGHT)
        last[:-missing, :-missing] = panels.pop()
        panels.append(last)
    return np.concatenate([[], *(each.ravel(order="F") for each in panels)])


def error_tables(space: Geometry, errors: Sequence[str]) -> ErrorTables:
    n_rows, size = space.features.shape
    stages: list[sparse.csr_array] = []
    ends = [size + 1]

    def appended(*blocks: tuple[int, sparse.sparray]) -> int:
        """Sums each matrix times the numbers from its start, and gives where the result starts."""
        parts = [sparse.csr_array(matrix) for _, matrix in blocks]
        shape = parts[0].shape[0], ends[-1]
        shifted = (sparse.csr_array((m.data, m.indices + at, m.indptr), shape) for m, (at, _) in zip(parts, blocks))
        stages.append(sum(shifted, sparse.csr_array(shape)))
        ends.append(ends[-1] + shape[0])
        return ends[-2]

    values, factor = appended((0, space.features)), np.zeros((0, 0))
    spans = {"rmsve": (values, np.column_stack([space.distribution, space.true_values]))}
    if set(errors) != {"rmsve"}:
        worth, mean = space.worth, space.mean_over_actions
        following = values if mean is None else appended((values, mean))
        gaps = appended(
            (following, worth.discounted), (values, -sparse.eye_array(n_rows)), (size, worth.reward[:, None])
        )
        spans["rmsbe"] = gaps, padded(space.distribution[:, None], n_rows, 2)
    if "rmspbe" in errors:
        projection, factor = _whitening(space)
        spans["rmspbe"] = appended((gaps, projection)), np.tile([1.0, 0], (projection.shape[0], 1))
    starts, terms = zip(*map(spans.get, errors))
    counts = list(map(len, terms))
    words = TABLES.write(
        {
            "sizes": [size, ends[-1] - ends[0], len(errors), rounded_up(len(factor), HEIGHT)],
            "row_starts": np.cumsum(np.concatenate([[0], *(np.diff(each.indptr) for each in stages)])),
            "columns": np.concatenate([each.indices for each in stages]),
            "values": np.concatenate([each.data for each in stages]),
            "spans": np.column_stack([starts, counts, np.cumsum(counts) - counts]),
            "terms": np.concatenate(terms),
        }
    )
    return ErrorTables(words, _panels(factor), ends[-1])


def write_errors(batch: Batch, number: Value, lanes: int) -> None:
    """For the `number`-th `lanes` vectors. `lanes` changes the order of no sum."""
    code, tables, work = number.code, TABLES.read(batch.tables), Cells(batch.work, lanes)
    size, n_rows, n_errors, n_factored = (tables["sizes"][index] for index in range(4))
    vectors = [batch.weights.at(batch.offsets[number * lanes + lane]) for lane in range(lanes)]
    for index in code.loop(size):
        work[index] = code.packed([each[index] for each in vectors])
    work[size] = 1.0

    for row in code.loop(n_rows):
        total = Variable(code, 0.0, lanes)
        for entry in code.loop(tables["row_starts"][row + 1], start=tables["row_starts"][row]):
            total.set(tables["values"][entry].fma(work[tables["columns"][entry]], total.get()))
        work[size + 1 + row] = total.get()
    _solve(batch.factor, work.at(size + 1 + n_rows - n_factored), n_factored)

    for error in code.loop(n_errors):
        start, count, first = (tables["spans"][error * 3 + column] for column in range(3))
        squares = Variable(code, 0.0, lanes)
        for index in code.loop(count):
            weight, offset = (tables["terms"][(first + index) * 2 + column] for column in range(2))
            gap = work[start + index] - offset
            squares.set((weight * gap).fma(gap, squares.get()))
        Cells(batch.errors, lanes)[number * n_errors + error] = squares.get().sqrt()


def _solve(factor: Memory, x: Cells, size: Value) -> None:
    """x ← L⁻¹x, a panel at a time."""
    code = factor.code
    for number in code.loop(size // HEIGHT):
        top = number * HEIGHT
        panel = factor.at(top * (top + HEIGHT) // 2)
        totals = [Variable(code, -x[top + row], x.lanes) for row in range(HEIGHT)]
        for column in code.loop(top):
            known = x[column]
            for row, total in enumerate(totals):
                total.set(panel[column * HEIGHT + row].fma(known, total.get()))
        for index in range(HEIGHT):
            below = panel.at((top + index) * HEIGHT)
            x[top + index] = known = totals[index].get() * (-1 / below[index])
            for row in range(index + 1, HEIGHT):
                totals[row].set(below[row].fma(known, totals[row].get()))
