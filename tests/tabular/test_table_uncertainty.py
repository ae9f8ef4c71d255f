"""Intervals and sets on the kinds of query where an average coverage of 90% would hide a failure."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import CellWarning, TableClassifier, TableRegressor

pytestmark = pytest.mark.filterwarnings("ignore::nearkin.DriftWarning", "ignore::nearkin.StaleCalibrationWarning")


def covered(model, X, y, **options):
    if isinstance(model, TableClassifier):
        return np.array([label in labels for label, labels in zip(y, model.predict_set(X, **options), strict=True)])
    low, high = model.predict_interval(X, **options).T
    return np.asarray((low <= y) & (y <= high))


def normal_table(rows, columns="abc", seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.normal(size=(rows, len(columns))), columns=list(columns)), random


@pytest.fixture(scope="module")
def plane():
    X, random = normal_table(2600, "abcdefgh")
    y = (2 * X["a"] + X["b"] + 0.6 * X[list("cdefg")].sum(axis=1) + random.normal(0, 0.2, len(X))).to_numpy()
    return TableRegressor(trees=False).fit(X[:600], y[:600]), X[600:], y[600:]


@pytest.mark.parametrize("lacking", ["", "a", "ab", "abcdefgh"])
def test_intervals_allow_for_missing_cells(plane, lacking):
    model, X, y = plane
    assert 0.86 < covered(model, X.assign(**dict.fromkeys(lacking, np.nan)), y).mean() < 0.94


def test_intervals_allow_for_gaps_in_minor_columns(plane):
    model, X, y = plane
    minor = sorted("cdefg", key=model.attribute_weights_.get)[0]
    assert covered(model, X.assign(**{minor: np.nan}), y).mean() > 0.85


def test_an_interval_does_not_depend_on_its_batch(plane):
    model, X, _ = plane
    queries = X[:3].mask(np.eye(3, 8, dtype=bool) & [[True], [True], [False]])
    together = model.predict_interval(queries)
    assert_allclose(together, [model.predict_interval(queries[at : at + 1])[0] for at in range(3)], rtol=1e-6)
    assert np.ptp(together[0]) > np.ptp(together[1]) > 2 * np.ptp(together[2])
    assert_allclose(model.predict_quantiles(queries, [0.95, 0.05])[:, ::-1], together)


def test_sets_allow_for_missing_cells():
    X, random = normal_table(2000)
    y = 2 * X["a"] + X["b"] + random.normal(0, 0.2, len(X)) > 0
    model = TableClassifier(trees=False).fit(X[:600], y[:600])
    assert 0.85 < covered(model, X[600:].assign(a=np.nan), y[600:]).mean() < 0.95


def test_intervals_allow_for_an_unseen_level():
    X, random = normal_table(2500, "ab")
    shops = random.integers(30, size=len(X))
    y = (X["a"] + random.normal(0, 3, 30)[shops] + random.normal(0, 0.2, len(X))).to_numpy()
    model = TableRegressor(trees=False).fit(X[:500].assign(shop=[f"s{shop}" for shop in shops[:500]]), y[:500])
    with pytest.warns(CellWarning, match="no stored row has 'new'"):
        assert covered(model, X[500:].assign(shop="new"), y[500:]).mean() > 0.85


def test_a_noisy_group_gets_wider_intervals():
    X, random = normal_table(6000, "ab")
    is_noisy = random.random(len(X)) < 0.15
    X["site"] = np.where(is_noisy, "noisy", "quiet")
    y = (5 * X["a"] + random.normal(0, np.where(is_noisy, 10, 1))).to_numpy()
    hits = covered(TableRegressor(trees=False).fit(X[:1000], y[:1000]), X[1000:], y[1000:])
    assert hits[is_noisy[1000:]].mean() > 0.85
    assert 0.85 < hits[~is_noisy[1000:]].mean() < 0.94


def test_skewed_amounts_are_covered_in_every_tenth():
    X, random = normal_table(11_000)
    y = np.exp(12 + 0.5 * X["a"] + 0.3 * X["b"] + random.normal(0, 0.2, len(X))).to_numpy()
    model = TableRegressor(trees=False).fit(X[:1000], y[:1000])
    by_prediction = covered(model, X[1000:], y[1000:])[np.argsort(model.predict(X[1000:]))]
    assert by_prediction.reshape(10, -1).mean(axis=1).min() > 0.85


@pytest.mark.parametrize("target_scale", ["linear", "log"])
@pytest.mark.parametrize("kind", ["counts", "mostly zero"])
def test_nothing_is_negative_if_no_target_is(kind, target_scale):
    X, random = normal_table(800)
    y = random.poisson(np.exp(X["a"] - 1))
    if kind == "mostly zero":
        y = (y > 1) * random.lognormal(5, 1, len(X))
    model, queries = TableRegressor(target_scale=target_scale).fit(X[:300], y[:300]), 3 * X[300:]
    predictions, ends = model.predict(queries), model.predict_interval(queries)
    assert ((ends[:, 0] >= 0) & (ends[:, 0] <= predictions) & (predictions <= ends[:, 1])).all()
    assert model.predict_quantiles(queries, [0.01, 0.5]).min() >= 0
    frame = model.explain(queries[:50]).to_frame(cells=False)
    assert_allclose((frame["vote"] * frame["adjusted"]).groupby(frame["query"]).sum(), predictions[:50], atol=1e-9)
    assert covered(model, X[300:], y[300:]).mean() > 0.85


def test_later_dates_follow_the_trend():
    days, random = pd.date_range("2020-01-01", periods=1461), np.random.default_rng(0)
    passed = np.arange(len(days))
    wave = 1 + 0.3 * np.sin(2 * np.pi * passed / 365.25)
    y = random.poisson((100 + 0.15 * passed) * wave * np.where(days.day_of_week > 4, 0.7, 1))
    X = pd.DataFrame({"day": days})
    model = TableRegressor().fit(X[:1096], y[:1096])
    assert model.time_column_ == "day"
    assert model.predict(X[1096:]).mean() == pytest.approx(y[1096:].mean(), rel=0.03)
    assert covered(model, X[1096:], y[1096:]).mean() > 0.8


def test_a_backtest_widens_intervals_only_for_later_dates():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=400), "x": random.normal(size=400)})
    y = X["x"] + np.cumsum(random.normal(size=400))
    queries = pd.DataFrame({"day": pd.to_datetime(["2020-12-01", "2021-04-01"]), "x": 0.0})
    model = pickle.loads(pickle.dumps(TableRegressor().fit(X, y)))
    inside, later = np.ptp(model.predict_interval(queries), axis=1)
    assert later > 2 * inside
    assert TableRegressor(time_column=None, local_model="mean").fit(X, y).time_column_ is None
    with pytest.raises(ValueError, match="time_column must hold dates"):
        TableRegressor(time_column="x").fit(X, y)


def test_one_mistyped_target_spoils_nothing():
    X, random = normal_table(1000)
    y = (100 + 20 * X["a"] + 8 * X["b"] + random.normal(0, 4, len(X))).to_numpy()
    clean = TableRegressor().fit(X[:300], y[:300])
    with pytest.warns(CellWarning, match="row 7 has 9999"):
        model = TableRegressor().fit(X[:300], np.where(np.arange(300) == 7, 9999, y[:300]))
    for _ in ("with the row", "once it is removed"):
        errors = [np.median(np.abs(each.predict(X[300:]) - y[300:])) for each in (model, clean)]
        assert errors[0] == pytest.approx(errors[1], rel=0.1)
        widths = [np.ptp(each.predict_interval(X[300:]), axis=1) for each in (model, clean)]
        assert_allclose(*(np.quantile(each, [0.5, 0.99]) for each in widths), rtol=0.2)
        model.remove(model.ids_[model.ids_ == 7])


def test_calibration_follows_added_and_removed_rows():
    X, random = normal_table(3000)
    y = (5 * X["a"] + random.normal(0, np.where(np.arange(len(X)) < 400, 1, 3))).to_numpy()
    model = TableRegressor().fit(X[:400], y[:400])
    before = model.predict_interval(X[800:])
    assert covered(model, X[800:], y[800:]).mean() < 0.5
    model = pickle.loads(pickle.dumps(model.add(X[400:800], y[400:800])))
    assert 0.86 < covered(model, X[800:], y[800:]).mean() < 0.95
    assert_allclose(model.remove(range(400, 800)).predict_interval(X[800:]), before, rtol=1e-6)


def test_too_few_rows_give_unbounded_intervals():
    model = TableRegressor().fit({"x": np.arange(5.0)}, [-1.0, 3, 2, 5, 4])
    assert_array_equal(model.predict_interval({"x": [2.5]}), [[-np.inf, np.inf]])
    assert np.isfinite(model.predict_interval({"x": [2.5]}, level=0.5)).all()
