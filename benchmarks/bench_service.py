"""One query at a time, as a service asks: under its own mask, on a small table, and between changes."""

import faiss
import numpy as np
from scipy.spatial import cKDTree

from benchmarks import vector_sets
from benchmarks.harness import best_time, print_header, print_row
from nearkin import NearestNeighbors

K, MASKED_ROWS = 10, 100_000


def microseconds(search, *arguments):
    """The time of one call, when ``search`` is called with each set of arguments in turn."""
    return best_time(lambda: list(map(search, *arguments)), repeats=5, budget=1)[0] / len(arguments[0]) * 1e6


def small_table():
    X, queries = np.split(np.random.default_rng(0).normal(size=(3000, 8)), [2000])
    model, tree = NearestNeighbors().fit(X), cKDTree(X)
    print_header("One exact query on 2,000 x 8, in microseconds", "k", "nearkin", "cKDTree", "lead")
    for k in (1, 5, 10):
        ours = microseconds(lambda query, k=k: model.kneighbors(query, k), queries[:, None])
        theirs = microseconds(lambda query, k=k: tree.query(query, k), queries[:, None])
        print_row(k, ours, theirs, f"{theirs / ours:.2f}x")


def own_masks(X, queries):
    """faiss gets its bitmaps ready packed, and its queries ready normalised."""
    flat, units = faiss.IndexFlatIP(X.shape[1]), [X.copy(), queries.copy()]
    for each in units:
        faiss.normalize_L2(each)
    flat.add(units[0])

    def by_faiss(query, bitmap):
        selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        return flat.search(query, K, params=faiss.SearchParameters(sel=selector))

    quick, exact = (NearestNeighbors(n_neighbors=K, metric="cosine", recall=each).fit(X) for each in (0.95, None))
    title = f"One query with its own mask, on {len(X):,} words, in microseconds"
    print_header(title, "allowed", "faiss flat", "recall=0.95", "lead", "its recall", "exact", "lead")
    for share in (0.01, 0.1, 0.3):
        masks = np.random.default_rng(0).random((len(queries), len(X))) < share
        theirs = microseconds(by_faiss, units[1][:, None], np.packbits(masks, axis=1, bitorder="little"))
        times, distances = [], []
        for model in (quick, exact):

            def search(query, mask, model=model):
                return model.kneighbors(query, among=mask)[0][0]

            times.append(microseconds(search, queries[:, None], masks))
            distances.append(np.array(list(map(search, queries[:, None], masks))))
        recall = (distances[0] <= distances[1][:, -1:]).mean()
        cells = [(f"{each:,.0f}", f"{theirs / each:.2f}x") for each in times]
        print_row(f"{share:.0%}", f"{theirs:,.0f}", *cells[0], recall, *cells[1])


def between_changes(X, new, queries):
    """Each round replaces ten rows, and then asks one query. The rounds span a whole retraining."""
    model = NearestNeighbors(n_neighbors=K, metric="cosine", recall=0.95).fit(X)
    times = {"upsert": [], "query": []}
    for first in range(0, len(new), 10):
        ids = np.arange(first, first + 10)
        times["upsert"].append(best_time(lambda ids=ids: model.upsert(new[ids], ids=ids), 1)[0])
        times["query"].append(
            best_time(lambda first=first: model.kneighbors(queries[first % len(queries), None]), 1)[0]
        )
    title = f"{len(new):,} of {len(X):,} words replaced, ten at a time, in milliseconds"
    print_header(title, "call", "median", "mean", "slowest")
    for name, seconds in times.items():
        print_row(name, *(float(1e3 * summary(seconds)) for summary in (np.median, np.mean, np.max)))


def main():
    small_table()
    if (loaded := vector_sets.load("words")) is None:
        print(f"\nwords. {vector_sets.MISSING['words']}")
        return
    X, queries, _ = loaded
    own_masks(X[:MASKED_ROWS], queries[:100])
    between_changes(X[:MASKED_ROWS], X[MASKED_ROWS : MASKED_ROWS + 30_000], queries)


if __name__ == "__main__":
    main()
