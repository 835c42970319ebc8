"""The compile cache, from fresh processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import fastgtd
from fastgtd.devices.cache import cache_folder
from tests.support import python

RUN = """
import fastgtd
from fastgtd.devices import native
written, write = [], native._text
native._text = lambda *arguments: written.append(1) or write(*arguments)
sweep = {"steps": 10, "seeds": 1, "task": "two_state", "algorithm": {"name": "td", "alpha": 0.1}}
error = fastgtd.run(sweep).runs["final_rmsve"][0]
print(error, "compiled" if written else "hit")
"""


def test_racing_processes_leave_one_kernel_and_a_flipped_bit_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTGTD_CACHE", str(tmp_path))
    racers = [subprocess.Popen([sys.executable, "-c", RUN], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (error,) = {racer.communicate()[0].split()[0] for racer in racers}
    assert len(list(tmp_path.iterdir())) == len(["the block function", "the loop"])
    assert python(RUN).split() == [error, "hit"]

    for entry in tmp_path.iterdir():
        content = bytearray(entry.read_bytes())
        content[len(content) // 3] ^= 1
        entry.write_bytes(content)
    assert python(RUN).split() == [error, "compiled"]


def test_an_edit_to_the_engine_is_never_served_old_code(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTGTD_CACHE", str(tmp_path / "cache"))
    shutil.copytree(Path(fastgtd.__file__).parent, tmp_path / "fastgtd", ignore=shutil.ignore_patterns("__pycache__"))
    before = python(RUN, cwd=tmp_path).split()
    source = tmp_path / "fastgtd/evaluation/errors.py"
    source.write_text(source.read_text("utf-8").replace("squares.sqrt()", "squares"), "utf-8")
    after = python(RUN, cwd=tmp_path).split()
    assert after[1] == "compiled"
    assert abs(float(after[0]) - float(before[0]) ** 2) < 1e-12


def test_numbas_own_cache_folder_is_never_used_nor_a_kernel_that_anyone_can_write(tmp_path):
    (tmp_path / "everyones").mkdir(mode=0o777)
    folders = {"NUMBA_CACHE_DIR": str(tmp_path / "everyones"), "FASTGTD_CACHE": str(tmp_path / "own")}
    python(RUN, **folders)
    assert not any((tmp_path / "everyones").iterdir())
    for entry in (tmp_path / "own").iterdir():
        entry.chmod(0o666)
    assert python(RUN, **folders).endswith("compiled")


def test_a_cache_that_others_can_write_or_nobody_can_is_not_used(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("FASTGTD_CACHE", str(tmp_path))
    assert cache_folder() is None
    (tmp_path / "file").touch()
    assert python(RUN, FASTGTD_CACHE=str(tmp_path / "file/cache")).endswith("compiled")
