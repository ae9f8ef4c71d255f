"""The scan for a Minkowski p other than 1, 2 and infinity."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray
from nearkin._compiled.search.candidates import Candidates
from nearkin._compiled.search.powers import GREATEST_EXPONENT, LEAST_EXPONENT, POWER_ERROR, scan_powers
from nearkin.search.embedding import TOP_EXPONENT
from nearkin.search.neighborhoods import Request
from nearkin.search.scan import Scan
from nearkin.search.screen import Margin

# Beyond this, float32 has too little range for the powers, and the largest gap alone is a good bound.
LARGEST_P = 16
# A coordinate's relative error, and the subtraction's.
_ERROR = 2.0**-22
_SHARE = 2.0**-10


class PowerScan(Scan):
    """Sums approximate powers of the gaps. Clamping them can only lower a sum, which a loose screen may do."""

    smallest_block = 1

    def _pack(self, n_jobs: int | None) -> None:
        super()._pack(n_jobs)
        self._bases *= 0
        self._shift = max(0, math.ceil(TOP_EXPONENT + 1 - GREATEST_EXPONENT / self.metric.p))
        self.query_cost *= 2

    def prepare(self, queries: AnyArray) -> tuple[FloatArray, Margin]:
        """Each gap g is off by at most ``error * (2 |q| + |g|)``, and by what underflow loses."""
        p, width = self.metric.p, self.embedding.width
        vectors, norms = self.embedding.queries(queries, np.float32)
        floor = 2.0**-120 + 2.0**-1070 * self.embedding.scale.max()
        errors = (((2 * _ERROR * np.abs(vectors, dtype=np.float64) + floor) / 2.0**self._shift) ** p).sum(axis=1)
        # (a + b)^p is at most a^p + b^p below p = 1, and (1 + s)^(p-1) a^p + (1 + 1/s)^(p-1) b^p above it, for any s.
        excess = max(p - 1, 0)
        rounding = 1 + (1 + p) * POWER_ERROR + (width + 8) * 2.0**-23
        absolute = (1 + 1 / _SHARE) ** excess * errors + width * 2.0 ** (LEAST_EXPONENT + 1)
        growth = (1 + _SHARE) ** excess * (1 + 2 * _ERROR) ** p * rounding
        return vectors, Margin(np.zeros(len(norms)), np.where(np.isinf(norms), np.inf, absolute * rounding), growth - 1)

    def scores(self, distances: FloatArray) -> FloatArray:
        return (self.embedding.reach(distances) / 2.0**self._shift) ** self.metric.p

    def collect(self, prepared: AnyArray, request: Request, part: slice, found: Candidates) -> None:
        scan_powers(self.metric.p, self._shift, *self._part(part, found), prepared, found)
