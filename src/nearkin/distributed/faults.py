"""What a worker's death does to a fit or a query: nothing, or else an error that names the cause.

Dask makes lost results again from their source. That is right only if the source gives the same rows in the same order.
"""

import contextlib
import zlib
from collections.abc import Iterator
from concurrent.futures import CancelledError

import numpy as np
from dask.distributed import Client
from scipy import sparse

from nearkin.store.snapshot import Batch

_ADVICE = "Fit again. To outlive a worker, read the rows from a source that does not change, such as Parquet files."


def checksum(batch: Batch) -> int:
    """Of the rows, in their order."""
    points, columns, labels = batch
    arrays = [points.data, points.indices, points.indptr] if sparse.issparse(points) else [points]
    result = zlib.crc32(repr([each.values.tolist() for each in labels]).encode(errors="surrogatepass"))
    for values in (*arrays, *columns.values()):
        result = zlib.crc32(np.ascontiguousarray(values).data, result)
    return result


def check_unchanged(first: int, expected: int, found: int | None) -> None:
    """For the chunk that starts at row ``first``."""
    if found != expected:
        raise RuntimeError(
            f"The rows from {first:,} on were lost with a worker, and their source now gives other rows or another "
            f"order, as a shuffle may. {_ADVICE}"
        )


@contextlib.contextmanager
def with_every_worker(client: Client) -> Iterator[None]:
    """For reading several columns of one shuffle, since a shuffle that runs again may pair their rows otherwise."""
    workers = client.nthreads().keys()
    yield
    if lost := workers - client.nthreads().keys():
        raise RuntimeError(f"The worker {min(lost)} was lost during a shuffle, so X and y may not match. {_ADVICE}")


@contextlib.contextmanager
def explaining_losses() -> Iterator[None]:
    """Dask speaks only of a cancelled task."""
    try:
        yield
    except CancelledError as error:
        raise RuntimeError(
            "The stored rows are gone: the client was closed, or a worker was lost with data that has no source, "
            f"as from client.scatter. {_ADVICE}"
        ) from error
