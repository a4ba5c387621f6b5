"""From patterns to files: brackets, braces, links, the order of numbers, and local changes."""

import glob
import os
import pickle

import fsspec
import numpy as np
import pytest

import ladle
from ladle.sources.io import braces
from ladle.sources.io.paths import find

NAMES = ("v[1]/a0", "v[1]/a1", "v1/a0", "v2/b[x]1", "v2/b[x]2", "w{a,b}/c0", "q?/d", "qq/e")


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    root = str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"
    for name in (*NAMES, "n/99", "n/100", "n/09"):
        with fsspec.open(f"{root}/{name}", "wb", expand=False) as file:
            file.write(name.encode())
    return root


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("v[1]", "v[1]/a0 v[1]/a1"),
        ("v[1]/a1", "v[1]/a1"),
        ("v[1]/*", "v[1]/a0 v[1]/a1"),
        ("v[1]/a[1-9]", "v[1]/a1"),
        ("v[1]/a{1..0}", "v[1]/a1 v[1]/a0"),
        ("v[12]/a*", "v1/a0"),
        ("*/b[x]*", "v2/b[x]1 v2/b[x]2"),
        ("**/b[x]2", "v2/b[x]2"),
        ("q?/*", "q?/d"),
        ("{v2/b[x]{1..2},v1/*}", "v2/b[x]1 v2/b[x]2 v1/a0"),
        ("w{a,b}/*", "w{a,b}/c0"),
        ("w{a,b}/c{0..0}", "w{a,b}/c0"),
        ("n/{99..100}", "n/99 n/100"),
    ],
)
def test_patterns(root, pattern, names):
    assert b" ".join(file.read() for file in find(f"{root}/{pattern}")).decode() == names


def test_a_range_may_be_as_wide_as_its_first_number(tmp_path):
    for number in range(9, 101):
        (tmp_path / f"{number:02}").touch()
    assert len(find(f"{tmp_path}/{{09..100}}")) == 92


def test_plain_patterns_match_as_in_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", ".b", "c/a", "c/.b", "c/d/a", ".e/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for pattern in ("**", "**/a", "*/a", ".*/a", "c/**/.*", "./[a-b]", "c/../?/d//*"):
        expected = filter(os.path.isfile, glob.glob(pattern, recursive=True))
        assert [file.path for file in find(pattern)] == sorted(map(os.path.abspath, expected))


@pytest.mark.parametrize(
    ("text", "texts"),
    [
        ("{b,a}{1..2}", "b1 b2 a1 a2"),
        ("{x,y{,z},{08..10}}", "x y yz 08 09 10"),
        ("{0..010..5}", "000 005 010"),
        ("{1..-1}{c..a..2}", "1c 1a 0c 0a -1c -1a"),
        ("{a}{}{{1,2}}", "{a}{}{1} {a}{}{2}"),
        ("}{a,b", "}{a,b"),
    ],
)
def test_braces(text, texts):
    assert " ".join(braces.expanded(text, text)) == texts


def test_the_limits_of_braces():
    for text in ("{0..1000000}", "{0..999}{0..999}{a,b}", "{a,b}" * 5000, f"{{0..{10**40}}}"):
        with pytest.raises(ValueError, match="more than 1,000,000 paths"):
            find(text)
    with pytest.raises(ValueError, match="more than 32 deep"):
        find("{a," * 5000 + "}" * 5000)
    with pytest.raises(FileNotFoundError, match="'absent-0'"):
        find("absent-{0..999999}")


def test_links_that_loop_give_each_file_once(tmp_path):
    for name in ("root/a", "root/b", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "x").write_text(name)
    for link, target in (("a/up", ".."), ("a/top", "../.."), ("out", "../elsewhere")):
        (tmp_path / "root" / link).symlink_to(target)
    (tmp_path / "elsewhere/back").symlink_to("../root")
    for files in (find(tmp_path / "root", deep=True), find(tmp_path / "root/**/x")):
        assert [file.read() for file in files] == [b"root/a", b"root/b", b"elsewhere"]


def test_numbers_out_of_order_warn_once(tmp_path):
    paths = [tmp_path / f"part.{number}.npy" for number in range(12)]
    for number, path in enumerate(paths):
        np.save(path, [number])
    for opened in (ladle.Npy, ladle.open):
        with pytest.warns(UserWarning, match=r"part.11.npy comes before .*part.2.npy") as caught:
            source = opened([tmp_path, tmp_path / "*.npy"])
        assert len(caught) == 1 and [source[row] for row in range(5)] == [0, 1, 10, 11, 2]
    for quiet in (sorted(paths), tmp_path / "part.{0..11}.npy", tmp_path / "part.?.npy"):
        ladle.open(quiet)


def test_photographs_and_hashes_do_not_warn(tmp_path):
    from PIL import Image

    for name in ("2.png", "10.png"):
        Image.new("RGB", (1, 1)).save(tmp_path / name)
    assert len(ladle.open(tmp_path)) == 2
    for name in ("39a1.bin", "3b22.bin"):
        (tmp_path / name).touch()
    find(tmp_path / "*.bin")


def test_local_files_that_are_replaced_or_removed(tmp_path):
    path, other = tmp_path / "a", tmp_path / "b"
    path.write_text("old")
    (file,) = find(path)
    path.chmod(0o600)
    assert file.read() == b"old"
    other.write_text("new")
    before = path.stat()
    # The clock of a file system is coarse.
    while other.stat().st_ctime_ns <= before.st_ctime_ns:
        other.touch()
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)
    for use in (file.read, file.map):
        with pytest.raises(ladle.FormatError, match="has changed"):
            use()
    path.unlink()
    for use in (file.read, file.map):
        with pytest.raises(FileNotFoundError, match="removed") as caught:
            use()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, ladle.FormatError) and error.path == str(path)
