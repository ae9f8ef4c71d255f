"""LoessRegressor against published values, an oracle and the hard cases."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import KNeighborsRegressor, LoessClassifier, LoessRegressor
from nearkin.loess.smoother import Smoother
from tests import loess_oracle


def sample(rows, features, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features)) * [1, 30, 0.01][:features]
    return X, np.sin(2 * X[:, 0]) + 0.3 * random.normal(size=rows), random.uniform(0.2, 3, rows)


def column(values):
    return np.asarray(values, dtype=float)[:, None]


@parametrize_with_checks(
    [LoessRegressor(), LoessRegressor(bandwidth=3.0, kernel="gaussian", degree=1, robust_iterations=1)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "as in R, weights affect neither the span nor the scales"
    },
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["cars", "ethanol1", "ethanol2"])
def test_matches_r(shared, name):
    reference = json.loads((shared / "reference" / f"loess_{name}.json").read_text())
    table = pd.read_csv(shared / "data" / reference["data"])
    X, y = table[reference["predictors"]].to_numpy(), table[reference["response"]]
    for case in reference["cases"]:
        passes = 3 if case["family"] == "symmetric" else 0
        model = LoessRegressor(case["span"], case["degree"], robust_iterations=passes, normalize=case["normalize"])
        model.fit(X, y, reference["prior_weights"] if case["weighted"] else None)
        predictions, errors = model.predict(reference["new_points"], return_std=True)
        ours = {
            "fitted": model.predict(X),
            "predict": predictions,
            "se_fit": errors,
            "divisor": model.scale_,
            "residual_scale": model.residual_scale_,
            "trace_hat": model.trace_hat_,
            "df": model.df_,
            "robustness_weights": model.robustness_weights_,
        }
        for key in ours.keys() & case.keys():
            assert np.max(np.abs(ours[key] - case[key]) / np.maximum(1, np.abs(case[key]))) < 1e-7, (case["id"], key)


def test_matches_nist(shared):
    table = pd.read_csv(shared / "reference" / "nist_loess_example.csv")
    model = LoessRegressor(degree=1, n_neighbors=7).fit(table[["x"]], table.y)
    assert_allclose(model.predict(table[["x"]]), table.published_fit, atol=5e-5)


WINDOWS = [{"span": 0.6}, {"span": 1.7}, {"n_neighbors": 60}, {"bandwidth": 6.0}, {"n_neighbors": 60, "bandwidth": 6.0}]


@pytest.mark.parametrize("kernel", loess_oracle.KERNELS)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(0, 3), st.sampled_from(WINDOWS))
def test_equals_the_oracle(kernel, seed, features, degree, window):
    X, y, weights = sample(90, features, seed)
    queries = np.vstack([X[:2], 0.7 * sample(3, features, seed + 1)[0]])
    model = LoessRegressor(degree=degree, kernel=kernel, **window).fit(X, y, weights)
    value, *slopes = loess_oracle.operators(X, queries, degree, weights, kernel=kernel, **window)
    predictions, errors = model.predict(queries, return_std=True)
    assert_allclose(predictions, value @ y, atol=1e-8)
    assert_allclose(errors / model.residual_scale_, np.sqrt(value**2 @ (1 / weights)), rtol=1e-8)
    assert_allclose(model.gradient(queries), (slopes @ y).T, rtol=1e-7, atol=1e-7)
    frame = model.explain(queries).to_frame()
    influence = np.zeros_like(value)
    influence[frame["query"], frame["id"]] = frame["weight"]
    assert_allclose(influence, value, atol=1e-8)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("has_classes", [False, True])
def test_no_queries_mean_each_row_without_its_group(size, has_classes):
    X = np.random.default_rng(0).random((30, 1))
    y, groups = np.sin(9 * X[:, 0]), np.arange(30) // size
    kind, method = (LoessClassifier, "predict_proba") if has_classes else (LoessRegressor, "predict")
    model, y = kind(n_neighbors=15, normalize=False), y > 0 if has_classes else y
    refitted = cross_val_predict(model, X, y, groups=groups, cv=LeaveOneGroupOut(), method=method)
    assert_allclose(getattr(model.fit(X, y, groups=groups), method)(None), refitted, atol=1e-6)


def test_unweighted_constant_fit_is_k_nn_with_fair_ties():
    random = np.random.default_rng(0)
    X, y, queries = random.integers(5, size=(60, 2)), random.normal(size=60), random.integers(5, size=(30, 2))
    ours = LoessRegressor(degree=0, n_neighbors=6, kernel="uniform", normalize=False).fit(X, y)
    assert_allclose(ours.predict(queries), KNeighborsRegressor(6).fit(X, y).predict(queries))


def test_intervals_follow_the_t_distribution():
    X, y, _ = sample(40, 1)
    model = LoessRegressor().fit(X, y)
    (centre, error), t = model.predict(X[:5], return_std=True), stats.t.ppf([0.1, 0.9], model.df_)
    assert_allclose(model.predict_interval(X[:5], 0.8, "confidence"), centre[:, None] + error[:, None] * t)
    for weight in (None, 4):
        spread = np.sqrt(error**2 + model.residual_scale_**2 / (weight or 1))
        assert_allclose(model.predict_interval(X[:5], 0.8, sample_weight=weight), centre[:, None] + spread[:, None] * t)


@pytest.mark.parametrize("passes", [0, 3])
def test_bands_cover_where_the_model_is_unbiased(passes):
    random, grid = np.random.default_rng(0), column(np.linspace(0, 1, 21))
    X = random.uniform(size=(120, 1))
    truth, new = 3 * grid**2 - grid, 0.5 * random.normal(size=(21, 400))
    model = LoessRegressor(0.4, robust_iterations=passes).fit(X, 3 * X**2 - X + 0.5 * random.normal(size=(120, 400)))
    for kind, values in (("confidence", truth), ("prediction", truth + new)):
        band = model.predict_interval(grid, 0.95, kind)
        assert np.mean((band[..., 0] <= values) & (values <= band[..., 1])) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("passes", [0, 2])
def test_outputs_are_fitted_independently(passes):
    X, y, weights = sample(50, 2)
    Y = np.column_stack([y, np.where(np.arange(50) == 7, 90, X[:, 1])])
    model = LoessRegressor(robust_iterations=passes).fit(X, Y, weights)
    for output in range(2):
        single = LoessRegressor(robust_iterations=passes).fit(X, Y[:, output], weights)
        assert_allclose(model.predict_interval(X)[:, output], single.predict_interval(X), atol=1e-9)
        assert_allclose(model.gradient(X)[:, output], single.gradient(X), atol=1e-9)


def test_takes_tables_copies_them_and_pickles():
    X, y, _ = sample(40, 2)
    expected = LoessRegressor().fit(X, y).predict_interval(X)
    for table in (pd.DataFrame(X, columns=["a", "b"]), pl.DataFrame(X, schema=["a", "b"])):
        assert_array_equal(LoessRegressor().fit(table, y).predict_interval(table), expected)
    given_X, given_y = X.copy(), y.copy()
    model = LoessRegressor().fit(given_X, given_y)
    given_X[:], given_y[:] = 0, 0
    assert_array_equal(model.predict_interval(X), expected)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_interval(X), expected)


def test_zero_bandwidth_gives_group_means():
    model = LoessRegressor(1 / 3).fit(column(np.repeat([1, 2, 3], 4)), [0, 2, 4, 10, 1, 5, 7, 11, 3, 3, 9, 21])
    assert_allclose(model.predict(column([1, 2, 3, 1.2, 1.5])), [4, 6, 9, 4, 5])
    assert model.trace_hat_ == pytest.approx(3)


def test_few_distinct_x_lower_the_degree():
    x = np.repeat([0, 1, 2, 3], 6)
    model = LoessRegressor(degree=2).fit(column(x), x + np.tile([1, -1], 12))
    assert_allclose(model.predict(column([0, 1, 2, 3])), [0, 1, 2, 3], atol=1e-12)


@pytest.mark.parametrize("rows", [12, 600])
def test_unsupported_terms_are_dropped_and_the_rest_kept(rows):
    t = np.linspace(-1, 1, rows)
    X = np.column_stack([t, 3 * t + 0.1, np.full(rows, 7.0), np.arange(rows) % 2])
    y = t**2 - t + 2 * X[:, 3]
    model = LoessRegressor(1.5).fit(X, y)
    assert_allclose(model.predict(X), y, atol=1e-10)
    assert np.isfinite(model.predict(X, return_std=True)).all()
    with pytest.warns(UserWarning, match="too few rows are in reach"):
        predictions, errors = model.predict(X + 1, return_std=True)
    assert np.isfinite(predictions).all()
    assert np.isnan(errors).all()


@given(st.integers(0, 9999), st.integers(1, 30), st.integers(1, 3), st.sampled_from(list(loess_oracle.KERNELS)))
def test_degenerate_neighbourhoods_give_finite_explained_answers(seed, size, features, kernel):
    random = np.random.default_rng(seed)
    X, y = 0.1 * random.integers(4, size=(30, features)), random.normal(size=30)
    weights = np.append(random.integers(2, size=29), 1)
    model = LoessRegressor(degree=3, n_neighbors=size, kernel=kernel, robust_iterations=seed % 3).fit(X, y, weights)
    queries = 0.05 * random.integers(-2, 9, size=(10, features))
    predictions, frame = model.predict(queries), model.explain(queries).to_frame()
    assert np.isfinite(predictions).all()
    assert_allclose(np.bincount(frame["query"], frame["weight"] * frame["target"]), predictions, atol=1e-9)
    assert weights[frame["id"]].all()


@pytest.mark.parametrize("passes", [1, 2, 3, 4])
@pytest.mark.parametrize("slope", [0, 0.3])
def test_zero_median_residual_does_not_oscillate(passes, slope):
    x = np.arange(21)
    model = LoessRegressor(1 / 3, 1, robust_iterations=passes).fit(column(x), slope * x + 50 * (x == 10))
    assert_allclose(model.predict(column(x)), slope * x, atol=1e-12)
    assert model.residual_scale_ < 1e-12


def test_new_points_and_extrapolation():
    x = np.arange(15)
    line = LoessRegressor(0.25, 1).fit(column(x[:12]), 0.3 * x[:12] + 1)
    assert_allclose(line.predict(column([2.5, 6, 9.5, 13])), [1.75, 2.8, 3.85, 4.9])
    assert_allclose(LoessRegressor().fit(column(x), x**2).predict([[15], [1000]]), [225, 1e6])


@pytest.mark.parametrize("unit", [1e-200, 1e-9, 1e200])
@pytest.mark.parametrize(("features", "normalize"), [(1, True), (2, True), (2, False)])
def test_units_do_not_matter(unit, features, normalize):
    X, y, _ = sample(60, features)
    model = LoessRegressor(normalize=normalize, robust_iterations=1)
    band, slopes = model.fit(X, y).predict_interval(X), model.gradient(X)
    assert_allclose(model.fit(X * unit, y * unit).predict_interval(X * unit) / unit, band, atol=1e-9)
    assert_allclose(model.gradient(X * unit), slopes, atol=1e-9)


def test_timestamps():
    steps = np.column_stack([np.arange(40), np.arange(40) % 7])
    for features in (1, 2):
        model = LoessRegressor().fit(1.7e9 + steps[:, :features], 5 + 3 * steps[:, 0])
        assert_allclose(model.predict(1.7e9 + steps[:, :features]), 5 + 3 * steps[:, 0], rtol=1e-12)
        assert_allclose(model.gradient(1.7e9 + steps[:, :features])[:, 0], 3, rtol=1e-12)


def test_far_queries():
    X, y = column(range(6)), 2 * np.arange(6) + 100
    assert LoessRegressor(degree=0, kernel="gaussian", bandwidth=1).fit(X, y).predict([[60]]) == pytest.approx(110)
    assert np.isfinite(LoessRegressor().fit(X, y).predict([[1e300], [-1e17]])).all()
    compact = LoessRegressor(degree=1, bandwidth=2).fit(X, y)
    assert_allclose(compact.predict([[60], [2.5]]), [np.nan, 105])
    assert np.isnan(compact.predict_interval([[60]])).all()


def test_rows_without_weight_change_nothing_through_their_targets():
    X, y, _ = sample(60, 1)
    weights = 1.0 * (X[:, 0] < 0.5)
    model = LoessRegressor(0.2, 1, robust_iterations=2)
    clean = model.fit(X, y, weights).predict_interval(X)
    assert np.isfinite(clean).all()
    assert_allclose(model.fit(X, np.where(weights, y, 1e6), weights).predict_interval(X), clean)


def test_fewer_rows_with_weight_than_the_neighbourhood_holds():
    x = np.arange(400.0)
    model = LoessRegressor(0.2, 1).fit(column(x), np.where(x < 40, 2 * x, 1e6), x < 40)
    assert_allclose(model.predict(column(x[80:])), 2 * x[80:], atol=1e-7)


def test_values_that_differ_only_by_rounding_support_no_slope():
    model = LoessRegressor(n_neighbors=5).fit(column([0.3, 0.3, 0.1 * 3, 0.1 * 3, 1, 1]), [1, 3, 5, 7, 0, 0])
    assert model.predict([[0.35]]) == pytest.approx(4)


def test_statistics_wait_until_they_are_asked_for(monkeypatch):
    X, y, _ = sample(30, 1)
    monkeypatch.setattr(Smoother, "evaluate", lambda *_: pytest.fail("a fit was computed"))
    assert "LoessRegressor" in LoessRegressor(robust_iterations=1).fit(X, y)._repr_html_()


def test_a_failed_refit_keeps_the_old_rows_and_their_width():
    model = LoessRegressor().fit(*sample(30, 1))
    before = model.predict([[0.5]])
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(np.eye(3), [1, 2])
    with pytest.raises(ValueError, match="expecting 1 features"):
        model.predict(np.eye(3))
    assert_array_equal(model.predict([[0.5]]), before)


def test_tiny_input():
    with pytest.raises(ValueError, match="0 sample"):
        LoessRegressor().fit(np.empty((0, 1)), [])
    model = LoessRegressor().fit([[1, 2]], [7])
    assert_array_equal(model.predict([[1, 2], [5, 5]]), [7, 7])
    with pytest.warns(UserWarning, match="passes through every row"):
        assert np.isnan(model.predict_interval([[1, 2]])).all()
    with pytest.raises(ValueError, match=r"smallest span is 1/10 = 0\.1"):
        LoessRegressor(0.05).fit(column(range(10)), range(10))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"span": 0}, "span must be"),
        ({"span": "best"}, "span must be"),
        ({"degree": 4}, "degree must be 0, 1, 2 or 3"),
        ({"n_neighbors": 11}, "n_neighbors=11 exceeds .* n_samples=10"),
        ({"bandwidth": -1}, "bandwidth must be"),
        ({"kernel": "tricubic"}, "Did you mean 'tricube'"),
        ({"robust_iterations": 1.5}, "robust_iterations must be"),
        ({"normalize": "no"}, "normalize must be"),
        ({"surface": "interpolate"}, "at most 3 predictors; X has 30"),
        ({"degree": 3}, "5,456 terms"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        LoessRegressor(**settings).fit(np.eye(10, 30), range(10))


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("kind", ["confidence", "prediction"])
def test_a_band_inside_a_gap_holds_the_curve_or_is_withheld(degree, kind):
    x = np.r_[0:40, 60:100].astype(float)
    model = LoessRegressor(degree=degree, bandwidth=5).fit(
        x[:, None], x + 0.3 * np.random.default_rng(0).normal(size=80)
    )
    grid = np.arange(39.5, 60)
    with pytest.warns(UserWarning, match="too few rows are in reach"):
        lower, upper = model.predict_interval(grid[:, None], level=0.999, kind=kind).T
    # Within 5 of these points lie at least two rows.
    is_given = (grid < 43) | (grid > 56)
    assert_array_equal(np.isfinite(lower), is_given)
    assert ((lower <= grid) & (grid <= upper))[is_given].all()


def test_rows_on_a_line_give_a_band_only_on_that_line():
    x = np.linspace(0, 1, 50)
    model = LoessRegressor().fit(np.column_stack([x, 3 * x]), x + 0.1 * np.random.default_rng(0).normal(size=50))
    with pytest.warns(UserWarning, match="1 of 2 queries"):
        errors = model.predict([[0.31, 0.93], [0.31, 2.0]], return_std=True)[1]
    assert_array_equal(np.isnan(errors), [False, True])
