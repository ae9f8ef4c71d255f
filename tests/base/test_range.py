"""Distances, weights and targets at the ends of float64's range.

Multiplying by a power of two rounds nothing, so the answers for small whole numbers say what the right ones are.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier

from nearkin import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    LoessClassifier,
    LoessRegressor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
    ShepardClassifier,
    ShepardRegressor,
    lowess,
)

pytestmark = pytest.mark.filterwarnings("ignore:A distance of about")
ALGORITHMS = ["auto", "brute", "kd_tree", "in_place"]
W, VI = np.array([1, 4, 0.25]), np.array([[2, 1, 0], [1, 2, 0], [0, 0, 1.0]])
# Each metric's arguments, and the power of the data's scale by which its distances grow.
METRICS = {
    "euclidean": ({}, 1),
    "sqeuclidean": ({"metric": "sqeuclidean"}, 2),
    "weighted sqeuclidean": ({"metric": "sqeuclidean", "metric_params": {"w": W}}, 2),
    "manhattan": ({"p": 1}, 1),
    "chebyshev": ({"p": np.inf}, 1),
    "p = 3": ({"p": 3, "metric_params": {"w": W}}, 1),
    "p = 0.5": ({"p": 0.5}, 1),
    "mahalanobis": ({"metric": "mahalanobis", "metric_params": {"VI": VI}}, 1),
    "nan_euclidean": ({"metric": "nan_euclidean"}, 1),
    "cosine": ({"metric": "cosine"}, 0),
    "weighted cosine": ({"metric": "cosine", "metric_params": {"w": W}}, 0),
    "correlation": ({"metric": "correlation"}, 0),
    "braycurtis": ({"metric": "braycurtis"}, 0),
    "canberra": ({"metric": "canberra"}, 0),
}
SCALES = [-1074, -700, 700, 1003]


def sample(rows=300, width=3, largest=2**20):
    """Stored rows, queries, targets, classes and weights, all whole numbers."""
    r = np.random.default_rng(0)
    X, Q = np.split(r.integers(-largest, largest + 1, (rows + 12, width)).astype(float), [rows])
    Q[0] = X[3]
    return X, Q, r.integers(-7, 8, rows).astype(float), r.integers(3, size=rows), r.integers(1, 4, rows).astype(float)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("unit", "options", "distance"),
    [
        (1e200, {"metric": "sqeuclidean"}, np.inf),
        (1e-200, {"metric": "sqeuclidean"}, 0),
        (1e200, {"metric_params": {"w": [1e300]}}, np.inf),
        (1e-200, {"metric_params": {"w": [1e300]}}, 2e-50),
        (1e-200, {"metric_params": {"w": [1e-300]}}, 0),
        (1e5, {"metric_params": {"w": [1e300]}, "p": 3}, 2e105),
        (1, {"metric_params": {"w": [1e200]}, "p": 0.5}, np.inf),
    ],
)
def test_the_nearest_row_is_found_whatever_its_distance(algorithm, unit, options, distance):
    X = np.array([[9], [5], [2], [7]]) * unit
    distances, rows = NearestNeighbors(n_neighbors=4, algorithm=algorithm, **options).fit(X).kneighbors([[0]])
    assert rows.tolist() == [[2, 1, 3, 0]]
    assert_allclose(distances[0, 0], distance, rtol=1e-13)
    assert KNeighborsClassifier(1, algorithm=algorithm, **options).fit(X, list("abcd")).predict([[0]]) == "c"


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", METRICS)
def test_the_scale_of_the_data_changes_no_neighbour(name, scale):
    options, degree = METRICS[name]
    X, Q, *_ = sample(30 if name == "weighted cosine" else 1100)  # SciPy takes that one a pair at a time.
    distances, rows = NearestNeighbors(n_neighbors=len(X), **options).fit(X).kneighbors(Q)
    with np.errstate(over="ignore"):
        distances = np.ldexp(distances, degree * scale)
    layouts = [(each, np.asarray) for each in ALGORITHMS]
    layouts += [("auto", sparse.csr_array)] * (name in ("euclidean", "sqeuclidean", "manhattan", "cosine"))
    for algorithm, layout in layouts:
        model = NearestNeighbors(algorithm=algorithm, **options).fit(layout(np.ldexp(X, scale)))
        for k in (4, len(X) - 1):
            found = model.kneighbors(layout(np.ldexp(Q, scale)), k)
            assert_array_equal(found[1], rows[:, :k])
            assert_allclose(found[0], distances[:, :k], rtol=1e-12, atol=1e-323 if degree else 1e-15)


@pytest.mark.parametrize("scale", [-1070, 1020])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "sqeuclidean", "hamming", "jaccard", "cosine", "dice"])
def test_the_scale_of_the_column_weights_changes_no_neighbour(metric, scale):
    X, Q, *_ = sample(width=12, largest=2)
    w = np.arange(12) % 3 * 2.0
    plain, scaled = (NearestNeighbors(metric=metric, metric_params={"w": each}) for each in (w, np.ldexp(w, scale)))
    assert_array_equal(scaled.fit(X).kneighbors(Q)[1], plain.fit(X).kneighbors(Q)[1])


def test_tiny_angles_keep_their_order():
    X = np.array([[9, 0], [0, 5], [2, 0], [7, 0]]) * 1e-200
    distances, rows = NearestNeighbors(n_neighbors=2, metric="haversine").fit(X).kneighbors([[0, 0]])
    assert rows.tolist() == [[2, 1]]
    assert_allclose(distances, [[2e-200, 5e-200]])


def test_a_radius_of_zero_holds_only_equal_rows():
    model = NearestNeighbors(metric="sqeuclidean").fit([[1e-200], [0], [1]])
    assert model.radius_neighbors([[0]], 0, return_distance=False)[0].tolist() == [1]


def test_distances_that_no_scale_can_hold_are_refused():
    model = NearestNeighbors(n_neighbors=4, metric="sqeuclidean").fit([[2e-300], [1e-300], [2e300], [1e300]])
    with pytest.raises(ValueError, match="beyond the range of float64"):
        model.kneighbors([[0]])


def test_a_distance_that_cannot_be_shown_is_named():
    model = KNeighborsClassifier(1, metric="sqeuclidean").fit([[9e200], [2e200]], [0, 1])
    with pytest.warns(RuntimeWarning, match="about 1e401 lies beyond the range of float64"):
        model.kneighbors([[0]])
    with pytest.raises(ValueError, match="about 1e401 lies beyond the range of float64"):
        model.explain([[0]])


def answers(model, X, y, Q, weights=None):
    model = clone(model).fit(X, y, sample_weight=weights)
    return model.predict_proba(Q) if is_classifier(model) else model.predict(Q)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
@pytest.mark.parametrize(
    "model",
    [
        KNeighborsRegressor(weights="distance"),
        KNeighborsClassifier(4, weights="tricube"),
        ShepardRegressor(),
        ShepardRegressor(n_neighbors=7),
        ShepardClassifier(1),
    ],
    ids=repr,
)
def test_the_scale_of_the_data_changes_no_prediction(model, metric, scale):
    X, Q, values, classes, _ = sample()
    model, y = clone(model).set_params(metric=metric), classes if is_classifier(model) else values
    assert_allclose(answers(model, np.ldexp(X, scale), y, np.ldexp(Q, scale)), answers(model, X, y, Q), atol=1e-12)


def test_votes_of_1e308_are_shared():
    model = KNeighborsClassifier(3).fit([[0], [1], [2]], [0, 0, 1], sample_weight=[1e308] * 3)
    assert_allclose(model.predict_proba([[1]]), [[2 / 3, 1 / 3]])
    assert_allclose(model.explain([[1]]).to_frame().weight, 1 / 3)
    for options in ({"class_weight": {0: 1e308, 1: 1e308}}, {"weights": lambda distances: distances * 0 + 1e308}):
        model = KNeighborsClassifier(3, **options).fit([[0], [1], [2]], [0, 0, 1], sample_weight=[4] * 3)
        assert_allclose(model.predict_proba([[1]]), [[2 / 3, 1 / 3]])


WEIGHING = [
    KNeighborsRegressor(weights="gaussian"),
    KNeighborsRegressor(metric="cosine"),
    KNeighborsClassifier(weights="distance", class_weight="balanced"),
    RadiusNeighborsRegressor(4.0),
    RadiusNeighborsClassifier(0.1, outlier_label="most_frequent"),
    ShepardRegressor(),
    ShepardRegressor("auto", n_neighbors=9),
    ShepardClassifier(),
    LoessRegressor(degree=1),
    LoessRegressor(0.9, 1, robust_iterations=1, surface="interpolate"),
    LoessClassifier(),
]


@pytest.mark.parametrize(
    ("weight_scale", "target_scale"), [(1022, 0), (0, 1021), (1022, 1021), (-1074, 0), (-700, -700)]
)
@pytest.mark.parametrize(("rows", "width"), [(60, 2), (2100, 1)], ids=["distinct", "copies"])
@pytest.mark.parametrize("model", WEIGHING, ids=repr)
def test_the_scales_of_weights_and_targets_change_no_prediction(model, rows, width, weight_scale, target_scale):
    X, Q, values, classes, weights = sample(rows, width, largest=6)
    Q[1:] += 0.25
    if getattr(model, "metric", "") == "cosine":  # Most documents share no term with a query.
        X, Q = (sparse.eye_array(count, 40, format="csr") for count in (rows, 12))
    y, target_scale = (classes, 0) if is_classifier(model) else (values, target_scale)
    found = answers(model, X, np.ldexp(y, target_scale) if target_scale else y, Q, np.ldexp(weights, weight_scale))
    assert_allclose(np.ldexp(found, -target_scale), answers(model, X, y, Q, weights), atol=1e-9, equal_nan=False)


@pytest.mark.parametrize(("weight_scale", "target_scale"), [(1020, 0), (0, 1019), (-1060, 0), (-700, -700)])
def test_loess_statistics_scale_with_weights_and_targets(weight_scale, target_scale):
    X, Q, y, _, weights = sample(80, 1)

    def statistics(weight_scale, target_scale):
        model = LoessRegressor("auto").fit(X, np.ldexp(y, target_scale), np.ldexp(weights, weight_scale))
        scaled = (
            *model.predict(Q, return_std=True),
            model.gradient(Q)[:, 0],
            model.predict_interval(Q, 0.5, "confidence")[:, 0],
        )
        return *np.ldexp(scaled, -target_scale), model.explain(Q).to_frame().weight, model.df_, model.span_

    for found, expected in zip(statistics(weight_scale, target_scale), statistics(0, 0), strict=True):
        assert_allclose(found, expected, rtol=1e-9, equal_nan=False)


@pytest.mark.parametrize("scale", [-1000, 1021])
def test_lowess_scales_with_its_targets(scale):
    X, _, y, *_ = sample(80, 1)
    assert_allclose(np.ldexp(lowess(np.ldexp(y, scale), X[:, 0])[:, 1], -scale), lowess(y, X[:, 0])[:, 1], atol=1e-12)


def test_a_line_that_leaves_the_range_is_refused():
    x, y = np.arange(10.0), np.arange(10) * 1e307
    assert_allclose(LoessRegressor(degree=1).fit(x[:, None], y).predict([[12]]), 1.2e308)
    with pytest.raises(ValueError, match=r"row 1 .*beyond the range of float64"):
        LoessRegressor(degree=1).fit(x[:, None], y).predict([[12], [40]])
    with pytest.raises(ValueError, match="beyond the range of float64"):
        lowess(y, x, xvals=[40])
