import numpy as np
import pandas as pd
import polars as pl
import pytest

import nearkin
from nearkin.data.inference import infer_types
from nearkin.data.table import to_table

ROWS = 40
r = np.random.default_rng(0)
COLUMNS = {
    "height": (r.normal(size=ROWS), "number"),
    "year": (np.arange(1980, 1980 + ROWS), "number"),
    "typed": ([f"{value:.2f}" for value in r.normal(size=ROWS - 1)] + ["NA"], "number"),
    "flag": (r.random(ROWS) < 0.5, "boolean"),
    "bags": (r.choice(["None", "Driver only"], ROWS), "category"),
    "agent": (r.choice(["007", "008"], ROWS), "category"),
    "store_id": (r.integers(5, size=ROWS), "category"),
    "size": (pd.Categorical(r.choice(["S", "L"], ROWS), ["S", "L"], ordered=True), "ordered"),
    "born": ([f"2020-01-{day % 28 + 1:02}" for day in range(ROWS)], "date"),
    "remark": ([f"note number {row} here" for row in range(ROWS)], "text"),
    "pickupLat": (r.uniform(-60, 60, ROWS), "latitude"),
    "pickupLng": (r.uniform(0, 200, ROWS), "longitude"),
    "long": (r.uniform(0, 9, ROWS), "number"),
    "line": (np.delete(np.arange(ROWS + 3), [3, 9, 20]), "id"),
    "ticket": ([f"T{row}" for row in range(ROWS)], "id"),
    "planet": (["Earth"] * ROWS, "constant"),
    "blank": ([None] * ROWS, "constant"),
}
TABLE = to_table({name: cells for name, (cells, _) in COLUMNS.items()})


def test_kinds_and_notes():
    types = infer_types(TABLE)
    assert types.kinds == {name: kind for name, (_, kind) in COLUMNS.items()}
    assert types.places == [("pickupLat", "pickupLng")]
    assert [note.split("'")[1] for note in types.notes] == ["line", "ticket", "planet", "blank"]


def test_overrides():
    types = infer_types(TABLE, {"line": "number", "bags": ["None", "Driver only"], "pickupLat": "ignore"})
    assert [types.kinds[name] for name in ("line", "bags", "pickupLng")] == ["number", "ordered", "number"]
    assert types.orders["bags"] == ("None", "Driver only")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hieght": "number"}, "Did you mean 'height'"),
        ({"height": "numbr"}, "Did you mean 'number'"),
        ({"bags": ["None"]}, "column 'bags' holds 'Driver only'"),
        ({"bags": "ordered"}, "Give the levels"),
        ({"bags": "date"}, "column 'bags' holds 'Driver only', not a date"),
        ({"height": "latitude"}, "needs a longitude"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(ValueError, match=message):
        infer_types(TABLE, overrides)


def test_a_stray_word_is_reported_and_the_column_stays_numeric():
    with pytest.warns(UserWarning, match="Row 20, column 'mass' holds 'heavy'"):
        types = infer_types(to_table({"mass": [f"{row}.5" for row in range(20)] + ["heavy"]}))
    assert types.kinds == {"mass": "number"}


def test_a_lone_counter_is_a_predictor():
    assert infer_types(to_table({"dose": np.arange(50)})).kinds == {"dose": "number"}


def test_raw_penguins_read_alike_in_pandas_and_polars(shared):
    path = shared / "data" / "penguins_raw.csv"
    kinds = infer_types(to_table(pd.read_csv(path))).kinds
    assert kinds == infer_types(to_table(pl.read_csv(path, null_values="NA"))).kinds
    names = ("Region", "Individual ID", "Date Egg", "Sex", "Comments")
    assert [kinds[name] for name in names] == ["constant", "category", "date", "category", "text"]


def inferred(name, values):
    """Return a column's type beside another, and the warnings of a fit."""
    frame = pd.DataFrame({name: values, "x": np.linspace(0, 1, len(values))})
    types = infer_types(to_table(frame))
    return types.kinds[name], " ".join(types.warnings)


SHUFFLED = np.random.default_rng(1).permutation(40) + 1
RISING = 536_365 + np.cumsum(np.random.default_rng(2).integers(1, 50, 200))


@pytest.mark.parametrize("name", ["dose_mg", "rank", "num_rooms", "no_of_visits", "week_no", "price_index", "paid"])
def test_distinct_values_alone_make_no_id(name):
    assert inferred(name, SHUFFLED * (7 if name == "paid" else 1)) == ("number", "")


@pytest.mark.parametrize("name", ["InvoiceNo", "acct_no", "SK_ID_CURR", "order_number", "Ref", "index", "Unnamed: 0"])
def test_a_name_makes_an_id(name):
    for values in (RISING, np.random.default_rng(3).permutation(RISING)):
        kind, warning = inferred(name, values)
        assert kind == "id" and "looks like an id" in warning


def test_a_numbering_under_another_name_is_used_with_a_warning():
    for values in (RISING, RISING[::-1], np.arange(15), np.random.default_rng(4).permutation(200)):
        kind, warning = inferred("beleg", values)
        assert kind == "number" and "If it is an id" in warning
    assert inferred("DAYS_ID_PUBLISH", np.random.default_rng(3).permutation(RISING)) == ("number", "")


def test_an_id_that_repeats_is_a_category_under_any_name():
    numbers = np.random.default_rng(5).permutation(np.r_[0:1500, 0:500])
    for name in ("product_id", "sku", "article"):
        assert inferred(name, [f"P{number}" for number in numbers]) == ("category", "")
    assert inferred("product_id", numbers) == ("category", "")
    assert inferred("InvoiceNo", RISING.repeat(3)) == ("category", "")


@pytest.mark.parametrize(
    ("ending", "index_name"), [("csv", None), ("xlsx", None), ("parquet", None), ("parquet", "who")]
)
def test_a_saved_index_is_an_id(tmp_path, ending, index_name):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 60)}).sample(30, random_state=0).rename_axis(index_name)
    {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[ending](tmp_path / f"a.{ending}")
    assert sorted(infer_types(to_table(nearkin.read_table(tmp_path / f"a.{ending}"))).kinds.values()) == [
        "id",
        "number",
    ]


def test_long_integers_stay_apart():
    tweets = [1234567890123456789, 1234567890123456788, None]
    for table in ({"a": tweets}, pd.DataFrame({"a": pd.array(tweets, "Int64")}), pl.DataFrame({"a": tweets})):
        assert to_table(table)["a"].labels()[1] == [str(each) for each in tweets[:2]]
        assert nearkin.read_table(table)["a"][:2].tolist() == tweets[:2]
    assert inferred("tweet", pd.array(tweets * 4, "Int64"))[0] == "category"


def test_a_fit_warns_of_each_column_that_it_leaves_out():
    frame = pd.DataFrame({"x": np.linspace(0, 1, 20), "email": [f"p{n}@example.org" for n in range(20)], "one": 1})
    with pytest.warns(nearkin.CellWarning) as caught:
        encoder = nearkin.TableEncoder().fit(frame)
    assert [str(each.message) for each in caught] == encoder.notes_
    assert [note.split("'")[1] for note in encoder.notes_] == ["email", "one"]
