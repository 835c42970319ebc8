"""Verdicts and stable step sizes, against closed forms and sweeps."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize

import fastgtd
from docs import verdicts
from fastgtd import analyze, make_task, plots
from fastgtd.stability.intervals import exact_intervals
from tests.support import runs, spec

PERIODIC = {"period": 100, "ridge": 0.1}


def factors(alpha):
    return 1 - 3 * alpha, 1.1 - alpha * alpha / 100


def scaled(step, state, alpha):
    """On two_state, ρ is 0 on half of the steps, so the two factors are equally likely."""
    state.w = np.where(step.rho > 0, *factors(alpha)) * state.w


def test_a_slow_unstable_mode_is_not_hidden_by_fast_stable_ones():
    def one_slow_mode(step, state):
        return np.array([-1.0] * 7 + [0.001]) * state.w

    # For the first 40,000 steps, the length falls steadily on every seed.
    assert analyze("baird", one_slow_mode, alpha=2e-5).verdict.startswith("Inconclusive")
    found = analyze("baird", one_slow_mode, alpha=0.01)
    assert found.verdict.startswith("Unstable")
    assert found.lyapunov == pytest.approx(np.log1p(1e-5), rel=1e-3)


@pytest.mark.thorough
def test_growth_that_passes_is_not_instability():
    def chained(step, state):
        # Skipping every other step keeps the exact theory out of it.
        return (step.t % 2) * state.w @ (np.eye(8, k=1) - 0.1 * np.eye(8))

    # Every eigenvalue is 1 − α/10, but first the weights grow about a millionfold.
    found = analyze("baird", chained, alpha=1e-3)
    assert found.lyapunov < 0
    assert not found.verdict.startswith("Unstable")


@fastgtd.rule(scalars={"F": 1})
def restarted_etd(step, state):
    """Its A on Baird has the eigenvalue −0.057."""
    follow_on = state.F = 1.0 if step.t % 4 == 0 else 1 + step.previous.gamma * step.previous.rho * state.F
    return follow_on * step.rho * step.td_error(state.w) * step.x if step.t % 4 == 3 else 0 * step.x


@pytest.mark.parametrize(
    ("rule", "alpha"), [pytest.param(restarted_etd, 1e-3, marks=pytest.mark.thorough, id="restarted"), ("etd", 1e-4)]
)
def test_too_little_evidence_is_not_stability(rule, alpha):
    stability = analyze("baird", rule, alpha=alpha)
    assert stability.verdict.startswith(("Unstable", "Inconclusive"))
    assert not stability.largest_stable_alpha["lyapunov"]


def test_what_is_too_slow_to_see_is_inconclusive_and_an_overflow_is_unstable():
    assert analyze("baird", "td", alpha=1e-9).verdict.startswith("Inconclusive")
    found = analyze("baird", "etd", alpha=1e60)
    assert found.verdict == "Unstable: the runs overflow."
    assert found.lyapunov is None


def test_runs_that_shrink_are_not_called_stable_if_bursts_cross_the_threshold():
    found = analyze("two_state", scaled, alpha=0.637)
    assert found.lyapunov == pytest.approx(np.log(np.abs(factors(0.637))).mean(), abs=4 * found.lyapunov_error)
    assert found.lyapunov < 0
    assert found.verdict.startswith("Inconclusive: runs shrink")
    assert 0 < runs("two_state", {"name": scaled, "alpha": 0.637}, 10_000, 200)["diverged"].mean() < 0.5
    assert analyze("two_state", scaled, alpha=0.632).verdict.startswith("Stable almost surely, but heavy-tailed")


def test_intervals_have_their_closed_forms():
    def crossings(excess):
        grid = np.geomspace(1e-4, 100, 10_000)
        turns = np.flatnonzero(np.diff(excess(grid) > 0))
        return np.reshape([optimize.brentq(excess, grid[i], grid[i + 1]) for i in turns], (-1, 2))

    found = analyze("two_state", scaled, alpha=0.1)
    ours = found.stable_alphas
    np.testing.assert_allclose(ours["expected"], crossings(lambda a: abs(np.mean(factors(a), 0)) - 1), rtol=2e-3)
    np.testing.assert_allclose(ours["mean_square"], crossings(lambda a: np.square(factors(a)).mean(0) - 1), rtol=2e-3)
    exact = crossings(lambda a: np.log(np.abs(factors(a))).mean(0))
    (low, high), *_ = ours["lyapunov"]
    assert exact[0, 0] < low < 1.05 * exact[0, 0]
    assert exact[0, 1] / 1.05 < high < exact[0, 1]
    assert all(((exact[:, 0] < low) & (high < exact[:, 1])).any() for low, high in ours["lyapunov"])
    assert found.largest_stable_alpha == {kind: intervals[-1][1] for kind, intervals in ours.items()}
    assert f"{ours['expected'][0][0]:.3g} to {ours['expected'][0][1]:.3g}" in repr(found)


def test_intervals_can_be_several_and_unbounded():
    def is_stable(alpha):
        return None if alpha < 1e-5 else alpha < 0.3 or 1.5 < alpha < 5 or alpha > 70

    np.testing.assert_allclose(exact_intervals(is_stable, 1.0), [(0, 0.3), (1.5, 5), (70, np.inf)], rtol=1e-3)


@pytest.mark.thorough
def test_steps_that_cannot_overshoot_are_stable_at_any_size():
    found = analyze("random_walk", "importance_aware_td", alpha=1)
    assert list(found.stable_alphas.values()) == [[(0, np.inf)]] * 3


@pytest.mark.thorough
def test_a_periodic_target_is_stable_only_between_two_step_sizes_and_the_plot_shows_both():
    algorithm = {"name": "target_td", "alpha": [0.005, 0.01, 0.02, 0.04, 0.08], **PERIODIC}
    results = fastgtd.run(spec("baird", algorithm, 10**6, 4), workers=1)
    assert results.summary["divergence_rate"].tolist() == [1, 1, 1, 0, 1]
    lines = {
        line.get_label(): line.get_xdata() for line in plots.divergence_rate(results, ax=Figure().subplots()).lines
    }
    assert 0.02 < lines["lower almost-sure limit (Lyapunov)"][0] < 0.035
    assert 0.058 < lines["almost-sure limit (Lyapunov)"][0] < 0.07


@pytest.mark.parametrize(
    ("task", "name", "fixed"),
    [
        (make_task("baird"), "tdc", {}),
        pytest.param(make_task("random_mdp", seed=0), "td", {"lam": 0.5}, marks=pytest.mark.thorough),
    ],
)
def test_verdicts_agree_with_sweeps(task, name, fixed):
    found = verdicts.outcomes(task, name, fixed, [2**-9, 1.0], steps=2**17)
    assert list(found.values()) == ["Stable, agrees", "Unstable, agrees"]
