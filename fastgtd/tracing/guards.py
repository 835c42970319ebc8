"""Watch a user's code while it is traced, for what NumPy would let pass without telling the stand-ins."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from threading import RLock
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from fastgtd.errors import InputError
from fastgtd.tracing.symbols import FUNCTIONS, UFUNCS, Symbol, holds_symbols, symbol
from fastgtd.usercode import is_ours, is_theirs, quoted_line

RANDOM_MODULES = ("random", "_random", "secrets", "numpy.random")
ALLOWED = "A rule may use arithmetic, if/else, loops of fixed length and the NumPy functions in docs/extending.md."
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


class FrozenDraw(InputError):
    """It names its own line, since it is found only as the function returns."""


def _is_random(value: object) -> bool:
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


def _drawing_line(frame: FrameType) -> int | None:
    scope = frame.f_locals
    for line, (name, *attributes) in _dotted_names(frame.f_code):
        value = scope[name] if name in scope else frame.f_globals.get(name)
        for attribute in attributes:
            if _is_random(value) or isinstance(value, Symbol):
                break
            # NumPy loads `random` on first use.
            value = getattr(np, attribute, None) if value is np else inspect.getattr_static(value, attribute, None)
        if _is_random(value):
            return line
    return None


@contextmanager
def no_outside_randomness() -> Iterator[None]:
    """A draw from np.random would be made once, now, and frozen into the kernel."""
    culprits: list[tuple[str, int]] = []

    def watch(frame: FrameType, event: str, _: object) -> Any:
        if event == "call":
            frame.f_trace_lines = False
            return None if is_ours(frame.f_code.co_filename) else watch
        if event == "return" and is_theirs(frame.f_code.co_filename):
            culprits.extend((frame.f_code.co_filename, line) for line in [_drawing_line(frame)] if line)
        elif (
            event == "return"
            and frame.f_code.co_name != "<module>"
            and any(map(_is_generator, frame.f_locals.values()))
        ):
            # A library that draws, such as scipy.stats, on behalf of the nearest of the user's lines.
            callers = (each for each in _callers(frame) if is_theirs(each.f_code.co_filename))
            culprits.extend((each.f_code.co_filename, each.f_lineno) for each in callers)
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        yield
    finally:
        sys.settrace(previous)
        if culprits:
            raise FrozenDraw(
                f"{quoted_line(*culprits[0])}\nA draw from np.random or random would be the same at every step. "
                "Use step.random.uniform() or step.random.normal(), or draw a constant outside the rule."
            ) from None


def _is_generator(value: object) -> bool:
    return type(value).__name__ in ("Generator", "RandomState", "Random", "SystemRandom") and _is_random(value)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Up to the engine, or to an import, whose own code may draw as it likes."""
    while frame and not is_ours(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
        yield frame
        frame = frame.f_back
