import datetime
import gzip
import io
import json
import zipfile
from csv import writer

import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin.io import delimited, reading, text, workbook
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_batches, read_table
from nearkin.io.table import InputError, find_column
from nearkin.io.values import Interpreter

CLEAN = 'name,size,day\n"Ann, B",1.5,2024-01-31\nZoë,NA,2024-02-01\nNone,1234.25,\n'
VALUES = {
    "name": ["Ann, B", "Zoë", "None"],
    "size": [1.5, None, 1234.25],
    "day": [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), None],
}
SEMICOLONS = "name;size;day\nAnn, B;1,5;31.01.2024\nZoë;;01.02.2024\nNone;1.234,25;\n"


def values(path, **options):
    how = ReadOptions(**options)
    table, interpreter = read_table(path, how), Interpreter(how)
    return {name: interpreter.read(table, name).to_list() for name in table.cells.columns}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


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
def test_each_way_of_saving_gives_the_clean_values(saved, content):
    assert values(saved(content)) == VALUES


def test_every_format_gives_the_clean_values(saved, tmp_path):
    frame = pl.DataFrame(VALUES)
    frame.write_parquet(tmp_path / "a [1].parquet")
    frame.write_excel(tmp_path / "a.XLSX", position="B3")
    frame.write_ndjson(tmp_path / "a.jsonl")
    saved(gzip.compress(CLEAN.encode()), "a.csv.gz")
    saved(gzip.compress((tmp_path / "a.jsonl").read_bytes()), "a.jsonl.gz")
    for path in tmp_path.iterdir():
        assert values(path) == VALUES, path.name


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(saved, encoding):
    path = saved(CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"row 3.*--encoding" if encoding == "cp1252" else "--encoding"):
        values(path)
    assert values(path, encoding=encoding) == VALUES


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
def test_unusual_but_sound_tables(saved, content, expected):
    assert values(saved(content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "x,y\n", "no rows"),
        ("a.csv", "x,y\n1,2\n3,4,5\n6,7\n", "row 3 has more cells"),
        ("a.csv", "x,y\n" + "1,2\n" * 300 + "3,4,5\n", "row 302 has more cells"),
        ("a.csv", 'x,y\n1,a\n2,"b\n3,c\n', "row 3: a cell opens with a quote"),
        ("a.csv", "x,y,x\n1,2,3\n", "2 columns are named 'x'"),
        ("a.csv", "x,y\n1,5,2,5\n2,5,3,5\n", "--separator"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "not a whole gzip file"),
        ("a.parquet", CLEAN, "not a Parquet file"),
        ("a.xlsx", CLEAN, "not an xlsx workbook"),
        ("a.jsonl", '{"x": 1}\n\n{"x": \n', "row 3 is not JSON"),
        ("a.jsonl", "[1]\n", "row 1 is not a JSON object"),
        ("a.xls", CLEAN, "Tables end in"),
    ],
)
def test_a_faulty_file_is_named_with_its_cause(saved, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        values(saved(content, name))
    assert name in str(caught.value)


def test_flags_settle_what_the_file_does_not(saved):
    assert values(saved("x\n1,5\n2,5\n"), separator=";") == {"x": [1.5, 2.5]}
    assert values(saved("a,b\nc,d\ne,f\n"), header_row=2) == {"c": ["e"], "d": ["f"]}
    assert values(saved('a\tb\n"Hi" I said\t1\n'), quotes=False) == {"a": ['"Hi" I said'], "b": [1]}


@given(st.lists(st.lists(st.text('ab,;"\n é', min_size=1).map("k{}k".format), min_size=2, max_size=2), min_size=1))
def test_quoted_cells_survive_any_cut_between_batches(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(text, "BATCH_CHARACTERS", 9)
    content = io.StringIO()
    writer(content).writerows([["x", "y"], *rows])
    (tmp_path / "a.csv").write_text(content.getvalue(), encoding="utf-8", newline="")
    table = read_table(tmp_path / "a.csv", ReadOptions(separator=",", header_row=1))
    assert [list(row) for row in table.cells.rows()] == rows
    assert table.rows.to_list() == list(range(2, len(rows) + 2))


def test_rows_keep_their_numbers_past_titles_gaps_and_batches(saved, monkeypatch):
    monkeypatch.setattr(text, "BATCH_CHARACTERS", 100)
    lines = ["A title", "", "line,y", *(f"{line},1" if line % 7 else "" for line in range(4, 200))]
    batches = list(read_batches(saved("\n".join(lines)), ReadOptions()))
    assert len(batches) > 5
    assert sum(batch.cells.height for batch in batches) == sum(map(bool, lines[3:]))
    for batch in batches:
        assert batch.cells["line"].cast(int).to_list() == batch.rows.to_list()


def test_json_batches_agree_on_late_keys_and_fractions(saved, monkeypatch):
    monkeypatch.setattr(text, "BATCH_CHARACTERS", 20)
    records = [{"x": 1}] * 9 + [{"x": float("nan")}, {"x": 0.5, "tags": ["a"]}]
    table = read_table(saved("\n".join(map(json.dumps, records)), "a.jsonl"), ReadOptions())
    assert table.cells["x"].to_list() == [1.0] * 9 + [None, 0.5]
    assert json.loads(table.cells["tags"][-1]) == ["a"]


def test_a_workbook_keeps_digits_codes_and_words(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in (["Title"], [], ["x", "code", "bags"], [1.23456789012e-7, "007", "None"], ["NA", "012", "None"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert values(tmp_path / "a.xlsx") == {"x": [1.23456789012e-7, None], "code": ["007", "012"], "bags": ["None"] * 2}
    with pytest.raises(InputError, match=r"no sheet 'Date'.*'Data'"):
        values(tmp_path / "a.xlsx", sheet="Date")


def test_sizes_past_the_limits_are_refused(saved, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="20,000 columns; the limit"):
        values(saved(",".join(f"c{number}" for number in range(20_000))))
    with pytest.raises(InputError, match="row 2 is past the limit"):
        values(saved(gzip.compress(b"x\n" + b"a" * (2 * delimited.MAX_LINE_CHARACTERS), 1), "a.csv.gz"))

    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "x", 1
    book.save(tmp_path / "corner.xlsx")
    with pytest.raises(InputError, match="reaches cell XFD1048576"):
        values(tmp_path / "corner.xlsx")
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2000))
    with pytest.raises(InputError, match="unpacks to 2,000 bytes"):
        values(tmp_path / "big.xlsx")

    monkeypatch.setattr(reading, "MAX_CELLS", 8)
    pl.DataFrame(VALUES).write_parquet(tmp_path / "a.parquet")
    for path in (saved(CLEAN), tmp_path / "a.parquet"):
        with pytest.raises(InputError, match="past the limit of 8 cells"):
            values(path)


def test_column_names_match_loosely_and_suggest():
    columns = ["Bill Length", "mass", "MASS"]
    assert find_column("bill_length", columns, "a.csv") == "Bill Length"
    assert find_column("MASS", columns, "a.csv") == "MASS"
    with pytest.raises(InputError, match="any of the columns 'mass', 'MASS'"):
        find_column("Mass", columns, "a.csv")
    with pytest.raises(InputError, match="Did you mean 'Bill Length'"):
        find_column("bil_lenght", columns, "a.csv")
