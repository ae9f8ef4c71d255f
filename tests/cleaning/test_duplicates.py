
import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin
from nearkin import near_duplicates
from tests.data.people import people_with_copies


def groups_of(table, **arguments):
    return near_duplicates(pd.DataFrame(table), **arguments).groupby("group")["id"].apply(list).tolist()




@pytest.mark.parametrize("rows", [200, 3000])
def test_planted_copies_are_found_and_nothing_else(rows):
    table, pairs = people_with_copies(rows, 60)
    assert groups_of(table) == pairs.tolist()


@pytest.mark.parametrize(
    ("column", "cell", "differs"),
    [
        ("name", "Grace Hoper", "name: 'Grace Hoper' vs 'Grace Hopper'"),
        ("name", "GRACE  HÓPPER", "name: 'GRACE  HÓPPER' vs 'Grace Hopper'"),
        ("name", None, "name: missing vs 'Grace Hopper'"),
        ("pay", 52000.0, "pay: 52000 vs 52340.75"),
        ("seen", pd.Timestamp("2020-05-03"), "seen: 2020-05-03 vs 2020-05-03 17:30:00"),
        ("name", "Grace Kelly", None),
        ("pay", 61000.0, None),
        ("seen", pd.Timestamp("2020-05-04 17:30"), None),
    ],
)
def test_what_may_differ(column, cell, differs):
    table = pd.DataFrame(
        {
            "row_id": range(5),
            "name": ["Ada Byron", "Grace Hopper", "Alan Turing", "Emmy Noether", "Grace Hopper"],
            "pay": [31200.5, 52340.75, 78150.25, 44020.1, 52340.75],
            "seen": pd.to_datetime(
                ["2019-01-07 09:10", "2020-05-03 17:30", "2021-11-20 08:00", "2018-03-02 12:45", "2020-05-03 17:30"]
            ),
        }
    )
    table.loc[4, column] = cell
    found = near_duplicates(table)
    assert found.to_numpy().tolist() == ([[0, 1, ""], [0, 4, differs]] if differs else [])
    assert list(found) == ["group", "id", "differs"]


def test_rows_that_agree_by_chance_or_by_their_gaps_are_no_copies():
    assert groups_of(nearkin.load_penguins()) == []
    assert groups_of(np.random.default_rng(0).normal(size=(3000, 3))) == []
    assert groups_of({"name": [f"Customer number {row}" for row in range(500)], "shop": np.arange(500) % 3}) == []


def test_a_name_that_nobody_else_has_counts_for_more_than_its_rank():
    random = np.random.default_rng(0)
    names = ["".join(each) for each in random.choice(list("abcdefghijklmnopqrstuvwxy"), (5000, 8))]
    table = pd.DataFrame(
        {"name": names, "city": random.choice(["Oslo", "Lima", "Pune"], 5000), "age": random.integers(18, 40, 5000)}
    )
    copies = table[:10].assign(name=[name[:4] + "z" + name[5:] for name in names[:10]]), table[10:20].assign(age=np.nan)
    assert groups_of(pd.concat([table, *copies])) == [[row, 5000 + row] for row in range(20)]


def test_small_counts_differ_in_a_column_of_large_ones():
    table = {"name": ["Ada Byron", "Ada Byron", "Alan Turing", "Emmy Noether"], "count": [14, 19, 5200, 91000]}
    assert groups_of(table) == []


def test_a_copy_with_every_number_rounded_is_found():
    X = np.random.default_rng(0).normal(size=(2000, 6))
    assert groups_of(np.vstack([X, X[:20].round(2)])) == [[row, 2000 + row] for row in range(20)]


def test_ids_libraries_and_limits():
    table = pl.DataFrame({"key": list("abcd"), "mail": ["ann@x.org", "bob@y.com", "ann@x.org", "ann@x.ogr"]})
    assert near_duplicates(table, id_column="key")["id"].to_list() == ["a", "c", "d"]
    assert near_duplicates(table.to_arrow(), max_differences=0)["id"].to_pylist() == [0, 2]
    assert near_duplicates(table.head(0)).shape == near_duplicates(table.head(1)).shape == (0, 3)
    with pytest.raises(ValueError, match="no columns to compare"):
        near_duplicates(table.select("key"), id_column="key")
