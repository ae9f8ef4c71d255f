"""Sparse documents beside sparse_dot_topn."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sparse_dot_topn import sp_matmul_topn

from benchmarks.harness import best_time, print_header, print_row
from nearkin import NearestNeighbors
from nearkin.search.threads import thread_count


def documents(count, exponent, terms=80, vocabulary=50_000):
    chances = 1 / np.arange(1, vocabulary + 1) ** exponent
    words = np.random.default_rng(0).choice(vocabulary, count * terms, p=chances / chances.sum())
    counts = sparse.csr_matrix((np.ones(len(words)), (np.repeat(np.arange(count), terms), words)))
    return TfidfTransformer().fit_transform(counts)


def main():
    title = "20,000 tf-idf documents of 80 Zipf-drawn terms, 5,000 queries, k = 10: fit + query, in seconds"
    print_header(title, "Zipf exponent", "nearkin", "sparse_dot_topn", "lead")
    for exponent in (0.7, 1.0, 1.3):
        matrix = documents(25_000, exponent)
        X, Q = matrix[:20_000], matrix[20_000:]
        model = NearestNeighbors(n_neighbors=10, metric="cosine")
        ours, (distances, _) = best_time(lambda X=X, Q=Q, model=model: model.fit(X).kneighbors(Q), budget=20)
        theirs, top = best_time(
            lambda X=X, Q=Q: sp_matmul_topn(Q, X.T.tocsr(), 10, sort=True, n_threads=thread_count(None))
        )
        np.testing.assert_allclose(1 - distances.ravel(), top.data, atol=1e-12)
        print_row(exponent, ours, theirs, f"{theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
