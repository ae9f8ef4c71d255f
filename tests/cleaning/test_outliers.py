import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin
from benchmarks.cleaning_sets import SUITES, outlier_auc, sets_of
from nearkin import TableOutlierDetector
from nearkin.storage import release2


def ordinary_rows(width):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(2000, width))).add_prefix("x")


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([TableOutlierDetector()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_a_score_is_the_sum_of_a_global_and_a_local_part():
    X = np.random.default_rng(0).normal(size=(200, 3)) * [1, 50, 0.01]
    points = X / (np.ptp(np.quantile(X, [0.005, 0.995], axis=0), axis=0) / 5)
    distances = cdist(points, points) + np.diag(np.full(200, np.inf))
    neighbors, nearest = np.argsort(distances)[:, :20], np.sort(distances)[:, :20]
    remoteness, spacings = nearest.mean(axis=1) + 1, nearest[:, :2].mean(axis=1)
    usual = np.median(remoteness)
    around = np.maximum(spacings, np.quantile(spacings, 0.1))[neighbors].mean(axis=1)
    ratios = (spacings + 0.15 * usual) / (around + 0.15 * usual)
    assert_allclose(TableOutlierDetector().fit(X).scores_, -remoteness / usual - np.maximum(ratios - 1.15, 0))


@pytest.mark.skipif(not SUITES.exists(), reason="The public benchmarks are not at hand.")
@pytest.mark.filterwarnings("ignore")
def test_the_mean_auc_on_adbench():
    areas = [outlier_auc(each, lambda X: -TableOutlierDetector().fit(X).scores_) for each in sets_of("outliers")]
    assert np.mean(areas) >= 0.78


@pytest.mark.parametrize("width", [0, 5])
@pytest.mark.parametrize(
    ("usual", "odd", "count"), [([0.0], 1e6, 1), (list("abc"), "zzz", 1), (range(18, 90), 999, 25)]
)
def test_plain_outliers_are_the_oddest_rows_and_are_flagged(width, usual, odd, count):
    cells = [odd] * count + np.random.default_rng(1).choice(usual, 2000 - count).tolist()
    table = ordinary_rows(width).assign(culprit=cells)
    found = TableOutlierDetector().fit(table).explain(table).to_frame().nsmallest(count, "score")
    assert sorted(found["query"]) == list(range(count))
    assert found["outlier"].all()
    assert set(found["column"]) == {"culprit"}


def test_a_new_value_in_a_constant_column_is_flagged():
    table = ordinary_rows(5).assign(constant=0)
    assert TableOutlierDetector().fit(table).predict(table[:2].assign(constant=[1e6, 0])).tolist() == [-1, 1]


def test_a_large_group_of_outliers_does_not_hide_itself():
    ages = [999, 999, *range(20, 56, 2)]
    assert np.flatnonzero(TableOutlierDetector().fit_predict({"age": ages}) < 0).tolist() == [0, 1]


@pytest.mark.parametrize("width", [1, 2, 10])
@pytest.mark.parametrize("distribution", ["normal", "exponential", "lognormal"])
def test_clean_data_has_few_outliers(distribution, width):
    X = getattr(np.random.default_rng(0), distribution)(size=(2000, width))
    assert (TableOutlierDetector().fit_predict(X) < 0).mean() < 0.01


@pytest.mark.parametrize("jitter", [0, 1e-9])
def test_a_pile_of_copies_is_not_odd_and_makes_no_row_around_it_odd(jitter):
    random = np.random.default_rng(0)
    X = random.uniform(size=(300, 2))
    piled = np.vstack([X, X[0] + jitter * random.normal(size=(40, 2))])
    is_around_pile = np.linalg.norm(piled - X[0], axis=1) < 0.25
    assert (TableOutlierDetector().fit_predict(piled)[is_around_pile] == 1).all()


def test_rows_beyond_the_stored_sample_are_scored_alike():
    X = np.random.default_rng(0).normal(size=(31_000, 2))
    X[[5, -1]] = [[9, 9], [-9, 9]]
    detector = TableOutlierDetector().fit(X)
    assert set(np.argsort(detector.scores_)[:2]) == {5, 30_999}
    assert_array_equal(detector.score_samples(X[-500:]), detector.scores_[-500:])


def test_a_stored_row_does_not_vouch_for_itself_and_its_column_is_named():
    table = nearkin.load_penguins().assign(tag=[f"T{row}" for row in range(344)])
    table["remark"] = [f"seen near {island} on day {row % 9}" for row, island in enumerate(table["island"])]
    table.loc[7, "bill_length_mm"] = 450
    detector = TableOutlierDetector(id_column="tag")
    labels = detector.fit_predict(table)
    assert (detector.scores_.argmin(), labels[7]) == (7, -1)
    assert_array_equal(detector.score_samples(pl.from_pandas(table)), detector.scores_)
    explanation = detector.explain(table)
    odd = explanation.to_frame().loc[7]
    assert (odd["column"], odd["value"], odd["outlier"]) == ("bill_length_mm", 450, True)
    assert odd["share_bill_length_mm"] > 0.99
    assert 30 < odd["typical"] < 60
    assert set(odd["neighbors"]) < set(table["tag"]) - {"T7"}
    assert repr(explanation).startswith("Row 7: score")


@pytest.mark.parametrize("rows", [15, 700])
def test_a_slip_stands_out_in_a_skewed_column_among_others(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.lognormal(0, 0.7, (rows, 6))).assign(Age=21 + random.exponential(12, rows).round())
    table.loc[4, "Age"] = 450
    odd = TableOutlierDetector().fit(table).explain(table).to_frame().nsmallest(1, "score")
    assert odd[["query", "outlier", "column"]].to_numpy().tolist() == [[4, True, "Age"]]


def test_an_unusual_combination_of_usual_values_is_odd():
    x = np.linspace(0, 1, 200)
    detector = TableOutlierDetector(0.05).fit(pd.DataFrame({"x": x, "side": np.where(x < 0.5, "left", "right")}))
    assert detector.predict({"x": [0.201, 0.201], "side": ["left", "right"]}).tolist() == [1, -1]
    assert detector.explain({"x": 0.201, "side": "right"}).to_frame()["column"][0] in ("x", "side")


@pytest.mark.parametrize("table", [{"x": [1.0]}, {"x": [2, 2, 2], "y": ["a"] * 3}, {"x": [1.0, None]}])
def test_rows_with_nothing_to_tell_them_apart_are_ordinary(table):
    detector = TableOutlierDetector().fit(table)
    assert_allclose(detector.scores_, -1)
    assert not detector.explain(table).to_frame()["outlier"].any()


def test_an_old_detector_gets_its_copies_back_in_their_places():
    table = pd.DataFrame({"x": [1.0, 2.0, 1.0, 50.0, 2.0, 1.0, 3.5]})
    distinct = TableOutlierDetector().fit(table.drop_duplicates())._export()["rows"]
    scores = [-0.8, -0.9, -0.8, -9.0, -0.9, -0.8, -1.1]
    old = {"rows": distinct, "copies": [3, 2, 1, 1], "scores": scores, "encoding": {"codings": []}, "n_neighbors": 3}
    detector = TableOutlierDetector()
    detector._restore(release2.upgrade("TableOutlierDetector", {}, old))
    assert_allclose(detector.scores_, TableOutlierDetector().fit(table).scores_)
