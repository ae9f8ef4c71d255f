"""Inner products, float16 rows and list columns."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, ShepardRegressor

random = np.random.default_rng(0)
# Small whole numbers make every product exact, and many of them tie.
WHOLE = random.integers(-3, 4, (5000, 11)) * random.integers(1, 4, (5000, 1)).astype(np.float64)
ASKED = np.vstack([random.integers(-3, 4, (60, 11)), np.zeros(11)])
X = random.normal(size=(5000, 21)).astype(np.float32)


def by_product(stored, queries, k):
    distances = -(queries.astype(np.float64) @ stored.astype(np.float64).T)
    rows = np.argsort(distances, kind="stable")[:, :k]
    return np.take_along_axis(distances, rows, axis=1), rows


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [12, 900, 5000])
@pytest.mark.parametrize(("size", "asked_size"), [(1, 1), (2.0**-400, 2.0**300), (2.0**400, 2.0**-30)])
def test_the_distance_is_minus_the_product(form, rows, size, asked_size):
    stored, queries = WHOLE[:rows] * size, ASKED * asked_size
    search = NearestNeighbors(n_neighbors=7, metric="inner_product").fit(form(stored))
    assert_array_equal(search.kneighbors(form(queries)), by_product(stored, queries, 7))


@pytest.mark.parametrize("algorithm", ["auto", "kd_tree", "in_place"])
def test_products_of_rows_and_queries_of_any_length(algorithm):
    lengths = np.exp(2 * np.random.default_rng(1).normal(size=(5000, 1))).astype(np.float32)
    stored, queries = (X + 3) * lengths, X[:99] * lengths[-99:] ** 4
    found = NearestNeighbors(metric="inner_product", algorithm=algorithm).fit(stored).kneighbors(queries)
    assert_allclose(found, by_product(stored, queries, 5), rtol=1e-12)


def test_a_radius_on_products_may_be_negative():
    found = NearestNeighbors(radius=-60, metric="inner_product").fit(WHOLE).radius_neighbors(ASKED)[1]
    assert [each.tolist() for each in found] == [np.flatnonzero(each >= 60).tolist() for each in ASKED @ WHOLE.T]


def test_a_tied_vote_goes_to_the_larger_products_and_then_to_the_larger_class():
    model = KNeighborsClassifier(2, metric="inner_product")
    assert model.fit([[2], [3], [0]], ["a", "b", "a"]).predict([[1]]) == "b"
    assert model.fit([[2], [2], [0]], ["a", "b", "a"]).predict([[1]]) == "a"
    assert model.fit([[2], [2], [0]], ["a", "b", "b"]).predict([[1]]) == "b"


def test_what_needs_a_true_distance_refuses_products():
    uniform = KNeighborsRegressor(metric="inner_product").fit(X[:50], X[:50, 0])
    for attempt in (
        lambda: KNeighborsRegressor(metric="inner_product", weights="distance").fit(X, X[:, 0]),
        lambda: ShepardRegressor(metric="inner_product").fit(X, X[:, 0]),
        lambda: nearkin.LocalOutlierFactor(metric="inner_product").fit(X),
        lambda: uniform.predict_interval(X[:1]),
        lambda: uniform.set_params(weights="gaussian").predict(X[:1]),
    ):
        with pytest.raises(ValueError, match="needs a true distance"):
            attempt()
    with pytest.raises(ValueError, match="Did you mean 'inner_product'"):
        NearestNeighbors(metric="ip").fit(X)
    with pytest.raises(ValueError, match="beyond the range of float64"):
        NearestNeighbors(metric="inner_product").fit(WHOLE * 1e200)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
def test_halves_are_stored_as_they_are_and_searched_exactly(metric, tmp_path):
    halves = X.astype(np.float16)
    halves[0, :4] = 6e-8, -3e-5, -0.0, 200
    search, wide = (NearestNeighbors(metric=metric).fit(each) for each in (halves, halves.astype(np.float32)))
    nearkin.save(search, path := tmp_path / "halves.nearkin")
    assert path.stat().st_size < 1.3 * halves.nbytes
    for twin in (search, nearkin.load(path), pickle.loads(pickle.dumps(search))):
        assert twin._snapshot().points.dtype == np.float16
        assert_array_equal(twin.kneighbors(halves[:40]), wide.kneighbors(halves[:40]))
    assert_array_equal(search.add(X[:400]).kneighbors(X[:40]), wide.add(X[:400]).kneighbors(X[:40]))


def test_every_half_is_read_as_numpy_reads_it():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves), None]
    found = NearestNeighbors(radius=np.inf, metric="inner_product").fit(halves).radius_neighbors([[-1.0]])[0]
    assert_array_equal(found[0], halves[:, 0])
    with pytest.raises(ValueError, match="infinity at row 1"):
        NearestNeighbors().fit(np.array([[1], [-np.inf]], np.float16))


@pytest.mark.parametrize("algorithm", ["auto", "in_place"])
def test_missing_halves_stay_missing(algorithm):
    halves = np.array([[1, np.nan], [4, 4], [np.nan, 0]], np.float16)
    found = (
        NearestNeighbors(n_neighbors=3, metric="nan_euclidean", algorithm=algorithm).fit(halves).kneighbors([[0, 0]])
    )
    assert_allclose(found, [[[0, 2**0.5, 32**0.5]], [[2, 0, 1]]])


LIST_COLUMNS = {
    "pandas": lambda rows: pd.Series(list(rows)),
    "pandas frame": lambda rows: pd.DataFrame({"vector": rows.tolist()}),
    "pandas on Arrow": lambda rows: pd.Series(list(rows), dtype=pd.ArrowDtype(pa.list_(pa.float32()))),
    "beside a number": lambda rows: pd.DataFrame({"first": rows[:, 0], "rest": list(rows[:, 1:])}),
    "polars list": lambda rows: pl.Series(rows.tolist()),
    "polars array": lambda rows: pl.DataFrame({"vector": rows}),
    "Arrow slice": lambda rows: pa.array([rows[-1], *rows])[1:],
    "Arrow fixed size": lambda rows: pa.table({"v": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])}),
    "Arrow chunks": lambda rows: pa.chunked_array([pa.array(list(rows[:2])), pa.array(list(rows[2:]))]),
}


@pytest.mark.parametrize("column", LIST_COLUMNS.values(), ids=LIST_COLUMNS)
def test_a_list_column_is_a_matrix(column):
    found = NearestNeighbors().fit(column(X[:40])).add(column(X[40:50])).kneighbors(column(X[50:60]))
    assert_array_equal(found, NearestNeighbors().fit(X[:50]).kneighbors(X[50:60]))


@pytest.mark.parametrize("column", [pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize(
    ("cell", "message"),
    [(None, "no vector at row 1"), ([1.0], "row 1 has 1 values, but others have 2"), ([1.0, None], "NaN at row 1")],
)
def test_a_bad_vector_is_named(column, cell, message):
    with pytest.raises(ValueError, match=message):
        NearestNeighbors().fit(column([[1.0, 2.0], cell, [3.0, 4.0]]))
