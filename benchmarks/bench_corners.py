"""Inputs that could defeat the fast paths, each beside ordinary data of the same size."""

import sys

import numpy as np

from benchmarks.bench_search import gaussian, uniform, wrong_share
from benchmarks.harness import best_time, print_header, print_row
from nearkin import LoessClassifier, NearestNeighbors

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
        odd = [(with_fills(X, 15), with_fills(Q, 5)), (X, Q + 100 * away), (X, Q + 1e6 * away)]
        label = f"{rows:,} x {columns}, {queries:,} ({draw.__name__}{f', p = {p}' * (p != 2)})"
        print_row(label, ordinary, *(f"{search_seconds(*each, p) / ordinary:.1f}x" for each in odd))


def many_columns():
    shapes = (300, 20_000), (39_700, 300), (20_000, 300)  # With their queries, the first two have as many cells.
    print_header("Many columns: fit + 300 queries, in seconds", "p", *(f"{n:,} x {d:,}" for n, d in shapes))
    for p in (2, 1):
        print_row(p, *(search_seconds(gaussian(n, d), gaussian(300, d), p) for n, d in shapes))


def labelled(rows, columns, classes):
    X = r.normal(size=(rows + 200, columns))
    logits = X @ r.normal(size=(columns, classes)) * 2 / columns**0.5 + r.gumbel(size=(len(X), classes))
    return X[:rows], logits[:rows].argmax(axis=1), X[rows:]


def logistic_seconds(X, y, Q):
    return best_time(lambda: LoessClassifier().fit(X, y).predict_proba(Q), budget=0.5)[0]


def local_logistic():
    shapes = (5_000, 30), (30_000, 5), (5_000, 5), (50_000, 30)
    print_header("LoessClassifier: fit + 200 queries, in seconds", "classes", *(f"{n:,} x {d}" for n, d in shapes))
    logistic_seconds(*labelled(100, 2, 2))
    for classes in (2, 5):
        print_row(classes, *(logistic_seconds(*labelled(*shape, classes)) for shape in shapes))


if __name__ == "__main__":
    for part in (odd_values, many_columns, local_logistic):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
