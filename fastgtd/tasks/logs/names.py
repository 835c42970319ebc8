"""Which of a table's columns a log uses, and what each means."""

import re
from collections.abc import Iterable

from fastgtd.errors import InputError

SIDES = ("x", "x_next")
SYNONYMS = {
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminal", "terminals", "termination", "terminations", "is_terminal"),
    "done": ("done", "dones"),
    "truncated": ("truncated", "timeout", "timeouts", "truncation", "truncations", "timelimit.truncated"),
    "episode": ("episode", "episodes", "episode_id", "episode_ids"),
    # Libraries differ on whether these include γ, so they are noticed but never read.
    "continues": ("discount", "discounts", "not_done", "not_dones", "mask", "masks"),
}
MEANING = {name: name for name in (*SIDES, "gamma", "rho", "pi", "b", "interest")} | {
    name: meaning for meaning, names in SYNONYMS.items() for name in names
}
FEATURE = re.compile(r"(x|x_next)_0*([0-9]+)")


def used(names: Iterable[object]) -> dict[str, int]:
    """The position of each column that matters, under its name in lower case. It fails if a needed one is absent."""
    given = [str(name) for name in names]
    folded = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in given]
    positions: dict[str, int] = {}
    for position, name in enumerate(folded):
        feature = FEATURE.fullmatch(name)
        if feature or name in MEANING:
            first = positions.setdefault("_".join(feature.groups()) if feature else name, position)
            if first != position:
                raise InputError(f"The columns `{given[first]}` and `{given[position]}` mean the same. Remove one.")
        elif name.startswith("x_next_") and "x_next" not in folded:
            raise InputError(f"`{given[position]}` looks like a feature, but has no number. Number it, or remove it.")

    meanings = {MEANING.get(name) or name.rpartition("_")[0] for name in positions}
    needed = [*SIDES, "reward", *([] if "rho" in meanings else ["pi", "b"])]
    if missing := [name for name in needed if name not in meanings]:
        found = ", ".join(repr(name[:30]) for name in given[:8]) + ", …" * (len(given) > 8)
        raise InputError(
            f"The transitions lack {', '.join(missing)}. They need x and x_next (or x_0, x_1, … and x_next_0, …), "
            f"reward, and rho or both pi and b. The header has: {found or 'nothing'}."
        )
    return positions


def feature_columns(names: Iterable[str]) -> dict[str, list[str]]:
    """For each side, its one column of vectors, or its numbered columns in order."""
    names = list(names)
    features = [each for each in map(FEATURE.fullmatch, names) if each]
    numbers = {side: {int(each[2]) for each in features if each[1] == side} for side in SIDES}
    for side in SIDES:
        if side in names and numbers[side]:
            raise InputError(f"Both `{side}` and `{side}_{min(numbers[side])}` give features. Remove one kind.")
    present = numbers["x"] | numbers["x_next"]
    first = 0 if 0 in present else 1
    order = range(first, first + len(present))
    columns = {side: [f"{side}_{number}" for number in order] if numbers[side] else [side] for side in SIDES}
    if missing := [f"{side}_{n}" for side in SIDES if numbers[side] for n in order if n not in numbers[side]]:
        raise InputError(
            f"The column `{missing[0]}` is missing. Number x_ and x_next_ alike, from 0 or 1, with no gap."
        )
    return columns
