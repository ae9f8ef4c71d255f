"""The largest inner products, by a Euclidean scan of lifted vectors."""

from dataclasses import replace

import numpy as np

from nearkin._arrays import AnyArray
from nearkin.search.index import Index
from nearkin.search.neighborhoods import Neighborhoods, Request
from nearkin.search.scan import Scan


class ProductScan(Index):
    """The embedding needs queries just shorter than 1. Scaling by a power of two changes no digit of a product."""

    def __init__(self, scan: Scan) -> None:
        super().__init__(scan.points, scan.metric)
        self._scan = scan

    def search(self, queries: AnyArray, request: Request, n_jobs: int | None = None) -> Neighborhoods:
        powers = np.frexp(np.abs(queries := queries.astype(np.float64)).max(axis=1))[1]
        powers += np.frexp(np.linalg.norm(np.ldexp(queries, -powers[:, None]), axis=1))[1]
        with np.errstate(over="ignore"):
            request = replace(request, radii=np.ldexp(request.radii, -powers))
        found = self._scan.search(np.ldexp(queries, -powers[:, None], out=queries), request, n_jobs)
        return replace(found, distances=np.ldexp(found.distances, np.repeat(powers, found.sizes)))
