"""Which rows may answer: the result is that of a model which holds only those rows."""

import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_classifier
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, LeaveOneOutSearch, NearestNeighbors
from nearkin.search.choice import IndexChoice

RNG = np.random.default_rng(0)
X, Q = RNG.normal(size=(240, 2)), RNG.normal(size=(12, 2))
VALUES, GROUPS = np.sin(X[:, 0]) + X[:, 1] + RNG.normal(size=240) / 4, RNG.integers(20, size=240)
LABELS = np.digitize(VALUES, [-0.5, 1])
MODELS = [
    KNeighborsClassifier(4, class_weight="balanced"),
    KNeighborsRegressor(weights="tricube"),
    nearkin.RadiusNeighborsClassifier(0.3, outlier_label="most_frequent"),
    nearkin.RadiusNeighborsRegressor(3),
    nearkin.ShepardRegressor(),
    nearkin.ShepardClassifier(class_weight="balanced"),
    nearkin.ShepardRegressor(n_neighbors=6),
    nearkin.LoessRegressor(0.5, 1, normalize=False),
    nearkin.LoessClassifier(0.5, normalize=False),
]
# Each reaches another index: its options, its rows and its metric in SciPy.
SEARCHES = {
    "scan": ({"algorithm": "brute"}, RNG.normal(size=(500, 5)), "euclidean"),
    "16-bit scan": ({"algorithm": "brute"}, RNG.normal(size=(9000, 32)), "euclidean"),
    "8-bit scan": ({"algorithm": "brute", "p": 1}, RNG.normal(size=(4200, 32)), "cityblock"),
    "tree": ({"algorithm": "kd_tree"}, RNG.normal(size=(500, 2)), "euclidean"),
    "in place": ({"algorithm": "in_place"}, RNG.normal(size=(500, 5)), "euclidean"),
    "all pairs": ({"metric": "canberra"}, RNG.normal(size=(200, 3)), "canberra"),
    "bits": ({"metric": "hamming"}, RNG.random((500, 64)) < 0.5, "hamming"),
    "copies": ({}, RNG.geometric(0.5, size=(2500, 2)).astype(float), "euclidean"),
    "documents": ({"metric": "jaccard"}, sparse.csr_array(np.eye(300)[RNG.integers(300, size=500)]), "jaccard"),
}


def targets_for(model):
    return LABELS if is_classifier(model) else VALUES


def respond(model, *arguments, **options):
    return (model.predict_proba if is_classifier(model) else model.predict)(*arguments, **options)


@pytest.fixture(params=[False, True], ids=["filtered", "gathered"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(IndexChoice, "gathering_pays", lambda *_: request.param)


def naive(points, queries, metric, k, may_answer):
    dense = points.toarray() if sparse.issparse(points) else points
    distances = np.where(may_answer, cdist(dense[queries], dense, metric), np.inf)
    return np.argsort(distances.round(12), axis=1, kind="stable")[:, :k]


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize("share", [0.2, 0.9])
def test_every_index_honours_among(name, share, either_way):
    options, points, metric = SEARCHES[name]
    mask, queries = np.random.default_rng(1).random(points.shape[0]) < share, np.arange(100)
    found = NearestNeighbors(**options).fit(points).kneighbors(points[queries], 30, among=mask)[1]
    assert_array_equal(found, naive(points, queries, metric, 30, mask))


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize("group_size", [None, 7])
def test_every_index_leaves_out_a_row_or_its_group(name, group_size, either_way):
    options, points, metric = SEARCHES[name]
    rows = np.arange(points.shape[0])
    groups, mask, some = rows // (group_size or 1), rows % 3 > 0, rows[:: len(rows) // 50]
    model = NearestNeighbors(**options).fit(points, groups=group_size and groups)
    others = groups != groups[some, None]
    assert_array_equal(model.kneighbors()[1][some], naive(points, some, metric, 5, others))
    assert_array_equal(model.kneighbors(among=mask)[1][some], naive(points, some, metric, 5, others & mask))


@given(st.lists(st.integers(0, 239), min_size=1, unique=True), st.integers(0, 4))
def test_ids_and_positions_stay_right_through_changes(allowed, removed):
    names = np.array([f"row {at}" for at in range(240)], dtype=object)
    gone = np.setdiff1d(np.arange(240), allowed)[:: 50 - removed][:removed]
    model = NearestNeighbors().fit(X[:235], ids=names[:235]).add(X[235:], ids=names[235:]).remove(names[gone])
    k, mask = min(3, len(allowed)), np.isin(np.arange(240), allowed)
    expected = names[np.argsort(np.where(mask, cdist(Q, X), np.inf), axis=1)[:, :k]]
    assert_array_equal(model.kneighbors(Q, k, among=names[allowed], return_ids=True)[1], expected)
    assert_array_equal(model.ids_[model.kneighbors(Q, k, among=np.delete(mask, gone))[1]], expected)
    near = model.radius_neighbors(Q[:1], 1, among=set(names[allowed]), return_ids=True)[1][0]
    assert near.tolist() == names[mask & (cdist(Q[:1], X)[0] <= 1)].tolist()


def test_precomputed_distances_keep_all_their_columns():
    mask = np.arange(240) < 3
    found = NearestNeighbors(metric="precomputed").fit(cdist(X, X)).kneighbors(cdist(Q, X), 2, among=mask)[1]
    assert_array_equal(found, np.argsort(cdist(Q, X[:3]), axis=1)[:, :2])


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_predictions_are_those_of_a_model_with_only_the_allowed_rows(model, either_way):
    y, ids, mask = targets_for(model), 1000 - np.arange(240), X[:, 0] > -0.3
    whole, part = clone(model).fit(X, y, ids=ids), clone(model).fit(X[mask], y[mask], ids=ids[mask])
    assert_allclose(respond(whole, Q, among=ids[mask]), respond(part, Q), rtol=1e-7, atol=1e-9)
    pd.testing.assert_frame_equal(whole.explain(Q, among=mask).to_frame(), part.explain(Q).to_frame(), atol=1e-9)


@pytest.mark.parametrize("kind", [nearkin.TableClassifier, nearkin.TableRegressor])
def test_a_table_model_answers_as_if_the_other_rows_were_removed(kind):
    model, mask = kind().fit(X, targets_for(kind()), ids=np.arange(240) + 7), np.arange(240) % 9 > 0
    expected = respond(copy.copy(model).remove(model.ids_[~mask]), Q)
    assert_allclose(respond(model, Q, among=mask), expected, rtol=1e-9)
    assert set(model.explain(Q, among=mask).to_frame()["id"]) <= set(model.ids_[mask])


def test_too_few_rows_are_refused_by_search_and_used_by_prediction():
    model = KNeighborsClassifier(5).fit(X, LABELS)
    with pytest.raises(ValueError, match="n_neighbors = 5, but among allows only 2 rows"):
        model.kneighbors(Q, among=[3, 4, 4])
    pair = np.flatnonzero(LABELS == 2)[:2]
    assert model.predict_proba(Q[:1], among=pair).tolist() == [[0, 0, 1]]
    assert model.predict(Q[:1], among=pair).tolist() == [2]
    assert NearestNeighbors().fit(X).radius_neighbors(Q, among=[])[1][0].tolist() == []


@pytest.mark.parametrize(
    ("among", "message"), [([], "allows 0 of the 240"), ([True, False], "each of the 240"), ([240], "has the id 240")]
)
def test_a_bad_among_is_refused(among, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsRegressor().fit(X, VALUES).predict(Q, among=among)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_leaving_out_a_group_equals_refitting_without_it(model):
    y, method = targets_for(model), "predict_proba" if is_classifier(model) else "predict"
    expected = cross_val_predict(model, X, y, groups=GROUPS, cv=LeaveOneGroupOut(), method=method)
    fitted = clone(model).fit(X, y, groups=[f"patient {each}" for each in GROUPS])
    assert_allclose(next(fitted._leave_one_out([{}])), expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("model", [KNeighborsRegressor(), nearkin.LeastSquaresRegressor()], ids=repr)
def test_tuning_leaves_out_groups(model):
    errors = cross_val_predict(model, X, VALUES, groups=GROUPS, cv=LeaveOneGroupOut()) - VALUES
    search = LeaveOneOutSearch(model, {}, scoring="neg_mean_squared_error").fit(X, VALUES, groups=GROUPS)
    assert search.best_score_ == pytest.approx(-np.mean(errors**2))


def test_groups_last_through_changes_and_files(tmp_path):
    model = KNeighborsRegressor(1).fit([[0], [1], [5]], [10, 20, 30], groups=["a", "a", "b"])
    nearkin.save(model, tmp_path / "model.nearkin")
    model = nearkin.load(tmp_path / "model.nearkin").add([[6]], [40], groups=["b"]).add([[90], [91]], [50, 60])
    assert model.predict(None).tolist() == [30, 30, 20, 20, 60, 50]
    with pytest.raises(nearkin.RowError, match="only 4 rows may answer"):
        model.kneighbors(n_neighbors=5)
    with pytest.raises(nearkin.RowError, match="Row 1 has no group"):
        clone(model).fit([[0], [1]], [1, 2], groups=["a", None])


def test_a_row_is_its_own_neighbour_among_its_copies():
    rows = [[0], [0], [0], [5]]
    assert nearkin.kneighbors_graph(rows, 1, include_self=True).diagonal().tolist() == [1, 1, 1, 1]
    assert nearkin.KNeighborsTransformer(mode="connectivity", n_neighbors=2).fit_transform(rows).diagonal().all()
