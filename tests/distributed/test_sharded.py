import pickle
import subprocess
import sys
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from nearkin import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    LeastSquaresRegressor,
    LoessClassifier,
    LoessRegressor,
    NearestNeighbors,
    RadiusNeighborsRegressor,
    ShepardClassifier,
    ShepardRegressor,
)
from nearkin.distributed import Sharded, shards
from nearkin.distributed import chunks as estimates
from tests.search.test_recall import clustered, recall_of

SIZES = (0, 3, 150, 0, 1, 86, 0)
random = np.random.default_rng(0)
# On a lattice, most queries have ties at the k-th place, and those ties straddle the shards.
X = random.integers(0, 5, (240, 4)) * 0.1
QUERIES = np.vstack([X[:10], random.integers(0, 9, (30, 4)) * 0.05])
Y = random.normal(5, 1, (240, 2))
LABELS = np.array(["m", "zebra", "b"] * 3 + list(random.choice(["m", "b"], 226)) + ["a"] * 5)
WEIGHTS = np.where(np.arange(240) < 4, 0, random.uniform(0.5, 2, 240))


def chunked(values, sizes=SIZES):
    return None if values is None else da.from_array(values, chunks=(sizes, *values.shape[1:]))


def both(client, estimator, y=None, weights=None, points=X):
    options = {} if weights is None else {"sample_weight": weights}
    single = clone(estimator).fit(points, y, **options)
    (single.kneighbors if y is None else single.predict)(points)  # Compile once here, not again on each worker.
    return Sharded(estimator, client).fit(chunked(points), chunked(y, (100, 140)), chunked(weights)), single


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "seuclidean", "mahalanobis"])
def test_neighbours_are_identical(client, metric):
    sharded, single = both(client, NearestNeighbors(n_neighbors=7, metric=metric))
    assert_array_equal(sharded.kneighbors(QUERIES), single.kneighbors(QUERIES))
    assert_array_equal(sharded.kneighbors(), single.kneighbors())


@pytest.mark.parametrize(
    "estimator",
    [KNeighborsClassifier(class_weight="balanced"), ShepardClassifier(), LoessClassifier(n_neighbors=30)],
    ids=repr,
)
def test_among_narrows_the_shards(client, estimator):
    sharded, single = both(client, estimator, LABELS)
    for among in (np.arange(240) % 3 == 0, [160, 238, 239]):
        assert_allclose(sharded.predict_proba(QUERIES, among), single.predict_proba(QUERIES, among), atol=1e-9)
        assert sharded.explain(QUERIES, among).to_frame().id.equals(single.explain(QUERIES, among).to_frame().id)
    if hasattr(single, "kneighbors"):
        assert_array_equal(sharded.kneighbors(None, 2, among=among), single.kneighbors(None, 2, among=among))


def test_rows_keep_their_targets_through_a_shuffle(client):
    keys, shuffled = np.arange(4000), random.permutation(4000)
    left = dd.from_pandas(pd.DataFrame({"key": keys, "x": keys * 1.0}), npartitions=4)
    frame = left.merge(dd.from_pandas(pd.DataFrame({"key": shuffled, "t": shuffled * 2.0}), npartitions=4), on="key")
    model = Sharded(KNeighborsRegressor(1), client).fit(frame[["x"]], frame["t"])
    assert_array_equal(model.predict(pd.DataFrame({"x": keys * 1.0})), keys * 2)
    assert model.score(frame[["x"]], frame["t"]) == 1
    with pytest.warns(UserWarning, match="different shuffles"):
        Sharded(KNeighborsRegressor(1), client).fit(frame[["x"]].values, frame["t"].values)


def test_other_searches(client):
    sharded, single = both(client, NearestNeighbors(radius=0.15))
    assert_array_equal(sharded.kneighbors(chunked(QUERIES, (9, 0, 31)), 240), single.kneighbors(QUERIES, 240))
    assert (sharded.kneighbors_graph(QUERIES) != single.kneighbors_graph(QUERIES)).nnz == 0
    for by_distance in (False, True):
        answers = (each.radius_neighbors(QUERIES, sort_results=by_distance) for each in (sharded, single))
        for ours, theirs in zip(*answers, strict=True):
            assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]
    with pytest.raises(ValueError, match="n_neighbors = 241, n_samples_fit = 240"):
        sharded.kneighbors(QUERIES, 241)


def test_estimates_from_more_than_a_worker_takes_at_once(client, monkeypatch):
    monkeypatch.setattr(estimates, "_CELLS_AT_ONCE", 100)
    sharded, single = both(client, NearestNeighbors(metric="seuclidean"))
    assert_array_equal(sharded.kneighbors(QUERIES), single.kneighbors(QUERIES))
    sharded, single = both(client, LoessRegressor(n_neighbors=30), Y)
    assert_array_equal(sharded.scale_, single.scale_)
    sharded, single = both(client, NearestNeighbors(metric="mahalanobis"), points=X + 1e6)
    assert_allclose(sharded.kneighbors(QUERIES + 1e6)[0], single.kneighbors(QUERIES + 1e6)[0], rtol=1e-12)


@pytest.mark.parametrize(
    "estimator",
    [
        KNeighborsRegressor(),
        KNeighborsRegressor(weights="tricube"),
        KNeighborsRegressor(weights="inverse_square", ties="first"),
        RadiusNeighborsRegressor(0.3),
        ShepardRegressor(),
        ShepardRegressor(300, metric="manhattan"),
        ShepardRegressor("auto"),
        ShepardRegressor("auto", n_neighbors=6, radius=0.12, min_neighbors=2),
    ],
    ids=repr,
)
def test_regressors(client, estimator):
    sharded, single = both(client, estimator, Y + 30 * X[:, :2], WEIGHTS)
    assert getattr(sharded, "power_", None) == getattr(single, "power_", None)
    assert_allclose(sharded.predict(QUERIES), single.predict(QUERIES), rtol=1e-12)
    assert_allclose(sharded.predict(None), single.predict(None), rtol=1e-12)
    pd.testing.assert_frame_equal(sharded.explain(QUERIES[8:12]).to_frame(), single.explain(QUERIES[8:12]).to_frame())


@pytest.mark.parametrize(
    ("estimator", "weights"),
    [
        (KNeighborsClassifier(2), None),
        (KNeighborsClassifier(4, class_weight="balanced", ties="first"), WEIGHTS),
        (ShepardClassifier(), None),
        (ShepardClassifier(class_weight={"a": 3}, radius=0.06), WEIGHTS),
    ],
)
def test_classifiers(client, estimator, weights):
    sharded, single = both(client, estimator, LABELS, weights)
    assert_array_equal(sharded.classes_, single.classes_)
    for queries in (X, QUERIES, None):
        assert_array_equal(sharded.predict(queries), single.predict(queries))
        assert_allclose(sharded.predict_proba(queries), single.predict_proba(queries), rtol=1e-12)
    assert sharded.score(chunked(X), chunked(LABELS)) == single.score(X, LABELS)


@pytest.mark.parametrize(
    ("settings", "columns", "weights"),
    [
        ({"n_neighbors": 40}, 3, None),
        ({"n_neighbors": 25, "kernel": "gaussian", "degree": 1}, 4, WEIGHTS),
        ({"n_neighbors": 5, "kernel": "uniform", "degree": 0, "normalize": False}, 2, 1.0 * (X[:, 0] > 0.25)),
        ({"n_neighbors": 120, "degree": 1}, 1, None),
    ],
)
def test_loess(client, monkeypatch, settings, columns, weights):
    monkeypatch.setattr(shards, "_NEIGHBORS_AT_ONCE", 25 * settings["n_neighbors"])
    sharded, single = both(client, LoessRegressor(**settings), Y[:, 0], weights, X[:, :columns])
    queries = QUERIES[:, :columns]
    assert_allclose(sharded.predict(queries), single.predict(queries), rtol=1e-10)
    assert_allclose(sharded.gradient(queries), single.gradient(queries), atol=1e-9)
    pd.testing.assert_frame_equal(sharded.explain(queries[:3]).to_frame(), single.explain(queries[:3]).to_frame())
    with pytest.raises(ValueError, match="Standard errors"):
        sharded.predict(queries, return_std=True)


def test_local_logistic(client):
    sharded, single = both(client, LoessClassifier(n_neighbors=30), LABELS)
    assert_array_equal(sharded.classes_, single.classes_)
    assert_allclose(sharded.predict_proba(QUERIES[:5]), single.predict_proba(QUERIES[:5]), atol=1e-9)


def test_frames_with_unknown_and_empty_partitions(client):
    table = pd.DataFrame(X, columns=list("abcd")).assign(label=LABELS, position=range(240))
    frame = dd.from_pandas(table, npartitions=12)
    frame, table = (each[(each.position > 45) & (each.a != 0.2)] for each in (frame, table))
    sharded = Sharded(KNeighborsClassifier(), client.scheduler.address).fit(frame[list("abcd")], frame.label)
    single = KNeighborsClassifier().fit(table[list("abcd")], table.label)
    assert sharded.n_samples_fit_ == len(table)
    assert_array_equal(sharded.predict(frame[list("abcd")]), single.predict(table[list("abcd")]))
    with pytest.raises(ValueError, match="feature names"):
        sharded.predict(table[list("abdc")])
    sharded.client_.close()


def test_other_forms_of_input(client):
    expected = KNeighborsRegressor().fit(X, Y).predict(QUERIES)
    for points in (X.tolist(), da.from_array(X, chunks=(100, 3))):
        assert_array_equal(Sharded(KNeighborsRegressor(), client).fit(points, Y).predict(QUERIES), expected)
    expected = NearestNeighbors().fit(sparse.csr_array(X)).kneighbors(QUERIES)
    sharded = Sharded(NearestNeighbors(), client).fit(da.from_array(X, chunks=100).map_blocks(sparse.csr_array))
    assert_array_equal(sharded.kneighbors(QUERIES), expected)


def test_masses_of_ties(client):
    points = np.random.default_rng(0).integers(0, 2, (30_000, 2)).astype(float)
    y = np.arange(30_000.0)
    sharded = Sharded(KNeighborsRegressor(), client).fit(da.from_array(points, (14_000, 2)), y)
    assert_allclose(sharded.predict(points), KNeighborsRegressor().fit(points, y).predict(points), rtol=1e-12)
    # These lists are too long for one wave.
    rows = Sharded(NearestNeighbors(), client).fit(points).radius_neighbors(points[:150], 2, return_distance=False)
    assert [len(each) for each in rows] == [30_000] * 150


def test_client_never_holds_the_rows(client):
    points = da.random.default_rng(0).normal(size=(400_000, 8), chunks=(100_000, 8))
    tracemalloc.start()
    try:
        for estimator in (KNeighborsRegressor(metric="seuclidean"), ShepardRegressor(), LoessRegressor(n_neighbors=90)):
            sharded = Sharded(estimator, client).fit(points, points[:, 0])
            assert np.abs(sharded.predict(np.zeros((3, 8)))).max() < 0.5
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < points.nbytes / 8
    places = client.who_has(sharded._shards.futures).values()
    assert len({worker for workers in places for worker in workers}) == 2


@pytest.mark.parametrize("estimator", [KNeighborsRegressor(3), LoessRegressor(n_neighbors=30, degree=1)], ids=repr)
def test_rows_have_the_ids_that_they_were_given(client, estimator):
    ids, among = np.array([f"row {239 - at}" for at in range(240)]), [f"row {at}" for at in range(0, 240, 4)]
    sharded = Sharded(estimator, client).fit(chunked(X), Y[:, 0], ids=chunked(ids, (7, 233)))
    single = clone(estimator).fit(X, Y[:, 0], ids=ids)
    assert_array_equal(sharded.ids_, ids)
    pd.testing.assert_frame_equal(*(each.explain(QUERIES[:3], among).to_frame() for each in (sharded, single)))
    assert_allclose(sharded.predict(QUERIES, among=chunked(X[:, 0] > 0)), single.predict(QUERIES, among=X[:, 0] > 0))
    if hasattr(single, "kneighbors"):
        found = (each.kneighbors(QUERIES, among=among, return_ids=True)[1] for each in (sharded, single))
        assert_array_equal(*found)
    for options, message in [({"ids": [7] * 240}, "unique"), ({"ids": [7]}, "240 ids"), ({"groups": ids}, "no groups")]:
        with pytest.raises(ValueError, match=message):
            sharded.fit(chunked(X), Y[:, 0], **options)


def test_distances_and_weights_beyond_float64(client):
    for estimator in (KNeighborsRegressor(metric="sqeuclidean"), ShepardRegressor(metric="sqeuclidean")):
        sharded = Sharded(estimator, client).fit(chunked(X * 2.0**700), Y, chunked(WEIGHTS * 2.0**1022))
        assert_allclose(sharded.predict(QUERIES * 2.0**700), estimator.fit(X, Y, WEIGHTS).predict(QUERIES))


def test_bad_rows_are_named(client):
    broken = X.copy()
    broken[200, 1] = np.nan
    model = Sharded(KNeighborsRegressor(), client)
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.fit(chunked(X), chunked(Y))
    for arguments, message in [
        ((chunked(broken), Y), "NaN at row 200, column 1"),
        ((chunked(X), chunked(broken[:, 1])), "y contains NaN at row 200"),
        ((chunked(X), Y[1:]), "X has 240, y 239"),
        ((chunked(X), np.arange(240).astype("M8[D]")), "y in numbers"),
        ((chunked(X), None), "requires y"),
        ((chunked(X)[:0], Y[:0]), "no rows"),
        ((chunked(X), Y, np.zeros(240)), "at least one non-zero"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*arguments)
    with pytest.raises(ValueError, match="NaN at row 200, column 1"):
        model.predict(chunked(broken))
    assert_array_equal(model.predict(QUERIES), KNeighborsRegressor().fit(X, Y).predict(QUERIES))
    with pytest.raises(TypeError, match="rows are on the workers"):
        pickle.dumps(model)
    assert clone(model).client is client
    assert not hasattr(model, "predict_proba")


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LeastSquaresRegressor(), "use predict_partitions"),
        (LoessRegressor(), "needs n_neighbors"),
        (LoessRegressor(n_neighbors=9, robust_iterations=2), "robust_iterations=0"),
        (LoessRegressor(n_neighbors=999), "exceeds the number of stored rows"),
        (KNeighborsRegressor(max_instances=9), "max_instances=None"),
        (KNeighborsRegressor(metric="precomputed"), "precomputed"),
        (KNeighborsRegressor(weights="near"), "weights must be"),
    ],
)
def test_refusals(client, estimator, message):
    with pytest.raises(ValueError, match=message):
        Sharded(estimator, client).fit(chunked(X), chunked(Y))


DEFAULT_CLUSTER = """
import psutil, socket, ssl
from dask.distributed import Security, deploy
from nearkin import ShepardRegressor
from nearkin.distributed import Sharded

deploy.local.CPU_COUNT = deploy.utils.CPU_COUNT = 1
model = Sharded(ShepardRegressor()).fit([[0], [3]], [10, 20])
print(round(model.predict([[1]])[0]))
processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
print({each.laddr.ip for process in processes for each in process.net_connections()})

def is_greeted(address, key):
    # Dask speaks first to those whom it admits. The visitor trusts the cluster, and offers its own key.
    context = key.get_connection_args("client")["ssl_context"]
    context.verify_mode = ssl.CERT_NONE
    port = int(address.rpartition(":")[2])
    try:
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), timeout=60)) as connection:
            return bool(connection.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False

client, stranger = model.client_, Security.temporary()
for address in (client.scheduler.address, min(client.nthreads())):
    print(is_greeted(address, client.security), is_greeted(address, stranger))
client.close()
print(client.cluster.status.name)
"""


def test_the_default_cluster_is_on_loopback_and_admits_only_its_own_client():
    result = subprocess.run([sys.executable, "-c", DEFAULT_CLUSTER], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["12", "{'127.0.0.1'}", *["True", "False"] * 2, "closed"]


def test_import_without_dask_names_the_extra():
    code = "import sys; sys.modules['dask'] = None; import nearkin.distributed"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[dask]"' in result.stderr.splitlines()[-1]


def test_each_shard_is_tuned_to_a_recall(client):
    rows, queries = clustered(24_000, 1)[0], clustered(800, 2)[0]
    search = NearestNeighbors(n_neighbors=10, recall=0.9)
    clone(search).fit(rows[:12_000]).kneighbors(queries)  # Compile once here, not again on each worker.
    sharded = Sharded(search, client).fit(chunked(rows, (11_900, 100, 12_000)), tuning_queries=queries[:400])
    assert 0.9 <= sharded.recall_ < 1
    assert recall_of(sharded.kneighbors(queries[400:])[1], rows, queries[400:]) >= 0.89
    assert (
        recall_of(sharded.kneighbors(queries[400:], among=np.arange(20_000))[1], rows[:20_000], queries[400:]) >= 0.89
    )
