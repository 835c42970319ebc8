"""Jobs that are killed at their time limit, on filesystems with no locks."""

import errno
import fcntl

import pytest

import fastgtd
from fastgtd.engine.simulation import Simulation
from fastgtd.store.directory import Store
from fastgtd.store.unfinished import Unfinished
from fastgtd.sweep import runner
from tests.support import LAYOUTS, assert_same, spec

SWEEPS = {
    "one run": spec("baird", {"name": "tdc", "alpha": 0.005, "beta": 0.05, "lam": 0.3}, 50_000, 1, keep="curves"),
    "some diverge": spec("collision", {"name": "n_step_td", "alpha": [0.01, 2], "n": 3, "buffer": 50}, 50_000, 2),
    "eight policies": spec("rooms", {"name": "etd", "alpha": [0.01, 0.02, 0.03], "lam": 0.5}, 50_000, 1),
}


class Killed(Exception):
    pass


@pytest.fixture
def killed_midway(monkeypatch):
    """Runs a sweep until its state has been saved for the second time, and gives the step that it reached."""

    def run(sweep, out):
        add, saved = Store.add, []

        def add_then_die(store, result):
            add(store, result)
            saved.extend([result.progress.step] if isinstance(result, Unfinished) else [])
            if len(saved) == 2:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(runner, "SAVE_SECONDS", 0)
            patch.setattr(Store, "add", add_then_die)
            fastgtd.run(sweep, out, workers=1)
        return saved[1]

    return run


@pytest.fixture
def starts(monkeypatch):
    """The step from which each simulation is run."""
    found, finish = [], Simulation.finish
    monkeypatch.setattr(Simulation, "finish", lambda runs, *args: (found.append(runs.now), finish(runs, *args)))
    return found


@pytest.mark.parametrize("name", SWEEPS)
def test_a_run_goes_on_from_where_it_was_saved_even_in_another_layout(
    name, killed_midway, starts, force_layout, tmp_path
):
    whole = fastgtd.run(SWEEPS[name])
    step = killed_midway(SWEEPS[name], tmp_path)
    assert fastgtd.dry_run(SWEEPS[name], tmp_path).updates < fastgtd.dry_run(SWEEPS[name]).updates
    force_layout(LAYOUTS["thread"])
    starts.clear()
    resumed = fastgtd.run(SWEEPS[name], tmp_path, workers=1)
    assert starts[0] == step > 0
    assert_same(resumed.runs, whole.runs)
    assert_same(resumed.summary, whole.summary)
    assert not list(tmp_path.rglob("*.npz"))


def test_saved_state_that_is_damaged_or_of_another_engine_is_not_used(killed_midway, starts, tmp_path, monkeypatch):
    sweep, whole = SWEEPS["one run"], fastgtd.run(SWEEPS["one run"]).runs
    for name in ("damaged", "upgraded"):
        killed_midway(sweep, tmp_path / name)
    (path,) = (tmp_path / "damaged").rglob("*.npz")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    starts.clear()
    assert_same(fastgtd.run(sweep, tmp_path / "damaged").runs, whole)
    monkeypatch.setattr("fastgtd.sweep.computing.source_digest", lambda: "another")
    assert_same(fastgtd.run(sweep, tmp_path / "upgraded").runs, whole)
    assert starts == [0, 0]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_with_no_locks_a_killed_job_blocks_nobody_and_two_at_once_lose_nothing(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    sweep, add, rivals = spec("baird", {"name": ["td", "tdc"], "alpha": 0.01}), Store.add, []
    (tmp_path / ".work").mkdir()
    for left_behind in ("shard-1-of-1.lock", "directory.lock", "shard-1-of-1.half.tmp"):
        (tmp_path / ".work" / left_behind).write_text("4242\nanother-node")

    def add_after_a_rival(store, result):
        if not rivals:
            rivals.append(None)
            fastgtd.run(sweep, tmp_path)
        add(store, result)

    monkeypatch.setattr(Store, "add", add_after_a_rival)
    assert_same(fastgtd.run(sweep, tmp_path, workers=1).runs, fastgtd.run(sweep).runs)
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("over", ["alpha", "gamma", "steps"])
def test_a_frontier_resumes(over, tmp_path, monkeypatch, starts):
    axes = {"alpha": [0.001, 0.1], "gamma": [0.5, 0.99], "steps": [100, 3000]}
    task = {"name": "baird", "alpha": 0.05, "gamma": 0.99, "steps": 2000} | {over: axes[over]}
    sweep = spec(task, {"name": "td", "alpha": task.pop("alpha")}, 1, 40)
    whole, needed, add = fastgtd.frontier(sweep, over), len(starts), Store.add
    assert whole["crossings"].item() == 1

    def add_then_die(store, result):
        add(store, result)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Store, "add", add_then_die)
        fastgtd.frontier(sweep, over, out=tmp_path, workers=1)
    for most in (needed - 1, 0):
        starts.clear()
        assert fastgtd.frontier(sweep, over, out=tmp_path).equals(whole)
        assert len(starts) <= most
    assert len(fastgtd.load(tmp_path / "frontier").runs) == whole["n_runs"].item()


def test_tuning_many_tasks_writes_each_table_once(tmp_path, monkeypatch):
    written, results = [], Store.results
    monkeypatch.setattr(Store, "results", lambda store, *a, **k: (written.append(k), results(store, *a, **k))[1])
    task = {"name": "baird", "gamma": {"start": 0.1, "stop": 0.9, "num": 12}}
    assert len(fastgtd.tune(spec(task, {"name": "td", "alpha": [0.001, 0.01]}), tmp_path)) == 12
    assert written == [{"write": True}] * 2
