"""The rest of scikit-learn's family gives its values, at sizes where the fast paths run."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn import impute, neighbors
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin

KERNELS = ["gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"]


def normal(rows, width, seed=0, missing=0.0):
    random = np.random.default_rng(seed)
    return np.where(random.random((rows, width)) < missing, np.nan, random.normal(size=(rows, width)))


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([nearkin.LocalOutlierFactor(), nearkin.KernelDensity(), nearkin.KNNImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_outlier_factors(metric):
    X, queries = normal(600, 5), normal(50, 5, 1) * 2
    ours, theirs = (
        each.LocalOutlierFactor(metric=metric, contamination=0.1, novelty=True).fit(X) for each in (nearkin, neighbors)
    )
    assert_allclose(ours.negative_outlier_factor_, theirs.negative_outlier_factor_, rtol=1e-12)
    assert_allclose(ours.decision_function(queries), theirs.decision_function(queries), atol=1e-12)
    assert_array_equal(ours.predict(queries), theirs.predict(queries))


def test_outlier_factors_follow_added_and_removed_rows():
    X = normal(60, 2)
    changed = nearkin.LocalOutlierFactor(5).fit(X[:50]).add(X[50:]).remove([0, 1])
    expected = neighbors.LocalOutlierFactor(5).fit(X[2:]).negative_outlier_factor_
    assert_allclose(changed.negative_outlier_factor_, expected, rtol=1e-12)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("width", "metric"), [(2, "euclidean"), (3, "euclidean"), (3, "manhattan")])
def test_densities(kernel, width, metric):
    X, queries, weights = normal(700, width), normal(100, width, 1), np.arange(700) % 4
    ours, theirs = (
        each.KernelDensity(kernel=kernel, bandwidth=0.4, metric=metric).fit(X, sample_weight=weights + least)
        for each, least in ((nearkin, 0), (neighbors, 1e-300))
    )
    assert_allclose(np.exp(ours.score_samples(queries)), np.exp(theirs.score_samples(queries)), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize("bandwidth", [1e-3, 0.05, 3.0])
def test_a_density_keeps_its_digits_far_from_the_rows(bandwidth, scale):
    X, queries = normal(700, 2), normal(100, 2, 1) * 10
    logs = logsumexp(-cdist(queries, X, "sqeuclidean") / (2 * bandwidth**2), axis=1)
    expected = logs - np.log(700 * 2 * np.pi) - 2 * np.log(bandwidth * scale)
    model = nearkin.KernelDensity(bandwidth=bandwidth * scale).fit(X * scale)
    assert_allclose(model.score_samples(queries * scale), expected, rtol=1e-11, atol=1e-11)


def test_the_cosine_kernel_integrates_to_one_where_scikit_learn_has_no_value():
    radii = (np.arange(2000) + 0.5) / 2000
    density = nearkin.KDTree(np.zeros((1, 4))).kernel_density(np.outer(radii, [1, 0, 0, 0]), 1.0, "cosine")
    assert (density * 2 * np.pi**2 * radii**3).mean() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("kernel", ["gaussian", "tophat"])
@pytest.mark.parametrize("weights", [None, np.arange(1.0, 31)])
def test_a_seed_draws_scikit_learns_sample(kernel, weights):
    ours, theirs = (
        each.KernelDensity(kernel=kernel, bandwidth=0.3).fit(normal(30, 3), sample_weight=weights).sample(20, 5)
        for each in (nearkin, neighbors)
    )
    assert_allclose(ours, theirs)


@pytest.mark.parametrize("name", ["KDTree", "BallTree"])
def test_trees(name, tmp_path):
    X, queries, radii = normal(2000, 3), normal(40, 3, 1), np.linspace(0, 0.6, 40)
    theirs = getattr(neighbors, name)(X, 10, p=3)
    nearkin.save(getattr(nearkin, name)(pd.DataFrame(X), 10, p=3), tmp_path / "tree.nearkin")
    ours = pickle.loads(pickle.dumps(nearkin.load(tmp_path / "tree.nearkin")))
    assert set(theirs.valid_metrics) <= set(ours.valid_metrics)
    assert_allclose(ours.query(queries, 4), theirs.query(queries, 4))
    for mine, expected in zip(
        *(each.query_radius(queries, radii, True, False, True) for each in (ours, theirs)), strict=True
    ):
        assert_allclose(np.concatenate(mine), np.concatenate(expected))
    assert_array_equal(*(each.query_radius(queries, 0.5, count_only=True) for each in (ours, theirs)))
    assert_array_equal(*(each.two_point_correlation(queries, radii) for each in (ours, theirs)))
    assert_array_equal(ours.get_arrays()[1], theirs.get_arrays()[1])
    assert nearkin.NearestNeighbors().fit(ours).n_samples_fit_ == len(X)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("missing", [0.1, 0.7])
def test_imputed_values(weights, missing):
    X, queries = normal(500, 6, 0, missing), normal(60, 6, 1, missing)
    X[:, 4], X[3:, 5], queries[0] = np.nan, np.nan, np.nan
    ours, theirs = (each.KNNImputer(weights=weights, add_indicator=True).fit(X) for each in (nearkin, impute))
    assert_allclose(ours.transform(queries), theirs.transform(queries), atol=1e-9)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())


def test_the_imputer_takes_and_gives_frames():
    imputer = nearkin.KNNImputer(n_neighbors=1).set_output(transform="polars")
    filled = imputer.fit_transform(pl.DataFrame({"a": [1, 2, 9], "b": [5, None, 7]}))
    assert filled.to_dict(as_series=False) == {"a": [1, 2, 9], "b": [5, 5, 7]}


@given(
    seed=st.integers(0, 999),
    width=st.integers(1, 9),
    missing=st.sampled_from([0, 0.2, 0.9]),
    scale=st.sampled_from([1e-100, 1, 1e100]),
    offset=st.sampled_from([0, 1.7e9]),
    k=st.sampled_from([1, 7, 40]),
)
def test_the_screen_for_missing_cells_loses_no_row(seed, width, missing, scale, offset, k):
    X, queries = ((normal(rows, width, seed + rows, missing).round(1) + offset) * scale for rows in (300, 20))
    queries[0] *= 1e30
    model = nearkin.NearestNeighbors(metric="nan_euclidean").fit(X)
    squares = (queries[:, None] - X) ** 2
    with np.errstate(invalid="ignore"):
        expected = np.sqrt(np.nansum(squares, axis=2) / (~np.isnan(squares)).sum(axis=2) * width)
    every_distance, every_row = model.kneighbors(queries, 300)
    assert_allclose(every_distance, np.sort(np.where(np.isnan(expected), np.inf, expected)), rtol=1e-13)
    assert_array_equal(model.kneighbors(queries, k)[1], every_row[:, :k])
    counts = [len(rows) for rows in model.radius_neighbors(queries, every_distance[:, k], return_distance=False)]
    assert_array_equal(counts, (every_distance <= every_distance[:, k : k + 1]).sum(axis=1))
