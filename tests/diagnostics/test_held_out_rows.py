"""Copies, groups, time order, weights and rare classes in the diagnostics."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin import diagnostics
from nearkin.diagnostics import evaluate, suspect_labels
from nearkin.diagnostics._problem import read_problem
from nearkin.diagnostics._resampling import curve_up_to
from nearkin.report.study import Study

r = np.random.default_rng(0)
SOURCE = r.permutation(np.repeat(np.arange(150), 3))
COPIES, NOISE = r.normal(size=(150, 3))[SOURCE], r.normal(size=150)[SOURCE]
NEAR_COPIES = COPIES + 1e-4 * r.normal(size=COPIES.shape)
KIN = pytest.mark.parametrize(
    ("X", "groups"), [(COPIES, None), (NEAR_COPIES, SOURCE.astype(str))], ids=["copies", "groups"]
)
NEAREST = nearkin.KNeighborsRegressor(1)


def are_apart(result, units):
    return not any(set(units[train]) & set(units[test]) for train, test in result.folds)


@KIN
@pytest.mark.parametrize(
    "cv", [3, GroupKFold(2), KFold(2), [(range(300), range(300, 450))]], ids=lambda cv: type(cv).__name__
)
def test_noise_cannot_be_predicted_from_a_rows_like(X, groups, cv):
    result = evaluate(X, NOISE, NEAREST, cv=cv, groups=groups)
    assert are_apart(result, SOURCE)
    assert max(each["score"] for each in result.scores.values()) < 0.05
    assert result.coverage > 0.75


@KIN
def test_no_diagnostic_finds_anything_in_repeated_noise(X, groups):
    labels = NOISE > 0
    assert diagnostics.bayes_error_bounds(X, labels, groups=groups).nn_error > 0.4
    assert len(diagnostics.condense(X, labels, "wilson", groups=groups).edited) > 150
    assert max(diagnostics.compare(X, NOISE, methods=["k-NN", "Shepard"], groups=groups).scores.values()) < 0.05
    assert diagnostics.learning_curve(X, NOISE, NEAREST, groups=groups).scores.max() < 0
    split = diagnostics.bias_variance(X, NOISE, values=[1], groups=groups)
    assert_allclose([split.variance[0], split.noise], NOISE.var(), rtol=0.35)


@KIN
def test_copies_do_not_defend_a_wrong_label(X, groups):
    wrong = COPIES[:, 0] == COPIES[:, 0].max()
    suspects = suspect_labels(X[:, :1], (COPIES[:, 0] > 0) ^ wrong, n_neighbors=3, groups=groups, max_rows=400)
    assert set(np.flatnonzero(wrong)) <= set(suspects.rows)


def test_copies_in_a_table_are_reported_and_do_not_shrink_the_error():
    table = pd.DataFrame({"id": range(450), "x": COPIES[:, 0], "kind": np.where(COPIES[:, 1] > 0, "a", "b")})
    model, once = make_pipeline(nearkin.TableEncoder(attribute_weights="uniform"), Ridge()), ~table["x"].duplicated()
    thrice, single = evaluate(table, NOISE, model, cv=2), evaluate(table[once], NOISE[once], model, cv=2)
    assert are_apart(thrice, SOURCE)
    assert "repeat another row: 300" in repr(thrice)
    assert not single.notes
    errors = [each.scores["plain k-NN"]["standard_error"] for each in (thrice, single)]
    assert errors[0] > errors[1] / 2


def test_near_copies_without_groups_get_a_note():
    assert "almost exactly" in repr(evaluate(NEAR_COPIES, NOISE, NEAREST, cv=2))


def test_given_splits_are_positions_in_the_callers_rows():
    X, folds = r.normal(size=(200, 2)), np.arange(200) % 2
    masks = ((folds != each, folds == each) for each in (0, 1))
    result = evaluate(X, X[:, 0], NEAREST, cv=masks)
    assert_allclose(result.predicted, cross_val_predict(NEAREST, X, X[:, 0], cv=PredefinedSplit(folds))[result.rows])
    sampled = evaluate(X, X[:, 0], NEAREST, cv=PredefinedSplit(folds), max_rows=50)
    assert [set(folds[test]) for _, test in sampled.folds] == [{0}, {1}]


DAYS = r.permutation(np.repeat(np.arange(100), 3))
DATES = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(DAYS, "D"))


@pytest.mark.parametrize(
    "time", [DAYS, DATES, DATES.dt.tz_localize("Asia/Tokyo"), DATES.astype(str).tolist(), DATES.dt.to_period("D")]
)
def test_in_time_order_only_the_past_is_known(time):
    result = evaluate(DAYS[:, None] + NEAR_COPIES[:300, :1], DAYS, NEAREST, time=time, cv=2)
    assert [(DAYS[train].max(), DAYS[test].min(), len(test)) for train, test in result.folds] == [
        (49, 50, 75),
        (74, 75, 75),
    ]
    assert result.scores["model"]["mae"] > 10
    assert "earlier" in result.method


def test_groups_that_last_through_time_are_still_kept_apart():
    groups = np.arange(300) % 10
    result = evaluate(NEAR_COPIES[:300], NOISE[:300], NEAREST, time=DAYS, groups=groups, cv=2)
    assert are_apart(result, groups)
    assert all(DAYS[train].max() < DAYS[test].min() for train, test in result.folds)


def test_weights_reach_the_model_and_the_scores():
    X, weights, folds = r.normal(size=(240, 2)), r.uniform(0, 3, 240), KFold(2)
    y, model = (
        (X[:, 0] + r.normal(size=240) > 0) + (X[:, 1] > 1) * 1,
        make_pipeline(StandardScaler(), LogisticRegression()),
    )
    given = {f"{name}__sample_weight": weights for name, _ in model.steps}
    chances = cross_val_predict(model, X, y, cv=folds, params=given, method="predict_proba")
    result = evaluate(X, y, model, cv=folds, sample_weight=weights)
    assert_allclose(result.probabilities, chances)
    expected = {
        "score": metrics.accuracy_score(y, result.predicted, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, result.predicted, sample_weight=weights),
        "log_loss": metrics.log_loss(y, chances, sample_weight=weights),
        "auc": metrics.roc_auc_score(y, chances, multi_class="ovr", sample_weight=weights),
    }
    assert {name: result.scores["model"][name] for name in expected} == pytest.approx(expected)


@pytest.fixture(scope="module")
def rare():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(3000, 2))
    return X, rng.random(3000) < 0.15 / (1 + np.exp(2 - 3 * X[:, 0]))


def test_a_rare_class_is_judged_by_log_loss(rare):
    result = evaluate(*rare, nearkin.KNeighborsClassifier(200), cv=2)
    assert result.scores["model"]["lead"] == 0
    assert result.verdict.startswith("By log loss, the model clearly beats")
    assert "only 0% of the rows of class “True”" in result.verdict


def test_being_rare_is_not_being_wrong(rare):
    assert len(suspect_labels(*rare)) < rare[1].sum() / 10
    X, y = rare[0], np.where(rare[0][:, 0] > 2, "rare", "usual")
    slips = np.argsort(X[:, 0])[[100, 700, 1300]]
    y[slips] = ["rare", "rare", "usaul"]
    assert_array_equal(np.sort(suspect_labels(X, y).rows[:3]), np.sort(slips))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": np.zeros(450)}, "one group"),
        ({"groups": [1, 2]}, "450 rows"),
        ({"time": np.ones(450)}, "same time"),
        ({"time": [None, *range(449)]}, "has no time"),
        ({"time": ["soon"] * 450}, "soon"),
        ({"time": range(450), "cv": KFold()}, "number of folds"),
        ({"cv": [([0, 1], [999])]}, "among the 450 rows"),
        ({"cv": []}, "Every split"),
        ({"cv": "five"}, "a splitter"),
    ],
)
def test_bad_splits_are_refused_briefly(options, words):
    with pytest.raises(ValueError, match=words) as caught:
        evaluate(COPIES, NOISE, **options)
    assert len(str(caught.value)) < 150


def test_a_report_on_a_rare_class_finds_the_column_and_the_gain(rare):
    problem, model = read_problem(*rare), nearkin.KNeighborsClassifier(100)
    result = evaluate(problem, None, model, cv=4)
    losses = Study(problem, model, result, problem.rows, False, 0).importances
    assert losses["x0"] > 10 * abs(losses["x1"]) > 0
    curve = curve_up_to(result, problem, model, 0)
    saved = 1 - result.scores["model"]["log_loss"] / result.scores["constant"]["log_loss"]
    assert curve.scores[-1] == pytest.approx(saved, abs=0.05)


def test_a_shared_encoder_has_seen_no_other_rows():
    problem = read_problem(pd.DataFrame(NEAR_COPIES[:40]), NOISE[:40])
    first = problem.take(np.arange(20)).fitted_encoder()
    assert problem.take(np.arange(30)).fitted_encoder() is first
    assert problem.take(np.arange(1, 30)).fitted_encoder() is not first
