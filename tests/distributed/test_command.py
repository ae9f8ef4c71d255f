import io
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import nearkin
from nearkin.cli.app import app


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """A model file, and the folder ``new`` of twelve files, the first of them empty."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"code": [f"{row:03}" for row in range(60)], "x": random.random(60), "zone": np.arange(60) % 3}
    )
    model = nearkin.ShepardRegressor().fit(table[["x", "zone"]] + 0.01, random.random(60))
    nearkin.save(model, "model.nearkin")
    frame = dd.from_pandas(table, npartitions=12)
    frame[frame.code >= "005"].to_parquet("new")
    return table.assign(prediction=model.predict(table[["x", "zone"]]))[5:].reset_index(drop=True)


@pytest.fixture
def predict(client):
    def invoke(*words, code=0):
        line = ["predict", "model.nearkin", *words, "--scheduler", client.scheduler.address]
        result = CliRunner().invoke(app, line, catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        return result.stderr if code else result.stdout

    return invoke


def test_rows_come_out_in_order(client, expected, predict):
    command = [sys.executable, "-m", "nearkin", "predict", "model.nearkin", "new", "--scheduler"]
    out = subprocess.run([*command, client.scheduler.address], capture_output=True, text=True, check=True).stdout
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(out), dtype={"code": str}), expected)
    predict("new", "-o", "all.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("all.parquet"), expected)
    assert predict("new/part.0.parquet") == "code,x,zone,prediction\n"


def test_workers_write_a_folder(expected, predict):
    expected.drop(columns="prediction").to_parquet("by_zone", partition_cols=["zone"])
    for folder in ("new", "by_zone"):
        predict(folder, "-o", f"{folder}_out")
        result = pd.read_parquet(f"{folder}_out").sort_values("code")
        assert_allclose(result.prediction, expected.prediction)
        assert result.zone.tolist() == expected.zone.tolist()


def test_bad_input_leaves_nothing(expected, predict, tmp_path):
    assert "lies in the input folder" in predict("new", "-o", "new/out.parquet", code=2)
    assert "not a folder that holds .parquet" in predict("model.nearkin", code=2)
    assert "not empty" in predict("new/part.1.parquet", "-o", "new", code=2)
    pd.DataFrame({"x": [0.5, None], "zone": [1, 2]}).to_parquet("new/part.12.parquet")
    assert "part.12.parquet, row 2, column 'x' is missing" in predict("new", "-o", "out", code=2)
    pd.DataFrame({"x": [0.5], "zone": [1]}).to_parquet("new/part.12.parquet")
    assert "differs from the first file in the columns 'code'" in predict("new", "-o", "out.csv", code=2)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.nearkin", "new"]
