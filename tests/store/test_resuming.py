"""Resuming, extending, shards and faults: no finished work is lost, and no number changes."""

import errno
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastgtd
from fastgtd.store.parts import Part
from fastgtd.store.seeds import edges_of, missing_runs
from tests.support import assert_same, cli, command, spec

TDC = {"name": "tdc", "alpha": [0.002, 0.005, 0.05], "beta": 0.05}
SWEEP = spec("baird", TDC, 500, 8)


def as_toml(folder, steps, seeds):
    path = folder / "sweep.toml"
    algorithm = f'{{name = "tdc", alpha = {TDC["alpha"]}, beta = 0.05}}'
    path.write_text(f'steps = {steps}\nseeds = {seeds}\ntask = "baird"\nalgorithm = {algorithm}\n')
    return path


def wait_for(condition):
    for _ in range(20_000):
        if condition():
            return
        time.sleep(0.005)
    raise TimeoutError


@pytest.fixture
def started():
    processes = []

    def start(*arguments):
        processes.append(
            subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_only_what_is_missing_is_computed(tmp_path):
    wider = SWEEP | {"algorithm": TDC | {"alpha": [0.001, *TDC["alpha"]]}}
    more = wider | {"seeds": 10, "algorithm": [wider["algorithm"], {"name": "td", "alpha": 0.01}]}
    sweeps = [SWEEP | {"seeds": [1, 6]}, SWEEP, SWEEP, wider, more]
    results = [fastgtd.run(each, tmp_path) for each in sweeps]
    assert [each.computed for each in results] == [6, 18, 0, 8, 18]
    for sweep, result in zip(sweeps, results):
        assert_same(result.runs, fastgtd.run(sweep).runs)


def test_a_second_run_prints_the_summary_and_touches_no_table(tmp_path):
    arguments = "run", as_toml(tmp_path, 500, 8)
    first = cli(*arguments, cwd=tmp_path)
    tables = {path: path.stat().st_mtime_ns for path in (tmp_path / "results/sweep").rglob("*.parquet")}
    second = cli(*arguments, cwd=tmp_path)
    assert "already finished" in second.stdout
    assert first.stdout.partition("Computed")[0] == second.stdout.partition("The sweep was")[0]
    assert len(tables) > 4
    assert tables == {path: path.stat().st_mtime_ns for path in tables}


@pytest.mark.parametrize("edit", [{"steps": 600}, {"threshold": 10}, {"task": fastgtd.make_task("baird", gamma=0.5)}])
def test_rows_of_an_edited_sweep_are_set_aside_and_come_back(edit, tmp_path):
    before = SWEEP | {"task": fastgtd.make_task("baird")}
    old = fastgtd.run(before, tmp_path)
    new = fastgtd.run(before | edit | {"algorithm": TDC | {"alpha": 0.005}}, tmp_path)
    assert (len(new.runs), new.superseded_runs) == (8, 24)
    assert_same(fastgtd.load(tmp_path, superseded=True).runs, old.runs)
    again = fastgtd.run(before, tmp_path)
    assert again.computed == 0
    assert_same(again.runs, old.runs)


@pytest.mark.parametrize("change", [{"checkpoints": 5}, {"keep": ["weights"]}, {"errors": ["rmsbe"]}])
def test_other_recording_is_refused_and_never_mixed(change, tmp_path):
    fastgtd.run(SWEEP, tmp_path)
    with pytest.raises(fastgtd.InputError, match=f"Set `{next(iter(change))}` back"):
        fastgtd.run(SWEEP | change, tmp_path)
    assert len(fastgtd.load(tmp_path).runs) == 24


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sets(st.integers(0, 30), min_size=1), st.integers(1, 12))
def test_shards_cover_every_run_once_and_evenly(sizes, seeds, count):
    groups, seeds = ([[f"{g}.{s}" for s in range(size)] for g, size in enumerate(sizes)], np.array(sorted(seeds)))
    shares = [
        [
            (groups[g][s], seed)
            for g, settings, wanted in missing_runs(groups, seeds, {}, (shard, count))
            for s in settings
            for seed in wanted
        ]
        for shard in range(count)
    ]
    everything = [(each, seed) for group in groups for each in group for seed in seeds]
    assert sorted(run for share in shares for run in share) == sorted(everything)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert not list(missing_runs(groups[:1], seeds, dict.fromkeys(groups[0], edges_of(seeds))))


def test_shards_merge_from_several_directories_and_status_says_what_is_missing(tmp_path):
    for shard in (0, 1, 2):
        fastgtd.run(SWEEP, tmp_path / str(shard), shard=f"{shard}/3")
    fastgtd.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "all")
    assert fastgtd.status(tmp_path / "all").iloc[0].tolist() == ["baird", "tdc", 24, 16, 8, [2]]
    assert "complete" in cli("merge", tmp_path / "1", tmp_path / "2", "--out", tmp_path / "all").stdout
    assert_same(fastgtd.load(tmp_path / "all").runs, fastgtd.run(SWEEP).runs)
    fastgtd.run(SWEEP | {"steps": 9}, tmp_path / "other")
    with pytest.raises(fastgtd.InputError, match="differs from the others in the task baird"):
        fastgtd.merge([tmp_path / "other"], tmp_path / "all")


def test_overlapping_parts_lose_and_double_no_run(tmp_path):
    sweep = SWEEP | {"keep": ["weights"], "algorithm": TDC | {"alpha": [0.005, 0.045, 0.06]}, "steps": 2000}
    for name, seeds in (("a", range(5)), ("b", range(3, 7)), ("c", [0, 6, 7])):
        fastgtd.run(sweep | {"seeds": seeds}, tmp_path / name)
    shown = cli("merge", tmp_path / "b", tmp_path / "c", "--out", tmp_path / "a").stdout
    assert "complete" in shown
    assert "leave out 9 runs" in shown
    merged, whole = fastgtd.load(tmp_path / "a"), fastgtd.run(sweep)
    assert_same(merged.runs, whole.runs)
    assert_same(merged.summary, whole.summary)
    assert whole.curves["divergence_rate"].nunique() > 2
    assert merged.curves["divergence_rate"].equals(whole.curves["divergence_rate"])
    assert np.isinf(merged.curves["rmsve_mean"]).equals(np.isinf(whole.curves["rmsve_mean"]))
    finished = fastgtd.run(sweep, tmp_path / "a")
    assert_same(finished.runs, whole.runs)
    pd.testing.assert_frame_equal(finished.curves, whole.curves)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def corrupt(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 4 + 8] = bytes(range(8))
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [truncate, corrupt, os.remove])
@pytest.mark.parametrize("with_table", [False, True])
def test_a_damaged_part_is_computed_again(damage, with_table, tmp_path):
    fastgtd.run(SWEEP, tmp_path, shard="1/2")
    whole = fastgtd.run(SWEEP, tmp_path).runs
    damage(min((tmp_path / "parts").iterdir()))
    if with_table:
        truncate(tmp_path / "runs.parquet")
    assert len(fastgtd.load(tmp_path).runs) in (12, 24)
    assert_same(fastgtd.run(SWEEP, tmp_path).runs, whole)
    shutil.rmtree(tmp_path / "parts")
    assert_same(fastgtd.load(tmp_path).runs, whole)


def test_a_full_disk_loses_nothing_that_was_finished(tmp_path, monkeypatch):
    fastgtd.run(SWEEP, tmp_path, shard="1/2")

    def fill(part, file):
        file.write(b"PAR1 half a file")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(fastgtd.InputError, match="No space left"):
        patch.setattr(Part, "write", fill)
        fastgtd.run(SWEEP, tmp_path)
    assert len(fastgtd.load(tmp_path).runs) == 12
    assert not list(tmp_path.rglob("*.tmp"))
    assert_same(fastgtd.run(SWEEP, tmp_path).runs, fastgtd.run(SWEEP).runs)


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_ends_an_endless_run_and_a_second_process_is_refused_meanwhile(how, code, tmp_path, started):
    path, out = as_toml(tmp_path, 10**12, 1), tmp_path / "out"
    process = started("run", path, "--out", out)
    wait_for((out / "manifest.json").exists)
    with pytest.raises(fastgtd.InputError, match="Another process"):
        fastgtd.run(path, out)
    time.sleep(0.7)
    process.send_signal(how)
    assert process.wait(60) == code
    assert "Traceback" not in process.stderr.read()
    assert fastgtd.load(out).runs.empty
    assert fastgtd.status(out)["missing"].sum() == 3


def test_two_shards_are_read_killed_resumed_and_extended(tmp_path, started):
    steps, out = 4_000_000, tmp_path / "out"
    path = as_toml(tmp_path, steps, 8)
    first, second = (started("run", path, "--out", out, "--shard", f"{i}/2", "--workers", 1) for i in (1, 2))
    wait_for(lambda: any(out.glob("parts/*")))
    second.kill()
    assert 0 < len(fastgtd.load(out).runs) <= 24
    assert first.wait() == 0
    second.wait()
    fastgtd.run(path, out, shard="2/2")
    extended = fastgtd.run(spec("baird", TDC | {"alpha": [0.5, *TDC["alpha"]]}, steps, 8), out)
    assert (extended.computed, len(extended.runs.drop_duplicates(["config_id", "seed"]))) == (8, 32)
    assert_same(extended.runs[:24], fastgtd.run(path).runs)


KILLED = """
import os, signal, sys, time
import numpy as np
import fastgtd
from dataclasses import replace
from fastgtd.devices.cpu import Cpu

# Many small parts, so that most of the time goes to writing. Each child is forked with the kernel loaded.
Cpu.limits = replace(Cpu.limits, most_runs=6)
sweep, folder = sys.argv[1:]
for attempt in ("cold", "warm"):
    began = time.perf_counter()
    fastgtd.run(sweep, f"{folder}/{attempt}")
seconds = time.perf_counter() - began
for number, share in enumerate(np.random.default_rng(0).random(24)):
    if not (child := os.fork()):
        fastgtd.run(sweep, f"{folder}/killed{number}")
        time.sleep(60)
    while not os.path.exists(f"{folder}/killed{number}/manifest.json"):
        time.sleep(0.001)
    time.sleep(share * seconds * 1.2)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kill_9_at_any_moment(tmp_path):
    path = as_toml(tmp_path, 500, 24)
    subprocess.run([command()[0], "-c", KILLED, path, tmp_path], check=True, timeout=200)
    whole, kept = fastgtd.load(tmp_path / "warm").runs, set()
    for number in range(24):
        out = tmp_path / f"killed{number}"
        found = len(fastgtd.load(out).runs)
        finished = fastgtd.run(path, out)
        assert found + finished.computed == 72
        assert_same(finished.runs, whole)
        assert not list(out.rglob("*.tmp"))
        kept.add(found)
    assert len(kept) > 2


def test_a_dry_run_counts_what_is_left_and_writes_nothing(tmp_path):
    assert "24 runs, 24 of them" in cli("run", as_toml(tmp_path, 500, 8), "--dry-run", cwd=tmp_path).stdout
    assert not (tmp_path / "results").exists()
    fastgtd.run(SWEEP, tmp_path / "out", shard="1/3")
    estimate = fastgtd.dry_run(SWEEP, tmp_path / "out")
    assert (estimate.settings, estimate.runs, estimate.missing_runs, estimate.updates) == (3, 24, 16, 8000)


THEIRS = """
import numpy as np, fastgtd
BIG, GAIN = {}, {}

def task(seed, gamma=0.5):
    return fastgtd.Task("mine", np.full((3, 2, 3), 1 / 3), BIG if seed == 3 else 1, gamma)

def rule(step, state):  # {}
    return GAIN * step.td_error(state.w) * step.x
"""


def test_an_edit_retires_every_row_that_it_could_change_and_a_comment_none(tmp_path):
    def run(big, gain, comment, tasks):
        (tmp_path / "theirs.py").write_text(THEIRS.format(big, gain, comment))
        return fastgtd.run(spec(tasks, {"name": f"{tmp_path}/theirs.py:rule", "alpha": 0.1}, 50, 4), tmp_path / "out")

    mine = {"name": f"{tmp_path}/theirs.py:task", "gamma": [0.5, 0.9]}
    assert len(run(5, 1, "", [mine, "boyan"]).runs) == 12
    assert run(5, 1, "a note", [mine, "boyan"]).computed == 0
    richer = run(500, 1, "", mine | {"gamma": 0.5}).runs
    assert richer["task"].tolist() == ["task"] * 4 + ["boyan"] * 4
    assert richer["peak_value"][3] > 100
    assert len(run(500, 2, "", mine | {"gamma": 0.5}).runs) == 4
