import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from nearkin.data.table import read_column, to_table

LIBRARIES = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


def spelled(column):
    codes, labels = column.labels()
    return [None if code < 0 else labels[code] for code in codes]


@pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
def test_every_library_reads_alike(convert):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3], dtype="Int64"),
            "flag": pd.array([True, None, False], dtype="boolean"),
            "word": ["None", None, " "],
            "kind": pd.Categorical(["b", None, "a"]),
            "when": pd.to_datetime(["1970-01-01 01:00", None, "1970-01-02 01:00"]).tz_localize("Europe/Paris"),
            "day": [datetime.date(1970, 1, 2), None, datetime.date(1970, 1, 3)],
            "took": pd.to_timedelta([1, None, 2], unit="min"),
            "price": [decimal.Decimal("1.5"), None, decimal.Decimal("2.5")],
        }
    )
    table = to_table(convert(frame))
    assert_array_equal(table["count"].numbers(), [1, np.nan, 3])
    assert_array_equal(table["flag"].numbers(), [1, np.nan, 0])
    assert_array_equal(table["when"].seconds(), [0, np.nan, 86400])
    assert_array_equal(table["day"].seconds(), [86400, np.nan, 172800])
    assert_array_equal(table["took"].numbers(), [60, np.nan, 120])
    assert_array_equal(table["price"].numbers(), [1.5, np.nan, 2.5])
    assert spelled(table["count"]) == ["1", None, "3"]
    assert spelled(table["word"]) == ["None", None, None]
    assert spelled(table["kind"]) == ["b", None, "a"]


def test_ordered_categories_keep_their_order():
    frame = pd.DataFrame({"size": pd.Categorical(["L", "S"], categories=["S", "M", "L"], ordered=True)})
    enum = pl.DataFrame({"size": pl.Series(["L", "S"], dtype=pl.Enum(["S", "M", "L"]))})
    for table in (frame, enum, pa.Table.from_pandas(frame)):
        assert to_table(table)["size"].order == ("S", "M", "L")
    binned = to_table(pd.DataFrame({"bin": pd.cut([1, 9], [0, 5, 10])}))["bin"]
    assert list(binned.order) == spelled(binned) == ["(0, 5]", "(5, 10]"]


def test_dicts_and_arrays_are_tables():
    for given in ({"a": 1, "b": "x"}, {"a": [1], "b": ["x"]}, [{"a": 1, "b": "x"}]):
        assert (to_table(given).rows, to_table(given)["b"].cell(0)) == (1, "x")
    table = to_table([[1.5, "x"], [None, "y"]])
    assert not table.named
    assert_array_equal(table[0].numbers(), [1.5, np.nan])


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: read_column("a", ["1", "NA", "oops"]).numbers(), "Row 2, column 'a' holds 'oops'"),
        (lambda: read_column("a", [1.0, np.inf]).numbers(), "Row 1, column 'a' holds inf"),
        (lambda: read_column("a", ["2020-01-01", "2020-13-01"]).dates(), "Row 1, column 'a'"),
        (lambda: read_column("a", [1, [2]]), "Row 1, column 'a' holds a list"),
        (lambda: to_table({"Height": [1]})["heigth"], "Did you mean 'Height'"),
        (lambda: to_table(np.zeros(3)), r"shape \(3,\)"),
    ],
)
def test_errors_name_the_culprit(read, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read()


def test_the_newer_types_of_arrow_and_polars_are_read():
    words = ["b", None, "a"]
    for is_ordered in (False, True):
        levels = pa.DictionaryArray.from_arrays(pa.array([1, None, 0]), ["a", "b"], ordered=is_ordered)
        column = to_table(pa.table({"a": levels}).to_pandas(types_mapper=pd.ArrowDtype))["a"]
        assert (spelled(column), column.categorical, column.order) == (words, True, ("a", "b") if is_ordered else None)
    views = pa.table({"a": pa.array(words, pa.string_view())})
    for table in (views, views.to_pandas(types_mapper=pd.ArrowDtype)):
        assert spelled(to_table(table)["a"]) == words
    wide = pl.DataFrame({"a": [1, 2], "b": [10**30, None]}, schema=dict.fromkeys("ab", pl.Int128))
    assert to_table(wide)["a"].numbers().tolist() == [1, 2]
    assert spelled(to_table(wide)["b"]) == [str(10**30), None]
