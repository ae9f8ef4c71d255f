"""Sharded on one and on two one-thread worker processes: the time of a scan-bound job, and the bytes that move."""

import dask.array as da
import numpy as np
import psutil

from benchmarks.harness import best_time, print_header, print_row
from nearkin import KNeighborsRegressor, LoessRegressor, NearestNeighbors, ShepardRegressor
from nearkin.distributed import Sharded
from nearkin.distributed.cluster import start_local_cluster

ROWS, WIDTH, QUERIES, SHARDS, K = 400_000, 64, 8_000, 4, 10


def gaussian(rows, width, shards):
    return da.random.default_rng(0).standard_normal((rows, width), chunks=(rows // shards, width)).astype(np.float32)


def bytes_moved():
    """All that has crossed the loopback interface so far, Dask's own messages included."""
    return sum(each.bytes_sent for name, each in psutil.net_io_counters(pernic=True).items() if name.startswith("lo"))


def traffic(client):
    moved = []
    points, queries = gaussian(20_000, 16, SHARDS), np.random.default_rng(1).normal(size=(20_000, 16))
    for model in (
        NearestNeighbors(n_neighbors=K),
        KNeighborsRegressor(K),
        ShepardRegressor(),
        LoessRegressor(n_neighbors=50, degree=1),
    ):
        sharded = Sharded(model, client).fit(points, points[:, 0])
        ask = sharded.predict if hasattr(sharded, "predict") else sharded.kneighbors
        ask(queries[:100])
        before = bytes_moved()
        ask(queries)
        moved.append((model, (bytes_moved() - before) / len(queries)))
    return moved


def main():
    points, queries = gaussian(ROWS, WIDTH, SHARDS), np.random.default_rng(1).normal(size=(QUERIES, WIDTH))
    search = NearestNeighbors(n_neighbors=K, n_jobs=1).fit(points.compute())
    expected = search.kneighbors(queries)

    def timed(model):
        seconds, found = best_time(lambda: model.kneighbors(queries), 3, 10)
        np.testing.assert_array_equal(found, expected)
        return seconds, 1e3 * best_time(lambda: model.kneighbors(queries[:1]), 5)[0]

    title = f"{ROWS:,} x {WIDTH} Gaussian float32 in {SHARDS} shards, {QUERIES:,} queries, k = {K}"
    print_header(title, "search", "one thread (s)", "two (s)", "speed-up", "a single query (ms)")
    (one, latency), (two, _) = timed(search), timed(search.set_params(n_jobs=2))
    print_row("no Dask", one, two, f"{one / two:.2f}x", latency)
    times = []
    for workers in (1, 2):
        with start_local_cluster(n_workers=workers, threads_per_worker=1) as client:
            seconds, latency = timed(Sharded(NearestNeighbors(n_neighbors=K), client).fit(points))
            times.append(seconds)
            if workers == 2:
                moved = traffic(client)
    print_row("`Sharded`", *times, f"{times[0] / times[1]:.2f}x", latency)
    print_header(f"Bytes moved per query: 2 workers, {SHARDS} shards, 16 columns", "model", "bytes")
    for model, count in moved:
        print_row(f"`{model}`", f"{count:,.0f}")


if __name__ == "__main__":
    main()
