"""The lowerings of operations on whole matrices, which lie in memory row by row."""

import math

from fastgtd.ir.assembler import Cells, Index, Value, Variable


def matrix_product(sizes: tuple[int, int, int], out: Cells, a: Cells, b: Cells) -> None:
    code, (rows, inner, columns) = out.memory.code, sizes
    for i in code.loop(rows):
        row = out.at(i * columns)
        for j in code.loop(columns):
            row[j] = 0.0
        for k in code.loop(inner):
            factor = a[i * inner + k]
            for j in code.loop(columns):
                row[j] = factor.fma(b[k * columns + j], row[j])


def solve(sizes: tuple[int, int], out: Cells, a: Cells, b: Cells) -> None:
    """Gaussian elimination with partial pivoting. `out` has room for the solution and then for a copy of `a`.

    Where NumPy would raise because the matrix is singular, the solution is NaN.
    """
    code, (size, columns) = out.memory.code, sizes
    matrix = out.at(size * columns)
    for target, source, count in ((out, b, size * columns), (matrix, a, size * size)):
        for index in code.loop(count):
            target[index] = source[index]

    def cells_from(column: Index) -> list[tuple[Cells, Index, int]]:
        return [(matrix, column, size), (out, 0, columns)]

    is_singular = Variable(code, False, out.lanes)
    for k in code.loop(size):
        # Each lane has its own pivot, so a better row is swapped up wherever one is met.
        for i in code.loop(size, start=k + 1):
            is_better = abs(matrix[i * size + k]) > abs(matrix[k * size + k])
            with code.when(is_better.any()):
                for cells, first, width in cells_from(k):
                    for j in code.loop(width, start=first):
                        _swap(cells, i * width + j, k * width + j, is_better)
        pivot = matrix[k * size + k]
        is_singular.set(is_singular.get() | pivot.equals(0))
        for i in code.loop(size, start=k + 1):
            factor = -(matrix[i * size + k] / pivot)
            for cells, first, width in cells_from(k + 1):
                for j in code.loop(width, start=first):
                    cells[i * width + j] = factor.fma(cells[k * width + j], cells[i * width + j])
    for done in code.loop(size):
        i = (size - 1) - done
        for j in code.loop(columns):
            total = Variable(code, out[i * columns + j], out.lanes)
            for k in code.loop(size, start=i + 1):
                total.set((-matrix[i * size + k]).fma(out[k * columns + j], total.get()))
            out[i * columns + j] = is_singular.get().where(math.nan, total.get() / matrix[i * size + i])


def _swap(cells: Cells, first: Index, second: Index, where: Value) -> None:
    a, b = cells[first], cells[second]
    cells[first], cells[second] = where.where(b, a), where.where(a, b)
