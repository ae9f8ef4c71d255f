"""What the eager models share: explanations, model files and the leave-one-out shortcut."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, LeaveOneOut, ParameterGrid, cross_val_predict

import nearkin
from nearkin import LeastSquaresRegressor, LeaveOneOutSearch, RBFInterpolant, RBFNetworkClassifier, RBFNetworkRegressor

REGRESSORS = [
    LeastSquaresRegressor(3),
    LeastSquaresRegressor(2, alpha=0.1, interactions=False),
    RBFNetworkRegressor(random_state=0),
    RBFNetworkRegressor(10, normalize=True, standardize=True, random_state=0),
    RBFInterpolant(),
    RBFInterpolant("gaussian"),
    RBFInterpolant("quintic", n_neighbors=15),
]


def sample(rows=40, seed=0):
    X = np.random.default_rng(seed).uniform(0, 3, (rows, 2))
    return X, np.sin(X[:, 0]) + X[:, 0] * X[:, 1]


@pytest.mark.parametrize("offset", [0, 1.7e9])
@pytest.mark.parametrize("model", REGRESSORS, ids=repr)
def test_contributions_add_up_to_the_prediction(model, offset):
    (X, y), queries = sample(), sample(6, seed=1)[0] + offset
    model = clone(model).fit(X + offset, y)
    explanation = model.explain(queries)
    frame = explanation.to_frame()
    assert_array_equal(explanation.predictions, model.predict(queries))
    assert_array_equal(frame["contribution"], frame["value"] * frame["weight"])
    assert_allclose(frame.groupby("query")["contribution"].sum(), explanation.predictions, rtol=0, atol=1e-9)


@pytest.mark.parametrize("model", REGRESSORS[::2], ids=repr)
def test_contributions_to_several_outputs(model):
    X, y = sample()
    model = clone(model).fit(X, np.column_stack([y, -(y**2)]))
    sums = model.explain(X[:3] + 0.1).to_frame().groupby("query")[["contribution_0", "contribution_1"]].sum()
    assert_allclose(sums, model.predict(X[:3] + 0.1), rtol=1e-9)


@pytest.mark.parametrize("classes", [2, 4])
def test_contributions_add_up_to_the_deciding_score(classes):
    X, y = sample()
    model = RBFNetworkClassifier(10, random_state=0).fit(X, pd.qcut(y, classes, labels=False))
    scores, explanation = model.decision_function(X), model.explain(X)
    assert_array_equal(explanation.predictions, model.predict(X))
    expected = scores if classes == 2 else scores[np.arange(40), model.predict(X)]
    assert_allclose(explanation.to_frame().groupby("query")["contribution"].sum(), expected, rtol=0, atol=1e-9)


def test_terms_are_named_and_centred_only_where_they_must_be():
    t = np.arange(10.0)
    plain = LeastSquaresRegressor(2).fit(pd.DataFrame({"t": t}), 5 + t**2).explain(pd.DataFrame({"t": [3]})).to_frame()
    assert list(plain["term"]) == ["1", "t", "t^2"]
    assert_allclose(plain["contribution"], [5, 0, 9], atol=1e-12)
    far = LeastSquaresRegressor().fit(1.7e9 + t[:, None], 3 * t).explain([[1.7e9]])
    assert "((x0 - 1700000004.5) / 8)" in repr(far)


@pytest.mark.parametrize(("k", "ids"), [(None, [-1, 3, 1, 4]), (2, [-1, 1, 4])])
def test_sites_keep_the_number_of_their_first_row(k, ids):
    model = RBFInterpolant(n_neighbors=k).fit([[9], [5], [5], [0], [7]], [1, 2, 3, 4, 5], [0, 1, 1, 1, 1])
    frame = model.explain([[5.5]]).to_frame()
    assert list(frame["id"]) == ids
    assert_allclose(frame["distance"][-2:], [0.5, 1.5])


def test_too_long_an_explanation_is_refused():
    with pytest.raises(ValueError, match="fewer queries"):
        RBFInterpolant().fit(*sample(100)).explain(np.zeros((200_001, 2)))


@pytest.mark.parametrize("model", [*REGRESSORS, RBFNetworkClassifier(10, random_state=0)], ids=repr)
def test_model_files(model, tmp_path):
    X, y = sample()
    table = pd.DataFrame(X, columns=["a", "b"])
    model = clone(model).fit(table, np.where(y > 2, "high", "low") if hasattr(model, "predict_proba") else y)
    nearkin.save(model, tmp_path / "model.nearkin")
    loaded = nearkin.load(tmp_path / "model.nearkin")
    assert_array_equal(loaded.predict(table + 0.1), model.predict(table + 0.1))
    assert repr(loaded.explain(table)) == repr(model.explain(table))


CENTERS = sample(8, seed=2)[0]
SWEEPS = [
    (LeastSquaresRegressor(2), {"alpha": [0, 0.5]}),
    (LeastSquaresRegressor(basis=[np.sin, lambda X: X[:, 0] == 2.95]), {"alpha": [0]}),
    (RBFNetworkRegressor(centers=CENTERS), {"width": [0.7, 2, "spacing"], "alpha": [0, 0.1]}),
    (RBFNetworkRegressor(4, centers="greedy", alpha=0.1), {"width": [1.0]}),
    (RBFInterpolant(), {"smoothing": [0, 0.3]}),
    (RBFInterpolant("gaussian", n_neighbors=7), {"epsilon": [1, 3], "smoothing": [0, 0.3]}),
    (RBFInterpolant("multiquadric"), {"epsilon": [1, 3], "smoothing": [np.linspace(0, 1, 24).round()]}),
]


@pytest.mark.parametrize(("model", "grid"), SWEEPS)
def test_shortcut_equals_refitting_with_repeats_and_weights(model, grid):
    (X, y), weights = sample(24), np.linspace(0, 2, 24)
    X[[3, 4, 20]], y[4], X[7, 0] = X[5], y[5], 2.95
    settings = list(ParameterGrid(grid))
    shortcuts = clone(model).set_params(**settings[0]).fit(X, y, weights)._leave_one_out(settings, X, y, weights)
    for setting, found in zip(settings, shortcuts, strict=True):
        if isinstance(model, RBFNetworkRegressor) and isinstance(model.centers, str):
            assert found is None  # Centres that were chosen by the targets would give each row away.
            continue
        refits = (clone(model).set_params(**setting).fit(X, y, weights * (np.arange(24) != row)) for row in range(24))
        assert_allclose(found, [refit.predict(X[[row]])[0] for row, refit in enumerate(refits)], atol=1e-8)


def test_shortcut_where_one_site_alone_supports_the_tail():
    X, y = np.array([[0, 0], [1, 0], [2, 0], [3.5, 0], [1, 2]]), np.array([1.0, 3, 2, 5, 9])
    found = next(RBFInterpolant().fit(X, y)._leave_one_out([{}], X, y))
    assert_allclose(found, cross_val_predict(RBFInterpolant(), X, y, cv=LeaveOneOut()))


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (LeastSquaresRegressor(), {"alpha": [0, 1], "degree": [1, 2]}),
        (RBFNetworkRegressor(centers=CENTERS), {"width": [0.5, 2], "alpha": [1e-3, 1]}),
        (RBFInterpolant("gaussian"), {"epsilon": [1, 2], "smoothing": [0, 0.1]}),
        (RBFNetworkClassifier(centers=CENTERS), {"width": [0.3, 2], "alpha": [1e-3, 5]}),
    ],
)
def test_search_equals_grid_search(model, grid, monkeypatch):
    (X, y), scoring = sample(20), "neg_mean_squared_error"
    if isinstance(model, RBFNetworkClassifier):
        y, scoring = np.digitize(y, np.quantile(y, [0.3, 0.6])), "accuracy"
    expected = GridSearchCV(model, grid, scoring=scoring, cv=LeaveOneOut()).fit(X, y).cv_results_["mean_test_score"]
    monkeypatch.delattr("nearkin.tuning.cross_val_predict")
    assert_allclose(LeaveOneOutSearch(model, grid, scoring=scoring).fit(X, y).cv_results_["mean_test_score"], expected)
