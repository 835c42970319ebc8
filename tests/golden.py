"""The sweeps whose rows are pinned in data/golden.parquet, as release 0.1.0 (87bc560) computed them.

To record more, run `python -m tests.golden` with that release installed.
"""

import numpy as np
import pandas as pd

import fastgtd
from fastgtd.algorithms import find_rule
from tests.support import DATA, EPISODIC

# The rules, modifiers and tasks of that release, with as many terms on as can be.
TRACED = (
    "etd etd_beta tree_backup vtrace_trace_only vtrace td tdc gtd2 tdc_textbook gtd2_textbook gtd2_saddle "
    "proximal_gtd2 tdrc htd expected_sarsa action_tree_backup gq gradient_tree_backup greedy_gq"
)
PLAIN = "gtd_2008 residual_gradient residual_gradient_double importance_aware_td autostep_td qrc"
RULES = {
    **{name: {"lam": 0.6} for name in TRACED.split()},
    **{name: {} for name in [*PLAIN.split(), "nonlinear_tdc", "nonlinear_gtd2"]},
    "abtd": {"zeta": 0.7},
    "target_td": {"tau": 0.3},
    "n_step_td": {"n": 3},
    "q_learning": {"lam": 0.6, "tau": 0.3},
    "double_q_learning": {"n": 3, "tau": 0.3},
    "wis_td": {"lam": 0.6},
    "wis_tdc": {"lam": 0.6, "beta": 0.04},
    "lstd": {"lam": 0.6},
}
SWEPT = {"wis_td": "u0", "wis_tdc": "u0", "lstd": "eps"}
MODIFIED = {
    "momentum": ("tdc", {"momentum": 0.7, "ridge": 0.1, "clip_ratio": 1.2, "lam": 0.5}),
    "adam": ("tdc", {"optimizer": "adam", "average_from": 0.3}),
    "adagrad": ("etd", {"optimizer": "adagrad", "radius": 1.5}),
    "schedules": ("gtd2", {"alpha_decay": 1.0, "beta_decay": 0.6, "decay_steps": 20.0, "eta": 4.0}),
    "period": ("target_td", {"period": 7.0, "ridge": 0.2, "target_radius": 1.2, "source_radius": 1.0}),
    "buffer": ("q_learning", {"n": 3, "period": 5.0, "buffer": 20}),
    "exploration": ("q_learning", {"lam": 0.5, "exploration": 0.3}),
    "expected": ("tdc", {"expected": True, "lam": 0.5}),
    "relu": ("double_q_learning", {"width": 20, "period": 10.0, "buffer": 30, "exploration": 0.2}),
    "tanh": ("nonlinear_tdc", {"width": 5, "activation": "tanh"}),
    "qrc_network": ("qrc", {"width": 8, "optimizer": "adam"}),
}
TASKS = (
    "a_presplit a_split baird boyan collision high_variance_rooms kolter random_mdp random_walk rooms two_state "
    "unlearnable"
)
SPARSE = {"name": "random_mdp", "states": 60, "n_features": 80, "active_features": 4, "instance": 0}
DENSE = {"name": "random_mdp", "states": 50, "n_features": 41, "feature_values": "normal", "instance": 0}


def _sweep(task, name, settings=3, seeds=(0, 1, 5), steps=300, largest=0.02, **parameters):
    values = (10 if name in SWEPT else largest) * np.linspace(1, 0.25, settings)
    algorithm = {"name": name, SWEPT.get(name, "alpha"): values.tolist(), **parameters}
    sweep = {"steps": steps, "seeds": list(seeds), "task": task, "algorithm": algorithm, "keep": ["weights"]}
    # That release's default mean was rough on these.
    return sweep | ({"measure_every": 1} if "width" in parameters or task in (SPARSE, DENSE) else {})


def _sweeps():
    for name, parameters in RULES.items():
        yield f"rule/{name}", _sweep(EPISODIC, name, **parameters)
        task = "baird_control" if find_rule(name).learns != "state_values" else "baird"
        yield (
            f"defaults/{name}",
            _sweep(task, name, 2, [3], largest=0.005, **{"beta": 0.04} if name == "wis_tdc" else {}),
        )
    for label, (name, parameters) in MODIFIED.items():
        yield f"modifier/{label}", _sweep(EPISODIC, name, **parameters)
    for task in TASKS.split():
        yield f"task/{task}", _sweep(task, "tdc", lam=0.5)
    yield "task/baird_control", _sweep("baird_control", "gq", lam=0.5)
    yield "task/spiral", _sweep("spiral", "nonlinear_gtd2", largest=1e-6)
    for label, task in (("sparse", SPARSE), ("dense", DENSE)):
        for name, parameters in (("tdc", {}), ("td", {"lam": 0.5}), ("lstd", {}), ("td", {"optimizer": "adagrad"})):
            yield f"{label}/{name}{''.join(parameters)}", _sweep(task, name, **parameters)
    # Long enough for each to be given a layout of its own. Some of these runs diverge.
    for task in ("baird", "collision"):
        for settings, seeds, steps in ((40, 2, 200_000), (3, 12, 200_000), (1, 40, 200_000), (1, 1, 3_000_000)):
            sweep = _sweep(task, "tdc", settings, range(seeds), steps, largest=0.031, beta=0.05)
            yield f"shape/{task}/{settings}x{seeds}", sweep
    yield "stability", _sweep("baird", "tdc", beta=0.05) | {"keep": ["stability"], "errors": ["rmsve", "rmsbe"]}


SWEEPS = dict(_sweeps())


def rows(sweep):
    runs = fastgtd.run(sweep).runs
    return runs[runs.columns[runs.columns.get_loc("seed") :]]


if __name__ == "__main__":
    table = pd.concat(rows(sweep).assign(sweep=name) for name, sweep in SWEEPS.items())
    table.to_parquet(DATA / "golden.parquet", index=False, compression="zstd")
