from datetime import date, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin.files.options import ReadOptions
from nearkin.files.table import InputError, Sheet
from nearkin.files.values import Interpreter


def read(cells, kind=None, beside=None, semicolons=False, **options):
    frame = pl.DataFrame({"x": cells, "beside": [beside or "a"] * len(cells)})
    return Interpreter(ReadOptions(**options)).read(Sheet.numbered("a.csv", frame, 2, semicolons), "x", kind).to_list()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2 ", "NA", "", "?", "None"], [1, 2, None, None, None, None]),
        (["1,5", "1.234", "−2,5e1"], [1.5, 1234, -25]),
        (["1.5", "1,234", "1,234,567.5"], [1.5, 1234, 1234567.5]),
        (["$1,200.50", "-$3", "4 €", "12%", "１２"], [1200.5, -3, 4, 12, 12]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["None", "Driver", "NA", "-"], ["None", "Driver", None, "-"]),
        (["007", "012", "100"], ["007", "012", "100"]),
        (["1.2.10", "1.2.11"], ["1.2.10", "1.2.11"]),
        (["31/01/2024", "1/2/24"], [date(2024, 1, 31), date(2024, 2, 1)]),
        (["1/31/2024", "1/2/2024"], [date(2024, 1, 31), date(2024, 1, 2)]),
        (["01.02.2024", "2024/02/01", "1 Feb 2024", "February 1, 2024", "01-Feb-24"], [date(2024, 2, 1)] * 5),
        (
            ["2024-02-01T15:04:00Z", "2024-02-01 16:04:00+01:00", "2024-02-01 15:04", "1 Feb 2024 3:04 PM"],
            [datetime(2024, 2, 1, 15, 4)] * 4,
        ),
        (["2024-02-01", "2024-02-01 00:00:00.5"], [datetime(2024, 2, 1), datetime(2024, 2, 1, 0, 0, 0, 500_000)]),
    ],
)
def test_spellings(cells, expected):
    assert read(cells) == expected


@given(st.lists(st.floats(-1e12, 1e12), min_size=1), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_grouped_numbers_read_back(numbers, marks):
    cells = [f"{number:,.2f}".translate(str.maketrans(".,", marks)) for number in numbers]
    assert read(cells) == [float(f"{number:.2f}") for number in numbers]


def test_an_ambiguous_mark_is_settled_by_another_column_or_a_flag():
    with pytest.raises(InputError, match=r"row 3, column 'x'.*'1,234'.*--decimal"):
        read(["7", "1,234"])
    with pytest.raises(InputError, match="--decimal"):
        read(["1.234"], semicolons=True)
    assert read(["1,234"], beside="0.5") == read(["1.234"], beside="0,5") == read(["1,234"], decimal=".") == [1234]
    assert read(["1,234"], beside="0,5") == read(["1,234"], decimal=",") == [1.234]


def test_an_ambiguous_date_is_settled_by_another_column_or_a_flag():
    with pytest.raises(InputError, match=r"row 3, column 'x'.*'01/02/2024'.*--date-order"):
        read(["01/01/2024", "01/02/2024"])
    assert read(["01/02/2024"], date_order="mdy") == read(["01/02/2024"], beside="12/31/2024") == [date(2024, 1, 2)]


def test_a_convention_proved_by_one_batch_holds_for_the_next():
    interpreter = Interpreter(ReadOptions())
    batches = [Sheet.numbered("a.csv", pl.DataFrame({"x": [cell]})) for cell in ("0,5", "1,234")]
    assert [interpreter.read(batch, "x", "number")[0] for batch in batches] == [0.5, 1.234]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "oops", "4"], "row 4, column 'x': 'oops' is not a number"),
        (["1.5", "2.5", "3,5"], "row 4, column 'x': '3,5' is not a number"),
        (["1.5", "inf", "2"], "row 3, column 'x': 'inf' is not a finite number"),
        (["2024-01-01", "soon", "2024-01-03"], "row 3, column 'x': 'soon' is not a date"),
        (["2024-01-01", "2024-02-30"], "row 3, column 'x': '2024-02-30' is not a date"),
    ],
)
def test_a_stray_cell_is_reported_with_its_row(cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


def test_flags_say_what_is_missing():
    assert read(["1", "oops", "-999"], na=("oops", "-999")) == [1, None, None]
    assert read([1.5, -999.0], na=("-999",)) == [1.5, None]
    assert read(["NA", "EU"], not_na=("NA",)) == ["NA", "EU"]


@pytest.mark.parametrize(
    ("cells", "remark"),
    [
        (["4", "6"] * 10 + ["rotary"], "row 22, column 'x': 'rotary' is not a number"),
        ([f"{size}.5 mm" for size in range(20)], "row 2, column 'x': '0.5 mm' is not a bare number"),
        (["Dream"] * 5 + ["dream"], "row 7, column 'x': 'dream' and 'Dream' are spelled differently"),
    ],
)
def test_doubtful_categories_are_never_silent(cells, remark):
    notes = []
    assert read(cells, note=notes.append) == cells
    assert len(notes) == 1
    assert remark in notes[0]


def test_cells_follow_the_kind_that_a_model_expects():
    assert read([4.0, 6.5, float("nan")], "text") == ["4", "6.5", None]
    assert read(["007"], "number") == [7]
    assert read([None, None], "date") == [None, None]
    with pytest.raises(InputError, match="row 2, column 'x': 'big' is not a number"):
        read(["big"], "number")
