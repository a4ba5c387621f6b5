"""Text is tokenised once, into token files that ranks and later runs share."""

import json
import multiprocessing
import os
from pathlib import Path
from unittest.mock import patch

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import flat
from support.commands import facts, refusal
from support.json_lines import PACKERS, lines
from support.tokens import EOS, Logged, by_byte, rows_of, texts, whole_documents

import ladle
from ladle.packing.tokenizing import pieces, sharing, store, token_file, tokenizer
from ladle.sources.io import unpacked
from ladle.sources.io.files import File

GOLDEN = Path(__file__).parents[1] / "compatibility" / "golden"
TEXTS = texts(120)
EXPECTED = {number: [*own, EOS] for number, own in enumerate(by_byte(TEXTS))}


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_CACHE_DIR", str(tmp_path / "cache"))
    for number in range(6):
        rows = [{"text": text, "n": number} for text in TEXTS[20 * number :][:20]]
        (tmp_path / f"{number}.jsonl").write_bytes(list(PACKERS.values())[number % 3](lines(rows)))
    return str(tmp_path / "*.jsonl")


def pack(files, tokenize, **options):
    return ladle.Pack(ladle.open(files), 32, tokenize=tokenize, eos=EOS, **options)


def test_a_file_is_tokenised_once(corpus, tmp_path):
    logged = Logged(tmp_path)
    pack(corpus.replace("*", "[0-3]"), logged)
    assert logged.seen() == [TEXTS[:80]]
    assert whole_documents(pack(corpus, logged)) == EXPECTED
    assert logged.seen() == [TEXTS[80:]]
    train, test = ladle.split(ladle.Jsonl(corpus, ["text"]), [100, 20])
    for part in (train, test):
        found = whole_documents(ladle.Pack(part, 9, tokenize=logged, field="text", seed=4))
        assert found == {number: EXPECTED[own][:-1] for number, own in enumerate(part.ids)}
    assert logged.seen() == []


def test_token_files_are_never_stale(corpus, tmp_path):
    def adding(number):
        return lambda batch: [[token + number for token in own] for own in by_byte(batch)]

    for number in (0, 5):
        assert whole_documents(pack(corpus, adding(number)))[0][0] == EXPECTED[0][0] + number
    (tmp_path / "0.jsonl").write_bytes(lines([{"text": "b", "title": "c"}]))
    assert whole_documents(pack(corpus, adding(0)))[0] == [2 + ord("b"), EOS]
    assert whole_documents(pack(tmp_path / "0.jsonl", adding(0), field="title")) == {0: [101, EOS]}
    for text in "xy":
        assert whole_documents(ladle.Pack([text], 4, tokenize=by_byte)) == {0: by_byte(text)[0]}


def test_a_new_file_costs_only_its_own_work_under_where(corpus, tmp_path):
    logged = Logged(tmp_path)
    for number, kept in [(0, 0), (1, 0), (1, 1)]:
        if not (path := tmp_path / f"{number}.parquet").exists():
            pq.write_table(pa.table({"text": TEXTS[10 * number :][:10], "n": [0, 1] * 5}), path, 4)
        documents = ladle.Parquet(tmp_path / "*.parquet", where={"n": kept})
        found = whole_documents(ladle.Pack(documents, 32, tokenize=logged, eos=EOS))
        assert found == {at: EXPECTED[2 * at + kept] for at in range(len(documents))}
    assert sorted(flat(logged.seen())) == sorted(TEXTS[:20])


def test_a_function_that_counts_or_names_the_folder_finds_its_token_files(corpus, tmp_path):
    seen, shift, run = [], [2], tmp_path / "run"

    def counting(batch):
        seen.extend(batch if run else ())
        return by_byte(batch, *shift)

    for files in (corpus.replace("*", "[0-3]"), corpus, corpus):
        pack(files, counting, token_dir=run / "tokens")
    assert seen == TEXTS
    seen.clear()  # as in the next run
    assert whole_documents(pack(corpus, counting, token_dir=run / "tokens")) == EXPECTED
    assert seen == []
    shift[0] += 1
    changed = pack(corpus, counting, token_dir=run / "tokens")
    assert whole_documents(changed)[0][0] == EXPECTED[0][0] + 1


def test_a_function_that_writes_to_a_file_is_warned_of(corpus, tmp_path):
    log = tmp_path / "calls.log"

    def logging(batch):
        log.write_text(batch[0])
        return by_byte(batch)

    with pytest.warns(UserWarning, match=r"calls\.log.*cache_key"):
        pack(corpus, logging)


def test_texts_in_memory_are_tokenised_once(corpus, tmp_path):
    logged = Logged(tmp_path)
    for source in (TEXTS, {"text": np.array(TEXTS)}, [{"text": own, "n": 0} for own in TEXTS]):
        assert whole_documents(ladle.Pack(source, 32, tokenize=logged, eos=EOS)) == EXPECTED
    assert logged.seen() == [TEXTS]


def test_an_interrupted_run_goes_on_within_a_file(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_FEWEST_BYTES", 500)
    pq.write_table(pa.table({"text": TEXTS}), path := tmp_path / "a.parquet", 10)
    logged = Logged(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        pack(path, Logged(tmp_path, fails_at=TEXTS[75]))
    (before,) = logged.seen()
    assert whole_documents(pack(path, logged)) == EXPECTED
    assert 60 <= len(before) <= 70 and before + flat(logged.seen()) == TEXTS


def test_a_token_file_that_is_not_whole_is_made_again(corpus, tmp_path):
    pack(corpus, logged := Logged(tmp_path), token_dir=tmp_path / "t")
    logged.seen()
    cut, changed, *_ = (tmp_path / "t").iterdir()
    cut.write_bytes(cut.read_bytes()[:-64])
    changed.write_bytes(changed.read_bytes().replace(b'"tokens"', b'"tokenz"'))
    assert whole_documents(pack(corpus, logged, token_dir=tmp_path / "t")) == EXPECTED
    assert len(flat(logged.seen())) == 40


def test_trouble_that_passes_is_not_stored_as_damage(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacked, "LARGE", 100)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "unpacked").touch()
    with pytest.raises(ladle.FormatError, match="cannot be unpacked"):
        pack(corpus, by_byte)
    (tmp_path / "cache" / "unpacked").unlink()
    assert whole_documents(pack(corpus, by_byte)) == EXPECTED


def test_a_remote_file_that_has_changed_is_refused(corpus, tmp_path):
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.jsonl"
    memory.pipe(url, lines([{"text": "a"}]))
    documents = ladle.open(url)
    memory.pipe(url, lines([{"text": "other"}]))
    with pytest.raises(ladle.FormatError, match="has changed"):
        ladle.Pack(documents, 4, tokenize=by_byte)


def test_a_folder_that_cannot_be_written_is_explained(corpus, tmp_path):
    with pytest.raises(OSError, match=r"Token files cannot be written to .*Give Pack a token_dir"):
        pack(corpus, by_byte, token_dir=tmp_path / "0.jsonl" / "tokens")


class Overtaken:
    """While it tokenises, another rank finishes all the token files."""

    def __init__(self, theirs=(), folder=None):
        self.theirs, self.folder = theirs, folder

    def cache_key(self):
        return 1

    def __call__(self, batch):
        for path in self.theirs:
            (self.folder / path.name).hardlink_to(path)
        return by_byte(batch)


def test_what_another_rank_has_made_is_found_at_once_and_left_alone(corpus, tmp_path):
    pack(corpus, Overtaken(), token_dir=tmp_path / "theirs")
    tokenize = Overtaken(list((tmp_path / "theirs").iterdir()), ours := tmp_path / "ours")
    with patch.object(
        store.Turns, "trying", autospec=True, side_effect=store.Turns.trying
    ) as turns:
        assert whole_documents(pack(corpus, tokenize, token_dir=ours)) == EXPECTED
    assert turns.call_count == 1
    assert [path.stat().st_nlink for path in ours.iterdir()] == [2] * 6


def rank_main(corpus, folder, rank, barrier, own_machine):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "3"}
    if own_machine:
        os.environ["LADLE_CACHE_DIR"] = str(folder / f"cache-{rank}")
    documents = ladle.open(corpus)
    barrier.wait()
    tokenize = Logged(folder, pause=0.1)
    made = ladle.Pack(documents, 32, tokenize=tokenize, eos=EOS, token_dir=folder / "t")
    assert whole_documents(made) == EXPECTED


@pytest.mark.parametrize("own_machine", [False, True])
def test_no_rank_tokenises_what_another_has(corpus, tmp_path, own_machine):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    ranks = [
        context.Process(target=rank_main, args=(corpus, tmp_path, rank, barrier, own_machine))
        for rank in range(3)
    ]
    for rank in ranks:
        rank.start()
    assert [(rank.join(), rank.exitcode)[1] for rank in ranks] == [0, 0, 0]
    seen = Logged(tmp_path).seen()
    assert len(seen) > 1 and sorted(flat(seen)) == sorted(TEXTS)
    assert {path.suffix for path in (tmp_path / "t").iterdir()} == {".tokens"}


def test_the_claim_of_a_killed_process_is_free_at_once(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("ladle.sources.io.indexes.claims.LEASE", 10**6)
    tokenize = Logged(tmp_path, kills_at=TEXTS[50])
    process = multiprocessing.get_context("spawn").Process(target=pack, args=(corpus, tokenize))
    process.start()
    process.join()
    assert list((tmp_path / "cache" / "tokens").glob("*.claim"))
    assert whole_documents(pack(corpus, Logged(tmp_path))) == EXPECTED
    assert sorted(flat(tokenize.seen())) == sorted(TEXTS)


def test_a_slow_function_gets_processes(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_SECONDS_FOR_PROCESSES", 0)
    monkeypatch.setattr(sharing, "own_resources", lambda: type("Machine", (), {"cores": 2}))
    logged = Logged(tmp_path, pause=0.01)
    assert whole_documents(pack(corpus, logged)) == EXPECTED
    seen = logged.seen()
    assert len(seen) > 1 and sorted(flat(seen)) == sorted(TEXTS)
    (tmp_path / "6.jsonl").write_bytes(lines([{"text": "a"}, {"text": 3}]))
    with pytest.raises(ladle.SampleError, match=r"^Document 121 \(row 1 of .*6\.jsonl") as caught:
        pack(corpus, logged, token_dir=tmp_path / "t")
    assert caught.value.id == 121


def test_token_files_may_be_remote(corpus, tmp_path):
    logged, folder = Logged(tmp_path), f"memory://{tmp_path.name}/tokens"
    for _ in range(2):
        assert whole_documents(pack(corpus, logged, token_dir=folder)) == EXPECTED
    assert logged.seen() == [TEXTS]


@pytest.mark.parametrize("folder", ["t", "memory://damaged"])
def test_a_bad_line_loses_only_itself(corpus, tmp_path, folder):
    path, folder = tmp_path / "bad.ndjson", folder if "//" in folder else tmp_path / folder
    path.write_text('{"text": "a"}\n{"text": "b\n{"text": "c"}\n{"title": "d"}\n{"text": "e"}\n')
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"2 of 5 documents.*bad\.ndjson.*line 2"):
            made = pack(path, by_byte, token_dir=folder)
        with pytest.raises(ladle.FormatError, match=r"Document 1 .*line 2"):
            list(ladle.Loader(made, 4))
        loader = ladle.Loader(made, 4, on_error="skip")
        with pytest.warns(UserWarning, match="Document 1"):
            found = whole_documents(rows_of(loader))
        assert found == {0: [99, EOS], 2: [101, EOS], 4: [103, EOS]}
        assert made.documents_in(list(loader.stats.errors)).tolist() == [1, 3]
        with pytest.raises(ladle.FormatError, match=r"bad\.ndjson. The document is row 3"):
            made[-1]


@pytest.mark.parametrize("last", [None, {"title": "b"}, {"title": "b", "n": 0}])
def test_the_field_does_not_depend_on_a_documents_neighbours(corpus, monkeypatch, last):
    monkeypatch.setattr(pieces, "_DOCUMENTS", 2)
    with pytest.warns(UserWarning, match="1 of 3 documents.*no value for 'text'"):
        made = ladle.Pack([{"text": "a", "title": "b"}] * 2 + [last], 2, tokenize=by_byte)
    assert whole_documents([made[0]]) == {0: [99], 1: [99]}


def test_texts_may_be_records_and_tokens_bytes(corpus):
    records = {"text": {"a": np.array([3, 4, 5]), "b": np.array([6, 7, 8])}}
    made = ladle.Pack(records, 4, tokenize=lambda batch: [bytes([*own.values()]) for own in batch])
    assert whole_documents(made) == {0: [3, 6], 1: [4, 7], 2: [5, 8]}


def test_a_text_that_fails_is_named():
    with pytest.raises(ladle.SampleError, match="Document 2 could not be tokenised"):
        ladle.Pack(["a", "b", 3, "d"], 4, tokenize=by_byte)
    with pytest.raises(ladle.SampleError, match=r"Document 1 of list\[2\] could not") as caught:
        ladle.Pack(ladle.Concat([["a", "b", "c"], ["d", 3]]), 4, tokenize=by_byte)
    assert caught.value.id is None


def test_a_function_may_give_further_fields(corpus):
    def chat(conversations):
        return [
            {"input_ids": [*ask, *answer], "labels": [-100] * len(ask) + answer}
            for ask, answer in conversations
        ]

    (row,) = ladle.Pack([{"turns": [[4, 5], [6]]}], 5, tokenize=chat, eos=EOS)
    assert row["labels"].tolist() == [-100, -100, 6, EOS, -100]


@pytest.fixture
def library_tokenizer():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    return tokenizer


def test_a_library_tokenizer_neither_truncates_nor_pads(corpus, tmp_path, library_tokenizer):
    tokens = [[*own.ids, EOS] for own in library_tokenizer.encode_batch(TEXTS)]
    library_tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    command = f"tokenize '{corpus}' --tokenizer {path}"
    said = facts(command)
    assert (said["documents"], said["tokens"]) == (120, sum(map(len, tokens)) - 120)
    assert (said["token_files"], said["made"], facts(command)["made"]) == (6, 6, 0)
    library_tokenizer.enable_truncation(3)
    library_tokenizer.enable_padding(length=50)
    assert whole_documents(pack(corpus, library_tokenizer, field="text")) == dict(enumerate(tokens))
    assert len(list((tmp_path / "cache" / "tokens").iterdir())) == 6
    assert library_tokenizer.truncation["max_length"] == 3


def test_long_texts_go_to_the_library_a_few_at_a_time(corpus, library_tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "_CHARACTERS", 8)
    tokens = [[*own.ids, EOS] for own in library_tokenizer.encode_batch(TEXTS)]
    assert whole_documents(pack(corpus, library_tokenizer)) == dict(enumerate(tokens))


def test_a_wrapper_of_a_tokenizer_is_called(corpus, library_tokenizer):
    class Wrapper:
        backend_tokenizer = library_tokenizer

        def __call__(self, batch):
            return by_byte(batch)

    assert whole_documents(pack(corpus, Wrapper())) == EXPECTED


def test_the_command_explains_a_file_that_is_no_tokenizer(corpus, tmp_path):
    for path in (tmp_path / "absent.json", tmp_path / "0.jsonl"):
        said = refusal(f"tokenize '{corpus}' --tokenizer {path}", 1)
        assert "cannot be read as a tokenizer.json" in said


def test_the_command_takes_a_function(corpus, tmp_path):
    facts(f"tokenize '{corpus}' --tokenizer support.tokens:by_byte --token-dir {tmp_path}/t")
    before = sorted((tmp_path / "t").iterdir())
    assert whole_documents(pack(corpus, by_byte, token_dir=tmp_path / "t")) == EXPECTED
    assert sorted((tmp_path / "t").iterdir()) == before
    assert "'text', 'n'" in refusal(
        f"tokenize '{corpus}' --tokenizer support.tokens:by_byte --field body", 1
    )


def test_version_1_of_a_token_file_opens():
    shard = token_file.opened(File.local(str(GOLDEN / "three-1.tokens")), 3)
    assert (shard.lengths.tolist(), shard.lasts.tolist()) == ([2, 0, 1], [70_000, 0, 9])
    fields = {name: own.read(0, 3).tolist() for name, own in shard.fields.items()}
    assert fields == {"input_ids": [5, 70_000, 9], "labels": [-100, 70_000, 9]}
    assert (shard.damage, shard.fits) == (
        [(1, 1, "It has no value for 'input_ids'.", None, None)],
        {"labels": (2, None)},
    )


def test_stored_token_files_are_found_by_the_same_names(tmp_path):
    from tokenizers import Tokenizer

    golden = json.loads((GOLDEN / "token-names-1.json").read_text())
    tokenizer = Tokenizer.from_str(json.dumps(golden["tokenizer"]))
    ladle.Pack(["a b", "b"], 4, tokenize=tokenizer, token_dir=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == golden["names"]
