"""What a report says. `test_report_page.py` has what a browser makes of it."""

import base64
import html
import io
import re
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from support import Calls
from support.clock import use_clock

import ladle
from ladle.report.formatting import duration, size
from ladle.report.history import MOST_POINTS, History


@pytest.fixture
def saved(tmp_path):
    def save(report):
        report.save(tmp_path / "report.html")
        return (tmp_path / "report.html").read_text("utf-8")

    return save


@pytest.fixture
def clock(monkeypatch):
    """The time, which moves only when a test adds to it."""
    now = [0.0]
    use_clock(lambda: now[0], monkeypatch.setattr)
    return now


def text(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


def tips(page, chart):
    return re.findall("<title>(.*?)</title>", re.search(f'id="{chart}".*?</figure>', page)[0])


def pictures(page):
    found = re.findall('src="data:image/png;base64,(.*?)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


def of_samples(source, prepare=None, predictions=None, **options):
    """A report in which the first sample is the hardest."""
    loader = ladle.Loader(source, 1, prepare=prepare)
    ledger = ladle.Ledger(len(loader))
    ledger.record(np.arange(len(ledger)), -np.arange(len(ledger), dtype=float), predictions)
    return ladle.Report(loader, ledger, **options)


def test_throughput_and_waiting(saved, clock):
    def read(index):
        clock[0] += 0.75 if index < 8 else 0
        return index

    loader = ladle.Loader(Calls(16, read), 4)
    next(iter(loader))
    loader.set_epoch(0)
    report = ladle.Report(loader)
    for _ in loader:
        clock[0] += 1
        report.record()
    clock[0] += 100
    page = saved(report)
    assert "samples a second 1.6 of the time spent waiting 60% samples 16 steps 4" in text(page)
    assert tips(page, "waiting")[1:3] == ["At 8 s: 75% waiting", "At 9 s: 0% waiting"]
    assert [tip.split()[3] for tip in tips(page, "throughput")] == ["1", "1", "4", "4"]
    assert "for 16 reads" in page and "one rank" in page and "echo factor was 1" in page


def test_steering_shows_when_it_happened(saved, clock):
    loader = ladle.Loader(np.arange(9000), 4, shard=ladle.Shard(1, 2), echo=ladle.Echo(1))
    shared = ladle.Loader(np.arange(9000), 4, shard=ladle.Shard(1, 2))
    report, of_shares = ladle.Report(loader), ladle.Report(shared)
    for step, _ in zip(range(1, 11), zip(loader, shared, strict=True), strict=False):
        clock[0] += 1
        if step == 3:
            loader.batch_size, shared.shares = 8, (3, 1)
        if step == 6:
            loader.echo_factor = 2.5
        report.record()
        of_shares.record()
    page = saved(report)
    assert tips(page, "batch-size") == ["From 0 s: 8", "From 3 s: 16"]
    assert tips(page, "echo") == ["From 0 s: 1", "From 6 s: 2.5"]
    shares = tips(saved(of_shares), "shares")
    assert shares[0] == "From 0 s: 4, 4 rows" and shares[-1].endswith(": 6, 2 rows")


def test_a_budget_of_tokens_shows_rows(saved, clock):
    loader = ladle.Loader(range(12), ladle.Tokens(16), order=ladle.Buckets([2] * 8 + [8] * 4))
    report, rows = ladle.Report(loader), []
    for batch in loader:
        clock[0] += 1
        rows.append(len(batch))
        report.record()
    assert [int(tip.split()[-1]) for tip in tips(saved(report), "batch-size")] == rows


def test_a_long_run_stays_small_and_exact(saved):
    loader = ladle.Loader(np.arange(10**6), 2)
    report, history = ladle.Report(loader), History(loader)
    for _ in islice(loader, 100_003):
        history.step()
        report.record()
    page = saved(report)
    assert MOST_POINTS // 2 < len(history.points()) <= MOST_POINTS + 1  # and one for the present
    assert "samples 200,006 steps 100,003" in text(page) and len(page) < 50_000


def test_a_report_moves_nothing_and_does_not_fix_the_rank(saved, monkeypatch):
    loader = ladle.Loader(np.arange(10), 2, shuffle=True)
    report = ladle.Report(loader, ledger := ladle.Ledger(10))
    page = saved(report)
    assert "No step was recorded" in page and "no finite loss" in page
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    ledger.record(next(batches := loader.batches()), [1.0, 1.0])
    before = loader.state_dict(), loader.stats
    report.record()
    assert "rank 1 of 2" in saved(report)
    assert (loader.state_dict(), loader.stats) == before and next(batches).step == 1


@pytest.mark.parametrize("low, high", [(0, 0), (-3, 5), (1e30, 1e30), (1, 1 + 1e-7), (-3e38, 3e38)])
def test_every_finite_loss_is_counted(saved, low, high):
    ledger = ladle.Ledger(9)
    ledger.record(np.arange(7), [low] * 4 + [high, np.nan, np.inf])
    page = saved(ladle.Report(ladle.Loader(range(9), 3), ledger, hardest=0))
    assert sum(int(tip.split()[-2]) for tip in tips(page, "losses")) == 5
    assert "2 samples is NaN or infinite: 5, 6." in page and "seen 7 of 9" in text(page)
    assert "hardest samples" not in page


def test_the_hardest_come_first(saved):
    ledger = ladle.Ledger(4)
    ledger.record([0, 1, 2], [0.5, 3, 1], [7, 8, 9], correct=[True, False, True])
    loader = ladle.Loader((["a", "b", "c", "d"], np.arange(4)), 2)
    assert text(saved(ladle.Report(loader, ledger, hardest=2))).endswith(
        "loss 3 id 1 input b label 1 predicted 8 wrong "
        "loss 1 id 2 input c label 2 predicted 9 right"
    )


def test_images_in_every_layout(saved):
    rgb = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    rgb[0, :2] = [[0], [255]]
    grey, rgba = rgb[..., 0], np.dstack([rgb, np.full((9, 12), 255, np.uint8)])
    Image.fromarray(rgb).save(encoded := io.BytesIO(), "PNG")
    holed = np.where(grey == 0, np.nan, grey / 255)
    pairs = [
        *((rgb, rgb), (rgba, rgba), (grey, grey), (grey[..., None], grey), (grey[None], grey)),
        *((rgb / 255, rgb), (rgb / 64 - 2, rgb), (holed, grey), (grey > 9, (grey > 9) * 255)),
        (rgb.transpose(2, 0, 1), rgb),
        ({"deep": [{"image": rgb}]}, rgb),
        (Image.fromarray(rgb), rgba),
        (encoded.getvalue(), rgb),
        (np.full((8, 1000, 3), 7, np.uint8), np.full((2, 200, 3), 7)),
    ]
    shown = pictures(saved(of_samples([sample for sample, _ in pairs])))
    for picture, (_, expected) in zip(shown, pairs, strict=True):
        np.testing.assert_array_equal(picture, expected)


def test_a_tensor_is_a_picture(saved):
    import torch

    samples = [torch.ones(3, 8, 9, dtype=torch.bfloat16), torch.ones(3, 8, 9, requires_grad=True)]
    np.testing.assert_array_equal(pictures(saved(of_samples(samples))), np.full((2, 8, 9, 3), 255))


def test_other_values_are_text(saved):
    samples = [np.zeros((128, 8)), np.arange(3), np.zeros((5, 9, 9)), b"\xff\xd8\xff", "a" * 9999]
    page = saved(of_samples(samples))
    assert not pictures(page) and "a" * 401 not in page
    assert all(part in text(page) for part in ["...] float64 (128, 8)", "[0, 1, 2]", "3 bytes"])


def test_prepare_and_show_make_pictures(saved):
    rows = np.arange(128, dtype=np.uint8).reshape(2, 64)
    square = lambda row: row.reshape(8, 8)  # noqa: E731
    for report in (of_samples(rows, square), of_samples(rows, show=square)):
        np.testing.assert_array_equal(pictures(saved(report)), rows.reshape(2, 8, 8))
    assert "some words" in saved(of_samples(["some words"], len))
    saved(of_samples(rows, show=lambda row: row.fill(0)))
    assert rows[1].all()


@pytest.mark.parametrize("decode", [True, False])
def test_an_image_folder_names_its_classes(saved, tmp_path, decode):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (9, 9)).save(tmp_path / name / f"{name}-1.png")
    dogs = ladle.Ledger(2).subset(ladle.ImageFolder(tmp_path, decode=decode), [1])
    page = saved(of_samples(dogs, predictions=[0]))
    assert "label dog file dog-1.png predicted cat" in text(page) and len(pictures(page)) == 1


def test_the_classes_and_files_of_joined_folders(saved, tmp_path):
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "cat" / "tom.png")
    cats = ladle.ImageFolder(tmp_path)
    for join in (ladle.Concat, ladle.Mix):
        page = saved(of_samples(join([cats, cats]), predictions=[0, 0]))
        assert text(page).count("label cat file tom.png predicted cat") == 2


def test_a_subset_as_long_as_its_whole_shows_the_samples_that_were_recorded(saved):
    loader = ladle.Loader(ladle.subset(["a", "b", "c"], [2, 0, 0]), 3)
    report = ladle.Report(loader, ledger := ladle.Ledger(3))
    ledger.record(next(loader.batches()), [3.0, 2.0, 2.0])
    ledger.record([1], [1.0])
    assert "loss 3 id 2 c loss 2 id 0 a loss 1 id 1 Cannot be shown" in text(saved(report))


def test_a_dataset_is_opened_and_closed(saved):
    closed = []

    class Opening(Calls):
        def open_worker(self, worker):
            self.function = lambda index: "opened"

        def close_worker(self):
            closed.append(True)

    assert text(saved(of_samples(Opening(2)))).count("opened") == 2 and closed == [True]


def test_samples_that_fail(saved):
    source = Calls(3, lambda index: 6 // index)
    assert "id 0 Cannot be shown. ZeroDivisionError" in text(saved(of_samples(source)))
    report = ladle.Report(loader := ladle.Loader(source, 3, on_error="skip"))
    with pytest.warns(UserWarning):
        list(loader)
    assert "Samples that failed id 0 Sample 0 failed" in text(saved(report))


def test_a_stream(saved):
    loader, ledger = ladle.Loader(ladle.Stream(lambda: iter(range(6))), 4), ladle.Ledger(6)
    report = ladle.Report(loader, ledger, hardest=1)
    for batch in loader.batches():
        ledger.record(batch, batch.data)
        report.record()
    assert text(saved(report)).endswith("loss 5 id 5")


def test_saving(tmp_path):
    report = ladle.Report(ladle.Loader(range(3), 1))
    (tmp_path / "latest").symlink_to(path := tmp_path / "new" / "run.html")
    report.save(str(tmp_path / "latest"))
    assert path.read_text().startswith("<!doctype html>") and list(path.parent.iterdir()) == [path]
    with pytest.raises(IsADirectoryError):
        report.save(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"loader": [1]}, TypeError, "ladle.Loader"),
        ({"ledger": "run.html"}, TypeError, "ladle.Ledger"),
        ({"ledger": ladle.Ledger(4)}, ValueError, "4 samples and the loader's source 3"),
        ({"title": 1}, TypeError, "title"),
        ({"hardest": -1}, ValueError, "hardest"),
        ({"show": 1}, TypeError, "show"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        ladle.Report(**{"loader": ladle.Loader(range(3), 1)} | options)


def test_words():
    assert list(map(size, [0, 1, 1023, 1536, 2**20 - 1, 2**90])) == [
        *("0 bytes", "1 byte", "1,023 bytes", "1.5 KiB", "1,024 KiB", "1,073,741,824 EiB")
    ]
    assert list(map(duration, [0, 0.0123, 59.9, 59.96, 3599.7, 5400, 90_000])) == [
        *("0 s", "12.3 ms", "59.9 s", "1 min", "1 h", "1 h 30 min", "1 d 1 h")
    ]
