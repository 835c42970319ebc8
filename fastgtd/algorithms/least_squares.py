"""Least-squares TD."""

import numpy as np

from fastgtd.algorithms.gradient import trace
from fastgtd.algorithms.parameters import Fraction, Positive
from fastgtd.algorithms.registry import rule
from fastgtd.algorithms.step import State, Step


@rule(vectors=["z"], matrices={"inverse": "eps"})
def lstd(step: Step, state: State, lam: Fraction = 0.0, eps: Positive = 1.0) -> None:
    """Recursive LSTD(λ) (Bradtke and Barto 1996; Boyan 2002).

    w = (A + I/ε)⁻¹(b + w₀/ε), with A = Σ z(x − y)ᵀ and b = Σ rz, kept by rank-one updates
    """
    difference = step.x - step.gamma * step.x_next
    # The inverse is kept transposed, which lets a kernel skip transitions with ρ = 0.
    gain = trace(step, state, lam) @ state.inverse
    gain = gain / (1 + difference @ gain)
    state.w = state.w + step.td_error(state.w) * gain
    state.inverse = state.inverse - np.outer(state.inverse @ difference, gain)
