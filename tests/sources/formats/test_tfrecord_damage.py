"""Damaged TFRecord files, and the kernel that must survive them."""

import gzip
import os
import shutil
import struct
import sys
import tracemalloc
import zlib

import pytest
from support import run
from support.records import example, header, record, records, refusal, rest, written
from tools import fuzz_tfrecords

import ladle
from ladle.sources.formats.tfrecord import fallback, kernel

ROWS = [{"id": index, "text": bytes([65 + index]) * 40} for index in range(10)]
DATA = records(ROWS)
SIZE = len(DATA) // 10

both_kernels = pytest.mark.parametrize("chosen", [kernel.chosen, fallback], ids=["c", "fallback"])


def changed(at, new=None, data=DATA):
    new = bytes([data[at] ^ 1]) if new is None else new
    return data[:at] + new + data[at + len(new) :]


FIFTH = 4 * SIZE
# The file, the record that is lost, and what is said of it.
DAMAGE = {
    "payload": (changed(FIFTH + 30), 4, "record does not match its checksum"),
    "name": (changed(FIFTH + 18), 4, "record does not match its checksum"),
    "checksum": (changed(5 * SIZE - 1), 4, "record does not match its checksum"),
    "first header": (changed(0), 0, "header"),
    "length": (changed(FIFTH), 4, "header, with its length"),
    "huge length": (changed(FIFTH, struct.pack("<Q", 2**62)), 4, "header, with its length"),
    "huge, signed length": (changed(FIFTH, header(2**39)), 4, "max_record_size is 268,435,456"),
    "long, signed length": (changed(FIFTH, header(2**27)), 4, "the file ends after"),
    "zeros": (changed(FIFTH, bytes(SIZE)), 4, "header"),
    "cut payload": (DATA[:-9], 9, f"the file ends after {SIZE - 9} of a record's {SIZE} bytes"),
    "cut header": (DATA[: 9 * SIZE + 5], 9, "ends inside a record's header"),
    "cut, then continued": (DATA[: FIFTH + 20] + DATA[5 * SIZE :], 4, "checksum"),
    "nested": (DATA[:FIFTH] + record(DATA)[:-1] + b"?" + DATA[5 * SIZE :], 4, "checksum"),
}


@both_kernels
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", DAMAGE)
def test_damage_costs_one_record(tmp_path, monkeypatch, chosen, pack, name):
    monkeypatch.setattr(kernel, "chosen", chosen)
    data, lost, message = DAMAGE[name]
    source = ladle.TFRecords(written(tmp_path / "file", pack(data)))
    assert len(source) == 10 and "1 damaged" in repr(source)
    assert list(source[9 - lost]) == ["id", "text"]
    with pytest.raises(ladle.FormatError, match=message) as caught:
        list(ladle.Loader(source, 4))
    error = caught.value
    assert (error.path, error.offset, error.id) == (str(tmp_path / "file"), lost * SIZE, lost)
    assert rest(source)[0] == [index for index in range(10) if index != lost]


@pytest.mark.parametrize("workers", [ladle.Threads(2), ladle.Processes(1)], ids=repr)
def test_skipping_under_workers(tmp_path, workers):
    source = ladle.TFRecords(written(tmp_path / "file", changed(FIFTH + 30)[:-1]))
    assert rest(source, workers=workers)[0] == [0, 1, 2, 3, 5, 6, 7, 8]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_no_cut_passes_in_silence(tmp_path, pack):
    data = pack(DATA[: 3 * SIZE])
    for cut in range(1, len(data)):
        try:
            source = ladle.TFRecords(written(tmp_path / "file", data[:cut]), bytes)
        except ladle.FormatError:
            continue
        # Nothing can tell a plain file that was cut between two records from a whole one.
        good = len(source) - (pack is not bytes or cut % SIZE > 0)
        assert [source[index] for index in range(good)] == list(map(example, ROWS[:good]))
        if good < len(source):
            refusal(source, good, "cut short|the file ends")


def test_damaged_gzip_keeps_what_came_before(tmp_path):
    packer = zlib.compressobj(wbits=31)
    half = packer.compress(DATA[: 5 * SIZE]) + packer.flush(zlib.Z_FULL_FLUSH)
    whole = half + packer.compress(DATA[5 * SIZE :]) + packer.flush()
    for data, good, message in (
        (changed(len(half), b"\x07", whole), 5, "invalid block type"),
        (changed(len(whole) - 6, data=whole), 10, "incorrect data check"),
        (whole + b"garbage", 10, "incorrect header check"),
    ):
        source = ladle.TFRecords(written(tmp_path / "file", data))
        assert refusal(source, good, f"{message}.*after decompression").offset == good * SIZE
        assert rest(source)[0] == list(range(good))


def test_a_long_record_is_never_loaded(tmp_path):
    path = written(tmp_path / "file", gzip.compress(records([b"a", bytes(2**26), b"b"]), 1))
    tracemalloc.start()
    source = ladle.TFRecords(path, bytes, max_record_size="1MiB")
    assert [source[0], source[2]] == [b"a", b"b"]
    refusal(source, 1, "claims 67,108,864 bytes, and max_record_size is 1,048,576")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    assert len(ladle.TFRecords(path, bytes)[1]) == 2**26


def test_other_files_are_refused_at_once(tmp_path):
    for data, message in (
        (b"a,b\n1,2\n" * 9, "starts with b'a,b"),
        (gzip.compress(b"a,b\n1,2\n" * 9), "starts with b'a,b"),
        (b"\x28\xb5\x2f\xfd" + bytes(range(40)), "compressed with zstd"),
    ):
        with pytest.raises(ladle.FormatError, match=f"not a TFRecord file.*{message}"):
            ladle.TFRecords(written(tmp_path / "file", data))


def test_files_without_checksums(tmp_path):
    payloads = list(map(example, ROWS))
    data = b"".join(struct.pack("<QI", len(own), 0) + own + bytes(4) for own in payloads)
    path = written(tmp_path / "file", data)
    with pytest.raises(ladle.FormatError, match="verify=False"):
        ladle.TFRecords(path)
    assert ladle.TFRecords(path, verify=False)[9]["id"] == 9


@both_kernels
def test_a_file_that_changes_under_a_source(tmp_path, monkeypatch, chosen):
    monkeypatch.setattr(kernel, "chosen", chosen)
    path = written(tmp_path / "file", DATA * 100)
    source, status = ladle.TFRecords(path), path.stat()
    assert source[999]["id"] == 9
    # Decay of the disk, which leaves the time alone.
    written(path, changed(FIFTH + 30) + DATA[::-1] + DATA * 98)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    refusal(source, 4, "does not match its checksum")
    refusal(source, 10, "not as it was when the file was indexed")
    # To touch the map now is a bus error.
    written(path, b"")
    with pytest.raises(ladle.FormatError, match="has changed since the source was made"):
        source[999]


def test_parsing_ahead_changes_nothing(tmp_path):
    rows = [{"id": index, "text": b"%d" % index * 50} for index in range(400)]
    data = records(rows)
    path = written(tmp_path / "file", changed(len(records(rows[:300])) + 30, data=data))
    loader, seen = ladle.Loader(ladle.TFRecords(path), 4), []
    with pytest.raises(ladle.FormatError, match="checksum") as caught:
        for step, batch in enumerate(loader):
            assert batch["text"] == [rows[index]["text"] for index in batch["id"]]
            seen += batch["id"].tolist()
            if step % 20 == 19:
                loader.batch_size += 1
    assert caught.value.id == 300 and seen == list(range(len(seen)))
    assert 0 <= 300 - len(seen) < loader.batch_size


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parsing_ahead_survives_a_fork_and_a_file_that_shrinks(tmp_path):
    written(tmp_path / "file", records({"id": n, "text": bytes(9000)} for n in range(2000)))
    code = """
        import os, ladle
        source = ladle.TFRecords("file")
        for _ in range(10):
            batches = iter(ladle.Loader(source, 100))
            next(batches), next(batches)
            if not os.fork():
                os._exit([int(data["id"][0]) for data in batches] != list(range(200, 2000, 100)))
            assert os.wait()[1] == 0
        os.truncate("file", 0)
        try:
            list(batches)
        except ladle.FormatError as error:
            print(error)
    """
    assert "has changed" in run(tmp_path, code)


def test_the_kernel_is_built():
    assert kernel.chosen is not fallback, "Install Ladle again, with a C compiler at hand."


@both_kernels
def test_the_checksum(chosen):
    # The check value of CRC-32C is 0xE3069283.
    assert (
        chosen.checksum(b"123456789")
        == ((0xE3069283 >> 15 | 0xE3069283 << 17) + 0xA282EAD8) % 2**32
    )


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_the_kernel_equals_its_twin_under_the_sanitizers():
    outcomes = fuzz_tfrecords.sanitized(seed=0, rounds=500)
    assert all(f"{outcome}: " in outcomes for outcome in range(5))
