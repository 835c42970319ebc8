from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import fastgtd
from fastgtd import InputError
from fastgtd.algorithms import RULES
from fastgtd.analysis.inference import mean_interval, paired_p_values


def runs(column="mean_rmsve", **scores):
    """Each algorithm's scores, as a list or by seed."""
    return pd.DataFrame(
        {"algorithm": name, "seed": seed, column: float(score)}
        for name, values in scores.items()
        for seed, score in (values.items() if isinstance(values, dict) else enumerate(values))
    )


def test_runs_are_paired_by_seed_and_not_by_position():
    (row,) = fastgtd.compare(runs(A={5: 1, 6: 10, 7: 100}, B={7: 102, 5: 3, 6: 12})).itertuples()
    assert (row.difference, row.low, row.high, row.winner) == (-2, -2, -2, None)
    assert (row.a_share_won, row.b_share_won, row.p_value) == (1, 0, 0.25)


def test_a_missing_or_repeated_seed_is_reported():
    table = runs(A={5: 1, 6: 10, 7: 100}, B={7: 102, 5: 3, 6: 12})
    with pytest.raises(InputError, match="B lacks seed 6"):
        fastgtd.compare(table[:-1])
    with pytest.raises(InputError, match="A has seed 5 more than once"):
        fastgtd.compare(pd.concat([table, table[:1]]))


@pytest.mark.parametrize("recorded", [np.inf, np.nan, 0.0])
def test_a_setting_never_wins_on_its_survivors(recorded):
    table = runs(A=[0.1, 0.1, 0.1, recorded, recorded], B=[0.2] * 5)
    table["diverged"] = table.index.isin([3, 4])
    (row,) = fastgtd.compare(table).itertuples()
    assert (row.difference, row.a_diverged, row.test, row.winner) == (np.inf, 2, "McNemar", None)
    settings = table.assign(alpha=table["algorithm"].map({"A": 1.0, "B": 2.0}), algorithm="td")
    assert fastgtd.best(settings)["alpha"].item() == 2


def test_a_lost_score_is_not_skipped():
    with pytest.raises(InputError, match="runs of A did not measure"):
        fastgtd.best(runs(A=[0.1, np.nan]))


def test_diverging_clearly_more_often_loses():
    (row,) = fastgtd.compare(runs(A=[np.inf] * 9 + [0.1], B=[1] * 9 + [np.inf])).itertuples()
    assert row.winner == "B"
    assert row.p_value == pytest.approx(stats.binomtest(1, 10).pvalue)


def test_no_divergence_in_a_thousand_has_an_upper_bound():
    assert fastgtd.best(runs(A=[1] * 1000))["divergence_high"].item() == pytest.approx(0.00383, abs=5e-6)


def test_a_larger_greedy_value_is_better():
    table = runs("greedy_value", A=[1, 2, 3, 4, 5, 6], B=[2, 3.1, 4, 5, 6, 7])
    assert fastgtd.compare(table, "greedy_value").loc[0, ["winner", "b_share_won"]].tolist() == ["B", 1]
    table = table.assign(alpha=[1] * 6 + [2] * 6, algorithm="q")
    assert fastgtd.best(table, "greedy_value")["alpha"].item() == 2
    table.loc[7, "greedy_value"] = -np.inf
    assert fastgtd.best(table, "greedy_value")["alpha"].item() == 1


def test_the_paired_test_is_scipys_with_a_correction():
    a, b, c = np.random.default_rng(0).normal(size=(3, 12))
    table = fastgtd.compare(runs(A=a, B=b, C=c), baseline="B")
    exact = stats.permutation_test((a, b), lambda x, y, axis: np.mean(x - y, axis), permutation_type="samples")
    assert table["a"].tolist() == ["A", "C"]
    assert table.loc[0, "p_value"] == pytest.approx(exact.pvalue)
    assert table.loc[0, "p_adjusted"] == pytest.approx(min(1, 2 * exact.pvalue))


def test_the_interval_is_scipys_expanded_percentile():
    gaps = np.random.default_rng(0).lognormal(size=40)
    level = 1 - 2 * stats.norm.sf(stats.t.ppf(0.975, 39) * np.sqrt(40 / 39))
    expected = stats.bootstrap((gaps,), np.mean, confidence_level=level, method="percentile", rng=0)
    (row,) = fastgtd.compare(runs(A=gaps, B=0 * gaps)).itertuples()
    assert (row.low, row.high) == pytest.approx(expected.confidence_interval, rel=0.01)


def test_many_seeds_give_the_normal_theory():
    a, b = np.random.default_rng(0).normal([[0.04], [0]], size=(2, 3001))
    (row,), expected = fastgtd.compare(runs(A=a, B=b)).itertuples(), stats.ttest_rel(a, b)
    assert (row.low, row.high) == pytest.approx(expected.confidence_interval(), abs=0.008)
    assert row.p_value == pytest.approx(expected.pvalue, rel=0.5, abs=0.005)


def test_winning_every_seed_wins_despite_an_outlier_and_many_pairs():
    noise = np.random.default_rng(0).random((26, 30))
    scores = {f"r{k}": k + each for k, each in enumerate(noise)}
    scores["r25"][0] = 1e6
    table = fastgtd.compare(runs(**scores))
    assert (table["winner"] == table["a"]).all()
    assert (table["high"] < 0).all()
    # Of all the changes of sign, just two are as extreme.
    assert table["p_value"].to_numpy() == pytest.approx(2 / 2**30)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [1, 2, 12, 300])
def test_ties_are_won_by_neither(n):
    (row,) = fastgtd.compare(runs(A=[0.1] * n, B=[0.1] * n)).itertuples()
    assert (row.a_share_won, row.b_share_won, row.p_value, row.winner) == (0, 0, 1, None)
    np.testing.assert_array_equal([row.low, row.high], np.nan if n == 1 else 0)


def test_error_rates_and_coverage_on_emphatic_tds_errors():
    task, algorithm = {"name": "baird", "gamma": [0.3, 0.99]}, {"name": "etd", "alpha": 2**-11}
    pools = fastgtd.run({"steps": 1000, "seeds": 4000, "task": task, "algorithm": algorithm}, workers=1).runs
    mild, heavy = (each.to_numpy() for _, each in pools.groupby("gamma")["mean_rmsve"])
    rng = np.random.default_rng(0)
    assert 0.025 < np.mean(paired_p_values(np.subtract(*rng.choice(heavy, (2, 30, 500)))) < 0.05) < 0.075
    for n in (5, 10):
        low, high = mean_interval(rng.choice(mild, (n, 500)), is_signed=False)
        assert 0.91 < np.mean((low < mild.mean()) & (mild.mean() < high)) < 0.98


@pytest.mark.parametrize("n", [2, 5, 50, 1000])
def test_an_errors_interval_is_never_negative(n):
    errors = np.r_[1e4, np.ones(n - 1)][:, None]
    low, high = mean_interval(errors, is_signed=False)
    assert 0 <= low < errors.mean() < high < np.inf


def test_intervals_cover_all_pairs_at_once():
    rng, trials, means = np.random.default_rng(1), 300, {"A": 0, "B": 0, "C": 1, "D": 3}
    table = pd.MultiIndex.from_product([range(trials), means, range(12)], names=["task", "algorithm", "seed"])
    table = table.to_frame(index=False).astype({"task": str})
    luck = 10 * rng.normal(size=(trials, 1, 12)) + rng.normal(size=(trials, 4, 12))
    pairs = fastgtd.compare(table.assign(mean_rmsve=table["algorithm"].map(means) + luck.ravel()))
    truth = pairs["a"].map(means) - pairs["b"].map(means)
    # Without the correction this is near 0.8, and without pairing near 1.
    assert 0.925 < truth.between(pairs["low"], pairs["high"]).groupby(pairs["task"]).all().mean() < 0.99


@pytest.mark.parametrize("n", [46, 200])
def test_tolerance_bands_hold_their_share_of_a_skewed_distribution(n):
    trials = 500
    values = np.random.default_rng(n).lognormal(size=trials * n)
    seeds, setting = np.tile(np.arange(n), trials), np.repeat(np.arange(trials), n)
    table = pd.DataFrame({"algorithm": "A", "k": setting, "seed": seeds, "final_rmsve": values})
    bands = fastgtd.tolerance_band(table)
    held = stats.lognorm.cdf(bands["high"], 1) - stats.lognorm.cdf(bands["low"], 1)
    assert 0.925 < np.mean(held >= 0.9) < 0.995


def test_a_tolerance_band_needs_enough_runs_and_counts_the_diverged():
    with pytest.raises(InputError, match="needs 46 runs"):
        fastgtd.tolerance_band(runs("final_rmsve", A=range(45)))
    band = fastgtd.tolerance_band(runs("final_rmsve", A=[*range(45), np.inf]))
    assert (band["low"].item(), band["high"].item()) == (0, np.inf)


def test_a_band_over_curves_ends_at_the_band_of_final_errors(results):
    where = {"algorithm": "tdc", "alpha": 0.004, "beta": 0.05}
    curve = fastgtd.tolerance_band(results, "curve_rmsve", where=where)
    assert curve["step"].tolist() == list(range(0, 2001, 100))
    assert curve["high"].iloc[-1] == fastgtd.tolerance_band(results, where=where)["high"].item()


def test_best_keeps_algorithms_that_lack_a_parameter(results, hostile):
    for source in (results, results.directory, results.runs):
        table = fastgtd.best(source, "final_rmspbe")
        assert table["algorithm"].tolist() == [f"_{hostile}", "tdc"]
        expected = results.summary.groupby("algorithm", sort=False)["final_rmspbe_mean"].min()
        assert table["score"].tolist() == pytest.approx(expected.tolist())
        assert table["settings"].tolist() == [3, 12]
        assert table["unequal_budgets"].all()
    assert len(fastgtd.best(results, by="beta")) == 4


def test_the_late_error_is_that_of_the_last_tenth(results, sweep):
    curves = results.curves.query("step > 1800 and algorithm == 'tdc'")
    expected = curves.groupby("config_id")["rmsve_mean"].mean().min()
    for source in (results, fastgtd.run(sweep | {"keep": []}, workers=1)):
        assert fastgtd.best(source, "late")["score"].iloc[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "values", "edge"),
    [
        ("alpha", [0.1, 0.2, 0.4], "smallest alpha"),
        ("alpha", [1, 0.2, 0.4], "largest alpha"),
        ("alpha", [0.2, 0.1, 0.4], ""),
        ("lam", [0, 0.5, 0.9], ""),
        ("lam", [1, 0.5, 0], ""),
        ("lam", [0.9, 0.5, 0], "largest lam"),
        ("n", [1, 2, 4], ""),
        ("n", [4, 2, 1], "largest n"),
    ],
)
def test_only_an_edge_that_could_be_moved_is_flagged(name, values, edge):
    algorithm = next(rule.name for rule in RULES.values() if name in ("alpha", *rule.parameters))
    table = pd.DataFrame({"algorithm": algorithm, "seed": 0, name: values, "mean_rmsve": [1.0, 2.0, 3.0]})
    assert fastgtd.best(table)["at_edge"].item() == edge


def test_only_a_built_in_rule_has_built_in_ranges():
    def td(step, state, lam=0.0):
        return (1 + lam) * step.td_error(state.w) * step.x

    algorithms = [{"name": td, "lam": [0.5, 1]}, {"name": "td", "label": "theirs", "lam": [0.5, 1]}]
    sweep = {"steps": 50, "seeds": 2, "task": "boyan", "algorithm": [each | {"alpha": 1e-4} for each in algorithms]}
    table = fastgtd.best(fastgtd.run(sweep, workers=1))
    assert table[["lam", "at_edge"]].to_numpy().tolist() == [[1, "largest lam"], [1, ""]]


@pytest.mark.parametrize("kind", ["categorical", "nullable", "arrow"])
def test_every_kind_of_column_gives_the_same_answers(results, kind):
    plain = results.runs.assign(expected_radius=results.runs["alpha"] * 50, mean_square_radius=np.nan)
    plain["initial_weights"] = [np.ones(2)] * len(plain)
    scalars = plain.columns.drop(plain.filter(regex="curve|weights"))
    other = {
        "categorical": lambda: plain.astype(dict.fromkeys(scalars, "category")),
        "nullable": plain.convert_dtypes,
        "arrow": lambda: pa.Table.from_pandas(plain).to_pandas(types_mapper=pd.ArrowDtype),
    }[kind]()
    for answer in (
        partial(fastgtd.best, criterion="late", by="beta"),
        partial(fastgtd.compare, where={"beta": [None, 0.05]}),
        partial(fastgtd.tolerance_band, criterion="curve_rmsve"),
        fastgtd.predictions,
    ):
        pd.testing.assert_frame_equal(answer(other), answer(plain), check_dtype=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "finall"}, "Did you mean 'final'"),
        ({"criterion": "mean_rmsbe"}, "did not measure"),
        ({"by": "alfa"}, "Did you mean 'alpha'"),
        ({"where": {"alpha": 7}}, "No setting has alpha = 7"),
        ({"where": {"algorithm": "tdc"}}, "No two algorithms"),
        ({"confidence": 95}, "between 0 and 1"),
    ],
)
def test_bad_input_is_named(results, options, message):
    with pytest.raises(InputError, match=message):
        fastgtd.compare(results, **options)


def test_predictions_count_each_run_once():
    table = runs(A=[np.inf, np.inf, np.inf, 1, 1, 1])
    table["expected_radius"] = [1.1, 0.9, 0.9, 1.1, 1.0, np.nan]
    table["mean_square_radius"] = np.nan
    counts = fastgtd.predictions(table).set_index("criterion").loc[:, "hits":]
    assert counts.loc["expected"].tolist() == [1, 2, 1, 1, 1]
    assert counts.loc["mean_square"].tolist() == [0, 0, 0, 0, 6]


def test_rules_that_learn_different_values_do_not_compete(tmp_path):
    algorithms = {"name": ["td", "tdc", "q_learning", "gq"], "alpha": [0.05, 0.1]}
    sweep = {"steps": 300, "seeds": 4, "task": "random_walk", "algorithm": algorithms}
    results = fastgtd.run(sweep, tmp_path)
    assert fastgtd.compare(results)[["a", "b", "learns"]].to_numpy().tolist() == [["td", "tdc", "state_values"]]
    assert len(fastgtd.tune(sweep, tmp_path)) == 4
    assert "On random_walk (optimal values)" in fastgtd.report(results).read_text("utf-8")


@pytest.mark.parametrize("other", ["uniform", [0, 0, 0, 0, 1]], ids=["text", "lists"])
def test_where_selects_a_value_that_is_a_list(other):
    first, task = [1, 0, 0, 0, 0], {"name": "random_walk"}
    sweep = {"steps": 100, "seeds": 2, "algorithm": {"name": "td", "alpha": 0.1}}
    results = fastgtd.run(sweep | {"task": task | {"weighting": [other, first]}}, workers=1)
    alone = fastgtd.best(fastgtd.run(sweep | {"task": task | {"weighting": first}}, workers=1))
    for value in (first, [1.0, 0, 0, 0, 0], tuple(first), np.array(first), [first]):
        assert fastgtd.best(results, where={"weighting": value})["config_id"].tolist() == alone["config_id"].tolist()
    assert len(fastgtd.best(results, where={"weighting": [first, other]})) == 2
    with pytest.raises(InputError, match="No setting has"):
        fastgtd.best(results, where={"weighting": [0, 1, 0, 0, 0]})
