"""Update rules, each plain NumPy on one transition.

Importing a module of rules registers them.
"""

from fastgtd.algorithms import action_values, emphatic, gradient, least_squares, nonlinear, remedies
from fastgtd.algorithms.registry import RULES, Rule, find_rule, rule

__all__ = [
    "RULES",
    "Rule",
    "action_values",
    "emphatic",
    "find_rule",
    "gradient",
    "least_squares",
    "nonlinear",
    "remedies",
    "rule",
]
