import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_wine, make_blobs
from sklearn.manifold import TSNE, trustworthiness
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin

ESTIMATORS = [
    nearkin.NearestNeighbors(),
    nearkin.KNeighborsClassifier(),
    nearkin.KNeighborsRegressor(),
    nearkin.KNeighborsRegressor(metric="precomputed"),
    nearkin.RadiusNeighborsClassifier(10.0, weights="inverse_square"),
    nearkin.RadiusNeighborsRegressor(),
    nearkin.KNeighborsTransformer(),
    nearkin.RadiusNeighborsTransformer(),
]


def expected_failures(estimator):
    if isinstance(estimator, nearkin.RadiusNeighborsClassifier):
        return {"check_class_weight_classifiers": "Its blobs are so wide that some queries have no row in reach."}
    if isinstance(estimator, nearkin.KNeighborsClassifier | nearkin.KNeighborsRegressor):
        reason = "A row's weight scales its vote and does not count towards k, so it differs from repeating the row."
        failures = {f"check_sample_weight_equivalence_on_{form}_data": reason for form in ("dense", "sparse")}
        if estimator.metric == "precomputed":
            failures = dict.fromkeys(
                ["check_fit_score_takes_y", "check_n_features_in_after_fitting"],
                "It calls partial_fit, and a matrix of distances cannot grow by rows alone.",
            )
            failures["check_estimators_nan_inf"] = "Its queries have the wrong width too, which is reported first."
        return failures
    return {}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_inside_pipeline_grid_search_and_calibration():
    X, y = load_wine(return_X_y=True)

    def search(module):
        pipeline = make_pipeline(StandardScaler(), module.KNeighborsClassifier(weights="distance"))
        return GridSearchCV(pipeline, {"kneighborsclassifier__n_neighbors": [1, 5, 9]}).fit(X, y)

    ours, theirs = search(nearkin), search(neighbors)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    calibrated = [
        CalibratedClassifierCV(each.best_estimator_).fit(X, y).predict_proba(X + 0.1) for each in (ours, theirs)
    ]
    assert_allclose(*calibrated, atol=1e-6)


def test_graphs_feed_dbscan_and_tsne():
    X, _ = make_blobs(150, n_features=4, random_state=0)
    clusters = make_pipeline(nearkin.RadiusNeighborsTransformer(radius=1.5), DBSCAN(1.5, metric="precomputed"))
    assert_array_equal(clusters.fit_predict(X), DBSCAN(1.5).fit_predict(X))
    tsne = TSNE(metric="precomputed", init="random", perplexity=10, max_iter=400, random_state=0)
    embedded = make_pipeline(nearkin.KNeighborsTransformer(n_neighbors=31), tsne).fit_transform(X)
    assert trustworthiness(X, embedded) > 0.95


@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize(("function", "size"), [("kneighbors_graph", 4), ("radius_neighbors_graph", 0.4)])
def test_graph_functions_equal_scikit_learns(function, size, mode, include_self):
    X = np.random.default_rng(0).random((40, 3))
    ours, theirs = (
        getattr(each, function)(X, size, mode=mode, include_self=include_self) for each in (nearkin, neighbors)
    )
    assert type(ours) is type(theirs)
    assert_allclose(ours.toarray(), theirs.toarray())
