"""Missing cells in every spelling, extreme units, and calls that fail halfway."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, RadiusNeighborsClassifier

X = np.arange(8.0).reshape(4, 2)
DAYS = pd.to_datetime(["2020-01-01", "2020-01-02", None, "2020-01-09"])


@pytest.mark.parametrize(
    "table",
    [
        DAYS.to_numpy()[:, None],
        pd.DataFrame({"day": DAYS}),
        pd.DataFrame({"day": DAYS.tz_localize("UTC")}),
        pl.DataFrame({"day": DAYS.to_numpy()}),
        pd.DataFrame({"a": [1, 2, pd.NA, 4]}),
        np.ma.masked_equal(X, 4),
    ],
)
def test_a_missing_cell_is_named(table):
    with pytest.raises((TypeError, ValueError), match="row 2"):
        NearestNeighbors().fit(table)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (KNeighborsRegressor(), DAYS - DAYS[0]),
        (KNeighborsRegressor(), np.ma.masked_equal([1, 2, 3, 4], 3)),
        (KNeighborsClassifier(), DAYS),
        (KNeighborsClassifier(), ["a", "nan", np.nan, "b"]),
        (KNeighborsClassifier(), np.array([1, 1, "a", 1], dtype=object)),
        (KNeighborsClassifier(), np.array(["a", "a", 1, 1], dtype=object)),
    ],
)
def test_a_missing_or_stray_target_is_named(model, y):
    with pytest.raises(ValueError, match="row 2"):
        model.fit(X, y)


def test_a_refused_fit_leaves_the_old_model_whole():
    model = KNeighborsRegressor(1).fit(X, [0, 1, 2, 3])
    with pytest.raises(ValueError, match="NaN"):
        model.fit(np.full((4, 500), np.nan), [0, 1, 2, 3])
    assert_array_equal(model.predict(X), [0, 1, 2, 3])
    model.n_features_in_ = 500
    with pytest.raises(ValueError, match="stored rows have 2"):
        model.predict(np.ones((1, 500)))


def test_a_new_class_does_not_spoil_class_weights():
    model = KNeighborsClassifier(1, class_weight={0: 1, 1: 2, 5: 3}).fit(X, [0, 1, 0, 1])
    assert model.add([[9, 9]], [2]).predict([[9, 9]]) == 2


def test_a_negative_outlier_label_beside_unsigned_classes():
    model = RadiusNeighborsClassifier(outlier_label=-1).fit(X, np.array([0, 1, 0, 1], np.uint8))
    with pytest.warns(UserWarning, match="not in training"):
        assert model.predict([[99, 99], [2, 3]]).tolist() == [-1, 1]


@pytest.mark.parametrize(("unit", "weight"), [(4e307, 1), (1e-200, 1e-200), (1e200, 1e200)])
def test_means_in_extreme_units(unit, weight):
    model = KNeighborsRegressor(4).fit(X, np.array([1, 2, 3, 4]) * unit, np.full(4, weight))
    assert_allclose(model.predict(X[:1]), 2.5 * unit)


def test_a_huge_row_among_its_copies_is_left_out_cleanly():
    sites, huge = np.repeat(np.arange(100.0), 30)[:, None], np.r_[1e20, np.ones(2999)]
    assert_allclose(KNeighborsRegressor(3).fit(sites, huge).predict(None)[:2], [1, 1e20 / 29])
    assert_allclose(KNeighborsRegressor(3).fit(sites, sites[:, 0] + 1, huge).predict(None)[:2], 1)


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_other_metrics_in_extreme_units(unit):
    points = np.array([[9], [5], [2], [7]]) * unit
    distances, rows = NearestNeighbors(metric="nan_euclidean").fit(points).kneighbors([[0]], 2)
    assert_array_equal(rows, [[2, 1]])
    assert_allclose(distances / unit, [[2, 5]])
    for metric in ("seuclidean", "mahalanobis"):
        with pytest.raises(ValueError, match="variance of column 0"):
            NearestNeighbors(metric=metric).fit(points)


def test_mahalanobis_ignores_a_constant_column():
    points = np.c_[np.arange(7.0), np.full(7, 0.1)]
    distances, _ = NearestNeighbors(metric="mahalanobis").fit(points).kneighbors([[3, 0.2]], 1)
    assert distances == 0


@pytest.mark.parametrize("metric", ["braycurtis", "dice", "sokalsneath"])
def test_rows_of_zeros_coincide(metric):
    assert_array_equal(NearestNeighbors(metric=metric).fit([[1, 0], [0, 0]]).kneighbors([[0, 0]], 1), [[[0]], [[1]]])


def test_sparse_columns_beyond_32_bits():
    points = sparse.csr_array((np.ones(2), [5, 2**32 + 5], [0, 1, 2]), shape=(2, 2**33))
    assert_array_equal(NearestNeighbors(metric="jaccard").fit(points).kneighbors(points, 2)[0], [[0, 1], [0, 1]])


@pytest.mark.parametrize("unit", [1e100, 1e-100])
def test_mahalanobis_does_not_depend_on_the_unit(unit):
    points, search = (
        np.random.default_rng(0).normal(size=(50, 2)),
        NearestNeighbors(metric="mahalanobis", algorithm="brute"),
    )
    assert_allclose(search.fit(points * unit).kneighbors(), search.fit(points).kneighbors())


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table, lambda columns: columns["when"][:, None]])
@pytest.mark.parametrize("kind", ["datetime64", "timedelta64"])
def test_times_count_in_seconds_whatever_their_unit(kind, table):
    stored, asked = np.array([0, 1, 3], f"{kind}[D]"), np.array([25], f"{kind}[h]")
    model = NearestNeighbors().fit(table({"when": stored.astype(f"{kind}[ns]")}))
    assert_array_equal(model.kneighbors(table({"when": asked.astype(f"{kind}[ms]")}), 1), [[[3600]], [[1]]])


def test_dates_may_stand_beside_numbers_and_merged_times_warn():
    days = pd.to_datetime(["2020-01-01", "2020-01-02"])
    stored = pd.DataFrame({"when": days.tz_localize("UTC"), "size": [1, 2]}, index=[7, 3])
    asked = pl.DataFrame({"when": [days[1].date()], "size": [5]})
    assert_array_equal(NearestNeighbors().fit(stored).kneighbors(asked, 1), [[[3]], [[1]]])
    with pytest.warns(UserWarning, match="precision is lost"):
        NearestNeighbors().fit(np.datetime64("2024", "ns") + np.array([[0], [40]]))
