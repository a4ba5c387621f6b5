"""Images in a notebook's grid, in the report, and in `ladle inspect`."""

import base64
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import facts, ladle_command
from support.pictures import differences, encoded, opened, photo, written
from support.records import records, tar

import ladle

PHOTOS = np.stack([photo(20, 24, seed) for seed in range(3)])
MASKS = PHOTOS[..., 0] // 64
PNGS = [encoded(pixels, "PNG") for pixels in PHOTOS]


def pictures(html):
    found = re.findall(r'src="data:image/png;base64,([^"]*)"', html)
    return [np.asarray(opened(base64.b64decode(own))) for own in found]


def grid(source, size=3, **options):
    with ladle.Loader(source, size, **options) as loader:
        return next(loader.batches())._repr_html_()


@pytest.mark.parametrize(
    "source", [PHOTOS, PNGS, {"x": PNGS}, [{"bytes": own, "path": "a"} for own in PNGS]]
)
def test_a_batch_shows_its_images(source):
    assert np.array_equal(pictures(grid(source)), PHOTOS)


@pytest.mark.parametrize("first", [False, True])
def test_normalised_images_share_one_scale(first):
    dimmed = PHOTOS // np.uint8([1, 2, 4])[:, None, None, None]
    dimmed[0, 0, :2] = [[0], [255]]
    html = grid(dimmed, batch_transform=ladle.Normalize(0.5, 0.2, channels_first=first))
    assert differences(pictures(html), dimmed).max() <= 1


def test_masks_boxes_labels_and_padding_show_too():
    source = {"mask": MASKS, "image": PHOTOS, "boxes": np.tile([2, 3, 9, 8], (3, 1, 1))}
    html = grid(source | {"name": ["<script>", "b", "c"]}, 4, last="pad")
    image, mask, *_ = pictures(html)
    assert (image[3, 2:9] == (255, 40, 40)).all() and np.array_equal(image[9:], PHOTOS[0, 9:])
    assert (
        len(np.unique(mask.reshape(-1, 3), axis=0)) == len(np.unique(MASKS[0])) and mask.max() > 99
    )
    assert "id 0 · &lt;script&gt;" in html and "<script" not in html and "padding ·" in html


def test_a_large_batch_shows_its_first_rows_and_other_data_shows_none():
    html = grid(np.zeros((40, 28, 28)), 40)
    assert len(pictures(html)) == 32 and "and 8 more rows" in html
    assert grid((np.zeros((20, 20)), ["text"] * 20), 20) is None
    assert grid([1, 2, 3], collate=lambda samples: object()) is None
    assert "cannot be shown" in grid([ladle.EncodedImage(own) for own in (*PNGS[:2], b"?")])


def hardest(source, tmp_path):
    loader, ledger = ladle.Loader(source, 1, workers=0), ladle.Ledger(3)
    ledger.record(next(loader.batches()), [1.0], [1])
    ladle.Report(loader, ledger).save(tmp_path / "report.html")
    return (tmp_path / "report.html").read_text("utf-8").partition('data-id="0"')[2]


def test_the_report_shows_images_with_their_masks_and_classes(tmp_path):
    files = written(tmp_path, {f"{n}.png": own for n, own in enumerate(PNGS)})
    masks = written(tmp_path, {f"m{n}.png": encoded(own, "PNG") for n, own in enumerate(MASKS)})
    for decode in (True, False):
        source = ladle.Images(files, [0, 1, 0], masks, classes=["ant", "bee"], decode=decode)
        image, mask = pictures(card := hardest(source, tmp_path))
        assert np.array_equal(image, PHOTOS[0]) and mask.shape == (20, 24, 3)
        assert all(f"<bdi>{text}</bdi>" in card for text in ("ant", "bee", "0.png"))
    assert np.array_equal(pictures(hardest(ladle.Images(files), tmp_path)), PHOTOS[:1])


def shard(kind, files, path):
    if kind in ("struct", "bytes"):
        column = [{"bytes": own, "path": None} for own in files] if kind == "struct" else files
        pq.write_table(pa.table({"png": column}), path := path / "a.parquet")
        return path, {}
    if kind == "tar":
        data = tar((f"{n}.png", own) for n, own in enumerate(files))
        return written(path, {"a.tar": data})[0], {"decode": False}
    return written(path, {"a.tfrecord": records({"png": own} for own in files)})[0], {}


@pytest.mark.parametrize("kind", ["struct", "bytes", "tar", "tfrecord"])
def test_the_report_and_the_command_know_images_in_any_container(kind, tmp_path):
    files = [PNGS[0], encoded(photo(30, 24)), PNGS[2][:-50]]
    path, options = shard(kind, files, tmp_path)
    assert np.array_equal(pictures(hardest(ladle.open(path, **options), tmp_path)), PHOTOS[:1])
    line = f"inspect {path}" + " -o decode=False" * bool(options)
    expected = {"formats": {"PNG": 2, "JPEG": 1}, "height": [20, 30], "width": [24, 24]}
    assert facts(line)["images"] == {"png": expected}
    assert "in 'png': 20 to 30 high and 24 wide" in ladle_command(line).out
    (fault,) = facts(f"{line} --verify", status=1)["damage"]
    assert (fault["id"], fault["path"]) == (2, str(path)) and "'png' of row 2" in fault["message"]
