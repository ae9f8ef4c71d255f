import pickle
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import TableClassifier, TableRegressor
from nearkin.tabular import explanation as table_explanation

FIXED = {"attribute_weights": "uniform", "metric": "euclidean"}
r = np.random.default_rng(0)
HOUSES = pd.DataFrame(
    {"area": r.uniform(50, 150, 300), "age": r.uniform(0, 40, 300), "door": r.uniform(size=300)},
    index=[f"lot{at}" for at in range(300)],
)
PRICES = 1000 * HOUSES["area"] - 500 * HOUSES["age"]
QUERY = pd.DataFrame({"area": [140.0], "age": [30.0], "door": [0.5]}, index=["ours"])


@pytest.fixture(scope="module")
def model():
    return TableRegressor(30, local_model="linear").fit(HOUSES, PRICES)


def test_comparables_are_adjusted_to_the_query(model):
    frame, (prediction,) = model.explain(QUERY).to_frame(), model.predict(QUERY)
    assert_allclose(frame["adjusted"], 125_000, rtol=2e-3)
    assert np.ptp(frame["target"]) > 10_000
    assert (frame["vote"] >= 0).all()
    assert_allclose([frame["vote"] @ frame["adjusted"], frame["weight"] @ frame["target"]], prediction, rtol=1e-12)
    assert_array_equal(frame["target"], PRICES[frame["index"]])
    assert_array_equal(frame["target"], PRICES.iloc[frame["id"]])


def test_effects_are_those_of_a_known_formula(model):
    effects = model.explain(QUERY).effects().iloc[0]
    usual = HOUSES.mean()
    assert effects.sum() == pytest.approx(model.predict(QUERY)[0], rel=1e-12)
    assert_allclose(effects[1:], [1000 * (140 - usual["area"]), -500 * (30 - usual["age"]), 0], atol=400)


def test_the_printed_form(model):
    explanation = model.explain(QUERY)
    lines, frame = repr(explanation).splitlines(), explanation.to_frame().nlargest(12, "vote")
    low, high = model.predict_interval(QUERY)[0]
    assert lines[0] == f"Query 0: prediction {explanation.predictions[0]:.0f}, 90% interval {low:.0f} to {high:.0f}"
    assert lines[1].split()[:5] == ["index", "vote", "target", "adjusted", "distance"]
    assert lines[2].split()[:3] == ["query", "ours", "140"]
    assert [line.split()[0] for line in lines[3:15]] == frame["index"].tolist()
    assert lines[15].strip() == f"Shown: 12 of 30 comparables, with {frame['vote'].sum():.0%} of the vote."
    assert re.search(r"moved the prediction: area \+\d+, age -\d+", lines[16])
    assert "Query ours" in explanation._repr_html_()


def test_an_explanation_outlives_changes(model):
    changing, query = pickle.loads(pickle.dumps(model)), QUERY.copy()
    explanation, expected = changing.explain(query), model.explain(QUERY).to_frame()
    changing.remove(expected["id"][:5]).add(QUERY, [0.0])
    query.iloc[0, 0] = 0.0
    pd.testing.assert_frame_equal(explanation.to_frame(), expected)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(explanation)).to_frame(), expected)
    assert changing.explain(QUERY).to_frame()["index"][0] == "ours"


def test_only_voters_are_printed():
    model = TableClassifier(3, weights="uniform", **FIXED).fit({"x": np.arange(200.0)}, np.arange(200) // 2)
    explanation = model.explain({"x": 50.2})
    assert "Shown: 3 of 3 comparables, with 100% of the vote." in repr(explanation)
    assert len(explanation.to_frame(voters_only=True)) == 3
    assert_allclose(explanation.to_frame().groupby("target")["weight"].sum(), model.predict_proba({"x": 50.2})[0])


def test_memory_stays_near_the_size_of_the_frame(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(1400, 100))
    model = TableRegressor(100, local_model="mean", **FIXED).fit(rows[:390], rows[:390, 0])
    explanation = model.explain(rows[400:])
    tracemalloc.start()
    size, peak = explanation.to_frame().memory_usage().sum(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * size
    monkeypatch.setattr(table_explanation, "MOST_CELLS", 10**7)
    with pytest.raises(ValueError, match=r"limit is 10,000,000.*cells=False"):
        explanation.to_frame()
    assert len(explanation.to_frame(cells=False)) == 100_000
