"""What the shell makes of spellings, dates and times."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nearkin

NEAREST = "--set n_neighbors=1 --set weights=uniform --set local_model=mean"


def test_a_model_remembers_how_its_file_was_written(run, folder):
    (folder / "a.csv").write_text("x;y\n1,5;1\n2,5;2\n1.650,5;3\n1.900,5;4\n-999;5\n")
    (folder / "b.csv").write_text("x\n1.700\n")
    run(f"fit a.csv --target y -o m.nearkin --na -999 {NEAREST}")
    assert run("predict m.nearkin b.csv --bare").table["prediction"].tolist() == [3]
    assert nearkin.load("m.nearkin").predict({"x": ["1.700", "-999,0"]}).tolist() == [3, 5]
    smoothed = run("smooth a.csv --x x --y y --at b.csv --na -999 --method knn --set n_neighbors=1")
    assert smoothed.table["prediction"].tolist() == [3]


def test_dollars_among_decimal_commas_are_read_with_a_note(run, folder):
    (folder / "a.csv").write_text("price;y\n$7,804;1,5\n$3,158;2,5\n")
    assert "unlike other columns. Give --decimal" in run(f"fit a.csv --target y -o m.nearkin {NEAREST}").err
    assert nearkin.load("m.nearkin").predict({"price": [3000, 8000]}).tolist() == [2.5, 1.5]


def test_a_model_remembers_the_order_of_dates(run, folder):
    (folder / "a.csv").write_text("day,y\n31/01/2024,1.5\n05/02/2024,2.5\n02/05/2024,3.5\n")
    (folder / "b.csv").write_text("day\n05/02/2024\n")
    (folder / "c.csv").write_text("day\n05/02/2024\n01/31/2024\n")
    run(f"fit a.csv --target y -o m.nearkin {NEAREST}")
    assert run("predict m.nearkin b.csv --bare").table["prediction"].tolist() == [2.5]
    other = run("predict m.nearkin c.csv --bare")
    assert other.table["prediction"].tolist() == [3.5, 1.5] and "month first" in other.err


@pytest.mark.parametrize("method", ["auto", "knn"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["31/01/2024", "05/02/2024", "02/05/2024"], "2024-02-05"),
        (["08:30", "08:45", "17:00"], "08:45:00"),
        (["2024-01-01 08:30", "2024-01-01 08:45", "2024-01-02 17:00"], "2024-01-01T08:45:00.000000"),
    ],
)
def test_times_as_the_target(run, method, cells, expected):
    pd.DataFrame({"x": [1.5, 2.5, 3.5], "due": cells}).to_csv("a.csv", index=False)
    pd.DataFrame({"x": [9.5], "due": cells[1:2]}).to_csv("b.csv", index=False)
    run(f"fit a.csv --target due -o m.nearkin --method {method} --set n_neighbors=1")
    run("add m.nearkin b.csv")
    assert run("predict m.nearkin b.csv").cells["prediction"].tolist() == [expected]
    assert expected in run("explain m.nearkin b.csv").cells["target"][0]
    assert run("smooth a.csv --x x --y due --method knn --set n_neighbors=1").cells["prediction"][1] == expected


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%H:%M"])
def test_a_bandwidth_in_time(run, refused, form):
    hours, y = np.arange(24.0), np.sin(np.arange(24) / 2)
    pd.DataFrame({"at": pd.date_range("2024", periods=24, freq="h").strftime(form), "y": y}).to_csv(
        "a.csv", index=False
    )
    expected = nearkin.LoessRegressor(bandwidth=6).fit(hours[:, None], y).predict(hours[:, None])
    for line in (
        "smooth a.csv --x at --y y --bandwidth 6h",
        "smooth a.csv --x at --y y --set bandwidth=360min",
        "predict a.csv a.csv --target y --method loess --set bandwidth=6h --bare",
    ):
        assert_allclose(run(line).table["prediction"], expected, atol=1e-8)
    assert "span of time" in refused("smooth a.csv --x y --y y --bandwidth 6h")


def test_formulas_stay_text_in_files_only(run, folder):
    (folder / "a.csv").write_text("note,x\n=1+1,1\n@cmd,-2\n")
    assert "\n0,1.0,=1+1,1\n" in run("similar a.csv --like x=1").out
    run("similar a.csv --like x=1 -o b.csv")
    run("similar a.csv --like x=1 -o c.csv --verbatim")
    assert pd.read_csv("b.csv")[["note", "x"]].to_numpy().tolist() == [["'=1+1", 1], ["'@cmd", -2]]
    assert pd.read_csv("c.csv")["note"].tolist() == ["=1+1", "@cmd"]


def test_empty_rows_and_totals_get_no_prediction(run, folder):
    (folder / "a.csv").write_text("x,y\n1,1.5\n2,2.5\n3,3.5\n")
    (folder / "b.csv").write_text("town,x\nUlm,1\n,\nKiel,2\nJena,3\nSumme,6\n")
    (folder / "c.csv").write_text("town,x\nUlm,1\nKiel,2\nJena,3\nHof,6\n")
    result = run("predict a.csv b.csv --target y --method linear")
    assert result.table["prediction"].count() == 3 and "1 empty row" in result.err and "totals" in result.err
    assert run("predict a.csv c.csv --target y --method linear").table["prediction"].count() == 4


def test_an_added_class_keeps_its_spelling(run, folder):
    (folder / "a.csv").write_text("x,k\n1.5,yes\n2.5,no\n3.5,yes\n")
    (folder / "b.csv").write_text("x,k\n7.5,Yes\n8.5,maybe\n")
    run("fit a.csv --target k -o m.nearkin --method knn --set n_neighbors=1")
    run("add m.nearkin b.csv")
    assert nearkin.load("m.nearkin").classes_.tolist() == ["maybe", "no", "yes"]


def test_a_parquet_record_is_compared_by_its_fields_and_passes_through(run):
    pd.DataFrame({"size": [{"w": 1.0}, {"w": 2.0}, {"w": 4.0}], "y": [1.5, 3, 6]}).to_parquet("a.parquet")
    run("predict a.parquet a.parquet --target y --method linear -o b.parquet")
    result = pd.read_parquet("b.parquet")
    assert result["size"][0] == {"w": 1.0}
    assert_allclose(result["prediction"], result["y"])


def test_models_of_release_1_keep_their_column_types(run):
    """Both were fitted there with n_neighbors=1: one by the shell to cells.xlsx, and one in Python to these columns."""
    old = Path(__file__).parent / "release1"
    result = run("predict", old / "cells.nearkin", old / "cells.xlsx", "--bare")
    assert_allclose(result.table["prediction"], result.table["y"])
    assert not result.err.replace("Note: Compiling", "").count("Note")
    frame = pd.DataFrame(
        {"price": ["$8,000", "$9,000"] * 3, "month": pd.period_range("2021-01", periods=3, freq="M").repeat(2)}
    )
    model = nearkin.load(old / "frame.nearkin")
    assert model.column_types_ == {"price": "category", "month": "category"}
    assert_allclose(model.predict(frame), range(6), atol=1e-12)
