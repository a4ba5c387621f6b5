"""States of listed images, audio, chosen rows and forecasting windows open in every release."""

import json
from pathlib import Path

import numpy as np

import ladle

GOLDEN = Path(__file__).parent / "golden"


def golden_sources():
    """The sources that saved the golden states. Neither they nor the files may ever change."""
    files = sorted(GOLDEN.glob("files/images/*/*.png"), reverse=True)
    clips = [GOLDEN / "clips/b/two.flac", GOLDEN / "clips/a/one.wav"] * 2
    series = {"x": np.arange(12.0), "size": np.arange(12) // 7, "offer": np.arange(12) % 2}
    windows = ladle.Windows(
        series, 3, 2, horizon=1, by="size", static="size", future="offer", min_size=1, align="end"
    )
    return {
        "Images": ladle.Images(files),
        "Images with numbers": ladle.Images(files, [0.5, 1, 2, 3]),
        "Images with text and masks": ladle.Images(files, list("abcd"), files),
        "Images with classes": ladle.Images(files, list("abab"), classes=["b", "a"]),
        "Audio": ladle.Audio(clips, list("abab"), rate=8000),
        "Audio of a folder": ladle.subset(ladle.Audio(GOLDEN / "clips", rate=8000), [2, 0, 0, 2]),
        "Arrow": ladle.Arrow(GOLDEN / "seven.arrow"),
        "where": ladle.Parquet(GOLDEN / "files/parquet", where={"v": [0, 2, 3, 7, 11]}),
        "Windows": windows,
    }


def loader_of(source):
    return ladle.Loader(source, 1, shuffle=True, collate=len)


def test_golden_states_open_and_know_their_contents():
    golden = json.loads((GOLDEN / "state-v2-media-and-rows.json").read_text())
    sources = golden_sources()
    assert sources.keys() == golden.keys()
    for name, source in sources.items():
        loader = loader_of(source)
        assert loader.state_dict()["data"] == golden[name]["state"]["data"], name
        loader.load_state_dict(golden[name]["state"])
        assert [batch.ids.item() for batch in loader.batches()] == golden[name]["next"], name
