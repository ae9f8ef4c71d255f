from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nearkin


@pytest.fixture
def growth():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.uniform(0, 10, 60), "diet": ["_a", "$b$", "c"] * 20})
    table["height"] = table["age"] * np.tile([1, 2, 3], 20) + random.normal(size=60)
    table.to_csv("growth.csv", index=False)
    return table


def test_each_group_gets_its_own_curve_and_colour(run, growth):
    result = run("smooth growth.csv --x age --y height --group diet --plot a.svg").table
    for _, rows in growth.groupby("diet"):
        model = nearkin.LoessRegressor().fit(rows[["age"]], rows["height"])
        assert_allclose(result.loc[rows.index, "prediction"], model.predict(rows[["age"]]))
        assert_allclose(
            result.loc[rows.index, ["lower", "upper"]], model.predict_interval(rows[["age"]], 0.9, "confidence")
        )
    picture = Path("a.svg").read_text(encoding="utf-8")
    assert all(colour in picture for colour in ("#3f90da", "#ffa90e", "#bd1f01"))


def test_a_row_without_a_known_group_is_kept_and_gets_no_prediction(run, growth):
    Path("new.csv").write_text("Age,Diet\n5,c\n5,z\n5,\n")
    result = run("smooth growth.csv --x age --y height --group diet --at new.csv")
    assert result.table["prediction"].isna().tolist() == [False, True, True]
    assert "no curve for 'z'" in result.err


def test_an_error_names_its_group(refused, growth):
    assert "In the group '$b$'" in refused("smooth growth.csv --x age --y height --group diet --set n_neighbors=30")


def test_inside_a_gap_there_is_a_note_and_no_band(run):
    x = np.r_[0:40, 60:100]
    pd.DataFrame({"x": x, "y": x + 0.3 * (-1) ** x}).to_csv("a.csv", index=False)
    Path("at.csv").write_text("x\n43.5\n20\n")
    result = run("smooth a.csv --x x --y y --bandwidth 5 --at at.csv")
    assert result.table["lower"].isna().tolist() == [True, False]
    assert "too few rows are in reach" in result.err


def test_a_bare_bandwidth_counts_in_days_and_dates_can_be_drawn(run):
    weeks = pd.date_range("2024", periods=30, freq="7D")
    pd.DataFrame({"week": weeks, "due": weeks + pd.to_timedelta(np.arange(30) % 4, "D")}).to_csv("a.csv", index=False)
    in_days = run("smooth a.csv --x week --y due --bandwidth 60 --plot a.svg")
    assert in_days.out == run("smooth a.csv --x week --y due --bandwidth 60D").out
    assert Path("a.svg").read_text(encoding="utf-8").count("<!-- Mar -->") == 2


def test_help_lists_no_option_that_is_refused(run):
    text = run("smooth --help").out
    assert not [flag for flag in ("--task", "--type", "--row-weight", "--exposure", "--ignore") if flag in text]
