import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin
from nearkin import LeaveOneOutSearch, ShepardClassifier, ShepardRegressor
from nearkin.neighbors import inverse_distance as shepard
from nearkin.neighbors.shepard import trial_rows


def influence(distances, power, weights=None, k=None, radius=np.inf, quorum=1):
    """The obvious version, for distances without ties at the k-th place."""
    result = np.zeros(distances.shape)
    for row, d in zip(result, distances, strict=True):
        near = np.array([each for each in np.argsort(d)[:k] if d[each] <= radius and d[each] < np.inf], dtype=int)
        if len(near) < quorum:
            row[:] = np.nan
            continue
        row[near] = 1 if weights is None else weights[near]
        voters = np.flatnonzero(row)
        nearest = d[voters].min()
        row[voters] *= (d[voters] == 0) if nearest == 0 and power else (nearest / d[voters]) ** power
        row /= row.sum()
    return result


def kilometres(queries, sites):
    def on_sphere(degrees):
        north, east = np.radians(degrees).T
        return np.column_stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])

    a, b = on_sphere(queries), on_sphere(sites)
    return 2 * 6371.0088 * np.arctan2(cdist(a, b), cdist(a, -b))


def without_diagonal(distances):
    return np.where(np.eye(len(distances), dtype=bool), np.inf, distances)


@pytest.fixture
def data():
    r = np.random.default_rng(0)
    return r.normal(size=(301, 3)), r.normal(5, 1, size=(301, 2)), r.uniform(0.1, 3, 301), r.normal(size=(37, 3))


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(shepard, "_RUN_ROWS", 130)


@parametrize_with_checks([ShepardRegressor(), ShepardClassifier()])
def test_contract(estimator, check):
    check(estimator)


GSTAT = {
    "idp1_all": {"power": 1},
    "idp2_all": {},
    "idp3_all": {"power": 3},
    "idp2_nmax12": {"n_neighbors": 12},
    "idp3_nmax12": {"power": 3, "n_neighbors": 12},
    "idp2_maxdist300": {"radius": 300},
    "idp2_nmax12_nmin3_maxdist300": {"n_neighbors": 12, "min_neighbors": 3, "radius": 300},
}


@pytest.mark.parametrize("case", GSTAT)
def test_matches_gstat(shared, case):
    meuse = pd.read_csv(shared / "data/meuse.csv")
    grid, left_out = (pd.read_csv(shared / f"reference/idw_meuse_{name}.csv") for name in ("grid", "loo"))
    model = ShepardRegressor(**GSTAT[case]).fit(meuse[["x", "y"]], meuse.zinc)
    if case.endswith("nmax12"):  # The 12th and 13th samples are equally far from this cell.
        grid = grid.drop(1742)
    assert_allclose(model.predict(grid[["x", "y"]]), grid[case], rtol=1e-12)
    assert_allclose(model.predict(None), left_out[case], rtol=1e-12)


@pytest.mark.parametrize("power", [0, 0.3, 1, 2, 2.5, 3, 4, 17, 5000])
@pytest.mark.parametrize("outputs", [0, slice(None)])
def test_all_rows(data, short_runs, power, outputs):
    X, y, weights, queries = data
    y, weights[::7] = y[:, outputs], 0
    model = ShepardRegressor(power).fit(X, y, weights)
    assert_allclose(model.predict(queries), influence(cdist(queries, X), power, weights) @ y, rtol=1e-11)
    assert_allclose(model.predict(None), influence(without_diagonal(cdist(X, X)), power, weights) @ y, rtol=1e-11)
    if power:
        assert_allclose(model.predict(X[:20]), influence(cdist(X[:20], X), power, weights) @ y, rtol=1e-11)


@pytest.mark.parametrize(
    ("metric", "params"),
    [
        ("cityblock", {"w": [1, 0, 3]}),
        ("chebyshev", {}),
        ("sqeuclidean", {}),
        ("minkowski", {"w": [1, 0.5, 3]}),
        ("minkowski", {"p": 3}),
        ("cosine", {}),
        ("mahalanobis", {"VI": np.eye(3) + 0.4}),
        ("canberra", {}),
    ],
)
def test_metrics(data, short_runs, metric, params):
    X, y, _, queries = data
    model = ShepardRegressor(3, metric=metric, p=None if "p" in params else 2, metric_params=params).fit(X, y)
    assert_allclose(model.predict(queries), influence(cdist(queries, X, metric, **params), 3) @ y, rtol=1e-11)


def test_other_forms_of_input(data):
    X, y, _, queries = data
    expected = influence(cdist(queries, X), 2) @ y
    assert_allclose(ShepardRegressor().fit(sparse.csr_array(X), y).predict(queries), expected)
    assert_allclose(ShepardRegressor().fit(X, y).predict(sparse.csr_array(queries)), expected)
    assert_allclose(ShepardRegressor(metric="precomputed").fit(cdist(X, X), y).predict(cdist(queries, X)), expected)
    assert_allclose(ShepardRegressor(metric=lambda a, b: np.linalg.norm(a - b)).fit(X, y).predict(queries), expected)
    single = X.astype(np.float32)
    assert_allclose(ShepardRegressor().fit(single, y).predict(queries), influence(cdist(queries, single), 2) @ y)
    model = ShepardRegressor(metric="nan_euclidean").fit([[1, np.nan], [np.nan, 5], [np.nan, 6]], [10, 500, 900])
    assert_array_equal(model.predict([[1.5, np.nan], [np.nan, np.nan]]), [10, np.nan])


@pytest.mark.parametrize("reach", [{}, {"n_neighbors": 9}, {"radius": 2500}])
def test_great_circle(reach):
    r = np.random.default_rng(0)
    sites, queries = r.uniform([-90, -180], [90, 360], (2, 400, 2))
    y, distances = r.uniform(1, 2, 400), kilometres(queries, sites)
    expected = influence(distances, 1.5, k=reach.get("n_neighbors"), radius=reach.get("radius", np.inf)) @ y
    model = ShepardRegressor(1.5, metric="great_circle", **reach).fit(sites, y)
    assert_allclose(model.predict(queries), expected, rtol=1e-11)
    if not reach:
        model = ShepardRegressor(1.5, metric="haversine").fit(np.radians(sites), y)
        assert_allclose(model.predict(np.radians(queries)), expected, rtol=1e-11)


def test_date_line_poles_and_centimetres():
    model = ShepardRegressor(metric="great_circle").fit([[0, 179], [0, -178], [90, 10]], [10, 20, 30])
    assert_array_equal(model.predict([[0, -181], [0, 182], [90, -77]]), [10, 20, 30])
    model.fit([[50, 180 - 2.0**-23], [50, -180 + 2.0**-22]], [10, 20])
    assert_allclose(model.predict([[50, 180], [50, -180]]), 12, rtol=1e-12)


def test_quakes_in_either_convention(shared):
    quakes = pd.read_csv(shared / "data/quakes.csv")
    sites = quakes[["lat", "long"]].to_numpy()
    folded = np.column_stack([sites[:, 0], (sites[:, 1] + 180) % 360 - 180])
    expected = influence(without_diagonal(kilometres(sites, sites)), 2) @ quakes.depth
    assert_allclose(ShepardRegressor(metric="great_circle").fit(folded, quakes.depth).predict(None), expected, 1e-9)


@pytest.mark.parametrize("reach", [{}, {"n_neighbors": 3}, {"radius": 10}])
def test_hard_cases(reach):
    model = ShepardRegressor(**reach).fit([[5e5, 5.4e6 + north] for north in (0.2, 1.2, 2.2)], [0, 100, 0])
    assert_allclose(model.predict([[5e5, 5.4e6 + 0.8]]), 65.5274888, rtol=1e-8)
    assert model.fit([[0], [0], [3]], [2, 8, 50]).predict([[0]]) == 5
    assert model.fit([[0], [0], [3]], [2, 8, 50], [0, 0, 1]).predict([[0]]) == 50


@given(st.integers(-300, 300), st.integers(-290, 290), st.integers(-9, 9), st.sampled_from([0.5, 2, 3, 400]))
def test_units_do_not_matter(distance, target, weight, power):
    X, y, queries = np.array([[0, 9.0], [5, 1], [2, 2], [7, 0]]), np.array([1, 2, 4, 8.0]), np.array([[0, 0], [5, 1.0]])
    model = ShepardRegressor(power).fit(X * 10.0**distance, y * 10.0**target, 10.0**weight)
    expected = influence(cdist(queries, X), power) @ y * 10.0**target
    assert_allclose(model.predict(queries * 10.0**distance), expected, rtol=1e-11)


def test_extremes_beside_ordinary_values(short_runs):
    X, y = np.append(np.arange(1.0, 200), [1e-200, -2e-200, 1e200])[:, None], np.arange(202.0)
    queries = np.array([[0], [3.5], [1e-300], [2e200], [-1e250]])
    assert_allclose(ShepardRegressor().fit(X, y).predict(queries), influence(np.abs(queries - X.T), 2) @ y)


def test_one_row():
    model = ShepardRegressor("auto").fit([[1]], [7])
    assert model.power_ == 2
    assert_array_equal(model.predict([[1], [9]]), [7, 7])
    assert np.isnan(model.predict(None))


@pytest.mark.parametrize("power", [2, 2.7])
def test_batch_and_threads_change_nothing(power):
    r = np.random.default_rng(0)
    X, y, queries = r.random((40_000, 2)), r.random(40_000), r.random((100, 2))
    queries[5] = X[5]
    whole = ShepardRegressor(power, n_jobs=3).fit(X, y).predict(queries)
    alone = ShepardRegressor(power, n_jobs=1).fit(X, y)
    assert_array_equal(np.concatenate([alone.predict(each[None]) for each in queries[:11]]), whole[:11])


@pytest.mark.parametrize(("k", "radius", "quorum"), [(7, None, 1), (None, 0.7, 4), (5, 0.6, 2), (None, None, 302)])
def test_neighbourhoods(data, k, radius, quorum):
    X, y, weights, queries = data
    model = ShepardRegressor(1.5, n_neighbors=k, radius=radius, min_neighbors=quorum).fit(X, y, weights)
    expected = influence(cdist(queries, X), 1.5, weights, k, radius or np.inf, quorum) @ y
    assert np.isnan(expected).any() == (quorum > 1)
    assert_allclose(model.predict(queries), expected)


@pytest.mark.parametrize("reach", [{}, {"n_neighbors": 9}])
def test_classifier(data, short_runs, reach):
    X, y, weights, queries = data
    labels = np.array(["b", "a", "c"])[(y * 3).astype(int) % 3]
    model = ShepardClassifier(3, class_weight={"a": 2}, **reach).fit(X, labels[:, 0], weights)
    weights = weights * np.where(labels[:, 0] == "a", 2, 1)
    expected = influence(cdist(queries, X), 3, weights, reach.get("n_neighbors")) @ (labels[:, :1] == model.classes_)
    assert_allclose(model.predict_proba(queries), expected)
    assert_array_equal(model.predict(queries), model.classes_[expected.argmax(axis=1)])
    frame = model.explain(queries).to_frame()
    assert_allclose(frame.pivot_table("weight", "query", "target", "sum", fill_value=0), expected)
    both = ShepardClassifier(**reach).fit(X, labels).predict_proba(queries)
    assert_array_equal(both[1], ShepardClassifier(**reach).fit(X, labels[:, 1]).predict_proba(queries))


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_tied_vote_goes_to_the_nearer_class(names):
    X, y = [[0.3], [-0.6], [0.6], [-0.6], [0.6]], [names[0], *[names[1]] * 4]
    assert ShepardClassifier().fit(X, y).predict([[0]]) == names[0]
    assert ShepardClassifier(ties="first").fit(X, y).predict([[0]]) == "a"


def test_classifier_out_of_reach():
    model = ShepardClassifier(radius=1).fit([[0], [5], [6], [7]], ["a", "b", "b", "b"])
    assert_allclose(model.predict_proba([[0.5], [50]]), [[1, 0], [0.25, 0.75]])


@pytest.mark.parametrize("estimator", [ShepardRegressor(), ShepardClassifier(class_weight="balanced")])
def test_leave_one_out_equals_refitting(data, estimator):
    X, y = data[0][:25].round(), data[1][:25, 0] > 5
    method = "predict" if isinstance(estimator, ShepardRegressor) else "predict_proba"
    settings = [{}, {"n_neighbors": 3}, {"radius": 2.1, "power": 1}, {"power": 4}, {"n_neighbors": 6, "radius": 2.5}]
    for setting, result in zip(settings, clone(estimator).fit(X, y)._leave_one_out(settings), strict=True):
        model = clone(estimator).set_params(**setting)
        refits = [getattr(model.fit(np.delete(X, at, 0), np.delete(y, at)), method)(X[[at]]) for at in range(25)]
        assert_allclose(result, np.concatenate(refits))


@pytest.mark.parametrize("k", [None, 20])
def test_auto_power_has_the_least_leave_one_out_error(data, k):
    X, y = data[0], np.sin(data[0][:, 0]) + 0.3 * data[1][:, 0]
    distances, labels = without_diagonal(cdist(X, X)), y > 1.5
    for model, target in ((ShepardRegressor, y), (ShepardClassifier, labels)):
        chosen = model("auto", n_neighbors=k).fit(X, target).power_
        powers = [chosen, *np.arange(0.5, 9, 0.5)]
        errors = [np.mean((influence(distances, power, k=k) @ target - target) ** 2) for power in powers]
        assert errors[0] <= min(errors) * 1.001
    assert ShepardRegressor("auto").fit(X, y * 1e200).power_ == ShepardRegressor("auto").fit(X, y).power_
    assert ShepardRegressor("auto", n_neighbors=k).fit(X, np.full(len(X), 0.1)).power_ == 2


def test_auto_power_from_a_sample_of_many_rows():
    r = np.random.default_rng(0)
    X = r.random((9000, 2))
    assert len(trial_rows(len(X), len(X))) < len(X)
    assert ShepardRegressor("auto").fit(X, np.sin(9 * X[:, 0])).power_ > 3
    assert ShepardRegressor("auto").fit(X, r.normal(size=len(X))).power_ < 1.5


def test_search_sweeps_power_and_neighbourhood(data):
    X, y = data[0], data[1][:, 0] + data[0][:, 0]
    grid = {"power": [1, 3], "n_neighbors": [None, 5]}
    results = LeaveOneOutSearch(ShepardRegressor(), grid, scoring="neg_mean_squared_error").fit(X, y).cv_results_
    for setting, score in zip(results["params"], results["mean_test_score"], strict=True):
        weights = influence(without_diagonal(cdist(X, X)), setting["power"], k=setting["n_neighbors"])
        assert_allclose(-score, np.mean((weights @ y - y) ** 2))


@pytest.mark.parametrize("reach", [{}, {"n_neighbors": 4}, {"radius": 3, "min_neighbors": 2}])
def test_explanation_reproduces_the_prediction(data, reach):
    X, y, weights, queries = data
    model = ShepardRegressor(**reach).fit(X, y[:, 0], weights)
    frame = model.explain(queries).to_frame()
    assert_allclose((frame.weight * frame.target).groupby(frame["query"]).sum(), model.predict(queries), rtol=1e-12)


def test_huge_explanation_is_refused():
    with pytest.raises(ValueError, match="5,000 queries by all 5,000 rows"):
        ShepardRegressor().fit(np.arange(5000)[:, None], np.arange(5000)).explain(None)


@pytest.mark.parametrize("estimator", [ShepardRegressor(), ShepardRegressor("auto"), ShepardClassifier("auto")])
def test_changing_and_storing(data, short_runs, tmp_path, estimator):
    X, y, _, queries = data
    y = y[:, 0].round()
    y[7], y[299] = -1, 99
    model = clone(estimator).fit(X[:295], y[:295]).add(X[295:], y[295:]).remove([7, 140, 296])
    kept, queries = np.delete(np.arange(301), [7, 140, 296]), np.vstack([queries, X[[7, 296, 299]]])
    fresh = clone(estimator).set_params(power=model.power_).fit(X[kept], y[kept])
    nearkin.save(model, tmp_path / "model.nearkin")
    for each in (model, nearkin.load(tmp_path / "model.nearkin"), pickle.loads(pickle.dumps(model))):
        assert_allclose(each.predict(queries), fresh.predict(queries), rtol=1e-12)
        assert_allclose(each.predict(None), fresh.predict(None), rtol=1e-12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"power": -1}, "power must be a non-negative"),
        ({"power": "best"}, "or 'auto'"),
        ({"radius": -1}, "radius must be"),
        ({"n_neighbors": 0}, "n_neighbors must be"),
        ({"n_neighbors": 2, "min_neighbors": 3}, "min_neighbors = 3 exceeds n_neighbors = 2"),
        ({"n_neighbors": 4}, "n_neighbors = 4, n_samples_fit = 3"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        ShepardRegressor(**settings).fit([[0], [1], [2]], [1, 2, 3]).predict([[0]])
