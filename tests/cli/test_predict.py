import json
import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from sklearn.neighbors import KNeighborsRegressor

import nearkin
from nearkin.io import delimited

KNN = "--target rent --method knn --ignore flat"
PLACE = ["area", "floor"]


def test_knn_on_numbers_is_plain_knn_and_input_passes_through(run, flats):
    result = run(f"predict flats.csv offers.csv {KNN} --set n_neighbors=3 --set weights=distance")
    peer = KNeighborsRegressor(3, weights="distance").fit(flats[PLACE][:60], flats["rent"][:60])
    np.testing.assert_allclose(result.table["prediction"], peer.predict(flats[PLACE][60:]))
    assert list(result.table) == ["flat", *PLACE, "prediction", "lower", "upper", "familiarity"]
    assert result.cells["flat"][0] == "060"
    for given, written in zip(Path("offers.csv").read_text().splitlines(), result.out.splitlines(), strict=True):
        assert written.startswith(given + ",")


def test_auto_gives_the_table_models_answers(run, birds):
    result = run("predict birds.csv new.csv --target species --probabilities --level 0.95").table
    train, new = pd.read_csv("birds.csv"), pd.read_csv("new.csv")
    model = nearkin.TableClassifier().fit(train.drop(columns="species"), train["species"])
    assert result["prediction"].tolist() == model.predict(new).tolist()
    np.testing.assert_allclose(result.filter(like="probability_"), model.predict_proba(new))
    np.testing.assert_allclose(result["familiarity"], model.familiarity(new))
    assert [each.split("|") for each in result["plausible"]] == model.predict_set(new, 0.95, allow_empty=False)


@pytest.mark.parametrize("method", ["knn", "loess", "shepard", "rbf"])
def test_every_method_takes_a_raw_table_and_saves(run, birds, method):
    direct = run(f"predict birds.csv new.csv --target species --method {method}")
    assert (direct.table["prediction"] == birds["species"][::10].to_numpy()).mean() > 0.9
    run(f"fit birds.csv --target species --method {method} -o m.nearkin")
    assert run("predict m.nearkin new.csv").out == direct.out
    assert nearkin.load("m.nearkin").predict(pd.read_csv("new.csv")).tolist() == direct.table["prediction"].tolist()


@pytest.mark.parametrize("method", ["linear", "loess"])
def test_a_plane_is_recovered(run, flats, method):
    result = run(f"predict flats.csv offers.csv --target rent --id flat --method {method}").table
    np.testing.assert_allclose(result["prediction"], flats["rent"][60:], atol=0.1)


def test_a_table_as_people_save_it_gives_the_clean_result(run, flats):
    clean = run(f"predict flats.csv offers.csv {KNN}").table["prediction"]
    for name, rows in (("flats.csv", flats[:60]), ("offers.csv", flats[60:][["floor", "flat", "area"]])):
        rows = rows.rename(columns=(lambda title: f" {title.upper()}") if name == "offers.csv" else str.title)
        body = rows.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
        Path(name).write_bytes(f"Wohnungen in Köln\r\n\r\n{body};;\r\n".encode("cp1252"))
    assert run(f"predict flats.csv offers.csv {KNN} --encoding cp1252").table["prediction"].equals(clean)


def test_batches_change_nothing(run, flats, monkeypatch):
    whole = run(f"predict flats.csv flats.csv {KNN}").out
    Path("gaps.csv").write_text(Path("flats.csv").read_text().replace("rent\n", "rent\n" + ",,,\n" * 100))
    monkeypatch.setattr(delimited, "BATCH_BYTES", 200)
    assert run(f"predict flats.csv gaps.csv {KNN}").out == whole


def test_every_output_holds_the_same_results(run, flats):
    Path("offers.csv").write_text("flat,area,floor,prediction\n007,50,2,=1+1\n")
    expected = run(f"predict flats.csv offers.csv {KNN}").table["prediction_2"][0]
    (record,) = json.loads(run(f"predict flats.csv offers.csv {KNN} --json").out)
    assert (record["flat"], record["prediction"], record["prediction_2"]) == ("007", "=1+1", expected)
    assert not run(f"predict flats.csv offers.csv {KNN} -o a.parquet").out
    assert pl.read_parquet("a.parquet").to_dicts() == [record]
    run(f"predict flats.csv offers.csv {KNN} -o a.xlsx")
    cells = openpyxl.load_workbook("a.xlsx").active[2][:4]
    assert [(cell.value, cell.data_type) for cell in cells] == [("007", "s"), (50, "n"), (2, "n"), ("=1+1", "s")]


def test_a_table_without_rows_gives_a_header(run, flats):
    Path("offers.csv").write_text("area,floor\n")
    assert run(f"predict flats.csv offers.csv {KNN}").out == "area,floor,prediction\n"


@pytest.mark.parametrize(
    ("labels", "flags", "expected"),
    [
        (["1", "2"], "", "1"),
        (["1.0", "2.0"], "", "1"),
        (["007", "008"], "", "007"),
        (["TRUE", "FALSE"], "", "TRUE"),
        (["1", "2"], "--task regression", "1.0"),
        (["0.50", "1.5"], "", "0.5"),
        (["0.50", "1.5"], "--task classification", "0.50"),
    ],
)
def test_classes_are_told_from_quantities(run, labels, flags, expected):
    Path("a.csv").write_text("x,y\n" + "".join(f"{x},{labels[x // 6]}\n" for x in range(12)))
    result = run(f"predict a.csv a.csv --target y --method knn {flags}").cells
    assert result["prediction"][0] == expected
    assert ("probability" in result) == (expected not in ("1.0", "0.5"))


def test_rows_without_a_target_are_counted_and_keep_the_others_ids(run, flats):
    flats.loc[[1, 4], "rent"] = np.nan
    flats.to_csv("flats.csv", index=False)
    for flags in (KNN, "--target rent"):
        assert "set aside 2 rows without 'rent', first row 3" in run(f"fit flats.csv {flags} -o m.nearkin").err
        assert nearkin.load("m.nearkin").ids_[:4].tolist() == [0, 2, 3, 5]


@pytest.mark.parametrize("named", [True, False])
def test_a_model_saved_from_python_serves(run, flats, named):
    X = flats[PLACE] if named else flats[PLACE].to_numpy()
    model = nearkin.KNeighborsRegressor().fit(X, flats[["rent", "area"]])
    nearkin.save(model, "m.nearkin")
    flats[PLACE[::-1] if named else PLACE].to_csv("offers.csv", index=False)
    # The CSV parser of pandas 2 can be wrong in the last bit.
    result = run("predict m.nearkin offers.csv --bare").cells.map(float)
    np.testing.assert_array_equal(result[["prediction_0", "prediction_1"]], model.predict(X))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("flats.csv offers.csv", "--target must name"),
        ("flats.csv offers.csv --target rnet", "Did you mean 'rent'?"),
        ("flats.csv absent.csv --target rent", "absent.csv does not exist"),
        ("absent.nearkin offers.csv", "absent.nearkin: No such file"),
        ("text.nearkin offers.csv", "text.nearkin is not a nearkin model file"),
        (f"flats.csv offers.csv {KNN} --set n_neighbours=3", "Did you mean 'n_neighbors'?"),
        (f"flats.csv offers.csv {KNN} --set n_neighbors=many", "n_neighbors must be an integer"),
        (f"flats.csv offers.csv {KNN} --set n_neighbors", "NAME=VALUE"),
        (f"flats.csv offers.csv {KNN} --level 90", "between 0 and 1"),
        (f"flats.csv offers.csv {KNN} -o a.doc", "Tables end in"),
        (f"flats.csv offers.csv {KNN} -o nowhere/a.csv", "no folder nowhere"),
        (f"flats.csv stray.csv {KNN}", "stray.csv, row 3, column 'floor': 'top' is not a number"),
        (f"stray.csv offers.csv {KNN}", "stray.csv, row 3, column 'floor': 'top' is not a number"),
        (f"flats.csv gap.csv {KNN}", "gap.csv, row 2, column 'floor' is missing"),
        (f"flats.csv typo.csv {KNN}", "typo.csv has no column 'floor'. Did you mean 'flor'?"),
        ("flats.csv offers.csv --target flat --method linear", "holds classes"),
        ("flats.csv offers.csv --target rent --id floor", "is also in row"),
    ],
)
def test_bad_input_exits_with_2_and_says_why(refused, flats, line, message):
    Path("text.nearkin").write_text("hello")
    Path("stray.csv").write_text("flat,area,floor,rent\na,50,1,5\nb,60,top,6\nc,70,2,7\n")
    Path("gap.csv").write_text("area,floor\n50,\n")
    Path("typo.csv").write_text("area,flor\n50,1\n")
    assert message in refused(f"predict {line}")


def test_an_estimators_own_error_names_the_files_row(refused):
    Path("sites.csv").write_text("lat,lon,y\n" + "".join(f"{lat}.5,{lat % 3}.5,{lat}.5\n" for lat in range(20)))
    Path("new.csv").write_text("lat,lon\n1,1\n\n120,1\n")
    assert "new.csv, row 4, column 'lat'" in refused("predict sites.csv new.csv --target y")


def test_numbered_categories_match_however_they_are_spelled(run):
    Path("a.csv").write_text("zip,y\n" + "".join(f"{1000 + row % 4}.0,{'abcd'[row % 4]}\n" for row in range(40)))
    Path("b.csv").write_text("zip\n1001.0\n1002\n")
    assert run("predict a.csv b.csv --target y").table["prediction"].tolist() == ["b", "c"]


def test_no_output_overwrites_an_input(refused, flats):
    os.link("offers.csv", "twin.csv")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    for line in (
        f"predict flats.csv offers.csv {KNN} -o ./flats.csv",
        f"predict flats.csv offers.csv {KNN} -o twin.csv",
        f"fit flats.csv {KNN} -o flats.csv",
        "evaluate flats.csv --target rent --report flats.csv",
        "smooth flats.csv --x area --y rent -o flats.csv",
        "grid flats.csv --x area --y floor --value rent --plot flats.csv",
        "similar flats.csv --like area=50 -o flats.csv",
    ):
        assert "would overwrite the input" in refused(line)
    assert "name for a table" in refused(f"fit flats.csv {KNN} -o offers.csv")
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_explanations_reproduce_the_predictions(run, refused, flats):
    run("fit flats.csv --target rent --id flat -o m.nearkin")
    predictions = run("predict m.nearkin flats.csv").table["prediction"]
    entries = run("explain m.nearkin flats.csv").table
    np.testing.assert_allclose((entries["weight"] * entries["target"]).groupby(entries["query"]).sum(), predictions)
    one = run("explain m.nearkin flats.csv --row 7").cells
    assert (set(one["query"]), one["id"][0], float(one["area"][0])) == ({"7"}, "007", flats["area"][7])
    assert "count from 0 to 59" in refused("explain m.nearkin flats.csv --row 60")
    assert "fitted already" in refused("explain m.nearkin flats.csv --method knn")
