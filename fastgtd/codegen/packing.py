"""Many named arrays in one, so that a kernel has few arguments and a GPU one copy to make."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastgtd.ir.assembler import FLOAT, INT, INT32, Memory

LINE = 8  # 64-bit words in a cache line
ELEMENTS = {"f8": FLOAT, "i8": INT, "u4": INT32}
Count = TypeVar("Count", int, np.ndarray)


def rounded_up(count: Count, multiple: int) -> Count:
    return -(-count // multiple) * multiple


def aligned(length: int, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Zeros that start on a cache line."""
    raw = np.zeros(length + LINE, dtype)
    return raw[-raw.ctypes.data % (8 * LINE) // 8 :][:length]


class Pack:
    """A header of each section's start and length, then the sections."""

    def __init__(self, **dtypes: str) -> None:
        self.dtypes = dtypes

    def write(self, sections: Mapping[str, ArrayLike], blank: Mapping[str, int] | None = None) -> np.ndarray:
        """`blank` has the sizes of sections that are left as zeros, to be filled through `section`."""
        arrays = {name: np.asarray(sections.get(name, ()), dtype) for name, dtype in self.dtypes.items()}
        sizes = {name: each.size for name, each in arrays.items()} | dict(blank or {})
        starts = [rounded_up(2 * len(arrays), LINE)]
        for name, array in arrays.items():
            starts.append(starts[-1] + rounded_up(sizes[name] * array.itemsize, 8 * LINE) // 8)
        words = aligned(starts[-1], np.int64)
        words[: 2 * len(arrays)] = starts[:-1] + list(sizes.values())
        for start, array in zip(starts, arrays.values()):
            words[start:].view(array.dtype)[: array.size].reshape(array.shape)[...] = array
        return words

    def section(self, words: np.ndarray, name: str) -> np.ndarray:
        index = list(self.dtypes).index(name)
        return words[words[index] :].view(self.dtypes[name])[: words[len(self.dtypes) + index]]

    def read(self, words: Memory) -> dict[str, Memory]:
        sections = {}
        for index, (name, dtype) in enumerate(self.dtypes.items()):
            section = words.at(words[index]).cast(ELEMENTS[dtype])
            length = words[len(self.dtypes) + index]
            sections[name] = replace(section, start=0, length=length)
        return sections


def padded(array: np.ndarray, *shape: int) -> np.ndarray:
    """With zeros, along its first axes."""
    if array.shape[: len(shape)] == shape:
        return array
    larger = np.zeros(shape + array.shape[len(shape) :], array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger
