"""Rewrite the table of how close the default mean error is, in docs/tables.md: python -m docs.accuracy"""

import numpy as np

import fastgtd
from docs.refresh import fill, markdown

SEEDS = 100
RANDOM = {"name": "random_mdp", "instance": 0}
CASES = {
    "A network of width 32 on 400 states": (RANDOM | {"states": 400}, {"width": 32}, -9, 4000),
    "60 dense features": (RANDOM | {"states": 100, "n_features": 60}, {}, -9, 20_000),
    "200 dense features": (RANDOM | {"states": 400, "n_features": 200}, {}, -10, 10_000),
    "2,000 sparse features, λ = 0.9": (
        RANDOM | {"states": 500, "n_features": 2000, "active_features": 8},
        {"lam": 0.9},
        -9,
        10_000,
    ),
    "Taxi": ("gymnasium:Taxi-v4", {}, -7, 50_000),
}


def row(name, task, options, lowest, steps):
    algorithm = {"name": "td", "alpha": {"base": 2, "from": lowest, "to": lowest + 4}, **options}
    sweep = {"steps": steps, "seeds": SEEDS, "errors": ["rmsve"], "task": task, "algorithm": algorithm}
    default, exact = (
        fastgtd.run(sweep | more).runs["mean_rmsve"].to_numpy().reshape(-1, SEEDS)
        for more in ({}, {"measure_every": 1})
    )
    stable = np.isfinite(exact).all(axis=1)
    default, exact = default[stable], exact[stable]
    of_settings, of_runs = abs(default.mean(axis=1) / exact.mean(axis=1) - 1), abs(default / exact - 1)
    return [name, f"{of_settings.max():.2%}", f"{np.median(of_runs):.2%}", f"{np.quantile(of_runs, 0.95):.2%}"]


if __name__ == "__main__":
    header = ["TD on", "Worst setting's mean", "Median run", "95th percentile of runs"]
    fill("tables.md", {"accuracy": markdown(header, [row(name, *case) for name, case in CASES.items()])})
