import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import VALID_METRICS

from nearkin import KNeighborsClassifier, NearestNeighbors
from nearkin.search.metric import BOOLEAN_METRICS, METRIC_NAMES
from tests import oracle


def assert_nearest(model, Q, expected, k=8, atol=1e-12):
    distances, rows = model.kneighbors(Q, k)
    assert_allclose(distances, oracle.nearest(expected, k)[0], rtol=1e-11, atol=atol)
    assert_allclose(np.take_along_axis(expected, rows, axis=1), distances, rtol=1e-11, atol=atol)
    assert ((np.diff(distances) > 0) | (np.diff(rows) > 0)).all()
    for found, first in zip(model.radius_neighbors(Q, distances[:, -1], sort_results=True)[1], rows, strict=True):
        assert_array_equal(found[:k], first)


def test_every_name_of_scikit_learn_is_known():
    assert {name for names in VALID_METRICS.values() for name in names} <= METRIC_NAMES


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
@pytest.mark.parametrize(
    "metric", ["cosine", "correlation", "seuclidean", "mahalanobis", "sqeuclidean", "canberra", "braycurtis", "hamming"]
)
def test_metrics_equal_scipy(metric, algorithm):
    r = np.random.default_rng(0)
    X, Q = np.split((r.normal(size=(4530, 11)) @ r.normal(size=(11, 11))).round() + 3, [4500])
    estimates = {"seuclidean": {"V": X.var(axis=0, ddof=1)}, "mahalanobis": {"VI": np.linalg.inv(np.cov(X.T))}}
    expected = cdist(Q, X, metric, **estimates.get(metric, {}))
    for params in (None, estimates.get(metric)):
        assert_nearest(NearestNeighbors(metric=metric, metric_params=params, algorithm=algorithm).fit(X), Q, expected)


@pytest.mark.parametrize("width", [5, 64, 130])
@pytest.mark.parametrize("metric", sorted({*BOOLEAN_METRICS, "hamming"}))
def test_boolean_metrics_equal_scipy(metric, width):
    X, Q = np.split(np.random.default_rng(0).random((2520, width)) < 0.4, [2500])
    X[3] = Q[0] = False
    expected = np.nan_to_num(cdist(Q, X, metric), nan=0)
    assert_nearest(NearestNeighbors(metric=metric).fit(X), Q, expected)


def test_hamming_queries_may_hold_values_that_no_row_has():
    r = np.random.default_rng(0)
    X, Q = r.integers(2, size=(900, 20)), r.integers(4, size=(20, 20))
    assert_nearest(NearestNeighbors(metric="hamming").fit(X), Q, cdist(Q, X, "hamming"))


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_cosine_ignores_units_and_puts_zero_vectors_at_one(algorithm):
    r = np.random.default_rng(0)
    X, Q = r.normal(size=(60, 9)), r.normal(size=(5, 9))
    X[:10] = Q[0] = 0
    expected = np.nan_to_num(cdist(Q, X, "cosine"), nan=1.0)
    model = NearestNeighbors(metric="cosine", algorithm=algorithm).fit(X * 10.0 ** r.integers(-250, 250, (60, 1)))
    assert_nearest(model, Q * 1e-200, expected, k=45)


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_great_circle_crosses_the_date_line_and_the_poles(algorithm):
    r = np.random.default_rng(0)
    X, Q = np.split(np.column_stack([r.uniform(-90, 90, 2040), r.uniform(-180, 360, 2040)]), [2000])
    angles = pairwise_distances(np.radians(Q), np.radians(X), metric="haversine")
    assert_nearest(
        NearestNeighbors(metric="great_circle", algorithm=algorithm).fit(X), Q, angles * 6371.0088, atol=1e-9
    )
    assert_nearest(NearestNeighbors(metric="haversine", algorithm=algorithm).fit(np.radians(X)), np.radians(Q), angles)
    model = NearestNeighbors(metric="great_circle", algorithm=algorithm).fit([[10, 181], [90, 7], [0, 0]])
    assert_array_equal(model.kneighbors([[10, -179], [90, -100]], 1)[0], 0)


def test_singular_covariance_and_constant_columns_are_ignored():
    r = np.random.default_rng(0)
    X = r.normal(size=(200, 3)) * [1, 1e-9, 1e9]
    padded = np.column_stack([X, np.full(200, 0.1)])
    standard = X / X.std(axis=0, ddof=1)
    for metric, inverse in {"seuclidean": np.eye(3), "mahalanobis": np.linalg.inv(np.cov(standard.T))}.items():
        expected = cdist(standard[:9], standard, "mahalanobis", VI=inverse)
        assert_nearest(NearestNeighbors(metric=metric).fit(padded), padded[:9], expected, atol=1e-9)


def test_nan_euclidean_callables_and_precomputed():
    r = np.random.default_rng(0)
    X, Q = r.normal(size=(120, 6)), r.normal(size=(9, 6))
    cubed = oracle.minkowski(X, Q, 3)
    function = NearestNeighbors(
        metric=lambda a, b, p: (abs(a - b) ** p).sum() ** (1 / p), metric_params={"p": 3}, p=None
    )
    assert_nearest(function.fit(X), Q, cubed)
    model = NearestNeighbors(metric="precomputed").fit(oracle.minkowski(X, X, 3))
    assert_nearest(model, cubed, cubed)
    assert_nearest(model, NearestNeighbors(p=3).fit(X).kneighbors_graph(Q, 20, "distance"), cubed)
    X[r.random(X.shape) < 0.2] = Q[0, :2] = np.nan
    expected = np.nan_to_num(pairwise_distances(Q, X, metric="nan_euclidean"), nan=np.inf)
    assert_nearest(NearestNeighbors(metric="nan_euclidean").fit(X), Q, expected, atol=1e-7)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "sqeuclidean", "cityblock", "jaccard"])
def test_sparse_rows_equal_their_dense_form(metric, signed):
    r = np.random.default_rng(0)
    dense = (r.random((2240, 150)) < 0.6 / np.arange(1, 151)) * r.integers(-2 if signed else 1, 4, (2240, 150)) * 1.0
    X, Q = np.split(dense, [2200])
    X[:, -1] = X[:30] = Q[0] = Q[1] = 0
    Q[1, -1] = 2  # a term that no row has
    expected = np.nan_to_num(cdist(Q, X, metric) if metric != "jaccard" else cdist(Q != 0, X != 0, metric), nan=1.0)
    model = NearestNeighbors(metric=metric).fit(sparse.coo_matrix(X))
    for k in (3, 60):
        assert_nearest(model, sparse.csr_array(Q), expected, k)
        assert_array_equal(model.kneighbors(Q, k)[1], NearestNeighbors(metric=metric).fit(X).kneighbors(Q, k)[1])


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "cityblock"])
def test_sparse_rows_in_extreme_units(metric, unit):
    X = sparse.random_array((300, 40), density=0.2, format="csr", rng=0)
    expected = cdist(X[:9].toarray(), X.toarray(), metric) * (1 if metric == "cosine" else unit)
    assert_nearest(
        NearestNeighbors(metric=metric).fit(X * unit), X[:9] * unit, expected, atol=1e-15 * (metric == "cosine")
    )


def test_very_wide_sparse_rows_are_never_made_dense():
    columns = np.random.default_rng(0).integers(2**31 - 1, size=50)
    X = sparse.csr_array(
        (np.ones(100), np.sort(np.column_stack([columns, np.roll(columns, 1)])).ravel(), np.arange(51) * 2),
        (50, 2**31 - 1),
    )
    assert_allclose(NearestNeighbors(metric="cosine").fit(X).kneighbors(X, 3)[0], np.tile([0, 0.5, 0.5], (50, 1)))


def test_sms_spam_by_cosine(shared):
    import pandas as pd

    table = pd.read_csv(shared / "data" / "sms_spam.csv")
    words = TfidfVectorizer().fit(table.text[:4000])
    model = KNeighborsClassifier(1, metric="cosine").fit(words.transform(table.text[:4000]), table.label[:4000])
    assert model.score(words.transform(table.text[4000:]), table.label[4000:]) > 0.975


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "cosin"}, "Did you mean 'cosine'"),
        ({"p": 0}, "greater than 0"),
        ({"metric_params": {"w": [1, 2]}}, "2 weights or variances, but X has 3 columns"),
        ({"metric_params": {"w": [1, -2, 1]}}, "non-negative"),
        ({"metric_params": {"V": [1, 2, 1]}}, "does not take"),
        ({"metric": "great_circle"}, "2 dimensions"),
        ({"metric": "precomputed"}, "square"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors(**options).fit(np.ones((5, 3)))
