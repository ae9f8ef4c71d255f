"""Inputs that could defeat the fast paths, each beside ordinary data of the same size."""

import numpy as np

from benchmarks.bench_search import gaussian, uniform, wrong_share
from benchmarks.harness import best_time, print_header, print_row
from nearkin import NearestNeighbors

r = np.random.default_rng(0)

SEARCHES = [
    (gaussian, 100_000, 16, 2_000, 2),
    (gaussian, 50_000, 128, 1_000, 2),
    (gaussian, 50_000, 64, 1_000, 1),
    (uniform, 200_000, 3, 50_000, 2),
    (uniform, 200_000, 8, 10_000, 2),
]


def with_fills(values, count):
    filled = values.copy()
    filled.flat[r.choice(values.size, count, replace=False)] = 3e38
    return filled


def search_seconds(X, Q, p):
    def search():
        return NearestNeighbors(n_neighbors=10, p=p).fit(X).kneighbors(Q)[1]

    assert wrong_share(X, Q, search(), p) == 0
    return best_time(search, repeats=5, budget=0.5)[0]


def odd_values():
    corners = "ordinary, s", "20 cells of 3e38", "queries 100 away", "queries 1e6 away"
    print_header("Odd values: fit + query at k = 10, over the ordinary time", "stored x columns, queries", *corners)
    for draw, rows, columns, queries, p in SEARCHES:
        X, Q = draw(rows, columns), draw(queries, columns)
        away = gaussian(queries, columns)
        away /= np.linalg.norm(away, axis=1, keepdims=True)
        ordinary = search_seconds(X, Q, p)
        odd = [(with_fills(X, 19), with_fills(Q, 1)), (X, Q + 100 * away), (X, Q + 1e6 * away)]
        label = f"{rows:,} x {columns}, {queries:,} ({draw.__name__}{f', p = {p}' * (p != 2)})"
        print_row(label, ordinary, *(f"{search_seconds(*each, p) / ordinary:.1f}x" for each in odd))


def many_columns():
    print_header("Many columns: fit + query", "job", "seconds", "ordinary job", "seconds", "ratio")
    for p in (2, 1):
        wide, tall = (
            search_seconds(gaussian(rows, columns), gaussian(300, columns), p)
            for rows, columns in [(300, 20_000), (20_000, 300)]
        )
        print_row(f"300 x 20,000, 300 queries, p = {p}", wide, "20,000 x 300", tall, f"{wide / tall:.1f}x")


if __name__ == "__main__":
    for part in (odd_values, many_columns):
        part()
