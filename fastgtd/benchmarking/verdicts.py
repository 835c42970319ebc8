"""Decide from noisy rounds whether a benchmark has become slower."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import stats

# Slower means at least this ratio, and surely above the floor. Rounds are added while that is in doubt.
SLOWER, FLOOR, CONFIDENCE = 1.10, 1.04, 0.999
FEWEST_ROUNDS, MOST_ROUNDS, CONFIRMATIONS = 5, 25, 2
TRIMMED = 0.2
FAILING = ("SLOWER", "MISSING", "CHANGED")

# Times one round, and gives its `seconds` and `yardstick_seconds`.
Timer = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class Ratio:
    """New time over old."""

    centre: float
    low: float
    high: float

    @classmethod
    def of(cls, new: Sequence[float], old: Sequence[float] | None = None) -> Self:
        """From logarithms: paired differences, or two independent samples. Trimming shrugs off a disturbed round."""
        samples = [np.asarray(new)] + ([] if old is None else [-np.asarray(old)])
        centre = sum(stats.trim_mean(each, TRIMMED) for each in samples)
        error = np.hypot.reduce([float(stats.mstats.trimmed_stde(each, (TRIMMED, TRIMMED))) for each in samples])
        freedom = sum(len(each) - 2 * int(TRIMMED * len(each)) - 1 for each in samples)
        half = error * stats.t.ppf(CONFIDENCE, max(freedom, 1))
        return cls(*np.exp([centre, centre - half, centre + half]).tolist())

    @property
    def verdict(self) -> str:
        if self.centre > SLOWER and self.low > FLOOR:
            return "SLOWER"
        return "unsure" if self.centre > FLOOR and self.high > SLOWER else "ok"


@dataclass(frozen=True)
class Finding:
    verdict: str
    reason: str
    ratio: Ratio | None = None

    @classmethod
    def of(cls, ratio: Ratio) -> Self:
        return cls(ratio.verdict, f"{ratio.centre:.2f}x the old time ({ratio.low:.2f} to {ratio.high:.2f})", ratio)


def _settled(measure: Callable[[int], float], old: Sequence[float] | None = None) -> Finding:
    measured = [measure(number) for number in range(1, FEWEST_ROUNDS + 1)]
    while True:
        ratio = Ratio.of(measured, old)
        # An alarm needs twice the rounds, so that one bad patch cannot raise it.
        if len(measured) >= {"ok": FEWEST_ROUNDS, "SLOWER": 2 * FEWEST_ROUNDS}.get(ratio.verdict, MOST_ROUNDS):
            return Finding.of(ratio)
        measured.append(measure(len(measured) + 1))


def side_by_side(new: Timer, old: Timer) -> Finding:
    def difference(number: int) -> float:
        # Who goes first alternates, so that drift favours neither.
        times = {side: side()["seconds"] for side in ((new, old) if number % 2 else (old, new))}
        return np.log(times[new] / times[old])

    return _settled(difference)


def _in_yardsticks(rounds: Mapping[str, float] | pd.DataFrame) -> float | pd.Series:
    """A logarithm, from which the machine's drift between two commands cancels."""
    return np.log(rounds["seconds"] / rounds["yardstick_seconds"])


def against_saved(new: Timer, saved: pd.DataFrame) -> Finding:
    """`saved` has a row for each round. If they came from several processes, the middle one sets their level."""
    old = pd.Series(_in_yardsticks(saved))
    if "process" in saved:
        by_process = old.groupby(saved["process"].to_numpy())
        old = old - by_process.transform("median") + by_process.median().median()
    return _settled(lambda _: _in_yardsticks(new()), old.tolist())


def confirmed(
    names: Sequence[str], in_fresh_processes: Callable[[], AbstractContextManager[Callable[[str], Finding]]]
) -> Iterator[tuple[str, Finding]]:
    """Each benchmark's finding, as soon as it is final.

    One process can be slower than its twin for its whole life, so an alarm must repeat in new ones.
    """
    for left in range(CONFIRMATIONS, -1, -1):
        if not names:
            return
        suspects = []
        with in_fresh_processes() as compare:
            for name in names:
                finding = compare(name)
                if finding.verdict == "SLOWER" and left:
                    suspects.append(name)
                else:
                    yield name, finding
        names = suspects


def conclusion(verdicts: Mapping[str, str]) -> str:
    """In a line or a few, from each benchmark's verdict."""
    words = {"SLOWER": "Slower", "MISSING": "Missing", "CHANGED": "Doing different work", "unsure": "Too noisy to tell"}
    named = {word: [name for name, each in verdicts.items() if each == verdict] for verdict, word in words.items()}
    lines = [f"{word}: {', '.join(names)}" for word, names in named.items() if names]
    return "\n".join(lines) or f"No benchmark is slower, of {sum(each == 'ok' for each in verdicts.values())} compared."
