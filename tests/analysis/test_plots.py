import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import fastgtd
from fastgtd import InputError, plots


def drawn_text(ax):
    """The strings that a renderer is given whole. Mathematics would be cut into glyphs."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    return [each.text or "" for each in ElementTree.fromstring(svg.getvalue()).findall(".//{*}text")]


@pytest.mark.parametrize(
    "name", ["learning_curves", "sensitivity", "survival", "waterfall", "divergence_rate", "throughput"]
)
def test_names_show_as_typed_and_no_global_state_changes(results, ax, hostile, name):
    before = matplotlib.rcParams.copy()
    assert getattr(plots, name)(results, ax=ax) is ax
    assert matplotlib.rcParams.copy() == before
    texts = drawn_text(ax)
    assert any(text.startswith(f"_{hostile}") for text in texts)
    assert name == "throughput" or any(text.startswith(hostile) for text in texts)


def test_an_algorithm_keeps_its_colour_whatever_else_is_drawn(results, ax):
    plots.sensitivity(results, ax=ax)
    alone = plots.survival(results, where={"algorithm": "tdc"}, ax=ax.figure.add_subplot())
    for each in (ax, alone):
        assert [line.get_color() for line in each.lines if line.get_label().startswith("tdc")] == ["#0072B2"]


@pytest.mark.parametrize("band", ["confidence", "tolerance"])
def test_a_curve_ends_in_a_cross_when_a_run_diverges(results, ax, band):
    plots.learning_curves(results, band=band, where={"alpha": 0.064, "beta": None}, ax=ax)
    curve = results.curves.query("alpha == 0.064 and beta.isna() and divergence_rate == 0")
    line, cross = ax.lines
    assert line.get_ydata().tolist() == curve["rmsve_mean"].tolist()
    assert cross.get_xdata().tolist() == [curve["step"].max()]
    assert "100% diverged, 100% soft" in line.get_label()


@pytest.mark.parametrize("keep", [[], ["curves"]])
def test_an_outlier_takes_no_band_to_zero(ax, keep):
    algorithm = {"name": "etd", "alpha": [2**-13, 2**-12]}
    sweep = {"steps": 5000, "seeds": range(50, 100), "keep": keep, "task": "baird", "algorithm": algorithm}
    results = fastgtd.run(sweep, workers=1)
    assert (results.summary["mean_rmsve_se"] * 2 > results.summary["mean_rmsve_mean"]).any()
    for plot in (plots.learning_curves, plots.sensitivity):
        plot(results, ax=ax)
    assert [each.get_paths()[0].vertices[:, 1].min() > 0 for each in ax.collections] == [True] * 3


def test_sensitivity_marks_diverged_settings(results, ax):
    plots.sensitivity(results, where={"beta": None}, ax=ax)
    assert [line.get_xdata().tolist() for line in ax.lines if line.get_marker() == "x"] == [[0.064]]
    assert "diverged" in drawn_text(ax)


def test_the_waterfall_accounts_for_every_setting(results, ax):
    plots.waterfall(results, where={"algorithm": "tdc"}, ax=ax)
    lost = (results.summary.query("algorithm == 'tdc'")["n_diverged"] > 0).sum()
    assert len(ax.collections[0].get_offsets()) == 12 - lost < 12
    assert float(ax.texts[0].get_text().partition("%")[0]) == pytest.approx(100 * lost / 12, abs=0.05)


def test_survival_ends_at_the_divergence_rate(results, ax):
    plots.survival(results, where={"algorithm": "tdc"}, ax=ax)
    runs = results.runs.query("algorithm == 'tdc'")
    ends = [line.get_ydata()[-1] for line in ax.lines]
    assert ends == pytest.approx([1 - runs["diverged"].mean(), 1 - runs["soft_diverged"].mean()])


def test_the_map_shows_measured_rates_and_predicted_limits(results, ax):
    plots.divergence_map(results, where={"algorithm": "tdc", "beta": [0.05, 0.2]}, ax=ax)
    rates = results.summary.query("beta >= 0.05").pivot(index="beta", columns="alpha")["divergence_rate"]
    assert np.array_equal(ax.collections[0].get_array(), rates)
    expected, mean_square, almost_sure = (line.get_xdata()[0] for line in ax.lines)
    assert 0.02 < mean_square < almost_sure < 0.033 < 0.04 < expected


def test_weights_are_those_of_the_sweeps_run(ax):
    setting = {"alpha": 0.005, "beta": 0.05}
    plots.weights("baird", "tdc", steps=777, seed=3, ax=ax, **setting)
    sweep = {"steps": 777, "seeds": [3], "keep": ["weights"], "errors": ["rmsve"], "task": "baird"}
    run = fastgtd.run(sweep | {"algorithm": {"name": "tdc", **setting}}, workers=1).runs
    assert [line.get_ydata()[0] for line in ax.lines] == [1, 1, 1, 1, 1, 1, 10, 1]
    assert [line.get_ydata()[-1] for line in ax.lines] == run["weights"][0].tolist()


def test_weights_mark_divergence(ax):
    assert plots.weights("baird", "td", alpha=0.5, ax=ax).lines[-1].get_label().startswith("diverged at step")


def test_the_geometry_is_drawn_to_scale(ax):
    task = fastgtd.make_task("collision", seed=1)
    plots.geometry(task, ax=ax)
    space = fastgtd.geometry(task)
    points = {line.get_label().partition("\n")[0]: line.get_xydata()[0] for line in ax.lines}
    drawn = [points["true values"] - points[name] for name in ("projection (least value error)", "TD fixed point")]
    ratio = space.rmsve(space.minimizer("rmsve")) / space.rmsve(space.td_fixed_point)
    assert ratio < 0.9
    assert np.linalg.norm(drawn[0]) / np.linalg.norm(drawn[1]) == pytest.approx(ratio)


def test_bad_input_is_named(results, ax):
    with pytest.raises(InputError, match="one algorithm"):
        plots.divergence_map(results, ax=ax)
    with pytest.raises(InputError, match="second parameter"):
        plots.divergence_map(results, where={"beta": 0.05}, ax=ax)
    with pytest.raises(InputError, match="did not measure rmsbe"):
        plots.learning_curves(results, "rmsbe", ax=ax)
    with pytest.raises(InputError, match="single value"):
        plots.weights("baird", "td", alpha=[0.1, 0.2], ax=ax)
