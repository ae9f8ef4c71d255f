import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import LoessClassifier, LoessRegressor
from tests import loess_oracle


def sample(rows, features, classes, seed=0, noise=1.0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    scores = np.sin(X) @ random.normal(size=(features, classes)) + noise * random.gumbel(size=(rows, classes))
    return X, np.unique(scores.argmax(axis=1), return_inverse=True)[1], random.uniform(0.2, 3, rows)


@parametrize_with_checks(
    [LoessClassifier()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "as in R, weights affect neither the span nor the scales"
    },
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@given(st.integers(0, 999), st.integers(1, 3), st.integers(2, 4), st.integers(1, 2), st.sampled_from([0, 0.5]))
def test_equals_a_general_optimiser(seed, features, classes, degree, noise):
    X, y, weights = sample(80, features, classes, seed, noise)
    ours = LoessClassifier(0.6, degree).fit(X, y, weights).predict_proba(X[:2] + 0.1)
    expected = [loess_oracle.logistic(X, y, query, degree, weights=weights, span=0.6) for query in X[:2] + 0.1]
    assert_allclose(ours, expected, atol=1e-6)


def test_an_unweighted_fit_to_all_rows_is_logistic_regression():
    X, y, _ = sample(200, 2, 3)
    ours = LoessClassifier(1.0, kernel="uniform", alpha=1e-9).fit(X, y).predict_proba(X[:9])
    # scikit-learn 1.10 replaced the parameter C by its inverse, alpha.
    unpenalised = {"alpha": 0.0} if "alpha" in LogisticRegression().get_params() else {"C": np.inf}
    plain = LogisticRegression(solver="newton-cholesky", tol=1e-12, **unpenalised).fit(X, y)
    assert_allclose(ours, plain.predict_proba(X[:9]), atol=1e-7)


def test_degree_zero_is_a_kernel_vote():
    X, y, weights = sample(60, 2, 3)
    votes = LoessRegressor(0.3, 0).fit(X, np.eye(3)[y], weights).predict(X)
    assert_allclose(LoessClassifier(0.3, 0).fit(X, y, weights).predict_proba(X), votes, atol=1e-12)


@pytest.mark.parametrize("alpha", [0.1, 1e-12])
@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_separable_classes_give_stable_probabilities(alpha, unit):
    model = LoessClassifier(alpha=alpha).fit(unit * np.arange(40.0)[:, None], np.arange(40) >= 20)
    chances = model.predict_proba(unit * np.linspace(-100.5, 139.5, 241)[:, None])[:, 1]
    assert_allclose(chances, 1 - chances[::-1], atol=1e-5)
    assert (np.diff(chances) > -1e-9).all()
    assert_allclose(chances[[0, 120, 240]], [0, 0.5, 1], atol=1e-5)


@given(st.integers(0, 9999), st.integers(1, 30), st.integers(0, 3), st.sampled_from(list(loess_oracle.KERNELS)))
def test_degenerate_neighbourhoods_give_explained_probabilities(seed, size, degree, kernel):
    random = np.random.default_rng(seed)
    X, y = random.integers(3, size=(30, 2)), random.choice(["a", "b", "c"], 30)
    model = LoessClassifier(degree=degree, n_neighbors=size, kernel=kernel).fit(X, y)
    queries = np.vstack([random.integers(-2, 7, size=(8, 2)) / 2, [1e200, 0]])
    probabilities, explanation = model.predict_proba(queries), model.explain(queries)
    sums = explanation.to_frame().pivot_table("weight", "query", "target", "sum", 0)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(sums.reindex(columns=model.classes_, fill_value=0), probabilities, atol=1e-9)
    assert_array_equal(explanation.predictions, model.classes_[probabilities.argmax(axis=1)])


def test_recovers_a_curved_probability():
    random, grid = np.random.default_rng(0), np.linspace(-2.5, 2.5, 21)
    x = random.uniform(-3, 3, 4000)
    model = LoessClassifier(0.15).fit(x[:, None], random.random(4000) < expit(2 * np.sin(2 * x)))
    assert np.abs(model.predict_proba(grid[:, None])[:, 1] - expit(2 * np.sin(2 * grid))).mean() < 0.03


def test_automatic_span_follows_a_curved_boundary():
    X, y = make_moons(700, noise=0.2, random_state=0)
    model = LoessClassifier("auto").fit(X[:200], y[:200])
    assert model.span_ < 0.75
    assert model.score(X[200:], y[200:]) > 0.95


def test_a_query_out_of_reach_gets_the_overall_shares():
    model = LoessClassifier(bandwidth=1.0).fit([[0], [1], [2], [3]], list("aaab"))
    assert_allclose(model.predict_proba([[50], [3]]), [[0.75, 0.25], [0, 1]])
    assert_allclose(model.predict_proba([[50]]), [[0.75, 0.25]])


@pytest.mark.parametrize("degree", [1, 2])
def test_constant_columns_change_nothing(degree):
    X, y, _ = sample(90, 2, 5)
    padded, model = np.hstack([X, np.full((90, 3), 0.1)]), LoessClassifier(degree=degree)
    assert_allclose(model.fit(padded, y).predict_proba(padded), model.fit(X, y).predict_proba(X), atol=1e-6)


def test_a_left_out_group_has_no_say_where_no_row_is_in_reach():
    X, y = [[0.0], [0.1], [0.2], [50.0], [50.1], [90.0]], list("aaabbc")
    model = LoessClassifier(bandwidth=1, degree=0).fit(X, y, groups=[0, 0, 0, 1, 1, 2])
    np.testing.assert_allclose(model.predict_proba(None)[0], [0, 2 / 3, 1 / 3], atol=1e-12)
