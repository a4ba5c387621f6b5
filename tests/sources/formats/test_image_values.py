"""The values of an image arrive as stored, or a warning says what is lost."""

import io
import pickle
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image
from support.records import tar, written

import ladle

HEIGHT, WIDTH = 5, 8


def values(dtype, channels=1, most=None):
    """Random values that reach both ends of their range."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if most is None else (0, most)
    shape = HEIGHT, WIDTH, channels
    pixels = np.random.default_rng(0).integers(low, high, shape, dtype, endpoint=True)
    pixels[0, 0], pixels[0, 1] = low, high
    return pixels


def packed_rows(pixels, bits, order=">"):
    if bits >= 8:
        return [row.astype(row.dtype.newbyteorder(order)).tobytes() for row in pixels]
    return [np.packbits(np.unpackbits(row, axis=1)[:, -bits:]).tobytes() for row in pixels]


def png(pixels, bits, colour, *extra):
    # Each row holds its difference from the row above, so the decoder must undo a filter.
    rows = np.array([list(row) for row in packed_rows(pixels, bits)], np.uint8)
    rows = np.insert(np.diff(rows, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    header = b"IHDR" + struct.pack(">IIBBxxx", WIDTH, HEIGHT, bits, colour)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, *extra, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND")
    )


def tiff(pixels, order, deflate, photometric, bits=None, extra=(), planar=False):
    bits, channels = bits or pixels.itemsize * 8, pixels.shape[2]
    planes = np.split(pixels, channels, axis=2) if planar else [pixels]
    strips = [b"".join(packed_rows(plane, bits, order)) for plane in planes]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    tags = {
        256: [WIDTH],
        257: [HEIGHT],
        258: [bits] * channels,
        259: [8 if deflate else 1],
        262: [photometric],
        273: np.cumsum([8, *sizes[:-1]]).tolist(),
        277: [channels],
        278: [HEIGHT],
        279: sizes,
        284: [1 + planar],
        338: extra,
        320: list(range(0, 768 * 64, 64)) * (photometric == 3),
        339: ["uif".index(pixels.dtype.kind) + 1] * channels,
    }
    body, entries = b"".join(strips), []
    for tag, numbers in sorted(tags.items()):
        data = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(data) > 4:
            data, body = struct.pack(f"{order}I", 8 + len(body)), body + data
        entries += [struct.pack(f"{order}HHI4s", tag, 3, len(numbers), data)] * bool(numbers)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def netpbm(pixels, maxval, plain):
    kind = (2 if plain else 5) + (pixels.shape[2] == 3)
    text = b"# a comment 7\n" + " ".join(map(str, pixels.ravel())).encode()
    body = text if plain else b"".join(packed_rows(pixels, 8))
    return b"P%d %d %d %d\n" % (kind, WIDTH, HEIGHT, maxval) + body


def saved(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def with_palette(pixels):
    image = Image.fromarray(pixels[..., 0])
    image.putpalette(np.random.default_rng(1).bytes(768))
    return image


def files():
    """Yield a name, a file, its values, and the warning that `channels=3` gives."""
    palette = b"PLTE" + np.random.default_rng(1).bytes(768)
    for bits in (1, 2, 4, 8):
        pixels = values("u1", most=2**bits - 1)
        scaled = "another range" if bits in (2, 4) else None
        yield f"png grey {bits}", png(pixels, bits, 0), pixels, scaled
        own = palette[: 4 + 3 * 2**bits]
        yield f"png palette {bits}", png(pixels, bits, 3, own), pixels, None
        clear = png(pixels, bits, 3, own, b"tRNS\x80")
        yield f"png clear palette {bits}", clear, pixels, "transparency"
        for photometric in (0, 1):
            data = tiff(pixels, "<", False, photometric, bits)
            yield f"tiff grey {bits} {photometric}", data, pixels, scaled
    for colour, channels in ((0, 1), (2, 3), (4, 2), (6, 4)):
        pixels = values("u2", channels)
        yield f"png 16 x{channels}", png(pixels, 16, colour), pixels, "16-bit"
        pixels, loss = values("u1", channels), "transparency" if colour > 2 else None
        yield f"png 8 x{channels}", png(pixels, 8, colour), pixels, loss
    for dtype, channels, photometric, extra, loss in (
        *(("u2", 1, 1, (), "16-bit"), ("u2", 3, 2, (), "16-bit"), ("u2", 4, 2, (2,), "16-bit")),
        *(("u2", 4, 2, (1,), "16-bit"), ("u2", 4, 5, (), "16-bit"), ("u1", 4, 5, (), None)),
        *(("u1", 4, 2, (1,), "transparency"), ("u1", 2, 1, (2,), "transparency")),
        *(("u1", 2, 3, (2,), "transparency"), ("u1", 1, 3, (), None)),
        *(("i1", 1, 1, (), "another range"), ("i2", 1, 1, (), "refused")),
        *(("i4", 1, 1, (), "refused"), ("u4", 1, 1, (), "refused"), ("f4", 1, 1, (), "refused")),
    ):
        pixels = values("i2").astype("f4") / 3 if dtype == "f4" else values(dtype, channels)
        for order in "<" if dtype == "u4" else "<>":
            for deflate in (False, True):
                name = f"tiff {order}{dtype} x{channels} {photometric} {extra} {deflate}"
                yield name, tiff(pixels, order, deflate, photometric, extra=extra), pixels, loss
    pixels = values("u1", 3)
    yield "tiff planes", tiff(pixels, "<", False, 2, planar=True), pixels, None
    for maxval, loss in ((20, "another range"), (255, None), (4095, "16-bit"), (65535, "16-bit")):
        for channels in (1, 3):
            pixels = values("u1" if maxval < 256 else "u2", channels, maxval)
            for plain in (False, True):
                yield (
                    f"pnm {maxval} x{channels} {plain}",
                    netpbm(pixels, maxval, plain),
                    pixels,
                    loss,
                )
    pixels = values("u1", most=1)
    yield "pbm", b"P4 8 5\n" + b"".join(packed_rows(pixels, 1)), pixels, None
    yield "pbm plain", b"P1 8 5\n" + (pixels + 48).tobytes(), pixels, None
    pixels = values("u1")
    for kind in ("GIF", "BMP"):
        yield kind, saved(with_palette(pixels), kind, optimize=False), pixels, None
    pixels = values("u1", 4)
    data = saved(Image.fromarray(pixels), "WEBP", lossless=True, exact=True)
    yield "webp", data, pixels, "transparency"


FILES = {name: rest for name, *rest in files()}
DEPTH, MASK = values("u2"), values("u1", most=3) * 50


def same(got, expected):
    return got.dtype == expected.dtype and np.array_equal(got, expected)


def warned(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = read()
    return result, [str(own.message) for own in caught if own.category is UserWarning]


@pytest.mark.parametrize("name", FILES)
def test_values_are_kept_or_their_loss_is_told(name, tmp_path):
    data, pixels, loss = FILES[name]
    written(tmp_path / "a.png", data)
    shard = written(tmp_path / "x.tar", tar([("a.png", data)]))
    assert same(ladle.ImageFolder(tmp_path, channels="stored")[0][0], pixels)
    assert same(ladle.Tar(shard, channels="stored")[0]["png"], pixels)
    image = ladle.ImageFolder(tmp_path, channels="stored", decode=False)[0][0]
    image = pickle.loads(pickle.dumps(image))
    assert same(image.decode(box=(1, 2, 3, 4)), pixels[1:4, 2:6])
    assert same(image.decode((10, 24)), pixels.repeat(2, 0).repeat(3, 1))
    for source, key in ((ladle.ImageFolder(tmp_path), 0), (ladle.Tar(shard), "png")):
        if loss == "refused":
            with pytest.raises(ladle.FormatError, match='channels="stored"'):
                source[0]
            continue
        got, messages = warned(lambda: [source[0][key] for _ in range(2)])  # noqa: B023
        assert (got[0].dtype, got[0].shape) == (np.uint8, (HEIGHT, WIDTH, 3))
        assert len(set(messages)) == len(messages)
        assert loss in messages[0] and '"stored"' in messages[0] if loss else not messages


@pytest.mark.parametrize("name", ["png 16 x1", "png 16 x3", "pnm 65535 x1 False"])
def test_own_channels_stay_eight_bits(name, tmp_path):
    data, pixels, _ = FILES[name]
    source = ladle.Tar(written(tmp_path / "x.tar", tar([("a.png", data)])), channels=None)
    with pytest.warns(UserWarning, match="a.png has 16-bit"):
        assert same(source[0]["png"], (pixels >> 8).astype(np.uint8))


def test_own_channels_of_a_palette_are_its_class_numbers(tmp_path):
    shard = written(tmp_path / "x.tar", tar([("a.png", saved(with_palette(MASK), "PNG"))]))
    assert same(ladle.Tar(shard, channels=None)[0]["png"], MASK)
    with pytest.warns(UserWarning, match="class numbers"):
        ladle.Tar(shard, channels=1)[0]


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "WEBP", "PNG"])
@pytest.mark.parametrize("channels", [3, "stored"])
def test_later_frames_are_told_of(kind, channels, tmp_path):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    written(tmp_path / "a.gif", saved(first, kind, save_all=True, append_images=[second]))
    with pytest.warns(UserWarning, match="only the first"):
        ladle.ImageFolder(tmp_path, channels=channels)[0]


def test_what_pillow_cannot_give_is_told_of(tmp_path):
    written(tmp_path / "a.tif", tiff(values("u2", 4), "<", False, 2, extra=(0,)))
    with pytest.warns(UserWarning, match="extra bands"):
        assert same(ladle.ImageFolder(tmp_path, channels="stored")[0][0], values("u2", 4)[..., :3])
    for deflate, channels in ((False, 3), (False, "stored"), (True, "stored")):
        written(tmp_path / "a.tif", tiff(values("u2", 3), "<", deflate, 2, planar=True))
        with pytest.raises(ladle.FormatError, match="colour planes"):
            ladle.ImageFolder(tmp_path, channels=channels)[0]


def test_class_numbers_are_never_blended(tmp_path):
    written(tmp_path / "grey.png", png(MASK, 8, 0))
    written(tmp_path / "palette.png", saved(with_palette(MASK), "PNG"))
    rng, results = np.random.default_rng(0), []
    for index in range(2):
        for options in ({"resize": 3}, {"resize": 17, "crop": 9}, {"crop": 11}):
            results.append(ladle.ImageFolder(tmp_path, channels="stored", **options)[index][0])
        image = ladle.ImageFolder(tmp_path, channels="stored", decode=False)[index][0]
        results += [image.random_crop(7, rng, area=(0.1, 1)) for _ in range(20)]
    assert set(np.concatenate(results, axis=None).tolist()) == {0, 50, 100, 150}


@pytest.mark.parametrize("workers", [0, ladle.Threads(2), ladle.Processes(1)])
def test_batches_keep_sixteen_bits(workers, tmp_path):
    for index in range(4):
        written(tmp_path / f"{index}.png", png(DEPTH + index, 16, 0))
    source = ladle.ImageFolder(tmp_path, channels="stored", crop=(3, 4))
    expected = np.stack([DEPTH[1:4, 2:6] + index for index in range(4)])
    with ladle.Loader(source, 4, workers=workers, cache=ladle.Cache("1MB")) as loader:
        assert all(same(pixels, expected) for _ in range(2) for pixels, _ in loader)


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_a_loader_warns_once(workers, tmp_path):
    for index in range(8):
        written(tmp_path / f"{index}.png", png(DEPTH, 16, 0))
    with ladle.Loader(ladle.ImageFolder(tmp_path, crop=4), 2, workers=workers) as loader:
        assert len(warned(lambda: [*loader, *loader])[1]) == 1


def test_an_image_from_an_older_cache_decodes(tmp_path):
    written(tmp_path / "a.png", png(MASK, 8, 0))
    image = ladle.ImageFolder(tmp_path, decode=False)[0][0]
    data = png(DEPTH, 16, 0)
    image.__dict__ = {"data": data, "path": "a.png", "_channels": 1, "_max_pixels": 100}
    with pytest.warns(UserWarning, match="16-bit"):
        assert same(pickle.loads(pickle.dumps(image)).decode(), (DEPTH >> 8).astype(np.uint8))


def test_max_pixels_holds_after_scaling(tmp_path):
    tall = np.arange(60_000).astype(np.uint8).reshape(-1, 1)
    written(tmp_path / "a.png", saved(Image.fromarray(tall), "PNG"))
    image, rng = ladle.ImageFolder(tmp_path, decode=False)[0][0], np.random.default_rng(0)
    for read in (
        lambda: ladle.ImageFolder(tmp_path, resize=256)[0],
        lambda: ladle.ImageFolder(tmp_path, resize=256, channels="stored")[0],
        lambda: image.decode(100_000),
        lambda: image.random_crop(100_000, rng),
    ):
        with pytest.raises(ladle.FormatError, match=r"would be scaled.*max_pixels"):
            read()
    with pytest.raises(ValueError, match="max_pixels"):
        ladle.ImageFolder(tmp_path, crop=100_000)
    assert ladle.ImageFolder(tmp_path, resize=256, crop=224)[0][0].shape == (224, 224, 3)
    assert np.abs(image.decode((1, 60_000)) - 127.5).max() < 3
