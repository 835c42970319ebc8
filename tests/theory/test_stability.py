import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgtd
from fastgtd import analyze, geometry, make_task
from fastgtd.theory import moments
from tests.support import cli, reference, runs, spec


@pytest.mark.parametrize(
    ("name", "alpha", "expected", "square", "exponent", "verdict"),
    [
        ("td", 0.001, 1.00023925, 1.00047871, 0.00024, "Unstable:"),
        ("td", 0.01, 1.00239250, 1.00481100, 0.0024, "Unstable:"),
        ("tdc", 0.02, None, None, 0, "Stable in mean square"),
        ("tdc", 0.03, None, 1.00758065, 0.0002, "Unstable through noise"),
        ("tdc", 0.04, None, 1.02731132, 0.005, "Unstable through noise"),
    ],
)
def test_the_stability_of_baird(name, alpha, expected, square, exponent, verdict):
    found = analyze("baird", name, alpha=alpha, **({"beta": 0.05} if name == "tdc" else {}))
    for ours, theirs in ((found.expected_radius, expected), (found.mean_square_radius, square)):
        assert ours < 1 if theirs is None else ours == pytest.approx(theirs, abs=1e-8)
    assert found.lyapunov == pytest.approx(exponent, rel=0.1, abs=6e-5)
    assert 0 < found.lyapunov_error < 1e-4
    assert found.verdict.startswith(verdict)


def test_the_largest_stable_steps_are_where_each_criterion_turns():
    limits = analyze("baird", "tdc", alpha=0.01, beta=0.05).largest_stable_alpha
    assert 0.02 < limits["mean_square"] < limits["lyapunov"] < 0.03 < 0.04 < limits["expected"]
    for criterion in ("expected", "mean_square"):
        below, above = (analyze("baird", "tdc", alpha=limits[criterion] * f, beta=0.05) for f in (1, 1.01))
        assert getattr(below, f"{criterion}_radius") < 1 < getattr(above, f"{criterion}_radius")
    assert set(analyze("baird", "td", alpha=0.01).largest_stable_alpha.values()) == {0}


def test_two_state_has_a_closed_form():
    # Each step multiplies w by 1, 1 + 2α(2γ − 1) or 1 − 8α(1 − γ), with probabilities ½, ¼ and ¼.
    found = analyze("two_state", "td", alpha=0.1)
    assert abs(found.lyapunov - (np.log(1.16) + np.log(0.92)) / 4) < 4 * found.lyapunov_error


def test_the_exact_error_curve_and_noise_floor_agree_with_many_seeds():
    task, setting = make_task("random_walk", features="dependent"), {"alpha": 0.15, "beta": 0.05}
    found = analyze(task, "tdc", **setting)
    table = runs(task, {"name": "tdc", **setting}, 600, 8000, checkpoints=6, keep="curves")
    squares = np.stack(table["curve_rmsve"]) ** 2
    gap = abs(squares.mean(axis=0) - found.mean_squared_error(600)[::100])
    assert (gap <= 4 * squares.std(axis=0) / np.sqrt(8000) + 1e-12).all()
    assert found.noise_floor == pytest.approx(found.mean_squared_error(15_000)[-2:].mean(), rel=1e-6)


def test_the_matrix_free_solvers_agree_with_the_dense_ones(monkeypatch):
    def figures():
        found = analyze(make_task("random_mdp", states=6, n_features=3, seed=1), "tdc", alpha=0.05)
        return found.mean_square_radius, found.noise_floor

    dense = figures()
    monkeypatch.setattr(moments, "MOST_DENSE", 0)
    assert_allclose(figures(), dense, rtol=1e-6)


def test_rules_with_traces_and_emphasis_get_their_expected_update():
    task = make_task("random_mdp", states=5, n_features=3, gamma=0.8, seed=2)
    space, X, lam = geometry(task), task.features, 0.6
    P, identity = 0.8 * np.einsum("sa,sat->st", task.target, task.transitions), np.eye(5)
    shortfall = np.linalg.solve(identity - lam * P, identity - P)
    emphasis = np.linalg.solve(shortfall.T, space.distribution)
    for name, weighting in (("td", space.distribution), ("etd", emphasis)):
        found, A = analyze(task, name, alpha=0.01, lam=lam), X.T @ np.diag(weighting) @ shortfall
        assert_allclose(found.expected_matrix, np.eye(3) - 0.01 * A @ X, atol=1e-10)
        assert_allclose(found.fixed_point, np.linalg.solve(A @ X, A @ space.true_values), rtol=1e-7)
        assert found.lyapunov < 0
        assert found.mean_square_radius is None
        assert "earlier transitions" in found.unavailable["mean_square"]


def test_more_ridge_is_not_always_safer():
    radii = [analyze("baird", "target_td", alpha=0.01, tau=0.01, ridge=r).expected_radius for r in (0.01, 0.1, 0.3)]
    assert radii[0] < 1 > radii[2]
    assert radii[1] == pytest.approx(1.000147, abs=1e-6)


def test_a_users_rule_is_analysed_from_its_own_function():
    def doubled(step, state):
        return 2 * step.rho * step.td_error(state.w) * step.x

    assert analyze("baird", doubled, alpha=0.005).mean_square_radius == pytest.approx(1.00481100, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "setting", "reason"),
    [
        ("td", {"optimizer": "adam"}, "not affine"),
        ("q_learning", {}, "not affine"),
        ("td", {"width": 4}, "not affine"),
        ("td", {"alpha_decay": 1}, "decay"),
    ],
)
def test_what_cannot_be_computed_says_why(name, setting, reason):
    found = analyze("baird", name, alpha=0.01, **setting)
    assert found.expected_radius is found.mean_square_radius is found.lyapunov is None
    assert all(reason in text for text in found.unavailable.values())
    assert "unavailable" in repr(found)
    assert found.verdict.startswith("Inconclusive")
    assert reason in found.verdict
    assert "sweep" in found.verdict


def test_expected_updates_match_the_textbook_figures():
    published = reference("cells")["baird_expected_updates_after_1000_sweeps"]
    table = fastgtd.run("textbook").runs.query("expected and seed == 0").set_index("algorithm")
    for name, alpha in (("td", 0.01), ("etd", 0.03)):
        assert_allclose(table["weights"][name], published[f"{name} alpha={alpha}"]["w"], rtol=1e-9)
    assert_allclose(
        table.loc["tdc_textbook", ["final_rmsve", "final_rmspbe"]].tolist(), [1.9354645, 0.0073786], atol=1e-7
    )


def test_a_sweep_keeps_each_seeds_radii_and_the_seeds_task_can_be_saved(tmp_path):
    small = {"states": 4, "n_features": 2}
    row = runs({"name": "random_mdp", **small}, {"name": "td", "alpha": 0.1}, keep="stability").iloc[2]
    fastgtd.save_task(make_task("random_mdp", seed=2, **small), tmp_path / "found.npz")
    found = analyze(str(tmp_path / "found.npz"), "td", alpha=0.1)
    assert (row["expected_radius"], row["mean_square_radius"]) == (found.expected_radius, found.mean_square_radius)


def test_expected_mode_is_refused_for_a_rule_that_is_not_affine():
    with pytest.raises(fastgtd.InputError, match=r"no expected-update mode.*not affine"):
        fastgtd.run(spec("baird", {"name": "td", "alpha": 0.1, "optimizer": "adam", "expected": True}))


def test_the_command():
    done = cli("analyze", "baird", "tdc", "alpha=.04", "beta=0.05", "gamma=0.99")
    assert "1.0273113" in done.stdout
    assert "Unstable through noise" in done.stdout


def test_unseen_directions_count_when_a_rule_feeds_them_back():
    def shrinks_one_weight(step, state):
        return step.rho * step.td_error(state.w) * step.x - 3 * np.eye(8)[7] * state.w

    found, A = analyze("baird", shrinks_one_weight, alpha=0.01), geometry("baird").A
    exact = abs(np.linalg.eigvals(np.eye(8) - 0.01 * (A + 3 * np.diag(np.eye(8)[7])))).max()
    assert found.expected_radius == pytest.approx(exact, abs=1e-12)
    assert abs(found.lyapunov) < 1e-4


@pytest.mark.parametrize("task", ["two_state", make_task("random_mdp", seed=0)])
def test_a_trace_whose_mean_is_infinite_gets_no_expected_update(task):
    @fastgtd.rule(scalars=["f"])
    def runaway(step, state):
        state.f = 1 + 1.2 * step.previous.gamma * step.previous.rho * state.f
        return state.f * step.rho * step.td_error(state.w) * step.x

    assert analyze(task, runaway, alpha=1e-3).expected_radius is None
    assert analyze(task, "etd", alpha=1e-3).expected_radius < 1
