"""The synchronous expected update, as a program for the same kernels that run the sampled one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastgtd.algorithms.parameters import Value
from fastgtd.algorithms.registry import rule
from fastgtd.algorithms.step import State, Step
from fastgtd.learning.configure import Algorithm
from fastgtd.learning.program import Program
from fastgtd.theory.affine import AffineRule, Recursion, Unavailable, is_vector

MOST_WEIGHTS = 256


def _names(sampled: Program) -> list[str]:
    weights = Recursion(sampled).weights
    if len(weights) * sampled.size > MOST_WEIGHTS or not all(map(is_vector, weights)):
        raise Unavailable(f"it is limited to rules that learn vectors alone, with {MOST_WEIGHTS} weights in all")
    return ["w", *(f"other{number}" for number in range(1, len(weights)))]


def expected_program(sampled: Program, setting: Mapping[str, Value]) -> Program:
    """θ ← Mθ + c, where the blocks of M and c are state that `expected_start` fills and nothing changes."""
    names = _names(sampled)

    def apply(step: Step, state: State) -> None:
        old = {name: getattr(state, name) for name in names}
        for row in names:
            products = (old[column] @ getattr(state, f"{row}_from_{column}") for column in names)
            setattr(state, row, sum(products, getattr(state, f"{row}_offset")))

    apply.__module__ = "expected"
    vectors = [*names[1:], *(f"{row}_offset" for row in names)]
    matrices = [f"{row}_from_{column}" for row in names for column in names]
    made = replace(rule(vectors=vectors, matrices=matrices)(apply), learns=sampled.learns)
    # Averaging only watches the weights, so it is no part of M.
    averaging = {"average_from": setting["average_from"]} if sampled.reported != "w" else {}
    return Algorithm(made, sampled.n_features, sampled.n_actions).program(averaging)


def expected_start(affine: AffineRule, values: Mapping[str, Value]) -> dict[str, np.ndarray]:
    names, size = _names(affine.program), affine.program.size
    update = affine.expected(values, np.eye(len(names) * size))
    start = dict(zip(names, affine.start(values).reshape(-1, size)))
    for row, rows in zip(names, np.split(update, len(names))):
        start[f"{row}_offset"] = rows[:, -1]
        for column, block in zip(names, np.split(rows[:, :-1], len(names), axis=1)):
            start[f"{row}_from_{column}"] = block.T.ravel()
    return start
