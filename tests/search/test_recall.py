"""``recall=`` keeps its promise, judged by a naive search."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer, NearestNeighbors
from nearkin.search.approximate.training import Training
from nearkin.storage.container import read_container, write_container

ROWS, WIDTH, K = 16_000, 40, 10


def clustered(count, seed, shift=0.0, spread=1.0):
    """Rows near a ten-dimensional subspace, in forty clusters, and their clusters."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres, basis = spread * fixed.normal(size=(40, 10)), fixed.normal(size=(10, WIDTH))
    clusters = random.integers(40, size=count)
    rows = (centres[clusters] + shift + 0.6 * random.normal(size=(count, 10))) @ basis
    return (rows + 0.3 * random.normal(size=rows.shape)).astype(np.float32), clusters


X, CLUSTERS = clustered(ROWS, 1)
Q = clustered(500, 2)[0]


def low_rank(random, count, rank=16):
    """Rows in a subspace that is drawn anew each time."""
    return (random.normal(size=(count, rank)) @ random.normal(size=(rank, 64))).astype(np.float32)


def recall_of(rows, stored, queries, metric="euclidean"):
    distances = -queries.astype(float) @ stored.T if metric == "inner_product" else cdist(queries, stored, metric)
    kth = np.partition(distances, rows.shape[1] - 1, axis=1)[:, rows.shape[1] - 1, None]
    assert all(len(set(each)) == len(each) for each in rows.tolist())
    return (np.take_along_axis(distances, rows, axis=1) <= kth + 1e-9).mean()


def fitted(stored=X, recall=0.95, **settings):
    return NearestNeighbors(n_neighbors=K, recall=recall, **settings).fit(stored)


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.mark.parametrize(
    ("metric", "target"),
    [("euclidean", 0.9), ("euclidean", 0.99), ("cosine", 0.95), ("correlation", 0.9), ("inner_product", 0.95)],
)
def test_the_recall_is_met_and_reported(metric, target):
    search = fitted(recall=target, metric=metric)
    reached = recall_of(search.kneighbors(Q)[1], X, Q, metric)
    assert target <= search.recall_ < 1
    assert reached >= target - 0.01
    assert reached == pytest.approx(search.recall_, abs=0.02)


def test_distances_are_exact_and_ordered(model):
    distances, rows = model.kneighbors(Q)
    np.testing.assert_allclose(distances, np.take_along_axis(cdist(Q, X), rows, axis=1), rtol=1e-14)
    assert (np.diff(distances) >= 0).all()


def test_threads_and_batches_change_no_answer(model):
    whole = model.kneighbors(Q)
    assert np.array_equal(fitted(n_jobs=1).kneighbors(Q), whole)
    assert np.array_equal(fitted(n_jobs=3).kneighbors(Q[::-1]), np.flip(whole, axis=1))
    for among in (None, CLUSTERS < 20, CLUSTERS < 4, CLUSTERS < 1):
        singly = np.concatenate([model.kneighbors(query[None], among=among)[1] for query in Q[:40]])
        assert np.array_equal(singly, model.kneighbors(Q, among=among)[1][:40])


@pytest.mark.parametrize("k", [1, 60])
def test_the_recall_holds_for_other_k(model, k):
    assert recall_of(model.kneighbors(Q, k)[1], X, Q) >= 0.94


@pytest.mark.parametrize("share", [0.9, 0.5, 0.1, 0.025])
@pytest.mark.parametrize("by", ["chance", "cluster", "side"])
def test_the_recall_holds_under_a_filter(model, share, by):
    order = {"chance": np.random.default_rng(3).random(ROWS), "cluster": CLUSTERS, "side": X[:, 0]}[by]
    allowed = np.flatnonzero(order <= np.quantile(order, share))
    rows = model.kneighbors(Q, among=allowed)[1]
    assert np.isin(rows, allowed).all()
    assert recall_of(np.searchsorted(allowed, rows), X[allowed], Q) >= 0.94


def test_k_allowed_rows_are_all_found(model):
    allowed = np.arange(K) * 1000
    assert (np.sort(model.kneighbors(Q, among=allowed)[1]) == allowed).all()


def test_a_walk_goes_on_until_it_is_out_of_the_query_s_group():
    groups = np.where(np.arange(ROWS) < ROWS - K, 0, np.arange(ROWS))
    rows = NearestNeighbors(n_neighbors=K, recall=0.9).fit(X, groups=groups).kneighbors()[1]
    assert (np.sort(rows[: ROWS - K]) == np.arange(ROWS - K, ROWS)).all()


@pytest.mark.parametrize("step", [400, ROWS // 2])
def test_the_recall_holds_after_half_the_rows_are_replaced_by_unlike_ones(step):
    search, new, queries = fitted(), clustered(ROWS // 2, 4, shift=2.0)[0], clustered(500, 5, shift=2.0)[0]
    for first in range(0, ROWS // 2, step):
        search.remove(np.arange(first, first + step)).add(new[first : first + step]).kneighbors(Q[:1])
    stored = np.vstack([X[ROWS // 2 :], new])
    assert search.recall_ < 1
    for each in (Q, queries):
        assert recall_of(search.kneighbors(each)[1], stored, each) >= 0.94


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_added_rows_that_are_unlike_the_old_find_themselves(metric):
    random = np.random.default_rng(0)
    search, added = fitted(low_rank(random, 20_000), metric=metric), low_rank(random, 700)
    assert search.add(added).recall_ < 1
    assert np.array_equal(search.kneighbors(added, 1)[1][:, 0], 20_000 + np.arange(700))


@pytest.mark.parametrize(("copies", "k"), [(2, 1), (12, 1), (12, K), (40, 1)])
def test_near_copies_do_not_flatter_the_tuning(copies, k):
    stored = np.tile(X[: 24_000 // copies], (copies, 1))
    stored += np.random.default_rng(0).normal(0, 1e-3, stored.shape)
    search = NearestNeighbors(n_neighbors=k, recall=0.95).fit(stored)
    for queries in (Q, stored[:300] + np.float32(1e-3)):
        assert recall_of(search.kneighbors(queries)[1], stored, queries) >= 0.94


def test_a_filter_may_refuse_the_query_s_own_cluster():
    random = np.random.default_rng(0)
    clusters = random.choice(200, 20_400, p=random.dirichlet(np.ones(200)))
    rows = (2 * random.normal(size=(200, 32))[clusters] + random.normal(size=(20_400, 32))).astype(np.float32)
    search, exact = fitted(rows[400:]), fitted(rows[400:], None, algorithm="brute")
    recalls = []
    for query, cluster in zip(rows[:400, None], clusters, strict=False):
        found, true = (each.kneighbors(query, among=clusters[400:] != cluster)[0] for each in (search, exact))
        recalls.append((found <= true[0, -1]).mean())
    assert search.recall_ < 1
    assert np.mean(recalls) >= 0.94
    assert min(recalls) > 0


@pytest.mark.parametrize("kind", ["means of 2", "means of 8", "means of 50", "noise", "far"])
def test_the_recall_holds_for_queries_unlike_the_rows(model, kind):
    random = np.random.default_rng(0)
    if kind.startswith("means"):
        queries = Q[random.integers(len(Q), size=(500, int(kind.split()[-1])))].mean(axis=1)
    else:
        queries = Q * 5 if kind == "far" else random.normal(0, X.std(), Q.shape)
    assert recall_of(model.kneighbors(queries)[1], X, queries) >= 0.94


def test_so_it_does_under_a_metric_that_the_codes_only_roughly_follow():
    random = np.random.default_rng(0)
    stored = low_rank(random, 16_300, rank=10)
    search = fitted(stored[300:], p=1)
    assert search.recall_ < 1
    for queries in (stored[:300], random.normal(0, 3, (300, 64))):
        assert recall_of(search.kneighbors(queries)[1], stored[300:], queries, "cityblock") >= 0.94


@pytest.mark.parametrize("seed", [0, 1, 3, 8])
def test_the_recall_holds_through_any_history_of_changes_and_filters(seed, monkeypatch):
    random, metric = np.random.default_rng(seed), ["euclidean", "cosine"][seed % 2]
    stored = low_rank(random, 12_000, rank=8)
    search, ids = fitted(stored, metric=metric), np.arange(len(stored))
    assert search.recall_ < 1

    def new_rows(count):
        old = stored[random.integers(len(stored), size=(2, count))]
        kinds = [low_rank(random, count, rank=8), old.mean(axis=0), old[0] * 1.001, old[0] / 3 + old[0, 0]]
        return kinds[random.integers(len(kinds))]

    for step in range(10):
        count, change = random.choice([5, 300, 900, 2500]), random.choice(["add", "remove", "upsert"])
        # The rows that go are those on one side, as if a topic had gone.
        rows = np.argsort(stored @ random.normal(size=stored.shape[1]))[:count]
        new = new_rows(count)
        if change == "add":
            new_ids = 100_000 * (step + 1) + np.arange(count)
            search.add(new, ids=new_ids)
            stored, ids = np.vstack([stored, new]), np.concatenate([ids, new_ids])
        elif change == "remove":
            search.remove(ids[rows])
            stored, ids = np.delete(stored, rows, axis=0), np.delete(ids, rows)
        else:
            search.upsert(new, ids=ids[rows])
            stored[rows] = new
        side = stored @ random.normal(size=stored.shape[1])
        masks = [np.ones(len(stored), bool), random.random(len(stored)) < 0.3, side > np.median(side)]
        allowed = masks[random.integers(len(masks))]
        near = np.vstack([new[:150], stored[random.integers(len(stored), size=350)]])
        queries = near + random.normal(0, 0.2, near.shape)
        with monkeypatch.context() as patch:
            patch.delattr(Training, "advance")  # No query may train.
            found = search.kneighbors(queries, among=allowed)[1]
        assert allowed[found].all()
        assert recall_of(np.cumsum(allowed)[found] - 1, stored[allowed], queries, metric) >= 0.94


def test_a_retraining_is_spread_over_many_changes(monkeypatch):
    search, shares, advance = fitted(), [], Training.advance
    first_recall = search.recall_
    monkeypatch.setattr(Training, "advance", lambda self, share: (shares.append(share), advance(self, share)))
    for first in range(0, ROWS // 3, 100):
        search.upsert(clustered(100, first)[0], ids=np.arange(first, first + 100))
    assert shares[-1] >= 1
    assert np.diff(shares, prepend=0).max() < 0.35
    assert first_recall != search.recall_ < 1


def test_a_change_takes_effect_at_once():
    search = fitted().remove([7]).add(X[7:8] + 1e-3, ids=["new"])
    assert search.kneighbors(X[7:8], 1, return_ids=True)[1].tolist() == [["new"]]


@pytest.mark.parametrize("copies", [np.zeros(150, int), np.zeros(8000, int), np.tile(np.arange(ROWS), 2)], ids=len)
def test_copies_do_not_flatter_the_tuning(copies):
    stored = np.vstack([X, X[copies]])
    search = fitted(stored)
    assert search.recall_ < 1
    assert recall_of(search.kneighbors(Q)[1], stored, Q) >= 0.94
    assert recall_of(search.kneighbors(X[:1] + 0.01)[1], stored, X[:1] + 0.01) == 1


def test_unlike_queries_can_be_given_for_tuning():
    unlike = np.random.default_rng(6).normal(size=(1000, WIDTH)).astype(np.float32) * 4
    search = NearestNeighbors(n_neighbors=K, recall=0.95).fit(X, tuning_queries=unlike[:500])
    assert recall_of(search.kneighbors(unlike[500:])[1], X, unlike[500:]) >= 0.94
    assert recall_of(search.kneighbors(unlike[:500])[1], X, unlike[:500]) == pytest.approx(search.recall_)
    with pytest.raises(ValueError, match="features"):
        search.fit(X, tuning_queries=unlike[:, 1:])
    with pytest.raises(ValueError, match="tuning_queries needs a recall"):
        NearestNeighbors().fit(X, tuning_queries=unlike)


@pytest.mark.parametrize(
    "stored",
    [
        np.random.default_rng(0).normal(size=(8000, 128)).astype(np.float32),
        X[:300],
        np.ones_like(X),
        sparse.csr_array(X[:6000]),
    ],
    ids=["no structure", "few rows", "one point", "sparse"],
)
def test_where_cells_cannot_help_the_search_stays_exact(stored):
    search = fitted(stored)
    assert search.recall_ == 1
    assert np.array_equal(search.kneighbors(stored[:20] * 1.1), fitted(stored, None).kneighbors(stored[:20] * 1.1))


def test_what_cells_cannot_serve_is_answered_exactly():
    stored = X.copy()
    stored[5], stored[6, 0] = 0, 3e38
    odd = np.vstack([np.zeros(WIDTH), X[0] * 1e9, stored[6]])
    for metric, queries in (("cosine", odd[:1]), ("euclidean", odd[1:])):
        search, exact = fitted(stored, metric=metric), fitted(stored, None, metric=metric)
        assert search.recall_ < 1
        assert np.array_equal(
            np.array(search.kneighbors(np.vstack([Q, queries])))[:, len(Q) :], exact.kneighbors(queries)
        )
        assert np.array_equal(search.kneighbors(Q[:3], 5000), exact.kneighbors(Q[:3], 5000))
    assert np.array_equal(*(np.concatenate(each.radius_neighbors(Q[:9], 8.0)[1]) for each in (search, exact)))


@pytest.mark.parametrize("recall", [0, 95, -0.5, "high", True, np.nan])
def test_a_recall_is_a_share(recall):
    with pytest.raises(ValueError, match="recall must be None, or a share"):
        fitted(X[:50], recall)


def test_every_neighbour_estimator_takes_a_recall(model):
    rows = model.kneighbors(Q)[1]
    regressor = KNeighborsRegressor(K, recall=0.95).fit(X, X[:, 0])
    np.testing.assert_allclose(regressor.predict(Q), X[rows, 0].mean(axis=1, dtype=float))
    classifier = KNeighborsClassifier(K, recall=0.95).fit(X, CLUSTERS, tuning_queries=Q)
    assert (classifier.predict(Q) == KNeighborsClassifier(K).fit(X, CLUSTERS).predict(Q)).mean() > 0.95
    transformer = KNeighborsTransformer(n_neighbors=K, mode="connectivity", recall=0.95).fit(X, tuning_queries=Q)
    assert recall_of(transformer.transform(Q).indices.reshape(-1, K), X, Q) >= 0.94
    assert max(regressor.recall_, classifier.recall_, transformer.recall_) < 1 == NearestNeighbors().fit(Q).recall_


def test_a_saved_index_answers_alike_without_training(model, tmp_path, monkeypatch):
    nearkin.save(model, tmp_path / "index.nearkin")
    monkeypatch.delattr(Training, "advance")
    monkeypatch.delattr("nearkin.search.approximate.partition.Partition.cells_of")
    for twin in (nearkin.load(tmp_path / "index.nearkin"), pickle.loads(pickle.dumps(model))):
        assert twin.recall_ == model.recall_
        assert np.array_equal(twin.kneighbors(Q), model.kneighbors(Q))


def test_a_file_whose_index_is_out_of_shape_or_range_is_refused(model, tmp_path):
    nearkin.save(model, path := tmp_path / "index.nearkin")
    document, arrays, _ = read_container(path)
    (cells,) = (at for at, each in enumerate(arrays) if each.dtype == np.int32 and each.ndim == 1)
    faults = [(cells, arrays[cells] - 2), (cells, arrays[cells] + 1)]
    for at, array in enumerate(arrays):
        faults += [(at, array[..., :-1])] + [(at, array * np.nan)] * (array.dtype.kind == "f")
    for at, array in faults:
        write_container(path, document, [*arrays[:at], array, *arrays[at + 1 :]])
        with pytest.raises(nearkin.ModelFileError):
            nearkin.load(path)
