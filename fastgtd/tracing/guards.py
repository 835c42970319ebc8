"""Watch a user's code while it is traced, for what NumPy would let pass without telling the stand-ins."""

import dis
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, wraps
from itertools import pairwise, takewhile
from threading import RLock
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from fastgtd.tracing.symbols import FUNCTIONS, UFUNCS, Symbol, holds_symbols, on_lost_write, symbol
from fastgtd.usercode import Refusal, is_ours, is_theirs, package_of

RANDOM_MODULES = ("random", "_random", "secrets", "numpy.random")
ALLOWED = "A rule may use arithmetic, if/else, loops of fixed length and the NumPy functions in docs/extending.md."
FROZEN_DRAW = (
    "A draw from np.random or random would be the same at every step. "
    "Use step.random.uniform() or step.random.normal(), or draw a constant outside the rule."
)
HANDLER = "A kernel raises no exceptions, so this could never catch one. Test for the case with `if`."
LOST_WRITE = "A NumPy array was written in place with a traced value. Start from np.zeros_like(step.x)."
_lock = RLock()


def allowed_names() -> list[str]:
    functions = {f"linalg.{f.__name__}" if "linalg" in f.__module__ else f.__name__ for f in FUNCTIONS}
    return sorted(functions | {each.__name__ for each in UFUNCS})


@contextmanager
def lists_as_arrays() -> Iterator[None]:
    """NumPy asks only a function's direct arguments to handle it, so np.max([a, b]) has to be intercepted."""

    def intercepted(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not holds_symbols(args):
                return function(*args, **kwargs)
            return Symbol.__array_function__(symbol(0), function, (), args, kwargs)

        return call

    homes = [(np.linalg if "linalg" in each.__module__ else np, each) for each in FUNCTIONS]
    with _lock:
        before = [(module, each.__name__, getattr(module, each.__name__)) for module, each in homes]
        try:
            for module, each in homes:
                setattr(module, each.__name__, intercepted(each))
            yield
        finally:
            for module, name, function in before:
                setattr(module, name, function)


def _is_random(value: object) -> bool:
    if isinstance(value, Symbol | int | float):
        return False
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) < 100 and any(_is_random(each) for each in items if not isinstance(each, list | tuple | dict))
    if inspect.isroutine(value):
        homes = [getattr(value, "__module__", None), type(getattr(value, "__self__", None)).__module__]
    else:
        homes = [value.__name__ if isinstance(value, ModuleType) else type(value).__module__]
        homes += [value.__module__] if isinstance(value, type) else []
    return any(f"{home}.".startswith(f"{module}.") for home in homes for module in RANDOM_MODULES)


@lru_cache(maxsize=256)
def _dotted_names(code: CodeType) -> list[tuple[int, list[str]]]:
    """Each name that `code` loads, such as np.random.rand, with its line."""
    found: list[tuple[int, list[str]]] = []
    is_open = False
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and is_open:
            found[-1][1].append(each.argval)
        elif each.opname != "EXTENDED_ARG":
            is_open = any(kind in each.opname for kind in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF"))
            line = (each.positions and each.positions.lineno) or code.co_firstlineno
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            found += [(line, [name]) for name in names] if is_open else []
    return found


def _named(frame: FrameType) -> Iterator[tuple[int, object]]:
    """What each line of the frame's code names, as far as that can be found without running it."""
    scope = frame.f_locals
    for line, (name, *attributes) in _dotted_names(frame.f_code):
        value = scope[name] if name in scope else frame.f_globals.get(name)
        for attribute in attributes:
            if _is_random(value) or isinstance(value, Symbol):
                break
            # NumPy loads `random` on first use.
            value = getattr(np, attribute, None) if value is np else inspect.getattr_static(value, attribute, None)
        yield line, value


@lru_cache(maxsize=256)
def _handler_lines(code: CodeType) -> list[int]:
    pairs = pairwise(dis.get_instructions(code))
    starts = (then for first, then in pairs if first.opname == "PUSH_EXC_INFO" and then.opname != "WITH_EXCEPT_START")
    return [(each.positions and each.positions.lineno) or code.co_firstlineno for each in starts]


def _is_engine(frame: FrameType) -> bool:
    """By name, since the methods of dataclasses and named tuples have no file."""
    return (package := package_of(frame.f_globals)) == "fastgtd" or package.startswith("namedtuple_")


class _Watcher:
    """Python calls `on_event` as each function starts and returns."""

    def __init__(self, package: str) -> None:
        self._package = package
        self.refusals: list[Refusal] = []
        self._written: list[tuple[weakref.ref[object], FrameType, int]] = []

    def _is_theirs(self, frame: FrameType) -> bool:
        """A rule's own package counts even where it is installed like a library."""
        return not _is_engine(frame) and (
            is_theirs(frame.f_code.co_filename) or package_of(frame.f_globals) == self._package
        )

    def _refuse(self, frame: FrameType, line: int, reason: str) -> None:
        self.refusals = self.refusals or [Refusal(frame.f_code.co_filename, line, reason)]

    def on_lost_write(self, array: np.ndarray) -> None:
        """`a += v` binds `a` to the result, which is right as long as nothing else holds the old array."""
        outer = [each for each in _stack(sys._getframe()) if not is_ours(each.f_code.co_filename)]
        frame = next((each for each in outer if self._is_theirs(each)), outer[0])
        frame.f_trace_lines = True
        self._written.append((weakref.ref(array if array.base is None else array.base), frame, frame.f_lineno))

    def on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "call":
            # The engine, and what it calls for its own ends, is nearly all that runs.
            if is_ours(frame.f_code.co_filename) or _is_engine(frame):
                return None
            frame.f_trace_lines = False
            return self.on_event if (frame.f_back and frame.f_back.f_trace) or self._is_theirs(frame) else None
        while self._written and self._written[-1][1] is frame:
            array, _, line = self._written.pop()
            if array() is not None:
                self._refuse(frame, line, LOST_WRITE)
        if event != "return" or frame.f_code.co_name == "<module>":
            return self.on_event
        if self._is_theirs(frame):
            self._examine(frame)
        elif any(map(_is_generator, frame.f_locals.values())):
            # A library that draws, such as scipy.stats, on behalf of the nearest of the user's lines.
            for each in takewhile(_is_called_by_rule, _stack(frame)):
                if self._is_theirs(each):
                    self._refuse(each, each.f_lineno, FROZEN_DRAW)
        return self.on_event

    def _examine(self, frame: FrameType) -> None:
        handlers = list(_handler_lines(frame.f_code))
        for line, value in _named(frame):
            handlers += [line] * (value is suppress)
            if _is_random(value):
                self._refuse(frame, line, FROZEN_DRAW)
        if handlers and any(holds_symbols(each) or hasattr(type(each), "td_error") for each in frame.f_locals.values()):
            self._refuse(frame, handlers[0], HANDLER)


@contextmanager
def watched(function: Callable[..., object]) -> Iterator[None]:
    """Refuses what would happen once, now, and be frozen into the kernel."""
    watcher, previous = _Watcher(str(getattr(function, "__module__", "")).partition(".")[0]), sys.gettrace()
    token = on_lost_write.set(watcher.on_lost_write)
    sys.settrace(watcher.on_event)
    try:
        yield
    finally:
        sys.settrace(previous)
        on_lost_write.reset(token)
        if watcher.refusals:
            raise watcher.refusals[0] from None


def _is_generator(value: object) -> bool:
    return type(value).__name__ in ("Generator", "RandomState", "Random", "SystemRandom") and _is_random(value)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_called_by_rule(frame: FrameType) -> bool:
    """Not the engine, and not an import, whose own code may draw as it likes."""
    return not is_ours(frame.f_code.co_filename) and frame.f_code.co_name != "<module>"
