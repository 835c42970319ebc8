"""Rules on given transitions: public implementations' results, worked examples and identities."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastgtd
from fastgtd.algorithms import RULES
from fastgtd.engine import simulate
from fastgtd.evaluation.logged import LogEvaluation
from fastgtd.experience.log import LogSource
from fastgtd.learning.configure import Algorithm
from fastgtd.tasks.logs import read_log
from tests.support import LAYOUTS, reference

TRACES = reference("traces")
CASES = defaultdict(list)
for each in TRACES["cases"]:
    CASES[each["algorithm"]].append(each)
STREAM = TRACES["streams"]["p1"]


def replay(name, transitions, **arguments):
    return fastgtd.replay(name, transitions, compiled=False, **arguments)


def assert_case(case, w, h):
    assert_allclose(w, case["w"], rtol=0, atol=1e-10)
    if case["h"] is not None:
        assert_allclose(h, case["h"], rtol=0, atol=1e-10)


def test_all_traces_are_there():
    assert sum(map(len, CASES.values())) == 82


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_replay_matches_public_implementations(name, compiled):
    for case in CASES[name]:
        stream = TRACES["streams"][case["stream"]]
        learned = fastgtd.replay(name, stream["transitions"], stream["w0"], compiled=compiled, **case["params"])
        assert_case(case, learned.w, learned.h)


@pytest.mark.parametrize("layout", ["settings", "seeds"])
@pytest.mark.parametrize("name", CASES)
def test_lanes_match_public_implementations(name, layout):
    for case in CASES[name]:
        stream = TRACES["streams"][case["stream"]]
        log, algorithm = read_log(stream["transitions"]), Algorithm(RULES[name], len(stream["w0"]))
        values = algorithm.setting(case["params"])
        # With no zero compiled in, one kernel serves every case of a rule.
        program = algorithm.program({key: value or 0.5 for key, value in values.items()})
        settings, start = {k: np.full(3, v) for k, v in values.items()}, {"w": np.array(stream["w0"])}
        evaluation = LogEvaluation(log, start["w"])
        runs = simulate(
            program, LogSource(log), evaluation, settings, np.arange(2), layout=LAYOUTS[layout], initial=start
        )
        runs.finish()
        assert_case(case, runs.variable("w")[-1], case["h"] and runs.variable("h")[-1])


def one(x, x_next, reward, gamma, rho):
    return {"x": [x], "x_next": [x_next], "reward": [reward], "gamma": [gamma], "rho": [rho]}


@pytest.mark.parametrize(("name", "h"), [("tdc", (0.025, -0.65)), ("tdc_textbook", (-0.125, -0.95))])
def test_one_tdc_step(name, h):
    learned = replay(name, one([1, 2], [0.5, 1], 1, 0.9, 1.5), w0=[1, 0.5], h0=[0.4, 0.1], alpha=0.1, beta=0.5)
    assert_allclose([learned.w, learned.h], [(0.9445, 0.389), h])


@pytest.mark.parametrize(("name", "w"), [("tdc", (0.85, -1.1)), ("gtd2", (1.05, -1.1)), ("gtd2_saddle", (1, -1.1))])
def test_signs_with_nonzero_h(name, w):
    learned = fastgtd.replay(name, one([1, 0], [1, 2], 1, 0.5, 2), w0=[1, -1], h0=[0.5, 0.25], alpha=0.1, beta=0.2)
    assert_allclose([learned.w, learned.h], [w, (0.2, 0.25)])


@pytest.mark.parametrize(("name", "w"), [("td", (0.01875, 0.0375, 0.05)), ("etd", (0.01875, 0.05625, 0.125))])
def test_traces_build_up_and_start_afresh(name, w):
    x = np.eye(3)[[0, 1, 2, 0]]
    log = pd.DataFrame(
        {
            "x": list(x),
            "x_next": list(np.roll(x, 1, 1)),
            "reward": [0, 0, 1, 1],
            "gamma": [0.5, 0.5, 0, 0],
            "rho": [2, 3, 0.5, 1],
        }
    )
    assert_allclose(replay(name, log[:3], alpha=0.1, lam=0.5).w, w)
    assert_allclose(replay(name, log, alpha=0.1, lam=0.5).w, np.add(w, [0.1 * (1 - w[0]), 0, 0]))


@pytest.mark.parametrize(("name", "more"), [("wis_td", {}), ("wis_tdc", {"beta": 0.1})])
def test_weighted_importance_sampling_is_a_weighted_mean(name, more):
    log = pd.DataFrame({"x": 1.0, "x_next": 1.0, "gamma": 0, "rho": [3, 1], "reward": [1, 5]})
    assert_allclose([replay(name, log[:n], u0=0, forgetting=0, **more).w[0] for n in (1, 2)], [1, 2])


def test_an_importance_aware_step_does_not_overshoot():
    log = one([1, 2], [0, 0], 1, 0, 10)
    assert fastgtd.replay("importance_aware_td", log, alpha=0.1).w @ [1, 2] == pytest.approx(0.99326, abs=5e-6)
    assert replay("td", log, alpha=0.1).w @ [1, 2] == pytest.approx(5)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (("tree_backup", {}), ("td", {})),
        (("vtrace_trace_only", {}), ("td", {})),
        (("abtd", {"zeta": 0}), ("td", {})),
        (("n_step_td", {"n": 1}), ("td", {})),
        (("target_td", {"tau": 1}), ("td", {})),
        *(((name, {"lam": 1}), ("td", {"lam": 1})) for name in ("tdc", "tdrc", "etd")),
        (("etd_beta", {"decay": 0, "lam": 0.5}), ("td", {"lam": 0.5})),
        (("tdrc", {"reg": 0, "lam": 0.5}), ("tdc", {"lam": 0.5})),
    ],
)
def test_identities(left, right):
    a, b = (replay(name, STREAM["transitions"], w0=STREAM["w0"], alpha=0.03, **more).w for name, more in (left, right))
    assert_allclose(a, b, rtol=1e-12)


def test_identities_that_need_a_special_stream():
    steady = STREAM["transitions"] | {"gamma": 0.8}
    assert_allclose(replay("etd_beta", steady, alpha=0.01, decay=0.8).w, replay("etd", steady, alpha=0.01).w)
    on_policy = steady | {"pi": steady["b"]}
    assert_allclose(*(replay(name, on_policy, alpha=0.05, lam=0.5).w for name in ("htd", "td")))


def test_a_dict_a_frame_and_a_parquet_file_agree(tmp_path):
    frame = pd.DataFrame(STREAM["transitions"]).set_index(np.arange(60)[::-1])
    frame.to_parquet(tmp_path / "a log.parquet")
    sources = STREAM["transitions"], frame, tmp_path / "a log.parquet", frame.rename(columns=str.upper)
    first, *others = (fastgtd.replay("tdc", source, alpha=0.05, eta=2).w for source in sources)
    assert all((first == other).all() for other in others)


def test_a_long_log_runs_across_launches():
    random = np.random.default_rng(0)
    x = random.random((300_000, 5))
    log = {"x": x, "x_next": x, "reward": x @ np.arange(5), "gamma": 0, "rho": 1}
    assert_allclose(fastgtd.replay("td", log, alpha=0.0005).w, np.arange(5), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("td", {"reward": [1, 2]}, "`reward` has shape"),
        ("td", {"reward": [np.nan]}, "NaN"),
        ("td", {"gamma": [1.5]}, "between 0 and 1"),
        ("td", {"x_next": [[1, 2, 3]]}, "`x_next` has shape"),
        ("td", {"pi": [0.5], "b": [0]}, "`b` is 0 in row 0"),
        ("td", {"pi": [0.5], "b": [0.5]}, "not pi / b"),
        ("abtd", {"zeta": 1}, "needs the columns: b, pi"),
        ("residual_gradient_double", {}, "Use a sweep"),
        ("q_learning", {}, "Use a sweep"),
    ],
)
def test_bad_logs_are_named(name, change, message):
    with pytest.raises(fastgtd.InputError, match=message):
        fastgtd.replay(
            name, one([1, 2], [0, 1], 1, 0.5, 2) | change, alpha=0.1, **{k: 1 for k in change if k == "zeta"}
        )
