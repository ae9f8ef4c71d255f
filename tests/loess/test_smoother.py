"""Every route to a local fit gives the same answer, also at sizes that the estimators' own tests do not reach."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import LoessRegressor
from nearkin._compiled.kernels import TRICUBE
from nearkin._compiled.loess.local_reach import Window
from nearkin.loess import model as loess
from nearkin.loess.local_polynomial import Want, as_stored, fit_lists
from nearkin.search.choice import build_index
from nearkin.search.metric import resolve_metric
from tests import loess_oracle


def sample(rows, features, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    return X, np.sin(2 * X[:, 0]) + 0.3 * random.normal(size=rows), random.uniform(0.2, 3, rows)


def smoother_of(X, y, weights=None, **settings):
    model = LoessRegressor(**settings).fit(X, y, weights)
    return model._model().smoother, model._snapshot().learned.apply


@pytest.mark.parametrize("kernel", ["tricube", "uniform", "epanechnikov", "triangular", "biweight"])
@pytest.mark.parametrize(
    ("degree", "window"), [(0, {"span": 1.3}), (1, {"bandwidth": 0.3}), (2, {"span": 0.2}), (3, {"span": 0.03})]
)
@pytest.mark.parametrize("decimals", [1, 12])
def test_sliding_sums_equal_direct_fits(kernel, degree, window, decimals):
    X, y, weights = sample(1000, 1)
    X, targets = X.round(decimals), np.column_stack([y, 1e6 + y, y**2, -y])
    smoother, scaled = smoother_of(X, targets, weights, degree=degree, kernel=kernel, **window)
    smoother = smoother.refitted(targets, np.clip(2 - np.abs(y), 0, 1))
    queries, want = scaled(np.vstack([X[:300], 3 * X[:50]])), Want.SPREAD | Want.GRADIENTS
    direct = smoother.evaluate(queries, want)
    slid = smoother.evaluate(np.tile(queries, (12, 1)), want).take(np.arange(len(queries)))
    assert not np.array_equal(direct.values, slid.values, equal_nan=True) or decimals == 1
    assert_allclose(slid.values, direct.values, rtol=1e-12, atol=1e-8)
    assert_allclose(slid.gradients, direct.gradients, atol=1e-6)
    assert_allclose(slid.spread, direct.spread, rtol=1e-6)


@pytest.mark.parametrize("features", [1, 2, 6])
@pytest.mark.parametrize(
    "window", [{"n_neighbors": 70}, {"span": 0.1, "kernel": "gaussian"}, {"bandwidth": 0.15, "kernel": "gaussian"}]
)
def test_cells_and_the_index_equal_the_oracle(features, window):
    X, y, weights = sample(5000, features)
    degree = 0 if "bandwidth" in window else 1
    model = LoessRegressor(degree=degree, **window).fit(X, y, weights)
    expected = loess_oracle.operators(X, X[:8], degree, weights, **window)[0] @ y
    many = model.predict(X[:1100])
    assert_allclose(many[:8], expected, atol=1e-10)
    assert_allclose(model.predict(X[:8]), expected, atol=1e-10)
    assert_allclose(np.concatenate([model.predict(part) for part in np.split(X[:1100], 22)]), many, atol=1e-10)
    assert_array_equal(model.set_params(n_jobs=1).predict(X[:1100]), many)


def test_masses_of_ties_give_group_means():
    random = np.random.default_rng(0)
    X, y = random.integers(3, size=(9000, 2)), random.normal(size=9000)
    means = (np.bincount(X @ [3, 1], y) / np.bincount(X @ [3, 1]))[X @ [3, 1]]
    model = LoessRegressor(n_neighbors=30).fit(X, y)
    assert_allclose(model.predict(X[:1500]), means[:1500], atol=1e-12)
    assert_allclose(model.predict(X[:3]), means[:3], atol=1e-12)


def test_fit_over_given_neighborhoods():
    X, y, weights = sample(200, 2)
    found = build_index(X, resolve_metric()).nearest(X[:9], 40)
    fit = fit_lists(as_stored(X, y, weights), X[:9], found, Window(TRICUBE, 25, 0.0, 1.0), 2, Want.INFLUENCE, None)
    expected = loess_oracle.operators(X, X[:9], 2, weights, normalize=False, n_neighbors=25)[0]
    assert_allclose(fit.values[:, 0], expected @ y)
    assert_allclose(fit.influence, expected[fit.query_of_entry, fit.rows])


@pytest.mark.parametrize(("features", "span"), [(1, 0.3), (1, 0.006), (2, 0.02)])
def test_estimated_degrees_of_freedom_are_close(monkeypatch, features, span):
    X, y, weights = sample(1200, features)
    exact = LoessRegressor(span).fit(X, y, weights).df_
    monkeypatch.setattr(loess, "DENSE_ROWS", 0)
    assert LoessRegressor(span).fit(X, y, weights).df_ == pytest.approx(exact, rel=0.001 if span > 0.1 else 0.01)


def test_intervals_need_no_square_matrix():
    X, y, _ = sample(20_000, 1)
    LoessRegressor(0.1).fit(X[:3500], y[:3500]).predict_interval(X)  # Compiling would be traced too.
    tracemalloc.start()
    model = LoessRegressor(0.1).fit(X, y)
    model.predict_interval(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    assert model.residual_scale_ == pytest.approx(0.3, rel=0.02)
    assert model.df_ == pytest.approx(20_000 - model.trace_hat_, rel=1e-3)
