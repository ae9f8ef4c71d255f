import datetime
import gzip
import io
import json
import zipfile
from csv import writer

import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nearkin
from nearkin.io import delimited, reading, workbook
from nearkin.io.options import ReadOptions

CLEAN = 'name,size,day\n"Ann, B",1.5,2024-01-31\nZoë,NA,2024-02-01\nNone,1234.25,\n'
VALUES = {
    "name": ["Ann, B", "Zoë", "None"],
    "size": [1.5, None, 1234.25],
    "day": [datetime.datetime(2024, 1, 31), datetime.datetime(2024, 2, 1), None],
}
SEMICOLONS = "name;size;day\nAnn, B;1,5;31.01.2024\nZoë;;01.02.2024\nNone;1.234,25;\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "|").replace("1.234", "1\xa0234"),
        "sep=;\n" + SEMICOLONS,
        "Sizes, by name, in 2024\n\n" + SEMICOLONS,
        "Sizes;;\n;;\n" + SEMICOLONS + ";;\n;;\n",
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n\n" + CLEAN.replace("\n", "\n  \n"),
        "Exported:,2024-03-01\nRows:,3\n" + CLEAN,
        "Survey, spring, all sites\n\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("name,size,day", " name ,size ,day "),
        CLEAN.replace("1234.25", ' "1,234.25"'),
        CLEAN.replace("Zoë", "Zoe\u0308"),
        CLEAN + "Total,1235.75,\n",
        CLEAN + "\nSource: our survey\n",
    ],
)
def test_each_way_of_saving_gives_the_clean_values(values, content):
    assert values(content) == VALUES


def test_every_format_gives_the_clean_values(values, saved, tmp_path):
    frame = pl.DataFrame(VALUES)
    frame.write_parquet(tmp_path / "a [1].parquet")
    frame.write_excel(tmp_path / "a.XLSX", position="B3")
    frame.write_ndjson(tmp_path / "a.jsonl")
    saved(gzip.compress(CLEAN.encode()), "a.csv.gz")
    saved(gzip.compress((tmp_path / "a.jsonl").read_bytes()), "a.jsonl.gz")
    for path in tmp_path.iterdir():
        assert values(path) == VALUES, path.name


def test_another_encoding_is_refused_until_it_is_named(values):
    with pytest.raises(ValueError, match=r"row 3.*--encoding"):
        values(CLEAN.encode("cp1252"))
    with pytest.raises(ValueError, match="--encoding"):
        values(CLEAN.encode("utf-16-le"))
    assert values(CLEAN.encode("cp1252"), encoding="cp1252") == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding(values, monkeypatch, encoding):
    assert values(f"\ufeff{CLEAN}".encode(encoding)) == VALUES
    monkeypatch.setattr(delimited, "BATCH_BYTES", 7)
    assert values(f"\ufeff{CLEAN}".encode(encoding), encoding="cp1252", separator=",") == VALUES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n1\n2\n", {"x": [1, 2]}),
        ("text\nyes; no\nhello\nbye\n", {"text": ["yes; no", "hello", "bye"]}),
        (",x\n0,5\n1,6\n", {"column_1": [0, 1], "x": [5, 6]}),
        ("0,1\n5,6\n7,8\n", {"0": [5, 7], "1": [6, 8]}),
        ("x^2,y\n1,2\n", {"x^2": [1], "y": [2]}),
        ("^a$,*\n1,2\n", {"^a$": [1], "*": [2]}),
        ('part,n\n5" nail,1\n6" nail,2\n', {"part": ['5" nail', '6" nail'], "n": [1, 2]}),
        ("a,,c\nu,v,1\nw,z,2\n", {"a": ["u", "w"], "column_2": ["v", "z"], "c": [1, 2]}),
        ("a,b\nu,NA\n\nv,1\nw,2\nz,3\n", {"a": ["u", "v", "w", "z"], "b": [None, 1, 2, 3]}),
    ],
)
def test_unusual_but_sound_tables(values, content, expected):
    assert values(content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "x,y\n", "no rows"),
        ("a.csv", "x,y\n1,2\n3,4,5\n6,7\n", "row 3 has more cells"),
        ("a.csv", "x,y\n" + "1,2\n" * 300 + "3,4,5\n", "row 302 has more cells"),
        ("a.csv", 'x,y\n1,a\n2,"b\n3,c\n', "row 3: a cell opens with a quote"),
        ("a.csv", "x,y\n" + "1,2\n" * 300 + "3,4,,5\n", "row 302 has more cells"),
        ("a.csv", 'x,y\n"a\nb",1\n"Hi" I said,2\n', "row 3: a cell opens with a quote"),
        ("a.csv", "x,y\n1,5,2,5\n2,5,3,5\n", "--separator"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "not a whole gzip file"),
        ("a.parquet", CLEAN, "not a Parquet file"),
        ("a.xlsx", CLEAN, "not an xlsx workbook"),
        ("a.jsonl", '{"x": 1}\n\n{"x": \n', "row 3 is not JSON"),
        ("a.jsonl", "[1]\n", "row 1 is not a JSON object"),
        ("a.xls", CLEAN, "Tables end in"),
    ],
)
def test_a_faulty_file_is_named_with_its_cause(values, name, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        values(content, name)
    assert name in str(caught.value)


def test_flags_settle_what_the_file_does_not(values):
    assert values("x\n1,5\n2,5\n", separator=";") == {"x": [1.5, 2.5]}
    assert values("a,b\nc,d\ne,f\n", header_row=2) == {"c": ["e"], "d": ["f"]}
    assert values('a\tb\n"Hi" I said\t1\n', quotes=False) == {"a": ['"Hi" I said'], "b": [1]}


@settings(max_examples=25)
@given(st.lists(st.lists(st.text('ab,;"\n\r é', min_size=1).map("k{}k".format), min_size=2, max_size=2), min_size=1))
def test_quoted_cells_survive_any_cut_between_batches(values, monkeypatch, rows):
    monkeypatch.setattr(delimited, "BATCH_BYTES", 9)
    content = io.StringIO()
    writer(content).writerows([["x", "y"], *rows])
    columns = values(content.getvalue().encode(), separator=",", header_row=1)
    assert [list(row) for row in zip(*columns.values(), strict=True)] == rows


def test_rows_keep_their_numbers_past_titles_gaps_and_batches(values, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_BYTES", 100)
    lines = ["A title", "", "line,y", *(f"{line},1" if line % 7 else "" for line in range(4, 200))]
    with pytest.raises(ValueError, match="row 200, column 'y': 'oops'"):
        values("\n".join([*lines, "200,oops"]), column_types={"y": "number"})


@pytest.mark.filterwarnings("ignore::nearkin.CellWarning")
def test_the_source_keeps_every_filled_row_as_it_was_written(saved):
    content = "Shops /  / ,x,x / ,kg,m / a,1.50,007 /  / # moved / b,2,008 / Total,3.5, /  / Source: us"
    table = reading.read_file(saved(content), ReadOptions())
    source = table.source
    assert (source.preamble, source.titles) == ([["Shops"], []], ["", "x", "x"])
    assert source.row_numbers.tolist() == [4, 5, 7, 8, 9, 11]
    assert source.cells.to_series(0).to_list() == [None, "a", "# moved", "b", "Total", "Source: us"]
    assert source.cells[table.positions].rows() == [("a", "1.50", "007"), ("b", "2", "008")]
    assert table.take([1]).place(0, "x.kg") == f"{source.name}, row 8, column 'x.kg'"
    assert table["x.kg"].as_written().values.tolist() == ["1.50", "2"]


def test_a_convention_proved_by_one_batch_holds_for_the_next(saved, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_BYTES", 8)
    model = nearkin.TableEncoder().fit({"x": [0.5, 1.234, 1234]})
    batches = reading.read_batches(saved("x / 0,5 / 1,234 / 1.234"), ReadOptions(separator="\t"))
    rows = [row for batch in batches for row in model.transform(batch).tolist()]
    assert rows == model.transform({"x": [0.5, 1.234, 1234]}).tolist()


def test_json_batches_agree_on_late_keys_and_fractions(values, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_BYTES", 20)
    records = [{"x": 1}] * 9 + [{"x": float("nan")}, {"x": 0.5, "tags": ["a"]}]
    columns = values("\n".join(map(json.dumps, records)), "a.jsonl")
    assert columns["x"] == [1.0] * 9 + [None, 0.5]
    assert json.loads(columns["tags"][-1]) == ["a"]


def test_sizes_past_the_limits_are_refused(values, saved, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="20,000 columns; the limit"):
        values(",".join(f"c{number}" for number in range(20_000)))
    with pytest.raises(ValueError, match="row 2 is past the limit"):
        values(gzip.compress(b"x\n" + b"a" * (2 * delimited.MAX_LINE_CHARACTERS), 1), "a.csv.gz")

    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "x", 1
    book.save(tmp_path / "corner.xlsx")
    with pytest.raises(ValueError, match="reaches cell XFD1048576"):
        values(tmp_path / "corner.xlsx")
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2000))
    with pytest.raises(ValueError, match="unpacks to 2,000 bytes"):
        values(tmp_path / "big.xlsx")

    monkeypatch.setattr(reading, "MAX_CELLS", 8)
    pl.DataFrame(VALUES).write_parquet(tmp_path / "a.parquet")
    for path in (saved(CLEAN), tmp_path / "a.parquet"):
        with pytest.raises(ValueError, match="past the limit of 8 cells"):
            values(path)


def test_a_long_file_is_refused_before_much_of_it_is_held(values, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CELLS", 20_000)
    monkeypatch.setattr(delimited, "BATCH_BYTES", 1000)
    held, batches = [], delimited.read_delimited
    monkeypatch.setattr(
        delimited, "read_delimited", lambda *given: (held.append(1) or each for each in batches(*given))
    )
    with pytest.raises(ValueError, match="past the limit of 20,000 cells"):
        values(gzip.compress(b"x,y\n" + b"1,2\n" * 10_001), "a.csv.gz")
    assert len(held) <= 3
    assert len(values(gzip.compress(b"x,y\n" + b'1,"a\n\nb\nc"\n\n' * 2000), "a.csv.gz")["x"]) == 2000


def test_column_names_match_loosely_and_suggest(values):
    content = "Bill Length,mass,MASS,x,x / 1,2,3,4,5"
    columns = values(content, column_types={"bill_length": "ignore", "MASS": "ignore", "x.2": "ignore"})
    assert list(columns) == ["mass", "x.1"]
    for name, message in [
        ("Mass", "any of the columns 'mass', 'MASS'"),
        ("bil_lenght", "Did you mean 'Bill Length'"),
        ("x", "2 columns are named 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            values(content, column_types={name: "number"})
