"""`analyze`: whether a rule is stable on a task, by three criteria."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fastgtd.algorithms import find_rule
from fastgtd.algorithms.parameters import Parameter, whole
from fastgtd.algorithms.registry import RuleLike
from fastgtd.errors import InputError, spelling
from fastgtd.learning.configure import Algorithm
from fastgtd.tasks import Task
from fastgtd.tasks.registry import TaskLike, one_task
from fastgtd.theory.affine import AffineRule, Unavailable, spectral_radius
from fastgtd.theory.geometry import geometry, seen_by
from fastgtd.theory.moments import SecondMoments

CRITERIA = ("expected", "mean_square", "lyapunov")
# A radius this close to 1 is rounding: some direction neither grows nor shrinks.
MARGIN = 1e-13
LYAPUNOV_STEPS, LYAPUNOV_SEEDS = 40_000, 64
# How many standard errors above 0 an exponent must be to count as growth.
SIGNIFICANT = 3

T = TypeVar("T")


class Stability:
    """Each figure is computed when first read. One that cannot be is None, and `unavailable` says why."""

    def __init__(self, task: Task, algorithm: Algorithm, given: dict[str, Any], policy: int) -> None:
        self._task, self._algorithm, self._given, self._policy = task, algorithm, given, policy
        self.parameters = algorithm.setting(given)
        self._program = algorithm.program(self.parameters)
        self._reasons: dict[str, str] = {}

    def _attempt(self, name: str, compute: Callable[[], T]) -> T | None:
        try:
            return compute()
        except Unavailable as reason:
            self._reasons[name] = str(reason)
            return None

    @cached_property
    def _rule(self) -> AffineRule:
        return AffineRule(self._program, self._task, self._policy)

    @cached_property
    def _update(self) -> np.ndarray | None:
        return self._attempt("expected", lambda: self._rule.expected(self.parameters, self._rule.visible))

    @cached_property
    def expected_matrix(self) -> np.ndarray | None:
        """The M of the expected update θ ← Mθ + c, where θ is w, then h or whatever else is learned."""
        if self._update is None:
            return None
        return self._rule.expected(self.parameters, np.eye(len(self._rule.visible)))[:, :-1]

    @cached_property
    def eigenvalues(self) -> np.ndarray | None:
        """Those of M within the span of the features, largest first."""
        if self._update is None:
            return None
        values = np.linalg.eigvals(self._update[:, :-1])
        return values[np.argsort(-abs(values))]

    @property
    def expected_radius(self) -> float | None:
        return None if self.eigenvalues is None else float(abs(self.eigenvalues[0]))

    @cached_property
    def fixed_point(self) -> np.ndarray | None:
        """The w, within the span of the features, that the expected update leaves alone."""
        if (update := self._update) is None:
            return None

        def solve() -> np.ndarray:
            system, offset = np.eye(len(update)) - update[:, :-1], update[:, -1]
            theta = np.linalg.lstsq(system, offset, rcond=1e-13)[0]
            if np.linalg.norm(system @ theta - offset) > 1e-6 * np.linalg.norm(offset):
                raise Unavailable("the expected update has no fixed point")
            return (self._rule.visible @ theta)[: self._program.size]

        return self._attempt("fixed_point", solve)

    @cached_property
    def _moments(self) -> SecondMoments | None:
        return self._attempt("mean_square", lambda: SecondMoments(self._rule, self.parameters))

    @cached_property
    def mean_square_radius(self) -> float | None:
        moments = self._moments
        return self._attempt("mean_square", lambda: moments.radius) if moments else None

    @cached_property
    def noise_floor(self) -> float | None:
        """The limit of the mean squared value error of w; inf if there is none."""
        moments = self._moments
        return self._attempt("noise_floor", lambda: moments.noise_floor) if moments else None

    def mean_squared_error(self, steps: int) -> np.ndarray | None:
        """The exact mean of RMSVE² over all trajectories, after 0 to `steps` updates of w."""
        steps = Parameter("steps", range=whole(0, 10**7), is_integer=True).checked(steps, "mean_squared_error")
        return self._moments.error_curve(steps) if self._moments else None

    def _exponents(self, alphas: Any, steps: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
        from fastgtd.stability.lyapunov import lyapunov

        settings = [self.parameters] if alphas is None else [self._with_alpha(alpha) for alpha in alphas]
        columns = {name: np.array([each[name] for each in settings]) for name in self.parameters}
        return lyapunov(self._program, self._task, self._policy, columns, steps, seeds)

    @cached_property
    def _lyapunov(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self._attempt("lyapunov", lambda: self._exponents(None, LYAPUNOV_STEPS, LYAPUNOV_SEEDS))

    @property
    def lyapunov(self) -> float | None:
        """The growth rate per step of almost every run."""
        return self._lyapunov and float(self._lyapunov[0][0])

    @property
    def lyapunov_error(self) -> float | None:
        return self._lyapunov and float(self._lyapunov[1][0])

    def _with_alpha(self, alpha: float) -> dict[str, Any]:
        return self._algorithm.setting(self._given | {"alpha": float(alpha)})

    @cached_property
    def largest_stable_alpha(self) -> dict[str, float | None]:
        """By each criterion, holding fixed whichever of `beta` and `eta` was given. 0 means that none is stable."""
        return {criterion: self.stable_limit(criterion) for criterion in CRITERIA}

    def stable_limit(self, criterion: str) -> float | None:
        """One entry of `largest_stable_alpha`."""
        criterion = spelling(criterion, CRITERIA, "criterion")
        return self._attempt(f"largest_stable_alpha[{criterion}]", lambda: self._search(criterion))

    def _search(self, criterion: str) -> float:
        if "alpha" not in self.parameters:
            raise Unavailable("the rule has no alpha")
        space = geometry(self._task, self._policy, None, self._program.learns)
        # Steps are judged against the features' squared length.
        unit = 1 / (space.distribution @ (space.features * space.features).sum(axis=1))
        if criterion == "lyapunov":
            return self._sampled_search(unit)

        def is_stable(alpha: float) -> bool:
            values = self._with_alpha(alpha)
            if spectral_radius(self._rule.expected(values, self._rule.visible)[:, :-1]) >= 1 - MARGIN:
                return False
            return criterion == "expected" or SecondMoments(self._rule, values).is_stable

        if criterion == "mean_square":
            SecondMoments(self._rule, self.parameters)
        low = next((alpha for alpha in unit * 2.0 ** np.arange(12, -21, -1) if is_stable(alpha)), 0.0)
        if low == unit * 2.0**12:
            return np.inf
        high = 2 * low
        while high - low > 1e-3 * low:
            middle = (low + high) / 2
            low, high = (middle, high) if is_stable(middle) else (low, middle)
        return float(low)

    def _sampled_search(self, unit: float) -> float:
        def stable(alphas: np.ndarray, steps: int, seeds: int) -> np.ndarray:
            exponent, error = self._exponents(alphas, steps, seeds)
            return alphas[exponent <= SIGNIFICANT * error]

        # A short look rules out the steps that are far too large, which would need constant renormalising.
        grid = unit * 2.0 ** np.arange(-8, 4)
        grid = grid[grid <= 2 * stable(grid, 500, 8).max(initial=grid[0])]
        low = stable(grid, LYAPUNOV_STEPS, 16).max(initial=0.0)
        if low == 0:
            if self.stable_limit("expected") != 0:
                raise Unavailable(
                    f"every alpha from {grid[0]:.3g} up is unstable, and smaller ones move too slowly to tell"
                )
            return 0.0
        return float(stable(low * 2 ** (np.arange(1, 24) / 24), LYAPUNOV_STEPS, 32).max(initial=low))

    @property
    def unavailable(self) -> dict[str, str]:
        """Why each missing figure is missing."""
        _ = self.expected_radius, self.fixed_point, self.mean_square_radius, self.lyapunov
        return dict(self._reasons)

    @property
    def verdict(self) -> str:
        expected, square, exponent = self.expected_radius, self.mean_square_radius, self.lyapunov
        if exponent is None:
            if expected is None:
                return f"No verdict: {self._reasons['lyapunov']}. Measure the divergence rate with a sweep."
            return f"Unstable: {self._reasons['lyapunov']}."
        if square is not None and square < 1 - MARGIN:
            return "Stable in mean square: runs converge, or settle at a finite noise floor."
        if exponent > SIGNIFICANT * (self.lyapunov_error or 0):
            growth = f"almost every run grows, tenfold in about {np.log(10) / exponent:,.0f} steps"
            if expected is not None and expected < 1:
                return f"Unstable through noise: the expected update is stable, yet {growth}."
            return f"Unstable: {growth}."
        if expected is not None and expected > 1 + MARGIN:
            return "The expected update is unstable, though no growth showed in the sampled runs. Small steps diverge."
        if square is not None and square > 1 + MARGIN:
            return "Heavy-tailed: typical runs do not grow, but rare bursts make the mean squared error unbounded."
        return "No growth showed in the sampled runs, which does not rule out rare bursts."

    def __repr__(self) -> str:
        def shown(value: float | None, form: str, name: str) -> str:
            return format(value, form) if value is not None else f"unavailable: {self._reasons[name]}"

        setting = ", ".join(f"{name} = {value}" for name, value in self.parameters.items())
        error = "" if self.lyapunov_error is None else f" ± {self.lyapunov_error:.2g}"
        lines = {
            "expected radius": shown(self.expected_radius, ".10f", "expected"),
            "mean-square radius": shown(self.mean_square_radius, ".10f", "mean_square"),
            "Lyapunov exponent": shown(self.lyapunov, "+.3g", "lyapunov") + error,
        }
        if self.noise_floor is not None:
            lines["noise floor (RMSVE²)"] = f"{self.noise_floor:.4g}"
        if self.fixed_point is not None:
            lines["fixed point"] = np.array2string(self.fixed_point.round(12) + 0.0, precision=5, threshold=16)
        for criterion, alpha in self.largest_stable_alpha.items():
            limit = "none" if alpha == 0 else shown(alpha, ".3g", f"largest_stable_alpha[{criterion}]")
            lines[f"largest stable alpha, {criterion.replace('_', ' ')}"] = limit
        table = "\n".join(f"  {name:<34}{text}" for name, text in lines.items())
        return f"{self._algorithm.rule.name} on {self._task.name} ({setting})\n{table}\n{self.verdict}"


def analyze(
    task: TaskLike, algorithm: RuleLike, *, policy: int | None = None, seed: int | None = None, **parameters: Any
) -> Stability:
    """The stability of `algorithm` with `parameters` on `task`, or on the task with that name.

    Give `policy` if the task has several, and `seed` if each seed draws its own.
    """
    task, rule = one_task(task, seed), find_rule(algorithm)
    space = geometry(task, policy, None, rule.learns)
    if not abs(space.features[np.flatnonzero(space.distribution)]).sum():
        raise InputError(f"The features of {task.name} are all 0, so nothing can be learned. Give it features.")
    configured = Algorithm(rule, seen_by(task, rule.learns).n_features, task.n_actions, task.model)
    return Stability(task, configured, configured.named(parameters), int(policy or 0))
