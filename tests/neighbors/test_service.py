"""What a service needs of a search: metadata, upserts, UUIDs, masks by id, and files that processes share."""

import pickle
import tracemalloc
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_classifier

import nearkin
from nearkin import NearestNeighbors

RANDOM = np.random.default_rng(0)
X, Q = RANDOM.normal(size=(300, 3)), RANDOM.normal(size=(30, 3))
CELLS = pd.DataFrame(
    {
        "tenant": RANDOM.choice(["acme", "bolt", "7", "007"], 300),
        "year": RANDOM.integers(2000, 2025, 300),
        "day": pd.date_range("2024-01-01", periods=300).strftime("%Y-%m-%d"),
        "public": RANDOM.random(300) < 0.5,
        "size": pd.Categorical(RANDOM.choice(["S", "M", "L"], 300), ["S", "M", "L"], ordered=True),
    }
)


def naive(points, queries, k, allowed=True):
    return np.argsort(np.where(allowed, cdist(queries, points), np.inf), axis=1, kind="stable")[:, :k]


@pytest.fixture(scope="module")
def search():
    return NearestNeighbors().fit(X, metadata=CELLS)


@pytest.mark.parametrize(
    ("where", "allowed"),
    [
        ({"tenant": "acme"}, CELLS["tenant"] == "acme"),
        ({"tenant": "007"}, CELLS["tenant"] == "007"),
        ({"tenant": ["acme", "bolt"], "year": (2010, None)}, CELLS["tenant"].gt("a") & CELLS["year"].ge(2010)),
        ({"day": ("2024-03-01", "2024-04-15")}, CELLS["day"].between("2024-03-01", "2024-04-15")),
        ({"public": True, "size": ("M", None)}, CELLS["public"] & CELLS["size"].ge("M")),
        (lambda row: row["year"] % 2 == 0, CELLS["year"] % 2 == 0),
    ],
)
def test_where_picks_the_rows_that_pandas_does(search, where, allowed):
    expected = naive(X, Q, 5, allowed.to_numpy())
    for model in (search, pickle.loads(pickle.dumps(search))):
        assert_array_equal(model.kneighbors(Q, where=where)[1], expected)
        assert_array_equal(model.kneighbors(Q[:1], where=where)[1], expected[:1])


def test_places_that_where_leaves_empty_have_no_row(search):
    distances, rows = search.kneighbors(Q, 3, where={"day": "2024-01-03"})
    assert (rows == [2, -1, -1]).all()
    assert np.isinf(distances[:, 1:]).all()
    assert search.kneighbors(Q[:1], 2, where={"tenant": "nobody"}, return_ids=True)[1].tolist() == [[None, None]]
    assert search.kneighbors(Q[:1], 2, where={"day": (None, "2024-01-03")}, among=[2, 9])[1].tolist() == [[2, -1]]


def test_long_integers_in_metadata_take_a_range():
    model = NearestNeighbors(n_neighbors=2).fit(X[:2], metadata={"nanoseconds": [2**60, 2**61]})
    model.add(X[2:3], metadata={"nanoseconds": [2**62]})
    assert sorted(model.kneighbors(Q[:1], where={"nanoseconds": (2**61, None)})[1][0]) == [1, 2]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "chebyshev"])
def test_one_query_is_checked_and_answered_as_a_batch_is(metric):
    model, queries = NearestNeighbors(metric=metric).fit(X), np.vstack([Q, Q[:1] * 1e200, Q[:1] * 1e-200, Q[:1] * 0])
    singly = np.concatenate([model.kneighbors(query[None]) for query in queries], axis=1)
    assert_array_equal(singly, model.kneighbors(queries.tolist()))
    for cell, message in ((np.nan, "NaN"), (np.inf, "infinity")):
        with pytest.raises(ValueError, match=message):
            model.kneighbors(np.array([[0.5, cell, 0.5]]))


def test_metadata_follows_its_rows_through_changes_and_files(tmp_path):
    model = NearestNeighbors(n_neighbors=2).fit(X[:100], metadata=pl.from_pandas(CELLS[:100]))
    model.add(X[100:101], metadata={"tenant": "new", "year": 1999}).upsert(Q[:1], ids=[5], metadata=[{"year": 1999}])
    nearkin.save(model.remove([0]), tmp_path / "model.nearkin")
    for each in (model, nearkin.load(tmp_path / "model.nearkin")):
        assert each.kneighbors(Q[:1], where={"year": 1999}, return_ids=True)[1].tolist() == [[5, 100]]
        assert each.kneighbors(Q[:1], where={"day": "2024-01-06"}, return_ids=True)[1].tolist() == [[5, None]]
        assert each.kneighbors(Q[:1], where={"day": None}, return_ids=True)[1].tolist() == [[100, None]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.kneighbors(Q, where={"tennant": "acme"}), "Did you mean 'tenant'"),
        (lambda model: model.add(Q[:2], metadata=CELLS[:3]), "metadata has 3 rows, but X has 2"),
        (lambda model: model.add(Q[:1], metadata={"colour": ["red"]}), "no column 'colour'"),
        (lambda model: model.add(Q[:1], metadata={"year": ["soon"]}), "'soon', not a number"),
        (lambda model: model.upsert(Q[:1]), "upsert needs ids"),
        (lambda model: model.add(Q[:1], ids=[3]), "already stored.*upsert"),
        (lambda model: clone(model).fit(X).kneighbors(Q, where={"year": 1}), "fit was given none"),
        (lambda model: clone(model).fit(X).add(Q, metadata=CELLS[:30]), "Give metadata to fit first"),
        (lambda model: clone(model).fit(X[:2], metadata={"key": [2**60, 2**60 + 1]}).add(Q), r"beyond 2\*\*53"),
        (lambda model: model.kneighbors(Q, among=[0, 1] * 150), "looks like a mask"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(search, call, message):
    with pytest.raises(ValueError, match=message):
        call(search)
    assert search.n_samples_fit_ == 300


@pytest.mark.parametrize("query", [np.full(3, 0.123), [0.123] * 3, np.full((1, 2, 3), 0.123)])
def test_a_query_of_the_wrong_shape_gets_advice_and_is_not_printed(search, query):
    with pytest.raises(ValueError, match=r"Reshape your data with np\.reshape") as raised:
        search.kneighbors(query)
    assert "0.123" not in str(raised.value)


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.sampled_from([np.asarray, sparse.csr_array]), st.sampled_from([40, 400, 2400]))
def test_any_history_of_changes_answers_as_a_fresh_fit_does(seed, form, size):
    """Coarse values make ties, which go to the earlier position. The largest size makes many copies."""
    random = np.random.default_rng(seed)

    def draw(count):
        return random.integers(4, size=(count, 3)).astype(float)

    rows = dict(enumerate(draw(size)))
    model = NearestNeighbors().fit(form(np.array(list(rows.values()))))
    for _ in range(8):
        ids = random.choice(size + 20, random.integers(1, 6), replace=False).tolist()
        if random.random() < 0.7:
            model.upsert(form(new := draw(len(ids))), ids=ids)
            rows.update(zip(ids, new, strict=True))
        elif ids := [each for each in ids if rows.pop(each, None) is not None]:
            model.remove(ids)
        points, queries, mask = np.array(list(rows.values())), draw(3), random.random(len(rows)) < 0.9
        assert model.ids_.tolist() == list(rows)
        assert_array_equal(model.kneighbors(queries, 4)[1], naive(points, queries, 4))
        assert_array_equal(model.kneighbors(queries, 4, among=mask)[1], naive(points, queries, 4, mask))
    some = np.flatnonzero(np.isin(list(rows), ids))
    others = some[:, None] != np.arange(len(rows))
    assert_array_equal(model.kneighbors(None, 4)[1][some], naive(points, points[some], 4, others))


@pytest.mark.parametrize(
    "model",
    [
        nearkin.KNeighborsClassifier(),
        nearkin.KNeighborsRegressor(weights="distance"),
        nearkin.RadiusNeighborsRegressor(3),
        nearkin.ShepardClassifier(),
        nearkin.ShepardRegressor(),
        nearkin.LoessRegressor(0.5, 1, normalize=False),
    ],
    ids=repr,
)
def test_every_lazy_model_takes_an_upsert(model):
    y = np.where(np.arange(300) == 7, 2, X[:, 0] > 0) if is_classifier(model) else X[:, 0] ** 2
    changed = clone(model).fit(X, y).upsert(Q[:3], y[:3], ids=[300, 7, 4])
    order = np.arange(301)
    order[[300, 7, 4]] = 300, 301, 302
    fresh = clone(model).fit(np.vstack([X, Q[:3]])[order], np.concatenate([y, y[:3]])[order])
    method = "predict_proba" if is_classifier(model) else "predict"
    assert_allclose(getattr(changed, method)(Q), getattr(fresh, method)(Q), rtol=1e-9, atol=1e-12)
    assert_allclose(changed.explain(Q[:3]).to_frame()["id"], fresh.explain(Q[:3]).to_frame()["id"])


def test_uuids_serve_as_ids_and_equal_their_text(tmp_path):
    ids = [uuid.UUID(int=7919 * at) for at in range(300)]
    nearkin.save(NearestNeighbors().fit(X, ids=ids).remove(ids[0]), tmp_path / "model.nearkin")
    model = nearkin.load(tmp_path / "model.nearkin").upsert(Q[:1], ids=[ids[9]]).remove([str(ids[1])])
    assert model.kneighbors(Q[:1], 1, among=ids[5:20], return_ids=True)[1].tolist() == [[ids[9]]]
    assert model.ids_.tolist() == ids[2:]
    with pytest.raises(ValueError, match="is given 2 times"):
        model.fit(X[:2], ids=[ids[0], str(ids[0])])


@pytest.mark.parametrize("ids", [None, np.arange(300) + 1000, [f"doc {at}" for at in range(300)]], ids=type)
def test_a_mask_that_is_indexed_by_id_does_not_go_stale(ids):
    mask = (CELLS["tenant"] == "acme").set_axis(CELLS.index if ids is None else ids)
    model = NearestNeighbors().fit(X, ids=ids)
    model.remove(model.ids_[:3]).add(Q[:3], ids=None if ids is None else [5000, 5001, 5002])
    expected = mask.index.to_numpy()[naive(X, Q, 5, mask.to_numpy() & (np.arange(300) >= 3))]
    for each in (mask, mask.sample(frac=1, random_state=0)):
        assert_array_equal(model.kneighbors(Q, among=each, return_ids=True)[1], expected)


def test_a_mask_whose_index_is_that_of_a_frame_is_taken_in_order():
    mask = CELLS["tenant"] == "acme"
    expected = naive(X, Q, 5, mask.to_numpy())
    assert_array_equal(NearestNeighbors().fit(X, ids=np.arange(300) + 1).kneighbors(Q, among=mask)[1], expected)
    model = NearestNeighbors().fit(X)
    assert_array_equal(model.kneighbors(Q, among=mask.set_axis(RANDOM.permutation(400)[:300]))[1], expected)
    with pytest.raises(ValueError, match="in another order"):
        model.kneighbors(Q, among=mask[::-1])


@pytest.mark.parametrize("recall", [None, 0.9])
def test_a_mapped_file_is_shared_checked_and_safe_to_replace(tmp_path, recall):
    random, path = np.random.default_rng(1), tmp_path / "model.nearkin"
    vectors = (random.normal(size=(8040, 6)) @ random.normal(size=(6, 192))).astype(np.float32)
    model, queries = NearestNeighbors(recall=recall).fit(vectors[40:]), vectors[:40]
    nearkin.save(model, path)
    nearkin.load(path, mmap=True).kneighbors(queries)
    tracemalloc.start()
    mapped = nearkin.load(path, mmap=True)
    assert_array_equal(mapped.kneighbors(queries), model.kneighbors(queries))
    private = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert private < path.stat().st_size / 4
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / "damaged.nearkin").write_bytes(damaged)
    with pytest.raises(nearkin.ModelFileError, match="checksum"):
        nearkin.load(tmp_path / "damaged.nearkin", mmap=True)
    nearkin.save(NearestNeighbors().fit(X), path)
    assert_array_equal(mapped.kneighbors(queries[:1]), model.kneighbors(queries[:1]))
    assert mapped.upsert(queries[:1], ids=[3]).kneighbors(queries[:1], 1)[1].tolist() == [[3]]


def test_a_table_model_takes_an_upsert_by_its_id_column():
    table = pd.DataFrame({"key": [f"row {at}" for at in range(60)], "x": X[:60, 0], "town": CELLS["tenant"][:60]})
    model = nearkin.TableRegressor(1, id_column="key", trees=False).fit(table, X[:60, 0] + X[:60, 1])
    new = pd.DataFrame({"key": ["new", "row 3"], "x": [-5.0, 5.0], "town": ["acme", "elsewhere"]})
    model.upsert(new, [-5.0, 5.0])
    assert model.ids_.tolist() == [*table["key"], "new"]
    assert model.kneighbors(new, 1)[1].tolist() == [[60], [3]]
