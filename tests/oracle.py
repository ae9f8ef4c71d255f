"""The slow, obvious versions of search and voting. Nothing here calls nearkin."""

from fractions import Fraction

import numpy as np

KERNELS = {
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "tricube": lambda u: (1 - u**3) ** 3,
    "epanechnikov": lambda u: 1 - u**2,
    "triangular": lambda u: 1 - u,
    "biweight": lambda u: (1 - u**2) ** 2,
}


def minkowski(X, Q, p=2, w=1.0):
    """All distances, of shape (queries, rows), by direct differences in float64."""
    X = np.ascontiguousarray(X, dtype=float)
    rows = []
    for query in np.asarray(Q, dtype=float):
        gaps = np.abs(X - query)
        if p == np.inf:
            rows.append((gaps * (np.asarray(w) > 0)).max(axis=1))
        else:
            rows.append((w * gaps**p).sum(axis=1) ** (1 / p))
    return np.array(rows)


def nearest(distances, k):
    rows = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, rows, axis=1), rows


def places(distances, k, ties):
    """How much of a place each row has, for one query."""
    if ties == "first":
        return np.isin(np.arange(len(distances)), np.argsort(distances, kind="stable")[:k]).astype(float)
    kth = np.sort(distances)[k - 1]
    return (distances < kth) + (distances == kth) * (k - (distances < kth).sum()) / (distances == kth).sum()


def vote_weights(distances, k, weights, ties="fair", row_weights=1.0):
    base = places(distances, k, ties) * row_weights
    voting = base > 0
    result = base.copy()
    if weights in ("distance", "inverse_square"):
        if (distances[voting] == 0).any():
            return base * (distances == 0)
        result[voting] /= distances[voting] ** (1 if weights == "distance" else 2)
    elif weights != "uniform" and (bandwidth := np.sort(distances)[k]) > 0:
        result[voting] *= KERNELS[weights](distances[voting] / bandwidth)
    return result if result.any() else base


def regress(X, y, Q, k, weights="uniform", ties="fair", row_weights=1.0):
    table = np.array([vote_weights(row, k, weights, ties, row_weights) for row in minkowski(X, Q)])
    return (table / table.sum(axis=1, keepdims=True)) @ y


def classify(X, y, Q, k, weights="uniform", ties="fair", row_weights=1.0):
    """Labels and probabilities."""
    classes, labels, shares = np.unique(y), [], []
    for distances in minkowski(X, Q):
        votes, held = vote_weights(distances, k, weights, ties, row_weights), places(distances, k, ties)
        share = np.array([votes[y == each].sum() for each in classes]) / votes.sum()
        leaders = classes[share > share.max() - 1e-12]

        def preference(label, votes=votes, held=held, distances=distances):
            voters = (y == label) & (votes > 0)
            mean = np.average(distances[voters], weights=held[voters])
            return Fraction(mean).limit_denominator(10**5), -(y == label).sum()

        labels.append(min(leaders, key=preference) if ties == "fair" else leaders[0])
        shares.append(share)
    return np.array(labels), np.array(shares)
