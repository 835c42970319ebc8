"""The small tasks of the literature."""

from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np

from fastgtd.algorithms.models import Spiral
from fastgtd.algorithms.parameters import BelowOne, Fraction, whole
from fastgtd.tasks.dynamics import Outcomes
from fastgtd.tasks.model import Task
from fastgtd.tasks.registry import builtin
from fastgtd.tasks.validation import dense

UpperStates = Annotated[int, whole(1, 2000)]


def listed(name: str, rows: Iterable[tuple[float, ...]], **others: Any) -> Task:
    """A task from rows of (state, action, probability, next state, reward, discount)."""
    *outcomes, rewards, discount = np.array(list(rows)).T
    return Task(name, Outcomes(*outcomes), rewards, discount, **others)


@builtin
def baird(gamma: BelowOne = 0.99, upper_states: UpperStates = 6, solid_probability: Fraction | None = None) -> Task:
    """Baird's counterexample, on which off-policy TD diverges (Baird 1995; Sutton and Barto 2018)."""
    lower = upper_states
    dashed, solid = 0, 1
    transitions = np.zeros((lower + 1, 2, lower + 1))
    transitions[:, dashed, :lower] = 1 / upper_states
    transitions[:, solid, lower] = 1
    features = np.column_stack([2 * np.eye(lower + 1), np.ones(lower + 1)])
    features[lower, lower:] = 1, 2
    weights = np.ones(lower + 2)
    weights[lower] = 10
    chance = 1 / (upper_states + 1) if solid_probability is None else solid_probability
    return Task("baird", transitions, 0, gamma, features, [0, 1], [1 - chance, chance], initial_weights=weights)


@builtin
def baird_control(
    gamma: BelowOne = 0.99, upper_states: UpperStates = 6, solid_probability: Fraction | None = None
) -> Task:
    """Baird's counterexample for action values: its features for solid, and one-hot features for dashed."""
    task = baird(gamma, upper_states, solid_probability)
    states, width = task.feature_rows.shape
    features = np.zeros((states, 2, width + states))
    features[:, 0, width:] = np.eye(states)
    features[:, 1, :width] = dense(task.feature_rows)
    weights = np.concatenate([task.initial_weights, np.ones(states)])
    return task.replace(name="baird_control", features=features, initial_weights=weights)


TO_OWN_STATE = np.broadcast_to(np.eye(2), (2, 2, 2))


@builtin
def two_state(gamma: BelowOne = 0.9) -> Task:
    """The w → 2w counterexample (Sutton, Mahmood and White 2016)."""
    return Task("two_state", TO_OWN_STATE, 0, gamma, [[1], [2]], target=[0, 1], initial_weights=[1])


@builtin
def kolter(p: Fraction = 0.5, epsilon: float = 0.01, gamma: BelowOne = 0.99) -> Task:
    """Two states on which TD's fixed point can be arbitrarily bad (Kolter 2011)."""
    values = np.array([1, 1.05])
    rewards = np.repeat((values - gamma * values.mean())[:, None], 2, axis=1)
    return Task("kolter", TO_OWN_STATE, rewards, gamma, [[1], [1.05 + epsilon]], [0.5, 0.5], [p, 1 - p])


@builtin
def a_split() -> Task:
    """The squared TD error's minimiser is not the true values (Sutton and Barto 2018, example 11.2)."""
    a, b, c = range(3)
    rows = [(a, 0, 0.5, b, 0, 1), (a, 0, 0.5, c, 0, 1), (b, 0, 1, a, 1, 0), (c, 0, 1, a, 0, 0)]
    return listed("a_split", rows, start=[1, 0, 0])


@builtin
def a_presplit() -> Task:
    """Nor, with shared features, is the Bellman error's (Sutton and Barto 2018, example 11.3)."""
    a1, a2, b, c = range(4)
    rows: list[tuple[float, ...]] = [(a1, 0, 1, b, 0, 1), (a2, 0, 1, c, 0, 1)]
    rows += [(last, 0, 0.5, first, reward, 0) for last, reward in ((b, 1), (c, 0)) for first in (a1, a2)]
    return listed("a_presplit", rows, features=np.eye(3)[[0, 0, 1, 2]], start=[0.5, 0.5, 0, 0])


@builtin
def unlearnable(variant: Annotated[int, whole(1, 2)] = 1, gamma: BelowOne = 0.9) -> Task:
    """Two tasks with the same data and different Bellman errors (Sutton and Barto 2018, example 11.4)."""
    a, b, twin = range(3)
    moves = {
        1: [(a, 1, b, 0), (b, 0.5, a, 1), (b, 0.5, b, -1)],
        2: [(a, 0.5, b, 0), (a, 0.5, twin, 0), (b, 1, a, 1), (twin, 0.5, b, -1), (twin, 0.5, twin, -1)],
    }
    rows = [(state, 0, *outcome, gamma) for state, *outcome in moves[variant]]
    return listed("unlearnable", rows, features=np.eye(2)[[0, 1, 1][: variant + 1]])


@builtin
def random_walk(features: Literal["tabular", "inverted", "dependent"] = "tabular") -> Task:
    """The five-state walk, with a target that leans right (Sutton et al. 2009; Ghiassian et al. 2020)."""
    middle = 2
    rows = [
        (state, action, 1, state + move, 0, 1) if 0 <= state + move < 5 else (state, action, 1, middle, move, 0)
        for state in range(5)
        for action, move in enumerate((-1, 1))
    ]
    patterns = {
        "tabular": np.eye(5),
        "inverted": 1 - np.eye(5),
        "dependent": np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]]),
    }
    unit_rows = patterns[features] / np.linalg.norm(patterns[features], axis=1, keepdims=True)
    return listed("random_walk", rows, features=unit_rows, target=[0.4, 0.6], start=np.eye(5)[middle])


@builtin
def boyan() -> Task:
    """Boyan's on-policy chain, whose values the features can represent exactly (Boyan 2002)."""
    rows = [(s, 0, 0.5, (s + move) % 12, -3, s + move < 12) for s in range(11) for move in (1, 2)]
    features = np.maximum(0, 1 - abs(np.arange(12)[:, None] - 4 * np.arange(4)) / 4)
    return listed("boyan", [*rows, (11, 0, 1, 0, -2, 0)], features=features, start=np.eye(12)[0])


@cache
def _collision_track() -> Task:
    forward, turn = 0, 1
    endings = [(7, forward, 1), *((state, turn, 0) for state in range(8))]
    rows = [(state, action, 0.25, first, reward, 0.0) for state, action, reward in endings for first in range(4)]
    rows += [(state, forward, 1, state + 1, 0, 0.9) for state in range(7)]
    behavior = [[1, 0]] * 4 + [[0.5, 0.5]] * 4
    return listed("collision", rows, target=[1, 0], behavior=behavior, start=[0.25] * 4 + [0] * 4)


@builtin
def collision(seed: int) -> Task:
    """Eight states toward a wall; each seed draws its own features (Ghiassian and Sutton 2021)."""
    features = np.random.default_rng(seed).permuted(np.tile([1.0, 1, 1, 0, 0, 0], (8, 1)), axis=1)
    return _collision_track().replace(features=features)


@builtin
def spiral(gamma: BelowOne = 0.9, growth: float = 0.05) -> Task:
    """Three states and one nonlinear weight, on which on-policy TD diverges (Tsitsiklis and Van Roy 1997)."""
    chain = 0.5 * (np.eye(3) + np.roll(np.eye(3), -1, axis=1))
    # The values turn about the origin, within the plane where they sum to 0, at the chain's own rate.
    a, frequency = np.array([100.0, -70, -30]), np.sqrt(3) / 2
    b = (chain.T - chain) @ a / frequency
    return Task("spiral", chain[:, None], 0, gamma, np.column_stack([a, b]), model=Spiral(growth, float(frequency)))
