"""CSV as people save it: the same result as the clean file, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import lzma

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import GOLDEN
from support.columnar import assert_same, whole
from support.effort import examples

import ladle
from ladle.sources.formats.csv import indexing, text
from ladle.sources.formats.csv.header import Layout
from ladle.sources.io import indexes
from ladle.sources.io.files import File

CLEAN = """\
city,day,price,count,open
Zürich,2024-01-05,1.5,3,true
Köln,2024-02-25,1234.25,1200,false
Graz,2023-12-31,-0.75,-7,true
"""
EXPECTED = {
    "city": ["Zürich", "Köln", "Graz"],
    "day": np.array(["2024-01-05", "2024-02-25", "2023-12-31"], "M8[D]"),
    "price": np.array([1.5, 1234.25, -0.75]),
    "count": np.array([3, 1200, -7]),
    "open": np.array([True, False, True]),
}
SEMICOLONS = CLEAN.replace(",", ";")
GERMAN = SEMICOLONS.replace(".", ",")


def dated(*days):
    result = CLEAN
    for old, new in zip(EXPECTED["day"].astype(str), days, strict=True):
        result = result.replace(old, new)
    return result


FORMS = {
    "clean": CLEAN,
    "no last line end": CLEAN.strip(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "all in quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas in quotes": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "points between thousands": GERMAN.replace("12", "1.2").replace("-1.2-", "-12-"),
    "spaces between thousands": GERMAN.replace("1234", "1\xa0234").replace("1200", "1 200"),
    "commas between thousands": CLEAN.replace("1234.25", '"1,234.25"').replace("1200", '"1,200"'),
    "Swiss thousands": SEMICOLONS.replace("1234", "1'234"),
    "signs and exponents": CLEAN.replace(",3,", ",+3,").replace("1.5", "+15E-1"),
    "capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big end first": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "doubled Windows line ends": CLEAN.replace("\n", "\r\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "lines of spaces": CLEAN.replace("\n", "\n \t\n"),
    "rows of delimiters": ";;;;\n" + SEMICOLONS.replace("\n", "\n;;;;\n"),
    "title": "Sales report\n" + CLEAN,
    "title with delimiters": "Sales; all shops, 2024\n\n" + SEMICOLONS,
    "title padded by a spreadsheet": "Sales;;;;\nAs of;2024-03-01;;;\n;;;;\n" + SEMICOLONS,
    "long preamble": "".join(f"# note {n}\n" for n in range(30)) + CLEAN,
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "delimiter after each line": CLEAN.replace("\n", ",\n"),
    "delimiter after each row": CLEAN.replace("e\n", "e,\n"),
    "day first": dated("05/01/2024", "25/02/2024", "31/12/2023"),
    "month first": dated("1/5/2024", "2/25/2024", "12/31/2023"),
    "month first, short year": dated("1/5/24", "2/25/24", "12/31/23"),
    "dots": dated("05.01.2024", "25.2.2024", "31.12.23"),
    "slashes": dated("2024/01/05", "2024/2/25", "2023/12/31"),
    "named months": dated("05-Jan-24", '"February 25th, 2024"', "31 DEC 2023"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode("utf-16")),
    "xz": lzma.compress(CLEAN.encode("cp1252")),
    "all at once": ("Umsätze;;;;\n\n" + dated("05.01.2024", "25.02.2024", "31.12.2023"))
    .replace(",", ";")
    .replace(".5;", ",5;")
    .replace("1234.25", "1.234,25")
    .replace("0.75", "0,75")
    .replace("\n", "\r\n;;;;\r\n")
    .encode("cp1252"),
}


@pytest.fixture
def save(tmp_path):
    def save(*contents):
        start = len(list(tmp_path.iterdir()))
        paths = [tmp_path / f"{start + number}.csv" for number in range(len(contents))]
        for path, data in zip(paths, contents, strict=True):
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return paths

    return save


@pytest.mark.parametrize("as_if_large", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(form, as_if_large, save, monkeypatch):
    if as_if_large:
        monkeypatch.setattr(text, "BLOCK_BYTES", 64)
        monkeypatch.setattr("ladle.sources.formats.csv.values._FEW", 0)
    assert_same(whole(ladle.Csv(save(FORMS[form]))), EXPECTED)


def test_all_forms_together_agree(save):
    batch = whole(ladle.Csv(save(*FORMS.values())))
    for start in range(0, 3 * len(FORMS), 3):
        assert_same({name: column[start : start + 3] for name, column in batch.items()}, EXPECTED)


def days(*texts):
    return np.array(texts, "M8[D]")


# The file, the words of the message, the options that settle it, and then column "a".
DOUBTS = [
    (
        "a\n01/02/2024\n03/04/2024",
        "day first or the month first",
        {"date_order": "mdy"},
        days("2024-01-02", "2024-03-04"),
    ),
    ("a\n25/01/24", "year first or the day first", {"date_order": "dmy"}, days("2024-01-25")),
    (
        "a\n25/01/2024\n01/25/2024",
        "spelt in the same way",
        {"dtypes": {"a": str}},
        ["25/01/2024", "01/25/2024"],
    ),
    (
        "a\n2024-02-28\n2024-02-30",
        "not all are valid",
        {"dtypes": {"a": str}},
        ["2024-02-28", "2024-02-30"],
    ),
    ("a;b\n1.234;x\n5;y", "decimal mark", {"decimal": ","}, np.array([1234, 5])),
    ("a;b\n1.234;x\n5;y", "decimal mark", {"decimal": "."}, np.array([1.234, 5])),
    ('a,b\n"1,234",x', "decimal mark", {"decimal": "."}, np.array([1234])),
    ("a\tb\n1,234\tx", "decimal mark", {"decimal": ","}, np.array([1.234])),
    ("a;b\n1,5;2.5", "decimal mark", {"decimal": ",", "dtypes": {"b": str}}, np.array([1.5])),
    ("a;b\n1,5;x\n2.5;y", "spelt in the same way", {"dtypes": {"a": str}}, ["1,5", "2.5"]),
    ("a\n1,5\n2,25", "decimal commas", {"delimiter": ";"}, np.array([1.5, 2.25])),
    ("a;b,c\n1;2,5", "both ',' and ';'", {"delimiter": ";"}, np.array([1])),
    ("1,x\n2,y", "looks like data", {"names": ["a", "b"]}, np.array([1, 2])),
    ("a,0\n1,2", "looks like data", {"skip_lines": 0}, np.array([1])),
    ("As of,today,\na,b,c\n1,2,3", "without a name", {"skip_lines": 1}, np.array([1])),
    ("Shop,north\na,b,c\nx,y,z", "a title or the header", {"skip_lines": 1}, ["x"]),
    (
        "b,c\n1,2,3\n4,5,6",
        "looks like data",
        {"skip_lines": 1, "names": list("abc")},
        np.array([1, 4]),
    ),
    ("a,b\n1,x\n?,y\n3,z", r"missing=\['\?'\]", {"missing": ["?"]}, np.array([1, np.nan, 3])),
    ("a,b\nkg,m\n1,2\n3,4", "'kg'", {"skip_lines": 2, "names": ["a", "b"]}, np.array([1, 3])),
    (b"a\n" + "Москва".encode("cp1251"), "cp1251", {"encoding": "cp1251"}, ["Москва"]),
    ("a\nx".encode("utf-16-le"), "UTF-16 without", {"encoding": "utf-16-le"}, ["x"]),
    ("a,b,b\n1,2,3", "two columns are called 'b'", {"columns": ["a"]}, np.array([1])),
    ("a,b\n12345678901234567,x\n,y", "too long", {"dtypes": {"a": str}}, ["12345678901234567", ""]),
]


@pytest.mark.parametrize(("data", "cause", "options", "expected"), DOUBTS, ids=range(len(DOUBTS)))
def test_a_doubt_is_named_and_an_option_settles_it(data, cause, options, expected, save):
    paths = save(data)
    with pytest.raises((ladle.FormatError, ValueError), match=cause):
        ladle.Csv(paths)
    assert_same(whole(ladle.Csv(paths, **options))["a"], expected)


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("Łódź", "cp1250"),
        ("Wałęsa", "cp1250"),
        ("Dvořák", "cp1250"),
        ("東京", "cp932"),
        ("Eskişehir", "cp1254"),
    ],
)
def test_other_encodings_are_not_taken_for_western_in_silence(word, encoding, save):
    paths = save(f"a\n{word}".encode(encoding))
    with pytest.warns(UserWarning, match="cp1250"):
        ladle.Csv(paths)
    assert ladle.Csv(paths, encoding=encoding)[0]["a"] == word


@pytest.mark.parametrize(
    ("data", "cause", "offset"),
    [
        ("", "no header", 0),
        ('a,b\n1,x\n2,"y\n3,z\n4,"w"\n', "quote that is not closed", 8),
        ('a,b\n1,x\n2,"y', "quote that is not closed", 8),
        ("a\né\n".encode() + b"\xe9\n", "neither UTF-8", 2),
        (b"\xef\xbb\xbfa\n\xe9\n", "not utf-8", 5),
        (b"PK\x03\x04", "Excel", 0),
        (gzip.compress(CLEAN.encode())[:-9], "cannot be unpacked", None),
        ("a,b\n1,2\n3\n4\n5\n", "most rows", 8),
    ],
    ids=range(8),
)
def test_damage_has_a_path_and_an_offset(data, cause, offset, save):
    (path,) = save(data)
    with pytest.raises(ladle.FormatError, match=cause) as caught:
        ladle.Csv(path)
    assert (caught.value.path, caught.value.offset) == (str(path), offset)


@pytest.mark.parametrize("block", [text.BLOCK_BYTES, 12])
def test_a_row_of_the_wrong_width_fails_alone(block, save, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    paths = save("a,b\n0,x\n", 'a,b\n1\n\n2,"x\ny"\n,\n3,x,y\n4,x\n5,x\n6,x\nTotal')
    source = ladle.Csv(paths)
    assert [source[index]["a"] for index in (0, 2, 4, 5, 6)] == [0, 2, 4, 5, 6]
    for index, offset in ((1, 4), (3, 17), (7, 35)):
        with pytest.raises(ladle.FormatError, match=f"row {index} below") as caught:
            source[index]
        assert (caught.value.path, caught.value.offset) == (str(paths[1]), offset)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "", "NA"], np.array([1, np.nan, np.nan])),
        (["", ""], np.array([np.nan, np.nan])),
        (["true", ""], np.array([1, np.nan])),
        (["inf", "-Infinity", "NAN", ".5", "5."], np.array([np.inf, -np.inf, np.nan, 0.5, 5])),
        (["1.234", "2.500"], np.array([1.234, 2.5])),
        (["9223372036854775807"], np.array([2**63 - 1])),
        (["9223372036854775808"], ["9223372036854775808"]),
        (["01234", "12345"], ["01234", "12345"]),
        (["NA", "DE", "", " x "], ["NA", "DE", "", " x "]),
        (["1.2.3", "1.10.0"], ["1.2.3", "1.10.0"]),
        (['5" nail', "12%"], ['5" nail', "12%"]),
        (["2024-01-05", ""], days("2024-01-05", "NaT")),
        (["1.1.1600", "02.01.69"], days("1600-01-01", "1969-01-02")),
        (
            ["2024-01-05", "2024-01-05T10:20:30.5Z", "2024-01-05 10:20-01:30"],
            np.array(["2024-01-05", "2024-01-05T10:20:30.5", "2024-01-05T11:50"], "M8[us]"),
        ),
        (
            ["1/25/2024 12:05 AM", "1/25/2024 12:05 PM", "1/25/2024 1:05:09 pm"],
            np.array(["2024-01-25T00:05", "2024-01-25T12:05", "2024-01-25T13:05:09"], "M8[us]"),
        ),
        (["2024-01-05 00:00:00.000000001"], np.array(["2024-01-05T00:00:00.000000001"], "M8[ns]")),
    ],
    ids=str,
)
def test_types(values, expected, save):
    source = ladle.Csv(save("a,b\n" + "".join(f"{value},x\n" for value in values)))
    assert_same(whole(source)["a"], expected)


def test_types_agree_across_files(save):
    first = "int,gap,word,day,none\n1,1,1,01/02/2024,\n"
    second = "word;none;int;gap;day\nx;;2,5;;25/02/2024 10:00\ny;2024-01-01;3;4;\n"
    source = ladle.Csv(save(first, "int,gap,word,day,none\n", second))
    expected = {
        "int": np.array([1, 2.5, 3]),
        "gap": np.array([1, np.nan, 4]),
        "word": ["1", "x", "y"],
        "day": np.array(["2024-02-01", "2024-02-25T10", "NaT"], "M8[us]"),
        "none": days("NaT", "NaT", "2024-01-01"),
    }
    assert_same(whole(source), expected)
    with pytest.raises(ladle.FormatError, match=r"no column 'b', which .* has"):
        ladle.Csv(save("a\n1", "a,b\n1,2"))
    with pytest.raises(ladle.FormatError, match=r"is a date, and in .* a number"):
        ladle.Csv(save("a\n1", "a\n2024-01-01"))


def test_a_late_value_decides_the_type_of_early_blocks(save, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 256)
    source = ladle.Csv(save("a;b\n" + "1;01/02/2024\n" * 300 + "0,5;01/13/2024\n"))
    assert_same(whole(source, 1), {"a": np.array([1.0]), "b": days("2024-01-02")})


def test_headers(save):
    assert list(ladle.Csv(save(",a\n0,5"))[0]) == ["column_0", "a"]
    assert list(ladle.Csv(save("land,2020,2021\nx,1,2"))[0]) == ["land", "2020", "2021"]
    assert_same(whole(ladle.Csv(save('a\n1\n""\n\n3'))), {"a": np.array([1, np.nan, 3])})
    assert whole(ladle.Csv(save("a\nx\ny, z\nw"))) == {"a": ["x", "y, z", "w"]}


def test_columns_and_dtypes(save):
    paths = save("a,b,c,d\n007,1.5,2024-01-05,\n300,2,2024-01-06,1\n")
    dtypes = {"a": "uint16", "b": np.float32, "c": "datetime64[s]"}
    expected = {
        "c": np.array(["2024-01-05", "2024-01-06"], "M8[s]"),
        "a": np.array([7, 300], np.uint16),
        "b": np.array([1.5, 2], np.float32),
    }
    assert_same(whole(ladle.Csv(paths, columns=list("cab"), dtypes=dtypes)), expected)
    for name in "abd":
        with pytest.raises(ladle.FormatError, match=f"'{name}' does not fit int8"):
            ladle.Csv(paths, dtypes={name: "int8"})[0]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": "city"},
        {"columns": ["town"]},
        {"dtypes": {"town": str}},
        {"dtypes": {"price": "datetime64[s]"}},
        {"dtypes": {"day": "datetime64"}},
        {"delimiter": ", "},
        {"decimal": ";"},
        {"date_order": "%d"},
        {"encoding": "ansi!"},
        {"skip_lines": -1},
        {"shuffle_window": 0},
    ],
    ids=str,
)
def test_wrong_arguments(options, save):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))[:6]):
        ladle.Csv(save(CLEAN), **options)


@settings(deadline=None, max_examples=examples(40))
@given(
    st.lists(st.tuples(st.integers(-99, 99), st.text('x,;\t"\n\r é', max_size=6)), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([32, 1000]),
)
@example(rows=[(0, ",\r,;")] * 3, delimiter=";", block=32)
@example(rows=[(0, "a, b\nc, d\ne, f")] * 3, delimiter=";", block=1000)
def test_whatever_pythons_writer_writes_comes_back(tmp_path_factory, rows, delimiter, block):
    stream, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "a.csv"
    rows = [(0, "x"), *rows]
    csv.writer(stream, delimiter=delimiter).writerows([("n", "t"), *rows])
    path.write_bytes(stream.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", block)
        batch = whole(ladle.Csv(path, dtypes={"t": str}))
    assert list(zip(batch["n"], batch["t"], strict=True)) == rows


def test_a_changed_file_is_indexed_again_and_refuses_the_old_state(save):
    (path,) = save("a\n1\n2\n")
    state = ladle.Loader(ladle.Csv(path), 1).state_dict()
    ladle.Loader(ladle.Csv(save("a\n1\n2\n")), 1).load_state_dict(state)
    path.write_text("a\n1\n2.5\n")
    assert ladle.Csv(path)[1]["a"] == 2.5
    with pytest.raises(ladle.StateError):
        ladle.Loader(ladle.Csv(path), 1).load_state_dict(state)


def golden(name):
    return indexes.decode((GOLDEN / name).read_bytes())[1]


def test_the_golden_index_is_what_this_release_builds(save):
    file = File.local(str(save(FORMS["all at once"] + b"Total\r\n")[0]))
    built = indexing.build(Layout(None, None, None), None, [], True, file, lambda count: None)
    built = indexes.decode(indexes.encode(built, file))[1]
    assert golden("csv-2.index").facts == built.facts
    # The blocks decide ids and go into states, so they are the same in every version.
    assert_same(golden("csv-2.index").arrays, built.arrays)
    assert_same(golden("csv-1.index").arrays, built.arrays)
