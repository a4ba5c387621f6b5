"""The `ladle` command as a whole: its help, its terminal, its manual, `profile` and `demo`."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from contextlib import suppress
from importlib.metadata import packages_distributions

import numpy as np
import pytest
from support import ROOT, run
from support.commands import facts, ladle_command, refusal

TRAIN = """
    import os
    import numpy as np
    import ladle

    def make_loader():
        print("From Python.")
        os.write(1, b"As a worker process would.")
        return ladle.Loader(np.zeros((1000, 8)), 32)

    def dataset():
        return [1, 2]

    def broken():
        raise KeyError("two\\nlines")

    def unreadable():
        return ladle.Loader(range(9), 3, prepare=lambda index: 1 / 0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder. What is imported from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    # torch's loader would fork this process, in which other tests have left threads.
    monkeypatch.setattr("ladle.profiling.torch_baseline.load", lambda: None)
    yield tmp_path
    sys.modules.pop("train", None)


@pytest.mark.parametrize("command", ["", "plan", "inspect", "profile", "demo"])
def test_help_has_examples_and_the_manual_has_its_options(command):
    done = ladle_command(f"{command} --help")
    assert done.status == 0 and f"Examples:\n    ladle {command}" in done.out
    manual = (ROOT / "docs/reference/cli.md").read_text()
    assert [name for name in re.findall(r"--[\w-]+", done.out) if name not in manual] == []


def test_the_bare_command():
    assert ladle_command("") == ladle_command("-h")
    assert re.fullmatch(r"ladle \d\S+\n", ladle_command("--version").out)
    assert "No such command" in refusal("pan", 2)


def test_the_version_tells_of_a_missing_kernel(monkeypatch):
    assert ladle_command("--version").err == ""
    monkeypatch.setattr("ladle._native.kernel", None)
    assert "without its C kernel" in ladle_command("--version").err


def test_the_manual(folder):
    """Run each command. Where output is shown it must match, with `...` for any text."""
    blocks = re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs/reference/cli.md").read_text(), re.S | re.M
    )
    ran = []
    for kind, block in blocks:
        if named := re.match(r"# (\w+\.py)\n", block):
            (folder / named[1]).write_text(block)
        elif kind == "python":
            exec(block, {})
        for line, shown in re.findall(r"^\$ ladle (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            # The demo has its own test, which checks it against the manual.
            if not line.startswith("demo"):
                done = ladle_command(line)
                assert_shown(shown, done.out + done.err)
                assert done.status == ("Error: " in shown)
                ran.append(line.split()[0])
    assert set(ran) == {"plan", "inspect", "index", "profile"}


def assert_shown(shown, printed):
    pattern = ".*".join(map(re.escape, shown.strip().split("...")))
    assert re.fullmatch(pattern, printed.strip(), re.DOTALL), printed


def test_the_manual_has_every_json_key(folder):
    np.save("a.npy", np.zeros(3))
    keys = [*facts("plan a.npy --batch-size 1"), *facts("inspect a.npy")]
    assert [
        key for key in keys if f"`{key}`" not in (ROOT / "docs/reference/cli.md").read_text()
    ] == []


def test_colour_and_bars_are_for_terminals(folder, monkeypatch):
    pty = pytest.importorskip("pty")
    np.save("a.npy", np.zeros(3))
    monkeypatch.setenv("FORCE_COLOR", "1")
    piped = ladle_command("inspect a.npy --verify")
    assert "\x1b" not in piped.out and " \n" not in piped.out and piped.err == ""

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ladle", "inspect", "a.npy", "--verify"]
    plain = {name: value for name, value in os.environ.items() if not re.search("COLOR|TTY", name)}
    shown, streams = b"", {"stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, env=plain | {"TERM": "xterm"}, **streams) as process:
        os.close(theirs)
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 0 and b"Verifying" in shown and b"36mNpy" in shown


def test_plan_imports_nothing_heavy(tmp_path):
    code = """
        import sys
        from ladle.cli import main

        main("plan --samples 9 --batch-size 2 --shape 3".split())
        print(sorted({"rich", "pyarrow", "PIL", "torch", "ladle.report.page"} & {*sys.modules}))
    """
    assert run(tmp_path, code).endswith("workers\n[]")


def test_profile(folder, capfd):
    (folder / "scripts").mkdir()
    (folder / "scripts/train.py").write_text(textwrap.dedent(TRAIN))
    line = "profile scripts/train.py:make_loader --seconds 0.2 --seconds-per-step 10ms"
    found = facts(f"{line} --report loading.html")
    assert (found["batch_size"], found["step_seconds"]) == (32, 0.01)
    assert capfd.readouterr() == ("", "As a worker process would.")
    assert 'id="throughput"' in (folder / "loading.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        ("train", 2, "MODULE:FUNCTION"),
        ("absent:f", 1, "Importing absent failed: ModuleNotFoundError"),
        ("absent.py:f", 1, "no file absent.py"),
        ("json.py:f", 1, "Rename the file"),
        ("train:absent", 1, "has no 'absent'"),
        ("train:dataset", 1, "gives a list"),
        ("train:broken", 1, "train.py:15: KeyError"),
        ("train:unreadable", 1, "ZeroDivisionError"),
    ],
)
def test_profile_refuses(folder, target, status, words):
    (folder / "train.py").write_text(textwrap.dedent(TRAIN))
    (folder / "json.py").write_text("")
    assert words in refusal(f"profile {target}", status)


def test_the_demo_needs_only_a_plain_install(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"\w+", line)[0] for line in project["dependencies"]}
    needed |= {"ladle", "markdown-it-py", "mdurl", "pygments"}  # the last three are rich's
    others = [
        module
        for module, owners in packages_distributions().items()
        if not needed & {owner.lower() for owner in owners}
        and module not in sys.stdlib_module_names
    ]
    manual = (ROOT / "docs/reference/cli.md").read_text()
    line, shown = re.search(r"^\$ ladle (demo.*?)\n(.*?)^```", manual, re.S | re.M).groups()
    code = f"""
        import runpy, sys

        sys.modules.update({{name: None for name in {others} if name not in sys.modules}})
        runpy.run_module("ladle", run_name="__main__")
    """
    printed = run(tmp_path, code, *shlex.split(line))
    assert_shown(shown, printed)
    assert int(re.search(r"(\d+) of the 24 hardest", printed)[1]) >= 16
    (accuracy, _), *others = set(re.findall(r"([\d.]+)% +(\w{16})$", printed, re.M))
    assert float(accuracy) > 90 and not others
    assert (tmp_path / "demo.html").read_text("utf-8").count("<img") == 24
