"""Trace `if`: follow every path through a function, and choose between their results at run time."""

from collections.abc import Callable, Mapping

import numpy as np

from fastgtd.errors import InputError
from fastgtd.ir.nodes import Node
from fastgtd.tracing.symbols import Symbol, symbol, tracer

MOST_PATHS, MOST_NESTED = 256, 32
MOST_ON_A_PATH, MOST_ON_ALL_PATHS = 30_000, 150_000  # NumPy's calls


class Paths:
    def __init__(self, function: Callable[[], Mapping[str, Symbol]]) -> None:
        self._function, self._paths, self._operations, self._before_path = function, 0, 0, 0
        # On the path being followed: the answers that lead to it, and the further conditions that it has met.
        self._assumed: dict[Node, bool] = {}
        self._met: dict[Node, Symbol] = {}

    def decide(self, condition: Symbol) -> bool:
        test = condition.array.node
        if test.is_constant:
            return bool(test.value)
        if test not in self._assumed:
            self._met.setdefault(test, condition)
        if self._paths > MOST_PATHS or len(self._assumed) + len(self._met) > MOST_NESTED:
            raise InputError("Too many branches depend on the data. Use np.where, and loops of fixed length.")
        return self._assumed.get(test, True)

    def count_operation(self) -> None:
        self._operations += 1
        if self._operations > min(self._before_path + MOST_ON_A_PATH, MOST_ON_ALL_PATHS):
            raise InputError("This is too much code to compile. Work on whole vectors, not element by element.")

    def explore(self, assumed: dict[Node, bool]) -> Mapping[str, Symbol]:
        self._paths, self._assumed, self._met, self._before_path = self._paths + 1, assumed, {}, self._operations
        try:
            result, met = self._function(), list(self._met.items())
        except Exception as error:
            if (assumed or self._met) and not isinstance(error, InputError):
                error.add_note("Both sides of every `if` and `assert` are compiled, so neither may raise.")
            raise
        for depth, (test, condition) in reversed(list(enumerate(met))):
            other = self.explore(assumed | {earlier: True for earlier, _ in met[:depth]} | {test: False})
            result = {name: _chosen(condition, result[name], other[name]) for name in result}
        return result


def _chosen(condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
    return a if a.origin == b.origin else symbol(np.where(condition, a, b))


def every_path(function: Callable[[], Mapping[str, Symbol]]) -> Mapping[str, Symbol]:
    paths = Paths(function)
    token = tracer.set(paths)
    try:
        with np.errstate(all="ignore"):
            return paths.explore({})
    finally:
        tracer.reset(token)
