"""`fastgtd bench` and `fastgtd.benchmark`. The samples really run, and the times are made up."""

import pickle
import pkgutil
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import fastgtd
from fastgtd.benchmarking import machine, timing
from fastgtd.benchmarking.process import ENDED, Failure, Process
from fastgtd.cli import app
from tests.support import cli, spec

SWEEP = 'steps = 200\nseeds = 3\ntask = "baird"\nalgorithm = {name = "td", alpha = [0.001, 0.002], lam = [0, 0.9]}\n'
TD = spec("baird", {"name": "td", "alpha": [0.001, 0.002]})


@pytest.fixture(autouse=True)
def slowdowns(tmp_path, monkeypatch):
    """Append to it how slow λ = 0.9 is in each of the next processes."""
    factors = []

    class InThisProcess(nullcontext):
        def __enter__(self):
            self.factor = factors.pop(0) if factors else 1.0
            return self

        def call(self, function, *arguments):
            if function.endswith("load"):
                self.sample = arguments[0].groups[0]
                return pkgutil.resolve_name(function)(*pickle.loads(pickle.dumps(arguments)))
            seconds = 1e-6 * self.sample.schedule.steps * (self.factor if self.sample.values()["lam"][0] else 1)
            is_round = function.endswith("round")
            return {"seconds": seconds, "yardstick_seconds": 0.02, "repeats": 1} if is_round else seconds

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "Process", InThisProcess)
    Path("sweep.toml").write_text(SWEEP)
    return factors


def bench(*options):
    done = CliRunner().invoke(app, ["bench", "sweep.toml", *options], catch_exceptions=False)
    return done.exit_code, done.stdout


def test_a_lasting_slowdown_is_named_and_never_replaces_its_baseline(slowdowns):
    assert bench("--out", "a.parquet")[0] == 0
    table, saved = pd.read_parquet("a.parquet"), Path("a.parquet").read_bytes()
    assert table.groupby(["benchmark", "process"]).size().tolist() == [5] * 6
    assert table[["updates", "share", "workers"]].drop_duplicates().to_numpy().tolist() == [[1200, 1, 1]]

    slowdowns += [1.2] * 3
    status, text = bench("--against", "a.parquet", "--out", "./a.parquet")
    assert (status, Path("a.parquet").read_bytes()) == (1, saved)
    assert "Slower: baird/td lam=0.9\n" in text and "left as it was" in text

    slowdowns += [1.2, 1.2, 1.0]
    assert bench("--against", "a.parquet", "--out", "a.parquet")[0] == 0
    assert set(pd.read_parquet("a.parquet")["verdict"]) == {"ok"}
    assert sorted(path.name for path in Path().iterdir()) == ["a.parquet", "sweep.toml"]


def test_missing_new_and_different_work_and_the_baselines_sample():
    def sweep(**rules):
        return spec("baird", [{"name": "td", "label": name, "alpha": each} for name, each in rules.items()], 1000)

    before = fastgtd.benchmark(sweep(same=0.001, gone=0.001, other=0.001, diverging=0.001), seconds=1e-4)
    before.loc[before["benchmark"] == "baird/diverging", "updates"] //= 2
    after = fastgtd.benchmark(
        sweep(same=0.001, other=0.002, diverging=0.001, added=0.001), "b.parquet", against=before
    ).groupby("algorithm")
    verdicts = {"same": "ok", "gone": "MISSING", "other": "CHANGED", "diverging": "CHANGED", "added": "new"}
    assert after["verdict"].first().to_dict() == verdicts
    assert after["steps"].first()["same"] == before["steps"][0] < after["steps"].first()["added"] == 1000
    # As a baseline, that table does not ask for what was already missing.
    again = fastgtd.benchmark(sweep(same=0.001), against="b.parquet")
    assert set(again["algorithm"]) == verdicts.keys() - {"gone"}


def test_bad_input_is_refused_before_anything_is_timed_or_overwritten(monkeypatch):
    table = fastgtd.benchmark(TD)
    fastgtd.run(TD, "results")
    files = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    monkeypatch.setattr(timing, "Process", None)
    for options, message in [
        ({"out": "sweep.toml"}, "would be overwritten"),
        ({"out": "results/timings.parquet"}, "would be overwritten"),
        ({"out": "results"}, "is a directory"),
        ({"out": "sweep.toml/a.parquet"}, "Cannot write"),
        ({"against": "absent.parquet"}, "Make the baseline first"),
        ({"against": "results/timings.parquet"}, "not a table of benchmarks"),
        ({"against": table.assign(processor="Z80")}, "another processor, Z80"),
        ({"against": table.assign(workers=2)}, "workers = 2, not 1"),
        ({"against": table.assign(seconds=0.0)}, "too few usable times"),
        ({"against": table.head(1)}, "too few usable times"),
        ({"against": pd.concat([table, table.assign(steps=5)])}, "mixes different samples"),
        ({"workers": 0}, "1 or more"),
        ({"workers": 10**6}, "a core of its own"),
        ({"seconds": float("nan")}, "above 0"),
    ]:
        with pytest.raises(fastgtd.InputError, match=message):
            fastgtd.benchmark(TD, **options)
    assert files == {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}


def test_a_short_job_is_repeated_to_fill_its_round(monkeypatch):
    monkeypatch.setattr(machine, "yardstick", lambda: 1.0)
    monkeypatch.setattr(machine, "seconds", lambda job: 0.03)
    assert machine.timed_round(None, 1, 0.1) == {"seconds": pytest.approx(0.03), "yardstick_seconds": 1, "repeats": 4}


def test_a_process_survives_printing_and_errors_and_its_end_is_reported():
    with Process() as process:
        assert process.call("builtins:print", "not an answer") is None
        with pytest.raises(Failure, match="invalid literal") as raised:
            process.call("builtins:int", "x")
        assert (raised.value.kind, process.call("builtins:int", "3")) == ("ValueError", 3)
        with pytest.raises(Failure, match="status 7") as raised:
            process.call("os:_exit", 7)
        assert raised.value.kind == ENDED


@pytest.mark.thorough
def test_the_real_command_times_a_users_rule():
    Path("rules.py").write_text("def mine(step, state):\n    return step.rho * step.td_error(state.w) * step.x\n")
    Path("sweep.toml").write_text(SWEEP.replace('"td"', '"rules.py:mine"').replace(", lam = [0, 0.9]", ""))
    fastgtd.benchmark(TD, "a.parquet")
    done = cli("bench", "sweep.toml", "--against", "a.parquet", "--out", "b.parquet", "--seconds", 0.01)
    assert (done.returncode, "Missing: baird/td" in done.stdout) == (1, True), done.stderr
    rounds = pd.read_parquet("b.parquet").query("benchmark == 'baird/mine'")
    assert set(rounds["process"]) == {1, 2, 3} and (rounds["seconds"] * rounds["repeats"] >= 0.00999).all()
