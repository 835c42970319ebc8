"""Evaluate a graph with NumPy, on many inputs at once."""

from collections.abc import Callable, Sequence

import numpy as np

from fastgtd.ir.leaves import Positions, Table
from fastgtd.ir.nodes import Kind, Node, Type, ordered

DTYPES = {Type.FLOAT: np.float64, Type.INTEGER: np.int64, Type.TRUTH: np.bool_}


def constant_value(node: Node) -> np.ndarray | None:
    match node.value:
        case Positions(length):
            return np.arange(float(length))[None]
        case Table(values=values):
            return values.reshape(node.shape.padded)
    return np.array([[node.value]], DTYPES[node.type]) if node.is_constant else None


def interpret(roots: Sequence[Node], read: Callable[[Node], np.ndarray]) -> list[np.ndarray]:
    """`read` gives each leaf. The last two axes are rows and elements, of size 1 where absent; others broadcast."""
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for each in ordered(roots):
            if each.op is None:
                known = constant_value(each)
                values[each] = read(each) if known is None else known
            else:
                args = [values[arg] for arg in each.args]
                values[each] = each.op.meaning(*args) if each.kind is Kind.ELEMENTWISE else each.op.meaning(each, *args)
    return [values[root] for root in roots]
