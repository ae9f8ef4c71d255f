"""A worker of the tests' own cluster dies during a fit or a query: the answer is right, or an error says why not."""

import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal

from nearkin import KNeighborsRegressor
from nearkin.distributed import Sharded

random = np.random.default_rng(0)
X, Y, QUERIES = random.integers(0, 5, (240, 4)) * 0.5, random.normal(size=240), random.integers(0, 9, (20, 4)) * 0.25
ROWS = da.from_array(X, chunks=(60, 4))


@pytest.fixture
def fuse(client, tmp_path):
    """``fuse(value)`` returns the value. After ``fuse.light()``, the first worker to call it kills itself instead."""
    path, ours = tmp_path / "lit", os.getpid()

    def fuse(value):
        if os.getpid() != ours:
            try:
                path.rename(path.with_name("burnt"))
            except FileNotFoundError:
                return value
            psutil.Process().kill()
        return value

    fuse.light = path.touch
    yield fuse
    assert path.with_name("burnt").exists()
    client.wait_for_workers(2)


def test_a_death_during_a_fit_changes_no_answer(client, fuse):
    expected = KNeighborsRegressor().fit(X, Y).predict(QUERIES)
    rows = ROWS.map_blocks(fuse, meta=X[:0])
    fuse.light()
    assert_array_equal(Sharded(KNeighborsRegressor(), client).fit(rows, Y).predict(QUERIES), expected)


def test_a_death_during_a_shuffle_cannot_pair_rows_with_other_targets(client, fuse):
    table = pd.DataFrame({"x": np.arange(240.0), "t": Y})
    frame = dd.from_pandas(table, npartitions=4).shuffle("x", shuffle_method="tasks").map_partitions(fuse, meta=table)
    fuse.light()
    with pytest.raises(RuntimeError, match="lost during a shuffle"):
        Sharded(KNeighborsRegressor(1), client).fit(frame[["x"]], frame["t"])


def test_a_death_during_a_query_changes_no_answer_unless_rows_cannot_be_had_again(client, fuse):
    def fitted(rows, metric="manhattan"):
        return Sharded(KNeighborsRegressor(metric=metric), client).fit(rows, Y)

    def scattered(worker):
        return da.from_delayed(client.scatter(X[:120], workers=[worker], hash=False), (120, 4), float)

    steady = fitted(ROWS, lambda a, b: fuse(np.abs(a - b).sum()))
    reordered = fitted(ROWS.map_blocks(lambda block: np.random.default_rng().permutation(block), meta=X[:0]))
    sourceless = fitted(da.concatenate([scattered(worker) for worker in client.nthreads()]))
    expected = KNeighborsRegressor(metric="manhattan").fit(X, Y).predict(QUERIES)
    fuse.light()
    assert_array_equal(steady.predict(QUERIES), expected)
    client.wait_for_workers(2)
    assert_array_equal(steady.predict(QUERIES), expected)
    with pytest.raises(RuntimeError, match="source now gives other rows or another order"):
        reordered.predict(QUERIES)
    with pytest.raises(RuntimeError, match="stored rows are gone"):
        sourceless.predict(QUERIES)
