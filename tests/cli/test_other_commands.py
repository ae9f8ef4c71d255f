import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin
from nearkin.cli import terminal
from nearkin.cli.app import app

COMMANDS = [command.callback.__name__ for command in app.registered_commands]
CARS = "model,kind,price,seats,remark\nA,Small,10,4,x\nB,Small,14,5,y\nC,Van,20,7,z\nD,Van,30,8,x\n"
SITES = "e,n,depth\n0,0,10\n4,0,20\n0,2,30\n4,2,\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(run, command):
    assert f"Example:\n    nearkin {command} " in run(command, "--help").out


def test_control_characters_never_reach_a_terminal(refused):
    assert terminal.printable("[red]a\x1b[2J\x9b\n") == "[red]a\\x1b[2J\\x9b\n"
    assert "\x1b" not in refused("info", "\x1b[2J.nearkin")


def test_similar_scores_only_what_is_asked(run, refused):
    Path("cars.csv").write_text(CARS)
    found = run("similar cars.csv --like kind=small price=15 -k 3 --id model").table
    assert found["id"].tolist() == ["B", "A", "C"]
    np.testing.assert_allclose(found["similarity"], [(1 + 19 / 20) / 2, (1 + 15 / 20) / 2, 15 / 20 / 2])
    found = run("similar cars.csv --like seats>=7 --like price=10 --weight seats=3 --where kind=Van").table
    np.testing.assert_allclose(found["similarity"], [(3 + 0.5) / 4, 3 / 4])
    assert run("similar cars.csv --like seats=4 --where price>=12 --where price<=20").table["id"].tolist() == [1, 2]
    assert "Column 'price' holds numbers; got 'low'" in refused("similar cars.csv --like price=low")


def test_similar_takes_a_saved_case_base(run):
    Path("cars.csv").write_text(CARS)
    nearkin.save(nearkin.CaseBase(pd.read_csv("cars.csv"), id_column="model"), "cars.nearkin")
    run("remove cars.nearkin B")
    assert run("similar cars.nearkin --like price=14 -k 2").table["id"].tolist() == ["A", "C"]
    assert json.loads(run("info cars.nearkin --json").out)["rows"] == 3


def test_smooth_gives_loess_with_its_band(run, flats):
    flats.loc[3, "area"] = flats.loc[5, "rent"] = np.nan
    flats.to_csv("flats.csv", index=False)
    result = run("smooth flats.csv --x area --y rent --span 0.5 --degree 1 --level 0.8 --plot a.png")
    assert "set aside 2 rows" in result.err
    known, asked = flats.dropna(), flats[["area"]].dropna()
    model = nearkin.LoessRegressor(0.5, 1).fit(known[["area"]], known["rent"])
    assert np.isnan(result.table["prediction"][3])
    np.testing.assert_allclose(result.table["prediction"].drop(3), model.predict(asked))
    band = model.predict_interval(asked, 0.8, "confidence")
    np.testing.assert_allclose(result.table[["lower", "upper"]].drop(3), band)
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_smooth_takes_dates_several_predictors_and_other_rows(run, flats):
    result = run("smooth flats.csv --x area floor --y rent --at offers.csv --plot a.svg").table
    np.testing.assert_allclose(result["prediction"], flats["rent"][60:], atol=0.1)
    assert "floor" in Path("a.svg").read_text(encoding="utf-8")
    Path("days.csv").write_text("day,y\n" + "".join(f"{day}.01.2024,{2 * day}\n" for day in range(1, 21)))
    Path("later.csv").write_text("day\n2024-02-01\n")
    assert run("smooth days.csv --x day --y y --at later.csv").table["prediction"][0] == pytest.approx(64)


def test_grid_writes_shepards_values_as_a_table_and_as_a_raster(run):
    Path("sites.csv").write_text(SITES)
    table = run("grid sites.csv --x e --y n --value depth --cell-size 1 --plot a.png").table
    assert table[["e", "n"]].to_numpy().tolist() == [[e + 0.5, n + 0.5] for n in (1, 0) for e in range(4)]
    weights = 1 / ((table[["e", "n"]].to_numpy()[:, None] - [[0, 0], [4, 0], [0, 2]]) ** 2).sum(axis=2)
    np.testing.assert_allclose(table["depth"], weights @ [10, 20, 30] / weights.sum(axis=1))
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")

    run("grid sites.csv --x e --y n --value depth --cells 4 -o a.asc")
    header = dict(line.split() for line in Path("a.asc").read_text().splitlines()[:6])
    assert [float(header[key]) for key in ("ncols", "nrows", "xllcorner", "yllcorner", "cellsize")] == [4, 2, 0, 0, 1]
    np.testing.assert_array_equal(np.loadtxt("a.asc", skiprows=6).ravel(), table["depth"])
    run("grid sites.csv --x e --y n --value depth --cells 4 --set radius=1 -o a.asc")
    empty = float(header["NODATA_value"])
    assert np.loadtxt("a.asc", skiprows=6).tolist() == [[30, empty, empty, empty], [10, empty, empty, 20]]


def test_a_grid_in_degrees_crosses_the_date_line(run):
    Path("sites.csv").write_text("lon,lat,v\n179,0,0\n-179,0,10\n")
    table = run("grid sites.csv --x lon --y lat --value v --degrees --cells 1").table
    assert table.to_numpy().tolist() == [[180, 1, pytest.approx(5)]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--cell-size 1e-9", "past the limit"), ("--cell-size 0", "positive"), ("--bounds 4 0 0 2", "no area")],
)
def test_an_impossible_grid_is_refused(refused, flags, message):
    Path("sites.csv").write_text(SITES)
    assert message in refused(f"grid sites.csv --x e --y n --value depth {flags}")


def test_evaluate_sets_the_model_beside_baselines(run, flats):
    scores = run("evaluate flats.csv --target rent --id flat --method knn").table.set_index("model")["r2"]
    assert scores["constant"] < 0.1 < 0.9 < scores["model"] < scores["linear"]
    facts = json.loads(run("evaluate flats.csv --target rent --id flat --method knn --json").out)
    assert facts["score"] == scores["model"]
