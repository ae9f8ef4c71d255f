import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import log_loss, make_scorer, median_absolute_error, roc_auc_score
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import KNeighborsClassifier, KNeighborsRegressor, LeaveOneOutSearch, RadiusNeighborsRegressor
from nearkin.store.lookup import Lookup

r = np.random.default_rng(0)
X = r.integers(4, size=(30, 2)) * 1.0
y = X.sum(axis=1) + r.normal(size=30)
labels = np.where(y > 3, "high", "low")
GRID = {"n_neighbors": [1, 7], "weights": ["distance", "tricube"], "p": [1, 2]}


@pytest.mark.parametrize(
    ("estimator", "grid", "targets", "scoring"),
    [
        (KNeighborsClassifier(), GRID, labels, None),
        (KNeighborsClassifier(ties="first"), {"n_neighbors": [2, 4], "class_weight": [None, "balanced"]}, labels, None),
        (
            KNeighborsRegressor(),
            [{"n_neighbors": [3, 9]}, {"metric": ["chebyshev", "seuclidean"]}],
            y,
            "neg_mean_squared_error",
        ),
        (
            RadiusNeighborsRegressor(),
            {"radius": [1.5, 3], "weights": ["uniform", "gaussian"]},
            y,
            "neg_mean_absolute_error",
        ),
        (
            make_pipeline(StandardScaler(), KNeighborsClassifier()),
            {"kneighborsclassifier__n_neighbors": [1, 4]},
            labels,
            None,
        ),
    ],
)
def test_equals_refitting_without_each_row(estimator, grid, targets, scoring):
    ours = LeaveOneOutSearch(estimator, grid, scoring=scoring).fit(X, targets)
    theirs = GridSearchCV(estimator, grid, scoring=scoring, cv=LeaveOneOut()).fit(X, targets)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key in ("mean_test_score", "std_test_score"):
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key])
    assert ours.best_params_ == theirs.best_params_
    assert_array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize(
    ("estimator", "targets", "scoring", "method", "score"),
    [
        (KNeighborsClassifier(), labels, "neg_log_loss", "predict_proba", lambda *pair: -log_loss(*pair)),
        (KNeighborsClassifier(), labels, "roc_auc", "predict_proba", lambda true, p: roc_auc_score(true, p[:, 1])),
        (KNeighborsRegressor(), y, make_scorer(median_absolute_error), "predict", median_absolute_error),
    ],
)
def test_any_scorer_sees_all_rows_at_once(estimator, targets, scoring, method, score):
    search = LeaveOneOutSearch(estimator, {"n_neighbors": [3, 8]}, scoring=scoring).fit(X, targets)
    for setting, found in zip(search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True):
        answers = cross_val_predict(clone(estimator).set_params(**setting), X, targets, cv=LeaveOneOut(), method=method)
        assert_allclose(found, score(targets, answers))
    assert search.best_score_error_ > 0


def test_one_search_serves_each_metric(monkeypatch):
    searches, voters = [], Lookup.voters
    monkeypatch.setattr(
        Lookup, "voters", lambda self, *a, **named: searches.append(self.k) or voters(self, *a, **named)
    )
    LeaveOneOutSearch(KNeighborsRegressor(), GRID).fit(X, y)
    assert searches == [8, 8]


def test_the_one_standard_error_choice_is_the_smoothest_that_is_close():
    search = LeaveOneOutSearch(KNeighborsRegressor(), {"n_neighbors": range(1, 30)}).fit(X, y)
    close = search.cv_results_["mean_test_score"] >= search.best_score_ - search.best_score_error_
    assert search.one_se_params_ == {"n_neighbors": search.cv_results_["param_n_neighbors"][close].max()}
    assert search.best_params_["n_neighbors"] < search.one_se_params_["n_neighbors"] < 29


def test_spans_of_time_are_ordered_by_smoothness_too():
    hours = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=60, freq="h")})
    noise = np.random.default_rng(0).normal(size=60)
    by_text = LeaveOneOutSearch(RadiusNeighborsRegressor(), {"radius": ["12h", "59h", "20h", "30h"]}).fit(hours, noise)
    scores = dict(zip(["12h", "59h", "20h", "30h"], by_text.cv_results_["mean_test_score"], strict=True))
    close = [radius for radius, score in scores.items() if score >= by_text.best_score_ - by_text.best_score_error_]
    assert by_text.best_params_ != by_text.one_se_params_ == {"radius": max(close)}


def test_a_fit_without_refit_forgets_the_earlier_model():
    X, y = np.arange(8.0)[:, None], np.arange(8.0)
    search = LeaveOneOutSearch(KNeighborsRegressor(), {"n_neighbors": [1, 2]}).fit(X, y)
    search.set_params(refit=False).fit(X, -y)
    with pytest.raises(ValueError, match="no best_estimator_"):
        search.predict(X)


def test_a_classifier_is_scored_among_the_allowed_rows():
    X, y = np.arange(8.0)[:, None], np.array(list("aaaabbbb"))
    search = LeaveOneOutSearch(KNeighborsClassifier(), {"n_neighbors": [1]}).fit(X, y)
    assert search.score(X, y, among=[0, 1]) == 0.5


def test_impossible_settings_score_nan_and_all_impossible_is_an_error():
    with pytest.warns(FitFailedWarning, match="1 of 3 settings.*n_neighbors = 30"):
        search = LeaveOneOutSearch(KNeighborsRegressor(), {"n_neighbors": [3, 30, 5]}).fit(X, y)
    assert search.cv_results_["rank_test_score"][1] == 3
    with pytest.raises(ValueError, match="n_neighbors = 99"):
        LeaveOneOutSearch(KNeighborsRegressor(), {"n_neighbors": [99]}).fit(X, y)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [LeaveOneOutSearch(kind(), {"n_neighbors": [1, 3]}) for kind in (KNeighborsClassifier, KNeighborsRegressor)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_neighbours_too_many_to_keep_give_the_same_scores(monkeypatch):
    search = LeaveOneOutSearch(KNeighborsClassifier(), GRID, scoring="neg_brier_score", refit=False)
    expected = search.fit(X, y > 3).cv_results_["mean_test_score"]
    monkeypatch.setattr("nearkin.neighbors.combiners._MOST_KEPT", 45)
    monkeypatch.setattr("nearkin.neighbors.combiners._MOST_ANSWER_CELLS", 180)
    assert_array_equal(search.fit(X, y > 3).cv_results_["mean_test_score"], expected)


def test_refitting_for_probabilities_keeps_class_weights_on_their_classes():
    model, classes = KNeighborsClassifier(class_weight={1: 9}), 1 + (y > 3)
    scores = [
        LeaveOneOutSearch(each, {}, scoring="neg_log_loss").fit(X, classes).best_score_
        for each in (model, make_pipeline(model))
    ]
    assert_allclose(*scores)


def test_any_sparse_format_and_any_unit():
    def best(model, *data):
        return LeaveOneOutSearch(model, {"n_neighbors": [1, 7]}).fit(*data).best_score_

    both = np.c_[y > 3, y > 2] * 1
    assert best(KNeighborsClassifier(), sparse.coo_matrix(X), sparse.csr_array(both)) == best(
        KNeighborsClassifier(), X, both
    )
    assert_allclose(best(KNeighborsRegressor(), X, y * 1e-200), best(KNeighborsRegressor(), X, y))
