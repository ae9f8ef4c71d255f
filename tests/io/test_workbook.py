import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter

import nearkin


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


def test_cells_keep_their_meaning(saved):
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


def test_digits_codes_and_words_are_kept(values, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in (["Title"], [], ["x", "code", "bags"], [1.23456789012e-7, "007", "None"], ["NA", "012", "None"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert values(tmp_path / "a.xlsx") == {"x": [1.23456789012e-7, None], "code": ["007", "012"], "bags": ["None"] * 2}
    with pytest.raises(ValueError, match=r"no sheet 'Date'.*'Data'"):
        values(tmp_path / "a.xlsx", sheet="Date")


def test_a_column_keeps_its_kind_above_a_row_of_totals(saved, values):
    rows = [["name", "day", "took", "share", "ok"]]
    rows += [
        [f"n{n}", datetime.datetime(2024, 1, n), datetime.timedelta(hours=12 * n), n / 8, n > 1] for n in (1, 2, 3)
    ]
    clean = values(saved(rows, formats={3: "0%"}))
    assert values(saved([*rows, ["Total", "-", "-", 0.75, "-"]], formats={3: "0%"})) == clean


def test_a_hidden_sheet_is_read_only_by_name(values, tmp_path):
    book = openpyxl.Workbook()
    for sheet, number in ((book.active, 1), (book.create_sheet("Shown"), 2)):
        sheet.append(["a", "b"])
        sheet.append([number, number])
    book["Sheet"].sheet_state, book.active = "hidden", 1
    book.save(tmp_path / "a.xlsx")
    assert values(tmp_path / "a.xlsx")["a"] == [2]
    assert values(tmp_path / "a.xlsx", sheet="Sheet")["a"] == [1]


def test_a_formula_without_its_value_is_refused(saved, values, tmp_path):
    with pytest.raises(ValueError, match="cell B302 holds a formula that was saved without its value"):
        values(saved([["a", "b"], *[[1, 2]] * 300, [3, "=A302*2"]]))

    def written(*results):
        with xlsxwriter.Workbook(tmp_path / "b.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["a", "b"])
            for row, result in enumerate(results, 1):
                sheet.write(row, 0, row)
                sheet.write_formula(row, 1, f"=A{row + 1}-1", value=result)
        return tmp_path / "b.xlsx"

    assert values(written(0, 1))["b"] == [0, 1]
    with pytest.raises(ValueError, match="cell B2 holds a formula"):
        values(written(0, 0))


def test_the_parts_of_a_workbook_may_lie_in_any_folder(saved, values, tmp_path):
    path = saved([["a", "b"], ["u", 0.5]], formats={1: "0%"})
    with zipfile.ZipFile(path) as usual, zipfile.ZipFile(tmp_path / "moved.xlsx", "w") as moved:
        for name in usual.namelist():
            moved.writestr(name.replace("xl/", "book/"), usual.read(name).replace(b"xl/", b"book/"))
    assert values(tmp_path / "moved.xlsx") == {"a": ["u"], "b": [0.5]}
