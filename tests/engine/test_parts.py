"""The engine's seams: truncation apart from termination, and sources that plug in."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgtd
from fastgtd.algorithms import RULES
from fastgtd.algorithms.models import Linear
from fastgtd.codegen.layout import Layout, Place
from fastgtd.engine import simulate
from fastgtd.evaluation.logged import LogEvaluation
from fastgtd.experience import records
from fastgtd.experience.log import LogSampler, LogSource
from fastgtd.ir import operations as ops
from fastgtd.ir.nodes import ONE, TRUE, Shape, leaf, ordered, verify
from fastgtd.learning.configure import Algorithm
from fastgtd.learning.learner import Learner
from fastgtd.replaying import LoggedTransitions
from fastgtd.tasks.logs import read_log
from tests.support import LAYOUTS, assert_same, runs

STATES = np.eye(6)
# An episode of two steps that is cut off in state 2, and another of two steps.
LOG = {"x": STATES[[0, 1, 3, 4]], "x_next": STATES[[1, 2, 4, 5]], "reward": [0, 0, 100, 0], "gamma": 0.5, "rho": 1}
START = [0, 0, 8, 0, 0, 0]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "ending", "weights"),
    [
        ("td", {"lam": 1}, "truncated", [2, 4, 8, 100, 0, 0]),
        ("td", {"lam": 1}, "terminated", [0, 0, 8, 100, 0, 0]),
        ("etd", {}, "truncated", [0, 6, 8, 100, 0, 0]),
        ("n_step_td", {"n": 2}, "truncated", [2, 4, 8, 100, 0, 0]),
        ("n_step_td", {"n": 2}, "terminated", [0, 0, 8, 100, 0, 0]),
    ],
)
def test_a_truncation_bootstraps_and_a_termination_does_not_and_neither_leaks(name, options, ending, weights, compiled):
    log = LOG | {ending: [False, True, False, False]}
    assert_allclose(fastgtd.replay(name, log, START, alpha=1, compiled=compiled, **options).w, weights)


def test_an_n_step_greedy_return_bootstraps_at_a_truncation():
    log, setting = (
        read_log(LOG | {"truncated": [0, 1, 0, 0]}),
        {"alpha": 1, "lam": 0, "n": 2, "tau": None, "period": None},
    )
    learner = Learner(RULES["q_learning"], setting, Linear())
    state = {name: each.initial(setting, np.array(START, float), 6) for name, each in learner.variables.items()}
    for time in range(4):
        state, _ = learner.update(LoggedTransitions(log, time, 0, truncates=True), state)
    assert_allclose(state["w"], [2, 4, 8, 100, 0, 0])


@dataclass(frozen=True)
class EveryOther(LogSampler):
    def following(self, tables, previous, bits, action):
        return previous + 2


class EvenRows(LogSource):
    def tables(self, program, layout):
        tables = super().tables(program, layout)
        return replace(tables, sampler=EveryOther(tables.sampler.shape, tables.sampler.fields))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_new_source_runs_in_every_layout(layout):
    program = Algorithm(RULES["td"], 6).program({"alpha": 1.0, "lam": 0.0})
    source, settings = EvenRows(read_log(LOG | {"reward": [1, 2, 3, 4]})), {"alpha": np.array([1, 0.5])}
    evaluation = LogEvaluation(source.log, np.zeros(6))
    simulation = simulate(program, source, evaluation, settings, np.arange(1), layout=LAYOUTS[layout])
    simulation.advance(2)
    assert simulation.variable("w").tolist() == [[0, 2, 0, 0, 4, 0], [0, 1, 0, 0, 2, 0]]


def test_linking_a_task_in_slabs_changes_no_trajectory(monkeypatch):
    def rows():
        task = fastgtd.make_task("random_mdp", seed=0).replace(behavior=[0.5, 0, 0.2, 0.3], target=[1, 0, 0, 0])
        return runs(task, {"name": "residual_gradient_double", "alpha": 0.01})

    whole = rows()
    monkeypatch.setattr(records, "SLAB", 7)
    assert_same(rows(), whole)


def test_a_graph_of_the_wrong_types_or_shapes_and_a_senseless_layout_are_caught():
    for node in (ops.ADD(ONE, TRUE), ops.ADD(leaf("a", Shape(0, 2)), leaf("b", Shape(0, 3)))):
        with pytest.raises(TypeError, match="add"):
            verify(ordered([node]))
    with pytest.raises(ValueError, match="one axis in its lanes"):
        Layout(Place.LANE, Place.LANE, 4)
