"""Which rows may answer a table model, and how much each counts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from nearkin import TableClassifier, TableRegressor
from tests.data.mixed import mixed_table

X, NUMBERS, LABELS = mixed_table(200)
NEW = mixed_table(12, seed=1)[0].assign(colour=["red", "green", "blue"] * 4, shop="shop1")
FIXED = {"attribute_weights": "uniform", "metric": "euclidean"}


@pytest.fixture(scope="module")
def regressor():
    return TableRegressor(8, id_column="ticket", local_model="linear", **FIXED).fit(X, NUMBERS)


@pytest.fixture(scope="module")
def classifier():
    return TableClassifier(8, id_column="ticket", **FIXED).fit(X, LABELS)


@pytest.mark.parametrize(
    ("where", "passes"),
    [
        ({"colour": "red"}, X["colour"] == "red"),
        ({"weight": (100, 500), "urgent": False}, X["weight"].between(100, 500) & ~X["urgent"]),
        ({"grade": ("mid", None), "sent": ("2021-01-01", None)}, (X["grade"] >= "mid") & (X["sent"] >= "2021-01-01")),
        ({"ticket": ["T0-3", "T0-4"]}, X.index.isin([3, 4])),
        (lambda row: row["noise"] > 1, X["noise"] > 1),
    ],
)
def test_where_equals_a_model_without_the_other_rows(regressor, where, passes):
    passes = np.asarray(passes)
    with pytest.warns(UserWarning, match="stale"):
        smaller = pickle.loads(pickle.dumps(regressor)).remove(X["ticket"][~passes])
    # Levels that go with the removed rows would become unseen.
    queries = X[passes][:5].assign(size=0.3)
    assert_allclose(regressor.predict(queries, where=where), smaller.predict(queries), rtol=1e-9)
    assert_array_equal(regressor.predict(NEW, where=where), regressor.predict(NEW, among=passes))
    assert set(regressor.kneighbors(NEW, where=where, return_ids=True)[1].ravel()) <= set(X["ticket"][passes])


def test_same_is_a_where_for_each_query(regressor, classifier):
    for answer in (regressor.predict, classifier.predict_proba):
        together = answer(NEW, same=["colour", "urgent"], where={"weight": (50, None)})
        for at, row in NEW.iterrows():
            where = {"colour": row["colour"], "urgent": row["urgent"], "weight": (50, None)}
            assert_allclose(together[at], answer(NEW[at : at + 1], where=where)[0], rtol=1e-12)
    frame = regressor.explain(NEW, same="colour").to_frame()
    assert_array_equal(frame["colour"], NEW["colour"].to_numpy()[frame["query"]])


def test_kneighbors_lists_the_explained_rows(regressor):
    frame, (distances, rows) = regressor.explain(NEW).to_frame(), regressor.kneighbors(NEW)
    assert_array_equal(regressor.ids_[rows].ravel(), frame["id"])
    assert_array_equal(distances.ravel(), frame["distance"])
    with pytest.raises(ValueError, match="n_neighbors = 8, but among allows only 2"):
        regressor.kneighbors(NEW, among=["T0-1", "T0-2"])


@pytest.mark.filterwarnings("ignore:Column 'colour'")
def test_a_query_without_rows_keeps_its_place(regressor, classifier):
    queries = NEW[:3].assign(colour=["red", "mauve", "blue"])

    def answered(method, **more):
        with pytest.warns(UserWarning, match="for 1 of 3 queries.*query 1"):
            return method(queries, same=["colour"], **more)

    for method in (
        regressor.predict,
        regressor.predict_interval,
        regressor.predict_quantiles,
        classifier.predict_proba,
    ):
        assert np.isnan(answered(method)).reshape(3, -1).all(axis=1).tolist() == [False, True, False]
    assert [label is None for label in answered(classifier.predict)] == [False, True, False]
    assert answered(classifier.predict_set, allow_empty=False)[1] == []
    assert answered(regressor.familiarity)[1] == 0
    assert answered(regressor.kneighbors, return_distance=False)[1].tolist() == [-1] * 8
    for explanation in (answered(regressor.explain), answered(classifier.explain)):
        assert set(explanation.to_frame()["query"]) == {0, 2}
        assert "Query 1: no prediction" in repr(explanation)
    with pytest.warns(UserWarning, match="3 of 3 queries"):
        assert regressor.explain(queries, where={"weight": -1}).to_frame().empty


def test_a_class_without_allowed_rows_has_no_probability(classifier):
    allowed = LABELS != "large"
    probabilities, frame = classifier.predict_proba(NEW, allowed), classifier.explain(NEW, allowed).to_frame()
    assert (probabilities[:, 0] == 0).all()
    assert_allclose(frame.pivot_table("weight", "query", "target", "sum"), probabilities[:, 1:], atol=1e-12)


def test_a_row_alone_in_its_pool_is_not_its_own_comparable():
    model = TableRegressor(2, **FIXED).fit({"x": [0.0, 1, 2, 3], "side": ["a", "a", "a", "b"]}, [1.0, 2, 3, 4])
    with pytest.warns(UserWarning, match="query 3"):
        assert np.isnan(model.predict(None, same="side")).tolist() == [False, False, False, True]


def test_intervals_are_calibrated_under_the_conditions():
    r = np.random.default_rng(0)
    table = pd.DataFrame({"x": r.uniform(size=2600), "street": [f"s{at}" for at in r.integers(150, size=2600)]})
    y = 10 * table["x"] + r.normal(0, 0.1, 2600)
    model = TableRegressor(attribute_weights={"street": 0}, local_model="mean").fit(table[:1000], y[:1000])
    low, high = model.predict_interval(table[1000:], same="street").T
    assert np.mean((low <= y[1000:]) & (y[1000:] <= high)) == pytest.approx(0.9, abs=0.03)


def test_row_weights_scale_the_votes():
    r = np.random.default_rng(0)
    rows, y, weights = r.uniform(size=(40, 2)), r.normal(size=40), r.uniform(0.1, 5, 40)
    model = TableRegressor(4, weights="uniform", local_model="mean", **FIXED).fit(rows[:30], y[:30], weights[:30])
    found = model.add(rows[30:35], y[30:35], sample_weight=weights[30:35]).kneighbors(rows[35:], return_distance=False)
    assert_allclose(model.predict(rows[35:]), np.average(y[found], axis=1, weights=weights[found]))


def test_rows_of_no_weight_have_no_say():
    weights, fit = np.arange(60) % 3 > 0, TableRegressor(local_model="mean").fit
    table = X[["size", "noise", "colour"]][:60]
    expected = fit(table[weights], NUMBERS[:60][weights]).predict(NEW)
    model = fit(table, np.where(weights, NUMBERS[:60], 1e6), weights).add(NEW[:2], [1e6, 1e6], sample_weight=[0, 0])
    assert_array_equal(model.predict(NEW), expected)
    assert_array_equal(model.ids_, np.flatnonzero(weights))


def test_class_weights_scale_the_odds(classifier):
    weighted = TableClassifier(8, id_column="ticket", class_weight={"large": 5}, **FIXED).fit(X, LABELS)
    odds = classifier.predict_proba(NEW) * [5, 1, 1]
    for model in (weighted, pickle.loads(pickle.dumps(weighted))):
        assert_allclose(model.predict_proba(NEW), odds / odds.sum(axis=1, keepdims=True))
    frame = weighted.explain(NEW).to_frame()
    assert_allclose(frame.pivot_table("weight", "query", "target", "sum"), weighted.predict_proba(NEW), atol=1e-12)
    with pytest.raises(ValueError, match="not among the classes"):
        TableClassifier(class_weight={"huge": 5}).fit(X, LABELS)


@pytest.mark.parametrize("jitter", [0.0, 1e-3])
def test_copies_and_groups_do_not_vouch_for_each_other(jitter):
    r = np.random.default_rng(0)
    x = r.uniform(size=3300)
    y, twice = x + r.normal(0, 0.3, 3300), np.arange(300).repeat(2)
    table = {"x": x[twice] + jitter * r.normal(size=600) / 300}
    model = TableRegressor().fit(table, y[twice], groups=twice if jitter else None)
    low, high = model.predict_interval({"x": x[300:]}).T
    assert np.mean((low <= y[300:]) & (y[300:] <= high)) == pytest.approx(0.9, abs=0.03)
    assert model.n_neighbors_ > 10
    assert (twice[model.kneighbors(None, 1)[1][:, 0]] != twice).all() == bool(jitter)


@pytest.mark.parametrize("groups", [2, 3, 7])
def test_a_few_groups_suffice(groups):
    model = TableRegressor(local_model="mean").fit(X[["size", "noise"]], NUMBERS, groups=np.arange(200) % groups)
    assert model.attribute_weights_["size"] > model.attribute_weights_["noise"]


def test_a_rare_class_is_covered_on_request():
    r = np.random.default_rng(0)
    x = r.normal(size=8000)
    y = r.logistic(size=8000) < x - 3
    model = TableClassifier(100, **FIXED).fit({"x": x[:4000]}, y[:4000])
    rare = {"x": x[4000:][y[4000:]]}
    assert np.mean([True in each for each in model.predict_set(rare)]) < 0.3
    assert np.mean([True in each for each in model.predict_set(rare, per_class=True)]) == pytest.approx(0.9, abs=0.05)


def test_quantiles_follow_skewed_noise():
    r = np.random.default_rng(0)
    x, levels = r.uniform(size=5000), [0.1, 0.5, 0.9]
    y = 5 * x + r.lognormal(0, 0.8, 5000)
    model = TableRegressor(100, local_model="mean", **FIXED).fit({"x": x[:2000]}, y[:2000])
    quantiles = model.predict_quantiles({"x": x[2000:]}, levels)
    assert_allclose((y[2000:, None] < quantiles).mean(axis=0), levels, atol=0.025)
    assert_allclose((quantiles - 5 * x[2000:, None]).mean(axis=0), np.exp(0.8 * norm.ppf(levels)), rtol=0.12)
    assert (np.diff(quantiles) > 0).all()
    with pytest.raises(ValueError, match="strictly between"):
        model.predict_quantiles({"x": 0.5}, [50])


def test_several_targets_in_unlike_units():
    r = np.random.default_rng(0)
    rows = r.uniform(size=(300, 4))
    y = (np.column_stack([np.sin(4 * rows[:, 0]), rows[:, 1] ** 2]) + r.normal(0, 0.02, (300, 2))) * [1e-3, 1e6]
    model = pickle.loads(pickle.dumps(TableRegressor().fit(rows[:200], y[:200]).add(rows[200:210], y[200:210])))
    predictions, frame = model.predict(rows[210:]), model.explain(rows[210:]).to_frame()
    assert (np.std(predictions - y[210:], axis=0) < 0.25 * y.std(axis=0)).all()
    for at in range(2):
        for products in (frame["weight"] * frame[f"target_{at}"], frame["vote"] * frame[f"adjusted_{at}"]):
            assert_allclose(products.groupby(frame["query"]).sum(), predictions[:, at], rtol=1e-9)
    assert model.predict_interval(rows[:5]).shape == (5, 2, 2)
    assert model.predict_quantiles(rows[:5], [0.1, 0.5, 0.9]).shape == (5, 2, 3)
    assert "output 1: x1" in repr(model.explain([[0.5, 0.95, 0.5, 0.5]]))


@pytest.mark.parametrize("given", [0, 0.5])
def test_some_weights_are_given_and_the_rest_learned(given):
    rows = np.random.default_rng(0).uniform(size=(200, 4))
    model = TableRegressor(attribute_weights={3: given, "*": "auto"}, local_model="mean").fit(
        rows, np.sin(6 * rows[:, 0])
    )
    weights = model.attribute_weights_
    assert weights["x3"] == pytest.approx(given)
    assert weights["x0"] > 3 * max(weights["x1"], weights["x2"])
