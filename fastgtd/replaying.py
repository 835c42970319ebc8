"""`replay`: run a rule over logged transitions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastgtd.algorithms import find_rule
from fastgtd.algorithms.models import Linear
from fastgtd.algorithms.parameters import Fraction, Parameter, Range, parameter, whole
from fastgtd.algorithms.registry import Rule, RuleLike
from fastgtd.blas import one_blas_thread
from fastgtd.engine import simulate
from fastgtd.errors import InputError
from fastgtd.evaluation.logged import FAILED_AT, LogEvaluation
from fastgtd.experience.log import LogSource
from fastgtd.ir.interpret import interpret
from fastgtd.ir.leaves import Features, Field, Lag, ParameterLeaf, SeedKey, Side, StateLeaf, Time
from fastgtd.ir.nodes import Node
from fastgtd.learning.configure import Algorithm, Setting, as_numpy
from fastgtd.learning.draws import rule_draw_now, seed_keys
from fastgtd.learning.learner import Learner
from fastgtd.tasks.logs import Log, read_log
from fastgtd.tasks.validation import numbers

SEED = Parameter("seed", 0, whole(0, 2**53), is_integer=True)
GAMMA = parameter("gamma", Fraction, None)
THRESHOLD = Parameter(
    "threshold", LogEvaluation.threshold, Range("a number above 1, or inf", np.nextafter(1, 2), np.inf)
)
NEEDS_A_TASK = "With these parameters the rule makes random draws, which a log cannot give. Use a sweep."
LAUNCH_WORK = 10**8  # steps × the size of the state
Variables = dict[str, np.ndarray]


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
        if name not in self.log.fields:
            self.log.require({name})
        return self.log.fields[name][row] if row >= 0 else np.float64(0)

    def features(self, side: Side, lag: Lag, action: int) -> np.ndarray:
        row = self._row(lag)
        rows, row = self.log.x_next if side == "next" and row >= 0 else self.log.x, max(row, 0)
        if isinstance(rows, np.ndarray):
            return rows[row] + 0.0  # a copy, in which −0 is 0 as it is for a kernel
        features, entries = np.zeros(rows.shape[1]), slice(*rows.indptr[row : row + 2])
        features[rows.indices[entries]] += rows.data[entries]
        return features

    def next_target(self, lag: Lag, action: int) -> float:
        return 1.0

    def available(self, side: Side, lag: Lag, action: int) -> float:
        return 1.0

    def uniform(self, draw: int, count: int) -> np.ndarray:
        return rule_draw_now(self.seed, self.time, draw, count)


@dataclass
class _Run:
    """One pass of a learner over a log."""

    learner: Learner
    evaluation: LogEvaluation
    seed: int
    failed_at: int = 0  # the step of the first check that failed
    directions: int = 0  # the most that the rule returned as Python

    def as_python(self, state: Variables, truncates: bool) -> Variables:
        log = self.evaluation.log
        with np.errstate(all="ignore"):
            for time in range(len(log)):
                after, directions = self.learner.update(LoggedTransitions(log, time, self.seed, truncates), state)
                self.directions = max(self.directions, directions)
                state = {name: _shaped(after[name], state[name]) for name in state}
                if not self.failed_at and self.evaluation.fails(time + 1, state["w"]):
                    self.failed_at = time + 1
        return state

    def compiled(self, algorithm: Algorithm, setting: Setting, initial: Variables) -> Variables:
        log, program = self.evaluation.log, algorithm.program(setting)
        if "second" in program.lags:
            raise InputError(NEEDS_A_TASK)
        log.require(program.fields)
        columns = {name: np.array([value]) for name, value in setting.items()}
        starts = {name: initial[name][None, None] for name in ("w", "h")}
        runs = simulate(program, LogSource(log), self.evaluation, columns, np.array([self.seed]), initial=starts)

        def kept() -> Variables:
            return {name: runs.variable(name).reshape(np.shape(initial[name]))[()] for name in program.variables}

        # In pieces, so that Ctrl-C is heard.
        while runs.now < len(log) - 1:
            runs.advance(min(runs.now + max(LAUNCH_WORK // program.state_size, 1024), len(log) - 1))
        # A kernel spends nothing on state that is never read, such as a trace at λ = 0. The last row decides it.
        left_out = [name for name in _declared(algorithm.rule) if name not in program.variables]
        unread = self._last_step(algorithm.successors(setting, left_out), initial | kept())
        runs.finish()
        self.failed_at = int(runs.state.column(FAILED_AT).item())
        return unread | kept()

    def _last_step(self, successors: Mapping[str, Node], state: Variables) -> Variables:
        log = self.evaluation.log
        row = LoggedTransitions(log, len(log) - 1, self.seed, log.truncates)

        def read(node: Node) -> ArrayLike:
            match node.value:
                case StateLeaf(name):
                    return state[name]
                case ParameterLeaf(name):
                    return self.learner.values[name]
                case Field(name, lag):
                    return row.field(name, lag)
                case Features(side, lag, action):
                    return row.features(side, lag, action)
                case SeedKey():
                    return seed_keys(np.array([self.seed]))
            assert node.value == Time()
            return float(row.time)

        values = interpret(list(successors.values()), lambda node: np.reshape(read(node), node.shape.padded))
        return {name: _shaped(value, state[name]) for name, value in zip(successors, values)}


def _shaped(value: ArrayLike, like: np.ndarray) -> np.ndarray:
    """State is floats of a fixed shape, whatever a rule assigns to it."""
    return np.full(np.shape(like), value, float)[()]


def _declared(rule: Rule) -> list[str]:
    return [*rule.vectors, *rule.scalars, *rule.matrices]


def _option(option: Parameter, rule: Rule, parameters: dict[str, Any]) -> Any:
    """Takes it out of `parameters`, unless the rule has a parameter of that name."""
    is_the_rules = option.name in map(str.lower, rule.parameters)
    return option.default if is_the_rules else option.checked(parameters.pop(option.name, option.default), "replay")


def replay(
    algorithm: RuleLike,
    transitions: Any,
    w0: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    *,
    compiled: bool = True,
    **parameters: Any,
) -> SimpleNamespace:
    """Learn from `transitions` in order, and give `.w`, `.h`, `.state`, `.diverged` and `.diverged_at`.

    `.state` is a dict of all that the rule declares, each of which is also an attribute. Averaging adds `.average`.

    `transitions` is a DataFrame, an Arrow table, a dict of columns, or the path of a file or a folder of parts. It has
    `x`, `x_next`, `reward`, `gamma`, and either `rho` or `pi` and `b`, and may have `terminated`, `done`, `truncated`
    and `episode`. Besides the rule's parameters, `gamma` stands in for a missing column, `threshold` says how far
    values may grow before the run has diverged, and `seed` picks the numbers that `step.random` gives. With
    `compiled=False` the rule runs as plain Python, for debugging.
    """
    rule = find_rule(algorithm)
    if rule.learns == "optimal_values":
        raise InputError(f"{rule.name} needs the features of every next action, which a log lacks. Use a sweep.")
    seed, gamma, threshold = (_option(each, rule, parameters) for each in (SEED, GAMMA, THRESHOLD))
    log = read_log(transitions, gamma)
    size = log.x.shape[1]
    # A rule that is being debugged is never traced, so it may print, and keep what it sees.
    is_traced = compiled or rule.is_builtin
    assumed = None if is_traced else 2 * any(name.lower() == "alpha" for name in (*parameters, *rule.parameters))
    configured = Algorithm(rule, size, n_actions=1, truncates=log.truncates, directions=assumed, keeps_state=True)
    setting = configured.setting(parameters)
    learner = Learner(rule, as_numpy(setting | {"steps": float(len(log))}), Linear())
    if learner.setup.buffer or not learner.setup.model.is_linear:
        raise InputError(NEEDS_A_TASK)

    w = numbers("w0", np.zeros(size) if w0 is None else w0, (size,))
    w = w if w0 is not None else learner.variables["w"].initial(setting, w, size)
    initial = {name: each.initial(setting, w, size) for name, each in learner.variables.items()} | {"w": w}
    initial |= {} if h0 is None else {"h": numbers("h0", h0, (size,))}
    run = _Run(learner, LogEvaluation(log, w, threshold), seed)
    with one_blas_thread():
        if compiled:
            learned = run.compiled(configured, setting, initial)
        elif is_traced and log.interleaving:
            # Only a graph shows that a trace is multiplied by 0, which makes the order of episodes harmless.
            log.require(configured.program(setting).fields)
            learned = run.as_python(initial, truncates=False)
        else:
            learned = run.as_python(initial, log.truncates)
    if run.directions and not is_traced:
        # Only now is it known which parameters had no effect.
        replace(configured, directions=run.directions).setting(parameters)
    return _result(learned, run)


def _result(learned: Mapping[str, np.ndarray], run: _Run) -> SimpleNamespace:
    state = {name: learned[name] for name in _declared(run.learner.rule)}
    fails_at_end = run.evaluation.fails_at_end(state["w"], state["h"])
    diverged_at = run.failed_at or (len(run.evaluation.log) if fails_at_end else None)
    reported = run.learner.setup.reported
    average = {"average": learned[reported]} if reported != "w" else {}
    verdict = {"diverged": diverged_at is not None, "diverged_at": diverged_at}
    return SimpleNamespace(**state | average | verdict | {"state": state})
