"""The spellings of one column's cells, as a file holds them."""

import csv
import io
from datetime import UTC, datetime, time, timedelta
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin.io import reading


@pytest.fixture
def column(read):
    """Read cells as the column x of a CSV file. Return them and the notes."""

    def cells_and_notes(cells, kind=None, beside="a", separator=",", **options):
        content = io.StringIO()
        csv.writer(content, delimiter=separator).writerows([["x", "y"], *([cell, beside] for cell in cells)])
        types = {"y": "ignore"} | ({"x": kind} if kind else {})
        options |= {"separator": separator, "header_row": 1, "all_rows": True, "column_types": types}
        columns, notes = read(content.getvalue().encode(), **options)
        return [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in columns["x"]], notes

    return cells_and_notes


@pytest.fixture
def cells_of(column):
    return lambda *given, **options: column(*given, **options)[0]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2 ", "NA", "", "?", "None"], [1, 2, None, None, None, None]),
        (["1,5", "1.234", "−2,5e1"], [1.5, 1234, -25]),
        (["1.5", "1,234", "1,234,567.5"], [1.5, 1234, 1234567.5]),
        (["$1,200.50", "-$3", "4 USD", "１２"], [1200.5, -3, 4, 12]),
        (["12%", "0.5 %"], [12, 0.5]),
        (["1.5", "inf", "-Inf"], [1.5, np.inf, -np.inf]),
        (["1,200.00", "(350.00)", "$ (5.50)", "($2.00)", "7.25-", "$ -"], [1200, -350, -5.5, -2, -7.25, 0]),
        (["$8,000", "$12,500"], [8000, 12500]),
        (["R$ 1.234,50", "R$ 1'000", "5,5"], [1234.5, 1000, 5.5]),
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
        (["2021-04", "04/2021", "Apr 2021", "2021Q2", "April 2021"], [datetime(2021, 4, 1)] * 5),
        (["2010-11", "2011-12", "2012-13"], ["2010-11", "2011-12", "2012-13"]),
        (
            ["1-Mar-2024", "Friday, March 1, 2024", "Fri, 1 Mar 2024", "2024年3月1日", "01MAR2024"],
            [datetime(2024, 3, 1)] * 5,
        ),
        (["[1, 2.5]", "", "[0, 1]"], [[1, 2.5], None, [0, 1]]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["1234567890123456789", "1234567890123456788", ""], [1234567890123456789, 1234567890123456788, None]),
        (["Marathon 2019", "Marketing 2024", "Outback 2019"], ["Marathon 2019", "Marketing 2024", "Outback 2019"]),
        (["5 Marines 2019", "7 Decks 2020"], ["5 Marines 2019", "7 Decks 2020"]),
        (["Jun-01", "Jun-15", "Jul-01"], ["Jun-01", "Jun-15", "Jul-01"]),
        (["20-45-77", "40-47-84"], ["20-45-77", "40-47-84"]),
        (["31/01/24", "15/02/24"], [datetime(2024, 1, 31), datetime(2024, 2, 15)]),
        (["55-12-25", "72-06-30"], [datetime(1955, 12, 25), datetime(1972, 6, 30)]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["None", "Driver", "NA", "-"], ["None", "Driver", None, "-"]),
        (["+442079460958", "+12125550100"], ["+442079460958", "+12125550100"]),
        (["10%", "20", "0"], [10, 20, 0]),
        (["007", "012", "100"], ["007", "012", "100"]),
        (["1.2.10", "1.2.11"], ["1.2.10", "1.2.11"]),
        (["31/01/2024", "1/2/24"], [datetime(2024, 1, 31), datetime(2024, 2, 1)]),
        (["1/31/2024", "1/2/2024"], [datetime(2024, 1, 31), datetime(2024, 1, 2)]),
        (["01.02.2024", "2024/02/01", "1 Feb 2024", "February 1, 2024", "01-Feb-24"], [datetime(2024, 2, 1)] * 5),
        (
            ["2024-02-01T15:04:00Z", "2024-02-01 16:04:00+01:00", "2024-02-01 16:04", "1 Feb 2024 4:04 PM"],
            [datetime(2024, 2, 1, 15, 4, tzinfo=UTC)] * 4,
        ),
        (
            ["Thu, 1 Feb 2024 10:04:00 EST", "Thu, 01 Feb 2024 15:04:00 +0000"],
            [datetime(2024, 2, 1, 15, 4, tzinfo=UTC)] * 2,
        ),
        (["1:23.5", "0:59.25"], [timedelta(seconds=83.5), timedelta(seconds=59.25)]),
        (["5 PM", "12:15 am"], [time(17), time(0, 15)]),
        (["2024-02-01", "2024-02-01 00:00:00.5"], [datetime(2024, 2, 1), datetime(2024, 2, 1, 0, 0, 0, 500_000)]),
    ],
)
def test_spellings(cells_of, cells, expected):
    assert cells_of(cells) == expected


@given(st.lists(st.floats(-1e12, 1e12), min_size=1), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_grouped_numbers_read_back(cells_of, numbers, marks):
    cells = [f"{number:,.2f}".translate(str.maketrans(".,", marks)) for number in numbers]
    assert cells_of(cells) == [float(f"{number:.2f}") for number in numbers]


def test_an_ambiguous_mark_is_settled_by_another_column_or_a_flag(cells_of):
    with pytest.raises(ValueError, match=r"row 3, column 'x'.*'1,234'.*--decimal"):
        cells_of(["7", "1,234"])
    with pytest.raises(ValueError, match="--decimal"):
        cells_of(["1.234"], separator=";")
    assert (
        cells_of(["1,234"], beside="0.5")
        == cells_of(["1.234"], beside="0,5")
        == cells_of(["1,234"], decimal=".")
        == [1234]
    )
    assert cells_of(["1,234"], beside="0,5") == cells_of(["1,234"], decimal=",") == [1.234]


def test_an_ambiguous_date_is_settled_by_another_column_or_a_flag(cells_of):
    with pytest.raises(ValueError, match=r"row 3, column 'x'.*'01/02/2024'.*--date-order"):
        cells_of(["01/01/2024", "01/02/2024"])
    assert (
        cells_of(["01/02/2024"], date_order="mdy")
        == cells_of(["01/02/2024"], beside="12/31/2024")
        == [datetime(2024, 1, 2)]
    )


@pytest.mark.parametrize("mark", "-/.")
def test_a_short_year_may_come_first(cells_of, mark):
    cells = [cell.replace("-", mark) for cell in ("24-01-15", "24-01-16", "24-02-01")]
    with pytest.raises(ValueError, match=r"row 2.*the day first or the year first.*--date-order dmy, mdy or ymd"):
        cells_of(cells)
    assert cells_of(cells, date_order="ymd")[0] == datetime(2024, 1, 15)
    assert cells_of(cells, date_order="dmy")[0] == datetime(2015, 1, 24)


def test_a_doubtful_century_draws_a_note(column):
    cells, notes = column(["25/12/55", "30/06/72"])
    assert cells == [datetime(1955, 12, 25), datetime(1972, 6, 30)]
    assert "'25/12/55', which is read as a day in 1955" in notes
    assert column(["25/12/24"]) == ([datetime(2024, 12, 25)], "")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "oops", "4"], "row 4, column 'x': 'oops' is not a number"),
        (["1.5", "2.5", "3,5"], "row 4, column 'x': '3,5' is not a number"),
        (["$100", "$5", "¥100", "€100"], r"row 2, column 'x' holds '\$100', but row 4 holds '¥100'"),
        (["10%", "0.2", "30%"], "row 3, column 'x' holds '0.2', but row 2 holds '10%'"),
        (["12%", "£5"], "row 2, column 'x' holds '12%', but row 3 holds '£5'"),
        (["2024-01-01", "soon", "2024-01-03"], "row 3, column 'x': 'soon' is not a date"),
        (["2024-01-01", "2024-02-30"], "row 3, column 'x': '2024-02-30' is not a date"),
    ],
)
def test_a_stray_cell_is_reported_with_its_row(cells_of, cells, message):
    with pytest.raises(ValueError, match=message):
        cells_of(cells)


def test_flags_say_what_is_missing(cells_of, values):
    assert cells_of(["1", "oops", "-999"], na=("oops", "-999")) == [1, None, None]
    assert values({"x": [1.5, -999.0]}, na=-999) == {"x": [1.5, None]}
    assert cells_of(["1.5", "-999.00"], na=("-999",)) == cells_of(["1,5", "-999,0"], na=("-999",)) == [1.5, None]
    assert cells_of(["oak", "-999.0"], "text", na=("-999",)) == ["oak", None]
    assert values({"x": [datetime(1900, 1, 1), datetime(2024, 1, 1)]}, na="1900-01-01")["x"] == [
        None,
        datetime(2024, 1, 1),
    ]
    assert cells_of(["NA", "EU"], not_na=("NA",)) == ["NA", "EU"]


@pytest.mark.parametrize(
    ("cells", "remark"),
    [
        (["4", "6"] * 10 + ["rotary"], "row 22, column 'x' holds 'rotary', not a number"),
        ([f"{size}.5 mm" for size in range(20)], "row 2, column 'x' holds '0.5 mm', not a bare number"),
        (["1. März 2024", "7. Mai 2024"], "row 2, column 'x' holds '1. März 2024', not a date in a known format"),
        (["Dream"] * 5 + ["dream"], "row 7, column 'x' holds 'dream', spelled differently from 'Dream'"),
    ],
)
def test_doubtful_categories_are_never_silent(column, cells, remark):
    values, notes = column(cells)
    assert values == cells
    assert remark in notes and notes.count("row") == 1


def test_na_among_longer_codes_is_missing_with_a_note(column):
    cells, notes = column(["NA", "EMEA", "APAC"])
    assert cells == [None, "EMEA", "APAC"] and "--not-na NA" in notes


def test_cells_follow_the_kind_that_a_model_expects(cells_of):
    assert cells_of(["4", "6.50", "NA"], "text") == ["4", "6.50", None]
    assert cells_of(["007"], "number") == [7]
    assert cells_of([None, None], "date") == [None, None]
    with pytest.raises(ValueError, match="row 2, column 'x': 'big' is not a number"):
        cells_of(["big"], "number")


@given(st.lists(st.from_regex(r"[-+]?[0-9]{0,4}[.,]?[0-9]{0,4}(e-?[0-9])?|NA", fullmatch=True), min_size=1, max_size=6))
def test_the_short_cut_for_bare_numbers_changes_no_answer(cells_of, cells):
    def outcome():
        try:
            return cells_of(cells)
        except ValueError as error:
            return str(error)

    quick = outcome()
    with mock.patch.object(reading, "_bare_numbers", return_value=None):
        assert outcome() == quick
