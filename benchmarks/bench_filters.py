"""Search among some of the rows, beside search among all: python -m benchmarks filters"""

from functools import partial

import numpy as np

from benchmarks.harness import best_time, print_header, print_row
from nearkin import NearestNeighbors

ROWS, WIDTH, QUERIES, K = 200_000, 64, 2000, 10
SHARES = (0.999, 0.9, 0.75, 0.6, 0.5, 0.2, 0.05, 0.01, 0.001)


def compare(title, X, queries):
    model, random = NearestNeighbors(n_neighbors=K).fit(X), np.random.default_rng(1)
    for _ in range(3):  # The choice of index settles after some queries.
        model.kneighbors(queries)
    whole, _ = best_time(lambda: model.kneighbors(queries), repeats=5)
    print_header(f"{title}: time over the unfiltered {whole:.3f} s", "allowed rows", *(f"{s:.1%}" for s in SHARES))
    remoteness = np.linalg.norm(X - queries.mean(axis=0), axis=1)
    orders = {"at random": random.permutation(ROWS), "a run": np.arange(ROWS), "the farthest": np.argsort(-remoteness)}
    for name, order in orders.items():
        ratios = []
        for share in SHARES:
            mask = np.zeros(ROWS, dtype=bool)
            mask[order[: int(share * ROWS)]] = True
            ratios.append(best_time(partial(model.kneighbors, queries, among=mask), repeats=5)[0] / whole)
        print_row(name, *ratios)
    ids = random.permutation(ROWS)
    print_row(
        "at random, as ids",
        *(best_time(partial(model.kneighbors, queries, among=ids[: int(s * ROWS)]), 5)[0] / whole for s in SHARES),
    )


if __name__ == "__main__":
    points = np.random.default_rng(0).normal(size=(ROWS + QUERIES, WIDTH))
    compare(f"{ROWS:,} x {WIDTH} float32", *np.split(points.astype(np.float32), [ROWS]))
    points[::10] += 1  # "The farthest" then refuses the queries' own cluster first.
    points[ROWS:] = 1 + np.random.default_rng(2).normal(size=(QUERIES, WIDTH))
    compare("The same in float64, with the queries in a cluster of a tenth of the rows", *np.split(points, [ROWS]))
