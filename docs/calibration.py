"""Rewrite the tables of coverage and error rates in docs/analysis.md: python -m docs.calibration

A large pool of seeds is the truth, and each trial draws a few seeds from it.
"""

import numpy as np
from scipy import stats

import fastgtd
from docs.refresh import fill, markdown
from fastgtd.analysis.inference import mean_interval, moment_interval, paired_p_values

POOL, TRIALS, SEEDS = 100_000, 1000, (10, 30, 50, 200)
SETTINGS = {
    "tdc": (0.99, {"name": "tdc", "alpha": 2**-8, "eta": 4}),
    "etd, γ = 0.3": (0.3, {"name": "etd", "alpha": 2**-9}),
    "etd, γ = 0.4": (0.4, {"name": "etd", "alpha": 2**-11}),
    "etd": (0.99, {"name": "etd", "alpha": 2**-12}),
}


def errors(gamma, algorithm):
    task = {"name": "baird", "gamma": gamma}
    sweep = {"steps": 5000, "seeds": POOL, "errors": ["rmsve"], "task": task, "algorithm": algorithm}
    return fastgtd.run(sweep).runs["mean_rmsve"].to_numpy()


def intervals(samples, rng):
    """Each method's limits, for each column."""
    mean, error = samples.mean(axis=0), stats.sem(samples)

    def bootstrap(statistic, method):
        options = {"n_resamples": 1999, "batch": 20, "method": method, "rng": rng}
        return np.array(stats.bootstrap((samples,), statistic, **options).confidence_interval)

    def studentized(resamples, axis):
        with np.errstate(divide="ignore"):
            return ((resamples.mean(axis).T - mean) / resamples.std(axis).T).T * np.sqrt(len(samples) - 1)

    return {
        "Default": mean_interval(samples, is_signed=False),
        "Gamma": moment_interval(mean, error, len(samples), is_signed=False),
        "Student": moment_interval(mean, error, len(samples), is_signed=True),
        "Percentile": bootstrap(np.mean, "percentile"),
        "BCa": bootstrap(np.mean, "BCa"),
        "Bootstrap t": mean - error * bootstrap(studentized, "percentile")[::-1],
    }


def coverage(pools, rng):
    rows = []
    for name, pool in pools.items():
        title = f"{name}: {pool.mean():.3g}, {np.median(pool):.3g}"
        for n in SEEDS:
            found = intervals(rng.choice(pool, (n, TRIALS)), rng)
            cells = [
                f"{np.mean((low <= pool.mean()) & (pool.mean() <= high)):.1%}"
                + f" ({np.mean(low < 0):.1%})" * bool((low < 0).any())
                for low, high in found.values()
            ]
            rows.append([title * (n == SEEDS[0]), n, *cells])
    return markdown(["Errors: mean, median", "Seeds", *found], rows)


def winners(pools, rng):
    tdc, mild, _, etd = pools.values()
    gaps = {
        "No difference: etd against itself on other seeds": etd - rng.permutation(etd),
        "No difference: the same at γ = 0.3": mild - rng.permutation(mild),
        "Equal means alone: etd − tdc, less its mean": etd - tdc - np.mean(etd - tdc),
        "A true difference: etd − tdc": etd - tdc,
    }

    def rates(samples):
        tests = paired_p_values(samples), stats.ttest_1samp(samples, 0).pvalue
        return "{:.1%} ({:.1%})".format(*(np.mean(p < 0.05) for p in tests))

    rows = [[name, *(rates(rng.choice(pool, (n, 4 * TRIALS))) for n in SEEDS)] for name, pool in gaps.items()]
    return markdown(["Truth", *(f"{n} seeds" for n in SEEDS)], rows)


if __name__ == "__main__":
    pools = {name: errors(*setting) for name, setting in SETTINGS.items()}
    tables = {table.__name__: table(pools, np.random.default_rng(0)) for table in (coverage, winners)}
    fill("analysis.md", tables)
