from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from unittest import mock

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin.io.options import ReadOptions
from nearkin.io.table import Sheet
from nearkin.io.values import Interpreter


def read(cells, kind=None, beside=None, semicolons=False, **options):
    frame = pl.DataFrame({"x": cells, "beside": [beside or "a"] * len(cells)})
    return (
        Interpreter(ReadOptions(**options))
        .read(replace(Sheet.numbered("a.csv", frame, 2), points_may_group=semicolons), "x", kind)
        .to_list()
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2 ", "NA", "", "?", "None"], [1, 2, None, None, None, None]),
        (["1,5", "1.234", "−2,5e1"], [1.5, 1234, -25]),
        (["1.5", "1,234", "1,234,567.5"], [1.5, 1234, 1234567.5]),
        (["$1,200.50", "-$3", "4 €", "12%", "１２"], [1200.5, -3, 4, 12, 12]),
        (["1,200.00", "(350.00)", "$ (5.50)", "($2.00)", "7.25-", "$ -"], [1200, -350, -5.5, -2, -7.25, 0]),
        (["$8,000", "$12,500"], [8000, 12500]),
        (["R$ 1.234,50", "CHF 1'000", "5,5 zł"], [1234.5, 1000, 5.5]),
        (["1", "2-", "2+", "3-"], ["1", "2-", "2+", "3-"]),
        (["1.5", "#DIV/0!", "#WERT!", "#NAME?", "2"], [1.5, None, None, None, 2]),
        (["1" * 46, "2"], ["1" * 46, "2"]),
        (["NA", "DE", "US"], ["NA", "DE", "US"]),
        (["08:30", "5:15 PM", "12:00:30 am", "NA"], [time(8, 30), time(17, 15), time(0, 0, 30), None]),
        (
            ["26:05:00", "1 day, 2:05:00", "PT26H5M", "-1 days +23:00:00"],
            [timedelta(hours=26, minutes=5)] * 3 + [timedelta(hours=-1)],
        ),
        (["59:30", "1:02:10"], ["59:30", "1:02:10"]),
        (["2021-04", "04/2021", "Apr 2021", "2021Q2", "Q2 2021"], [date(2021, 4, 1)] * 5),
        (["2010-11", "2011-12", "2012-13"], ["2010-11", "2011-12", "2012-13"]),
        (
            ["1. März 2024", "1 de marzo de 2024", "Fri, 1st Mar 2024", "2024年3月1日", "01MAR2024"],
            [date(2024, 3, 1)] * 5,
        ),
        (["[1, 2.5]", "", "[0, 1]"], [[1, 2.5], None, [0, 1]]),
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
            ["2024-02-01T15:04:00Z", "2024-02-01 16:04:00+01:00", "2024-02-01 16:04", "1 Feb 2024 4:04 PM"],
            [datetime(2024, 2, 1, 15, 4, tzinfo=UTC)] * 4,
        ),
        (
            ["Thu Feb  1 10:04:00 EST 2024", "Thu Feb 01 15:04:00 +0000 2024"],
            [datetime(2024, 2, 1, 15, 4, tzinfo=UTC)] * 2,
        ),
        (["1:23.5", "0:59.25"], [timedelta(seconds=83.5), timedelta(seconds=59.25)]),
        (["5 PM", "12:15 am"], [time(17), time(0, 15)]),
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
    with pytest.raises(ValueError, match=r"row 3, column 'x'.*'1,234'.*--decimal"):
        read(["7", "1,234"])
    with pytest.raises(ValueError, match="--decimal"):
        read(["1.234"], semicolons=True)
    assert read(["1,234"], beside="0.5") == read(["1.234"], beside="0,5") == read(["1,234"], decimal=".") == [1234]
    assert read(["1,234"], beside="0,5") == read(["1,234"], decimal=",") == [1.234]


def test_an_ambiguous_date_is_settled_by_another_column_or_a_flag():
    with pytest.raises(ValueError, match=r"row 3, column 'x'.*'01/02/2024'.*--date-order"):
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
        (["1.5", "inf", "2"], "row 3, column 'x' holds 'inf', not a finite number"),
        (["2024-01-01", "soon", "2024-01-03"], "row 3, column 'x': 'soon' is not a date"),
        (["2024-01-01", "2024-02-30"], "row 3, column 'x': '2024-02-30' is not a date"),
    ],
)
def test_a_stray_cell_is_reported_with_its_row(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


def test_flags_say_what_is_missing():
    assert read(["1", "oops", "-999"], na=("oops", "-999")) == [1, None, None]
    assert read([1.5, -999.0], na=("-999",)) == [1.5, None]
    assert read(["1.5", "-999.00"], na=("-999",)) == read(["1,5", "-999,0"], na=("-999",)) == [1.5, None]
    assert read(["oak", "-999.0"], "text", na=("-999",)) == ["oak", None]
    assert read([date(1900, 1, 1), date(2024, 1, 1)], na=("1900-01-01",)) == [None, date(2024, 1, 1)]
    assert read(["NA", "EU"], not_na=("NA",)) == ["NA", "EU"]


@pytest.mark.parametrize(
    ("cells", "remark"),
    [
        (["4", "6"] * 10 + ["rotary"], "row 22, column 'x' holds 'rotary', not a number"),
        ([f"{size}.5 mm" for size in range(20)], "row 2, column 'x' holds '0.5 mm', not a bare number"),
        (["Dream"] * 5 + ["dream"], "row 7, column 'x' holds 'dream', spelled differently from 'Dream'"),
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
    with pytest.raises(ValueError, match="row 2, column 'x': 'big' is not a number"):
        read(["big"], "number")


@given(st.lists(st.from_regex(r"[-+]?[0-9]{0,4}[.,]?[0-9]{0,4}(e-?[0-9])?|NA", fullmatch=True), min_size=1, max_size=6))
def test_the_short_cut_for_bare_numbers_changes_no_answer(cells):
    def outcome():
        try:
            return read(cells)
        except ValueError as error:
            return str(error)

    quick = outcome()
    with mock.patch.object(Interpreter, "_bare_numbers", return_value=None):
        assert outcome() == quick
