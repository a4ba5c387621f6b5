"""Files that are written whole or not at all."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import script

import ladle
from ladle._files import replacing


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_the_next_save_removes_what_a_kill_left(tmp_path, call):
    program = f"""
        import os, signal, ladle
        os.{call} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        ladle.Ledger(5).save("saved/step-2.npz")
    """
    folder = tmp_path / "saved"
    folder.mkdir()
    ladle.Ledger(5).save(folder / "step-1.npz")
    done = subprocess.run(script(tmp_path, program), cwd=tmp_path, check=False)
    assert done.returncode == -signal.SIGKILL and len(os.listdir(folder)) == 2
    ladle.Ledger(5).save(folder / "step-3.npz")
    assert sorted(os.listdir(folder)) == ["step-1.npz", "step-3.npz"]


def test_writers_do_not_harm_each_other(tmp_path):
    def write(number):
        with replacing(tmp_path / "file") as outer:
            outer.write(bytes([number]) * 100)
            with replacing(tmp_path / "file") as inner:
                inner.write(bytes([number]) * 100)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(100)))
    assert os.listdir(tmp_path) == ["file"] and len(set((tmp_path / "file").read_bytes())) == 1


def test_a_draft_from_another_machine_is_removed_only_when_old(tmp_path):
    kept = [".a.00000000.0123abcd.partial", "download.partial", ".notes.partial"]
    for name in (*kept, ".b.00000000.0123abcd.partial", ".c.npz.0123abcd.partial"):
        (tmp_path / name).touch()
        if name != kept[0]:
            os.utime(tmp_path / name, (0, 0))
    with replacing(tmp_path / "file"):
        pass
    assert set(os.listdir(tmp_path)) == {*kept, "file"}
