"""The sums behind a kernel density. Each takes in only the rows that are near enough to change it.

A few queries search for their rows and list them. Many queries pass over tiles, which are small groups of nearby rows,
and skip each tile whose bounding box is out of reach.
"""

import math
from dataclasses import dataclass

import numpy as np

from nearkin._arrays import FloatArray
from nearkin._compiled import density
from nearkin._compiled.density import EXPONENTIAL, GAUSSIAN, TILE
from nearkin.search.kdtree import Splits
from nearkin.search.threads import blocks, run
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

DENSITY_KERNELS = {
    "gaussian": GAUSSIAN,
    "exponential": EXPONENTIAL,
    "tophat": density.TOPHAT,
    "epanechnikov": density.EPANECHNIKOV,
    "linear": density.LINEAR,
    "cosine": density.COSINE,
}
_LEAST_TOLERANCE = 1e-14
_CELLS_PER_TASK = 2**28
# With fewer pairs of a query and a row, making the tiles would not pay.
_FEWEST_TILED_PAIRS = 2**16
# Between this size and its inverse, no square overflows and none that matters underflows.
_SAFE_SIZE = 1e100
# Beyond so many bandwidths, the rounding of a squared distance shows in the sum of the tiles.
_FARTHEST_TILED = 1e3


@dataclass(frozen=True)
class DensityKernel:
    """A kernel of scikit-learn's. The rows left out of a sum make up at most ``tolerance`` of it."""

    name: str
    bandwidth: float
    tolerance: float = 0.0

    def log_sums(self, store: Store, queries: FloatArray, n_jobs: int | None) -> FloatArray:
        """The logarithm of the sum of weight x kernel, for a kernel whose integral is 1."""
        largest = store.column("weights").max()
        weighted = store.cached("weighted", lambda: _without_weightless(store, largest))
        store = store if weighted is None else weighted
        code, weights = DENSITY_KERNELS[self.name], store.column("weights")
        # Each sum is taken relative to the kernel's value at the nearest row, so that a far query does not underflow.
        # `peaks` holds the logarithms of those values.
        nearest, peaks = np.zeros((2, len(queries)))
        reaches = np.full(len(queries), self.bandwidth)
        if code in (GAUSSIAN, EXPONENTIAL):
            found = Lookup(store, queries, 1, n_jobs=n_jobs).all()
            # These kernels never end. A query's reach is where the log of the kernel has dropped by `fall` from its
            # value at the nearest row. All the rows beyond it together add less than the tolerance.
            fall = np.log(weights.sum() / max(self.tolerance, _LEAST_TOLERANCE)) - np.log(weights[found.rows])
            fall = np.maximum(fall, 1)
            nearest[:] = found.distances
            with np.errstate(over="ignore"):
                if code == GAUSSIAN:
                    peaks = -0.5 * (nearest / self.bandwidth) ** 2
                    reaches = np.hypot(nearest, self.bandwidth * np.sqrt(2 * fall))
                else:
                    peaks = -nearest / self.bandwidth
                    reaches = nearest + self.bandwidth * fall
        sums = np.zeros(len(queries))
        is_tiled = (nearest < _FARTHEST_TILED * self.bandwidth) & (np.abs(queries).max(axis=1) < _SAFE_SIZE)
        is_tiled &= self._suits_tiles(store, len(queries))
        for which, add_up in ((is_tiled, self._tiled_sums), (~is_tiled, self._listed_sums)):
            if which.any():
                lookup = Lookup(store, queries[which], radius=reaches[which], n_jobs=n_jobs)
                sums[which] = add_up(lookup, nearest[which])
        with np.errstate(divide="ignore"):
            return np.log(sums) + peaks + (math.log(largest) - self._log_integral(store.width))

    def _suits_tiles(self, store: Store, queries: int) -> bool:
        metric = store.metric
        is_euclidean = metric.name == "minkowski" and metric.p == 2 and metric.weights is None
        if not (
            is_euclidean
            and 1 / _SAFE_SIZE < self.bandwidth < _SAFE_SIZE
            and queries * len(store) >= _FEWEST_TILED_PAIRS
        ):
            return False
        return store.cached("has safe sizes", lambda: bool(np.abs(store.points).max() < _SAFE_SIZE))

    def _listed_sums(self, lookup: Lookup, nearest: FloatArray) -> FloatArray:
        sums, code = np.zeros(len(lookup)), DENSITY_KERNELS[self.name]
        for span, found in lookup.rows():
            weights = lookup.store.take("weights", found.rows)
            density.sum_listed(code, self.bandwidth, found.starts, found.distances, weights, nearest[span], sums[span])
        return sums

    def _tiled_sums(self, lookup: Lookup, nearest: FloatArray) -> FloatArray:
        """A wide kernel reaches most rows, and listing them would take thirty times as long as adding them up."""
        store, queries, code = lookup.store, lookup.points(), DENSITY_KERNELS[self.name]
        tiles = store.cached("tiles", lambda: _tiles(store, lookup.n_jobs))
        reaches = np.asarray(lookup.radius) * (1 + 1e-12)

        def add_up(span: slice) -> FloatArray:
            sums = np.zeros(span.stop - span.start)
            of_queries = queries[span].T.copy(), nearest[span], reaches[span]
            scratch = np.zeros(len(sums)), np.empty(TILE)
            density.sum_tiles(code, self.bandwidth, *tiles, *of_queries, *scratch, sums)
            return sums

        most = min(512, _CELLS_PER_TASK // (len(store) * (store.width + 8)) + 1)
        return np.concatenate(run(add_up, blocks(len(queries), most, lookup.n_jobs, 16), lookup.n_jobs))

    def _log_integral(self, width: int) -> float:
        """The logarithm of the integral over Euclidean space of this kernel, with its peak scaled to 1."""
        # The integrals are stated relative to the volume of the unit ball.
        log_ball = width / 2 * math.log(math.pi) - math.lgamma(width / 2 + 1)
        if self.name == "cosine":
            return log_ball + math.log(width * _cosine_moment(width)) + width * math.log(self.bandwidth)
        relative = {
            "gaussian": width / 2 * math.log(2 * math.pi) - log_ball,
            "exponential": math.lgamma(width + 1),
            "tophat": 0.0,
            "epanechnikov": math.log(2 / (width + 2)),
            "linear": -math.log(width + 1),
        }
        return log_ball + relative[self.name] + width * math.log(self.bandwidth)


def _cosine_moment(width: int) -> float:
    """The integral of r^(width - 1) cos(pi r / 2) from 0 to 1, as scikit-learn has it.

    For an even width its integration by parts lacks the last term. That is kept, so that values agree, unless it makes
    the integral negative, where scikit-learn gives NaN.
    """
    # The cosine's Taylor series is integrated term by term.
    exact = sum((-(math.pi**2) / 4) ** i / math.factorial(2 * i) / (2 * i + width) for i in range(16))
    # The missing term is negative if 4 divides the width, and its factorial overflows beyond 170.
    if width % 4 != 2 or width > 170:
        return exact
    return exact + math.factorial(width - 1) * (2 / math.pi) ** width


def _without_weightless(store: Store, largest: float) -> Store | None:
    """The rows that have weight, with the weights scaled into (0, 1]; or ``None`` if that would change nothing."""
    weights = store.column("weights") / largest
    if largest == 1 and weights.all():
        return None
    scaled = store.with_columns(weights=weights)
    return scaled if weights.all() else scaled.removed(np.flatnonzero(weights == 0)).compact()


def _tiles(store: Store, n_jobs: int | None) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The rows in a KD-tree's order, in tiles of shape (columns + 1, TILE), and the corners of each tile's box."""
    rows = np.arange(len(store), dtype=np.int32)
    Splits(store.points, np.ones(store.width), rows, n_jobs)  # This reorders `rows` in place.
    padded = np.pad(rows, (0, -len(rows) % TILE), mode="edge")
    table = np.column_stack([store.points[padded], store.column("weights")[padded]])
    table[len(rows) :, -1] = 0  # The padding has no weight.
    tiles = table.reshape(-1, TILE, store.width + 1).transpose(0, 2, 1).copy()
    return tiles, tiles[:, :-1].min(axis=2), tiles[:, :-1].max(axis=2)
