"""The version of the engine's meaning: each fix that changed numbers, and the rows that it affects.

A revision's name goes into the fingerprint of whatever it affects, which retires those stored rows and no others.
Never edit or remove an entry. A change that only moves the last bits, such as tuning, needs none.
"""

from collections.abc import Callable, Mapping

from fastgtd.algorithms import RULES, Rule
from fastgtd.algorithms.parameters import Value
from fastgtd.evaluation.schedule import is_large
from fastgtd.store.identity import BUILT_IN, RuleRecord
from fastgtd.tasks import Task
from fastgtd.theory.geometry import seen_by

# Such as a change to the sampler.
OF_EVERYTHING: list[str] = []
OF_TASKS: dict[str, Callable[[Task], bool]] = {
    "one policy rests where it is not active": lambda task: task.n_policies == 1 and not task.dynamics.active.all(),
}
# These are given the rule and its switches.
OF_RULES: dict[str, Callable[[Rule, Mapping[str, Value]], bool]] = {
    "a second sample comes from the replayed state": lambda rule, switches: (
        rule.is_builtin and rule.name == "residual_gradient_double" and switches.get("buffer", 0) not in (0, 1)
    ),
}
# These are given the task as the rule sees it, and the width of any network.
OF_PAIRS: dict[str, Callable[[Task, int], bool]] = {"large tasks are measured often enough": is_large}


def of_pair(task: Task, rule: RuleRecord) -> str:
    """The revisions that affect this rule on this task alone."""
    width = 0 if "width" in rule.own else int(rule.switches.get("width") or 0)
    return "; ".join(name for name, affects in OF_PAIRS.items() if affects(seen_by(task, rule.learns), width))


def revised(meaning: str, rule: Rule, switches: Mapping[str, Value]) -> str:
    """A rule's fingerprint: what it means, and the revisions that affect it."""
    return "; ".join([meaning, *(name for name, affects in OF_RULES.items() if affects(rule, switches))])


def built_in_rule(fingerprint: str) -> Rule | None:
    """The one that a stored fingerprint names, of any release. None for a user's."""
    return RULES.get(fingerprint.partition(";")[0].removeprefix(BUILT_IN))


def present_fingerprint(stored: RuleRecord) -> str | None:
    """What this release would give a stored rule, if it is built in."""
    rule = built_in_rule(stored.fingerprint)
    return revised(BUILT_IN + rule.name, rule, stored.switches) if rule else None
