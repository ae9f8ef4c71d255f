"""What the table models learn: scales, exposure, monotone columns, trends, wild targets and columns of weight 0."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import mean_poisson_deviance

import nearkin
from nearkin import TableClassifier, TableRegressor


def houses(rows, seed):
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"area": random.lognormal(4.5, 0.4, rows), "age": random.uniform(0, 80, rows)})
    X["rooms"] = X["area"] / 25 + random.normal(0, 0.5, rows)
    X["town"] = random.choice(list("abcd"), rows)
    mean = 2000 * X["area"] * np.exp(-X["age"] / 100) * X["town"].map({"a": 1, "b": 1.5, "c": 0.7, "d": 1})
    return X, (mean * random.lognormal(0, 0.15, rows)).to_numpy()


def assert_explained(model, queries, **arguments):
    frame, predictions = model.explain(queries, **arguments).to_frame(), model.predict(queries, **arguments)
    assert (frame["vote"] >= 0).all()
    assert_allclose(frame.groupby("query")["vote"].sum(), 1)
    for products in (frame["vote"] * frame["adjusted"], frame["weight"] * frame["target"]):
        assert_allclose(products.groupby(frame["query"]).sum(), predictions, rtol=1e-9, atol=1e-9)
    return frame


def test_prices_are_adjusted_by_ratios_and_sums_by_differences():
    (X, prices), (new, _) = houses(200, 0), houses(20, 1)
    model = TableRegressor().fit(X, prices)
    assert model.target_scale_ == "log"
    assert (assert_explained(model, new)["weight"] >= 0).all()
    sums = 50 + X["area"] + X["age"] + np.random.default_rng(0).normal(0, 5, len(X))
    assert TableRegressor().fit(X, sums).target_scale_ == "linear"


@pytest.mark.parametrize("local_model", ["mean", "auto"])
def test_predictions_are_in_proportion_to_exposure(local_model):
    random = np.random.default_rng(0)
    X, years = pd.DataFrame({"age": random.uniform(0, 1, 400)}), random.uniform(0.05, 4, 400)
    model = TableRegressor(local_model=local_model).fit(X, random.poisson(years * np.exp(2 * X["age"])), exposure=years)
    new = pd.DataFrame({"age": [0.2, 0.5, 0.8]})
    assert_allclose(model.predict(new), np.exp(2 * new["age"]), rtol=0.2)
    assert_allclose(model.predict(new, exposure=[0.5, 2, 10]), model.predict(new) * [0.5, 2, 10], rtol=1e-12)
    assert_explained(model, new, exposure=[0.5, 2, 10])


@pytest.mark.parametrize("scale", ["linear", "log"])
def test_no_prediction_is_negative_if_no_target_is(scale):
    random = np.random.default_rng(0)
    X, queries = random.normal(size=(150, 2)), 2 * random.normal(size=(200, 2))
    model = TableRegressor(10, target_scale=scale).fit(X, np.maximum(X[:, 0] + X[:, 1] - 0.5, 0))
    assert model.predict(queries).min() == 0
    assert_explained(model, queries)


def test_several_outputs_share_one_set_of_weights():
    random = np.random.default_rng(0)
    X = random.normal(size=(120, 3))
    model = TableRegressor().fit(X[:100], np.column_stack([X[:, 0] * X[:, 1], 1e6 * X.sum(axis=1)])[:100])
    frame = model.explain(X[100:]).to_frame()
    products = frame.filter(like="target").mul(frame["weight"], axis=0)
    assert_allclose(products.groupby(frame["query"]).sum(), model.predict(X[100:]), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("kind", ["linear", "log", "classes", "no trees"])
def test_constraints_hold_for_any_query(kind):
    X, prices = houses(150, 0)
    prices = prices * (1 + 0.3 * np.sin(X["area"] / 8))  # The rows themselves break the constraint.
    settings = {"monotonic_cst": {"area": 1, "age": -1}, "trees": kind != "no trees"}
    if kind == "classes":
        classifier = TableClassifier(**settings).fit(X, np.where(prices > np.median(prices), "dear", "cheap"))
        answer = lambda table: classifier.predict_proba(table)[:, 1]  # noqa: E731
    else:
        answer = TableRegressor(target_scale="log" if kind == "log" else "linear", **settings).fit(X, prices).predict
    queries = houses(12, 1)[0]
    queries.loc[::2, "rooms"] = np.nan  # These would be filled in from the area.
    steps = np.concatenate([[-1e6], np.linspace(0, 300, 38), [1e9]])
    for name, sign in settings["monotonic_cst"].items():
        table = queries.loc[queries.index.repeat(len(steps))].assign(**{name: np.tile(steps, len(queries))})
        with warnings.catch_warnings(action="ignore", category=nearkin.DriftWarning):
            rises = sign * np.diff(answer(table).reshape(len(queries), -1))
        assert rises.min() >= 0
        assert rises.sum(axis=1).mean() > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_column_of_weight_zero_changes_no_output(seed):
    """Its cells differ between two fits, and between two batches of queries that lack other cells at random."""
    random = np.random.default_rng(seed)
    sex = random.integers(2, size=160)
    X = pd.DataFrame({"income": 2.0 * sex + random.normal(size=160), "debt": random.normal(size=160)})
    X["job"] = random.choice(list("abcde"), 160)
    y = X["income"] - X["debt"] + random.normal(size=160)
    X = X.mask(random.random(X.shape) < 0.2)
    versions = [
        (sex, random.permutation(sex)),
        (np.where(sex, "f", "m"), random.choice(["f", "m", "x", None], 160)),
        (sex + random.normal(size=160), np.where(sex, np.nan, 1e6 * random.normal(size=160))),
    ][seed]
    outputs = []
    for cells in versions:
        table, settings = X.assign(sex=cells), {"attribute_weights": {"sex": 0, "*": "auto"}}
        regressor = TableRegressor(**settings).fit(table[:120], y[:120])
        classifier = TableClassifier(**settings).fit(table[:120], y[:120] > 1)
        queries = table[120:]
        frame = regressor.explain(queries[:3]).to_frame().drop(columns="sex")
        numbers = [regressor.predict_interval(queries), regressor.familiarity(queries), *regressor.kneighbors(queries)]
        numbers += [regressor.predict(queries), classifier.predict_proba(queries)]
        outputs.append((np.column_stack(numbers), frame, classifier.predict_set(queries)))
    assert_array_equal(outputs[0][0], outputs[1][0])
    pd.testing.assert_frame_equal(outputs[0][1], outputs[1][1], check_exact=True)
    assert outputs[0][2] == outputs[1][2]


def test_a_recent_shift_carries_over_to_later_dates():
    days = pd.date_range("2020-01-01", periods=460, freq="2D")
    level = 10 * np.sin(2 * np.pi * days.day_of_year / 365.25) + np.where(np.arange(460) >= 400, 20, 0)
    X, y = pd.DataFrame({"day": days}), level + np.random.default_rng(0).normal(0, 1, 460)
    assert_allclose(TableRegressor().fit(X[:450], y[:450]).predict(X[450:]), level[450:], atol=5)


def test_a_long_tail_is_not_wild():
    random = np.random.default_rng(0)
    with warnings.catch_warnings(action="error"):
        TableRegressor(local_model="mean").fit(random.normal(size=(2000, 1)), random.lognormal(0, 1.5, 2000))


def test_added_rows_that_contradict_the_guess_overrule_it():
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 2))
    model = TableClassifier().fit(X, X[:, 0] + random.normal(0, 0.7, 200) > 0)
    assert model.predict([[1.0, 0.0]])[0]
    with pytest.warns(nearkin.StaleCalibrationWarning):
        model.add(random.normal([1, 0], 0.1, (150, 2)), [False] * 150)
        assert model.predict_proba([[1.0, 0.0]])[0, 0] > 0.5


def test_a_removed_row_takes_its_pair_of_levels_with_it(tmp_path):
    random = np.random.default_rng(0)
    shops, items = random.integers(40, size=(2, 300))
    X = pd.DataFrame({"shop": [f"s{at}" for at in shops], "item": [f"i{at}" for at in items]})
    model = TableRegressor().fit(X, shops % 3 + items % 2 + random.normal(size=300))
    alone = np.flatnonzero(~X.duplicated(keep=False))[:5]
    smaller = copy.copy(model).remove(alone)
    before, after = (each._export()["predictor"]["first_guess"]["inputs"]["keys"] for each in (model, smaller))
    assert len(before) - len(after) == len(alone)
    nearkin.save(smaller, tmp_path / "model.nearkin")
    expected = smaller.predict(X)
    assert_allclose(nearkin.load(tmp_path / "model.nearkin").predict(X), expected, rtol=1e-9)
    assert_allclose(model.predict(X, among=smaller.ids_), expected, rtol=1e-9)


def test_rare_claims_are_priced_nearly_as_their_true_rates_would():
    random = np.random.default_rng(0)
    X, years = pd.DataFrame(random.normal(size=(5000, 2))), random.uniform(0.1, 1, 5000)
    expected = 0.08 * np.exp(0.4 * X[0]) * years
    claims = random.poisson(expected)
    model = TableRegressor(trees=False).fit(X[:2000], claims[:2000], exposure=years[:2000])
    predictions = model.predict(X[2000:], exposure=years[2000:])
    ours, best = (mean_poisson_deviance(claims[2000:], each) for each in (predictions, expected[2000:]))
    assert ours < 1.02 * best


def test_a_file_has_no_statistic_or_centre_of_a_removed_row():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(80, 2)), columns=["size", "age"])
    X["shop"] = [*random.choice(list("abcd"), 79), "only"]
    model = TableRegressor().fit(X, X["size"] * X["age"] + (X["shop"] == "a"))
    before, after = (each._export()["predictor"]["first_guess"] for each in (model, copy.copy(model).remove([79])))
    assert len(after["inputs"]["keys"]) == len(before["inputs"]["keys"]) - 1

    predictor = model._store.learned.predictor
    features = predictor.encoding.features(model._table_lookup(X).table)
    inputs = predictor.first_guess.inputs
    for statistics, fold in zip(inputs.statistics, predictor.first_guess.models, strict=True):
        values, (network,) = inputs.without_statistics(features), fold.terms
        inputs.fill(values, statistics[inputs.places(features)])
        points = values[:, network.chosen] @ network.projection
        assert np.linalg.norm(points[:, :, None] - network.centres, axis=1).min() > 1e-4


def test_the_gap_between_two_columns_that_nearly_agree_is_seen():
    random = np.random.default_rng(0)
    size, gap = random.normal(size=500), random.normal(size=500)
    X = np.column_stack([size, size + 0.02 * gap, random.normal(size=(500, 3))])
    assert TableClassifier().fit(X[:200], gap[:200] > 0).score(X[200:], gap[200:] > 0) > 0.9


def test_progress_is_shown_only_when_asked(capsys):
    X, prices = houses(40, 0)
    TableRegressor().fit(X, prices)
    assert capsys.readouterr() == ("", "")
    TableRegressor(verbose=True).fit(X, prices)
    assert "6 of 6 folds" in capsys.readouterr().err
