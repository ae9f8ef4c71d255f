import datetime
import decimal
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import impute
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin
from nearkin import TableImputer
from nearkin.linear.covariance import Covariance

ROWS = np.arange(40)
GAPS = [3, 17]


def hidden(table, share=0.2, seed=0):
    return table.mask(np.random.default_rng(seed).random(table.shape) < share)


def of_every_type():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(ROWS * 3, "D")
    columns = {
        "float32": (ROWS * 1.5).astype(np.float32),
        "whole": pd.array(ROWS // 2 * 10, "Int32"),
        "word": np.where(ROWS < 20, "low", "high"),
        "level": pd.Categorical(np.where(ROWS < 10, " a", " b")),
        "ordered": pd.Categorical(ROWS // 14, [2, 1, 0], ordered=True),
        "truth": pd.array(ROWS > 8, "boolean"),
        "yes": np.where(ROWS > 30, "Yes", "No"),
        "day": days,
        "zoned": days.tz_localize("Asia/Tokyo"),
        "date": days.date,
        "span": pd.to_timedelta(ROWS, "h"),
        "clock": [datetime.time(row // 2, row) for row in ROWS],
        "money": [decimal.Decimal(f"{row}.25") for row in ROWS],
        "same": "always",
        "note": [f"the remark that goes with row {row}" for row in ROWS // 10],
    }
    return pd.DataFrame(columns).set_axis(ROWS[::-1] * 2)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([TableImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", of_every_type().columns)
def test_each_type_is_kept_in_each_library(name):
    whole = of_every_type()[[name]].assign(x=ROWS / 7)
    table = whole.assign(**{name: whole[name].mask(np.isin(ROWS, GAPS))})
    before, filled = table.copy(), TableImputer().fit_transform(table)
    pd.testing.assert_frame_equal(table, before)
    pd.testing.assert_frame_equal(filled.drop(table.index[GAPS]), table.drop(table.index[GAPS]))
    assert filled[name].map(type).nunique() == 1
    assert whole[name].iloc[GAPS[1]] == filled[name].iloc[GAPS[1]] or is_between(filled[name], 17)
    arrow = pa.Table.from_pandas(table, preserve_index=False)
    for given_table in (arrow, pl.from_arrow(arrow)) if name != "ordered" else (arrow,):
        result = TableImputer().fit_transform(given_table)
        assert result.schema == given_table.schema
        assert pa.table(result)[name].null_count == 0


def is_between(series, row):
    return series.iloc[row - 3] < series.iloc[row] < series.iloc[row + 3]


def test_numbers_and_dates_in_text_are_written_like_their_column_and_words_among_them_stay():
    table = pd.DataFrame(
        {"x": ROWS / 7, "price": [f"€{row},50" for row in ROWS], "day": [f"{row // 2 + 1}/01/2024" for row in ROWS]}
    )
    table.loc[17, ["price", "day"]], table.loc[5, "price"] = ["NA", ""], "ask"
    with pytest.warns(nearkin.CellWarning, match="ask"):
        filled = TableImputer().fit_transform(table)
    assert filled.loc[17, "price"][:4] in ("€17,", "€16,")
    assert filled.loc[[5, 17], ["price", "day"]].to_numpy().diagonal().tolist() == ["ask", "2024-01-09"]


def test_a_column_with_no_value_keeps_its_place_and_warns():
    table = pd.DataFrame({"a": [1.0, np.nan, 3.0], "b": np.nan, "c": [1.0, 2.0, 3.0]})
    with pytest.warns(UserWarning, match="'b' has no value"):
        filled = TableImputer().fit_transform(table)
    assert_allclose(filled, table.assign(a=[1, 2, 3]))


@pytest.mark.parametrize("bad", ["#DIV/0!", "#N/A", "Err:502"])
def test_a_fill_takes_no_unit_from_a_spreadsheets_error(bad):
    table = pd.DataFrame({"x": range(5), "v": [bad, "20.5", "30.5", None, "50.5"]})
    with warnings.catch_warnings(action="ignore"):
        filled = TableImputer().fit_transform(table)
    assert filled["v"].astype(float).between(20.5, 50.5).all()


@pytest.mark.parametrize("values", [(0.0, 1.0), (1.0, 2.0), (-1.0, 1.0)])
def test_a_column_of_two_values_gets_one_of_them(values):
    random = np.random.default_rng(0)
    x = random.normal(size=300)
    table = pd.DataFrame({"x": x, "flag": np.where(x + random.normal(size=300) > 0, *values)})
    filled = TableImputer().fit_transform(hidden(table))
    assert set(filled["flag"]) == set(values)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Surname", [["Lee", "Ito", "Roy", "Fox"][row % 4] for row in ROWS]),
        ("who", [f"{first}a {last}o" for first in "BCDFG" for last in "HJKLMNPR"]),
        ("reach", [f"user{row // 4}@example.com" for row in ROWS]),
        ("dial", [f"+44 20 7946 09{row // 4:02}" for row in ROWS]),
        ("mobile", 7_700_900_000.0 + ROWS // 4),
        ("home address", [f"{row // 4} Elm Street" for row in ROWS]),
        ("customer_id", 1000.0 + ROWS),
    ],
)
def test_what_identifies_someone_is_not_filled(name, cells):
    table = pd.DataFrame({name: cells, "x": ROWS / 7, "y": ROWS / 3})
    table.loc[GAPS, [name, "y"]] = None
    imputer = TableImputer().fit(table)
    for each in (imputer, pickle.loads(pickle.dumps(imputer))):
        with pytest.warns(nearkin.CellWarning, match=f"'{name}' seems to identify.* 2 gaps stay"):
            filled = each.transform(table)
        pd.testing.assert_series_equal(filled[name], table[name])
        assert filled["y"].notna().all()
    assert TableImputer(column_types={name: "category"}).fit_transform(table)[name].notna().all()


@pytest.mark.parametrize("name", ["addr_state", "country_name", "phone_type"])
def test_what_many_people_share_is_filled(name):
    table = pd.DataFrame({name: [None, *(["ab", "cd", "ef", "gh"][row // 10] for row in ROWS[1:])], "x": ROWS / 7})
    assert TableImputer().fit_transform(table)[name][0] == "ab"


def test_fills_go_to_the_right_column_beside_a_column_of_records():
    table = pl.DataFrame(
        {"place": [{"a": row / 2, "b": row % 3} for row in ROWS], "x": [None, *(ROWS[1:] / 7)], "y": 1}
    )
    filled = TableImputer().fit_transform(table)
    assert filled.drop("x").equals(table.drop("x"))
    assert 0 < filled["x"][0] < 1


def test_new_rows_are_filled_from_the_fitted_ones():
    imputer = TableImputer().fit(nearkin.load_penguins())
    row = dict.fromkeys(imputer.feature_names_in_) | {"flipper_length_mm": 225, "island": "Biscoe", "extra": 1}
    for record in (row, pl.DataFrame([row]), pd.DataFrame([row]).fillna(np.nan).infer_objects()):
        filled = imputer.transform(record)
        assert (filled["species"][0], filled["extra"][0]) == ("Gentoo", 1)
        assert filled["body_mass_g"][0] > 5000


def test_the_donors_add_up_to_the_fill():
    table = hidden(nearkin.load_penguins()).assign(tag=[f"T{row}" for row in range(344)])
    imputer = TableImputer(id_column="tag").fit(table)
    filled, donors = imputer.transform(table), imputer.explain(table).to_frame()
    cells = donors.assign(total=donors["weight"] * donors["adjusted"]).groupby(["column", "query"])
    assert cells.ngroups == table.isna().sum().sum()
    assert_allclose(cells["weight"].sum(), 1)
    masses, gaps = table["body_mass_g"], table["body_mass_g"].isna()
    assert_allclose(cells["total"].sum()["body_mass_g"].clip(masses.min(), masses.max()), filled["body_mass_g"][gaps])
    assert cells["fill"].first()["sex"].tolist() == filled["sex"][table["sex"].isna()].tolist()
    for column, own in donors.groupby("column"):
        assert table.set_index("tag").loc[own["id"], column].tolist() == own["value"].tolist()
    assert "filled" in repr(imputer.explain(table))
    assert imputer.explain(filled).to_frame().empty
    assert set(TableImputer(4).fit(table).explain(table).to_frame().value_counts(["query", "column"])) == {4}


def test_it_finds_what_neither_a_line_nor_plain_neighbours_do():
    random = np.random.default_rng(0)
    X = random.normal(size=(800, 10))
    X[:, 0], X[:, 3] = X[:, 1] * X[:, 2], X[:, 4:].sum(axis=1) / 2.5
    for column in (0, 3):
        gappy = X.copy()
        gappy[:100, column] = np.nan
        ours, theirs = (each.fit_transform(gappy)[:100] - X[:100] for each in (TableImputer(), impute.KNNImputer()))
        assert ours.std() < 0.5 * theirs.std()


def test_linear_guesses_are_conditional_means():
    random = np.random.default_rng(0)
    features, cuts = random.normal(size=(60, 5)) @ random.normal(size=(5, 5)), np.array([0, 2, 2, 3, 5])
    owners = np.repeat(np.arange(4), np.diff(cuts))
    features[(random.random((60, 4)) < 0.3)[:, owners]] = np.nan
    model = Covariance.fit(features, cuts, 1)
    filled, expected = model.left_out(features, 1)
    assert_allclose(model.filled(features, 1), filled)
    for row, guesses in zip(features - model.mean, expected - model.mean, strict=True):
        for own in (owners == 0, owners == 3):
            seen = ~np.isnan(row) & ~own
            pulls = np.linalg.solve(model.matrix[seen][:, seen], row[seen])
            mean, leverage = model.matrix[own][:, seen] @ pulls, (1 + pulls @ row[seen]) / 60
            assert_allclose(
                guesses[own],
                mean if np.isnan(row[own][0]) else row[own] - (row[own] - mean) / (1 - leverage),
                atol=1e-9,
            )


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 30), st.sampled_from([0.1, 0.7]), st.sampled_from([1e-300, 1, 1e300]))
@pytest.mark.filterwarnings("ignore:.*has no value")
def test_every_gap_gets_a_value_within_its_column(seed, rows, share, scale):
    random = np.random.default_rng(seed)
    numbers = {"a": random.normal(size=rows) * scale, "b": random.integers(2, size=rows)}
    table = hidden(pd.DataFrame(numbers | {"c": random.choice(list("xyz"), rows)}), share, seed)
    filled = TableImputer().fit_transform(table)
    pd.testing.assert_frame_equal(filled.where(table.notna()), table)
    for name, known in table.dropna(axis=1, how="all").items():
        assert filled[name].between(known.dropna().min(), known.dropna().max()).all()
