"""TokenFiles reads flat arrays and Megatron's pairs."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.commands import facts
from support.range_server import range_server
from support.tokens import EOS, whole_documents, write_megatron

import ladle
from ladle.sources.formats.tokens import indexing
from ladle.sources.io.files import File
from ladle.sources.io.indexes import decode

GOLDEN = Path(__file__).parents[2] / "compatibility" / "golden"
DOCUMENTS = [[*range(50_000 + size, 50_000 + 2 * size), EOS] for size in (3, 0, 9, 1, 5)]
FLAT = np.concatenate(DOCUMENTS)


def listed(source):
    return [own.tolist() for own in source]


@pytest.fixture
def folder(tmp_path):
    FLAT.astype("u2").tofile(tmp_path / "flat.bin")
    np.save(tmp_path / "flat.npy", FLAT.astype("u8"))
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(FLAT)
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + FLAT.astype("<u2").tobytes())
    write_megatron(tmp_path / "pair", DOCUMENTS)
    sentences = [DOCUMENTS[0][:1], DOCUMENTS[0][1:], *DOCUMENTS[1:]]
    write_megatron(tmp_path / "sentences", sentences, [0, 2, 3, 4, 5], "<i4")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flat.bin", {"dtype": "uint16", "eos": EOS}),
        ("flat.npy", {"eos": EOS}),
        ("llmc.bin", {"eos": EOS}),
        *((name, {}) for name in ("pair", "pair.bin", "pair.idx", "sentences.bin")),
    ],
)
def test_every_form_gives_the_documents(folder, name, options):
    with range_server() as server:
        server.files = {f"/{path.name}": path.read_bytes() for path in folder.iterdir()}
        for root in (folder, server.url):
            source = ladle.TokenFiles(f"{root}/{name}", **options)
            assert listed(source) == DOCUMENTS
            assert source.lengths.tolist() == list(map(len, DOCUMENTS))
            for eos in (None, EOS):
                assert whole_documents(ladle.Pack(source, 4, eos=eos)) == dict(enumerate(DOCUMENTS))
            assert whole_documents(ladle.Pack(source, 4, eos=70_000))[1] == [EOS, 70_000]
    if name != "pair":
        assert listed(ladle.open(folder / name, **options)) == DOCUMENTS


def test_a_folder_gives_all_its_files(folder):
    (folder / "flat.bin").unlink()
    source = ladle.TokenFiles(folder, eos=EOS)
    assert listed(source) == DOCUMENTS * 4
    assert source.locate(11) == (str(folder / "pair.bin"), 1)
    padded = ladle.Loader(source, 2, collate=ladle.Pad()).peek()
    assert padded.tolist() == [DOCUMENTS[0], [EOS, 0, 0, 0]]
    assert facts(f"inspect {folder}/pair.bin --verify")["samples"] == 5


def test_no_token_is_lost_without_a_last_eos(tmp_path):
    np.save(tmp_path / "a.npy", [5, EOS, 6, 7])
    assert listed(ladle.TokenFiles(tmp_path, eos=EOS)) == [[5, EOS], [6, 7]]
    assert listed(ladle.TokenFiles(tmp_path)) == [[5, EOS, 6, 7]]
    pack = ladle.Pack(ladle.TokenFiles(tmp_path, eos=EOS), 8, eos=EOS)
    assert whole_documents(pack) == {0: [5, EOS], 1: [6, 7, EOS]}
    with pytest.warns(UserWarning, match="The token 9 is nowhere"):
        ladle.TokenFiles(tmp_path, eos=9)
    np.save(tmp_path / "a.npy", [[5, EOS], [6, 7]])
    assert listed(ladle.TokenFiles(tmp_path)) == [[5, EOS], [6, 7]]


@pytest.mark.parametrize(
    ("name", "options", "cut", "message"),
    [
        ("flat.bin", {}, None, "dtype='uint16'"),
        ("flat.bin", {"dtype": float}, None, "whole number"),
        ("flat.bin", {"dtype": "u2", "eos": 2**16}, None, "cannot hold it"),
        ("flat.bin", {"dtype": "u4"}, None, "ends within a token"),
        ("pair.bin", {"dtype": "u4"}, None, "holds uint16"),
        ("pair.bin", {}, "pair.bin", "lists 23 tokens, and there are 22"),
        ("pair.bin", {}, "pair.idx", "cut short"),
        ("llmc.bin", {}, "llmc.bin", "promises 23 tokens"),
        ("flat.npy", {}, "flat.npy", "cut short"),
        ("absent", {}, None, "No token files"),
    ],
)
def test_bad_input_is_refused(folder, name, options, cut, message):
    if cut:
        os.truncate(folder / cut, (folder / cut).stat().st_size - 2)
    with pytest.raises((ValueError, FileNotFoundError, ladle.FormatError), match=message):
        ladle.TokenFiles(folder / name, **options)


def test_version_1_of_each_index_is_as_it_was(folder):
    file = File.local(str(folder / "flat.npy"))
    arrays = {file: ladle.TokenFiles(file.path)._reader.arrays[0]}
    built = {
        indexing.HEADER: indexing.header(file, int),
        indexing.MEGATRON: indexing.megatron(File.local(str(folder / "sentences.idx")), int),
        indexing.ENDS: indexing.ends(arrays, EOS, file, int),
    }
    for kind, index in built.items():
        stored = decode((GOLDEN / f"{kind}.index").read_bytes())[1]
        assert stored.facts == index.facts
        assert listed(stored.arrays.values()) == listed(index.arrays.values())
