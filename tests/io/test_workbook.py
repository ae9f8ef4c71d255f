import datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import nearkin
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_table
from nearkin.io.writing import write_table


@pytest.fixture
def saved(tmp_path):
    def save(rows, merged=(), formats=(), column=1):
        book = openpyxl.Workbook()
        for row, cells in enumerate(rows, 1):
            for at, cell in enumerate(cells):
                if cell is not None:
                    book.active.cell(row, column + at, cell)
                    if at in formats:
                        book.active.cell(row, column + at).number_format = formats[at]
        for cells in merged:
            book.active.merge_cells(cells)
        book.save(tmp_path / "in.xlsx")
        return tmp_path / "in.xlsx"

    return save


@pytest.mark.filterwarnings("ignore::nearkin.CellWarning")
def test_merged_cells_hold_their_value(saved):
    rows = [
        ["Survey"],
        ["zone", "size", None],
        [None, "w", "h"],
        ["north", 1, 2],
        [None, 3, None],
        [None, 5, 6],
        [None, 7, 9],
    ]
    frame = nearkin.read_table(saved(rows, ["C1:E1", "C2:C3", "D2:E2", "C4:C6", "E4:E5"], column=3))
    assert frame.fillna("?").to_dict("list") == {
        "zone": ["north"] * 3 + ["?"],
        "size.w": [1, 3, 5, 7],
        "size.h": [2, 2, 6, 9],
    }


def test_cells_keep_their_meaning_and_pass_through(saved, tmp_path):
    day, clock, span = datetime.datetime(2024, 1, 31), datetime.time(8, 30), datetime.timedelta(hours=26, minutes=5)
    moment, short = datetime.datetime(2024, 2, 1, 8, 30, 5), datetime.timedelta(minutes=90)
    rows = [
        ["day", "share", "clock", "span", "tiny"],
        [day, 0.125, clock, span, 1e-12],
        [moment, 0.07, clock, short, 0.1 + 0.2],
    ]
    path = saved(rows, formats={1: "0.0%"}, column=2)
    assert nearkin.read_table(path).to_numpy().tolist() == [
        [*row[:4], pytest.approx(row[4], rel=1e-15)] for row in rows[1:]
    ]
    write_table([read_table(path, ReadOptions()).cells], tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [list(row[:4]) for row in sheet.values] == [row[:4] for row in rows]
    assert [sheet["B2"].number_format, sheet["E2"].value] == ["0.0%", 1e-12]


def test_a_percentage_is_worth_what_it_was_at_fit(saved, tmp_path):
    shares = np.arange(1, 21) / 100
    (tmp_path / "a.csv").write_text("share\n" + "".join(f"{100 * each:g}%\n" for each in shares))
    tables = (
        nearkin.read_table(saved([["share"], *shares[:, None]], formats={0: "0%"})),
        nearkin.read_table(tmp_path / "a.csv"),
    )
    for table in tables:
        encoder = nearkin.TableEncoder().fit(table)
        for query in (*tables, pd.read_csv(tmp_path / "a.csv")):
            np.testing.assert_allclose(encoder.transform(query), encoder.transform(table), atol=1e-12)


def test_text_that_groups_thousands_is_told_from_a_number_with_a_point(saved):
    assert nearkin.read_table(saved([["x"], ["1.650,5"], ["1.705"], ["2,5"]]))["x"].tolist() == [1650.5, 1705, 2.5]
    with pytest.raises(ValueError, match=r"'1\.650,5' is not a number"):
        nearkin.read_table(saved([["x"], ["1.650,5"], [1.705], [2.5]]))


def test_an_error_cell_is_missing_with_a_note(saved):
    with pytest.warns(nearkin.CellWarning, match="cell B3 holds a spreadsheet's error"):
        frame = nearkin.read_table(saved([["a", "b"], ["u", 1.5], ["v", "#DIV/0!"]]))
    assert frame["b"].isna().tolist() == [False, True]


def test_no_digit_is_lost_or_made_up(tmp_path):
    long = Decimal("1234567890.123456789012")
    frame = pl.DataFrame({"long": [long, Decimal("1.5")], "single": pl.Series([0.1, 2], dtype=pl.Float32)})
    write_table([frame], tmp_path / "a.xlsx")
    assert list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.values)[1:] == [(str(long), 0.1), (1.5, 2)]
    with pytest.raises(ValueError, match=r"row 2, column 'x'.*32,767"):
        write_table([pl.DataFrame({"x": ["😀" * 20_000]}).cast(pl.Categorical)], tmp_path / "a.xlsx")


def test_long_decimals_booleans_and_durations_pass_through(saved, tmp_path):
    rows = [("long", "flag", "took")]
    rows += [("0.1234567890123456789012", True, datetime.timedelta(hours=hours)) for hours in (23, 26)]
    write_table([read_table(saved(rows), ReadOptions()).cells], tmp_path / "out.xlsx")
    assert list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values) == rows
