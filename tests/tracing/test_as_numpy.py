"""A compiled rule gives what the same NumPy gives, or is refused. These are the cases that once did neither."""

import random
from random import gauss

import numpy as np
import pytest
from scipy import stats

import fastgtd
from tests.support import LAYOUTS, assert_same, runs

X = np.random.default_rng(0).random((50, 2))
LOG = {"x": X, "x_next": X + 1e-9 * X[::-1], "reward": 1.0, "gamma": 0.9, "rho": 0.0}


def assert_as_numpy(rule, log=LOG, **parameters):
    compiled, plain = (fastgtd.replay(rule, log, [1, -1], compiled=each, **parameters).w for each in (True, False))
    if np.isfinite(plain).all():
        np.testing.assert_allclose(compiled, plain, rtol=1e-7)
    else:
        assert not np.isfinite(compiled).all()


@pytest.mark.parametrize(
    "expression",
    [
        "x * np.linalg.norm(x - s.x_next) * 1e9",
        "x * np.maximum(0, np.log(-s.reward))",
        "x * np.minimum(1, s.rho / s.rho)",
        "x * np.sign(np.sqrt(-s.reward))",
        "np.sign(0.1 * (x - s.previous.x * 0 - x))",
        "np.clip((x - w) / s.rho, -1, 1)",
        "np.clip(1 / (s.rho * (x - 0.5)), -1, 1)",
        "np.tanh(1 / np.maximum(-s.rho * x, 0)) + np.tanh(1 / np.clip(-s.rho * x, 0, 1)) / 2",
        "np.divide(x, s.rho, out=np.ones(2), where=s.rho != 0) + np.reciprocal(np.sum(x > 0.5) + 1) + int(x[0] > 0.5)",
        "np.sum(np.outer(x, w) / np.stack([x, x * x], axis=1).sum(1, keepdims=True), 0) * 1e-3",
        "x * isinstance(s.reward, float) + 2 * isinstance(x, np.ndarray) + 4 * np.isscalar(x @ w) + 8 * np.isscalar(x)",
        "x * np.minimum(np.log1p(np.exp(1000 * s.reward)), 3)",
        "x * np.log(np.exp(709.5 * s.reward))",
        "x + 0 * np.log(s.rho)",
        "x * (s.t & 1) + (2.0**s.t == 8) + ((s.t > 3) + (s.t > 5)) + ((s.reward > 0) + (s.gamma > 0))",
        "x * (((x > 0) | (w > 0)) + (x > 0)) / np.sum(abs(x) ** 0)",
        "(x / np.max(x) == 1) + np.floor(x / 0.1) + x * (1e17 * s.reward % 3)",
        "[x, w, -x][np.argmax([x[0], x[1], 0.5])] * np.array([1, 2, 3])[s.t % 3]",
    ],
)
def test_an_expression(expression):
    assert_as_numpy(eval(f"lambda s, state: (lambda x, w: {expression})(s.x, state.w)"), alpha=0.1)


@fastgtd.rule(vectors=["z"], matrices={"m": 1})
def writes_through_views(step, state):
    state.z *= 0.8
    state.z[step.x > 0.5] = 1
    alias, row, column = state.z, state.m[0], state.m.T[1]
    alias[np.argmin(step.x)] += 0.5
    row += 0.1 * step.x
    column[1:] = step.reward * state.z[:1]
    return np.clip(state.m, -1, 1.5) @ state.z / np.linalg.norm(state.m)


def test_masks_aliases_and_views():
    assert_as_numpy(writes_through_views, alpha=0.1)


@pytest.mark.parametrize(
    ("written", "same"),
    [
        ("np.clip(g, -0.01, 0.01)", "np.minimum(np.maximum(g, -0.01), 0.01)"),
        ("g * min(1, 0.01 / np.linalg.norm(g))", "g * min(1, 0.01 / np.sqrt(np.sum(g * g)))"),
    ],
)
def test_clipping_a_networks_gradient(written, same):
    def error(expression):
        rule = eval(f"lambda step, state: (lambda g: {expression})(step.rho * step.td_error(state.w) * step.x)")
        algorithm = {"name": fastgtd.rule(nonlinear=True)(rule), "alpha": 0.1, "width": 4}
        return runs("random_walk", algorithm, seeds=1)["final_rmsve"][0]

    assert error(written) == pytest.approx(error(same), rel=1e-9)
    assert error(written) != pytest.approx(error("g"), rel=1e-3)


def test_an_overflow_where_rho_is_0_diverges_in_every_layout(force_layout):
    def rule(step, state):
        delta = step.td_error(state.w)
        return step.rho * np.exp(-delta) * delta * step.x

    task = fastgtd.Task("t", np.full((2, 2, 2), 0.5), [[1, -1000]] * 2, 0.9, [[1, 0.5], [0.3, 1]], target=[1, 0])
    for layout in LAYOUTS.values():
        force_layout(layout)
        assert runs(task, {"name": rule, "alpha": 0.01})["diverged_at"].tolist() == [64] * 3


def test_a_nan_in_a_state_with_no_features_is_not_skipped(force_layout):
    def rule(step, state):
        return np.tanh(step.x) + step.td_error(state.w) * step.x / (step.x @ step.x)

    task = fastgtd.Task("t", np.full((2, 1, 2), 0.5), 1, 0.9, [[1, 0, 0, 0], [0, 0, 0, 0]])
    for layout in LAYOUTS.values():
        force_layout(layout)
        assert runs(task, {"name": rule, "alpha": 0.01})["diverged"].all()


def test_the_theory_sums_a_constant_over_every_feature():
    def radius(total):
        return fastgtd.analyze(
            "boyan", lambda s, state: s.td_error(state.w) * s.x / total(s.x), alpha=1
        ).expected_radius

    assert radius(lambda x: np.sum(x + 1)) == pytest.approx(radius(lambda x: np.sum(x) + len(x)), rel=1e-12)


def test_a_second_sample_comes_from_the_replayed_state():
    """So the weights reach the Bellman error's minimiser (Sutton and Barto 2018, example 11.3)."""
    algorithm = {"name": "residual_gradient_double", "alpha": 0.002, "buffer": 1000}
    weights = runs("a_presplit", algorithm, 200_000, 4, keep="weights")["weights"]
    np.testing.assert_allclose(np.mean(weights.tolist(), axis=0), [0.5, 0.75, 0.25], atol=0.06)


def test_one_policy_rests_where_it_is_not_active(force_layout):
    task = fastgtd.Task("t", np.full((3, 2, 3), 1 / 3), 1.0, 0.9, [[1, 0], [0, 1], [1, 1]], active=[[1, 1, 0]])
    tables = []
    for layout in LAYOUTS.values():
        force_layout(layout)
        tables.append(runs(task, {"name": "td", "alpha": 0.002, "ridge": 0.5}, 100_000, keep="weights"))
        assert_same(tables[0], tables[-1])
    np.testing.assert_allclose(tables[0]["weights"][0], [5 / 7, 5 / 7], atol=0.03)


@pytest.mark.parametrize("compiled", [True, False])
def test_replay_starts_h_as_declared(compiled):
    rule = fastgtd.rule(vectors={"h": 1.0})(lambda step, state: state.h)
    assert fastgtd.replay(rule, LOG, alpha=1, compiled=compiled).w.tolist() == [50, 50]


GENERATORS, HOLDER = [np.random.default_rng(0)], type("Holder", (), {"generator": random.Random(0)})()


@pytest.mark.parametrize(
    "rule",
    [
        lambda step, state: step.x if np.random.rand() < 0.01 else 0 * step.x,
        lambda step, state: step.x * (random.random() < 1),
        lambda step, state: step.x * (gauss(0, 1) < 99),
        lambda step, state: step.x * np.random.default_rng(0).random(),
        lambda step, state: step.x * (GENERATORS[0].random() < 1),
        lambda step, state: step.x * (HOLDER.generator.random() < 1),
        lambda step, state: step.x * stats.bernoulli.rvs(1.0),
    ],
)
def test_outside_randomness_is_always_refused_with_its_line(rule):
    with pytest.raises(fastgtd.InputError, match=rf"(?s)line {rule.__code__.co_firstlineno}:.*step\.random"):
        runs("random_walk", {"name": rule, "alpha": 0.1})


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [("uniform(-1, 3, 40)", stats.uniform(-1, 4)), ("normal(1, 2, size=40)", stats.norm(1, 2))],
)
def test_step_random_has_its_distribution_and_a_stream_of_its_own(draw, distribution):
    rule = eval(f"lambda step, state: step.random.{draw} - state.w")
    task = fastgtd.make_task("random_mdp", n_features=40, seed=0)
    first, second = (
        np.stack(runs(task, {"name": rule, "alpha": 1}, t, 300, keep="weights")["weights"]) for t in (1, 2)
    )
    assert stats.kstest(second.ravel(), distribution.cdf).pvalue > 1e-3
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / np.sqrt(a.size)


def test_drawing_changes_no_trajectory():
    def td(step, state):
        return (step.random.uniform() < 1) * step.rho * step.td_error(state.w) * step.x

    ours, plain = (runs("random_walk", {"name": name, "alpha": 0.1})["final_rmsve"] for name in (td, "td"))
    np.testing.assert_allclose(ours, plain, rtol=1e-12)
    assert "random numbers" in fastgtd.analyze("random_walk", td, alpha=0.1).unavailable["expected"]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda step, state: np.cumsum(np.array([step.reward, step.rho])), "np.cumsum cannot"),
        (lambda step, state: np.median([step.reward, step.rho]) * step.x, "not known until the run"),
        (lambda step, state: np.arctan(np.outer(step.x, step.x))[0], "np.arctan cannot"),
        (lambda step, state: np.add.reduce(step.x) * step.x, "plain call"),
        (lambda step, state: np.max(step.x, initial=0) * step.x, r"Only np.max\(a, axis\) can"),
        (lambda step, state: np.linalg.inv(np.outer(step.x, step.x))[0], "np.linalg.inv cannot"),
        (lambda step, state: step.x * step.x.std(), "The method .std cannot"),
        (lambda step, state: step.x * ~(step.t > 3), "Use `not`"),
        (lambda step, state: step.x[step.x > 0].mean() * step.x, "mean"),
        (lambda step, state: (step.x > 0) - (step.x < 0), "boolean subtract"),
        (lambda step, state: step.previous.second.x, "Only the current transition"),
        (lambda step, state: step.back(10**9).x, "at most 100,000 steps"),
        (lambda step, state: np.outer(np.resize(1.0, 10**6), step.x)[0], "the limit is"),
        (lambda step, state: sum(step.reward + each for each in range(10**9)) * step.x, "too much code"),
    ],
)
def test_anything_else_is_refused_with_its_line(rule, cause):
    with pytest.raises(fastgtd.InputError, match=rf"(?s)line {rule.__code__.co_firstlineno}:.*{cause}"):
        runs("baird", {"name": rule, "alpha": 0.1})


def test_a_constant_array_over_many_features_is_data_and_not_code():
    scale = np.linspace(0, 1, 10_000)
    task = fastgtd.make_task("random_mdp", states=9, n_features=10_000, active_features=3, seed=0)
    ours, plain = (
        runs(task, {"name": rule, "alpha": 0.1}, 50, 1, keep="weights", errors="rmsve")["weights"][0]
        for rule in (lambda step, state: scale * step.x, lambda step, state: step.x)
    )
    np.testing.assert_allclose(ours, scale * plain)
