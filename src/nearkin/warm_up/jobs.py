"""Small jobs that between them reach every compiled function, with the signatures that real jobs have.

A job's sizes are the least that take it down the path that it names.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

import nearkin
from nearkin._arrays import AnyArray, FloatArray

Job = Callable[[], None]
_STORED_TYPES = (np.float64, np.float32, np.float16, np.uint8)


def _examples(rows: int, width: int, dtype: DTypeLike = np.float64) -> tuple[AnyArray, FloatArray]:
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 100, (rows, width))
    return X.astype(dtype), np.sin(X[:, 0] / 20) + rng.normal(0, 0.1, rows)


def _neighbors() -> None:
    X, y = _examples(300, 4)
    for points in (X[:300], X[:300].astype(np.float32), np.repeat(X[:20], 100, axis=0)):
        y = np.resize(y, len(points))
        nearkin.KNeighborsClassifier().fit(points, y > 0).explain(points[:5])
        nearkin.KNeighborsRegressor().fit(points, y).predict(None)


def _loess() -> None:
    for rows, width in ((300, 1), (300, 2), (3000, 2)):
        X, y = _examples(rows, width)
        nearkin.LoessRegressor(span=0.1).fit(X, y).predict(X)
    nearkin.LoessClassifier().fit(X[:100], y[:100] > 0).predict(X[:5])
    for x in (X[:, 0], X[:, 0].round(-2)):
        nearkin.lowess(y, x, frac=0.01)


def _shepard() -> None:
    X, y = _examples(300, 2)
    for power in (2, 3):
        nearkin.ShepardRegressor(power).fit(X, y).predict(X)


def _scan(dtype: DTypeLike) -> None:
    X, _ = _examples(5000, 8, dtype)
    for rows in (300, len(X)):
        nearkin.NearestNeighbors(algorithm="brute", n_jobs=2).fit(X[:rows]).kneighbors()


def _tree(dtype: DTypeLike) -> None:
    for width in (2, 8):
        nearkin.NearestNeighbors(algorithm="kd_tree", n_jobs=2).fit(_examples(5000, width, dtype)[0]).kneighbors()


def _tables() -> None:
    penguins = nearkin.load_penguins().dropna(subset="body_mass_g")
    for target, model in (("species", nearkin.TableClassifier()), ("body_mass_g", nearkin.TableRegressor())):
        X, y = penguins.drop(columns=target), penguins[target]
        model.fit(X, y).explain(X)
        nearkin.diagnostics.compare(X, y, cv=2)
    X, y = _examples(600, 4)
    nearkin.TableRegressor().fit(X, y).explain(X[:1])


def _embeddings(dtype: DTypeLike) -> None:
    """Wide rows near a few directions, where the principal axes and the approximate index both pay."""
    factors, _ = _examples(10_000, 8)
    X = (factors @ _examples(8, 256)[0] / 400).astype(dtype)
    nearkin.NearestNeighbors().fit(X).kneighbors(X)
    for metric in ("euclidean", "cosine"):
        nearkin.NearestNeighbors(metric=metric, recall=0.9).fit(X[:, :32]).kneighbors(X[:100, :32])


def _other_scans(dtype: DTypeLike) -> None:
    X, _ = _examples(5000, 32, dtype)
    for metric in ("manhattan", "cosine", "inner_product", "nan_euclidean"):
        nearkin.NearestNeighbors(metric=metric).fit(X).kneighbors(X[:100])
    nearkin.NearestNeighbors(p=3).fit(X).kneighbors(X[:100])
    nearkin.NearestNeighbors(metric="hamming").fit(X > 50).kneighbors(X[:100] > 50)
    nearkin.NearestNeighbors().fit(_examples(100, 3000, dtype)[0]).kneighbors()


def _densities() -> None:
    X, _ = _examples(300, 2)
    for queries in (X, X[:1]):
        nearkin.KernelDensity(bandwidth=10).fit(X).score_samples(queries)


def _cleaning() -> None:
    penguins = nearkin.load_penguins()
    nearkin.TableImputer().fit_transform(penguins)
    nearkin.TableOutlierDetector().fit(penguins)
    nearkin.near_duplicates(penguins.assign(name=[f"bird {number // 2}{number}" for number in range(len(penguins))]))


def _documents() -> None:
    for dtype in (np.float64, np.float32):
        X = sparse.random_array((300, 50), density=0.1, format="csr", dtype=dtype, rng=0)
        nearkin.NearestNeighbors(metric="cosine").fit(X).kneighbors()


def _interpolation() -> None:
    X, y = _examples(100, 2)
    for count in (None, 20):
        nearkin.RBFInterpolant(n_neighbors=count).fit(X, y).predict(X + 1)
        nearkin.KrigingRegressor(n_neighbors=count, metric="great_circle").fit(X / 100, y).predict(X / 101)
    nearkin.RBFInterpolant(max_sites=50).fit(X, y).predict(X + 1)


# What a wheel holds: as much as leaves an install from source quick. Neighbours in the list share little code,
# since they run side by side.
COMMON_JOBS: list[Job] = [
    _neighbors,
    _loess,
    functools.partial(_tree, np.float64),
    _shepard,
    _tables,
    functools.partial(_scan, np.float64),
    functools.partial(_tree, np.float32),
    functools.partial(_scan, np.float32),
]
ALL_JOBS: list[Job] = [
    *COMMON_JOBS,
    _interpolation,
    _documents,
    _densities,
    _cleaning,
    *(functools.partial(job, dtype) for job in (_scan, _tree) for dtype in (np.uint8, np.float16)),
    *(functools.partial(job, dtype) for dtype in _STORED_TYPES for job in (_embeddings, _other_scans)),
]
