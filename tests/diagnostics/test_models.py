"""Evaluation, learning curves and comparisons, and what all the tools do with raw and bad input."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics, neighbors
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_predict

import nearkin
from nearkin import diagnostics
from nearkin.diagnostics import bias_variance, compare, evaluate, learning_curve
from nearkin.diagnostics._problem import read_problem
from nearkin.diagnostics._resampling import curve_up_to

TOOLS = [
    getattr(diagnostics, name) for name in diagnostics.__all__ if name.islower() and name not in ("voronoi_cells",)
]


@pytest.fixture
def r():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def penguins():
    table = nearkin.load_penguins()[::3]
    return table.drop(columns="species"), table["species"]


def test_regression_scores_equal_scikit_learns(r):
    X, folds = r.uniform(size=(300, 2)), KFold(4, shuffle=True, random_state=0)
    y = np.sin(6 * X[:, 0]) + r.normal(0, 0.1, 300)
    result = evaluate(X, y, neighbors.KNeighborsRegressor(), cv=folds)
    predicted = cross_val_predict(neighbors.KNeighborsRegressor(), X, y, cv=folds)
    np.testing.assert_allclose(result.predicted, predicted[result.rows])
    assert result.score == pytest.approx(metrics.r2_score(y, predicted))
    assert result.scores["model"]["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, predicted))
    assert result.scores["constant"]["score"] < 0 < result.scores["linear"]["score"] < result.score
    assert result.coverage is None


def test_classification_scores_equal_scikit_learns(r):
    X = r.normal(size=(300, 2))
    y = np.array(["a", "b", "c"])[np.digitize(X[:, 0] + r.normal(0, 0.5, 300), [0, 1])]
    result = evaluate(X, y, nearkin.TableClassifier(), cv=2)
    own = result.scores["model"]
    assert sorted(result.rows) == list(range(300))
    assert own["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y[result.rows], result.predicted))
    assert own["log_loss"] == pytest.approx(metrics.log_loss(result.actual, result.probabilities))
    assert result.coverage == pytest.approx(0.9, abs=0.06)


def test_noise_is_not_mistaken_for_skill(r):
    table = pd.DataFrame(r.normal(size=(200, 8))).assign(shop=r.integers(70, size=200).astype(str))
    assert "does not clearly beat" in evaluate(table, r.normal(size=200), cv=2).verdict


def test_the_verdict_admits_a_better_baseline(r):
    X = r.normal(size=(200, 6))
    assert "a linear model does better" in evaluate(X, X.sum(axis=1), nearkin.KNeighborsRegressor()).verdict


@pytest.mark.filterwarnings("ignore:.*no neighbors within")
def test_unanswered_rows_count_against_the_model():
    x = np.arange(100.0)
    result = evaluate(x, x, nearkin.RadiusNeighborsRegressor(1.5), cv=TimeSeriesSplit(3))
    assert (result.unanswered, len(result.rows)) == (72, 75)
    assert result.score < 0


def test_large_data_is_sampled_and_held_out_once(r):
    X = r.uniform(size=(9000, 1))
    result = evaluate(X, X[:, 0] > 0.5, nearkin.KNeighborsClassifier(), max_rows=6000)
    ((train, test),) = result.folds
    assert (len(train), len(test)) == (4800, 1200)
    assert np.array_equal(result.actual, X[result.rows, 0] > 0.5)
    assert not np.isin(result.rows, train).any()


def test_an_estimator_that_needs_numbers_gets_an_encoder_and_a_lone_class_is_survived(penguins):
    X, y = penguins
    result = evaluate(X, y.mask(y.index == 0, "Emperor"), nearkin.KNeighborsClassifier(3), cv=2)
    assert isinstance(result.models[0][0], nearkin.TableEncoder)
    assert result.probabilities.shape == (len(X), 4)
    assert result.score > 0.9


def test_more_data_helps_with_fine_structure_and_not_with_noise(r):
    X = r.uniform(size=(1500, 2))
    fine = learning_curve(X, np.sin(20 * X).prod(axis=1))
    assert fine.more_data_helps
    assert (np.diff(fine.scores[1:]) > 0).all()
    assert fine.sizes[-1] == 1200
    flat = learning_curve(X, r.integers(2, size=1500), nearkin.KNeighborsClassifier(), sizes=[0.5, 1.0])
    assert not flat.more_data_helps
    assert flat.sizes.tolist() == [600, 1200]


def test_a_curve_can_end_in_an_evaluation(r):
    X = r.uniform(size=(300, 2))
    problem, model = read_problem(X, np.sin(9 * X).sum(axis=1)), nearkin.KNeighborsRegressor()
    result = evaluate(problem.X, problem.y, model)
    curve = curve_up_to(result, problem, model, 0)
    assert curve.scores[-1] == pytest.approx(result.score)
    np.testing.assert_allclose(curve.scores[-3:], learning_curve(problem.X, problem.y, model).scores[-3:], atol=0.1)


def test_local_lines_beat_a_global_line_on_a_curve(r):
    x = r.uniform(0, 10, 300)
    result = compare(x, np.sin(x) + r.normal(0, 0.1, 300), cv=2)
    assert list(result.scores) == ["constant", "linear", "k-NN", "Shepard", "LOESS", "RBF"]
    assert result.scores["linear"] < 0.1
    assert min(result.scores[name] for name in ("k-NN", "Shepard", "LOESS", "RBF")) > 0.9
    assert (result.to_frame()[["fit_seconds", "query_seconds"]] > 0).all(axis=None)


@pytest.mark.parametrize("tool", TOOLS)
def test_every_tool_gives_one_answer_for_any_kind_of_raw_table(penguins, tool):
    X, y = penguins
    options = {"cv": 2} if tool in (compare, evaluate, learning_curve) else {}
    options |= {bias_variance: {"n_resamples": 2}, learning_curve: {"sizes": [0.5, 1]}}.get(tool, {})
    results = [tool(table, y, **options) for table in (X, pl.from_pandas(X), pa.table(X.reset_index(drop=True)))]
    assert len({str(each.scores if tool is compare else each) for each in results}) == 1


@pytest.mark.parametrize("tool", TOOLS)
def test_every_tool_takes_text(r, tool):
    words = np.array([["cheap", "prize", "win", "now", "cash"], ["lunch", "home", "soon", "mum", "now"]])
    y = np.arange(60) % 2
    table = {"message": [" ".join(r.choice(words[label], 7)) for label in y]}
    result = tool(table, y, **({"cv": 2} if tool in (compare, evaluate, learning_curve) else {}))
    assert "nan" not in repr(result).lower().split()


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.zeros((20, 2)), [0, 1] * 9, "X has 20, y 18"),
        (np.zeros((20, 2)), ["a"] * 19 + [None], "row 19"),
        (np.array([[0, 1], [np.inf, 1]]), [0, 1], "row 1, column 0"),
        (np.zeros((0, 2)), [], "at least"),
    ],
)
def test_bad_input_is_named(tool, X, y, message):
    with pytest.raises(ValueError, match=message):
        tool(X, y)
