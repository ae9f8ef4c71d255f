import datetime
import json
import os

import openpyxl
import polars as pl
import pytest

from nearkin._errors import InputError
from nearkin.io import writing
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_file
from nearkin.io.writing import text_pieces, write_table

FRAME = pl.DataFrame({"code": ["007", "1.50", 'a,"b"\nc'], "size": [0.1, None, 1e-300]})
BATCHES = [FRAME[:1], FRAME[:0], FRAME[1:]]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.CSV.gz", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.xlsx"])
def test_batches_read_back_as_one_table(tmp_path, name):
    write_table(BATCHES, tmp_path / name)
    assert read_file(tmp_path / name, ReadOptions()).source.cells.cast({"size": float}).equals(FRAME)
    assert os.listdir(tmp_path) == [name]


def test_json_is_one_array():
    assert json.loads("".join(text_pieces(BATCHES, "json"))) == FRAME.to_dicts()
    assert json.loads("".join(text_pieces([FRAME[:0]], "json"))) == []


def test_text_stays_text_in_a_workbook(tmp_path):
    texts = ["=1+1", "{=SUM(A1)}", "+1", "@A1", "https://example.org", "<r><t>x</t></r>", "007", "12345678901234567"]
    day = datetime.date(2024, 1, 31)
    frame = pl.DataFrame({"=title": texts, "number": ["1.5"] * 8, "day": [day] * 8, "list": [[1]] * 8})
    write_table([frame], tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in sheet["A"]] == [
        (text, "s", None) for text in ["=title", *texts]
    ]
    assert [sheet["B2"].value, sheet["C2"].value.date(), sheet["D2"].value] == [1.5, day, "[1]"]


def test_what_a_sheet_cannot_hold_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"row 3, column 'x'.*32,767"):
        write_table([pl.DataFrame({"x": ["a", "a" * 40_000]})], tmp_path / "a.xlsx")
    monkeypatch.setattr(writing, "_MAX_ROWS", 2)
    with pytest.raises(InputError, match="at most 2 rows"):
        write_table(BATCHES, tmp_path / "a.xlsx")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_an_error_on_the_way_leaves_the_earlier_file(tmp_path, name):
    def failing():
        yield FRAME
        raise InputError("a bad row")

    (tmp_path / name).write_text("earlier")
    with pytest.raises(InputError):
        write_table(failing(), tmp_path / name)
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_text() == "earlier"


def test_no_text_in_a_csv_file_can_run_as_a_formula(tmp_path):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1"], ["-5", "+1,5", "-$3.50", "-1e-3", "-", "a=b"]
    frame = pl.DataFrame({"=title": formulas + harmless, "n": -1.5}).with_columns(level=pl.first().cast(pl.Categorical))
    for name, separator in (("a.csv", ","), ("a.tsv", "\t")):
        write_table([frame], tmp_path / name)
        expected = [f"'{text}" for text in formulas] + harmless
        written = pl.read_csv(tmp_path / name, separator=separator).to_dict(as_series=False)
        assert written == {"'=title": expected, "n": [-1.5] * 11, "level": expected}
    write_table([frame], tmp_path / "a.csv", verbatim=True)
    assert (tmp_path / "a.csv").read_text() == "".join(text_pieces([frame], "csv")) == frame.write_csv()
