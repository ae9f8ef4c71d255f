"""Columns of text and of vectors in the table models."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import nearkin
from nearkin import TableClassifier, TableRegressor
from nearkin.encoding import text

WORDS = np.array([f"w{number}x" for number in range(900)])


def reviews(rows, seed=0):
    """Most words are noise, which drowns the telling ones in a plain cosine."""
    random = np.random.default_rng(seed)
    topic, size = random.integers(3, size=rows), random.normal(size=rows)
    telling, noise = 10 * topic[:, None] + random.integers(14, size=(rows, 3)), random.integers(40, 900, (rows, 25))
    texts = [" ".join(each) for each in WORDS[np.hstack([telling, noise])]]
    return pd.DataFrame({"review": texts, "size": size}), topic


def embedded(rows, seed=0):
    vectors = np.random.default_rng(seed).normal(size=(rows, 40)).astype(np.float32)
    return pd.DataFrame({"embedding": list(vectors)}), vectors, vectors[:, 0] + vectors[:, 1] > 0


@pytest.fixture(scope="module")
def mixed():
    X, topic = reviews(450)
    X.loc[::50, "review"] = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_MOST_SPARSE_ROWS", 100)
        return TableRegressor(random_state=0).fit(X, topic + X["size"]), X, topic + X["size"]


def test_text_alone_is_as_good_as_a_linear_svm():
    (X, y), (new, truth) = reviews(480), reviews(1000, 1)
    svm = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(X["review"], y).score(new["review"], truth)
    learned, plain = (
        TableClassifier(attribute_weights=weights, random_state=0).fit(X[["review"]], y).score(new[["review"]], truth)
        for weights in ("auto", "uniform")
    )
    assert learned > svm - 0.01 > plain


def test_words_that_tell_nothing_do_not_make_the_model_sure():
    (X, _), (new, _), noise = reviews(400), reviews(600, 1), np.random.default_rng(2).normal(size=1000)
    low, high = TableRegressor(random_state=0).fit(X[["review"]], noise[:400]).predict_interval(new[["review"]]).T
    assert 0.86 < ((low <= noise[400:]) & (noise[400:] <= high)).mean() < 0.94


def test_text_beside_other_columns_is_dense_and_still_counts(mixed):
    model, (new, topic) = mixed[0], reviews(300, 1)
    assert not sparse.issparse(model._store.points)
    assert model.score(new, topic + new["size"]) > 0.75  # The size alone explains 0.6.


def test_dense_text_is_explained_by_its_terms(mixed):
    model, query = mixed[0], reviews(1, 1)[0]
    rows = model.explain(query).to_frame().dropna(subset="review")
    assert_allclose([sum(each.values()) for each in rows["terms_review"]], rows["share_review"])
    for shared, review in zip(rows["shared_review"], rows["review"], strict=True):
        common = set(review.split()) & set(query["review"][0].split())
        assert set(shared.split()) <= common
        assert bool(shared) == bool(common)


def test_a_stored_text_finds_itself_through_changes_and_files(mixed, tmp_path):
    (model, X, y), new = mixed, reviews(20, 1)[0]
    model, expected = pickle.loads(pickle.dumps(model)), model.predict(new)
    assert_array_equal(model.kneighbors(X[:60], 1)[0], 0)
    extra = pd.DataFrame({"review": ["wholly unheard words"], "size": [0.3]})
    assert model.add(extra, [9.0], ids=[-5]).kneighbors(extra, 1, return_ids=True)[1] == -5
    assert_allclose(model.remove([-5, 7]).add(X[7:8], y[7:8], ids=[7]).predict(new), expected, rtol=1e-9)
    nearkin.save(model, tmp_path / "m.nearkin")
    assert_allclose(nearkin.load(tmp_path / "m.nearkin").predict(new), expected, rtol=1e-9)
    assert_allclose([model.predict(new[at : at + 1])[0] for at in range(3)], expected[:3], rtol=1e-9)


def test_vectors_under_a_given_weight_are_compared_by_cosine():
    (X, vectors, y), queries = embedded(200), embedded(10, 1)[1]
    model = TableClassifier(attribute_weights="uniform").fit(X, y)
    found = model.kneighbors(pl.DataFrame({"embedding": 7 * queries}), 5)[1]
    assert model.column_types_ == {"embedding": "vector"}
    assert_array_equal(found, np.argsort(cdist(queries, vectors, "cosine"), axis=1)[:, :5])


def test_vectors_learn_the_direction_that_matters(tmp_path):
    (X, _, y), (new, _, truth) = embedded(400), embedded(400, 1)
    model = TableClassifier(random_state=0).fit(X, y)
    assert model.score(new, truth) > 0.88
    nearkin.save(model.add(new[:5], truth[:5]).remove([3]), tmp_path / "m.nearkin")
    assert_array_equal(nearkin.load(tmp_path / "m.nearkin").predict_proba(new), model.predict_proba(new))
    assert model.kneighbors(X[:1], 1)[0] == 0
    assert "embedding" in repr(model.explain(new[:1]))
    assert np.isfinite(model.predict_proba({"embedding": [None]})).all()
    with pytest.raises(ValueError, match="vectors of 40 numbers; got 2"):
        model.predict(pd.DataFrame({"embedding": [[1.0, 2.0]]}))
