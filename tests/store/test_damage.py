"""Damage is found, and whatever the parts can restore is restored."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fastgtd
from fastgtd.store import schema
from tests.support import assert_same, cli, spec

FIRST = spec(
    [{"name": "baird", "steps": [50, 60]}, "boyan"], {"name": "tdc", "alpha": [0.01, 0.02]}, 100, 3, checkpoints=2
)
SECOND = FIRST | {"task": "boyan", "algorithm": {"name": "q_learning", "alpha": 0.01}}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    fastgtd.run(FIRST | {"task": {"name": "boyan", "steps": 7}}, out)
    fastgtd.run(FIRST, out)
    return fastgtd.run(SECOND, out)


@pytest.fixture
def out(whole, tmp_path):
    return shutil.copytree(whole.directory, tmp_path / "out")


def flipped(path, count):
    """Each time, one bit somewhere in the file."""
    content, random = path.read_bytes(), np.random.default_rng(0)
    for place in np.linspace(0, len(content) - 1, count).astype(int):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << random.integers(8)]) + content[place + 1 :])
        yield


@pytest.mark.parametrize("name", schema.TABLES)
def test_no_flipped_bit_in_a_table_is_believed_and_a_run_mends_it(name, whole, out):
    for _ in flipped(out / f"{name}.parquet", 25):
        assert_same(getattr(fastgtd.load(out), name), getattr(whole, name))
    assert fastgtd.run(SECOND, out).computed == 0
    assert_same(pd.read_parquet(out / f"{name}.parquet"), getattr(whole, name))


def test_no_flipped_bit_in_a_part_is_believed(whole, out):
    (out / "runs.parquet").unlink()
    (path,) = [each for each in (out / "parts").iterdir() if b"q_learning" in each.read_bytes()]
    for _ in flipped(path, 40):
        assert_same(
            fastgtd.load(out).runs[["config_id", "final_rmsve"]],
            whole.runs.query("algorithm == 'tdc'")[["config_id", "final_rmsve"]],
        )
    again = fastgtd.run(SECOND, out)
    assert again.computed == 3
    assert_same(again.runs, whole.runs)


def test_no_flipped_bit_in_the_manifest_hides_a_row(whole, out):
    for _ in flipped(out / "manifest.json", 40):
        assert_same(fastgtd.load(out).runs, whole.runs)


@pytest.mark.parametrize("content", [None, "", "[]", '{"format_version": 1}', '{"format_version": 2}'])
def test_the_parts_alone_rebuild_everything(content, whole, out):
    for path in out.glob("*.*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if content is not None:
        (out / "manifest.json").write_text(content)
    for name in schema.TABLES:
        assert_same(getattr(fastgtd.load(out), name), getattr(whole, name))
    assert len(fastgtd.load(out, superseded=True).runs) == 6
    assert fastgtd.status(out)["missing"].sum() == 0
    assert fastgtd.best(out)["learns"].nunique() == 2
    with pytest.raises(fastgtd.InputError, match="Set `checkpoints` back"):
        fastgtd.run(SECOND | {"checkpoints": 5}, out)
    assert fastgtd.run(SECOND, out).computed == 0
    assert json.loads((out / "manifest.json").read_text())["sweep"]["algorithm"] == [SECOND["algorithm"]]
    assert_same(pd.read_parquet(out / "runs.parquet"), whole.runs)


@pytest.mark.parametrize("mending", ["run", "merge"])
def test_a_damaged_part_counts_as_missing_after_a_merge_and_can_be_mended(mending, whole, out, tmp_path):
    (path,) = [each for each in (out / "parts").iterdir() if b"q_learning" in each.read_bytes()]
    content = path.read_bytes()
    path.write_bytes(content.replace(b"parquet-cpp", b"parquet-cpq"))
    merged = tmp_path / "merged"
    assert len(fastgtd.merge(out, merged).runs) == len(whole.runs) - 3
    for each in (out, merged):
        assert fastgtd.status(each)["missing"].sum() == fastgtd.dry_run(SECOND, each).missing_runs == 3
    fastgtd.run(SECOND, merged) if mending == "run" else fastgtd.merge(whole.directory, merged)
    assert_same(pd.read_parquet(merged / "runs.parquet"), whole.runs)


def test_a_lost_manifest_does_not_make_half_a_sweep_complete(tmp_path):
    fastgtd.run(FIRST, tmp_path, shard="1/2")
    missing = fastgtd.status(tmp_path)["missing"].sum()
    (tmp_path / "manifest.json").unlink()
    assert fastgtd.status(tmp_path)["missing"].sum() == missing > 0
    shutil.rmtree(tmp_path / ".work")
    assert "The manifest was lost" in cli("status", tmp_path).stdout


def test_the_only_copy_of_the_tables_is_not_overwritten(out):
    for path in (out / "parts").iterdir():
        path.unlink()
    with pytest.raises(fastgtd.InputError, match="would be overwritten"):
        fastgtd.run(SECOND, out)


def test_what_cannot_be_rebuilt_is_said_plainly(out):
    shutil.rmtree(out / "parts")
    next(flipped(out / "runs.parquet", 1))
    with pytest.raises(fastgtd.InputError, match="damaged or missing, and no parts"):
        fastgtd.load(out)
    (out / "manifest.json").write_text('{"format_version": 1}')
    done = cli("status", out)
    assert (done.returncode, "is damaged" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
