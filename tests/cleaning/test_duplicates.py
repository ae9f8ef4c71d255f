import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin
from benchmarks.cleaning_sets import linkage_f1, sets_of
from nearkin import match_rows, near_duplicates
from tests.data.people import people_with_copies

pytestmark = pytest.mark.filterwarnings("ignore:.*looks like an id")

LEAST_F1 = {"febrl1": 0.99, "febrl3": 0.99, "cora": 0.85, "fodors_zagats": 0.95, "abt_buy": 0.9}
HOME = {"address": "12 Elm Street", "city": "York", "zip": "20412"}
ANN = {"name": "Ann Lee", **HOME, "phone": "5551234567", "email": "ann.lee@example.com", "born": "1980-03-04"}


def groups_of(table, **arguments):
    return near_duplicates(pd.DataFrame(table), **arguments).groupby("group")["id"].apply(list).tolist()


def customers(first_rows, others):
    """Some given rows, and then unrelated people."""
    people, random = people_with_copies(others + 50, 0)[0][:others], np.random.default_rng(1)
    rest = {
        "name": people["name"],
        "address": [f"{random.integers(1, 99)} {city} Road" for city in people["city"]],
        "city": random.choice(["York", "Bath", "Hull"], others),
        "zip": random.integers(10_000, 99_999, others).astype(str),
        "phone": random.integers(2 * 10**9, 9 * 10**9, others).astype(str),
        "email": people["name"].str.replace(" ", ".") + "@example.com",
        "born": people["born"].astype(str),
    }
    return pd.concat([pd.DataFrame(first_rows), pd.DataFrame(rest)], ignore_index=True)


@pytest.mark.parametrize(("name", "least"), LEAST_F1.items())
def test_the_public_benchmarks(name, least):
    entries = {entry["name"]: entry for entry in sets_of("linkage")}
    if name not in entries:
        pytest.skip("The public benchmarks are not at hand.")
    assert linkage_f1(entries[name], near_duplicates, match_rows) >= least


@pytest.mark.parametrize("rows", [200, 3000])
def test_planted_copies_are_found_and_nothing_else(rows):
    table, pairs = people_with_copies(rows, 60)
    assert groups_of(table) == pairs.tolist()


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize(
    "change",
    [
        {"address": "12 Elm St"},
        {"name": "Lee, Ann"},
        {"name": "A. Lee"},
        {"phone": "555-123-4567"},
        {"phone": "+1 555 123 4567"},
        {"email": "sunny80@post.org"},
    ],
    ids=str,
)
def test_ordinary_variation_is_found(change, others):
    assert groups_of(customers([ANN, ANN | change], others)) == [[0, 1]]


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize("name", ["Maria Gomez", "Maria Lee"])
def test_a_sparse_row_does_not_bridge_two_people(name, others):
    table = customers([ANN, ANN | {"name": name}, HOME], others)[["name", *HOME]]
    assert groups_of(table) in ([], [[0, 2]], [[1, 2]])


def test_a_family_is_not_one_person():
    tom = ANN | {"name": "Tom Lee", "email": "tom.lee@example.com", "born": "1977-10-30"}
    assert groups_of(customers([ANN, tom], 300)) == []


def invoices():
    net = np.random.default_rng(0).uniform(10, 1000, 2000).round(2)
    return pd.DataFrame({"net": net, "tax": (net * 0.2).round(2), "gross": (net * 1.2).round(2)}).drop_duplicates()


def sensor_log():
    steps = np.arange(1000)
    return {"time": 1_700_000_000 + steps, "warmth": (20 + np.sin(steps / 200)).round(1), "level": steps // 50}


def catalogue():
    kinds = ["cotton shirt", "wool jumper", "rain jacket"]
    variants = itertools.product(["Acme", "Bolt", "Crane", "Delta"], kinds, ["red", "blue", "green"], "SML")
    return [{"product": " ".join(each), "brand": each[0], "price": 10.99 + kinds.index(each[1])} for each in variants]


def orders():
    random = np.random.default_rng(0)
    table = customers([], 100)[["name", "address", "zip"]].iloc[random.integers(100, size=800)]
    days = pd.Timestamp("2024") + pd.to_timedelta(random.integers(300, size=800), "D")
    return table.assign(day=days, amount=random.lognormal(3, 1, 800).round(2))


def numbered_names():
    return {"name": [f"Customer number {row}" for row in range(500)], "shop": np.arange(500) % 3}


@pytest.mark.parametrize("make", [invoices, sensor_log, catalogue, orders, numbered_names, nearkin.load_penguins])
def test_distinct_things_are_not_joined(make):
    assert groups_of(make()) == []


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
    ],
)
def test_what_may_differ(column, cell, differs):
    seen = ["2019-01-07 09:10", "2020-05-03 17:30", "2021-11-20 08:00", "2018-03-02 12:45", "2020-05-03 17:30"]
    table = pd.DataFrame(
        {
            "row_id": range(5),
            "name": ["Ada Byron", "Grace Hopper", "Alan Turing", "Emmy Noether", "Grace Hopper"],
            "pay": [31200.5, 52340.75, 78150.25, 44020.1, 52340.75],
            "seen": pd.to_datetime(seen),
        }
    )
    table.loc[4, column] = cell
    with pytest.warns(nearkin.CellWarning, match="'row_id'.* looks like an id"):
        found = near_duplicates(table)
    assert list(found) == ["group", "id", "probability", "differs"]
    assert found.drop(columns="probability").to_numpy().tolist() == ([[0, 1, ""], [0, 4, differs]] if differs else [])


def test_a_copy_with_every_number_rounded_is_found():
    X = np.random.default_rng(0).normal(size=(2000, 6))
    assert groups_of(np.vstack([X, X[:20].round(2)])) == [[row, 2000 + row] for row in range(20)]


def test_a_higher_threshold_joins_fewer_rows_but_always_the_exact_copies():
    table = customers([ANN, ANN | {"email": "sunny80@post.org"}, ANN], 50)
    found = near_duplicates(table)
    assert found["probability"][0] == found["probability"][2] == 1
    assert 0.5 <= found["probability"][1] < 1
    assert groups_of(table, threshold=1) == groups_of(table, max_differences=0) == [[0, 2]]
    assert groups_of(table, max_differences=1) == [[0, 1, 2]]


def test_ids_libraries_and_limits():
    table = pl.DataFrame({"key": list("abcd"), "mail": ["ann@x.org", "bob@y.com", "ann@x.org", "ann@x.ogr"]})
    assert near_duplicates(table, id_column="key")["id"].to_list() == ["a", "c", "d"]
    assert near_duplicates(table.to_arrow(), max_differences=0)["id"].to_pylist() == [0, 2]
    assert near_duplicates(table.head(0)).shape == near_duplicates(table.head(1)).shape == (0, 4)
    with pytest.raises(ValueError, match="no columns to compare"):
        near_duplicates(table.select("key"), id_column="key")
    with pytest.raises(ValueError, match="threshold must be"):
        near_duplicates(table, threshold=50)


def test_two_tables_are_matched_by_their_shared_columns():
    table, pairs = people_with_copies(600, 60)
    left, right = table[:400], table[400:].rename(columns=str.upper).iloc[:, ::-1].assign(extra=1)
    found = match_rows(left, right)
    assert list(found) == ["left", "right", "probability", "differs"]
    expected = pairs[pairs[:, 0] < 400]
    assert found[["left", "right"]].to_numpy().tolist() == (expected - [0, 400]).tolist()
    named = match_rows(pl.from_pandas(left), right, id_column=("row", "ROW"))
    assert named.select("left", "right").to_numpy().tolist() == expected.tolist()


def test_a_row_has_one_match_unless_several_are_allowed():
    others = customers([], 200)
    left = pd.concat([pd.DataFrame([ANN]), others[:100]])
    right = pd.concat([pd.DataFrame([ANN | {"name": "Ann Le"}, ANN]), others[100:]])
    assert match_rows(left, right)[["left", "right"]].to_numpy().tolist() == [[0, 1]]
    several = match_rows(left, right, one_to_one=False)
    assert several[["right", "differs"]].to_numpy().tolist() == [[0, "name: 'Ann Lee' vs 'Ann Le'"], [1, ""]]


def test_unrelated_or_empty_tables_have_no_match_and_unlike_ones_are_refused():
    people, amounts = customers([], 400), invoices()
    assert match_rows(people[:200], people[200:]).empty
    assert match_rows(amounts[:900], amounts[900:]).empty
    assert match_rows(people, people[:0]).shape == (0, 4)
    with pytest.raises(ValueError, match="no column to compare"):
        match_rows(people, amounts)
