"""Traced arrays as values: NumPy's shapes and broadcasting, in terms of a graph's nodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastgtd.errors import InputError
from fastgtd.ir import operations as ops
from fastgtd.ir.interpret import constant_value, interpret
from fastgtd.ir.leaves import Positions, Table
from fastgtd.ir.nodes import ONE, SCALAR, ZERO, Node, Shape, Type, constant, leaf

MOST_MATRIX_ENTRIES = 2**22


class Part(NamedTuple):
    """`node`, broadcast to `shape`. It is a float, whatever the kind of its array."""

    node: Node
    shape: Shape


class Array(NamedTuple):
    """A vector may lie in several parts, end to end, as a network's layers do. Anything else has one."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    kind: type = float  # or int, or bool

    @classmethod
    def of(cls, node: Node, shape: tuple[int, ...] = (), kind: type = float) -> "Array":
        return cls(shape, (Part(node, extent(shape)),), kind)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def node(self) -> Node:
        return section(self, 0, extent(self.shape))


def extent(shape: tuple[int, ...]) -> Shape:
    if len(shape) > 2 or 0 in shape:
        raise InputError(f"This array has shape {shape}. A rule computes with numbers, vectors and matrices.")
    if len(shape) == 2 and math.prod(shape) > MOST_MATRIX_ENTRIES:
        raise InputError(
            f"This matrix is {shape[0]:,} × {shape[1]:,}, and the limit is {MOST_MATRIX_ENTRIES:,} entries."
        )
    return Shape(*(0, 0, *shape)[-2:])


def table(values: np.ndarray, shape: Shape) -> Node:
    bits = np.asarray(values, float).ravel().view(np.int64)
    return constant(values.flat[0]) if (bits == bits[0]).all() else leaf(Table.of(values), shape)


def positions(shape: tuple[int, ...]) -> Array:
    """Each element's place, row by row."""
    size = math.prod(shape)
    return reshaped(Array.of(leaf(Positions(size), Shape(0, size)), (size,), int), shape)


def as_type(node: Node, wanted: Type) -> Node:
    if node.type is wanted:
        return node
    if wanted is Type.FLOAT:
        return ops.SELECT(node, ONE, ZERO) if node.type is Type.TRUTH else ops.TO_FLOAT(node)
    if wanted is Type.INTEGER:
        return node.args[0] if node.op is ops.TO_FLOAT else ops.TO_INTEGER(node)
    is_flag = node.op is ops.SELECT and node.args[1:] == (ONE, ZERO)
    return node.args[0] if is_flag else ops.NOT_EQUAL(node, ZERO)


def _viewed(parts: Sequence[Part], strides: ops.Strides, shape: Shape) -> Node:
    if len({part.node for part in parts}) == 1 and not parts[0].node.is_array:
        return parts[0].node
    node = ops.pack(*parts)
    if shape != node.shape or strides.start or strides.element != 1:
        node = ops.VIEW(node, value=strides, shape=shape)
    if all(part.node.op is None and constant_value(part.node) is not None for part in parts):
        return table(interpret([node], lambda _: NotImplemented)[0], shape)
    return node


def _element(node: Node, position: int) -> Node:
    """Looks through writes to single elements, or a loop of them would compile to the square of its length."""
    while node.op is ops.SELECT and node.args[0].op is ops.EQUAL:
        place, wanted = node.args[0].args
        if not (isinstance(place.value, Positions) and wanted.is_constant):
            break
        node = node.args[1 if wanted.value == position else 2]
    return ops.ELEMENT(node, value=position)


def clipped(array: Array, start: int, stop: int) -> Iterator[Part]:
    """The parts that hold the elements from `start` to `stop`."""
    for part in array.parts:
        first, count = max(start, 0), min(stop, part.shape.size) - max(start, 0)
        if count == part.shape.size:
            yield part
        elif count == 1 and part.node.shape.length and not part.shape.rows and constant_value(part.node) is None:
            yield Part(_element(part.node, first), SCALAR)
        elif count > 0:
            shape = Shape(0, count * (count > 1))
            yield Part(_viewed([part], ops.Strides(first, 0, 1), shape), shape)
        start, stop = start - part.shape.size, stop - part.shape.size


def section(array: Array, start: int, shape: Shape) -> Node:
    """The elements from `start`, as one node of `shape`."""
    parts = list(clipped(array, start, start + shape.size))
    if len(parts) == 1 and parts[0].shape == shape:
        return parts[0].node
    if len(parts) == 1 and shape == SCALAR and not parts[0].shape.rows:
        return ops.ELEMENT(parts[0].node, value=0)
    return _viewed(parts, ops.Strides(0, shape.length or 1, 1), shape)


def split(array: Array, shapes: Sequence[Shape]) -> list[Node]:
    if [part.shape for part in array.parts] == list(shapes):
        return [part.node for part in array.parts]
    starts = np.cumsum([0, *(shape.size for shape in shapes)]).tolist()
    return [section(array, start, shape) for start, shape in zip(starts, shapes)]


def reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    if len(shape) == 1:
        return array._replace(shape=shape)
    return Array.of(section(array, 0, extent(shape)), shape, array.kind)


def strided(array: Array, start: int, steps: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Evenly spaced elements, counted row by row."""
    size = math.prod(shape)
    if all(count == 1 or step == math.prod(shape[axis + 1 :]) for axis, (count, step) in enumerate(zip(shape, steps))):
        extent(shape)
        return reshaped(Array((size,), tuple(clipped(array, start, start + size)), array.kind), shape)
    return Array.of(_viewed(array.parts, ops.Strides(start, *(0, *steps)[-2:]), extent(shape)), shape, array.kind)


def transposed(array: Array) -> Array:
    return strided(array, 0, (1, array.shape[1]), array.shape[::-1]) if len(array.shape) == 2 else array


def joined(arrays: Sequence[Array]) -> Array:
    """All their elements, as a vector."""
    parts = tuple(part for each in arrays for part in each.parts)
    return Array((sum(each.size for each in arrays),), parts, common_kind(arrays))


def common_kind(arrays: Sequence[Array]) -> type:
    return max((each.kind for each in arrays), key=[bool, int, float].index)


def by_row(array: Array) -> Node:
    """A vector, as one number for each row of a matrix."""
    return section(array, 0, Shape(array.size, 0))


def aligned(arrays: Sequence[Array]) -> tuple[tuple[int, ...], list[Shape], list[list[Node]]]:
    """The shape that they broadcast to, the shapes of its parts, and each array's node for each part."""
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    shapes = [extent(shape)]
    if len(shape) == 1:
        splits = {tuple(part.shape for part in each.parts) for each in arrays if each.shape == shape}
        layered = [each for each in sorted(splits) if any(part.rows for part in each)]
        shapes = list(layered[0]) if layered else list(*splits) if len(splits) == 1 else shapes

    def nodes(array: Array) -> list[Node]:
        if array.shape == shape:
            return split(array, shapes)
        if array.size == 1:
            return [section(array, 0, SCALAR)] * len(shapes)
        return [by_row(array) if array.shape[-1] == 1 else section(array, 0, Shape(0, array.size))]

    return shape, shapes, list(map(nodes, arrays))


def elementwise(build: Callable[..., Node], *arrays: Array, kind: type = float) -> Array:
    shape, shapes, nodes = aligned(arrays)
    return Array(shape, tuple(Part(as_type(build(*args), Type.FLOAT), of) for of, *args in zip(shapes, *nodes)), kind)


def apply(op: ops.Operation, *arrays: Array, kind: type = float) -> Array:
    return elementwise(lambda *args: op(*map(as_type, args, op.takes)), *arrays, kind=kind)


def cast(array: Array, kind: type) -> Array:
    def truncated(node: Node) -> Node:
        return ops.ADD(ops.SELECT(ops.LESS(node, ZERO), ops.NEGATE(ops.FLOOR(ops.NEGATE(node))), ops.FLOOR(node)), ZERO)

    if kind is bool and array.kind is not bool:
        return elementwise(lambda node: as_type(node, Type.TRUTH), array, kind=bool)
    return elementwise(truncated, array, kind=int) if (array.kind, kind) == (float, int) else array._replace(kind=kind)
