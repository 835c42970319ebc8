"""Inside the kernel: the list of the groups of elements in which a run's traces may be other than 0."""

from collections.abc import Iterator

from fastgtd.ir.assembler import Memory, Value

GROUP = 16


def n_groups(length: int) -> int:
    """The last few elements are in none, and are always visited. An infinite factor thus always leaves a NaN."""
    return (length - 1) // GROUP


def support_words(length: int) -> int:
    return 2 * n_groups(length) + 3


class SupportList:
    """A count, the listed groups, and for each group whether it is listed. It is held for speed alone."""

    def __init__(self, words: Memory, length: int) -> None:
        self._code, self._n_groups = words.code, n_groups(length)
        self._count, self._groups, self._is_listed = words, words.at(1), words.at(self._n_groups + 2)

    def fill(self) -> None:
        for group in self._code.loop(self._n_groups + 1):
            self._groups[group], self._is_listed[group] = group, 1
        self._count[0] = self._n_groups

    def groups(self) -> Iterator[Value]:
        return (self._groups[index] for index in self._code.loop(self._count[0]))

    def clear(self) -> None:
        for group in self.groups():
            self._is_listed[group] = 0
        self._count[0] = 0

    def add(self, position: Value) -> None:
        group, count = position // GROUP, self._count[0]
        self._groups[count], self._count[0] = group, count + 1 - self._is_listed[group]
        self._is_listed[group] = 1
