"""Caches that are already on a disk: read-only ones, and those that older code wrote."""

import pickletools
import shutil
import sys

import numpy as np
import pytest
from support import GOLDEN, flat, run

import ladle
from ladle import Cache, Loader
from ladle.fetch.cache import codec as cache_codec
from ladle.fetch.cache import stored_names
from ladle.fetch.cache.key import content_key
from ladle.sources.adapt import as_reader
from ladle.sources.reader import Reader, Source


def images(folder):
    from PIL import Image

    (folder / "class").mkdir(parents=True)
    for index in range(2):
        Image.new("RGB", (3, 2), (index, 20, 30)).save(folder / "class" / f"{index}.png")
    return ladle.ImageFolder(folder, decode=False)


def labelled_images(source, folder):
    """Its samples name both of Ladle's paths that a pickle can hold."""

    class Label:
        def __init__(self, number):
            self.number = number

    def prepare(sample):
        return sample[0], Label(7)

    return Loader(source, 2, prepare=prepare, collate=list, cache=Cache("1MB", folder))


def test_stored_samples_open_after_their_classes_have_moved(tmp_path, monkeypatch):
    source = images(tmp_path / "images")
    loader = labelled_images(source, tmp_path / "cache")
    list(loader), loader.close()
    # The file's name depends on the test's folder, so the golden file takes its place.
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes((GOLDEN / "classes-1.cache").read_bytes())
    for module, name in stored_names.PICKLED:
        if module in sys.modules:
            monkeypatch.delattr(sys.modules[module], name, raising=False)
    samples = flat(loader)
    assert loader.stats.cache_hits == 2
    for index, (image, label) in enumerate(samples):
        assert image.decode().tolist() == [[[index, 20, 30]] * 3] * 2 and label.number == 7
        assert not image.path.startswith(str(tmp_path))


def test_every_path_of_ladle_s_that_is_stored_is_in_the_table(tmp_path):
    (sample, _) = flat(labelled_images(images(tmp_path / "images"), tmp_path / "cache"))
    texts = [text for _, text, _ in pickletools.genops(cache_codec.outline(sample)[0][4:])]
    modules = {text for text in texts if isinstance(text, str) and text.startswith("ladle.")}
    assert len(modules) == 2 and modules <= {module for module, _ in stored_names.PICKLED}


def test_no_path_or_private_name_of_ladle_s_enters_a_key(tmp_path, monkeypatch):
    import polars

    long = ladle.split(range(2**40), [0.5, 0.5])[0]
    folder = images(tmp_path / "images")
    np.save(tmp_path / "rows.npy", np.arange(4))
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    sources = [
        *(long, folder, folder[0], ladle.Concat([polars.DataFrame({"a": [1]})])),
        *(ladle.Npy(tmp_path / "rows.npy"), ladle.Csv(tmp_path / "rows.csv")),
        *(ladle.Windows(np.arange(9.0), 2), ladle.split(np.arange(4), [0.5, 0.5]), ladle.split),
    ]
    before = content_key(sources, "")
    assert content_key(long, "") == "44b898c36edba0136d2509a7107d4937"
    modules = [module for name, module in sys.modules.items() if name.startswith("ladle.")]
    ours = {
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__
    }
    for kind in ours:
        is_source = issubclass(kind, (Reader, Source))
        monkeypatch.setattr(kind, "__module__", "ladle.moved")
        if kind.__name__.startswith("_") or not is_source:
            rename(kind, monkeypatch)
    assert content_key(sources, "") == before


def rename(kind, monkeypatch):
    # Not `setattr`, which looks for a class's old value in its `__dict__`.
    for name in ("__name__", "__qualname__"):
        monkeypatch.setitem(Attributes(kind), name, "Renamed")


class Attributes:
    def __init__(self, owner):
        self.owner = owner

    def get(self, name, default):
        return getattr(self.owner, name)

    def __setitem__(self, name, value):
        setattr(self.owner, name, value)


TYPICAL = """
    import dataclasses, enum, functools, itertools, logging, sys, threading, types, ladle
    from math import sqrt
    log, lock, calls = logging.getLogger("train"), threading.Lock(), itertools.count()
    Mode = enum.Enum("Mode", "TRAIN TEST")

    @dataclasses.dataclass
    class Options:
        scale: int = 2
        mode: Mode = Mode.TRAIN

    OPTIONS = {options}

    @functools.lru_cache
    def root(index):
        return sqrt(index)

    def prepare(index):
        with lock:
            log.debug("%d", next(calls))
        return root(index) * OPTIONS["options"].scale

    loader = ladle.Loader([0, 1, 4], 3, prepare=prepare, cache=ladle.Cache("1MB", "stored"))
    print(*list(loader), loader.stats.cache_hits)
"""


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its name digests Python 3.11's code")
@pytest.mark.parametrize(
    ("options", "hits"),
    [("dict(options=Options())", 3), ("types.MappingProxyType(dict(options=Options()))", 0)],
)
def test_an_older_cache_is_served_only_if_its_name_covers_every_input(tmp_path, options, hits):
    shutil.copytree(GOLDEN / "caches-by-code", tmp_path / "stored")
    assert run(tmp_path, TYPICAL.format(options=options)) == f"[0. 2. 4.] {hits}"


READER = """
    import os, sys, warnings, ladle
    from itertools import islice
    make = lambda: ladle.Loader(range(8), 2, prepare=hex, cache=ladle.Cache("1MB", "cache"))
    os.mkdir("cache")
    list(islice(make(), int(sys.argv[1])))
    for name in os.listdir("cache"):
        os.chmod(f"cache/{name}", 0o444)
    os.chmod("cache", 0o555)
    if os.getuid() == 0:
        # Root may write anywhere. It gives that up, and keeps the right to read its own files.
        import ctypes
        header, no_rights = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, no_rights) == 0
    with warnings.catch_warnings(record=True) as caught:
        loader = make()
        assert [text for batch in loader for text in batch] == list(map(hex, range(8)))
    print(loader.stats.cache_hits, *(str(one.message).split(".")[0] for one in caught))
"""


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        (4, "8"),
        (1, "2 The cache is read-only, and lacks sample 2"),
        (0, "0 The cache is read-only, and lacks sample 0"),
    ],
)
def test_a_read_only_folder_serves_what_it_holds(tmp_path, batches, expected):
    assert run(tmp_path, READER, batches) == expected


def test_a_table_keeps_the_name_of_its_cache():
    import pandas
    import polars
    import pyarrow

    kinds = pyarrow.table, pandas.DataFrame, polars.DataFrame
    keys = [content_key(as_reader(kind({"a": [1, 2, 3, 4]}), "source"), "") for kind in kinds]
    assert keys == [*["e0522274e7c33d304d6e0b6168324e38"] * 2, "9cd8c2bf5a49be629c7a40fc93539a03"]
