"""Check the verdicts of `analyze` against long sweeps, and rewrite the counts in docs/stability.md.

python -m docs.verdicts
"""

import numpy as np
import pandas as pd

import fastgtd
from docs.refresh import fill, markdown
from fastgtd.algorithms import RULES

STEPS = 2**21
# None of those that `analyze` samples.
SEEDS = {"start": 1000, "stop": 1020}
STEP_SIZES = [2**-12, 2**-9, 2**-7, 2**-5, 2**-3, 2**-1]
SMALL = {"states": 5, "n_features": 3, "branching": 2, "gamma": 0.99, "mismatch": 0.9, "feature_values": "normal"}
# With memory, a rule takes the first of these that it has, and is left out if it has none.
MEMORY = {"lam": 0.5, "zeta": 0.5, "n": 3, "period": 100}
CASES = {
    "Baird": (fastgtd.make_task("baird"), False),
    "Baird, with memory": (fastgtd.make_task("baird"), True),
    "A random MDP of 5 states, on which TD diverges": (fastgtd.make_task("random_mdp", seed=55, **SMALL), False),
    "A random MDP of 30 states, with memory": (fastgtd.make_task("random_mdp", seed=0), True),
}
OUTCOMES = ["Stable, agrees", "Unstable, agrees", "Inconclusive", "Contradicted"]


def sweep(task, algorithm, steps):
    spec = {"steps": steps, "seeds": SEEDS, "checkpoints": 1, "measure_every": steps, "errors": ["rmsve"]}
    return fastgtd.run(spec | {"task": task, "algorithm": algorithm}, workers=1).runs


def outcome(task, name, setting, runs, steps):
    """Stable agrees if no run diverges and typical ones have stopped growing, and Unstable if most diverge."""
    stability = fastgtd.analyze(task, name, **setting)
    if stability.verdict.startswith("Stable"):
        grows = runs["growth_rate"].astype(float).fillna(0).median() * steps / 2 > 1
        return "Contradicted" if grows or runs["diverged"].any() else "Stable, agrees"
    if stability.verdict.startswith("Unstable"):
        if runs["diverged"].mean() <= 0.5 and stability.lyapunov:
            # Slow growth gets twice the steps that it should need to reach the threshold.
            runs = sweep(task, {"name": name, **setting}, max(steps, round(2 * np.log(1e6) / stability.lyapunov)))
        return "Unstable, agrees" if runs["diverged"].mean() > 0.5 else "Contradicted"
    return "Inconclusive"


def outcomes(task, name, fixed, step_sizes=STEP_SIZES, steps=STEPS):
    """By step size. A rule with none has one outcome, and a rule with no theory has none."""
    listed = fastgtd.list_algorithms().set_index("name")["parameters"][name].split(", ")
    size = next((each for each in ("alpha", "beta") if each in listed), None)
    settings = {value: fixed | {size: value} for value in step_sizes} if size else {None: fixed}
    if "not affine" in fastgtd.analyze(task, name, **next(iter(settings.values()))).unavailable.get("lyapunov", ""):
        return {}
    runs = sweep(task, {"name": name, **fixed} | ({size: step_sizes} if size else {}), steps)
    return {
        value: outcome(task, name, setting, runs[runs[size] == value] if size else runs, steps)
        for value, setting in settings.items()
    }


def main():
    rows = []
    for case, (task, has_memory) in CASES.items():
        for name, rule in RULES.items():
            memory = [{key: value} for key, value in MEMORY.items() if key in rule.parameters]
            for fixed in memory[:1] if has_memory else [{}]:
                found = outcomes(task, name, fixed)
                print(case, name, found, flush=True)
                rows += [{"case": case, "rule": name, "outcome": each} for each in found.values()]
    table = pd.DataFrame(rows)
    counts = pd.crosstab(table["case"], table["outcome"]).reindex(index=list(CASES), columns=OUTCOMES, fill_value=0)
    counts.insert(0, "Rules", table.groupby("case")["rule"].nunique())
    fill("stability.md", {"verdicts": markdown(["Task", *counts.columns], counts.itertuples())})


if __name__ == "__main__":
    main()
