import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from nearkin import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)
from tests import oracle

WEIGHTS = ["uniform", "distance", "inverse_square", *oracle.KERNELS]
every_algorithm = pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree", "ball_tree"])


def column(*values):
    return np.array(values)[:, None]


@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([12, 90, 2500]),
    levels=st.sampled_from([2, 4, 1000]),
    k=st.integers(1, 10),
    ties=st.sampled_from(["fair", "first"]),
    weighted=st.booleans(),
)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_predictions_and_explanations_equal_the_oracle(weights, seed, rows, levels, k, ties, weighted):
    r = np.random.default_rng(seed)
    X, Q = r.integers(levels, size=(rows, 2)), r.integers(2 * levels, size=(6, 2)) / 2
    y, labels = r.normal(size=(rows, 2)), r.choice(["b", "a", "c"], rows)
    row_weights = r.integers(1, 4, rows) / 10 if weighted else np.ones(rows)
    regressor = KNeighborsRegressor(k, weights=weights, ties=ties).fit(X, y, row_weights)
    expected = oracle.regress(X, y, Q, k, weights, ties, row_weights)
    assert_allclose(regressor.predict(Q), expected, atol=1e-12)
    table = regressor.explain(Q).to_frame()
    assert_allclose((table.weight * table.target_1).groupby(table["query"]).sum(), expected[:, 1], atol=1e-12)

    classifier = KNeighborsClassifier(k, weights=weights, ties=ties).fit(X, labels, row_weights)
    winners, shares = oracle.classify(X, labels, Q, k, weights, ties, row_weights)
    assert_allclose(classifier.predict_proba(Q), shares, atol=1e-12)
    assert_array_equal(classifier.predict(Q), winners)
    assert_array_equal(classifier.classes_[classifier.predict_proba(Q).argmax(axis=1)], winners)
    table = classifier.explain(Q).to_frame()
    first = table.weight * (table.target == classifier.classes_[0])
    assert_allclose(first.groupby(table["query"]).sum(), shares[:, 0], atol=1e-12)


@pytest.mark.parametrize("rows", [40, 2400])
@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "tricube", lambda d: 1 / (1 + d) / np.arange(1, 5)])
def test_leave_one_out_equals_refitting(weights, ties, rows):
    r = np.random.default_rng(0)
    X, y, labels, scale = r.integers(5, size=(rows, 2)), r.normal(size=rows), r.integers(3, size=rows), r.random(rows)
    X[:3] += 9
    for model, targets, method in [
        (KNeighborsRegressor(4, weights=weights, ties=ties), y, "predict"),
        (KNeighborsClassifier(4, weights=weights, ties=ties, class_weight="balanced"), labels, "predict_proba"),
        (KNeighborsClassifier(4, weights=weights, ties=ties), labels, "predict"),
    ]:
        held_out = getattr(model.fit(X, targets, scale), method)(None)
        for row in range(12):
            model.fit(*(np.delete(each, row, axis=0) for each in (X, targets, scale)))
            assert_allclose(held_out[row], getattr(model, method)(X[[row]])[0], atol=1e-11)


@pytest.mark.parametrize("rows", [60, 2400])
@pytest.mark.parametrize("metric", ["cosine", "jaccard"])
@pytest.mark.parametrize("weights", ["uniform", "distance", "tricube", lambda d: 2 - d])
def test_documents_that_share_no_term_vote_as_their_dense_form_does(weights, metric, rows):
    r = np.random.default_rng(0)
    X = (r.random((rows + 20, 40)) < 2 / rows) * r.integers(1, 4, (rows + 20, 40)) * 1.0
    X[-15:] = r.random((15, 40)) < 0.04
    (X, Q), scale = np.split(X, [rows]), r.integers(3, size=rows) / 10
    for model, y, method in [
        (KNeighborsRegressor(5, weights=weights, metric=metric), r.normal(size=(rows, 2)), "predict"),
        (KNeighborsClassifier(5, weights=weights, metric=metric), r.integers(3, size=rows), "predict_proba"),
    ]:
        answers = [
            np.vstack([getattr(model.fit(form(X), y, scale).remove([1]), method)(each) for each in (Q, None)])
            for form in (sparse.csr_array, np.asarray)
        ]
        assert_allclose(*answers, atol=1e-11)


def test_a_weight_function_equals_the_named_rule():
    r = np.random.default_rng(0)
    X, y, Q = r.integers(6, size=(2500, 2)), r.normal(size=2500), r.integers(12, size=(30, 2)) / 2
    for rows, kind in itertools.product([40, 2500], [KNeighborsRegressor, RadiusNeighborsRegressor]):
        with np.errstate(divide="ignore"):
            own = kind(3, weights=lambda d: 1 / d**2).fit(X[:rows], y[:rows]).predict(Q)
        assert_allclose(own, kind(3, weights="inverse_square").fit(X[:rows], y[:rows]).predict(Q), atol=1e-12)
    with pytest.raises(ValueError, match="shape of its argument"):
        KNeighborsRegressor(weights=lambda d: d[:, 0]).fit(X, y).predict(Q)


def test_class_weights_scale_votes_and_outputs_vote_apart():
    X, y = column(0, 1, 2, 3), np.array([[0, 5], [0, 6], [0, 6], [1, 6]])
    model = KNeighborsClassifier(4, class_weight=[{1: 9}, "balanced"]).fit(X, y)
    assert_allclose(model.predict_proba([[0]]), [[[0.25, 0.75]], [[0.5, 0.5]]])
    assert_array_equal(model.predict([[0], [3]]), [[1, 5], [1, 6]])
    with pytest.raises(ValueError, match="not among the classes"):
        KNeighborsClassifier(class_weight={"1": 2}).fit(X, y[:, 0])


def test_rounding_in_a_sum_does_not_decide_a_vote():
    model = KNeighborsClassifier(3).fit(column(5, 6, 1), ["far", "far", "near"], [0.1, 0.2, 0.3])
    assert model.predict([[0]]) == "near"


def test_radius_votes_and_outliers():
    X, labels = column(0, 1, 1.5, 8), ["a", "b", "b", "c"]
    assert_allclose(
        RadiusNeighborsClassifier(2, weights="triangular").fit(X, labels).predict_proba([[0]]), [[4 / 7, 3 / 7, 0]]
    )
    assert RadiusNeighborsClassifier(2, outlier_label="most_frequent").fit(X, labels).predict([[50]]) == "b"
    with pytest.raises(ValueError, match=r"No neighbors found for test samples array\(\[1\]\)"):
        RadiusNeighborsClassifier(2).fit(X, labels).predict([[0], [50]])


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_are_copied_and_their_columns_named_in_errors(table):
    values = np.array([0.0, 1.0, 5.0])
    targets = table({"y": ["u", "u", "v"]})["y"]
    model = KNeighborsClassifier(1).fit(table({"a": values, "b": values}), targets)
    values[:] = 0
    assert model.predict(table({"a": [4], "b": [4]})) == "v"
    with pytest.raises(ValueError, match="NaN at row 1, column 'b'"):
        model.predict(table({"a": [1.0, 2.0], "b": [1.0, None]}))
    with pytest.raises(ValueError, match="row 1, column 'b'"):
        model.predict(table({"a": [1.0, 2.0], "b": ["1", "two"]}))


def test_letter_makes_the_published_number_of_errors(shared):
    table = pd.read_csv(shared / "data" / "letter.csv")
    train, test = (table[table.split == part].drop(columns="split") for part in ("train", "test"))
    model = KNeighborsClassifier(1, ties="first").fit(train.iloc[:, 1:], train.lettr)
    assert (model.predict(test.iloc[:, 1:]) != test.lettr).sum() == 174


@every_algorithm
class TestHardSearches:
    def test_large_offset(self, algorithm):
        found = NearestNeighbors(algorithm=algorithm).fit(1.7e9 + column(0, 3, 7, 12)).kneighbors([[1.7e9 + 8]], 2)
        assert_array_equal(found, [[[1, 4]], [[2, 3]]])

    def test_one_huge_column(self, algorithm):
        r = np.random.default_rng(0)
        X = r.normal(size=(300, 16))
        X[:, 0] = 1.7e9 + r.uniform(0, 600, 300)
        assert_array_equal(
            NearestNeighbors(algorithm=algorithm).fit(X).kneighbors(X), oracle.nearest(oracle.minkowski(X, X), 5)
        )

    def test_batch_size(self, algorithm):
        X, Q = np.split((3000 + np.random.default_rng(0).normal(size=(2200, 64))).astype(np.float32), [100])
        model = NearestNeighbors(algorithm=algorithm).fit(X)
        assert_array_equal(model.kneighbors(Q[:100]), np.array(model.kneighbors(Q))[:, :100])

    @pytest.mark.parametrize("unit", [1e200, 1e-200, 1e307, 5e-324])
    def test_extreme_units(self, algorithm, unit):
        distances, rows = NearestNeighbors(algorithm=algorithm).fit(column(9, 5, 2, 7) * unit).kneighbors([[0]], 2)
        assert_array_equal(rows, [[2, 1]])
        assert_array_equal(distances, [[2 * unit, 5 * unit]])

    def test_large_p(self, algorithm):
        model = NearestNeighbors(algorithm=algorithm, p=100).fit([[9000, 0], [5000, 0], [2000, 1500]])
        assert_allclose(model.kneighbors([[0, 0]], 1), [[[2000]], [[2]]], rtol=1e-13)

    def test_radius_boundary(self, algorithm):
        X = np.random.default_rng(0).normal(size=(200, 5))
        model = NearestNeighbors(algorithm=algorithm).fit(X)
        assert all(len(model.radius_neighbors([x], model.kneighbors([x], 4)[0][0, -1])[1][0]) == 4 for x in X[:30])


class TestHardVotes:
    def test_nanosecond_times_warn(self):
        with pytest.warns(UserWarning, match="precision is lost"):
            NearestNeighbors().fit(1_700_000_000_000_000_000 + column(0, 40, 100))

    def test_distance_tie(self):
        X, y = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]]), np.array([0, 10, 20, 70])
        for order in map(list, itertools.permutations(range(4))):
            assert KNeighborsRegressor(2).fit(X[order], y[order]).predict([[0, 0]]) == 25

    def test_identical_rows(self):
        assert KNeighborsRegressor(3).fit(np.ones((8, 2)), np.arange(8)).predict([[1, 1]]) == 3.5

    def test_masses_of_ties(self):
        r = np.random.default_rng(0)
        X, y, Q = r.integers(4, size=(200_000, 3)), r.integers(5, size=200_000), r.integers(8, size=(20_000, 3)) / 2
        order = r.permutation(len(X))
        tracemalloc.start()
        for kind in (KNeighborsRegressor, KNeighborsClassifier):
            assert_array_equal(kind().fit(X, y).predict(Q), kind().fit(X[order], y[order]).predict(Q))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 300e6
        assert_array_equal(
            NearestNeighbors().fit(X).kneighbors(Q[:5])[1], oracle.nearest(oracle.minkowski(X, Q[:5]), 5)[1]
        )

    def test_masses_of_distinct_ties_go_in_smaller_waves(self, monkeypatch):
        monkeypatch.setattr("nearkin.store.lookup.ENTRIES_PER_WAVE", 500)
        y = np.arange(200.0)
        assert_allclose(KNeighborsRegressor(2).fit(np.eye(200), y).predict(np.zeros((90, 200))), y.mean())

    @pytest.mark.parametrize("names", [["a", "b"], ["b", "a"], [1, 0]])
    def test_vote_tie(self, names):
        assert KNeighborsClassifier(2).fit(column(0, 10), names).predict([[0.1]]) == names[0]

    def test_zero_distance(self):
        assert KNeighborsRegressor(3, weights="inverse_square").fit(column(0, 2, 5), [4, 6, 9]).predict([[2]]) == 6

    def test_empty_radius(self):
        with pytest.warns(UserWarning, match="no neighbors"):
            assert_array_equal(
                RadiusNeighborsRegressor(2).fit(column(0, 4), [7, 9]).predict(column(1, 50)), [7, np.nan]
            )

    def test_degrees(self):
        with pytest.warns(UserWarning, match="great_circle"):
            NearestNeighbors(metric="haversine").fit([[50, 8]])
        with pytest.raises(ValueError, match="Latitude 120 at row 1"):
            NearestNeighbors(metric="great_circle").fit([[0, 0], [120, 8]])

    def test_no_shared_column(self):
        model = KNeighborsRegressor(2, metric="nan_euclidean").fit(
            [[1, np.nan], [np.nan, 5], [np.nan, 6]], [10, 500, 900]
        )
        assert_array_equal(model.predict([[1.5, np.nan], [np.nan, np.nan]]), [10, np.nan])

    @pytest.mark.parametrize(
        ("X", "y", "Q", "message"),
        [
            (column(1, np.nan, 3), [1, 2, 3], [[0]], "NaN at row 1, column 0"),
            (column(1, 2, 3), [1, 2, np.nan], [[0]], "y contains NaN at row 2"),
            (column(1, 2, 3), [1, 2, 3], [[0], [-np.inf]], "infinity at row 1"),
            (np.empty((0, 1)), [], [[0]], r"0 sample\(s\)"),
            (column(1), [1], [[0]], "n_neighbors = 2, n_samples_fit = 1"),
            (column(1, 2, 3), [1, 2], [[0]], "X has 3, y 2"),
            (column(1, 2, 3), [1, 2, 3], [[0, 0]], "X has 2 features, but KNeighborsRegressor is expecting 1"),
        ],
    )
    def test_bad_input_is_named(self, X, y, Q, message):
        with pytest.raises(ValueError, match=message):
            KNeighborsRegressor(2).fit(X, y).predict(Q)
