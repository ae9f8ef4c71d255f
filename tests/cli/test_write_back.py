"""A table that is written back keeps its rows and cells, and a file holds no more than its job needs."""

import csv
import datetime
import io
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pytest
from openpyxl.styles import PatternFill

import nearkin
from nearkin.cli.output import listing
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_file
from nearkin.io.writing import write_table

LINEAR = "--target y --method linear --bare"
WITH_ASIDES = "town,x\n,km\nUlm,1\nKiel,2\n,\nJena,3\nTotal,6\n,\nSource: a survey,\n"


@pytest.fixture(autouse=True)
def line(folder):
    Path("line.csv").write_text("x,y\n1,1.5\n2,2.5\n3,3.5\n")


def filled_rows(text):
    return [row for row in csv.reader(io.StringIO(text)) if any(row)]


def holds(path, word):
    content = Path(path).read_bytes()
    return any(word.encode(encoding) in content for encoding in ("utf-8", "utf-32-le"))


def test_rows_that_are_set_aside_are_written_back_without_results(run):
    Path("new.csv").write_text(WITH_ASIDES)
    result = run(f"predict line.csv new.csv {LINEAR}")
    assert [row[:2] for row in filled_rows(result.out)] == filled_rows(WITH_ASIDES)
    assert result.table.dropna(subset="prediction")["town"].tolist() == ["Ulm", "Kiel", "Jena"]


def test_titles_are_written_as_they_were_typed(run):
    Path("new.csv").write_text(",x,note,note\n0,1,a,b\n")
    assert run(f"predict line.csv new.csv {LINEAR}").out.startswith(",x,note,note,prediction\n0,1,a,b,")


def test_an_apostrophe_is_counted_in_a_note(run):
    Path("new.csv").write_text("phone,x\n+44 20 7946 0958,1\n+44 20 7946 0959,2\n555,-3\n")
    note = run(f"predict line.csv new.csv {LINEAR} -o out.csv").err
    assert "2 cells" in note and "--verbatim" in note
    assert "apostrophe" not in run(f"predict line.csv new.csv {LINEAR} -o out.csv --verbatim").err
    assert pd.read_csv("out.csv")["phone"][0] == "+44 20 7946 0958"


@pytest.fixture
def workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Offers"
    day = datetime.datetime(2024, 1, 31)
    rows = [["Offers in May"], [], ["x", "share", "salary", "code", "day"]]
    rows += [[1, 0.125, 5000, "007", day], [2, 0.5, 6000, 12, day], [3, 250, 7000, "=A1", "soon"], [4, 0.25, 1, "#N/A"]]
    for row in rows:
        sheet.append(row)
    sheet["D6"].data_type = "s"
    sheet["B4"].number_format = sheet["B5"].number_format = sheet["B7"].number_format = "0.0%"
    sheet["C4"].fill = PatternFill("solid", fgColor="FFFF00")
    sheet.column_dimensions["C"].hidden = True
    sheet.row_dimensions[5].hidden = True
    sheet.merge_cells("A1:C1")
    book.create_sheet("Secrets").append(["a secret"])
    book.save("new.xlsx")
    return openpyxl.load_workbook("new.xlsx").active


def looks(cells):
    return [(cell.value, cell.data_type, cell.number_format, cell.fill.fgColor.rgb) for cell in cells]


def test_a_workbook_keeps_its_cells_formats_and_hidden_parts(run, workbook):
    run(f"predict line.csv new.xlsx {LINEAR} -o out.xlsx")
    book = openpyxl.load_workbook("out.xlsx")
    sheet = book.active
    assert book.sheetnames == ["Offers"]
    for column in "ABCDE":
        assert looks(sheet[column]) == looks(workbook[column])
    assert [cell.value for cell in sheet["F"][2:]] == ["prediction", *map(pytest.approx, (1.5, 2.5, 3.5, 4.5))]
    assert sheet.column_dimensions["C"].hidden and sheet.row_dimensions[5].hidden
    assert str(sheet.merged_cells) == "A1:C1"


@pytest.mark.filterwarnings("ignore::nearkin.CellWarning")
def test_a_selection_of_a_workbooks_rows_keeps_their_formats(workbook):
    row = read_file(Path("new.xlsx"), ReadOptions(header_row=3)).take([2])
    write_table([listing(row, before=pl.DataFrame({"id": [2], "similarity": [1.0]}))], Path("out.xlsx"))
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [cell.value for cell in sheet[3]][:3] == ["id", "similarity", "x"]
    assert looks(sheet[4][2:]) == looks(workbook[6]) and sheet.max_row == 4
    assert sheet.column_dimensions["E"].hidden


def test_a_column_that_only_looks_like_an_id_is_not_stored(run, flats):
    flats.assign(email=[f"tenant{row}@example.org" for row in flats.index], floor=["low", "high"] * 33).to_csv(
        "flats.csv", index=False
    )
    for method in ("auto", "knn"):
        run(f"fit flats.csv --target rent --ignore flat --method {method} -o m.nearkin")
        assert not holds("m.nearkin", "example.org")
    run("fit flats.csv --target rent --ignore flat --id email -o m.nearkin")
    assert holds("m.nearkin", "tenant7@example.org")


@pytest.mark.parametrize("method", ["knn", "shepard"])
def test_an_encoder_forgets_and_learns_levels_with_the_rows(run, method):
    towns = ["Ulm", "Kiel"] * 10 + ["Zwickau"]
    table = pd.DataFrame({"town": towns, "x": [0.5 + row % 5 for row in range(21)], "y": [1.5, 2.5] * 10 + [9.5]})
    table.to_csv("towns.csv", index=False)
    run(f"fit towns.csv --target y --method {method} --set n_neighbors=1 --set attribute_weights=uniform -o m.nearkin")
    assert holds("m.nearkin", "Zwickau")
    run("remove m.nearkin 20")
    assert not holds("m.nearkin", "Zwickau")

    Path("more.csv").write_text("town,x,y\nGera,1.5,7.5\nHof,1.5,8.5\nULM,9.5,3.5\n")
    assert "Note" not in run("add m.nearkin more.csv").err
    result = run("predict m.nearkin more.csv --bare")
    assert result.table["prediction"].tolist() == [7.5, 8.5, 3.5] and not result.err
    run("refit m.nearkin")
    pipeline = nearkin.load("m.nearkin")
    assert pipeline[-1].ids_[-3:].tolist() == [21, 22, 23] and not holds("m.nearkin", "ULM")


def test_the_demo_overwrites_nothing(refused):
    Path("report.html").write_text("mine")
    assert "would overwrite report.html" in refused("demo -o .")
    assert Path("report.html").read_text() == "mine" and not Path("penguins.nearkin").exists()


def test_every_file_in_a_folder_is_predicted_or_named(run, folder):
    (folder / "new").mkdir()
    for name in ("a.parquet", "b.parq", "c.snappy", "_d.parquet"):
        pd.DataFrame({"x": [1.0]}).to_parquet(folder / "new" / name)
    (folder / "new" / "_SUCCESS").touch()
    (folder / "out").mkdir(0o700)
    result = run(f"predict line.csv new {LINEAR} -o out")
    assert sorted(path.name for path in (folder / "out").iterdir()) == ["a.parquet", "b.parq"]
    assert "skipped '_d.parquet', 'c.snappy'." in result.err
    assert (folder / "out").stat().st_mode & 0o777 == 0o700
