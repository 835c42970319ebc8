import subprocess
import sys

import pytest
from typer.testing import CliRunner

import fastgtd
from fastgtd import terminal
from fastgtd.cli import app

SWEEP = """
steps = 2000
seeds = 48
checkpoints = 20

[[task]]
name = "baird"
label = "[bold]x"

[[algorithm]]
name = "tdc"
alpha = [0.016, 0.064]
beta = 0.05
"""


@pytest.fixture
def sweep_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.toml").write_text(SWEEP)
    return "sweep.toml"


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_tune_and_then_report(sweep_file, tmp_path):
    output = command("tune", sweep_file, "--workers", "1", "--criterion", "final", "--fresh-seeds", "40")
    for words in ("final RMSVE on 40 fresh seeds", "[bold]x", "alpha=0.016 beta=0.05", "smallest alpha"):
        assert words in output
    assert "report.html" in command(*output.rpartition(": fastgtd ")[2].split())
    assert "on fresh seeds it is" in (tmp_path / "results/sweep/report/report.html").read_text("utf-8")


def test_only_settings_of_one_problem_compete_in_the_summary(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "MOST_ROWS", 5)
    task = {"name": "boyan", "steps": [50, 100]}
    algorithm = {"name": "td", "alpha": [0.01, 0.02], "expected": [False, True]}
    terminal.print_summary(fastgtd.run({"steps": 50, "seeds": 2, "task": task, "algorithm": algorithm}, workers=1))
    output = capsys.readouterr().out
    assert [output.count(words) for words in ("alpha=0.02", "steps=50", "steps=100", "expected=yes")] == [4, 2, 2, 2]


def test_frontier(sweep_file):
    output = command("frontier", sweep_file, "--over", "alpha", "--level", "0.25", "--workers", "1")
    assert "crosses 25%" in output
    assert "one crossing" in output


def test_only_plots_need_the_plot_extra(sweep_file):
    script = (
        "import sys; sys.modules.update(matplotlib=None, jinja2=None)\n"
        "from fastgtd.cli import app, main\n"
        "for name in ('run', 'tune'): app([name, 'sweep.toml', '--workers', '1'], standalone_mode=False)\n"
        "sys.argv[1:] = ['report', 'results/sweep']; main()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "fresh seeds" in done.stdout
    assert done.returncode == 2
    assert "'plot' extra" in done.stderr
