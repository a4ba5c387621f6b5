"""A CSV file that reads in two ways gets a message, and input past a limit is refused."""

import bz2
import csv
import gzip
import io
import lzma
import random

import fsspec
import numpy as np
import pytest
from support.columnar import assert_same, whole

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.csv import header, text


@pytest.fixture
def save(tmp_path):
    def save(*contents):
        start = len(list(tmp_path.iterdir()))
        paths = [tmp_path / f"{start + number}.csv" for number in range(len(contents))]
        for path, data in zip(paths, contents, strict=True):
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return paths

    return save


def joined(rows, delimiter):
    return "".join(delimiter.join(row) + "\n" for row in rows)


def as_text(paths, **options):
    batch = whole(ladle.open(paths, **options))
    return [list(batch), *(list(map(str, row)) for row in zip(*batch.values(), strict=True))]


def numbered(*texts):
    return [["n", "text"], *([str(n), one] for n, one in enumerate(texts))]


STRAYS = {
    "tokens": [["word", "tag"], ["He", "O"], ['"', "O"], ["Oslo", "LOC"], ['"', "O"], ["a", "O"]],
    "neighbours": numbered("a", '"Come in.', 'Sit down."', "b"),
    "inches": numbered('"big', "plain", 'nail 5"', "b"),
    "never closed": numbered("a", '"b', "c"),
    "closed early": numbered('"Come in" she said', "c"),
    "other columns": [["a", "b"], ['"x', "y"], ["z", 'w"'], ["u", "v"], ["s", "t"]],
    "a pair between": [["a", "b", "c"], ["u", '"x', "v"], ['""', '"', "w"]],
    "header": [["a", '"b'], ["x", 'y"'], ["z", "w"]],
    "header, never closed": [["a", '"b'], ["x", "y"], ["z", "w"]],
    "header as a title": [['"a', "b"], ["x", 'y"'], ["z", "w"], ["u", "v"]],
    "one column": [["word"], ["He"], ['"'], ["Oslo"], ['"']],
}


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("case", STRAYS)
def test_stray_quotes_are_refused_and_can_be_read_as_text(case, delimiter, save):
    paths = save(joined(STRAYS[case], delimiter))
    with pytest.raises(ladle.FormatError, match="quoting=False"):
        ladle.Csv(paths)
    assert as_text(paths, quoting=False) == STRAYS[case]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("gap", [0, 3, 40])
def test_stray_quotes_far_into_a_remote_file(gap, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 256)
    rows = numbered(*["word"] * 300, '"open', *["word"] * gap, 'close"', "word")
    url = f"memory://{tmp_path.name}/a.tsv"
    with fsspec.open(url, "wb") as stream:
        stream.write(pack(joined(rows, "\t").encode()))
    with pytest.raises(ladle.FormatError, match="quoting=False"):
        ladle.Csv(url)
    assert as_text(url, quoting=False) == rows


@pytest.mark.parametrize(
    ("data", "quoted"),
    [
        ('n\ttext\n1\t"Hello."\n2\tplain\n', ["Hello.", "plain"]),
        ('n,text\n1,"Hello"\n2,a 5" nail\n', ["Hello", 'a 5" nail']),
        ('n,text\n1,"a,b"\n2,"c\n3,d\n4,e"\n', ["a,b", "c\n3,d\n4,e"]),
        ('text\n"one\ntwo"\nthree\n', ["one\ntwo", "three"]),
    ],
)
def test_quotes_that_may_be_text_give_a_warning(data, quoted, save):
    paths = save(data)
    with pytest.warns(UserWarning, match="quoting=False"):
        assert whole(ladle.Csv(paths))["text"] == quoted
    assert whole(ladle.Csv(paths, quoting=True))["text"] == quoted


def test_a_row_that_quotes_have_shortened_names_the_option(save):
    source = ladle.Csv(save('form\tlemma\ttag\na\ta\tX\n"\t"\tX\nb\tb\tX\n'))
    with pytest.raises(ladle.FormatError, match="quoting=False"):
        source[1]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("style", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_properly_quoted_text_gives_no_message(style, delimiter, save):
    rng = random.Random(0)
    pieces = ["word", "word", " ", ", ", "; ", "\n", "\n\n", '"', "."]
    samples = [["one\ntwo"], ["one\ntwo, three"], ["one, two\nthree, four", "five"]]
    samples.append(["x" + "".join(rng.choices(pieces, k=8)) for _ in range(300)])
    for texts in samples:
        for first in (range(len(texts)), ["ann"] * len(texts)):
            stream = io.StringIO()
            rows = [("a", "text"), *zip(first, texts, strict=True)]
            csv.writer(stream, delimiter=delimiter, quoting=style).writerows(rows)
            assert whole(ladle.Csv(save(stream.getvalue())))["text"] == texts


def test_quoting_names_a_disk_cache_only_where_it_is_off(save):
    paths = save('a,b\n"x",y\n')
    default, on, off = (
        as_reader(ladle.Csv(paths, quoting=one)).cache_identity() for one in (None, True, False)
    )
    assert default == on != off
    layout = "Layout(delimiter=None, skip_lines=None, names=None)"
    assert default[-1] == f"[({layout}, None, []), None, None]"
    with pytest.raises(TypeError, match="quoting is 3"):
        ladle.Csv(paths, quoting=csv.QUOTE_NONE)


def column(values):
    return "a,b\n" + "".join(f'"{one}",x\n' if "," in one else f"{one},x\n" for one in values)


LOSSES = [
    (["6,2", "27", "6,20"], "become one number"),
    (["6,2", "27", "3,14"], "decimal=','"),
    (["192.168.100.200", "172.217.160.110"], "decimal=','"),
    (["1.1", "1.9", "1.10"], "'1.1' and '1.10'"),
    (["12E3", "1200", "1e5"], "may be codes"),
    (["0.5", "9007199254740993"], "'9007199254740993', which changes"),
    (["0.5", "18446744073709551617.0"], "which changes"),
    (["9,007,199,254,740,993", "", "1,000,000"], "which changes"),
    (["1.5", "1e999"], "'1e999', which changes"),
    (["2024-01-05 10:00", "2024-01-05 10:00+02:00"], "with a zone"),
    (["9999-12-31", "2024-01-05 10:00:00.000000001"], "loses its nanoseconds"),
]


@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize(("values", "cause"), LOSSES, ids=range(len(LOSSES)))
def test_a_loss_is_told_and_text_avoids_it(values, cause, shards, save):
    paths = save(*(column([one]) for one in values)) if shards else save(column(values))
    with pytest.warns(UserWarning, match=cause):
        whole(ladle.Csv(paths))
    assert whole(ladle.Csv(paths, dtypes={"a": str}))["a"] == values


def test_distant_dates_do_not_overflow_beside_nanoseconds(save):
    paths = save(column(["9999-12-31"]), column(["2024-01-05 10:00:00.000001001"]))
    with pytest.warns(UserWarning, match="nanoseconds"):
        got = whole(ladle.Csv(paths))["a"]
    assert_same(got, np.array(["9999-12-31", "2024-01-05T10:00:00.000001"], "M8[us]"))


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["1.5", "2.50", "3", "3.0"], {}, [1.5, 2.5, 3, 3]),
        (["1e+05", "2", "6.02e23"], {}, [1e5, 2, 6.02e23]),
        (["0.5", "100000000000000000000.0"], {}, [0.5, 1e20]),
        (["1,5", "2,25"], {}, [1.5, 2.25]),
        (["6,2", "27", "6,20"], {"decimal": ","}, [6.2, 27, 6.2]),
        (["1.1", "1.10"], {"dtypes": {"a": float}}, [1.1, 1.1]),
        (["1", "0"], {"dtypes": {"a": bool}}, [True, False]),
    ],
)
def test_plain_numbers_give_no_message(values, options, expected, save):
    assert whole(ladle.Csv(save(column(values)), **options))["a"].tolist() == expected


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (["16777217"], "float32"),
        (["9007199254740993", ""], "float64"),
        (["9007199254740993", "1.0"], "int64"),
        (["1e39"], "float32"),
        (["70000"], "float16"),
        (["1", "-1"], "bool"),
        (["1.5"], "int64"),
        (["-1"], "uint64"),
        (["2024-01-05 10:20"], "datetime64[D]"),
        (["9999-01-05"], "datetime64[ns]"),
        (["2024-01-05"], "timedelta64[s]"),
    ],
    ids=str,
)
def test_dtypes_change_no_value_in_silence(values, dtype, save):
    with pytest.raises((UserWarning, ValueError, ladle.FormatError), match="'a'"):
        ladle.Csv(save(column(values)), dtypes={"a": dtype})[0]


def test_dates_with_dots_do_not_settle_the_slashes_of_another_file(save):
    with pytest.raises(ladle.FormatError, match="date_order"):
        ladle.Csv(save("a;b\n01.02.2024;x\n", "a,b\n01/02/2024,x\n"))


def test_a_shard_of_only_a_header_changes_nothing(save):
    names, rows = ",n,day,flag,code\n", "0,1,2024-01-05,true,007\n"
    expected = whole(ladle.Csv(save(names + rows)))
    assert_same(whole(ladle.Csv(save(names, names + rows, names))), expected)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_the_limits_on_what_a_file_unpacks_to(pack, save, monkeypatch):
    paths = save(pack(b"a\n" + b"1\n" * 200_000))
    monkeypatch.setattr(text, "_ANY_RATIO", 2**16)
    with pytest.raises(ladle.FormatError, match="200 times its size"):
        ladle.Csv(paths)
    monkeypatch.setattr(text, "_MOST_HELD", 2**16)
    with pytest.raises(ladle.FormatError, match="held whole"):
        ladle.Csv(paths)


def test_the_limits_on_rows_and_columns(save):
    with pytest.raises(ladle.FormatError, match="over 4 MiB long, which is the limit"):
        ladle.Csv(save("a,b\n1,x\n2," + "x" * 2**22))
    with pytest.raises(ladle.FormatError, match=r"not closed.*over 4 MiB"):
        ladle.Csv(save('a,b\n1,x\n2,"' + "x\n" * 2**21))
    with pytest.raises(ladle.FormatError, match="within the first 1 MiB"):
        ladle.Csv(save("x" * 2**21))
    with pytest.raises(ladle.FormatError, match="262,145 columns"):
        ladle.Csv(save("a," * header._MOST_COLUMNS + "a\n"))


def test_spaces_after_delimiters_are_told_from_spaces_within_quotes(save):
    padded = 'n, text, tag\n1,"a, b", x\n2, c, y\n'
    assert as_text(save(padded))[1:] == [["1", "a, b", "x"], ["2", "c", "y"]]
    assert whole(ladle.Csv(save('n,text\n1," a, b"\n')))["text"] == [" a, b"]


def test_a_clash_is_found_among_many_values(save):
    with pytest.warns(UserWarning, match=r"'299\.1' and '299\.10'"):
        ladle.Csv(save(column([*(f"{n}.1" for n in range(300)), "299.10"])))
