"""What an evaluation says for a decision: thresholds, coverage, cautions, and the arguments that reach the model."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.linear_model import PoissonRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin.diagnostics import compare, evaluate, learning_curve

r = np.random.default_rng(0)
X = r.normal(size=(1000, 2))
FRAUD = np.where(r.random(1000) < 0.2 / (1 + np.exp(2 - 3 * X[:, 0])), "<b>fraud", "fine")
WEIGHTS = r.uniform(0.5, 2, 1000)


@pytest.fixture(scope="module")
def rare():
    return evaluate(X, FRAUD, nearkin.KNeighborsClassifier(60), cv=2, sample_weight=WEIGHTS)


def test_precision_and_recall_equal_scikit_learns(rare):
    table = rare.by_threshold()
    assert table["threshold"].tolist()[:2] == [0.05, 0.1]
    for row in table.itertuples():
        flags = rare.probabilities[:, 0] >= row.threshold
        expected = metrics.precision_recall_fscore_support(
            FRAUD[rare.rows] == "<b>fraud", flags, average="binary", sample_weight=WEIGHTS[rare.rows]
        )
        assert (row.precision, row.recall, row.f1) == pytest.approx(expected[:3])
    assert rare.by_threshold("fine", [0])["recall"].tolist() == [1]
    with pytest.raises(ValueError, match="class 'other'"):
        rare.by_threshold("other")


def test_an_evaluation_shows_itself_in_a_notebook(rare):
    shown = rare._repr_html_()
    assert rare.comparison in shown
    assert f"{rare.scores['model']['log_loss']:.3f}" in shown
    assert "&lt;b&gt;fraud" in shown
    assert "<b>" not in shown


def test_the_constant_guess_is_never_the_best():
    result = compare(X, FRAUD, methods=["constant", "linear", "k-NN"], cv=2)
    assert result.scoring == "balanced accuracy"
    assert result.scores["constant"] == pytest.approx(0.5)
    assert result.scores[result.best] > 0.7
    noise = compare(X[:200], r.normal(size=200), methods=["constant", "k-NN"], cv=2)
    assert noise.best == "k-NN"
    assert "no method clearly beats a constant guess" in noise.verdict
    curve = learning_curve(X, FRAUD, nearkin.KNeighborsClassifier(60), cv=2, sizes=[0.5, 1])
    assert curve.scoring == "share of log loss saved"


def test_a_rare_class_without_probabilities_is_judged_by_balanced_accuracy():
    result = evaluate(X, FRAUD, RidgeClassifier(class_weight="balanced"), cv=2)
    assert result.score < result.scores["constant"]["score"]
    assert result.verdict.startswith("By balanced accuracy, the model clearly beats")


class FirstColumn(RegressorMixin, BaseEstimator):
    """Predicts its first column, with intervals that suit unit noise, and may warn of a column."""

    def __init__(self, warning=None):
        self.warning = warning

    def fit(self, X, y):
        if self.warning:
            warnings.warn(self.warning("Beware.", "closed_on"), stacklevel=1)
        return self

    def predict(self, X):
        return X[:, 0]

    def predict_interval(self, X, level):
        return X[:, :1] + [-1.645, 1.645]


def test_a_shortfall_among_large_predictions_is_in_the_verdict():
    noise = r.normal(size=1000)
    assert evaluate(X, X[:, 0] + noise, FirstColumn(), cv=2).cautions == []
    is_large = X[:, 0] >= np.sort(X[:, 0])[800]
    errors = np.where(is_large, 2, 0.8) * noise
    result = evaluate(X, X[:, 0] + errors, FirstColumn(), cv=2)
    covered = np.mean(np.abs(errors[is_large]) <= 1.645)
    assert result.coverage_by_part.iloc[-1].tolist() == pytest.approx(
        ["highest fifth", 200, covered, 3.29, X[is_large, 0].mean()]
    )
    assert f"cover only {covered:.0%} in the highest fifth" in result.verdict
    assert "fall short" in evaluate(X, X[:, 0] + 1.5 * noise, FirstColumn(), cv=2).verdict


@pytest.mark.parametrize("model", [None, nearkin.KNeighborsClassifier()], ids=["table model", "k-NN"])
def test_a_leak_replaces_the_praise_and_is_warned_of_once(model):
    has_left = X[:200, 1] > 0.3
    closed_on = pd.Series(pd.date_range("2024-01-01", periods=200)).where(has_left)
    with pytest.warns(nearkin.LeakWarning, match="closed_on") as caught:
        result = evaluate(pd.DataFrame({"spend": X[:200, 0], "closed_on": closed_on}), has_left, model, cv=2)
    assert len(caught) == 1
    assert not result.in_time_order
    assert "“closed_on” alone gives the target away" in result.verdict
    assert "beats" not in result.verdict


def test_a_models_time_column_orders_the_folds_and_it_gets_the_exposure():
    days, exposure = r.permutation(120), r.uniform(0.5, 5, 120)
    sold = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y")
    table, claims = pd.DataFrame({"age": X[:120, 0], "sold": sold}), r.poisson(20 * exposure)
    result = evaluate(table, claims, exposure=exposure, cv=2)
    assert [(days[train].max(), days[test].min()) for train, test in result.folds] == [(59, 60), (89, 90)]
    assert "“sold”" in result.notes[0]
    test = result.folds[0][1]
    assert_allclose(result.predicted[:30], result.models[0].predict(table.iloc[test], exposure=exposure[test]))
    assert not evaluate(table[:30], claims[:30], nearkin.TableRegressor(time_column=None), cv=2).in_time_order


@pytest.mark.filterwarnings("ignore:.*no stored row")
def test_rows_that_within_leaves_no_comparable_count_as_guesses():
    table = pd.DataFrame({"area": np.r_[0:39, 500.0]})
    for y in (np.sqrt(table["area"]), np.where(table["area"] > 15, "large", "small")):
        result = evaluate(table, y, within={"area": 20}, cv=2)
        assert result.unanswered == 1
        assert np.isfinite(result.to_frame().iloc[0, 1:].astype(float)).all()


def test_drift_is_in_the_verdict():
    assert "drifted" in evaluate(X[:100], X[:100, 0], FirstColumn(nearkin.DriftWarning), cv=2).verdict
    days = np.arange(1000)
    result = evaluate(X, X[:, 0] + days / 1000, FirstColumn(), time=days, cv=2)
    assert "later rows are 0.75 too low" in result.verdict


def test_a_model_without_exposure_learns_rates():
    exposure, folds = r.uniform(0.1, 3, 1000), KFold(2)
    claims = r.poisson(exposure * np.exp(X[:, 0] - 1))
    result = evaluate(X, claims, PoissonRegressor(alpha=0), exposure=exposure, cv=folds)
    expected = np.empty(1000)
    for train, test in folds.split(X):
        model = PoissonRegressor(alpha=0).fit(X[train], claims[train] / exposure[train], exposure[train])
        expected[test] = model.predict(X[test]) * exposure[test]
    assert_allclose(result.predicted, expected, rtol=1e-6)
    assert result.judged_by == "Poisson deviance"
    assert result.scores["model"]["poisson_deviance"] == pytest.approx(metrics.mean_poisson_deviance(claims, expected))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exposure": np.arange(1000)}, "[Rr]ow 0"),
        ({"exposure": [1, 2]}, "1000 rows"),
        ({"covariates": X}, "Ridge takes no covariates"),
        ({"covariates": X[:5]}, "has 5 rows"),
        ({"within": {"x0": 1}}, "Ridge cannot limit"),
    ],
)
def test_arguments_that_cannot_serve_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        evaluate(X, WEIGHTS, Ridge(), **options)


SITES, GROUPS = X[:40], np.arange(40) % 4
COVARIATES = pd.DataFrame({"height": r.normal(size=40), "soil": np.repeat(["clay", "sand"], 20)})
ZINC = np.sin(SITES[:, 0]) + 5 * COVARIATES["height"].to_numpy() + (COVARIATES["soil"] == "clay").to_numpy()


def kriged_without_each_group(model):
    predicted = np.empty(40)
    for group in range(4):
        test = group == GROUPS
        fitted = clone(model).fit(SITES[~test], ZINC[~test], covariates=COVARIATES[~test])
        predicted[test] = fitted.predict(SITES[test], covariates=COVARIATES[test])
    return predicted


def test_covariates_and_groups_pass_through_an_evaluation_and_a_search():
    model = nearkin.KrigingRegressor(variogram="spherical", nugget=0.01, partial_sill=1, range=3)
    expected = kriged_without_each_group(model)
    result = evaluate(SITES, ZINC, model, covariates=COVARIATES, groups=GROUPS, cv=4)
    assert_allclose(result.predicted, expected[result.rows])
    assert result.scores["linear"]["score"] > 0.9
    search = nearkin.LeaveOneOutSearch(model, {"range": [3]}).fit(SITES, ZINC, GROUPS, covariates=COVARIATES)
    assert search.best_score_ == pytest.approx(metrics.r2_score(ZINC, expected))
    predicted = search.predict(SITES + 0.1, covariates=COVARIATES)
    assert search.score(SITES + 0.1, ZINC, covariates=COVARIATES) == pytest.approx(metrics.r2_score(ZINC, predicted))


def test_a_group_with_a_category_of_its_own_can_be_held_out():
    model = nearkin.KrigingRegressor(variogram="spherical", nugget=0.01, partial_sill=1, range=3)
    covariates = COVARIATES.assign(land=np.where(GROUPS == 0, "wood", "field"))
    result = evaluate(SITES, ZINC, model, covariates=covariates, groups=GROUPS, cv=4)
    in_the_wood = GROUPS[result.rows] == 0
    assert_allclose(result.predicted[in_the_wood], kriged_without_each_group(model)[result.rows][in_the_wood])
    search = nearkin.LeaveOneOutSearch(model, {"range": [3]}).fit(SITES, ZINC, GROUPS, covariates=covariates)
    assert search.best_score_ == pytest.approx(metrics.r2_score(ZINC[result.rows], result.predicted))


def test_metadata_routing_changes_nothing_unless_a_step_declines():
    def scores(scaler):
        model = make_pipeline(scaler, nearkin.KNeighborsRegressor())
        return evaluate(X[:100], X[:100, 0], model, sample_weight=WEIGHTS[:100] ** 9, cv=2).scores

    expected = scores(StandardScaler())
    with sklearn.config_context(enable_metadata_routing=True):
        assert scores(StandardScaler()) == expected
        assert scores(StandardScaler().set_fit_request(sample_weight=False))["model"] != expected["model"]
        search = nearkin.LeaveOneOutSearch(Ridge(), {"alpha": [1]}).fit(X[:10], X[:10, 0], sample_weight=WEIGHTS[:10])
    assert search.best_score_ > 0
