import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import LoessRegressor

SHAPES = {
    "wave": lambda random, rows: (x := random.uniform(size=(rows, 1)), np.sin(25 * x[:, 0])),
    "step with long tails": lambda random, rows: (x := random.standard_t(2, (rows, 1)), np.sign(x[:, 0])),
    "clusters": lambda random, rows: (
        x := random.normal(size=(rows, 1)) + 40 * random.integers(2, size=(rows, 1)),
        np.cos(x[:, 0]),
    ),
    "saddle": lambda random, rows: (x := random.uniform(size=(rows, 2)), x[:, 0] ** 2 - x[:, 1] ** 2),
}


def both(shape, rows=12_000, **settings):
    random = np.random.default_rng(0)
    X, y = SHAPES[shape](random, rows)
    y = y + 0.2 * random.normal(size=rows)
    return X, y, *(LoessRegressor(surface=surface, **settings).fit(X, y) for surface in ("direct", "interpolate"))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tolerance", [1e-2, 1e-3])
def test_values_are_within_the_tolerance(shape, tolerance):
    X, y, exact, quick = both(shape, span=0.1, tolerance=tolerance)
    queries = np.vstack([X[:3000], 1.5 * X[:300]])
    errors = np.abs(quick.predict(queries) - exact.predict(queries)) / y.std()
    assert 1e-8 < errors.max() <= tolerance


@pytest.mark.parametrize("passes", [0, 2])
def test_bands_and_statistics_are_close(passes):
    X, y, exact, quick = both("wave", span=0.1, robust_iterations=passes)
    assert_allclose(quick.predict_interval(X), exact.predict_interval(X), atol=1e-3 * y.std())
    assert_allclose(quick.predict(X, return_std=True)[1], exact.predict(X, return_std=True)[1], rtol=0.01)
    assert quick.trace_hat_ == pytest.approx(exact.trace_hat_, rel=0.01)
    assert quick.df_ == pytest.approx(exact.df_, rel=1e-3)


def test_explanations_reproduce_the_interpolated_values():
    X, _, exact, quick = both("saddle", span=0.1, tolerance=0.01)
    queries = np.vstack([X[:4], [2, 2]])
    frame = quick.explain(queries).to_frame()
    assert_allclose(np.bincount(frame["query"], frame["weight"] * frame["target"]), quick.predict(queries), atol=1e-12)
    assert_array_equal(quick.gradient(queries), exact.gradient(queries))


def test_gaps_stay_nan_and_few_rows_are_fitted_exactly():
    _, y, exact, quick = both("clusters", bandwidth=0.5)
    grid = np.linspace(-10, 50, 700)[:, None]
    assert_allclose(quick.predict(grid), exact.predict(grid), atol=1e-3 * y.std())
    X, _, exact, quick = both("saddle", rows=100)
    assert_array_equal(quick.predict(X), exact.predict(X))


def test_a_constant_predictor():
    y = np.arange(5000.0)
    assert_allclose(LoessRegressor(surface="interpolate").fit(np.ones((5000, 1)), y).predict([[1], [2]]), y.mean())
