"""A user's rule: what it may do, and what it is told when it may not."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastgtd
from tests.support import assert_same, cli, reference, runs, spec

STREAM = reference("traces")["streams"]["p1"]


@fastgtd.rule(vectors=["z"])
def my_tdc(step, state, lam=0.0):
    x, y, h = step.x, step.gamma * step.x_next, state.h
    z = state.z = step.rho * (step.previous.gamma * lam * state.z + x)
    delta = step.td_error(state.w)
    return delta * z - (1 - lam) * (z @ h) * y, delta * z - (x @ h) * x


def test_a_copy_of_tdc_gives_the_same_rows_from_the_same_kernel():
    from fastgtd.devices import cache

    setting = {"alpha": 0.005, "eta": 10, "lam": 0.5}
    ours = runs("baird", {"name": "tdc", **setting})
    kernels = len(cache._kernels)
    assert_same(runs("baird", {"name": my_tdc, **setting}), ours, ignore=["config_id", "algorithm"])
    assert len(cache._kernels) == kernels


@fastgtd.rule(vectors={"anchor": "w", "scale": 1}, scalars={"mean": "prior"}, matrices={"m": 0.5})
def branching(step, state, alpha, prior=0.3, repeats: int = 2):
    delta = step.td_error(state.w)
    if delta > state.mean and not step.reward < -0.5:
        state.anchor = state.w.copy()
        direction = step.x / np.linalg.norm(step.x)
    elif abs(delta) < 0.2:
        return
    else:
        direction = np.clip(step.x, -0.3, 0.3) * np.arange(5)
    for _ in range(repeats):
        state.mean += 0.1 * (max(delta, -1, step.reward) - state.mean)
    state.scale *= 0.9
    state.scale += np.sign(step.x_next) ** 2
    state.scale[0] = 1 + step.t % 3
    state.m -= 0.01 * np.outer(step.x, step.x_next)
    state.w += alpha * min(delta, 1) * (state.m @ direction) / state.scale - alpha * np.mean(state.anchor)


def smooth(step, state):
    x = step.x
    return np.tanh(x) * np.exp(-(step.reward**2)) + np.log1p(x * x) * np.cos(state.w[1]) - np.sqrt(abs(x)) ** step.rho


@pytest.mark.parametrize("function", [branching, smooth])
def test_compiled_code_does_what_the_python_does(function):
    compiled, plain = (
        fastgtd.replay(function, STREAM["transitions"], STREAM["w0"], compiled=flag, alpha=0.05).w
        for flag in (True, False)
    )
    assert abs(plain - STREAM["w0"]).max() > 0.05
    np.testing.assert_allclose(compiled, plain, rtol=1e-11)


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [(np.exp, -700, 700), (np.expm1, -40, 40), (np.tanh, -30, 30), (np.log, 1e-300, 1e300), (np.log1p, -0.999, 1e9)],
)
@given(data=st.data())
def test_elementary_functions_are_good_to_the_last_few_bits(function, low, high, data):
    values = np.array(data.draw(st.lists(st.floats(low, high, allow_subnormal=False), min_size=5, max_size=5)))
    log = {"x": [values], "x_next": [values], "reward": 0, "gamma": 0, "rho": 1}
    ours = fastgtd.replay(lambda step, state: function(step.x), log, alpha=1).w
    np.testing.assert_allclose(ours, function(values), rtol=2e-15, atol=1e-307)


def uses_math(step, state):
    return math.exp(step.reward) * step.x


def misspells(step, state):
    return state.ww


def decides_on_a_vector(step, state):
    return step.x if step.x > 0 else -step.x


def sorts(step, state):
    return np.sort(step.x)


def never_stops(step, state):
    while step.td_error(state.w) > 0.1:
        state.w += 0.1 * step.x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (uses_math, "`math`"),
        (misspells, "Did you mean 'w'"),
        (decides_on_a_vector, "np.where"),
        (sorts, "np.sort cannot"),
        (never_stops, "Too many branches"),
    ],
)
def test_a_rule_that_cannot_compile_is_shown_its_line(function, cause):
    with pytest.raises(fastgtd.InputError) as caught:
        runs("baird", {"name": function, "alpha": 0.1})
    message = str(caught.value)
    assert f"{__file__}, line {function.__code__.co_firstlineno + 1}" in message
    assert cause in message
    assert "A rule may use" in message
    assert len(message.splitlines()) < 6


def test_a_rule_that_draws_its_own_random_numbers_is_refused():
    with pytest.raises(fastgtd.InputError, match=r"step\.random"):
        runs("baird", {"name": lambda step, state: np.random.default_rng().random() * step.x, "alpha": 0.1})


RULE = """
import fastgtd
from helper import constant

@fastgtd.rule
def add(step, state):
    state.w += constant()
"""
SWEEP = """
steps = 10
seeds = 1
keep = ["weights"]
task = [{name = "kolter"}]
algorithm = [{name = "rules.py:add"}]
"""


@pytest.mark.parametrize("in_this_process", [True, False])
def test_editing_a_helper_reuses_neither_the_kernel_nor_the_rows(tmp_path, in_this_process):
    (tmp_path / "rules.py").write_text(RULE)
    (tmp_path / "sweep.toml").write_text(SWEEP)
    for constant in (1, 2):
        (tmp_path / "helper.py").write_text(f"def constant():\n    return {constant}\n")
        if in_this_process:
            fastgtd.run(tmp_path / "sweep.toml", tmp_path / "out")
        else:
            assert cli("run", tmp_path / "sweep.toml", "--out", tmp_path / "out").returncode == 0
        assert [list(each) for each in fastgtd.load(tmp_path / "out").runs["weights"]] == [[10 * constant]]
    assert [list(each) for each in fastgtd.load(tmp_path / "out", superseded=True).runs["weights"]] == [[10]]


def test_two_different_rules_cannot_share_a_name():
    with pytest.raises(fastgtd.InputError, match="Give one a `label`"):
        fastgtd.run(spec("baird", [{"name": "td", "alpha": 0.1}, {"name": "tdc", "label": "td", "alpha": 0.1}]))


@fastgtd.rule(matrices={"m": 1})
def broadcasts(step, state, mode="plain", on=False):
    state.m = (state.m + 0.1 * np.outer(step.x, step.x_next)) * (0.8 + 0.1 * step.x) + 0.1 * step.x + 0.1 * np.eye(5)
    dw = np.zeros(5)
    dw += np.tril(np.ones((5, 5))) @ (state.m @ step.x) / np.linalg.norm(step.x, 1)
    return {"plain": 1, "half": 0.5}[mode] * np.clip(dw, a_min=-1, a_max=None) * (2 if on is True else 1)


def test_matrices_constants_and_switches_mean_what_they_do_in_numpy():
    setting = {"alpha": 0.05, "mode": "half", "on": True}
    both = [fastgtd.replay(broadcasts, STREAM["transitions"], compiled=flag, **setting).w for flag in (True, False)]
    np.testing.assert_allclose(*both, rtol=1e-11)


def writes_to_a_real_array(step, state):
    dw = np.zeros(len(step.x))
    np.multiply(step.td_error(state.w), step.x, out=dw)
    return dw


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (writes_to_a_real_array, "written in place"),
        (lambda step, state, expected=True: step.x, "sweeps already use"),
    ],
)
def test_what_would_compile_to_something_else_is_refused(function, message):
    with pytest.raises(fastgtd.InputError, match=message):
        runs("baird", {"name": function, "alpha": 0.1})


def test_a_number_in_place_of_a_direction_is_refused():
    with pytest.raises(fastgtd.InputError, match="dw is a number, and must be a vector"):
        runs("boyan", {"name": lambda step, state: step.td_error(state.w), "alpha": 0.1})
