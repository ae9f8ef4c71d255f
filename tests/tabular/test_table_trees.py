"""Table models with enough rows for their first guess to have boosted trees."""

import copy
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import nearkin
from nearkin import TableClassifier, TableRegressor
from nearkin.tabular.first_guess import MULTIQUADRIC_FLOOR, Network
from nearkin.tabular.learners import read_trees


def stepped(rows, seed):
    """Thresholds, an interaction, and categories of few and of many levels."""
    r, shops = np.random.default_rng(seed), np.random.default_rng(0).normal(size=40)
    X = pd.DataFrame(r.normal(size=(rows, 4)), columns=["a", "b", "c", "noise"])
    kind, shop = r.integers(5, size=rows), r.integers(40, size=rows)
    y = 3 * (X.a > 0.5) + 2 * ((kind == 1) & (X.b < 0)) + 2 * (X.c.abs() < 0.5) + shops[shop] + r.normal(0, 0.3, rows)
    return X.assign(kind=[f"k{at}" for at in kind], shop=[f"s{at}" for at in shop]), y.to_numpy()


X, Y = stepped(800, 1)
NEW, NEW_Y = stepped(1500, 2)


@pytest.fixture(scope="module")
def regressor():
    return TableRegressor().fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    return TableClassifier().fit(X, np.digitize(Y, [0.5, 2.5]))


@pytest.mark.parametrize("outputs", [1, 3])
def test_arrays_score_as_lightgbm_does(outputs):
    inputs = np.random.default_rng(0).normal(size=(600, 3)).round(2).astype(np.float32)
    y = (inputs[:, 0] > 0) + (inputs[:, 2] > 0.5) * 1
    settings = {"verbosity": -1, "num_threads": 1, "use_missing": False}
    settings |= {"objective": "multiclass", "num_class": 3} if outputs > 1 else {}
    booster = lightgbm.train(settings, lightgbm.Dataset(inputs[:400], y[:400]), 8)
    scores = np.zeros((600, outputs))
    for rows in (slice(5), slice(5, None)):  # A few rows take another way through the trees than many do.
        read_trees(booster).add_scores(inputs[rows], scores[rows])
    assert_allclose(scores, booster.predict(inputs, raw_score=True, num_threads=1).reshape(600, -1), atol=1e-6)


def test_a_network_scores_as_its_formula_says():
    r = np.random.default_rng(0)
    inputs, chosen = r.normal(size=(9, 6)).astype(np.float32), [0, 2, 5]
    network = Network.of(chosen, *(r.normal(size=shape) for shape in [(3, 8), (8, 21), (2, 21), (2, 3)]))
    units = np.sqrt(cdist(inputs[:, chosen] @ network.projection, network.centres.T) ** 2 + MULTIQUADRIC_FLOOR)
    scores = np.zeros((9, 2))
    network.add_scores(inputs, scores)
    assert_allclose(scores, units @ network.coefficients.T + inputs[:, chosen] @ network.slopes.T, atol=1e-4)


def test_trees_find_the_steps_that_a_network_blurs(regressor):
    errors = [np.std(model.predict(NEW) - NEW_Y) for model in (regressor, TableRegressor(trees=False).fit(X, Y))]
    assert errors[0] < 0.7 * errors[1]
    weights = regressor.attribute_weights_
    assert weights["noise"] < 0.2 < min(weights["a"], weights["c"], weights["shop"])


def test_answers_are_still_sums_of_stored_rows(regressor, classifier):
    frame = regressor.explain(NEW[:20]).to_frame()
    assert_array_equal(frame.target, Y[frame["id"]])
    for products in (frame.weight * frame.target, frame.vote * frame.adjusted):
        assert_allclose(products.groupby(frame["query"]).sum(), regressor.predict(NEW[:20]), atol=1e-9, rtol=0)
    assert_allclose(frame.filter(like="share_").sum(axis=1), 1)
    assert (frame.share_kind[frame.kind == NEW.kind.to_numpy()[frame["query"]]] == 0).all()
    sums = classifier.explain(NEW[:20]).to_frame().pivot_table("weight", "query", "target", "sum")
    assert_allclose(sums, classifier.predict_proba(NEW[:20]), atol=1e-9, rtol=0)


def test_a_stored_row_is_its_own_nearest(regressor):
    distances, rows = regressor.kneighbors(X[:50], 1)
    assert_array_equal(rows[:, 0], np.arange(50))
    assert not distances.any()


def test_coverage(regressor, classifier):
    low, high = regressor.predict_interval(NEW).T
    sets = zip(np.digitize(NEW_Y, [0.5, 2.5]), classifier.predict_set(NEW), strict=True)
    assert np.mean((low <= NEW_Y) & (high >= NEW_Y)) == pytest.approx(0.9, abs=0.03)
    assert np.mean([label in each for label, each in sets]) == pytest.approx(0.9, abs=0.03)


def test_changes_act_at_once_and_survive_saving(regressor, tmp_path):
    model, before = copy.copy(regressor), regressor.predict(NEW[:30])
    assert model.add(NEW[:1], [1000.0]).predict(NEW[:1]) > before[0] + 1
    assert_allclose(model.remove([800]).predict(NEW[:30]), before, rtol=1e-12)
    gone = model.kneighbors(NEW[:1], 5, return_distance=False)[0]
    assert not set(model.remove(gone).explain(NEW[:1]).to_frame()["id"]) & set(gone)
    nearkin.save(model, tmp_path / "model.nearkin")
    loaded, queries = nearkin.load(tmp_path / "model.nearkin"), pd.concat([NEW[:30], X.iloc[gone]])
    assert_array_equal(loaded.predict_interval(queries), model.predict_interval(queries))
    assert_allclose(model.add(X.iloc[gone], Y[gone]).predict(NEW[:30]), before, rtol=1e-9)


def test_one_record_is_answered_as_in_a_batch(regressor):
    assert_allclose(
        [regressor.predict(row)[0] for row in NEW[:5].to_dict("records")], regressor.predict(NEW[:5]), 1e-12
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_trees_never_score_a_row_by_its_twin(grouped):
    r = np.random.default_rng(0)
    rows, y, twice = r.normal(size=(2550, 3)), r.normal(size=2550), np.arange(550).repeat(2)
    table = rows[twice] + grouped * r.normal(0, 1e-4, (1100, 3))
    model = TableRegressor().fit(table, y[twice], groups=twice if grouped else None)
    low, high = model.predict_interval(rows[550:]).T
    assert np.mean((low <= y[550:]) & (y[550:] <= high)) == pytest.approx(0.9, abs=0.03)
    assert model.score(rows[550:], y[550:]) > -0.05
    assert not model.notes_


def test_near_copies_without_groups_get_a_note():
    r = np.random.default_rng(0)
    table = r.normal(size=(60, 4)).repeat(3, axis=0) + r.normal(0, 1e-3, (180, 4))
    model = TableClassifier(attribute_weights="uniform").fit(table, r.integers(2, size=60).repeat(3))
    assert ["repeat another row" in note for note in model.refit().notes_] == [True]


def test_small_tables_and_saved_models_need_no_lightgbm(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert TableRegressor(local_model="mean").fit(X[["a"]][:499], Y[:499]).n_samples_fit_ == 499
    assert_array_equal(copy.deepcopy(regressor).predict(NEW[:5]), regressor.predict(NEW[:5]))


@pytest.mark.parametrize(
    ("term", "name", "value"),
    [(0, "children", 10**6), (0, "splits", 999), (0, "roots", 10**7), (0, "outputs", 3), (-1, "chosen", 999)],
)
def test_a_damaged_guess_is_refused(classifier, term, name, value):
    state = copy.deepcopy(classifier._export())
    state["predictor"]["first_guess"]["models"][0]["terms"][term][name][0] = value
    with pytest.raises(ValueError, match="not match the columns"):
        TableClassifier()._restore(state)


def test_many_categories_keep_the_search_narrow():
    codes = np.random.default_rng(0).integers(20, size=(400, 20))
    table, y = pd.DataFrame(codes).map("k{}".format), (codes[:, 19] % 2) * 1.0
    with pytest.warns(nearkin.LeakWarning):
        model = TableRegressor(local_model="mean").fit(table[:300], y[:300])
    assert model._store.width <= 300
    assert model.score(table[300:], y[300:]) > 0.95
    assert_allclose(model.explain(table[300:302]).to_frame().filter(like="share_").sum(axis=1), 1)


def test_vectors_beside_other_columns():
    r = np.random.default_rng(0)
    vectors, size = r.normal(size=(700, 40)), r.normal(size=700)
    y = (size > 0) + 5 * vectors[:, 0] / np.linalg.norm(vectors, axis=1)
    table = pd.DataFrame({"size": size, "embedding": list(vectors * r.lognormal(size=(700, 1)))})
    model = TableRegressor().fit(table[:600], y[:600])
    assert copy.deepcopy(model).score(table[600:], y[600:]) > 0.9
    assert "embedding" in repr(model.explain(table[600:601]))
