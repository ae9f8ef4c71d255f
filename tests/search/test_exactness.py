"""Every index gives the oracle's rows and distances."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import NearestNeighbors
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.metric_scans import POWER_ERROR, scan_powers
from nearkin._compiled.search.scan import PANEL
from nearkin.search.choice import best_scan, build_index
from nearkin.search.embedding import embed
from nearkin.search.integer_scans import CoarseScan
from nearkin.search.kdtree import TreeIndex
from nearkin.search.metric import resolve_metric
from nearkin.search.neighborhoods import Request, RowFilter
from nearkin.search.principal import PrincipalAxes, _strongest_axes
from nearkin.search.scan import Scan
from tests import oracle

ALGORITHMS = ["auto", "brute", "kd_tree", "ball_tree", "in_place"]
SHAPES = {
    "normal": lambda r, shape: r.normal(size=shape),
    "grid": lambda r, shape: r.integers(3, size=shape).astype(float),
    "tenths": lambda r, shape: r.integers(8, size=shape) / 10,
    "offset": lambda r, shape: 1.7e9 + r.normal(size=shape),
    "heavy tails": lambda r, shape: r.standard_cauchy(shape) ** 3,
    "mixed units": lambda r, shape: r.normal(size=shape) * 10.0 ** np.linspace(-8, 8, shape[1]),
    "tight clusters": lambda r, shape: r.integers(3, size=(shape[0], 1)) * 1e6 + r.normal(size=shape) * 1e-3,
    "sorted": lambda r, shape: np.sort(r.normal(size=shape), axis=0),
    "constant": lambda r, shape: np.full(shape, 0.1),
}


def assert_matches_oracle(model, X, Q, k, p=2, w=1.0):
    expected = oracle.minkowski(X, Q, p, w)
    distances, rows = model.kneighbors(Q, k)
    nearest_distances, nearest_rows = oracle.nearest(expected, k)
    assert_allclose(distances, nearest_distances, rtol=1e-13)
    if p in (1, 2, np.inf) and X.shape[1] <= 128:
        assert_array_equal(rows, nearest_rows)
        assert_array_equal(distances, nearest_distances)
        within = model.radius_neighbors(Q, distances[:, -1], return_distance=False)
        for found, row, radius in zip(within, expected, distances[:, -1], strict=True):
            assert_array_equal(found, np.flatnonzero(row <= radius))
    else:  # Two ways to take a power may order equal distances differently.
        assert_allclose(np.take_along_axis(expected, rows, axis=1), nearest_distances, rtol=1e-13)


@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([1, 2, 31, 33, 257, 1500, 4200]),
    width=st.sampled_from([1, 2, 3, 7, 8, 17, 40]),
    k=st.sampled_from([1, 2, 10, 24, 25, 130, 5000]),
    p=st.sampled_from([1, 2, 2, np.inf, 0.3, 1.5, 3, 8, 17]),
    weighted=st.booleans(),
    algorithm=st.sampled_from(ALGORITHMS),
)
@pytest.mark.parametrize("shape", SHAPES)
def test_equals_the_oracle(shape, seed, rows, width, k, p, weighted, algorithm):
    r = np.random.default_rng(seed)
    X, Q = np.split(SHAPES[shape](r, (rows + 9, width)), [rows])
    Q[0], Q[1] = X[0], Q[1] * 7
    w = r.integers(4, size=width) / 2 if weighted else 1.0
    model = NearestNeighbors(algorithm=algorithm, p=p, metric_params={"w": w} if weighted else None).fit(X)
    assert_matches_oracle(model, X, Q, min(k, rows), p, w)


@pytest.mark.parametrize("p", [1, 2, 0.7, 2.5])
@pytest.mark.parametrize("shape", SHAPES)
def test_large_scans_equal_the_oracle(shape, p):
    X, Q = np.split(SHAPES[shape](np.random.default_rng(0), (5210, 13)), [5000])
    Q[::50] *= 1e3
    Q[7] = 1e100
    assert_matches_oracle(NearestNeighbors(algorithm="brute", p=p).fit(X), X, Q, 7, p)


@pytest.mark.parametrize("shape", SHAPES)
def test_principal_axes_equal_the_oracle(shape):
    r = np.random.default_rng(0)
    X, Q = np.split(SHAPES[shape](r, (2061, 6)) @ r.normal(size=(6, 120)) + r.integers(2, size=(2061, 120)), [2001])
    Q[0], Q[1], Q[2] = X[5], 1e100, r.normal(size=120)
    scan = best_scan(X, resolve_metric(), embed(X, resolve_metric()))
    index = PrincipalAxes(scan, _strongest_axes(scan.embedding.vectors(X[:500])))
    expected = oracle.minkowski(X, Q)
    for k in (1, 5, 40):
        distances, rows = index.nearest(Q, k).as_matrices()
        assert_array_equal(rows, oracle.nearest(expected, k)[1])
        assert_array_equal(index.within(Q, distances[:, -1]).sizes, (expected <= distances[:, -1:]).sum(axis=1))


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_threads_batches_dtypes_and_layouts_change_nothing(algorithm):
    r = np.random.default_rng(0)
    X, Q = r.integers(256, size=(60_000, 9)), r.integers(256, size=(700, 9))
    expected = oracle.nearest(oracle.minkowski(X, Q[:40]), 6)
    read_only = X.astype(float)
    read_only.flags.writeable = False
    variants = [X.astype(np.uint8), X.astype(np.float32), X.astype(">f8"), np.asfortranarray(X), read_only]
    for jobs, stored in zip([1, 2, 3, 5, None], variants, strict=True):
        model = NearestNeighbors(n_neighbors=6, algorithm=algorithm, n_jobs=jobs).fit(stored)
        for queries in (Q[:1], Q[:40].astype(np.float32), np.repeat(Q, 2, axis=1)[:, ::2]):
            for found, wanted in zip(model.kneighbors(queries), expected, strict=True):
                assert_array_equal(found[:40], wanted[: len(queries)])


@pytest.mark.parametrize("p", [0.05, 0.3, 1.5, 7.7, 16])
def test_approximate_powers_keep_their_stated_error(p):
    gaps = np.float32(2) ** np.linspace(max(-120, -120 / p), min(52, 100 / p), PANEL * 4000, dtype=np.float32)
    count, none = len(gaps), np.zeros(1, int)
    lists = np.array([0, count]), none, np.empty(count), np.empty(count, int), none.copy(), np.zeros(1)
    found = Candidates(0, np.ones(1), np.zeros(1), np.full(1, np.inf), *lists, *RowFilter())
    rows, origin = np.arange(count, dtype=np.int32), np.zeros((1, 1), np.float32)
    scan_powers(float(p), 0, gaps.reshape(-1, 1, PANEL), np.zeros_like(gaps), rows, origin, found)
    assert_allclose(found.values, gaps.astype(float) ** p, rtol=(1 + p) * POWER_ERROR / 2)


def test_a_few_queries_are_split_over_parts_of_the_rows():
    X = np.random.default_rng(0).normal(size=(150_000, 48)).astype(np.float32)
    index = build_index(X, resolve_metric(), "brute")
    assert len(index._tasks(3, Request.of(3, 5), n_jobs=4)[1]) > 1
    assert_array_equal(
        index.nearest(X[:3], 5, n_jobs=4).as_matrices()[1], oracle.nearest(oracle.minkowski(X, X[:3]), 5)[1]
    )


@pytest.mark.parametrize(
    ("directions", "width", "kinds"),
    [
        (2, 2, TreeIndex),
        (2, 20, TreeIndex),
        (64, 64, (Scan, CoarseScan)),
        (128, 128, (Scan, CoarseScan)),
        (24, 400, PrincipalAxes),
    ],
)
def test_the_choice_looks_at_the_data(directions, width, kinds):
    r = np.random.default_rng(0)
    axes = np.linalg.qr(r.normal(size=(width, directions)))[0].T
    X = (r.normal(size=(60_000 if width < 100 else 20_000, directions)) @ axes).astype(np.float32)
    Q = X[:20_000] + np.float32(1e-3)
    assert isinstance(build_index(X, resolve_metric()).choose(Q, Request.of(len(Q), 5)), kinds)


def test_in_place_reads_a_memory_map_without_copying(tmp_path, monkeypatch):
    monkeypatch.setattr("nearkin.search.index._CELLS_PER_BLOCK", 5000)
    r = np.random.default_rng(0)
    np.save(tmp_path / "vectors.npy", r.integers(4, size=(3000, 12)).astype(np.float16))
    X = np.load(tmp_path / "vectors.npy", mmap_mode="r")
    model = NearestNeighbors(algorithm="in_place").fit(X)
    assert np.shares_memory(model._store.points, X)
    assert_matches_oracle(model, X, r.integers(4, size=(20, 12)), 9)
    assert_array_equal(model.kneighbors()[1], NearestNeighbors().fit(X).kneighbors()[1])
    with pytest.raises(ValueError, match="in place"):
        model.add(X[:1])
    damaged = np.array(X)
    damaged[2999, 3] = np.nan
    with pytest.raises(ValueError, match="row 2999, column 3"):
        NearestNeighbors(algorithm="in_place").fit(damaged)


def test_a_row_on_the_rounded_limit_takes_no_place_from_a_tie():
    for tied in np.float32([1, 1.3, 1.7]):
        for steps in range(1, 80):
            X = np.full((31, 1), tied)
            X[0] += steps * np.spacing(tied)
            found = build_index(X, resolve_metric("manhattan"), "kd_tree").nearest(np.zeros((1, 1)), 1, ties=True)
            assert_array_equal(found.rows, np.arange(1, 31))


@pytest.mark.parametrize(("fill", "shift", "dtype"), [(-3.4e38, 0, np.float32), (0, 1e5, np.float64)])
def test_the_tree_prunes_beside_a_fill_value_and_for_far_queries(fill, shift, dtype):
    r = np.random.default_rng(0)
    X, Q = r.normal(size=(8000, 3)).astype(dtype), r.normal(size=(10, 3)) + shift
    X[77, 0] = fill
    tree = TreeIndex(X, resolve_metric(), embed(X, resolve_metric()))
    assert_array_equal(tree.nearest(Q, 3).as_matrices()[1], oracle.nearest(oracle.minkowski(X, Q), 3)[1])
    assert tree.visited_leaves < 10 * 50
