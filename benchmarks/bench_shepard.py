"""Shepard's method over all rows, beside blocked ``cdist`` and NumPy."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

from benchmarks.harness import best_time, print_header, print_row
from nearkin import ShepardRegressor
from nearkin.search.threads import thread_count

SITES, QUERIES = 10_000, 40_000
BLOCK = 16  # Queries at a time: few enough for a block of distances to stay in cache.


def by_numpy(sites, values, queries, power, metric):
    columns = np.column_stack([values, np.ones(len(values))])

    def block(first):
        if metric == "great_circle":
            weights = haversine_distances(np.radians(queries[first : first + BLOCK]), np.radians(sites))
            exponent = power
        else:
            weights, exponent = cdist(queries[first : first + BLOCK], sites, "sqeuclidean"), power / 2
        weights = np.reciprocal(weights, out=weights) if exponent == 1 else np.power(weights, -exponent, out=weights)
        return weights @ columns[:, 0] / (weights @ columns[:, 1])

    with ThreadPoolExecutor(thread_count(None)) as pool:
        return np.concatenate(list(pool.map(block, range(0, len(queries), BLOCK))))


def compare(queries, power, metric):
    r = np.random.default_rng(0)
    sites, values, queries = r.uniform(-60, 60, (SITES, 2)), r.uniform(1, 2, SITES), r.uniform(-60, 60, (queries, 2))

    def ours():
        return ShepardRegressor(power, metric=metric).fit(sites, values).predict(queries)

    ShepardRegressor(power, metric=metric).fit(sites, values).predict(queries[:9])
    seconds, answer = best_time(ours, 5, 1)
    tracemalloc.start()
    ours()
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    peer, expected = best_time(lambda: by_numpy(sites, values, queries, power, metric), 3, 3)
    np.testing.assert_allclose(answer, expected, rtol=1e-9)
    print_row(f"{len(queries):,}", metric, str(power), seconds, megabytes, peer, f"{peer / seconds:.1f}x")


def main():
    columns = "nearkin (s)", "peak (MB)", "NumPy (s)", "lead"
    print_header(f"Shepard's method, {SITES:,} sites, fit + predict", "queries", "metric", "power", *columns)
    compare(QUERIES, 2, "euclidean")
    compare(QUERIES // 4, 3, "euclidean")
    compare(QUERIES // 4, 2.7, "euclidean")
    compare(QUERIES // 20, 2, "great_circle")


if __name__ == "__main__":
    main()
