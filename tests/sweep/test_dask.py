"""A real cluster of processes on loopback."""

import os
import signal
from dataclasses import replace

import pytest
from distributed import Client, LocalCluster

import fastgtd
from fastgtd.devices.cpu import Cpu
from fastgtd.store.directory import Store
from fastgtd.store.unfinished import Unfinished
from fastgtd.sweep import runner
from tests.support import assert_same, cli, spec

USER_CODE = """
import fastgtd
from their_helper import size

def their_td(step, state):
    return size() * step.rho * step.td_error(state.w) * step.x

def their_task(seed):
    return fastgtd.make_task("baird", initial_weights=[size() + seed] * 8)
"""


def test_users_code_travels_and_a_killed_worker_changes_no_row(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(USER_CODE)
    (tmp_path / "their_helper.py").write_text("def size():\n    return 0.5\n")
    sweep = spec(
        [f"{tmp_path}/theirs.py:their_task", "collision", "baird"],
        {"name": f"{tmp_path}/theirs.py:their_td", "alpha": 0.001},
        2000,
        48,
    )
    monkeypatch.setattr(Cpu, "limits", replace(Cpu.limits, most_runs=4))
    local, killed, add = fastgtd.run(sweep), [], Store.add
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        workers = list(client.run(os.getpid).values())

        def add_then_kill(store, part):
            add(store, part)
            if not killed:
                killed.append(workers[0])
                os.kill(workers[0], signal.SIGKILL)

        monkeypatch.setattr(Store, "add", add_then_kill)
        assert_same(fastgtd.run(sweep, tmp_path / "out", client=client).runs, local.runs)
        assert killed[0] not in client.run(os.getpid, on_error="ignore").values()

        monkeypatch.setattr(Store, "add", lambda store, result: (saved.append(type(result)), add(store, result)))
        monkeypatch.setattr(runner, "SAVE_SECONDS", 0)
        long_run, saved = spec("baird", {"name": "tdc", "alpha": 0.005}, 3000, 1), []
        assert_same(fastgtd.run(long_run, tmp_path / "long", client=client).runs, fastgtd.run(long_run).runs)
        assert saved[0] is Unfinished

        (tmp_path / "small.toml").write_text(
            'steps = 50\nseeds = 4\ntask = "baird"\nalgorithm = {name = "td", alpha = 0.1}'
        )
        done = cli("run", "small.toml", "--scheduler", cluster.scheduler_address, cwd=tmp_path)
        assert "Computed 4 runs" in done.stdout

        client.run(exec, "import fastgtd.digests; fastgtd.digests.source_digest = lambda: 'another version'")
        with pytest.raises(fastgtd.InputError, match=r"worker at tcp://127\S+ has another version"):
            fastgtd.run(sweep, tmp_path / "refused", client=client)
        assert fastgtd.load(tmp_path / "refused").runs.empty


@pytest.mark.thorough
def test_a_cluster_serves_as_a_client_does():
    sweep = spec("baird", {"name": "tdc", "alpha": [0.005, 0.1]}, 300, 2)
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        assert_same(fastgtd.run(sweep, client=cluster).runs, fastgtd.run(sweep).runs)
        assert fastgtd.tune(sweep, scheduler=cluster).equals(fastgtd.tune(sweep))
        assert fastgtd.frontier(sweep, client=cluster).equals(fastgtd.frontier(sweep))
    for closed in (cluster, client):
        with pytest.raises(fastgtd.InputError, match="is closed"):
            fastgtd.run(sweep, client=closed)


@pytest.mark.parametrize("command", [fastgtd.run, fastgtd.tune, fastgtd.frontier])
@pytest.mark.parametrize("junk", [4, LocalCluster, Client])
def test_what_is_no_cluster_is_refused(command, junk):
    with pytest.raises(fastgtd.InputError, match="take a Dask client"):
        command(spec("baird", {"name": "td", "alpha": [0.1, 0.2]}), client=junk)


def test_a_bad_address_is_named():
    with pytest.raises(fastgtd.InputError, match="No Dask scheduler answers"):
        fastgtd.run(spec("baird", {"name": "td", "alpha": 0.1}), scheduler="nonsense://127.0.0.1:1")
