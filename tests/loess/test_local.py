"""What the LOESS estimators share: leave-one-out, changes to the rows, and model files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import nearkin
from nearkin import LoessClassifier, LoessRegressor


def sample(rows, features, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features)) * [1, 30, 0.01][:features]
    return X, np.sin(2 * X[:, 0]) + 0.3 * random.normal(size=rows), random.uniform(0.2, 3, rows)


def answers(model, X):
    return model.predict_proba(X) if isinstance(model, LoessClassifier) else model.predict(X)


def refitted_without(model, X, y, weights, rows):
    return [
        answers(clone(model).fit(*(np.delete(each, row, 0) for each in (X, y, weights))), X[[row]])[0] for row in rows
    ]


SETTINGS = [
    {},
    {"span": 0.5, "degree": 1},
    {"span": 1.5},
    {"n_neighbors": 9, "kernel": "uniform", "degree": 0},
    {"bandwidth": 0.8, "kernel": "gaussian", "degree": 1},
    {"bandwidth": 0.5, "degree": 0},
]


@pytest.mark.parametrize("estimator", [LoessRegressor, LoessClassifier])
@pytest.mark.parametrize(("rows", "features"), [(30, 1), (31, 3)])
def test_leave_one_out_equals_refitting(estimator, rows, features):
    X, y, weights = sample(rows, features)
    X[1], y = X[0], y if estimator is LoessRegressor else y > 0
    model = estimator().fit(X, y, weights)
    for changes, ours in zip(SETTINGS, model._leave_one_out(SETTINGS), strict=True):
        assert_allclose(ours, refitted_without(estimator(**changes), X, y, weights, range(rows)), atol=1e-7)


def test_the_search_picks_the_least_error():
    X, y, weights = sample(40, 2)
    search = nearkin.LeaveOneOutSearch(LoessRegressor(), {"span": [0.4, 0.9]}, scoring="neg_mean_squared_error")
    refits = [refitted_without(LoessRegressor(span), X, y, np.ones_like(weights), range(40)) for span in (0.4, 0.9)]
    assert search.fit(X, y).best_score_ == pytest.approx(-np.mean((refits - y) ** 2, axis=1).min())


def test_leave_one_out_follows_scales_that_hang_on_one_row():
    X, y, weights = sample(20, 3)
    X[:, 1], X[:, 2] = 5.0 * (np.arange(20) == 3), np.arange(20) % 7 == 0
    ours = next(LoessRegressor(degree=1).fit(X, y, weights)._leave_one_out([{}]))
    assert_allclose(ours, refitted_without(LoessRegressor(degree=1), X, y, weights, range(20)), atol=1e-9)


@pytest.mark.parametrize("features", [1, 2, 3])
@pytest.mark.parametrize("window", [{"span": 0.004}, {"bandwidth": 0.02, "kernel": "gaussian", "degree": 0}])
def test_leave_one_out_on_many_rows(features, window):
    X, y, weights = sample(6000, features)
    model, rows = LoessRegressor(**window).fit(X, y, weights), [0, 1, X[:, 0].argmax()]
    expected = refitted_without(model, X, y, weights, rows)
    assert_allclose(next(model._leave_one_out([{}]))[rows], expected, atol=1e-8)
    store = model._snapshot()
    few = model._predict_left_out(store, model._settings, model._left_out(store)[np.array(rows)])
    assert_allclose(few, expected, atol=1e-8)


def test_leave_one_out_leaves_robust_and_automatic_fits_to_refitting():
    X, y, _ = sample(30, 1)
    assert list(LoessRegressor(robust_iterations=1).fit(X, y)._leave_one_out([{}])) == [None]
    assert list(LoessRegressor().fit(X, y)._leave_one_out([{"span": "auto"}])) == [None]


@pytest.mark.parametrize("features", [1, 2])
def test_automatic_span_is_near_the_best_in_leave_one_out(features):
    X, y, _ = sample(250, features)
    model = LoessRegressor("auto").fit(X, y)
    spans = [model.span_, *np.geomspace(0.05, 2, 40)]
    errors = [np.mean((each - y) ** 2) for each in model._leave_one_out([{"span": span} for span in spans])]
    assert errors[0] < 1.01 * min(errors)
    assert_array_equal(model.predict(X), LoessRegressor(model.span_).fit(X, y).predict(X))
    assert model.span == "auto"


def test_automatic_span_with_robust_passes_ignores_outliers():
    X, y, _ = sample(400, 1)
    spoiled, grid = np.where(np.arange(400) % 20, y, 60), np.linspace(-1.5, 1.5, 30)[:, None]
    model = LoessRegressor("auto", robust_iterations=3).fit(X, spoiled)
    assert np.abs(model.predict(grid) - np.sin(2 * grid[:, 0])).mean() < 0.06


@pytest.mark.parametrize("rows", [1, 2, 3, 4])
def test_automatic_span_on_a_few_rows(rows):
    X = sample(rows, 2)[0]
    assert_allclose(LoessRegressor("auto").fit(X, np.full(rows, 3.0)).predict(X), 3)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (LoessRegressor(0.3, robust_iterations=2, normalize=False), 200),
        (LoessRegressor(n_neighbors=20, normalize=False), 5000),
        (LoessClassifier(0.3, normalize=False), 200),
        (LoessClassifier(n_neighbors=20, normalize=False), 5000),
    ],
)
def test_changes_equal_a_fresh_fit(model, rows):
    X, y, weights = sample(rows, 2)
    if isinstance(model, LoessClassifier):
        y = np.where(np.arange(rows) == rows - 1, "new", np.where(y > 0, "up", "down"))
    model, queries, kept = clone(model).fit(X[:-5], y[:-5], weights[:-5]), X[[0, 1, -1]], np.arange(2, rows)
    answers(model, queries)
    model.add(X[-5:], y[-5:], sample_weight=weights[-5:]).remove([0, 1])
    fresh = clone(model).fit(X[kept], y[kept], weights[kept])
    assert_allclose(answers(model, queries), answers(fresh, queries), atol=1e-9)
    assert_array_equal(model.explain(queries).to_frame()["id"], kept[fresh.explain(queries).to_frame()["id"]])
    if isinstance(model, LoessRegressor):
        assert_allclose(model.predict_interval(queries), fresh.predict_interval(queries))


def test_scales_and_span_stay_as_fitted_in_a_sliding_window():
    X, y, _ = sample(120, 2)
    model = LoessRegressor("auto", max_instances=60).fit(X[:80], y[:80])
    scale, span = model.scale_, model.span_
    model.partial_fit(X[80:], y[80:])
    assert_array_equal(model.ids_, np.arange(60, 120))
    fresh = LoessRegressor(span, normalize=False).fit(X[60:] / scale, y[60:])
    assert_allclose(model.predict(X), fresh.predict(X / scale), atol=1e-9)


@pytest.mark.parametrize(
    "model", [LoessRegressor("auto", robust_iterations=1), LoessRegressor(bandwidth=4.0), LoessClassifier("auto")]
)
def test_model_files(model, tmp_path):
    X, y, weights = sample(50, 2)
    model = clone(model).fit(X, y > 0, weights).remove([3])
    nearkin.save(model, tmp_path / "model.nearkin")
    loaded = nearkin.load(tmp_path / "model.nearkin")
    assert loaded.span_ == model.span_
    assert_array_equal(answers(loaded.add(X[:1], [True]), X), answers(model.add(X[:1], [True]), X))


@pytest.mark.parametrize(
    "damage",
    [{"divisor": np.ones(3)}, {"divisor": np.zeros(2)}, {"centre": np.full(2, np.nan)}, {"span": -1.0}, {"unit": 0}],
)
def test_damaged_state_is_refused(damage):
    state = LoessRegressor().fit(*sample(20, 2))._export()
    (state["settings"] if "span" in damage else state).update(damage)
    with pytest.raises(ValueError):
        LoessRegressor()._restore(state)


def test_a_huge_explanation_is_refused():
    X, y, _ = sample(20_000, 1)
    with pytest.raises(ValueError, match="Explain fewer queries"):
        LoessRegressor().fit(X, y).explain(X)


def test_statistics_of_weightless_rows_are_refused():
    model = LoessRegressor().fit(np.arange(9.0)[:, None], np.arange(9.0), np.eye(9)[0]).remove([0])
    assert np.isnan(model.predict([[3.0]])).all()
    with pytest.raises(ValueError, match="zero weight"):
        model.predict([[3.0]], return_std=True)
