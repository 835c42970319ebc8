"""Whatever a rule is made of, every layout and the interpreter give what NumPy gives."""

import re
from collections import Counter

import pytest

from fastgtd.tracing.symbols import FUNCTIONS, UFUNCS
from tests.engine import random_rules

BATCH = 7


@pytest.mark.parametrize(
    "first", [pytest.param(BATCH * batch, marks=[pytest.mark.thorough] * (batch >= 1)) for batch in range(30)]
)
def test_random_rules(first):
    counts = sum(map(random_rules.check, range(first, first + BATCH)), Counter())
    assert counts["finite"] > counts["sensitive"] + counts.total() / 4


@pytest.mark.parametrize("number", [2188, 2294, 3950, 4299])
def test_a_rule_that_once_found_a_fault(number):
    assert random_rules.check(number).total() == 30


def test_the_rules_are_built_from_every_function_that_is_allowed():
    words = set(re.findall(r"\w+", "".join(random_rules.Writer(seed).rule() for seed in range(30 * BATCH * 10))))
    operators = "add subtract multiply divide negative absolute floor_divide remainder matmul invert bitwise_and"
    others = "bitwise_xor less less_equal greater greater_equal equal not_equal amax amin shape ndim size"
    assert {each.__name__ for each in (*UFUNCS, *FUNCTIONS)} - words <= {*operators.split(), *others.split()}
