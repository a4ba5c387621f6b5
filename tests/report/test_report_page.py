"""A report in headless Chromium, at the widths of a phone, a tablet and a desk."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from support.clock import use_clock

import ladle

WIDTHS = [320, 700, 1300]
AWKWARD = [
    "</title></bdi><script>document.title = 'ran'</script>",
    '"><img src="absent.png"> &amp; <!-- é 漢字',
    "wide" * 90,
]
IMAGE = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
# The report has no script, so a page around it does the measuring.
MEASURE = """
const measure = ({contentDocument: page, contentWindow: view}) => {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const overlap = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const pixels = image => {
    const [width, height] = [image.naturalWidth, image.naturalHeight];
    const canvas = new OffscreenCanvas(width, height).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(0, 0, width, height).data];
  };
  return {
    title: page.title,
    heading: page.querySelector("h1").textContent,
    texts: all("bdi, p span").map(element => element.textContent),
    active: all("script, iframe, object, a, base").length,
    addresses: all("[src], [href]").map(element => (element.src || element.href).slice(0, 5)),
    requests: view.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    outside: all(".card").flatMap(card => all("span, img, td, bdi", card).filter(
      inner => box(inner).left < box(card).left || box(inner).right > box(card).right
    )).length,
    collisions: all(".plot").flatMap(plot => all("span", plot).filter(
      one => all("span", plot).some(other => one != other && overlap(box(one), box(other)))
    )).map(label => label.textContent),
    charts: Object.fromEntries(all("figure:has(svg)").map(figure => [
      figure.id, Math.max(...all("polygon", figure).map(shape => box(shape).height))
    ])),
    images: all("img").map(image => ({width: box(image).width, pixels: pixels(image)})),
  };
};
onload = () => {
  document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(measure));
};
"""


def write_report(path):
    rows = [{"image": IMAGE, AWKWARD[1]: words} for words in AWKWARD] * 40
    loader = ladle.Loader(rows, 2, shard=ladle.Shard(0, 3), echo=ladle.Echo(2))
    ledger = ladle.Ledger(len(rows))
    report = ladle.Report(loader, ledger, title=AWKWARD[0], hardest=3)
    for batch in loader.batches():
        ledger.record(batch, np.ones(len(batch)))
        report.record()
    ledger.record([0, 1, 2], [900.0, 800.0, 700.0], [f"{words}!" for words in AWKWARD])
    report.save(path)


@pytest.fixture
def views(tmp_path, monkeypatch):
    browsers = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    if (browser := next(filter(None, browsers), None)) is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Chromium is not on PATH.")
    # The labels of the axes depend on the time, so each look at the clock takes a second.
    use_clock(itertools.count(0.0).__next__, monkeypatch.setattr)
    write_report(tmp_path / "report.html")
    frames = "".join(f'<iframe src="report.html" width="{width}"></iframe>' for width in WIDTHS)
    (tmp_path / "around.html").write_text(f"<script>{MEASURE}</script><body>{frames}</body>")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--disable-dev-shm-usage"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path}/profile", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [browser, *flags, (tmp_path / "around.html").as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    measured = re.search(r"<body>(\[.*\])</body>", done.stdout, re.DOTALL)
    assert measured, done.stdout + done.stderr
    return json.loads(html.unescape(measured[1]))


def test_the_page(views):
    """One test, so that one browser is started however the tests are dealt out."""
    assert len(views) == len(WIDTHS)
    for view in views:
        assert view["title"] == view["heading"] == AWKWARD[0]
        assert {*AWKWARD, *(f"{words}!" for words in AWKWARD)} <= set(view["texts"])
        assert (view["active"], view["requests"], set(view["addresses"])) == (0, 0, {"data:"})
        assert (view["overflow"], view["outside"], view["collisions"]) == (0, 0, [])
        names = ["throughput", "waiting", "batch-size", "echo", "shares", "losses"]
        assert list(view["charts"]) == names
        assert min(view["charts"].values()) > 20
        assert len(view["images"]) == 3
        for image in view["images"]:
            assert image["width"] > 80
            np.testing.assert_array_equal(np.reshape(image["pixels"], (9, 12, 4))[..., :3], IMAGE)
