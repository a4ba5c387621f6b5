"""What TFRecords makes of sound files. TensorFlow writes some of them, and is the oracle."""

import gzip
import io
import pickle
import zlib

import numpy as np
import pytest
from PIL import Image
from support import assert_same, every_worker, flat, ids_of
from support.records import entry, example, feature, field, records, refusal, varint, written

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.tfrecord import fallback, kernel


@pytest.fixture(autouse=True, params=["c", "fallback"])
def _either_kernel(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(kernel, "chosen", fallback)


c_only = pytest.mark.parametrize("_either_kernel", ["c"], indirect=True)


@pytest.fixture
def source(tmp_path):
    def make(rows, *arguments, **options):
        return ladle.TFRecords(written(tmp_path / "file", records(rows)), *arguments, **options)

    return make


def whole(source):
    return ladle.Loader(source, len(source), workers=0).peek()


def listed(column):
    assert column.dtype == object and column.ndim == 1
    return [row.tolist() for row in column]


def tf_feature(kind, values):
    import tensorflow as tf

    return tf.train.Feature(**{f"{kind}_list": {"value": list(values)}})


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_examples_equal_tensorflows(tmp_path, compression):
    import tensorflow as tf

    rng, path = np.random.default_rng(0), str(tmp_path / "no extension")
    with tf.io.TFRecordWriter(path, compression) as writer:
        for row in range(40):
            features = {
                "int": tf_feature("int64", [[-(2**63), 2**63 - 1, -1, 0, 300][row % 5]]),
                "floats": tf_feature("float", [*rng.random(4), np.nan, -np.inf]),
                "bytes": tf_feature("bytes", [rng.bytes(row * 37)]),
                "raw": tf_feature("bytes", [rng.bytes(12)]),
                "ragged": tf_feature("int64", rng.integers(-500, 500, row % 4)),
                "naïve/words": tf_feature("bytes", [b"a", b"", b"c"][: row % 4]),
                **[{"rare": tf_feature("int64", [row])}, {"rare": tf.train.Feature()}, {}][row % 3],
            }
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    fixed = tf.io.FixedLenFeature
    schema = {
        "int": fixed((), tf.int64),
        "floats": fixed((2, 3), tf.float32),
        "bytes": fixed((), tf.string),
        "raw": fixed((), tf.string),
        "ragged": tf.io.RaggedFeature(tf.int64),
        "naïve/words": tf.io.RaggedFeature(tf.string),
        "rare": fixed((), tf.int64, default_value=-7),
    }
    stored = list(tf.data.TFRecordDataset(path, compression).as_numpy_iterator())
    theirs = tf.io.parse_example(stored, schema)
    given = {"floats": {"shape": (2, 3)}, "rare": {"default": -7}}
    given["raw"] = {"decode": "raw", "dtype": "int16"} | {"shape": 6}
    ours = whole(ladle.TFRecords(path, {name: {} for name in schema} | given))
    for name in ("int", "floats", "rare"):
        assert_same(ours[name], theirs[name].numpy())
    assert_same(ours["raw"], tf.io.decode_raw(theirs["raw"], tf.int16).numpy())
    assert ours["bytes"] == theirs["bytes"].numpy().tolist()
    assert listed(ours["ragged"]) == theirs["ragged"].to_list()
    assert ours["naïve/words"] == theirs["naïve/words"].to_list()
    assert whole(ladle.TFRecords(path, bytes)) == stored
    assert list(ladle.TFRecords(path)[0]) == sorted(schema)


def test_sequence_examples_equal_tensorflows(tmp_path):
    import tensorflow as tf

    rng, path = np.random.default_rng(0), str(tmp_path / "file")
    with tf.io.TFRecordWriter(path) as writer:
        for row in range(12):
            steps = {
                "frames": [tf_feature("float", rng.random(3)) for _ in range(row % 4)],
                "pair": [tf_feature("int64", [row + step]) for step in range(2)],
                "boxes": [tf_feature("int64", range(step + row % 2)) for step in range(row % 3)],
                "words": [tf_feature("bytes", [b"w%d" % step]) for step in range(row % 3)],
            }
            lists = {name: tf.train.FeatureList(feature=own) for name, own in steps.items() if own}
            message = tf.train.SequenceExample(
                context={"feature": {"id": tf_feature("int64", [row])}},
                feature_lists={"feature_list": lists},
            )
            writer.write(message.SerializeToString())
    ours, dense = ladle.TFRecords(path), tf.io.FixedLenSequenceFeature
    schema = {
        "frames": dense((3,), tf.float32, allow_missing=True),
        "pair": dense((), tf.int64),
        "boxes": tf.io.RaggedFeature(tf.int64),
        "words": dense((), tf.string, allow_missing=True),
    }
    for row, stored in enumerate(tf.data.TFRecordDataset(path)):
        context, theirs = tf.io.parse_single_sequence_example(
            stored, {"id": tf.io.FixedLenFeature((), tf.int64)}, schema
        )
        assert ours[row]["id"] == context["id"].numpy()
        assert_same(ours[row]["frames"], theirs["frames"].numpy())
        assert_same(ours[row]["pair"], theirs["pair"].numpy())
        assert [step.tolist() for step in ours[row]["boxes"]] == theirs["boxes"].to_list()
        assert ours[row]["words"] == theirs["words"].numpy().tolist()
    assert whole(ours)["pair"].shape == (12, 2)
    assert [frames.shape for frames in whole(ours)["frames"][:3]] == [(0, 3), (1, 3), (2, 3)]


def test_inferred_columns(source):
    data = whole(
        source(
            [
                {"one": 1, "two": [1.0, 2.0], "text": b"a", "gap": 2**53, "f": 0.5, "b": b"x"},
                {"one": -2, "two": [3.0, 4.0], "text": b"", "gap": None},
            ]
        )
    )
    expected = {
        "b": [b"x", None],
        "f": np.array([0.5, np.nan], np.float32),
        "gap": np.array([2**53, np.nan]),
        "one": np.array([1, -2]),
        "text": [b"a", b""],
        "two": np.array([[1, 2], [3, 4]], np.float32),
    }
    assert_same(data, expected)
    assert data["two"].flags.writeable


def test_the_schema_covers_every_record_of_every_file(tmp_path):
    written(tmp_path / "a", records([{"x": 1, "gone": 1.0}] * 30))
    written(tmp_path / "b", records([{"x": 1}] * 30 + [{"x": [1, 2], "late": b"!"}]))
    source = ladle.TFRecords(tmp_path)
    assert_same(source[0], {"gone": np.float32(1), "late": None, "x": np.array([1])})
    assert source[-1]["late"] == b"!" and np.isnan(source[-1]["gone"])


def test_given_columns(source):
    rows = [
        {"n": 3, "box": [1.0] * 8, "name": "é".encode(), "raw": b"\0\1\0\2", "pair": [1, 2]},
        {"n": 255, "box": None, "name": None, "raw": b"\1\0", "pair": []},
    ]
    features = {
        "n": {"dtype": "uint8", "shape": (1,)},
        "box": {"shape": (None, 4), "dtype": np.float64},
        "name": {"dtype": str, "default": "none"},
        "raw": {"decode": "raw", "dtype": ">u2"},
        "pair": {"shape": 2, "default": [8, 9]},
        "nowhere": {"default": 1.5},
    }
    data = whole(source(rows, features))
    assert list(data) == list(features)
    assert_same(data["n"], np.array([[3], [255]], np.uint8))
    assert_same(list(data["box"]), [np.ones((2, 4)), np.ones((0, 4))])
    assert data["name"] == ["é", "none"]
    assert_same(list(data["raw"]), [np.array([1, 2], np.uint16), np.array([256], np.uint16)])
    assert_same(data["pair"], np.array([[1, 2], [8, 9]]))
    assert_same(data["nowhere"], np.array([1.5, 1.5], np.float32))
    assert list(source(rows, ["raw", "n"])[0]) == ["raw", "n"]


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (None, {"dtype": "int64"}, "'x' is missing or empty. Give it a default"),
        ([], {"shape": ()}, "'x' is missing or empty"),
        ([1, 2], {"shape": ()}, r"has 2 values, and the shape \(\) takes 1"),
        (256, {"dtype": "uint8"}, "holds 256, which does not fit uint8"),
        (-1, {"dtype": "uint64"}, "holds -1, which does not fit"),
        (2**53 + 1, {"dtype": "float64"}, "does not fit float64"),
        (b"1", {}, "'x' does not hold integers"),
    ],
)
def test_a_record_that_does_not_fit(source, second, options, message):
    rows = source([{"x": 1}, {"x": second}, {"x": 1}], {"x": options})
    assert refusal(rows, 1, message).offset == len(records([{"x": 1}]))
    assert rows[2] == {"x": 1}
    with pytest.raises(ladle.FormatError) as caught:
        whole(rows)
    assert caught.value.id == 1


def test_other_misfits(source):
    refusal(source([{"x": 2**53 + 1}, {"x": None}]), 0, "does not fit float64.*a default")
    refusal(source([{"x": b"\xff"}], {"x": {"dtype": "str"}}), 0, "not UTF-8")
    refusal(source([{"x": b"abc"}], {"x": {"decode": "raw", "dtype": "i2"}}), 0, "multiple of 2")
    rows = [example({}, {"x": steps}) for steps in ([1, 2], [1], [1, [2, 3]])]
    refusal(source(rows, {"x": {"shape": 2}}), 1, "has 1 steps, not 2")
    with pytest.raises(ladle.FormatError, match="has 2 values") as caught:
        as_reader(source(rows, {"x": {"shape": [None]}})).gatherer()(np.arange(3))
    assert caught.value.offset == len(records(rows[:2]))


@c_only
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": "n"}, "Give a list of names"),
        ({"features": []}, "features is empty"),
        ({"features": {"n": "int64"}}, "Give a dict with any of"),
        ({"features": {"n": {"type": int}}}, "'type'. Use one of 'shape'"),
        ({"features": ["m"]}, "No record has the feature 'm'. Use one of 'b', 'f', 'n', 's'"),
        ({"features": {"f": {"dtype": "int64"}}}, "'f': it holds floats, and int64"),
        ({"features": {"b": {"dtype": "uint8"}}}, "Add decode='raw'"),
        ({"features": {"n": {"decode": "image"}}}, "it holds integers"),
        ({"features": {"b": {"decode": "jpeg"}}}, "Use one of 'raw', 'image'"),
        ({"features": {"b": {"decode": "image", "shape": (4, 4)}}}, "height, width"),
        ({"features": {"b": {"decode": "image", "dtype": float}}}, "an image is uint8"),
        ({"features": {"n": {"dtype": "complex64"}}}, "dtype is 'complex64'"),
        ({"features": {"n": {"shape": (2, None)}}}, "Only the first axis"),
        ({"features": {"n": {"shape": 0}}}, "Use 1 or more"),
        ({"features": {"n": {"default": 0.5}}}, "does not fit int64"),
        ({"features": {"n": {"default": [1, 2]}}}, "its default has the shape"),
        ({"features": {"b": {"default": 1}}}, "Give bytes or text"),
        ({"features": {"s": {"shape": ()}}}, "starts with the steps"),
        ({"verify": "no"}, "verify must be"),
        ({"max_record_size": "3GiB"}, "Use 2GiB or less"),
        ({"shuffle_window": "lots"}, "shuffle_window is 'lots'"),
    ],
)
def test_wrong_arguments(source, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        source([example({"n": 1, "f": 1.5, "b": b"x"}, {"s": [1]})], **arguments)


def test_every_spelling_that_protobuf_allows(source):
    unpacked = field(3, b"\x08" + varint(-5), field(1, varint(6), varint(7)), b"\x08\x08")
    floats = field(2, b"\x0d" + np.float32(1).tobytes()) + feature([2.0])
    payload = [
        b"\x78\x01" + field(9, b"unknown"),
        field(1, entry("ints", unpacked), entry("floats", floats), entry("twice", feature(1))),
        field(1, field(1, field(2, feature(b"value first")), field(1, b"backwards"))),
        field(1, entry("twice", feature(2)), entry("oneof", feature(b"dropped") + feature(4))),
        field(2, entry("twice", field(1, feature(3)))),
    ]
    data = {key: np.array(value).tolist() for key, value in source([b"".join(payload)])[0].items()}
    assert data == {
        "ints": [-5, 6, 7, 8],
        "floats": [1, 2],
        "backwards": b"value first",
        "oneof": 4,
        "twice": 2,
        "feature_lists/twice": [3],
    }


def test_records_that_are_not_examples(source):
    payloads = [b"plain text", b"", b"\xff" * 20]
    assert whole(source(payloads, bytes)) == payloads
    with pytest.raises(ladle.FormatError, match="Pass features=bytes"):
        source(payloads)
    refusal(source([{"x": 1}, b"\x0a\x7f"]), 1, "neither an Example nor")


def encoded(pixels, kind="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def test_images_of_16_bits(source):
    depth = np.array([[0, 200], [1000, 4095]], np.uint16)
    rows, image = [{"x": encoded(depth)}], {"decode": "image"}
    assert_same(whole(source(rows, {"x": image | {"dtype": "uint16"}}))["x"][0], depth[..., None])
    fixed = source(rows, {"x": image | {"dtype": "int32", "shape": (2, 2, 1)}})
    assert_same(whole(fixed)["x"], depth[None, ..., None].astype(np.int32))
    refusal(source(rows, {"x": image | {"dtype": "int8"}}), 0, "do not fit int8")
    with pytest.warns(UserWarning, match="feature 'x' has 16-bit values.*'dtype': 'uint16'"):
        source(rows, {"x": image})[0]


def test_images(source):
    pixels = np.random.default_rng(0).integers(256, size=(2, 4, 6, 3), dtype=np.uint8)
    rows = [{"x": encoded(image)} for image in pixels]
    image = {"decode": "image"}
    for options in (image, image | {"shape": (4, 6, 3)}):
        assert_same(whole(source(rows, {"x": options}))["x"], pixels)
    clip = example({}, {"x": [row["x"] for row in rows]})
    assert_same(whole(source([clip], {"x": image | {"shape": (2, 4, 6, 3)}}))["x"], pixels[None])
    grey = {"x": encoded(np.full((8, 8), 90, np.uint8), "JPEG")}
    filled = source([grey, {}], {"x": image | {"shape": (8, 8, 1), "default": 90}})
    assert_same(whole(filled)["x"], np.full((2, 8, 8, 1), 90, np.uint8))
    refusal(source(rows, {"x": image | {"shape": (4, 5, 3)}}), 0, r"shape \(4, 6, 3\), not")
    refusal(source(rows, {"x": image}, max_pixels=23), 0, "max_pixels=23")
    refusal(source([{"x": b"GIF?"}], {"x": image}), 0, "cannot be decoded")


def test_counting(tmp_path):
    for name, ids in (("a", range(3)), ("b", ()), ("c", range(3, 10))):
        written(tmp_path / f"{name}.tfrecord", records({"id": index} for index in ids))
    written(tmp_path / "dataset_info.json", b"{}")
    for paths in (tmp_path, f"{tmp_path}/*.tfrecord", sorted(tmp_path.glob("*.tfrecord"))):
        source = ladle.TFRecords(paths)
        assert [source[index]["id"] for index in range(len(source))] == list(range(10))
    assert flat(ids_of(ladle.Loader(source, 4, shuffle=True))) == flat(
        ids_of(ladle.Loader(range(10), 4, shuffle=True))
    )
    written(tmp_path / "b.tfrecord", records([{"id": 77}]))
    assert ladle.TFRecords(tmp_path)[3] == {"id": 77}
    assert len(ladle.TFRecords(written(tmp_path / "empty", b""), ["id"])) == 0


def test_compression_is_told_by_content(tmp_path):
    # The first length of these plain files spells the magic of gzip, and that of zlib.
    files = [records([bytes(size), b"b"]) for size in (0x088B1F, 0x9C78)]
    plain = records([b"a", b"b"])
    files += [
        zlib.compress(plain),
        gzip.compress(plain[:20]) + gzip.compress(plain[20:]) + bytes(9),
    ]
    for data in files:
        for name in ("x.gz", "x.tfrecord"):
            source = ladle.TFRecords(written(tmp_path / name, data), bytes)
            assert (len(source), source[1]) == (2, b"b")
    assert len(ladle.TFRecords(written(tmp_path / "x", gzip.compress(b"")))) == 0


RAGGED = [{"id": row, "x": list(range(row % 4)), "name": b"%d" % row} for row in range(20)]


@c_only
@every_worker
def test_lists_and_ragged_columns_under_workers(source, workers):
    first = source(RAGGED)
    both = ladle.Concat([ladle.split(first, [15, 5])[0], pickle.loads(pickle.dumps(first))])
    with ladle.Loader(both, 8, shuffle=True, workers=workers, last="pad") as loader:
        micros = [micro for batch in loader.batches() for micro in batch.microbatches(3)]
    assert sum(micro.mask.sum() for micro in micros) == 35
    for data in (micro.data for micro in micros):
        assert listed(data["x"]) == [RAGGED[row]["x"] for row in data["id"]]
        assert data["name"] == [RAGGED[row]["name"] for row in data["id"]]


@c_only
def test_padding_and_frameworks(source):
    import torch

    rows = source(RAGGED)
    padded = ladle.Loader(rows, 4, collate=ladle.Pad(-1)).peek()
    assert padded["x"].tolist() == [[-1] * 3, [0, -1, -1], [0, 1, -1], [0, 1, 2]]
    data = ladle.Loader(rows, 2, to="torch").peek()
    assert isinstance(data["id"], torch.Tensor) and data["name"] == [b"0", b"1"]


def test_a_state_follows_the_contents(tmp_path):
    def loader(name, data):
        return ladle.Loader(ladle.TFRecords(written(tmp_path / name, data)), 4, shuffle=True)

    first = loader("here", records(RAGGED))
    next(iter(first))
    moved = loader("there", gzip.compress(records(RAGGED)))
    moved.load_state_dict(first.state_dict())
    assert ids_of(moved) == ids_of(loader("here", records(RAGGED)))[1:]
    with pytest.raises(ladle.StateError):
        loader("other", records(RAGGED[::-1])).load_state_dict(first.state_dict())


@c_only
def test_a_disk_cache_follows_files_and_features(source, tmp_path):
    def first(rows, features):
        cache = ladle.Cache("1MB", tmp_path / "cache")
        return ladle.Loader(source(rows, features), 1, cache=cache).peek()["x"].tolist()

    assert first([{"x": 1}], ["x"]) == [1]
    assert first([{"x": 2}], ["x"]) == [2]
    assert first([{"x": 2}], {"x": {"shape": 1}}) == [[2]]
