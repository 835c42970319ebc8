"""The parameters in the timings table."""

import shutil

import fastgtd
from tests.support import DATA, spec


def test_a_row_has_what_its_runs_share():
    task = {"name": "baird", "gamma": [0.5, 0.9], "initial_weights": [1.0] * 8}
    rules = [{"name": "td", "alpha": [0.001, 0.002], "lam": [0, 0.9]}, {"name": "tdc", "alpha": 0.001, "beta": 0.01}]
    rows = fastgtd.run(spec(task, rules)).arrow("timings").to_pylist()
    shared = {tuple(row[name] for name in ("algorithm", "gamma", "lam", "alpha", "beta", "steps")) for row in rows}
    assert shared == {
        *(("td", gamma, lam, None, None, 200) for gamma in (0.5, 0.9) for lam in (0, 0.9)),
        *(("tdc", gamma, 0, 0.001, 0.01, 200) for gamma in (0.5, 0.9)),
    }
    assert all(row["initial_weights"] == [1.0] * 8 for row in rows)


def test_a_parameter_gives_way_to_a_column_of_the_same_name(tmp_path):
    def task(runs=7, parameter_runs=8, device="desk"):
        return fastgtd.make_task("baird")

    fastgtd.run(spec(task, {"name": "td", "alpha": [0.001, 0.002]}), tmp_path)
    results = fastgtd.load(tmp_path)
    names = ["runs", "parameter_runs", "parameter_parameter_runs", "device", "parameter_device"]
    assert results.timings[names].to_numpy().tolist() == [[6, 8, 7, "cpu", "desk"]]
    assert set(results.runs["runs"]) == {7}


def test_parts_of_format_1_give_their_parameters(tmp_path):
    copy = shutil.copytree(DATA / "format_1", tmp_path / "copy", ignore=shutil.ignore_patterns("timings.parquet"))
    results = fastgtd.load(copy)
    assert set(results.parameters) < set(results.timings)
    assert set(results.timings["steps"]) == set(results.summary["steps"])
