"""Bayes error bounds, bias and variance, and dimensionality, on problems whose answers are known."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import cdist, pdist

from nearkin import LoessRegressor
from nearkin.diagnostics import bayes_error_bounds, bias_variance, dimensionality


@pytest.fixture
def r():
    return np.random.default_rng(0)


def test_bounds_hold_the_bayes_error_of_two_gaussians(r):
    y = r.integers(2, size=20_000)
    bounds = bayes_error_bounds(r.normal(size=(20_000, 2)) + np.outer(y, [2, 0]), y)
    assert bounds.interval[0] < bounds.lower < 0.1587 < bounds.upper < bounds.interval[1]
    assert bounds.nn_error == pytest.approx(0.2248, abs=0.01)  # The integral of 2 p (1 - p).
    assert bounds.constant_error == pytest.approx(0.5, abs=0.01)
    assert "large sample" in repr(bounds)


@pytest.mark.parametrize(("chances", "nn_error"), [([0.8, 0.2], 0.32), ([0.7, 0.1, 0.1, 0.1], 0.48)])
def test_the_lower_bound_is_tight_when_the_chances_are_the_same_everywhere(r, chances, nn_error):
    bounds = bayes_error_bounds(r.uniform(size=(90_000, 2)), r.choice(len(chances), 90_000, p=chances))
    assert bounds.n_rows == 50_000
    assert bounds.nn_error == pytest.approx(nn_error, abs=0.01)
    assert (bounds.lower, bounds.constant_error) == pytest.approx([1 - chances[0]] * 2, abs=0.01)


def test_the_confidence_interval_covers_at_its_level(r):
    found = [bayes_error_bounds(r.uniform(size=(400, 2)), r.random(400) < 0.8, level=0.9) for _ in range(300)]
    assert 0.85 < np.mean([each.nn_error_interval[0] < 0.32 < each.nn_error_interval[1] for each in found]) < 0.95


def test_tied_neighbours_count_equally():
    assert bayes_error_bounds(np.zeros((5, 1)), list("aaaab")).nn_error == pytest.approx((4 / 4 + 1) / 5)


def test_learned_encodings_do_not_leak_into_the_bounds(r):
    table = pd.DataFrame(r.normal(size=(400, 10))).assign(shop=r.integers(150, size=400).astype(str))
    assert bayes_error_bounds(table, r.integers(2, size=400)).nn_error > 0.42


def test_variance_is_sigma_squared_over_k(r):
    x = r.uniform(size=6000)
    result = bias_variance(x[:, None], x + r.normal(0, 2, 6000), values=[1, 4, 16])
    np.testing.assert_allclose(result.variance, 4 / np.array([1, 4, 16]), rtol=0.1)
    assert result.noise == pytest.approx(4, rel=0.1)
    assert (result.bias_squared < 0.2).all()
    np.testing.assert_allclose(result.bias_squared + result.variance + result.noise, result.error)


def test_a_wide_span_has_the_bias_of_its_smoothing(r):
    x = r.uniform(size=2000)
    y = np.sin(4 * np.pi * x) + r.normal(0, 0.3, 2000)
    mean = LoessRegressor(degree=0, kernel="uniform")
    result = bias_variance(x, y, mean, values=[0.004, 0.05, 1.0], noise=0.09, n_resamples=4)
    assert (result.parameter, result.best) == ("span", 0.05)
    assert result.bias_squared == pytest.approx([0, 0, 0.5], abs=0.03)
    assert (np.diff(result.variance) < 0).all()


def test_the_brier_score_splits_likewise(r):
    result = bias_variance(r.uniform(size=(6000, 2)), np.where(r.random(6000) < 0.8, "a", "b"), values=[1, 10])
    np.testing.assert_allclose([*result.variance, result.noise], [0.32, 0.032, 0.32], rtol=0.1)


def test_a_sheet_of_five_dimensions_in_fifty_columns(r):
    sheet = r.uniform(size=(5000, 5)) @ np.linalg.qr(r.normal(size=(50, 5)))[0].T
    result = dimensionality(sheet)
    assert result.intrinsic == pytest.approx(5, abs=0.5)
    assert dimensionality(np.repeat(sheet[:3000], 3, axis=0) * 1e200).intrinsic == pytest.approx(5, abs=0.6)


def test_contrast_shrinks_and_hubs_grow_in_uniform_cubes(r):
    found = [dimensionality(r.uniform(size=(1500, columns))) for columns in (2, 8, 32, 256)]
    assert (np.diff([each.contrast for each in found]) < 0).all()
    assert found[0].hubness < 0.5 < 2 < found[-1].hubness
    assert "are informative" in repr(found[0])
    assert "say little" in repr(found[-1])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_contrast_and_hubness_equal_their_formulas(r, convert):
    X = r.normal(size=(200, 12))
    distances, result = cdist(X, X), dimensionality(convert(X))
    counts = np.bincount(np.argsort(distances)[:, 1:11].ravel(), minlength=200)
    assert result.occurrences.tolist() == counts.tolist()
    assert result.hubness == pytest.approx(stats.skew(counts))
    assert result.contrast + 1 == pytest.approx(np.median(pdist(X)) / np.median(np.sort(distances)[:, 1]), rel=0.01)


def test_documents_on_many_topics_have_neighbours_and_a_low_error(r):
    topics = np.arange(600) // 2
    texts = [
        " ".join([f"topic{topic}", f"theme{topic}", *(f"w{n}" for n in r.integers(10**6, size=4))]) for topic in topics
    ]
    assert "stands out" in dimensionality({"text": texts}).verdict
    assert bayes_error_bounds({"text": texts}, topics % 3).nn_error == 0
