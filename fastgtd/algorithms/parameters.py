"""Named parameters, read from a function's signature."""

import inspect
import math
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, get_args

from fastgtd.errors import InputError, spelling


@dataclass(frozen=True)
class Range:
    words: str
    low: float = -sys.float_info.max
    high: float = sys.float_info.max
    is_whole: bool = False

    def allows(self, value: float) -> bool:
        return self.low <= value <= self.high and not (self.is_whole and value % 1)


class Role(Enum):
    STEP_SIZE = "is never compiled in, so that a grid of them, zero included, shares one kernel"
    SCHEDULE = "changes a step size over time, and is often the same for all settings"
    OTHER = "is compiled in when it is not a float, or is 0 or infinite and so switches terms off"


ABOVE_ZERO = math.nextafter(0, 1)
FINITE = Range("a finite number")
NonNegative = Annotated[float, Range("a finite number, 0 or more", 0)]
Positive = Annotated[float, Range("a finite number above 0", ABOVE_ZERO)]
Fraction = Annotated[float, Range("a number from 0 to 1", 0, 1)]
BelowOne = Annotated[float, Range("a number from 0 to just below 1", 0, math.nextafter(1, 0))]
Bound = Annotated[float, Range("a number above 0, or inf for no bound", ABOVE_ZERO, math.inf)]
Period = Annotated[float, Range("a whole number, 1 or more", 1, is_whole=True)]


def whole(low: int, high: int) -> Range:
    return Range(f"a whole number from {low} to {high:,}", low, high, is_whole=True)


Lookback = Annotated[int, whole(1, 128)]
# A parameter's value.
Value = float | int | bool | str | None
REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any = REQUIRED
    range: Range = FINITE
    # A parameter annotated `int` shapes the code, as the n of an n-step return does.
    is_integer: bool = False
    choices: tuple[str, ...] = ()
    role: Role = Role.OTHER
    needs: str | None = None  # another parameter, without which this has no effect

    @property
    def is_number(self) -> bool:
        return not self.choices and not isinstance(self.default, bool | str)

    def checked(self, value: Any, owner: str) -> Any:
        if value is None and self.default is None:
            return None
        if self.choices:
            return spelling(value, self.choices, f"value of {self.name}")
        if isinstance(self.default, bool | str):
            if type(value) is not type(self.default):
                kind = "true or false, without quotes" if isinstance(self.default, bool) else "text, in quotes"
                raise InputError(f"{owner}: {self.name} = {value!r} must be {kind}.")
            return value
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not self.range.allows(float(value)):
            quotes = ", without quotes" * isinstance(value, str)
            raise InputError(f"{owner}: {self.name} = {value!r} must be {self.range.words}{quotes}.")
        return int(float(value)) if self.is_integer else float(value) + 0.0


def parameter(
    name: str, annotation: Any, default: Any = REQUIRED, role: Role = Role.OTHER, needs: str | None = None
) -> Parameter:
    parts = [annotation]
    for part in parts:
        parts.extend(get_args(part))
    is_integer, choices = int in parts, tuple(part for part in parts if isinstance(part, str))
    if default is REQUIRED and (choices or bool in parts or str in parts):
        raise InputError(f"The parameter `{name}` is not a number, so it needs a default. Give it one.")
    fallback = whole(0, 1_000_000) if is_integer else FINITE
    allowed = next((part for part in parts if isinstance(part, Range)), fallback)
    return Parameter(name, default, allowed, is_integer, choices, role, needs)


def parameters_of(function: Callable[..., Any], skip: int) -> dict[str, Parameter]:
    """The parameters of `function` after its first `skip` arguments."""
    arguments = list(inspect.signature(function, eval_str=True).parameters.values())[skip:]
    named = [a for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
    return {a.name: parameter(a.name, a.annotation, a.default) for a in named}
