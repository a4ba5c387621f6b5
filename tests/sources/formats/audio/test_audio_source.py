"""`Audio` as a source: its files, labels and rates, and what a loader does with it."""

import shutil
import threading

import numpy as np
import pytest
from support import assert_same, every_worker, ids_of, ship_by_value
from support.sounds import assert_close, folder, reference, sound

import ladle
from ladle.sources.formats.audio import decoding
from ladle.sources.reader import cores

ship_by_value(__name__)
FILES = {
    "no/0.wav": ("wav", 1600, 16_000),
    "no/deep/1.FLAC": ("flac", 4410, 22_050, 2),
    "yes/2.mp3": ("mp3", 14_400, 48_000),
    "yes/3.ogg": ("ogg", 3200, 8000),
}
LENGTHS = [800, 1600, 2400, 3200]


@pytest.fixture
def root(tmp_path):
    others = {"yes/3.txt": b"yes", "yes/._2.mp3": b""}
    return folder(tmp_path / "clips", {name: sound(*own) for name, own in FILES.items()} | others)


@pytest.fixture
def paths(root):
    return [str(root / name) for name in FILES]


def excerpt(sample, rng):
    return sample[0].random_crop(1000, rng), sample[1]


def test_a_folder_of_classes(root, paths):
    source = ladle.Audio(root, rate=8000)
    assert (source.classes, source.labels.tolist()) == (["no", "yes"], [0, 0, 1, 1])
    assert source.lengths.tolist() == LENGTHS and source.rates.tolist()[1:3] == [22_050, 48_000]
    assert [source.path(index) for index in range(4)] == source.locate(range(4)).files.tolist()
    assert source.path(-1) == paths[3] and repr(source) == "Audio(4 files, 8,000 Hz, 2 classes)"
    assert_close(source[1][0], reference(sound(*FILES["no/deep/1.FLAC"]), 8000), 0)
    assert type(source[2][1]) is int and ladle.Audio(root / "yes", rate=8000).classes == [""]
    assert ladle.Audio(root, rate=8000, classes=["yes", "x", "no"]).labels.tolist() == [2, 2, 0, 0]
    with pytest.raises(ValueError, match="'no', which classes does not name"):
        ladle.Audio(root, rate=8000, classes=["yes"])


def test_a_subset_keeps_what_is_known_of_its_clips(root, paths):
    whole = ladle.Audio(root, rate=8000)
    part, _ = ladle.split(whole, [3, 1])
    for name in ("lengths", "rates", "labels"):
        assert_same(getattr(part, name), getattr(whole, name)[part.ids])
    assert (part.classes, part.rate) == (["no", "yes"], 8000)
    assert ladle.split(ladle.Audio(paths, rate=8000), [3, 1])[0].labels is None


@pytest.mark.parametrize("decode", [True, False])
def test_it_passes_the_checks_of_a_source(root, decode):
    source = ladle.Audio(root, rate=8000, decode=decode)
    ladle.testing.check_source(source, workers=ladle.Threads(2))


def test_what_a_folder_leaves_out(root):
    folder(root, {"maybe/4.m4a": b""})
    with pytest.warns(UserWarning) as caught:
        assert ladle.Audio(root, rate=8000).classes == ["no", "yes"]
    assert "'.m4a'" in str(caught[0].message) and "in 'maybe'" in str(caught[1].message)
    with pytest.raises(FileNotFoundError, match=r"No audio files .*4\.m4a. Convert"):
        ladle.Audio(root / "maybe")
    shutil.rmtree(root / "maybe")
    with pytest.raises(ValueError, match=r"stray\.wav is in no class"):
        ladle.Audio(folder(root, {"stray.wav": sound()}), rate=8000)


def test_lists_and_globs_have_no_labels(root, paths):
    source = ladle.Audio([paths[3], root / "no/0.wav", paths[3]], rate=8000)
    assert [len(waveform) for waveform in source] == source.lengths.tolist() == [3200, 800, 3200]
    assert source.labels is None and source.classes is None
    assert ladle.Audio(root / "*/[02].*", rate=8000).lengths.tolist() == [800, 2400]


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars", "pyarrow"])
def test_the_columns_of_a_table(library, paths):
    module = pytest.importorskip(library)
    columns = {"path": paths[::-1], "text": ["d", "c", "b", "a"], "score": np.float32([4, 3, 2, 1])}
    if library == "numpy":
        table = {name: np.array(column) for name, column in columns.items()}
    else:
        table = module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
    if library == "pandas":
        table.index = [3, 2, 1, 0]
    for name, wanted in (("text", ["d", "c", "b", "a"]), ("score", columns["score"])):
        source = ladle.Audio(table["path"], table[name], rate=8000)
        with ladle.Loader(source, 4, collate=ladle.Pad()) as loader:
            assert_same(loader.peek()[1], wanted)
    assert source.lengths.tolist() == LENGTHS[::-1]
    with pytest.raises(TypeError, match="Give its column of paths"):
        ladle.Audio(table)


def test_kinds_of_labels(paths):
    def batch_of(labels, **options):
        source = ladle.Audio(paths, labels, rate=8000, **options)
        return ladle.Loader(source, 4, collate=ladle.Pad(), workers=0).peek()[1].tolist()

    assert batch_of(range(4)) == [0, 1, 2, 3] and batch_of(np.eye(4)) == np.eye(4).tolist()
    assert batch_of([[1], [2, 3], [], [4]]) == [[1, 0], [2, 3], [0, 0], [4, 0]]
    assert batch_of(["b", "a", "b", "b"], classes=["a", "b"]) == [1, 0, 1, 1]
    assert batch_of([1, 0, 1, 1], classes=["a", "b"]) == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"labels": [0, 1]}, ValueError, "4 files and 2 labels"),
        ({"labels": "abcd"}, TypeError, "labels is a str"),
        ({"labels": 16_000}, TypeError, "labels is a int"),
        ({"labels": [0, None, 1, 2]}, ValueError, "Row 1 of labels is missing"),
        ({"labels": [0, 1, np.nan, 2]}, ValueError, "Row 2 of labels is missing"),
        ({"labels": list("abca"), "classes": ["a", "b"]}, ValueError, "Row 2 .* none of the"),
        ({"classes": ["a"]}, ValueError, "there are no labels"),
        ({"files": [b"RIFF\0"]}, TypeError, "Row 0 .* ladle.EncodedAudio"),
        ({"files": ["absent.wav"]}, FileNotFoundError, "absent.wav"),
        ({"rate": 0}, ValueError, "rate is 0"),
    ],
)
def test_wrong_arguments(options, error, match, paths):
    with pytest.raises(error, match=match):
        ladle.Audio(**{"files": paths, "rate": 8000} | options)


def test_mixed_rates_do_not_pass_in_silence(root, paths):
    with pytest.raises(
        ValueError, match=r"4 different rates: 1 at 8,000 Hz, such as .*3\.ogg.*rate="
    ):
        ladle.Audio(root)
    source = ladle.Audio(paths, rate="stored")
    assert source.rate is None and list(map(len, source)) == [own[1] for own in FILES.values()]
    parts = [ladle.Audio(paths[0]), ladle.Audio(paths[3])]
    for join in (ladle.Concat, ladle.Mix):
        with pytest.warns(UserWarning, match="8,000 Hz is joined with audio at 16,000 Hz"):
            join(parts)


def test_with_pad_and_no_workers_it_decodes_on_threads(root, monkeypatch):
    threads, decode = set(), decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda *own: threads.add(threading.current_thread()) or decode(*own)
    )
    before = threading.active_count()
    with ladle.Loader(ladle.Audio(root, rate=8000), 2, collate=ladle.Pad()) as loader:
        assert [x.shape for x, _ in loader] == [(2, 1600), (2, 3200)]
        assert threading.active_count() - before >= min(cores(), 32)
    assert threads and threading.current_thread() not in threads


@every_worker
def test_the_same_on_any_workers(workers, root):
    whole, encoded = (ladle.Audio(root, rate=8000, decode=decode) for decode in (True, False))
    long = ladle.Concat([encoded] * 4)
    for source, options in (
        (whole, {"order": ladle.Buckets(whole.lengths), "collate": ladle.Pad(mask=True)}),
        (long, {"shuffle": True, "augment": excerpt, "echo": ladle.Echo(2, buffer=8)}),
    ):
        with ladle.Loader(source, 2, workers=workers, **options) as loader:
            assert_same(list(loader), list(ladle.Loader(source, 2, workers=0, **options)))


def test_excerpts_are_new_each_epoch_also_from_a_cache(root, tmp_path):
    folder(root, {"yes/4.wav": sound(frames=600_000)})

    def epochs(**options):
        source = ladle.Audio(root, rate=options.pop("rate", 8000), decode=False)
        with ladle.Loader(source, 5, augment=excerpt, **options) as loader:
            return [x for _ in range(2) for x, _ in loader], loader.stats.cache_hits

    cache = ladle.Cache("10MB", path=tmp_path / "cache")
    (first, second), _ = epochs()
    assert not np.array_equal(first, second)
    for hits in (5, 10):
        assert_same(epochs(cache=cache), ([first, second], hits))
    assert epochs(cache=cache, rate=4000)[1] == 5


def test_a_state_holds_for_a_copy_and_for_no_other_files(root, tmp_path):
    def loader(root, rank=0, **options):
        source = ladle.Audio(root, rate=8000, **options)
        order = {"order": ladle.Buckets(source.lengths), "collate": ladle.Pad(), "workers": 0}
        return ladle.Loader(source, 1, shard=ladle.Shard(rank, 2), **order)

    wanted, stopped = [ids_of(loader(root, rank)) for rank in range(2)], loader(root)
    assert sorted(np.ravel(wanted)) == [0, 1, 2, 3]
    ids_of(stopped, 1)
    resumed = loader(shutil.copytree(root, tmp_path / "copy"), 1)
    resumed.load_state_dict(state := stopped.state_dict())
    assert ids_of(resumed) == wanted[1][1:]
    with pytest.raises(ladle.StateError, match="audio files"):
        loader(root, classes=["yes", "no"]).load_state_dict(state)


def test_open(root, paths):
    assert ladle.open(root, rate=8000).lengths.tolist() == LENGTHS
    assert type(ladle.open(paths[2])) is ladle.Audio
    folder(root, {"list.csv": b"path,text\nno/0.wav,no\n"})
    with pytest.warns(UserWarning, match="chose Csv, and leaves out 4 audio files"):
        assert type(ladle.open(root)) is ladle.Csv


def test_bytes_in_parquet(tmp_path):
    import pyarrow.parquet

    clips = [sound("flac"), sound("mp3", 9000, 48_000), b"?"]
    table = pyarrow.table({"audio": [{"bytes": data, "path": "x.wav"} for data in clips]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    loader = ladle.Loader(
        ladle.open(tmp_path),
        3,
        prepare=lambda row: ladle.EncodedAudio(row["audio"], rate=8000).decode(),
        collate=list,
        on_error="skip",
    )
    with pytest.warns(UserWarning):
        (waveforms,) = loader
    for waveform, data in zip(waveforms, clips[:2], strict=True):
        assert_close(waveform, reference(data, 8000))
    assert "In x.wav: it is cut short" in loader.stats.errors[2]
