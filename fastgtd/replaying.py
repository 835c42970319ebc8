"""`replay`: run a rule over logged transitions."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastgtd.algorithms import find_rule
from fastgtd.algorithms.models import Linear
from fastgtd.algorithms.parameters import Parameter, whole
from fastgtd.algorithms.registry import RuleLike
from fastgtd.errors import InputError
from fastgtd.ir.leaves import Lag, Side
from fastgtd.learning.configure import Algorithm, Setting, as_numpy
from fastgtd.learning.draws import rule_draw_now
from fastgtd.learning.learner import Learner
from fastgtd.learning.program import Program
from fastgtd.tasks.logs import Log, read_log
from fastgtd.tasks.validation import numbers

SEED = Parameter("seed", range=whole(0, 2**53), is_integer=True)
NEEDS_A_TASK = "With these parameters the rule makes random draws, which a log cannot give. Use a sweep."


def _require_columns(names: Set[str], log: Log) -> None:
    if missing := sorted(names - log.fields.keys()):
        raise InputError(f"The rule also needs the columns: {', '.join(missing)}. Add them to the transitions.")


@dataclass(frozen=True)
class LoggedTransitions:
    """Row `time` of a log and those before it, for a rule that runs as Python."""

    log: Log
    time: int
    seed: int
    truncates: bool
    n_actions: int = 1

    def _row(self, lag: Lag) -> int:
        if not isinstance(lag, int):
            raise InputError(NEEDS_A_TASK)
        return self.time - lag

    def field(self, name: str, lag: Lag) -> np.float64:
        row = self._row(lag)
        _require_columns({name}, self.log)
        return self.log.fields[name][row] if row >= 0 else np.float64(0)

    def features(self, side: Side, lag: Lag, action: int) -> np.ndarray:
        row = self._row(lag)
        return (self.log.x_next if side == "next" and row >= 0 else self.log.x)[max(row, 0)].copy()

    def next_target(self, lag: Lag, action: int) -> float:
        return 1.0

    def available(self, side: Side, lag: Lag, action: int) -> float:
        return 1.0

    def uniform(self, draw: int, count: int) -> np.ndarray:
        return rule_draw_now(self.seed, self.time, draw, count)


def _as_python(
    learner: Learner, log: Log, initial: Mapping[str, np.ndarray], seed: int
) -> tuple[dict[str, np.ndarray], int]:
    """The variables at the end, and the most directions that the rule returned."""
    size, truncates, most = log.x.shape[1], log.truncates, 0
    state = {name: each.initial(learner.values, initial["w"], size) for name, each in learner.variables.items()}
    state |= initial
    with np.errstate(all="ignore"):
        for time in range(len(log.x)):
            after, directions = learner.update(LoggedTransitions(log, time, seed, truncates), state)
            most = max(most, directions)
            # State is floats of a fixed shape, whatever a rule assigns to it.
            state = {name: np.full(np.shape(state[name]), after[name], float)[()] for name in state}
    return state, most


def _compiled(
    program: Program, setting: Setting, log: Log, initial: Mapping[str, np.ndarray], seed: int
) -> dict[str, np.ndarray]:
    from fastgtd.engine import simulate
    from fastgtd.evaluation.exact import Unwatched
    from fastgtd.experience.log import LogSource

    if "second" in program.lags:
        raise InputError(NEEDS_A_TASK)
    _require_columns(program.fields, log)
    columns = {name: np.array([value]) for name, value in setting.items()}
    starts = {name: value[None, None] for name, value in initial.items()}
    runs = simulate(program, LogSource(log), Unwatched(len(log.x)), columns, np.array([seed]), initial=starts)
    runs.finish()
    return {name: runs.variable(name)[0] for name in program.variables}


def replay(
    algorithm: RuleLike,
    transitions: Any,
    w0: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    *,
    compiled: bool = True,
    **parameters: Any,
) -> SimpleNamespace:
    """Learn from `transitions` in order, and give the weights `.w` and `.h`; with averaging, also `.average`.

    `transitions` is a DataFrame, a dict of columns or a Parquet path, with `x`, `x_next`, `reward`, `gamma`,
    and either `rho` or `pi` and `b`. `seed` picks the numbers that `step.random` gives. With `compiled=False` the
    rule runs as plain Python, for debugging.
    """
    rule, log = find_rule(algorithm), read_log(transitions)
    size = log.x.shape[1]
    if rule.learns == "optimal_values":
        raise InputError(f"{rule.name} needs the features of every next action, which a log lacks. Use a sweep.")
    seed = 0 if "seed" in rule.parameters else SEED.checked(parameters.pop("seed", 0), "replay")
    # A rule that is being debugged is never traced, so it may print, and keep what it sees.
    is_traced = compiled or rule.is_builtin
    assumed = None if is_traced else 2 * any(name.lower() == "alpha" for name in (*parameters, *rule.parameters))
    configured = Algorithm(rule, size, n_actions=1, truncates=log.truncates, directions=assumed)
    setting = configured.setting(parameters)
    learner = Learner(rule, as_numpy(setting | {"steps": float(len(log.x))}), Linear())
    if learner.setup.buffer or not learner.setup.model.is_linear:
        raise InputError(NEEDS_A_TASK)

    w = numbers("w0", np.zeros(size) if w0 is None else w0, (size,))
    h = learner.variables["h"].initial(setting, w, size) if h0 is None else numbers("h0", h0, (size,))
    initial = {"w": w if w0 is not None else learner.variables["w"].initial(setting, w, size), "h": h}
    if compiled:
        learned = initial | _compiled(configured.program(setting), setting, log, initial, seed)
    else:
        learned, directions = _as_python(learner, log, initial, seed)
        if directions and not is_traced:
            # Only now is it known which parameters had no effect.
            replace(configured, directions=directions).setting(parameters)
    reported = learner.setup.reported
    average = {"average": learned[reported]} if reported != "w" else {}
    return SimpleNamespace(w=learned["w"], h=learned["h"], **average)
