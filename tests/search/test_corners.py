"""Data that strains the screens gives the oracle's answers, and still leaves few rows to be scored."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import NearestNeighbors
from nearkin._compiled.search.bytes import HAS_BYTE_GAPS
from nearkin.search import screen
from nearkin.search.choice import build_index
from nearkin.search.embedding import embed
from nearkin.search.integer_scans import ByteScan
from nearkin.search.metric import resolve_metric
from nearkin.search.principal import PrincipalAxes, _strongest_axes
from tests import oracle
from tests.search.test_exactness import SHAPES, assert_matches_oracle


@pytest.fixture
def scored(monkeypatch):
    """How many rows each query has had scored."""
    counted, score_lists = [], screen.score_lists

    def counting(metric, points, queries, starts, counts, *lists):
        counted.extend(counts)
        score_lists(metric, points, queries, starts, counts, *lists)

    monkeypatch.setattr(screen, "score_lists", counting)
    return counted


@given(
    seed=st.integers(0, 2**32),
    shape=st.sampled_from(list(SHAPES)),
    width=st.sampled_from([1, 3, 8, 17]),
    p=st.sampled_from([1, 2, np.inf, 3, 17]),
    fill=st.sampled_from([0, -9999, 3e38, 1e100]),
    algorithm=st.sampled_from(["brute", "kd_tree", "in_place"]),
)
def test_fills_and_far_queries_equal_the_oracle(seed, shape, width, p, fill, algorithm):
    r = np.random.default_rng(seed)
    X, Q = np.split(SHAPES[shape](r, (1124, width)), [1100])
    fill, farthest = (fill, 18) if p <= 2 or p == np.inf else (min(fill, 1e12), 1)
    X.flat[r.integers(X.size, size=r.choice([1, 8, 200]))] = fill
    Q += X.std() * r.normal(size=Q.shape) * r.integers(2, size=Q.shape) * np.logspace(-6, farthest, 24)[:, None]
    Q[::5, 0] = fill
    if p == 17:  # The oracle's own powers must stay in range.
        X, Q = X.clip(-1e15, 1e15), Q.clip(-1e15, 1e15)
    w = r.integers(3, size=width) / 2 if seed % 2 else 1.0
    model = NearestNeighbors(algorithm=algorithm, p=p, metric_params={"w": w} if seed % 2 else None)
    assert_matches_oracle(model.fit(X), X, Q, 4, p, w)


@pytest.mark.parametrize("p", [1, 2, np.inf])
@pytest.mark.parametrize(("algorithm", "width"), [("brute", 16), ("kd_tree", 3), ("kd_tree", 6)])
@pytest.mark.parametrize(("fill", "away"), [(3e38, 0), (-9999, 0), (0, 30), (0, 1e4), (0, 1e10)])
def test_fills_and_far_queries_leave_few_rows_to_score(scored, algorithm, width, p, fill, away):
    r = np.random.default_rng(0)
    X, Q = r.standard_normal((5000, width), np.float32), r.normal(size=(20, width)) * (1 + away)
    X.flat[::4001] = fill
    found = NearestNeighbors(algorithm=algorithm, p=p).fit(X).kneighbors(Q, 5)[1]
    assert_array_equal(found, oracle.nearest(oracle.minkowski(X, Q, p), 5)[1])
    assert sum(scored) < 20 * 12


def test_outlying_rows_obey_removals_and_leave_themselves_out():
    X = np.random.default_rng(0).normal(size=(1200, 4))
    X[:12, 1] = 3e38
    model = NearestNeighbors(n_neighbors=3).fit(X)
    model.remove([2, 500])
    kept = np.delete(X, [2, 500], axis=0)
    distances = oracle.minkowski(kept, kept) + np.diag(np.full(len(kept), np.inf))
    assert_array_equal(model.kneighbors()[1], oracle.nearest(distances, 3)[1])


@pytest.mark.parametrize("p", [1, 2])
def test_thousands_of_columns_leave_few_rows_to_score(scored, p):
    X, Q = np.split(np.random.default_rng(0).standard_normal((110, 20_003), np.float32), [103])
    Q[0], Q[1] = X[7], Q[1] * 1e4
    distances, rows = NearestNeighbors(p=p).fit(X).kneighbors(Q, 3)
    expected = oracle.nearest(oracle.minkowski(X, Q, p), 3)
    assert_array_equal(rows, expected[1])
    assert_allclose(distances, expected[0], rtol=1e-13)
    assert sum(scored) < 7 * 8


def test_principal_axes_hand_queries_off_their_sheet_to_the_scan(scored):
    r = np.random.default_rng(0)
    X = r.normal(size=(6000, 5)) @ r.normal(size=(5, 120)) + r.normal(size=(6000, 120))
    scan = build_index(X, resolve_metric(), "brute")
    index, Q = PrincipalAxes(scan, _strongest_axes(scan.embedding.vectors(X[:500]))), r.normal(size=(10, 120)) * 1e4
    assert_array_equal(index.nearest(Q, 3).as_matrices()[1], oracle.nearest(oracle.minkowski(X, Q), 3)[1])
    assert sum(scored) < 10 * 30


@pytest.mark.skipif(not HAS_BYTE_GAPS, reason="needs a CPU with AVX2")
@pytest.mark.parametrize("shape", [each for each in SHAPES if each != "constant"])
def test_the_byte_scan_equals_the_oracle_even_where_its_likely_limit_fails(shape):
    r = np.random.default_rng(0)
    X, Q = np.split(SHAPES[shape](r, (4124, 19)), [4101])
    Q[0], Q[1], Q[2], Q[3] = X[5], Q[1] * 9, Q[2] + 1e9 * X.std(), 1e200
    w = r.integers(3, size=19) / 2
    metric, distances = resolve_metric("manhattan", params={"w": w}), oracle.minkowski(X, Q, 1, w)
    index = ByteScan(X, metric, embed(X, metric))
    for index._likely_shortfall in (index._likely_shortfall, 0):  # noqa: B020
        for k in (1, 7, 40):
            assert_array_equal(index.nearest(Q, k).as_matrices(), oracle.nearest(distances, k))
    radii = np.sort(distances)[:, 9]
    assert_array_equal(index.within(Q, radii).sizes, (distances <= radii[:, None]).sum(axis=1))


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_a_query_with_a_fill_value_ties_all_rows_and_scores_none(scored, algorithm):
    X = np.random.default_rng(0).normal(size=(2000, 5))
    Q, allowed = X[:3] * [[1], [1e40], [1]] + [[3e38], [0], [0]], np.arange(2000) % 7 > 0
    model, distances = NearestNeighbors(algorithm=algorithm).fit(X), oracle.minkowski(X, Q)
    assert_array_equal(model.kneighbors(Q), oracle.nearest(distances, 5))
    assert sum(scored) < 10
    assert model.kneighbors(Q, among=allowed)[1][:2].tolist() == [[1, 2, 3, 4, 5]] * 2
    assert [len(each) for each in model.radius_neighbors(Q, 1e39)[1]] == [2000, 0, 2000]
