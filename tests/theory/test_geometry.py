import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import fastgtd
from fastgtd import Task, geometry, make_task
from fastgtd.tasks import chains
from tests.support import assert_same, runs


def test_baird_at_the_start():
    task = make_task("baird")
    space, w = geometry(task), task.initial_weights
    assert (task.features @ w).tolist() == [3] * 6 + [12]
    assert_allclose([space.rmsve(w), space.rmspbe(w)], [5.318432, 8.221408], atol=5e-7)
    assert np.linalg.matrix_rank(space.A) == 7
    assert np.linalg.eigvals(space.A).real.min() == pytest.approx(-0.239250, abs=5e-7)
    smallest = [np.linalg.eigvals(geometry(make_task("baird", upper_states=n)).A).real.min() for n in (4, 5)]
    assert smallest[0] > -1e-12 > smallest[1]


def test_the_swapped_version_of_baird_is_barely_unstable():
    task = make_task("baird", solid_probability=6 / 7, initial_weights=[1] * 7 + [10])
    eigenvalue = min(np.linalg.eigvals(geometry(task).A), key=lambda value: value.real)
    assert (eigenvalue.real, abs(eigenvalue.imag)) == pytest.approx((-0.00095, 0.073), rel=0.01)


@pytest.mark.parametrize(
    ("task", "error", "w"),
    [
        (make_task("a_split"), "rmspbe", (0.5, 1, 0)),
        (make_task("a_split"), "rmsbe", (0.5, 1, 0)),
        (make_task("a_split"), "rmstde", (0.5, 0.75, 0.25)),
        (make_task("a_presplit"), "rmsbe", (0.5, 0.75, 0.25)),
        (make_task("unlearnable", variant=2), "rmsbe", (-0.332103, 0.166052)),
        (make_task("unlearnable", variant=2), "rmspbe", (0, 0)),
        (make_task("unlearnable", variant=1), "rmspbe", (0, 0)),
        (make_task("boyan"), "rmspbe", (-24, -16, -8, 0)),
        (make_task("kolter", p=0.5), "rmspbe", [0.982492]),
        (make_task("kolter", p=0.68), "rmspbe", [7.038282]),
    ],
)
def test_minimisers(task, error, w):
    assert_allclose(geometry(task).minimizer(error), w, atol=1e-6)


def test_other_closed_forms():
    assert [geometry(make_task("unlearnable", variant=v)).rmsbe([0, 0]) ** 2 for v in (1, 2)] == pytest.approx(
        [0, 2 / 3]
    )
    below, above = (geometry(make_task("kolter", p=0.684386 + shift)).A[0, 0] for shift in (-1e-6, 1e-6))
    assert below * above < 0
    assert geometry("two_state").A[0, 0] == pytest.approx(-0.2)
    assert_allclose(geometry("random_walk").distribution, np.array([1, 2, 3, 2, 1]) / 9)
    assert_allclose(geometry("boyan").true_values, -2 * (12 - np.arange(12)))
    collision = geometry("collision", seed=3)
    assert_allclose(collision.distribution, np.array([2, 4, 6, 8, 8, 4, 2, 1]) / 35)
    assert_allclose(collision.true_values, 0.9 ** (7 - np.arange(8)))
    assert collision.rmsve(np.zeros(6)) == pytest.approx(0.68908, abs=5e-6)


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 8))
def test_everything_matches_the_textbook_formulas_with_a_singular_c_too(seed, states, size):
    random = np.random.default_rng(seed)
    transitions, rewards = (random.dirichlet(np.ones(states), (states, 2)), random.normal(size=(states, 2, states)))
    discount, (target, behavior) = (0.95 * random.random((states, 2, states)), random.dirichlet([1, 1], (2, states)))
    X, w = random.integers(0, 2, (states, size)) * 1.0, random.normal(size=size)
    space = geometry(Task("random", transitions, rewards, discount, X, target, behavior))

    d = np.linalg.matrix_power(np.einsum("sa,sat->st", behavior, transitions), 4096)[0]
    P, r = (
        np.einsum("sa,sat,sat->st", target, transitions, discount),
        np.einsum("sa,sat,sat->s", target, transitions, rewards),
    )
    v, D = np.linalg.solve(np.eye(states) - P, r), np.diag(d)
    A, b, C = X.T @ D @ (X - P @ X), X.T @ D @ r, X.T @ D @ X
    inverse, errors = np.linalg.pinv(C, 1e-12), rewards + discount * (X @ w) - (X @ w)[:, None, None]
    for ours, theirs in [
        (space.distribution, d),
        (space.true_values, v),
        (space.A, A),
        (space.b, b),
        (space.projection, X @ inverse @ X.T @ D),
        (space.rmsve(w) ** 2, d @ (X @ w - v) ** 2),
        (space.rmsbe(w) ** 2, d @ (r + P @ X @ w - X @ w) ** 2),
        (space.rmspbe(w) ** 2, (b - A @ w) @ inverse @ (b - A @ w)),
        (space.rmstde(w) ** 2, np.einsum("s,sa,sat,sat->", d, target, transitions, errors**2)),
        (space.mspbe_gradient(w), -2 * A.T @ inverse @ (b - A @ w)),
        (A @ space.td_fixed_point, b),
    ]:
        assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)


def chain(rows, rewards=1, discount=0.5, **others):
    return Task("chain", np.array(rows, dtype=float)[:, None], rewards, discount, **others)


def test_periodic_transient_and_unreachable_states():
    # 0 → 1 ⇄ 2, and 3 loops on its own with no discount and features that would dwarf the rest.
    task = chain(
        np.eye(4)[[1, 2, 1, 3]],
        discount=[[0.5], [0.5], [0.5], [1]],
        start=[1, 0, 0, 0],
        features=[[1], [1], [1], [1e30]],
    )
    assert geometry(task).distribution.tolist() == [0, 0.5, 0.5, 0]
    (row,) = runs(task, {"name": "td", "alpha": 0.1}, 1000, 1, errors=["rmsve", "rmsbe"]).itertuples()
    assert not row.soft_diverged
    assert max(row.final_rmsve, row.final_rmsbe) < 1e-12


def test_what_has_no_right_answer_is_refused():
    with pytest.raises(fastgtd.InputError, match="around state 0 or around state 1"):
        geometry(chain(np.eye(2)))
    with pytest.raises(fastgtd.InputError, match="go on forever with no discount"):
        geometry(chain([[0, 1], [1, 0]], discount=1))
    with pytest.raises(fastgtd.InputError, match="seed=0"):
        geometry("collision")
    with pytest.raises(fastgtd.InputError, match="policy=0 to 7"):
        geometry("rooms")


def test_the_projected_error_does_not_depend_on_the_features_units():
    task = make_task("random_walk", features="dependent")
    units, w = np.array([1e-9, 1, 1e9]), np.array([0.3, -0.2, 0.5])
    assert geometry(task.replace(features=task.features * units)).rmspbe(w / units) == pytest.approx(
        geometry(task).rmspbe(w)
    )


@pytest.mark.parametrize("mixes_fast", [True, False])
def test_large_chains_are_solved_as_exactly_as_small_ones(mixes_fast):
    size, random = 900, np.random.default_rng(0)
    columns = random.integers(size, size=(size, 3)) if mixes_fast else (np.arange(size)[:, None] + [-1, 0, 1]) % size
    columns[:, 2] = (np.arange(size) + 1) % size
    matrix = sparse.csr_array(
        (random.dirichlet([30] * 3, size).ravel(), (np.repeat(np.arange(size), 3), columns.ravel()))
    )
    distribution = chains.stationary(matrix, np.ones(size, bool))
    assert_allclose(distribution @ matrix, distribution, atol=1e-14)
    reward = random.normal(size=size)
    assert_allclose(
        chains.evaluate(0.999 * matrix, reward)[0],
        np.linalg.solve(np.eye(size) - 0.999 * matrix.toarray(), reward),
        atol=1e-8,
    )


def test_a_sweep_records_the_bellman_error():
    (row,) = runs("boyan", {"name": "td", "alpha": 0.1}, 50, 1, errors=["rmsbe"], keep="weights").itertuples()
    assert row.final_rmsbe == pytest.approx(geometry("boyan").rmsbe(row.weights))


def uneven(seed):
    """Tasks that differ in size, discount, transient states and the rank of their features."""
    random, states = np.random.default_rng(seed), 4 + seed % 2
    moves = random.dirichlet(np.ones(states), (states, 2))
    moves[..., 0] *= seed % 3 > 0
    discount = np.broadcast_to(0.9 if seed % 4 == 2 else np.arange(states) < states - 1, moves.shape)
    features = random.normal(size=(states, 3))[:, [0, 1, 1 if seed % 5 == 3 else 2]]
    rewards, target = random.normal(size=moves.shape), random.dirichlet([3, 3], states)
    return Task("uneven", moves / moves.sum(axis=-1, keepdims=True), rewards, discount, features, target)


def test_tasks_that_are_worked_out_together_get_their_own_errors_and_bits():
    errors, algorithm = ["rmsve", "rmspbe", "rmsbe"], {"name": "td", "alpha": 0.02}
    together = runs(uneven, algorithm, 200, 12, errors=errors, keep="weights")
    for row in together.itertuples():
        for error in errors:
            assert getattr(row, f"final_{error}") == pytest.approx(
                getattr(geometry(uneven(row.seed)), error)(row.weights)
            )
    for seed in (3, 6):
        assert_same(
            together[together["seed"] == seed], runs(uneven, algorithm, 200, [seed], errors=errors, keep="weights")
        )
