"""Which rows are current: identity follows what changes the numbers, and nothing else."""

import sys
from pathlib import Path

import numpy as np
import pytest

import fastgtd
from fastgtd.learning import configure, trace
from fastgtd.store import revisions
from tests.support import assert_same, spec

TASK = """import numpy as np, fastgtd
{head}
def task({arguments}):
    return fastgtd.Task("t", np.full((2, 1, 2), 0.5), {reward}, 0.9)
"""
RULE = """import numpy as np
{head}
def rule(step, state, lam=0.5, n: int = 1):
    {first}
    return {gain} * lam * step.rho * step.td_error(state.w) * step.x
"""
TD = {"name": "td", "alpha": 0.1}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_task(arguments, reward, head=""):
    Path("task.py").write_text(TASK.format(head=head, arguments=arguments, reward=reward))


def write_rule(gain="1", head="", first="", file="rule.py"):
    Path(file).write_text(RULE.format(head=head, first=first, gain=gain))


def run(task="random_walk", algorithm=TD, seeds=4, out="out", **more):
    return fastgtd.run(spec(task, algorithm, 100, seeds, **more), out)


def test_ids_are_pinned():
    """They are stored, so a change to any of these would recompute and double users' rows."""
    write_rule("(np.clip(step.reward, -1, 1) if n > 1 or step.t % 2 else np.max([step.gamma, step.x[0]]))")
    write_task("seed, scale=2", "scale * seed + 1")
    algorithms = [{"name": "tdc", "alpha": 0.1, "eta": 3, "momentum": 0.5}, {"name": "rule.py:rule", "alpha": 0.5}]
    assert run(["two_state", "task.py:task"], algorithms, 1, None).summary["config_id"].tolist() == [
        "655e4da991d2e38c",
        "0022b2fc4998ddc0",
        "1f91ddad3adec8c5",
        "58e0c6221ff0fedd",
    ]


def test_tuning_the_compiler_retires_nothing(monkeypatch):
    write_rule()
    algorithms = [TD, {"name": "rule.py:rule", "alpha": 0.1}]
    run("baird", algorithms)
    monkeypatch.setattr(trace.Trace, "_idle", lambda *_: None)
    configure._program.cache_clear()
    assert run("baird", algorithms).computed == 0
    configure._program.cache_clear()


@pytest.mark.parametrize(
    ("table", "affects", "computed"),
    [
        ("OF_RULES", lambda rule, switches: rule.name == "tdc" and switches.get("lam") == 0, 8),
        ("OF_TASKS", lambda task: task.n_states == 7, 16),
    ],
)
def test_a_revision_retires_only_the_rows_that_it_affects(table, affects, computed, monkeypatch):
    tasks, algorithms = ["baird", "boyan"], {"name": ["td", "tdc"], "alpha": 0.01, "lam": [0, 0.5]}
    run(tasks, algorithms)
    monkeypatch.setitem(getattr(revisions, table), "a fix", affects)
    again = run(tasks, algorithms)
    assert (again.computed, again.superseded_runs, len(again.runs)) == (computed, computed, 32)
    monkeypatch.setattr(revisions, "OF_EVERYTHING", ["another sampler"])
    assert len(run("baird", TD).runs) == 4


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("td", {"optimizer": "adam"}, {"optimizer": "adam", "adam_beta1": 0.9}),
        ("td", {"alpha_decay": 0.5}, {"alpha_decay": 0.5, "decay_steps": 1000}),
        ("td", {}, {"lambda": 0, "expected": False, "buffer": 0, "radius": np.inf}),
        ("tdc", {"beta": 0.3}, {"eta": 3}),
        ("tdc", {"beta": 0.1}, {}),
    ],
)
def test_one_setting_has_one_id_and_one_result_however_it_is_spelt(name, first, second):
    first, second = ({"name": name, "alpha": 0.1, **each} for each in (first, second))
    assert len(run(algorithm=[first, second], out=None).summary) == 1
    assert run(algorithm=first).runs["mean_rmsve"].equals(run(algorithm=second, out=None).runs["mean_rmsve"])
    assert run(algorithm=second).computed == 0


def test_a_tasks_whole_numbers_and_its_functions_are_the_same_in_every_process():
    write_task("scale=1.0, shape=lambda r: r", "shape(scale)")
    assert run({"name": "task.py:task", "scale": 2}).computed == 4
    assert run({"name": "task.py:task", "scale": 2.0}).computed == 0
    assert len(run({"name": "task.py:task", "shape": [lambda r: 2 * r, lambda r: 3 * r]}).summary) == 3


def test_comments_docstrings_names_unused_code_and_a_moved_file_change_nothing():
    write_rule()
    run(algorithm={"name": "rule.py:rule", "alpha": 0.1})
    Path("elsewhere").mkdir()
    write_rule("ONE", "ONE = 1  # a note", '"""Said."""; unused = np.exp(step.x)', "elsewhere/other.py")
    assert run(algorithm={"name": "elsewhere/other.py:rule", "alpha": 0.1}).computed == 0


def test_an_edit_retires_rows_at_values_that_are_not_run_again_but_only_those_that_it_changes():
    rule = {"name": "rule.py:rule", "alpha": 0.1}
    write_rule("(1, 1, 1)[n - 1]")
    run(algorithm=rule | {"n": [1, 2, 3]})
    write_rule("(1, 2, 1)[n - 1]")
    again = run(algorithm=rule)
    assert (again.computed, set(again.runs["n"])) == (0, {1, 3})


def test_a_rule_that_differs_only_on_a_network_has_another_id():
    def rule(value):
        return fastgtd.rule(nonlinear=True)(lambda step, state: (step.reward - value(step, state.w)) * step.x)

    values = (lambda step, w: step.value(w), lambda step, w: w @ step.x)
    ids = {run(algorithm={"name": rule(each), "alpha": 0.1, "width": 2}).runs["config_id"][0] for each in values}
    assert len(ids) == 2


@pytest.mark.parametrize("through", ["a data file", "a class attribute"])
def test_an_edit_that_only_later_seeds_see(through):
    def edit(rewards):
        np.save("k.npy", rewards)
        reward = 'np.load("k.npy")[seed]' if through == "a data file" else "C.K[seed]"
        write_task("seed", reward, f"class C: K = {rewards}" * (through != "a data file"))

    for number, rewards in enumerate(([1, 1, 1, 1], [1, 1, 5, 5], [1, 1, 5, 7])):
        edit(rewards)
        assert_same(run("task.py:task").runs, run("task.py:task", out=None).runs)
        assert len(fastgtd.load("out", superseded=True).runs) == 4 * number
    edit([1, 1, 1, 1])
    assert run("task.py:task").computed == 0
    # Stored seeds are examined even when the sweep no longer lists them.
    edit([1, 1, 9, 1, 1])
    assert run("task.py:task", seeds=[4]).runs["seed"].tolist() == [4]


def test_rows_from_old_data_never_stand_beside_rows_from_new():
    write_task("m=1.0", 'm * float(np.load("k.npy"))')
    for data, m, shown in ((1.0, [1.0, 3.0], {1, 3}), (2.0, 1.0, {1}), (1.0, 1.0, {1, 3})):
        np.save("k.npy", data)
        assert set(run({"name": "task.py:task", "m": m}).runs["m"]) == shown


def test_a_function_that_ignores_its_seed_is_run_again_each_time_and_never_mixed():
    write_task("seed", "np.random.default_rng().random()")
    assert [(each.computed, len(each.runs)) for each in (run("task.py:task") for _ in range(2))] == [(4, 4)] * 2


@pytest.mark.parametrize(
    ("file", "line"),
    [("mine.py", "import mine as m"), ("lib/h.py", "from lib import h as m"), ("far/away.py", "import away as m")],
)
@pytest.mark.parametrize("place", ["head", "first"])
def test_an_edit_to_a_helper_that_a_notebook_has_imported(file, line, place, monkeypatch):
    Path(file).parent.mkdir(exist_ok=True)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend("far" if "far" in file else ".")
    Path(file).write_text("K = 1.5")
    write_rule("m.K", **{place: line})
    notebook, before = {}, set(sys.modules)
    exec(line, notebook)
    first = run(algorithm={"name": "rule.py:rule", "alpha": 0.1}).runs
    # The same size within the same second, which Python's own bytecode check cannot see.
    Path(file).write_text("K = 0.5")
    second = run(algorithm={"name": "rule.py:rule", "alpha": 0.1}).runs
    assert (first["final_rmsve"] != second["final_rmsve"]).all()
    assert sys.modules[notebook["m"].__name__] is notebook["m"]
    for name in {"mine", "lib", "lib.h", "away"} - before:
        sys.modules.pop(name, None)


def test_a_task_may_import_and_unpickle_as_it_is_made(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("kinds.py").write_text("class Prize:\n    size = 3")
    head = (
        "def prize():\n    import kinds, pickle\n    return kinds.Prize.size + pickle.loads(b'ckinds\\nPrize\\n.').size"
    )
    write_task("", "prize()", head)
    assert fastgtd.geometry("task.py:task").true_values == pytest.approx([60, 60])
    del sys.modules["kinds"]


def test_an_edit_is_remembered_without_the_manifest_and_seen_by_a_merge_across_tasks():
    algorithm = {"name": "rule.py:rule", "alpha": 0.1}
    write_rule()
    run(["baird", "boyan"], algorithm, out="both")
    run("boyan", algorithm, out="old")
    write_rule("2")
    run("baird", algorithm, out="both")
    run("baird", algorithm, out="new")
    Path("both/manifest.json").unlink()
    assert set(fastgtd.load("both").runs["task"]) == {"baird"}
    with pytest.raises(fastgtd.InputError, match="differs from the others in the algorithm rule"):
        fastgtd.merge(["old", "new"], "merged")


def test_merging_refuses_other_draws_and_another_rule():
    write_rule()
    write_task("seed", "1 + seed")
    run("task.py:task", {"name": "rule.py:rule", "alpha": 0.1}, out="a")
    write_task("seed", "1 + seed * (seed < 3)")
    run("task.py:task", {"name": "rule.py:rule", "alpha": 0.1}, out="b")
    write_rule("2")
    run("boyan", {"name": "rule.py:rule", "alpha": 0.1, "n": 2}, out="c")
    run("boyan", {"name": "td", "label": "rule", "alpha": 0.1}, out="d")
    write_rule()
    run("boyan", {"name": "rule.py:rule", "alpha": 0.1}, out="e")
    for pair, culprit in (("ab", "task task"), ("ce", "algorithm rule"), ("de", "algorithm rule")):
        with pytest.raises(fastgtd.InputError, match=f"differs from the others in the {culprit}"):
            fastgtd.merge(list(pair), "merged")
