"""Conditions, groups, weights, time order, test tables, thresholds, quantiles and several targets."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nearkin

QUICK = "--set attribute_weights=uniform"
FIT = f"sales.csv --target price {QUICK} --ignore tax,loan,street,trust"
PLAIN = "--method knn --ignore town,sold,tax,street,trust"
FEATURES = ["area", "town", "sold"]


@pytest.fixture(autouse=True)
def sales(folder):
    """sales.csv has 120 houses, and offers.csv the last 30 of the frame."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.uniform(20, 99, 150).round(2), "town": rng.choice(["Ely", "Rye", "Wye"], 150)})
    table["sold"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(150) * 3, "D")
    table["price"] = (10 * table["area"] + rng.normal(0, 30, 150)).round(1)
    table["tax"] = (table["area"] ** 0.5 + rng.normal(0, 0.1, 150)).round(3)
    table["loan"] = np.where(table["area"] + rng.normal(0, 20, 150) > 85, "bad", "good")
    table["street"], table["trust"] = (
        [f"{row % 10}" if row % 10 else "Quay" for row in range(150)],
        rng.integers(1, 9, 150),
    )
    table[:120].to_csv("sales.csv", index=False)
    table[120:].to_csv("offers.csv", index=False)
    return table


def in_python(sales, y="price", **given):
    return nearkin.TableRegressor(attribute_weights="uniform").fit(sales[:120][FEATURES], sales[:120][y], **given)


def test_conditions_and_quantiles_are_pythons(run, sales):
    model, new = in_python(sales), sales[120:][FEATURES]
    where = {"area": (30, 90), "sold": (pd.Timestamp("2020-03-01"), None), "town": ["Ely", "Rye"]}
    words = "--where area>=30 --where Area<=90 --where sold>=2020-03-01 --where town=Ely --where town=Rye --same town"
    result = run(f"predict {FIT} offers.csv {words} --quantiles 0.25,0.5")
    with pytest.warns(UserWarning, match="No stored row"):
        expected = [
            method(new, *more, where=where, same="town")
            for method, *more in ([model.predict], [model.predict_interval], [model.predict_quantiles, [0.25, 0.5]])
        ]
    assert_allclose(
        result.table[["prediction", "lower", "upper", "quantile_0.25", "quantile_0.5"]], np.column_stack(expected)
    )
    assert result.table["prediction"].isna().tolist() == (new["town"] == "Wye").tolist()
    assert "No stored row meets the conditions" in result.err
    shown = run(f"explain {FIT} offers.csv {words}").table
    assert (shown["town"] == new["town"].to_numpy()[shown["query"]]).all()
    assert shown["area"].between(30, 90).all()
    assert_allclose(
        (shown["vote"] * shown["adjusted"]).groupby(shown["query"]).sum(), expected[0][new["town"] != "Wye"]
    )


def test_of_many_classes_only_voters_are_shown(run, sales):
    sales[:120].assign(band=[f"b{int(area) // 3}" for area in sales["area"][:120]]).to_csv("bands.csv", index=False)
    votes = run(f"explain bands.csv offers.csv --target band {QUICK} --ignore tax,street,price").table["vote"]
    assert (votes > 0).all() and votes.sum() == pytest.approx(30)


def test_a_class_without_comparables_is_empty(run, sales):
    run("fit sales.csv --target loan --set attribute_weights=uniform --id price --ignore tax,street -o m.nearkin")
    result = run("predict m.nearkin offers.csv --same town --where town=Ely").table
    for name in ("prediction", "probability", "plausible"):
        assert result[name].notna().tolist() == (sales["town"][120:] == "Ely").tolist()
    assert set(run("explain m.nearkin offers.csv --where", f"price={sales['price'][7]}").table["id"]) == {
        sales["price"][7]
    }


def test_groups_and_weights_reach_the_model_and_its_added_rows(run, sales):
    run(f"fit sales.csv --target price {QUICK} --ignore tax,loan --group street --row-weight trust -o m.nearkin")
    run("add m.nearkin offers.csv")
    groups = [int(each) if each.isdigit() else each for each in sales["street"]]
    model = in_python(sales, groups=groups[:120], sample_weight=sales["trust"][:120])
    model.add(sales[120:][FEATURES], sales["price"][120:], groups=groups[120:], sample_weight=sales["trust"][120:])
    assert_allclose(nearkin.load("m.nearkin").predict(None), model.predict(None))


def test_several_targets(run, sales):
    run(f"fit sales.csv --target price --target tax {QUICK} --ignore loan,street,trust -o m.nearkin")
    result, model = run("predict m.nearkin offers.csv --quantiles 0.5").table, in_python(sales, ["price", "tax"])
    assert_allclose(result[["prediction_price", "prediction_tax"]], model.predict(sales[120:][FEATURES]))
    assert_allclose(result[["lower_tax", "upper_tax"]], model.predict_interval(sales[120:][FEATURES])[:, 1])
    assert_allclose(result["quantile_0.5_tax"], model.predict_quantiles(sales[120:][FEATURES], [0.5])[:, 1, 0])
    assert {"prediction_tax", "target_tax", "adjusted_price"} <= set(run("explain m.nearkin offers.csv --row 0").table)
    assert "now holds 150" in run("add m.nearkin offers.csv").err
    scores = run("evaluate sales.csv --target price,tax --method knn --ignore town,sold,loan,street,trust").table
    assert scores["target"].tolist() == ["price"] * 4 + ["tax"] * 4


@pytest.mark.parametrize(("given", "sought"), [("0.2", "bad"), ("good=0.8", "good")])
def test_a_threshold_moves_the_prediction(run, given, sought):
    result = run(f"predict sales.csv offers.csv --target loan {PLAIN} --probabilities --threshold {given}").table
    chosen = result[f"probability_{sought}"] >= float(given.rpartition("=")[2])
    assert ((result["prediction"] == sought) == chosen).all()
    assert (result["probability"] < 0.5).any() or sought == "good"
    assert all(row.prediction in row.plausible.split("|") for row in result.itertuples())


@pytest.mark.parametrize("method", ["knn", "auto"])
def test_sets_per_class_are_pythons(run, sales, method):
    run(f"fit sales.csv --target loan {PLAIN.replace('knn', method)} -o m.nearkin")
    sets = nearkin.load("m.nearkin").predict_set(sales[120:][["area", "price"]], allow_empty=False, per_class=True)
    found = run("predict m.nearkin offers.csv --per-class").table["plausible"]
    assert found.tolist() == ["|".join(each) for each in sets]
    assert (found != run("predict m.nearkin offers.csv").table["plausible"]).any()


def test_a_test_table_scores_what_predict_gives(run, sales):
    sales[120:][::-1].iloc[:, ::-1].rename(columns=str.upper).to_csv("test.csv", sep=";", decimal=",", index=False)
    found = json.loads(run(f"evaluate {FIT} --test test.csv --json").out)
    errors = run(f"predict {FIT} offers.csv").table["prediction"] - sales["price"][120:].to_numpy()
    assert found["scores"]["model"]["mae"] == pytest.approx(errors.abs().mean())
    assert found["method"] == "30 rows held out of 150"
    assert "on the other side of a split" in run(f"evaluate sales.csv --target loan {PLAIN} --test sales.csv").err


def test_time_and_groups_decide_the_folds(run, sales):
    found = json.loads(run(f"evaluate sales.csv --target price {PLAIN},loan --time sold --group street --json").out)
    known = sales[:120]
    model, given = (
        nearkin.KNeighborsRegressor(),
        {"time": known["sold"], "groups": pd.to_numeric(known["street"].replace("Quay", "99"))},
    )
    assert found["method"].endswith("each predicted from earlier ones, keeping 10 groups apart")
    assert found["score"] == pytest.approx(
        nearkin.diagnostics.evaluate(known[["area"]], known["price"], model, **given).score
    )


def test_a_report_tells_its_steps(run):
    flags = f"{PLAIN},loan --test offers.csv --row-weight trust --report r.html --show-rows"
    result = run(f"evaluate sales.csv --target price {flags}")
    assert "Scoring held-out rows\n" in result.err
    page = Path("r.html").read_text(encoding="utf-8")
    assert "For row test " in page
    assert "could not be worked out" not in page


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"predict {FIT} offers.csv --where twon=Ely", "Did you mean 'town'"),
        (f"predict {FIT} offers.csv --where area>=big", "'area' holds numbers; got 'big'"),
        (f"predict {FIT} offers.csv --threshold 0.2", "predicts classes"),
        (f"predict {FIT} offers.csv --threshold 20", "from 0 to 1"),
        (f"predict {FIT} offers.csv --quantiles 10,90", "between 0 and 1"),
        (f"predict {FIT} offers.csv --per-class", "plausible classes"),
        (f"predict {FIT} offers.csv --group price", "both the target and the group"),
        (f"predict {FIT} offers.csv --row-weight town", "row 2, column 'town'"),
        (f"predict sales.csv offers.csv --target loan {PLAIN} --same area", "--method auto"),
        (f"predict sales.csv offers.csv --target loan {PLAIN} --threshold poor=0.1", "'bad', 'good'"),
        ("predict sales.csv offers.csv --target price,loan", "'loan' is not"),
        (f"evaluate {FIT} --time town", "row 2, column 'town'"),
        (f"evaluate {FIT} --time sold --test offers.csv", "Give one"),
        (f"evaluate {FIT} --test offers.csv -o offers.csv", "overwrite"),
    ],
)
def test_what_cannot_be_done_is_refused(refused, line, words):
    assert words in refused(line)
