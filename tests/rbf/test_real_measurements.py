"""Kriging with its defaults, on measurements that are skewed, clustered, copied or wrong."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import nearkin
from nearkin import KrigingRegressor

GIVEN = {"variogram": "spherical", "nugget": 0.1, "partial_sill": 0.5, "range": 6.0}


def smooth_field(points):
    """It runs from 4 to 16 over the square from 0 to 10."""
    return 10 + 6 * np.sin(points[:, 0] / 2) * np.cos(points[:, 1] / 3)


def scattered(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 10, (count, 2))


def clustered(count, seed=0):
    random = np.random.default_rng(seed)
    return random.uniform(0, 10, (30, 2))[np.arange(count) % 30] + random.normal(0, 0.05, (count, 2))


def amounts(points, seed=0):
    return np.exp(smooth_field(points) / 3 + np.random.default_rng(seed).normal(0, 0.3, len(points)))


def rmse(predicted, actual):
    return np.sqrt(np.mean((predicted - actual) ** 2))


def coverage(intervals, actual):
    return np.mean((intervals[:, 0] <= actual) & (actual <= intervals[:, 1]))


@pytest.mark.parametrize(
    ("name", "greatest_error"), [("sic2004_routine", 12.6), ("sic2004_emergency", 60), ("sic97", 55)]
)
@pytest.mark.filterwarnings("ignore::nearkin.OutlierWarning")
def test_the_spatial_interpolation_comparisons(shared, name, greatest_error):
    suites = runpy.run_path(str(shared / "suites" / "suites.py"))
    entry = next(each for each in suites["entries"]("spatial") if each["name"] == name)
    error, covered = suites["spatial_scores"](entry, KrigingRegressor())
    assert error <= greatest_error
    assert 0.91 <= covered <= 0.98


@pytest.mark.parametrize(("seed", "wild"), [(0, 200), (1, 200), (2, -200)])
def test_one_wild_reading_is_named_and_spoils_nothing_far_from_it(seed, wild):
    X, queries = scattered(80, seed), scattered(500, 9)
    y = smooth_field(X)
    y[7] = wild
    with pytest.warns(nearkin.OutlierWarning, match=rf"row 7 \({wild} at"):
        model = KrigingRegressor().fit(X, y)
    far = queries[np.linalg.norm(queries - X[7], axis=1) > 2.5]
    assert rmse(model.predict(far), smooth_field(far)) < 1
    assert model.predict(X[[7]]) == pytest.approx(wild)
    without = KrigingRegressor().fit(np.delete(X, 7, axis=0), np.delete(y, 7))
    assert (model.range_, model.anisotropy_) == (without.range_, without.anisotropy_)


@pytest.mark.parametrize(
    ("model", "most_in_one_system"),
    [(KrigingRegressor("gaussian"), 2_000), (nearkin.RBFInterpolant(smoothing="auto", max_sites=1_000), 1_000)],
)
def test_clustered_sites_meet_no_cliff_where_neighbourhoods_begin(model, most_in_one_system):
    X, queries = clustered(most_in_one_system + 100), scattered(500, 9)
    y = smooth_field(X) + np.random.default_rng(0).normal(0, 0.01, len(X))
    below, above = (
        rmse(model.fit(X[:count], y[:count]).predict(queries), smooth_field(queries))
        for count in (most_in_one_system - 50, len(X))
    )
    assert above < 1.3 * below


@pytest.mark.parametrize("noise", [0, 0.05])
def test_between_clusters_the_automatic_neighbourhood_answers_as_all_the_sites_would(noise):
    X, queries = clustered(900), scattered(200, 9)
    y = smooth_field(X) + np.random.default_rng(0).normal(0, noise, len(X))
    given = {"nugget": noise**2 + 1e-6, "partial_sill": 20, "range": 9}
    model = KrigingRegressor("gaussian", **given, max_sites=800).fit(X, y)
    values, errors = model.predict(queries, return_std=True)
    expected, expected_errors = KrigingRegressor("gaussian", **given).fit(X, y).predict(queries, return_std=True)
    assert np.quantile(np.abs(values - expected) / expected_errors, 0.9) < 0.5
    assert np.median(errors / expected_errors) == pytest.approx(1, abs=0.1)
    rows = model.explain(queries).to_frame()
    assert_allclose(np.bincount(rows["query"], rows["weight"] * rows["target"]), values, atol=1e-5)


def test_the_spline_explains_queries_among_the_sites_and_far_from_them():
    X = clustered(600)
    model = nearkin.RBFInterpolant(smoothing=0.01, max_sites=500).fit(X, smooth_field(X))
    queries = np.vstack([X[:5] + 0.001, scattered(5, 9)])
    assert_allclose(model.explain(queries).to_frame().groupby("query")["contribution"].sum(), model.predict(queries))


def test_the_readings_of_a_plume_do_not_hide_each_other():
    random = np.random.default_rng(0)
    X = scattered(400)
    y = smooth_field(X) + random.normal(0, 0.5, len(X))
    in_plume = (np.abs(X[:, 1] - 5) < 0.25) & (np.abs(X[:, 0] - 5) < 2.5)
    y[in_plume] += random.uniform(100, 300, in_plume.sum())
    with pytest.warns(nearkin.OutlierWarning):
        assert_array_equal(KrigingRegressor("matern").fit(X, y).outliers_, np.flatnonzero(in_plume))


def test_many_tiny_amounts_do_not_inflate_the_means():
    X, queries = scattered(300), scattered(3_000, 9)
    y, actual = (amounts(each) * np.random.default_rng(1).gamma(0.4, size=len(each)) for each in (X, queries))
    means = KrigingRegressor("matern").fit(X, y).predict(queries)
    plain = KrigingRegressor("matern", target_scale="linear", robust=False).fit(X, y).predict(queries)
    assert means.mean() < 1.1 * actual.mean()
    assert rmse(means, actual) < 1.05 * rmse(plain, actual)


def test_best_holds_out_gaps_as_wide_as_those_of_the_map():
    X, cells = clustered(300), scattered(500, 9)
    fitted = nearkin.fit_map(X, smooth_field(X), at=cells, settings={"variogram": "gaussian"})
    distances = np.linalg.norm(cells[:, None] - X, axis=2).min(axis=1)
    assert fitted.gap == pytest.approx(distances.mean(), rel=0.5)
    shepard = nearkin.fit_map(X, smooth_field(X), "shepard", settings={"power": "auto"})
    assert fitted.errors["shepard"] == pytest.approx(
        rmse(shepard.predict(cells)["value"], smooth_field(cells)), rel=0.5
    )


def test_best_lets_kriging_use_covariates_whose_categories_are_local():
    X = clustered(300)
    covariates = pd.DataFrame(
        {"height": np.random.default_rng(0).normal(size=300), "is_first": np.arange(300) % 30 == 0}
    )
    y, covariates = smooth_field(X) + 5 * covariates["height"], covariates.astype({"is_first": str})
    fitted = nearkin.fit_map(X, y, at=scattered(500, 9), covariates=covariates, settings={"variogram": "matern"})
    assert fitted.method == "kriging"
    assert_allclose(fitted.predict(X, covariates)["value"], y, atol=0.05)


def test_nearly_repeated_rows_count_as_exact_copies_do():
    random = np.random.default_rng(0)
    X, queries = scattered(60), scattered(2_000, 9)
    y, actual = (smooth_field(each) + random.normal(0, 1, len(each)) for each in (X, queries))
    copies = np.tile(X, (3, 1))
    exact, near = (
        KrigingRegressor().fit(sites, np.tile(y, 3)).predict_interval(queries)
        for sites in (copies, copies + random.normal(0, 1e-7, copies.shape))
    )
    assert_allclose(near, exact, atol=1e-3)
    once = KrigingRegressor().fit(X, y).predict_interval(queries)
    assert coverage(near, actual) == pytest.approx(coverage(once, actual), abs=0.05)


def test_the_logarithms_give_lognormal_means_intervals_and_chances():
    X, queries = scattered(60), scattered(20, 9)
    y = amounts(X)
    model = KrigingRegressor(**GIVEN, target_scale="log").fit(X, y)
    centres, errors = KrigingRegressor(**GIVEN).fit(X, np.log(y)).predict(queries, return_std=True)
    expected = stats.lognorm(errors, scale=np.exp(centres))
    assert_allclose(model.predict(queries, return_std=True), [expected.mean(), expected.std()])
    assert_allclose(model.predict_interval(queries, level=0.8).T, expected.interval(0.8))
    assert_allclose(model.predict_exceedance(queries, 30), expected.sf(30))
    assert_array_equal(model.predict_exceedance(queries, -1), 1)


def test_the_scale_follows_the_values_unless_the_variogram_is_given():
    X = scattered(100)
    assert KrigingRegressor("matern").fit(X, amounts(X)).target_scale_ == "log"
    assert KrigingRegressor("matern").fit(X, smooth_field(X)).target_scale_ == "linear"
    assert KrigingRegressor("matern").fit(X, amounts(X) - 20).target_scale_ == "linear"
    assert KrigingRegressor(**GIVEN).fit(X, amounts(X)).target_scale_ == "linear"


@pytest.mark.parametrize("dry_below", [0, 15, 30])
def test_skewed_amounts_with_or_without_zeros_get_unbiased_means_and_honest_chances(dry_below):
    X, queries = scattered(250), scattered(3_000, 9)
    y, actual = (np.maximum(amounts(each, len(each)) - dry_below, 0) for each in (X, queries))
    model = KrigingRegressor("matern").fit(X, y)
    means, intervals = model.predict(queries), model.predict_interval(queries)
    assert min(means.min(), intervals.min()) >= 0
    assert means.mean() == pytest.approx(actual.mean(), rel=0.08)
    assert 0.86 < coverage(intervals, actual) < 0.97
    assert model.predict_exceedance(queries, 40).mean() == pytest.approx(np.mean(actual > 40), abs=0.03)
    # A mean cannot be below the limit times the chance of passing it.
    assert (means >= 5 * model.predict_exceedance(queries, 5) - 1e-6).all()


def test_meuse_zinc_is_never_negative_and_its_variogram_follows_the_pairs(shared):
    sites, cells = (pd.read_csv(shared / "data" / name) for name in ("meuse.csv", "meuse_grid.csv"))
    model = KrigingRegressor().fit(sites[["x", "y"]], sites["zinc"])
    assert model.predict_interval(cells[["x", "y"]], level=0.99).min() > 0
    for each in (model, KrigingRegressor().fit(sites[["x", "y"]], np.log(sites["zinc"]))):
        pairs = each.empirical_variogram()
        assert_allclose(each.semivariance(pairs["distance"]), pairs["semivariance"], atol=0.2)
        assert each.nugget_ + each.partial_sill_ < 1.6 * np.log(sites["zinc"]).var()


def test_digits_held_as_text_are_categories():
    X = scattered(60)
    soil = np.tile(["1", "2", "3"], 20)
    y = smooth_field(X) + 9 * (soil == "2")
    model = KrigingRegressor(**GIVEN)
    expected = model.fit(X, y, np.char.add("soil ", soil)).predict(None)
    for covariates in (soil, list(soil), pd.Series(soil), pd.DataFrame({"soil": soil})):
        assert_allclose(model.fit(X, y, covariates).predict(None), expected)


@pytest.mark.filterwarnings("ignore::nearkin.OutlierWarning")
def test_a_model_with_logarithms_outliers_and_neighbourhoods_explains_itself_and_can_be_saved(tmp_path):
    X, queries = scattered(150), scattered(20, 9)
    y = amounts(X)
    y[3] = 1e6
    model = KrigingRegressor("matern", max_sites=100).fit(X, y)
    assert (model.target_scale_, model.outliers_.tolist()) == ("log", [3])
    explanation = model.explain(queries)
    assert_allclose(explanation.to_frame().groupby("query")["weight"].sum(), 1)
    assert_allclose(explanation.predictions, model.predict(queries))
    nearkin.save(model, tmp_path / "a.nearkin")
    for copy in (nearkin.load(tmp_path / "a.nearkin"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.predict_interval(queries), model.predict_interval(queries))
        assert_array_equal(copy.predict(None), model.predict(None))
