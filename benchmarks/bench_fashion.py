"""The k-NN rows of Table 3 in the Fashion-MNIST paper (arXiv 1708.07747), on standardised pixels."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from benchmarks import fashion
from benchmarks.harness import DATA, print_header, print_row
from nearkin import KNeighborsClassifier, KNeighborsTransformer


def main():
    published = DATA.parent / "reference" / "fashion_mnist_knn_published.csv"
    if not (fashion.FOLDER.is_dir() and published.exists()):
        print(f"\nFashion-MNIST's accuracies need the published figures in ../shared. {fashion.MISSING}")
        return
    (X, y), (Q, truth) = fashion.load("train"), fashion.load("t10k")
    scaler = StandardScaler().fit(X)
    X, Q = scaler.transform(X).astype(np.float32), scaler.transform(Q).astype(np.float32)
    print_header("Accuracy on Fashion-MNIST", "weights", "k", "p", "published", "nearkin")
    for p, rows in pd.read_csv(published).groupby("p"):
        # One search per p serves all six rows, as a precomputed graph.
        graph = KNeighborsTransformer(n_neighbors=12, p=p).fit(X).transform(Q)
        model = KNeighborsClassifier(metric="precomputed").fit(sparse.csr_array((len(X), len(X))), y)
        for row in rows.itertuples():
            accuracy = model.set_params(n_neighbors=row.k, weights=row.weights).score(graph, truth)
            print_row(row.weights, row.k, p, f"{row.fashion_accuracy:.3f}", f"{accuracy:.4f}")
            assert accuracy >= row.fashion_accuracy - 0.005


if __name__ == "__main__":
    main()
