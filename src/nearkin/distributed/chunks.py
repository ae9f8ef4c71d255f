"""Turn Dask collections into checked chunks of rows on the workers."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask import is_dask_collection
from dask.delayed import Delayed
from dask.distributed import Client, Future
from scipy import sparse
from sklearn.base import clone, is_regressor
from sklearn.utils import _safe_indexing

from nearkin._arrays import AnyArray, Data, IntArray, Points
from nearkin._errors import RowError
from nearkin.base.contract import Shardable
from nearkin.base.conversion import holds_times
from nearkin.base.validation import check_ids, check_row_weights
from nearkin.distributed.cluster import submit, upload
from nearkin.distributed.faults import checksum, with_every_worker
from nearkin.search.metric import Metric
from nearkin.search.neighborhoods import starts_of
from nearkin.search.threads import blocks
from nearkin.store.snapshot import Batch

# What a model remembers of the columns that it has checked.
_SEEN_IN_X = ("n_features_in_", "feature_names_in_", "_time_forms", "_longitude_first")
# For each input, its blocks of rows on the workers and where each starts.
_Pieces = dict[str, tuple[list[Future], IntArray]]


class Outline(NamedTuple):
    """All that the client learns of a chunk. Its ``batch`` has no rows."""

    batch: Batch
    seen: dict[str, object]
    weightless: int
    checksum: int


@dataclass(frozen=True)
class Chunk:
    """Checked rows. Labels are coded by the chunk's own classes."""

    batch: Batch
    seen: dict[str, object]
    checksum: int

    def __sizeof__(self) -> int:
        return bytes_in(self.batch.points, *self.batch.columns.values())


class Chunks(NamedTuple):
    """Chunk c holds the rows from ``starts[c]`` to ``starts[c + 1]``. None is empty."""

    futures: list[Future]
    starts: IntArray
    outlines: list[Outline]
    ids: AnyArray | None


def load_chunks(client: Client, estimator: Shardable, metric: Metric | None, ids: Data, **given: Data) -> Chunks:
    """Check ``X`` where it lies, beside the same rows of ``y`` and ``sample_weight``, however those are cut."""
    given = {name: data for name, data in given.items() if data is not None}
    with computed_together(client, given | {"ids": ids}) as futures:
        ids = (
            _joined([[block, slice(None)] for block in client.gather(futures.pop("ids"))]) if "ids" in futures else ids
        )
        chunks = _checked_chunks(client, partial(_checked, estimator, metric), _pieces(client, futures, given))
    return chunks if ids is None else chunks._replace(ids=check_ids(ids, int(chunks.starts[-1])))


def _checked_chunks(client: Client, check: Callable[..., Chunk | Exception], pieces: _Pieces) -> Chunks:
    starts = pieces["X"][1]
    for name, (_, ends) in pieces.items():
        if ends[-1] != starts[-1]:
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples: X has {starts[-1]}, {name} {ends[-1]}."
            )
    if not starts[-1]:
        raise ValueError("X has no rows; at least one is needed.")
    futures = []
    for at in np.flatnonzero(np.diff(starts)):
        span = int(starts[at]), int(starts[at + 1])
        beside = [_cover(*pieces[name], *span) if name in pieces else None for name in ("y", "sample_weight")]
        futures.append(submit(client, check, span[0], pieces["X"][0][at], *beside))
    pieces.clear()
    del beside  # Each piece can now be forgotten as soon as it has been copied.
    outlines = client.gather([submit(client, _outline, future) for future in futures])
    for outline in outlines:
        if isinstance(outline, Exception):
            raise outline
    if sum(outline.weightless for outline in outlines) == starts[-1]:
        check_row_weights(0.0, 1)
    return Chunks(futures, np.unique(starts), outlines, None)


def row_blocks(collection: Data, optimize_graph: bool = True) -> list[Delayed]:
    """A Dask array or frame as delayed blocks of whole rows."""
    if isinstance(collection, da.Array):
        return list(with_whole_rows(collection).to_delayed(optimize_graph).ravel())
    if not hasattr(collection, "npartitions"):
        raise ValueError(f"Expected a Dask array or data frame; got {type(collection).__name__}.")
    return list(collection.to_delayed(optimize_graph))


@contextlib.contextmanager
def computed_together(client: Client, given: dict[str, Data]) -> Iterator[dict[str, list[Future]]]:
    """The blocks of those inputs that are Dask collections, with their rows in matching order.

    A shuffle orders rows anew each time that it runs, and optimising gives each frame a shuffle of its own columns.
    """
    lazy = {name: data for name, data in given.items() if is_dask_collection(data)}
    with client.as_current():
        parts = {name: row_blocks(data, optimize_graph=False) for name, data in lazy.items()}
        shuffles = {_shuffles_in(its[0]) for its in parts.values()} - {frozenset()}
        if not shuffles:
            parts = {name: row_blocks(data) for name, data in lazy.items()}
    if len(shuffles) > 1:
        warnings.warn(
            f"{' and '.join(lazy)} come from different shuffles, so their rows may not match. Give columns of one Dask "
            "frame as frames, not as arrays, or persist the frame first.",
            stacklevel=7,
        )
    with with_every_worker(client) if shuffles and len(lazy) > 1 else contextlib.nullcontext():
        yield _computed(client, parts)


def _computed(client: Client, parts: dict[str, list[Delayed]]) -> dict[str, list[Future]]:
    futures = iter(client.compute([block for its in parts.values() for block in its], optimize_graph=False))
    return {name: [next(futures) for _ in its] for name, its in parts.items()}


def with_whole_rows(array: da.Array) -> da.Array:
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1)) if max(array.numblocks[1:], default=1) > 1 else array


def blocks_in_turn(client: Client, collection: Data) -> Iterator[Data]:
    """Fetch the blocks that have rows, one at a time."""
    for block in row_blocks(collection):
        if (rows := client.compute(block).result()).shape[0]:
            yield rows


def stacked(parts: list[Data]) -> Data:
    """Blocks of rows end to end: arrays, sparse matrices, or tuples and lists of them."""
    if isinstance(parts[0], tuple | list):
        return type(parts[0])(stacked(list(each)) for each in zip(*parts, strict=True))
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def bytes_in(*arrays: Points) -> int:
    """Dask moves small things more readily than large ones, and learns their sizes from ``__sizeof__``."""
    return sum(2 * each.data.nbytes if sparse.issparse(each) else each.nbytes for each in arrays)


def _pieces(client: Client, futures: dict[str, list[Future]], given: dict[str, Data]) -> _Pieces:
    """It takes the futures out of their dictionary, so that none is kept longer than it is needed."""
    for name in given.keys() - futures.keys():  # Data in memory is cut into a block for each thread.
        data = given[name] if hasattr(given[name], "shape") else np.asarray(given[name])
        spans = blocks(data.shape[0], -(-data.shape[0] // max(1, sum(client.nthreads().values()))))
        futures[name] = [upload(client, _safe_indexing(data, span)) for span in spans]
    sizes = client.gather({name: [submit(client, _length, each) for each in its] for name, its in futures.items()})
    return {name: (futures.pop(name), starts_of(np.array(sizes[name], np.int64))) for name in given}


def _shuffles_in(block: Delayed) -> frozenset[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in block.__dask_graph__()}
    return frozenset(name for name in names if "shuffle" in name or "hash-join" in name)


def _length(block: Data) -> int:
    return int(block.shape[0])


def _cover(futures: list[Future], starts: IntArray, first: int, end: int) -> list[list[Future | slice]]:
    """The blocks that hold a span of rows, each with the slice of it that is wanted."""
    overlap = np.flatnonzero(np.maximum(starts[:-1], first) < np.minimum(starts[1:], end))
    return [[futures[at], slice(int(max(first - starts[at], 0)), int(end - starts[at]))] for at in overlap]


def _joined(cover: Sequence[Sequence[Data]] | None) -> AnyArray | None:
    return None if cover is None else np.concatenate([np.asarray(block)[span] for block, span in cover])


def _checked(
    estimator: Shardable, metric: Metric | None, first: int, X: Data, y: Data, weights: Data
) -> Chunk | Exception:
    """Bad input is returned, not raised, since a worker would log it as a failure of its own."""
    model = clone(estimator)
    try:
        if is_regressor(model) and y and holds_times(y[0][0]):
            raise ValueError("Sharded needs y in numbers. Give dates or durations as days or seconds.")
        batch = model._batch(X, _joined(y), _joined(weights))
        if metric is not None:
            metric.check(batch.points)
    except (TypeError, ValueError) as error:
        return error.renumbered(first + error.row) if isinstance(error, RowError) else error
    return Chunk(batch, {name: value for name, value in vars(model).items() if name in _SEEN_IN_X}, checksum(batch))


def _outline(chunk: Chunk | Exception) -> Outline | Exception:
    if isinstance(chunk, Exception):
        return chunk
    points, columns, labels = chunk.batch
    empty = Batch(points[:0].copy(), {name: values[:0].copy() for name, values in columns.items()}, labels)
    return Outline(empty, chunk.seen, int(np.count_nonzero(columns["weights"] == 0)), chunk.checksum)
