import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgtd
from fastgtd import Outcomes, Task, geometry, make_task
from fastgtd.tasks import TASKS
from tests.support import assert_same, reference, runs

TD = {"name": "td", "alpha": 0.05}
GOOD = {"transitions": np.full((2, 2, 2), 0.5), "rewards": 1, "discount": 0.9, "features": [[1], [2]]}


@pytest.mark.parametrize("cell", reference("cells")["cells"], ids=lambda c: f"{c['task']['name']}-{c['algorithm']}")
def test_means_agree_with_public_implementations(cell):
    algorithm = {"name": cell["algorithm"], **cell["params"]}
    values = runs(cell["task"], algorithm, cell["steps"], 2 * cell["runs"])[cell["column"]]
    assert abs(values.mean() - cell["mean"]) < 4 * np.hypot(cell["se"], values.sem())


@pytest.mark.parametrize("name", sorted(TASKS.keys() - {"spiral"}))
def test_every_task_survives_a_file(name, tmp_path):
    task = make_task(name).draw(0)
    fastgtd.save_task(task, tmp_path / "task.npz")
    assert make_task(str(tmp_path / "task.npz")).fingerprint == task.fingerprint


def test_rooms():
    task = make_task("high_variance_rooms")
    assert (task.n_states, task.n_policies, task.n_features) == (104, 8, 12)
    assert task.dynamics.active.sum(axis=1).tolist() == [26, 26, 26, 26, 31, 31, 21, 21]
    assert (task.features.sum(axis=1) == 3).all()
    assert (task.behavior.max(axis=1) == 0.97).sum() == 4
    # The first policy leads from (0, 0) to the hallway at (5, 1), six moves away.
    assert geometry(task, policy=0).true_values[0] == pytest.approx(0.9**5)


def test_a_seed_fixes_its_task_and_instance_fixes_it_for_all():
    family = make_task("collision")
    assert family.draw(4).fingerprint == make_task("collision", seed=4).fingerprint != family.draw(5).fingerprint
    assert (family.draw(4).features.sum(axis=1) == 3).all()
    fixed, drawn = runs({"name": "collision", "instance": 2}, TD), runs("collision", TD)
    assert (fixed["final_rmsve"] == drawn["final_rmsve"]).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": np.full((2, 2, 2), 0.4)}, "for state 0 and action 0 sum to 0.8"),
        ({"transitions": np.full((2, 2), 0.5)}, r"must be \[states, actions, states\]"),
        ({"target": [[0.5, 0.5], [0.5, 0.6]]}, "`target` for state 1 sum to 1.1"),
        ({"behavior": [1.5, -0.5]}, "`behavior` holds -0.5"),
        ({"behavior": [1, 0], "target": [0.5, 0.5]}, "state 0 the target takes action 1"),
        ({"features": np.ones((3, 1))}, r"`features` has shape \(3, 1\)"),
        ({"features": [[1], [2, 3]]}, "rows of equal length"),
        ({"rewards": np.ones(3)}, "`rewards` has shape"),
        ({"transitions": np.full((3, 2, 2), 0.5)}, "from_toolbox"),
        ({"transitions": [sparse.eye_array(2)] * 2}, "from_toolbox"),
        ({"transitions": Outcomes([0, 1.5], [0, 0], [1, 1], [1, 0])}, "`state` holds 1.5"),
        ({"transitions": Outcomes([0, 1], [0, 0], [1, 1], np.array([0.9, 0]))}, "`next_state` holds 0.9"),
        ({"transitions": Outcomes([0, 1], [0], [1, 1], [1, 0])}, "`action` has shape"),
        ({"transitions": Outcomes(["a", "b"], [0, 0], [1, 1], [1, 0])}, "`state` must be numbers"),
        ({"transitions": Outcomes([], [], [], [])}, "one entry for each outcome"),
        ({"transitions": [[[0, 1]], [[0, 0]]]}, "terminal state leads to itself"),
        ({"available": [[1, 1], [0, 0]]}, "State 1 has no available action"),
        ({"available": [[1, 1], [0.5, 1]]}, "true or false"),
        ({"available": [[1, 1], [0, 1]], "behavior": [0.5, 0.5]}, "action 0 in state 1, where it is not available"),
        ({"weighting": "uniformly"}, "Did you mean 'uniform'"),
        ({"weighting": [1, -1]}, "`weighting` holds -1"),
        ({"rewards": np.nan}, "NaN"),
        ({"discount": 1.1}, "between 0 and 1"),
        ({"initial_weights": [1, 2]}, "`initial_weights` has shape"),
        ({"start": [0.5, 0.1]}, "`start` sum to 0.6"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(fastgtd.InputError, match=message):
        Task("bad", **GOOD | change)


def test_an_uncovered_action_in_an_unreachable_state_breaks_nothing():
    transitions = np.broadcast_to([1.0, 0], (2, 2, 2))
    task = Task("fine", transitions, 1, 0.5, target=[0, 1], behavior=[[0.5, 0.5], [1, 0]], start=[1, 0])
    assert geometry(task).distribution.tolist() == [1, 0]


def test_a_task_that_can_never_move_is_refused():
    with pytest.raises(fastgtd.InputError, match="non-zero initial_weights"):
        runs({"name": "baird", "initial_weights": [0] * 8}, TD)


def test_sparse_and_dense_features_are_one_task_and_edits_to_the_callers_arrays_do_not_reach_it():
    task = make_task("random_mdp", n_features=64, active_features=2, seed=0)
    dense = task.features.toarray()
    copies = task.replace(features=dense), task.replace(features=sparse.coo_matrix(dense))
    dense[:] = 0
    assert {each.fingerprint for each in copies} == {task.fingerprint}


def test_a_task_from_an_npz_file_or_a_function(tmp_path):
    np.savez(tmp_path / "my task.npz", **GOOD)
    (tmp_path / "tasks.py").write_text(
        "import fastgtd, numpy as np\n"
        "def mine(reward=2.0):\n    return fastgtd.Task('x', np.full((2, 2, 2), 0.5), reward, 0.9, [[1], [2]])\n"
    )
    direct = runs(Task("mine", **GOOD), TD)
    for entry in (str(tmp_path / "my task.npz"), {"name": f"{tmp_path}/tasks.py:mine", "reward": 1}):
        assert_same(runs(entry, TD), direct, ignore=["config_id", "task", "reward"])


def test_rewards_per_state_and_a_policy_as_a_list_of_actions():
    moves = np.eye(3)[[[0, 1], [1, 2], [2, 0]]]
    task = Task("ring", moves, [0, 0, 7], 0.5, target=[1, 1, 1])
    assert_allclose(geometry(task).true_values, [2, 4, 8])
    with pytest.raises(fastgtd.InputError, match="2 is none of 0 to 1"):
        task.replace(target=[1, 2, 1])


@pytest.mark.parametrize("name", ["baird", "boyan", "rooms"])
def test_a_task_with_its_own_transitions_is_itself(name):
    task = make_task(name)
    assert_allclose(geometry(task.replace(transitions=task.transitions), 0).A, geometry(task, 0).A, atol=1e-15)


def test_new_transitions_keep_rewards_as_they_were_given():
    arrival = np.broadcast_to([0, 1], (2, 1, 2))
    slippery = Task("t", [[[0, 1]], [[1, 0]]], arrival, 0).replace(transitions=[[[0.75, 0.25]], [[0.5, 0.5]]])
    assert geometry(slippery).true_values.tolist() == [0.25, 0.5]
    with pytest.raises(fastgtd.InputError, match="Give `rewards` anew"):
        make_task("boyan").replace(transitions=np.full((12, 1, 12), 1 / 12))


def test_ratio_products():
    task = Task("coin", np.ones((1, 2, 1)), 0, 0.9, target=[0.9, 0.1])
    last = fastgtd.ratio_statistics(task, 10).iloc[-1]
    assert_allclose(last[["steps", "mean", "largest", "variance"]], [10, 1, 357.05, 139.75], atol=0.005)


def test_a_recognizer_changes_the_target_and_its_values():
    base = Task("three", np.ones((1, 3, 1)), [[1, 2, 100]], 0.5, behavior=[0.5, 0.3, 0.2])
    task = make_task(base, recognizer=[1, 1, 0])
    assert_allclose(task.target, [[0.625, 0.375, 0]])
    assert fastgtd.ratio_statistics(task, 1)["variance"][0] == pytest.approx(0.25)
    assert geometry(task).true_values[0] == pytest.approx(2 * 1.375)
    with pytest.raises(fastgtd.InputError, match="state 0 the recognizer accepts nothing"):
        make_task(base, recognizer=[0, 0, 0])
