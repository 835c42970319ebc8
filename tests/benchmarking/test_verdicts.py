"""The regression check's decisions, on made-up times."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import typer

from bench import compare
from fastgtd.benchmarking.verdicts import Finding, against_saved, confirmed, side_by_side


def noisy(seconds, seed, drift=1.0, noise=0.02):
    """Rounds vary by `noise`, and one in ten is disturbed by half."""
    random = np.random.default_rng(seed)

    def timer():
        factor = random.lognormal(0, noise) * (1.5 if random.random() < 0.1 else 1)
        return {"seconds": seconds * drift * factor, "yardstick_seconds": drift}

    return timer


def saved(*seconds_of_processes):
    timers = [noisy(seconds, 100 + number) for number, seconds in enumerate(seconds_of_processes)]
    return pd.DataFrame(timer() | {"process": number} for number, timer in enumerate(timers) for _ in range(5))


@pytest.mark.parametrize("count", [15, pytest.param(100, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("slowdown", "low", "high"), [(1.0, 0, 0), (1.2, 0.8, 1)])
def test_a_slowdown_is_caught_and_noise_is_not(slowdown, low, high, count):
    findings = [side_by_side(noisy(slowdown, 2 * n), noisy(1.0, 2 * n + 1)) for n in range(count)]
    assert low <= np.mean([each.verdict == "SLOWER" for each in findings]) <= high


@pytest.mark.parametrize(("slowdown", "drift", "verdict"), [(1, 1.4, "ok"), (1.2, 1, "SLOWER"), (1.2, 0.7, "SLOWER")])
@pytest.mark.parametrize("odd_process", [0.7, 1.4])
def test_neither_drift_nor_one_odd_process_of_the_baseline_counts(slowdown, drift, verdict, odd_process):
    finding = against_saved(noisy(slowdown, 0, drift), saved(1, odd_process, 1))
    assert finding.verdict == verdict
    assert finding.ratio.centre == pytest.approx(slowdown, abs=0.05)


def test_heavy_noise_is_neither_an_alarm_nor_a_pass():
    assert against_saved(noisy(1.15, 1, noise=0.3), saved(1, 1, 1)).verdict == "unsure"


def test_an_alarm_must_repeat_in_fresh_processes():
    processes = [{"a": "SLOWER", "b": "SLOWER", "c": "ok"}, {"a": "SLOWER", "b": "SLOWER"}, {"a": "SLOWER", "b": "ok"}]

    def fresh():
        verdicts = processes.pop(0)
        return nullcontext(lambda name: Finding(verdicts[name], ""))

    findings = [(name, each.verdict) for name, each in confirmed(["a", "b", "c"], fresh)]
    assert findings == [("c", "ok"), ("a", "SLOWER"), ("b", "ok")]


@pytest.mark.parametrize(("processor", "code", "message"), [("this", 1, "MISSING"), ("other", 2, "another processor")])
def test_the_suite_fails_on_a_missing_benchmark_and_refuses_another_processor(
    processor, code, message, tmp_path, monkeypatch, capsys
):
    class Checkout(nullcontext):
        def __enter__(self):
            return self

        def call(self, function):
            return {"benchmarks": {"new": True}, "processor": "this"}

        def timer(self, name):
            return noisy(1.0, 0)

    monkeypatch.setattr(compare, "Checkout", Checkout)
    table = saved(1).drop(columns="process").assign(benchmark="old", implementation="fastgtd", processor=processor)
    table.to_parquet(tmp_path / "table.parquet")
    with pytest.raises(typer.Exit) as caught:
        compare.main(tmp_path / "table.parquet")
    assert caught.value.exit_code == code
    assert message in "".join(capsys.readouterr())
