import numpy as np
import pandas as pd
import polars as pl
import pytest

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
