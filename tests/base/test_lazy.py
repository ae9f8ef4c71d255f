"""Adding and removing rows gives what a fresh fit gives."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32), rows=st.sampled_from([20, 400, 2600]), levels=st.sampled_from([3, 12, 10**6]))
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "model",
    [KNeighborsRegressor(4, weights="biweight"), KNeighborsClassifier(4, ties="first"), KNeighborsClassifier(4)],
)
def test_any_sequence_of_changes_equals_a_fresh_fit(model, form, seed, rows, levels):
    r = np.random.default_rng(seed)
    X, y, scale = r.integers(levels, size=(rows + 40, 2)) * 1.0, r.integers(3, size=rows + 40), r.random(rows + 40)
    y[rows + 3] = 7
    ids, following = np.arange(rows), rows
    model = clone(model).fit(form(X[ids]), y[ids], scale[ids])
    Q = form(X[[0, 1, 2, -1]] + [0, 0.5])
    for _ in range(6):
        new = np.arange(following, following := following + r.integers(1, 6))
        model.add(form(X[new]), y[new], sample_weight=scale[new])
        gone = model.ids_[model.kneighbors(Q[[0]], max(2, rows // 100))[1][0]]
        model.remove(gone)
        ids = np.setdiff1d(np.concatenate([ids, new]), gone)
        fresh = clone(model).fit(form(X[ids]), y[ids], scale[ids])
        assert_array_equal(model.ids_, ids)
        assert_array_equal(model.kneighbors(Q), fresh.kneighbors(Q))
        assert_allclose(model.predict(Q), fresh.predict(Q), atol=1e-12)
    method = "predict_proba" if hasattr(model, "classes_") else "predict"
    assert_allclose(getattr(model, method)(None), getattr(fresh, method)(None), atol=1e-11)
    assert_array_equal(model.explain(Q).to_frame().id, ids[fresh.explain(Q).to_frame().id])


def test_ids_are_stable_and_may_be_text():
    model = KNeighborsClassifier(1).fit([[0], [1], [2]], ["a", "b", "a"])
    model.remove([2, 1]).add([[5], [6]], ["longer name", "a"]).add([[9]], ["c"], ids=["x-1"])
    assert model.ids_.tolist() == [0, 3, 4, "x-1"]
    assert model.classes_.tolist() == ["a", "c", "longer name"]
    assert model.explain([[8]]).to_frame().id.tolist() == ["x-1"]
    assert model.remove("x-1").add([[9]], ["d"], ids=["x-1"]).predict([[8], [5]]).tolist() == ["d", "longer name"]


def test_partial_fit_keeps_the_newest_rows_and_the_declared_classes():
    model = KNeighborsClassifier(1, max_instances=3).partial_fit(
        np.arange(5)[:, None], [0, 0, 0, 1, 1], classes=[0, 1, 2]
    )
    assert model.ids_.tolist() == [2, 3, 4]
    model.partial_fit([[7]], [1])
    assert model.ids_.tolist() == [3, 4, 5]
    assert_array_equal(model.predict_proba([[0]]), [[0, 1, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add([[1], [np.nan]], ["a", "z"]), "row 1"),
        (lambda model: model.add([[1, 2]], ["z"]), "2 features"),
        (lambda model: model.add([[1]], [3]), "not of the kind"),
        (lambda model: model.add([[1]], ["z"], ids=[1]), "id 1 is already stored"),
        (lambda model: model.add([[1], [2]], ["z", "z"], ids=[8, 8]), "id 8 is given 2 times"),
        (lambda model: model.add([[1]], ["z"], ids=[0.5]), "0.5"),
        (lambda model: model.add([[1]], ["z"], sample_weight=[-1]), "row 0"),
        (lambda model: model.remove([0, 17]), "id 17"),
        (lambda model: model.remove([0, 1, 2]), "all 3 rows"),
    ],
)
def test_a_rejected_call_changes_nothing(change, message):
    model = KNeighborsClassifier(1).fit([[0], [1], [2]], ["a", "b", "a"])
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        change(model)
    assert pickle.dumps(model) == before


def test_pickles_hold_no_removed_points():
    X = np.random.default_rng(0).random((500, 2))
    content = pickle.dumps(NearestNeighbors().fit(X).remove([7]))
    assert X[8].tobytes() in content
    assert X[7].tobytes() not in content
    assert pickle.loads(content).add(X[:1]).ids_[-1] == 500


def test_queries_see_whole_changes_and_changes_lose_no_rows():
    model = KNeighborsRegressor(2).fit(np.arange(1, 300)[:, None], np.zeros(299))

    def churn(worker):
        for step in range(60):
            ids = [f"{worker}-{step}-{half}" for half in "ab"]
            model.add([[-1.0], [-1.0]], [-50, 50], ids=ids)
            if step % 2:
                model.remove(ids)

    with ThreadPoolExecutor(3) as pool:
        changes = [pool.submit(churn, worker) for worker in range(2)]
        while not all(change.done() for change in changes):
            assert abs(model.predict([[-1.0]])[0]) < 1e-9
    assert [change.result() for change in changes] == [None, None]
    assert len(model.ids_) == 299 + 2 * 60
