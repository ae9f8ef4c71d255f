"""The flags for exposure, monotony, scale, time and nearness give what the same arguments give in Python."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nearkin
from nearkin.cli import terminal

FEATURES = ["age", "power", "start"]
FLAGS = "--target claims --exposure years --falling age --rising Power --time-column none --id policy"


@pytest.fixture(scope="module")
def policies():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"policy": [f"P{row}" for row in range(130)], "age": rng.uniform(18, 80, 130).round(1)})
    table["power"] = rng.uniform(40, 200, 130).round(1)
    table["start"] = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 700, 130), "D")
    table["years"] = rng.uniform(0.2, 2, 130).round(2)
    table["claims"] = np.minimum(3, rng.poisson(table["years"] * table["power"] / table["age"] / 4))
    return table


@pytest.fixture(scope="module")
def model(policies):
    known = policies[:120]
    model = nearkin.TableRegressor(monotonic_cst={"power": 1, "age": -1}, time_column=None)
    return model.fit(known[FEATURES], known["claims"], ids=known["policy"], exposure=known["years"])


@pytest.fixture(autouse=True)
def files(policies, folder):
    policies[:120].to_csv("policies.csv", index=False)
    policies[120:].to_csv("new.csv", index=False)


def test_a_model_file_remembers_its_exposure_and_its_limits(run, policies, model):
    new, within = policies[120:], {"start": "200d", "age": 30}
    run(f"fit policies.csv {FLAGS} --within start=200d -o m.nearkin")
    result = run("predict m.nearkin new.csv --within age=30").table
    assert_allclose(result["prediction"], model.predict(new, exposure=new["years"], within=within))
    assert_allclose(result[["lower", "upper"]], model.predict_interval(new, exposure=new["years"], within=within))

    new.rename(columns={"years": "term"}).to_csv("renamed.csv", index=False)
    assert_allclose(
        run("predict m.nearkin renamed.csv --within age=30 --exposure term").table["prediction"], result["prediction"]
    )
    rates = run("predict m.nearkin renamed.csv --within age=30")
    assert "exposure of 1" in rates.err
    assert_allclose(rates.table["prediction"] * new["years"].to_numpy(), result["prediction"])

    effects = run("explain m.nearkin new.csv --effects").table
    assert_allclose(effects[["baseline", *FEATURES]].sum(axis=1), effects["prediction"])
    amounts = run("explain m.nearkin new.csv --adjustments --row 2").table.groupby("id")["amount"].sum()
    votes = run("explain m.nearkin new.csv --row 2").table.set_index("id")
    assert_allclose(amounts, (votes["adjusted"] - votes["target"])[amounts.index], atol=1e-9)
    assert "now holds 130" in run("add m.nearkin new.csv").err
    assert json.loads(run("info m.nearkin --json").out)["exposure"] == "years"


def test_small_counts_are_classes_only_with_a_note_that_gives_the_flags(run):
    note = run("fit policies.csv --target claims --ignore policy,start --method knn -o m.nearkin").err
    assert "as classes" in note and "--task regression" in note and "--exposure" in note


def test_an_explanation_follows_the_threshold(run, policies):
    policies.assign(claims=np.where(policies["claims"] > 1, "many", "few")).to_csv("classes.csv", index=False)
    run("fit classes.csv --target claims --id policy --ignore start -o m.nearkin")
    predicted = run("predict m.nearkin classes.csv --threshold 0.1 --probabilities").table
    explained = run("explain m.nearkin classes.csv --threshold 0.1 --effects").table
    assert explained["prediction"].equals(predicted["prediction"])
    assert ((predicted["prediction"] == "many") & (predicted["probability"] < 0.5)).any()
    assert_allclose(explained[["baseline", "age", "power", "years"]].sum(axis=1), predicted["probability_many"])


def test_the_steps_of_a_fit_reach_the_progress_line(policies):
    steps = []
    with terminal._following_steps(steps.append):
        nearkin.TableRegressor().fit(policies[["age"]][:20], policies["years"][:20])
    assert len(steps) > 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"fit policies.csv {FLAGS} --method knn -o m.nearkin", "needs --method auto"),
        (f"fit policies.csv {FLAGS} --rising age -o m.nearkin", "both --rising and --falling"),
        (f"fit policies.csv {FLAGS} --task classification -o m.nearkin", "takes no --exposure"),
        ("fit policies.csv --target claims --exposure policy -o m.nearkin", "row 2, column 'policy'"),
        ("evaluate policies.csv --target claims --show-rows", "Give --report"),
        ("explain policies.csv new.csv --target age --ignore policy,start --method knn --effects", "--method auto"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused(refused, line, message):
    assert message in refused(line)
    assert not Path("m.nearkin").exists()
