"""Reading and writing elements of traced arrays."""

import math
from types import EllipsisType

import numpy as np

from fastgtd.errors import InputError
from fastgtd.ir import operations as ops
from fastgtd.ir.nodes import MINUS_ZERO, constant
from fastgtd.tracing import arrays
from fastgtd.tracing.arrays import Array, apply

# Whole numbers, slices, None and the ellipsis.
Basic = tuple[int | slice | EllipsisType | None, ...]
MOST_SCATTERED = 256


def _selection(shape: tuple[int, ...], index: Basic) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Where `index` starts, and the steps and the shape of what it selects, as NumPy itself finds them."""
    whole = np.empty(shape, np.int8)
    chosen = whole[index if any(each is ... for each in index) else (*index, ...)]
    return chosen.ctypes.data - whole.ctypes.data, chosen.strides, chosen.shape


def read(array: Array, index: Basic) -> Array:
    return arrays.strided(array, *_selection(array.shape, index))


def _number(value: float) -> Array:
    return Array.of(constant(value))


def _is_at(array: Array, position: Array) -> Array:
    from_end = apply(ops.ADD, position, _number(array.size))
    position = apply(ops.SELECT, apply(ops.LESS, position, _number(0)), from_end, position)
    return apply(ops.EQUAL, arrays.positions(array.shape), position)


def _or_nan(value: Array, array: Array, position: Array) -> Array:
    """A kernel cannot raise IndexError, so a position outside the array shows as NaN."""
    above, below = apply(ops.LESS_EQUAL, _number(-array.size), position), apply(ops.LESS, position, _number(array.size))
    return apply(ops.SELECT, apply(ops.AND, above, below), value, _number(math.nan), kind=array.kind)


def read_at(array: Array, position: Array) -> Array:
    """A vector's element, at a position that the run computes."""
    alone = ops.SELECT(arrays.as_type(_is_at(array, position).node, ops.TRUTH), array.node, MINUS_ZERO)
    return _or_nan(Array.of(ops.PICK(alone, value=array.size)), array, position)


def written_at(array: Array, position: Array, value: Array) -> Array:
    return _or_nan(masked(array, _is_at(array, position), value), array, position)


def masked(array: Array, mask: Array, value: Array) -> Array:
    result = apply(ops.SELECT, mask, arrays.cast(value, array.kind), array, kind=array.kind)
    if result.shape != array.shape:
        raise InputError(f"A value of shape {value.shape} cannot be written into an array of shape {array.shape}.")
    return result


def _scattered(array: Array, places: np.ndarray, value: Array) -> Array:
    """Element by element, which is code in proportion to their number."""
    if len(places) > MOST_SCATTERED:
        raise InputError(
            f"At most {MOST_SCATTERED} elements that are not neighbours can be written at once. Use np.where."
        )
    parts, start = [], 0
    for place, number in sorted((place, number) for number, place in enumerate(places.tolist())):
        parts += [*arrays.clipped(array, start, place), *arrays.clipped(value, number, number + 1)]
        start = place + 1
    parts += arrays.clipped(array, start, array.size)
    return arrays.reshaped(Array((array.size,), tuple(parts), array.kind), array.shape)


def written(array: Array, index: Basic, value: Array) -> Array:
    start, steps, shape = _selection(array.shape, index)
    if np.broadcast_shapes(value.shape, shape) != shape:
        raise InputError(f"A value of shape {value.shape} cannot be written where the shape is {shape}.")
    size = math.prod(shape)
    if size == 1 < array.size:
        is_there = apply(ops.EQUAL, arrays.positions(array.shape), _number(start))
        return masked(array, is_there, arrays.reshaped(value, ()))
    places = np.arange(array.size).reshape(array.shape)[index].ravel()
    if (np.diff(places) == 1).all():
        value = arrays.elementwise(lambda _, new: new, read(array, index), arrays.cast(value, array.kind))
        before, after = (tuple(arrays.clipped(array, *span)) for span in ((0, start), (start + size, array.size)))
        return arrays.reshaped(Array((array.size,), before + value.parts + after, array.kind), array.shape)
    if len(array.shape) == 2 and shape == array.shape[:1] and steps == array.shape[1:]:
        return arrays.transposed(written(arrays.transposed(array), (start,), value))
    if value.size > 1:
        value = arrays.elementwise(lambda _, new: new, read(array, index), arrays.cast(value, array.kind))
        return _scattered(array, places, value)
    mask = arrays.table(np.isin(np.arange(array.size), places), arrays.extent(array.shape))
    return masked(array, Array.of(mask, array.shape), arrays.reshaped(value, ()))
