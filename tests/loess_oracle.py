"""LOESS and LOWESS the slow, obvious way: a dense weighted least-squares problem for each query."""

import itertools
import math

import numpy as np
from scipy import optimize, special

KERNELS = {
    "uniform": lambda u: 1.0 * (u <= 1),
    "gaussian": lambda u: np.exp(-0.5 * u**2),
    "tricube": lambda u: np.clip(1 - u**3, 0, None) ** 3,
    "epanechnikov": lambda u: np.clip(1 - u**2, 0, None),
    "triangular": lambda u: np.clip(1 - u, 0, None),
    "biweight": lambda u: np.clip(1 - u**2, 0, None) ** 2,
}


def divisors(X):
    cut = math.ceil(0.1 * len(X))
    return np.sort(X, axis=0)[cut:-cut].std(axis=0, ddof=1) if X.shape[1] > 1 else np.ones(1)


def kernel_weights(distances, span=0.75, n_neighbors=None, bandwidth=None, kernel="tricube"):
    if bandwidth and not n_neighbors:
        return KERNELS[kernel](distances / bandwidth)
    size = n_neighbors or min(len(distances), int(len(distances) * span + 1e-5))
    last = np.sort(distances)[size - 1]
    width = bandwidth or last * (1 if n_neighbors else math.sqrt(max(1, span)))
    places = (distances < last) + (distances == last) * (size - np.sum(distances < last)) / np.sum(distances == last)
    return KERNELS[kernel](distances / width) * places


def polynomial(offsets, degree):
    columns = range(offsets.shape[1])
    products = [each for d in range(degree + 1) for each in itertools.combinations_with_replacement(columns, d)]
    return np.column_stack([offsets[:, list(product)].prod(axis=1) for product in products])


def operators(X, queries, degree=2, weights=1.0, normalize=True, **window):
    """The matrices that map targets to the value, and to each slope, at the queries: (1 + features, queries, rows)."""
    scale = divisors(X) if normalize else np.ones(X.shape[1])
    result = np.zeros((1 + X.shape[1], len(queries), len(X)))
    for place, query in enumerate(queries):
        offsets = (X - query) / scale
        roots = np.sqrt(weights * kernel_weights(np.linalg.norm(offsets, axis=1), **window))
        design = polynomial(offsets, degree) * roots[:, None]
        lengths = np.linalg.norm(design, axis=0)
        solution = (np.linalg.pinv(design / lengths) / lengths[:, None] * roots)[: len(result)]
        result[: len(solution), place] = solution
    result[1:] /= scale[:, None, None]
    return result


def bisquare(residuals):
    shares = np.abs(residuals) / (6 * np.median(np.abs(residuals)))
    return np.where(shares <= 0.001, 1, np.where(shares > 0.999, 0, (1 - shares**2) ** 2))


def lowess(x, y, at, frac, it):
    def line(query, robustness):
        distances = np.abs(x - query)
        u = distances / np.sort(distances)[max(2, int(frac * len(x) + 1e-7)) - 1]
        weights = robustness * np.where(u <= 0.001, 1, np.where(u > 0.999, 0, KERNELS["tricube"](u)))
        weights /= weights.sum()
        centre = weights @ x
        variance = weights @ (x - centre) ** 2
        slope = weights @ ((x - centre) * y) / variance if variance**0.5 > 0.001 * np.ptp(x) else 0
        return weights @ y + slope * (query - centre)

    robustness = np.ones(len(x))
    for _ in range(it):
        robustness = bisquare(y - [line(query, robustness) for query in x])
    return np.array([line(query, robustness) for query in at])


def logistic(X, labels, query, degree=1, alpha=0.1, weights=1.0, **window):
    """Probabilities from a general-purpose optimiser, with a coefficient for every class."""
    offsets = (X - query) / divisors(X)
    shares = weights * kernel_weights(np.linalg.norm(offsets, axis=1), **window)
    shares = shares / shares.sum()
    centre = shares @ offsets
    unit = np.sqrt(np.mean((shares @ (offsets - centre) ** 2)[np.ptp(offsets[shares > 0], axis=0) > 0]))
    design, present = polynomial((offsets - centre) / unit, degree), np.unique(labels[shares > 0])
    counts, truth = shares / (shares @ shares), labels[:, None] == present

    def loss(flat):
        coefficients = flat.reshape(-1, len(present))
        logs = special.log_softmax(design @ coefficients, axis=1)
        slopes = coefficients * (np.arange(len(coefficients)) > 0)[:, None]
        gradient = design.T @ (counts[:, None] * (np.exp(logs) - truth)) + 2 * alpha * slopes
        return alpha * np.sum(slopes**2) - counts @ (logs * truth).sum(axis=1), gradient.ravel()

    best = optimize.minimize(loss, np.zeros(design.shape[1] * len(present)), jac=True, options={"gtol": 1e-9}).x
    result = np.zeros(labels.max() + 1)
    result[present] = special.softmax(polynomial(-centre[None] / unit, degree) @ best.reshape(-1, len(present)))
    return result
