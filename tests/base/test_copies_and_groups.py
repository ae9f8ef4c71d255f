"""Copies of a row, and the rows of a group, never vouch for each other."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import nearkin
from nearkin.base.copies import near_copy_share

r = np.random.default_rng(0)
X = r.uniform(0, 10, size=(4300, 1))
y = X[:, 0] + r.normal(size=len(X))
TWICE, NEW = np.r_[:300, :300], slice(300, None)


def coverage(model):
    low, high = model.predict_interval(X[NEW]).T
    return np.mean((low <= y[NEW]) & (y[NEW] <= high))


@pytest.mark.parametrize("settings", [{"n_neighbors": 1}, {}, {"weights": "distance"}], ids=str)
def test_intervals_cover_with_each_row_stored_twice(settings):
    model = nearkin.KNeighborsRegressor(**settings).fit(X[TWICE], y[TWICE])
    assert coverage(model) == pytest.approx(0.9, abs=0.03)


def test_copies_that_are_added_later_count_and_so_do_groups():
    model = nearkin.KNeighborsRegressor(1).fit(X[:300], y[:300])
    assert coverage(model.add(X[:300], y[:300])) == pytest.approx(0.9, abs=0.03)
    blurred = X[TWICE] + r.normal(size=(600, 1)) * 1e-6
    assert coverage(model.fit(blurred, y[TWICE])) < 0.1
    assert coverage(model.fit(blurred, y[TWICE], groups=TWICE)) == pytest.approx(0.9, abs=0.03)


def test_asking_for_the_stored_rows_still_finds_their_copies():
    model = nearkin.KNeighborsRegressor(1).fit(X[TWICE], y[TWICE])
    model.predict_interval(X[:1])
    assert_array_equal(model.predict(None), y[TWICE])
    assert_array_equal(model.kneighbors()[1][:, 0], np.r_[300:600, :300])


@pytest.mark.parametrize("times", [8, 200])
def test_a_query_a_hair_from_repeated_rows_is_familiar(times):
    stored = np.repeat([0.0, 10, 20], times)
    found = nearkin.KNeighborsRegressor().fit(stored[:, None], stored).familiarity([[0], [1e-6], [5], [100]])
    assert_allclose(found, [1, 1, 0.5, 0], atol=0.05)


def test_sets_per_class_cover_a_rare_class():
    rows = np.random.default_rng(1).normal(size=(20_000, 2))
    rare = np.random.default_rng(2).random(len(rows)) < 0.1 / (1 + np.exp(-rows[:, 0]))
    model = nearkin.KNeighborsClassifier(15).fit(rows[:10_000], rare[:10_000])

    def by_class(**options):
        sets = model.predict_set(rows[10_000:], **options)
        held = np.array([label in each for label, each in zip(rare[10_000:], sets, strict=True)])
        return held[~rare[10_000:]].mean(), held[rare[10_000:]].mean()

    assert by_class()[1] < 0.05
    assert_allclose(by_class(per_class=True), 0.9, atol=0.03)


def test_a_class_too_small_to_judge_is_always_plausible():
    model = nearkin.KNeighborsClassifier().fit(X[:100], ["few"] * 3 + ["many"] * 97)
    assert all("few" in each for each in model.predict_set(X[100:150], per_class=True))


@pytest.mark.parametrize(
    ("model", "grid"),
    [
        (nearkin.KNeighborsRegressor(), {"n_neighbors": [1, 6]}),
        (nearkin.ShepardRegressor(), {"power": [1, 4]}),
        (nearkin.LoessRegressor(degree=1), {"span": [0.3, 0.8]}),
        (nearkin.LeastSquaresRegressor(), {"alpha": [0, 5]}),
        (make_pipeline(FunctionTransformer(), nearkin.KNeighborsRegressor(1)), {}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_tuning_equals_refitting_without_each_row_and_its_copies(model, grid):
    source = np.random.default_rng(0).permutation(np.r_[:24, :12, :4])
    options = {"scoring": "neg_mean_absolute_error"}
    ours = nearkin.LeaveOneOutSearch(model, grid, **options).fit(X[source], y[source])
    theirs = GridSearchCV(model, grid, cv=LeaveOneGroupOut(), **options).fit(X[source], y[source], groups=source)
    by_group = np.array([theirs.cv_results_[f"split{group}_test_score"] for group in range(24)])
    assert_allclose(ours.cv_results_["mean_test_score"], np.bincount(source) @ by_group / len(source))
    assert_allclose(
        ours.predict(X[NEW][:9]),
        theirs.estimator.set_params(**ours.best_params_).fit(X[source], y[source]).predict(X[NEW][:9]),
    )


def test_copies_do_not_shrink_the_standard_error():
    def error(rows, k):
        return nearkin.LeaveOneOutSearch(nearkin.KNeighborsRegressor(k), {}).fit(X[rows], y[rows]).best_score_error_

    assert error(TWICE, 10) == pytest.approx(error(TWICE[:300], 5))


def test_copies_in_a_table_may_differ_in_their_id():
    table = pd.DataFrame({"id": range(60), "x": X[np.r_[:30, :30], 0], "kind": list("ab") * 30})
    model = make_pipeline(FunctionTransformer(lambda rows: rows[["x"]]), nearkin.KNeighborsRegressor(1))
    noise = np.tile(np.random.default_rng(0).normal(size=30), 2)
    assert nearkin.LeaveOneOutSearch(model, {}).fit(table, noise).best_score_ < 0


@pytest.mark.parametrize(
    ("model", "chosen"), [(nearkin.ShepardRegressor("auto"), "power_"), (nearkin.LoessRegressor("auto"), "span_")]
)
def test_automatic_settings_ignore_copies(model, chosen):
    once = getattr(model.fit(X[:300], y[:300]), chosen)
    assert getattr(model.fit(X[TWICE], y[TWICE]), chosen) == pytest.approx(once)


@pytest.mark.parametrize("columns", [1, 2, 3, 10])
def test_near_copies_are_told_from_chance(columns):
    def share(rows):
        return near_copy_share(np.sort(cdist(rows, rows), axis=1)[:, 1:21])

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, columns))
    assert share(rows) == share(rows.round()) == share(np.exp(rows)) == 0
    assert share(np.repeat(rows[:150], 4, axis=0) + 1e-5 * rng.normal(size=rows.shape)) > 0.9


def test_quantiles_follow_skewed_errors_with_each_row_stored_twice():
    skewed = X[:, 0] + np.random.default_rng(0).exponential(size=len(X))
    stored = np.r_[:1000, :1000]
    found = nearkin.KNeighborsRegressor(20).fit(X[stored], skewed[stored]).predict_quantiles(X[1000:], [0.1, 0.5, 0.9])
    assert_allclose((skewed[1000:, None] < found).mean(axis=0), [0.1, 0.5, 0.9], atol=0.04)
    assert (np.diff(found, n=2) > 0).all()
