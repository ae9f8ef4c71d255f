import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import parametrize_with_checks

import nearkin
from nearkin import TableOutlierDetector


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([TableOutlierDetector()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_scores_are_outlier_factors_with_a_floor_on_the_distance():
    x = np.random.default_rng(0).normal(size=(80, 1))
    distances = cdist(x, x) + np.diag(np.full(80, np.inf))
    rows, nearest = np.argsort(distances)[:, :5], np.sort(distances)[:, :5]
    reaches = np.maximum(np.maximum(nearest, nearest[rows, -1]), np.quantile(nearest[:, -1], 0.25)).mean(axis=1)
    assert_allclose(
        TableOutlierDetector(n_neighbors=5).fit(x).scores_, -(reaches[:, None] / reaches[rows]).mean(axis=1)
    )


@pytest.mark.parametrize("k", [3, 20])
def test_copies_do_not_inflate_scores(k):
    scores = TableOutlierDetector(n_neighbors=k).fit({"x": [0, 0, 0, 0, 1, 2, 3, 4, 50]}).scores_
    assert -30 < scores[-1] < -5
    assert (scores[:-1] > -1.5).all()


@pytest.mark.parametrize("jitter", [0, 1e-9])
def test_a_pile_of_copies_is_not_odd_and_makes_no_other_row_odd(jitter):
    random = np.random.default_rng(0)
    X = random.uniform(size=(300, 2))
    piled = np.vstack([X, X[0] + jitter * random.normal(size=(40, 2))])
    assert TableOutlierDetector().fit(piled).scores_.min() > -2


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
