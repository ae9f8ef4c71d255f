"""Turn Dask collections into validated chunks of rows on the workers, and estimate what ``fit`` needs from them all.

A *block* is a part of a Dask collection as the user cut it. A *chunk* is a block of ``X`` together with the same rows
of ``y`` and ``sample_weight``, which may have been cut differently.
"""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import dask.array as da
import numpy as np
from dask import is_dask_collection
from dask.delayed import Delayed
from dask.distributed import Client, Future
from scipy import sparse
from sklearn.base import clone, is_regressor
from sklearn.utils import _safe_indexing

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin._errors import RowError
from nearkin.base.contract import Shardable, Sharding
from nearkin.base.conversion import holds_times
from nearkin.base.validation import check_ids, check_row_weights
from nearkin.distributed.cluster import requiring_every_worker, submit, tree_reduce, upload
from nearkin.loess.scales import Scales
from nearkin.search.metric import Metric, resolve_metric
from nearkin.search.neighborhoods import starts_of
from nearkin.search.threads import blocks
from nearkin.store.labels import Labels
from nearkin.store.snapshot import Batch

Estimate = TypeVar("Estimate")

# A model sets these attributes when it validates X. They are copied from the workers to the model on the client.
_INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "_time_forms", "_longitude_first")
# A worker that estimates scales is sent about this many cells at once, but never fewer than two columns.
_CELLS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Chunk:
    """Validated rows on a worker. Their labels are coded by the classes that occur in this chunk."""

    batch: Batch
    input_attributes: dict[str, object]
    checksum: int

    def __sizeof__(self) -> int:
        return bytes_in(self.batch.points, *self.batch.columns.values())


class ChunkSummary(NamedTuple):
    """All that the client learns of a chunk. Its ``batch`` has the chunk's types and labels, but no rows."""

    batch: Batch
    input_attributes: dict[str, object]
    zero_weight_rows: int
    checksum: int


class Chunks(NamedTuple):
    """Chunk c holds the rows from ``starts[c]`` to ``starts[c + 1]``. No chunk is empty."""

    futures: list[Future]
    starts: IntArray
    summaries: list[ChunkSummary]
    ids: AnyArray | None

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def width(self) -> int:
        return int(self.summaries[0].batch.points.shape[1])


class _Blocks(NamedTuple):
    """One input on the workers. Block b holds the rows from ``starts[b]`` to ``starts[b + 1]``."""

    futures: list[Future]
    starts: IntArray

    def covering(self, first: int, end: int) -> list[list[Future | slice]]:
        """The blocks that hold the rows from ``first`` to ``end``, each with the slice of it that lies between."""
        overlaps = np.maximum(self.starts[:-1], first) < np.minimum(self.starts[1:], end)
        parts: list[list[Future | slice]] = []
        for block in np.flatnonzero(overlaps):
            start = int(self.starts[block])
            parts.append([self.futures[block], slice(max(first - start, 0), end - start)])
        return parts


# Dask collections as blocks of rows


def row_blocks(collection: Any, optimize_graph: bool = True) -> list[Delayed]:
    """A Dask array or frame as delayed blocks of whole rows."""
    if isinstance(collection, da.Array):
        return list(with_whole_rows(collection).to_delayed(optimize_graph).ravel())
    if not hasattr(collection, "npartitions"):
        raise ValueError(f"Expected a Dask array or data frame; got {type(collection).__name__}.")
    return list(collection.to_delayed(optimize_graph))


def with_whole_rows(array: da.Array) -> da.Array:
    """The array, cut between rows only."""
    if max(array.numblocks[1:], default=1) == 1:
        return array
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))


@contextlib.contextmanager
def computed_together(client: Client, inputs: dict[str, Any]) -> Iterator[dict[str, list[Future]]]:
    """The blocks of those inputs that are Dask collections, with their rows in matching order.

    A shuffle puts rows in a new order each time that it runs. Dask's optimiser would give X and y a shuffle each, so
    graphs that hold a shuffle are not optimised.
    """
    collections = {name: data for name, data in inputs.items() if is_dask_collection(data)}
    with client.as_current():
        delayed = {name: row_blocks(data, optimize_graph=False) for name, data in collections.items()}
        shuffles = {_shuffles_in(parts[0]) for parts in delayed.values()} - {frozenset()}
        if not shuffles:
            delayed = {name: row_blocks(data) for name, data in collections.items()}
    if len(shuffles) > 1:
        warnings.warn(
            f"{' and '.join(collections)} come from different shuffles, so their rows may not match. Give columns of "
            "one Dask frame as frames, not as arrays, or persist the frame first.",
            stacklevel=7,
        )
    must_stay_paired = bool(shuffles) and len(collections) > 1
    with requiring_every_worker(client) if must_stay_paired else contextlib.nullcontext():
        yield _compute_all(client, delayed)


def _compute_all(client: Client, delayed: dict[str, list[Delayed]]) -> dict[str, list[Future]]:
    every_block = [block for parts in delayed.values() for block in parts]
    futures = iter(client.compute(every_block, optimize_graph=False))
    return {name: [next(futures) for _ in parts] for name, parts in delayed.items()}


def _shuffles_in(block: Delayed) -> frozenset[str]:
    task_names = {str(key[0] if isinstance(key, tuple) else key) for key in block.__dask_graph__()}
    return frozenset(name for name in task_names if "shuffle" in name or "hash-join" in name)


def concatenated(parts: list[Any]) -> Any:
    """Blocks of rows end to end. Each is an array, a sparse matrix, or a tuple or list of those."""
    if isinstance(parts[0], tuple | list):
        return type(parts[0])(concatenated(list(each)) for each in zip(*parts, strict=True))
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def bytes_in(*arrays: Points) -> int:
    """The size that ``__sizeof__`` reports to Dask, which prefers to move small things between workers."""
    # A sparse matrix's indices take about as much room as its values.
    return sum(2 * each.data.nbytes if sparse.issparse(each) else each.nbytes for each in arrays)


# Loading and validating


def load_chunks(client: Client, estimator: Shardable, metric: Metric | None, ids: Any, **inputs: Any) -> Chunks:
    """Validate each block of ``X`` on the worker that holds it, with the same rows of ``y`` and ``sample_weight``."""
    inputs = {name: data for name, data in inputs.items() if data is not None}
    validate = partial(_validated_chunk, estimator, metric)
    with computed_together(client, inputs | {"ids": ids}) as futures:
        if "ids" in futures:
            ids = np.concatenate([np.asarray(block) for block in client.gather(futures.pop("ids"))])
        chunks = _validate_all(client, validate, _blocks_of(client, futures, inputs))
    return chunks if ids is None else chunks._replace(ids=check_ids(ids, chunks.rows))


def _blocks_of(client: Client, futures: dict[str, list[Future]], inputs: dict[str, Any]) -> dict[str, _Blocks]:
    """Each input as blocks of known length. Data in memory is sent to the workers, as a block for each thread.

    The futures are taken out of their dictionary, because Dask keeps a block for as long as anything refers to it.
    """
    threads = max(1, sum(client.nthreads().values()))
    for name in inputs.keys() - futures.keys():
        data = inputs[name] if hasattr(inputs[name], "shape") else np.asarray(inputs[name])
        rows = data.shape[0]
        spans = blocks(rows, int(np.ceil(rows / threads)))
        futures[name] = [upload(client, _safe_indexing(data, span)) for span in spans]
    lengths = client.gather({name: [submit(client, _length, each) for each in futures[name]] for name in futures})
    return {name: _Blocks(futures.pop(name), starts_of(np.array(lengths[name], np.int64))) for name in inputs}


def _length(block: Any) -> int:
    return int(block.shape[0])


def _validate_all(client: Client, validate: Callable[..., Chunk | Exception], inputs: dict[str, _Blocks]) -> Chunks:
    starts = inputs["X"].starts
    rows = starts[-1]
    for name in inputs:
        if (count := inputs[name].starts[-1]) != rows:
            raise ValueError(
                f"Found input variables with inconsistent numbers of samples: X has {rows}, {name} {count}."
            )
    if not rows:
        raise ValueError("X has no rows; at least one is needed.")

    def start_task(block: int) -> Future:
        first, end = int(starts[block]), int(starts[block + 1])
        y, weights = (inputs[name].covering(first, end) if name in inputs else None for name in ("y", "sample_weight"))
        return submit(client, validate, first, inputs["X"].futures[block], y, weights)

    futures = [start_task(block) for block in np.flatnonzero(np.diff(starts)).tolist()]
    inputs.clear()  # Dask can now forget each block as soon as its chunk is made.
    summaries = client.gather([submit(client, _summary, future) for future in futures])
    for summary in summaries:
        if isinstance(summary, Exception):
            raise summary
    if sum(summary.zero_weight_rows for summary in summaries) == rows:
        check_row_weights(0.0, 1)  # This raises the error that one machine gives when all weights are zero.
    return Chunks(futures, np.unique(starts), summaries, None)


def _validated_chunk(
    estimator: Shardable, metric: Metric | None, first: int, X: Any, y: Any, weights: Any
) -> Chunk | Exception:
    """An error in the input is returned and not raised, since a worker would log it as a failure of its own."""
    model = clone(estimator)
    try:
        if is_regressor(model) and y:
            first_block, _ = y[0]
            if holds_times(first_block):
                raise ValueError("Sharded needs y in numbers. Give dates or durations as days or seconds.")
        batch = model._batch(X, _joined(y), _joined(weights))
        if metric is not None:
            metric.check(batch.points)
    except RowError as error:
        return error.renumbered(first + error.row)
    except (TypeError, ValueError) as error:
        return error
    attributes = {name: value for name, value in vars(model).items() if name in _INPUT_ATTRIBUTES}
    return Chunk(batch, attributes, _checksum(batch))


def _joined(parts: Sequence[Sequence[Any]] | None) -> AnyArray | None:
    """The rows that ``_Blocks.covering`` picked, as one array."""
    if parts is None:
        return None
    return np.concatenate([np.asarray(block)[span] for block, span in parts])


def _checksum(batch: Batch) -> int:
    """A checksum of the rows in their order, by which a chunk that Dask has computed again is recognised."""
    points, columns, labels = batch
    arrays = [points.data, points.indices, points.indptr] if sparse.issparse(points) else [points]
    classes = repr([each.values.tolist() for each in labels])
    result = zlib.crc32(classes.encode(errors="surrogatepass"))
    for values in (*arrays, *columns.values()):
        result = zlib.crc32(np.ascontiguousarray(values).data, result)
    return result


def _summary(chunk: Chunk | Exception) -> ChunkSummary | Exception:
    if isinstance(chunk, Exception):
        return chunk
    points, columns, labels = chunk.batch
    empty = Batch(points[:0].copy(), {name: values[:0].copy() for name, values in columns.items()}, labels)
    zero_weight_rows = int(np.count_nonzero(columns["weights"] == 0))
    return ChunkSummary(empty, chunk.input_attributes, zero_weight_rows, chunk.checksum)


# Estimates from all the rows
#
# The last digit of a scale can decide a tie between neighbours. To get exactly the digits that one machine gets, a
# worker is sent whole columns and runs the one-machine code on them.


def merged_labels(chunks: Chunks) -> tuple[tuple[Labels, ...], list[list[IntArray]]]:
    """The labels of all the rows and, for each chunk and output, the new code for each of the chunk's own codes."""
    recodings: list[list[IntArray]] = [[] for _ in chunks.summaries]
    outputs = []
    for chunk_labels in zip(*(summary.batch.labels for summary in chunks.summaries), strict=True):
        labels = Labels.none(chunk_labels[0].values)
        for recoding, own in zip(recodings, chunk_labels, strict=True):
            codes, labels = labels.with_rows(own.values)
            labels.counts[codes] += own.counts - 1  # with_rows has counted each class once.
            recoding.append(codes)
        outputs.append(labels)
    return tuple(outputs), recodings


def given_metric(plan: Sharding) -> Metric | None:
    """The estimator's metric, or ``None`` if its variances must first be estimated from the rows."""
    params = plan.metric_params or {}
    if plan.metric in ("seuclidean", "mahalanobis") and params.get("V") is None and params.get("VI") is None:
        return None
    return resolve_metric(plan.metric, plan.p, params)


def estimated_metric(client: Client, chunks: Chunks, plan: Sharding) -> Metric:
    """The standardised Euclidean or Mahalanobis metric of all the rows."""
    resolve = partial(resolve_metric, plan.metric, plan.p, plan.metric_params)
    no_rows = chunks.summaries[0].batch.points
    if not isinstance(no_rows, np.ndarray) or chunks.rows < 2:
        return resolve(no_rows)  # This raises an error that says what to give instead.
    if plan.metric == "seuclidean":
        parts = _estimate_by_columns(client, chunks, resolve)
        return replace(parts[0], weights=np.concatenate([part.weights for part in parts]))
    if len(_column_groups(chunks)) == 1:
        return _estimate_by_columns(client, chunks, resolve)[0]
    # A covariance matrix cannot be computed a few columns at a time. Merged moments give it up to rounding.
    origin = submit(client, _cells, chunks.futures[0], slice(0, 1), slice(None))
    chunk_moments = [submit(client, _moments, chunk, origin) for chunk in chunks.futures]
    moments = tree_reduce(client, _merged_moments, chunk_moments).result()
    params = {**(plan.metric_params or {}), "V": moments.scatter / (moments.rows - 1)}
    return resolve_metric("mahalanobis", params=params)


def estimated_scales(client: Client, chunks: Chunks, normalize: bool) -> Scales:
    """The centres and divisors that LOESS applies to the columns."""
    if normalize and chunks.width > 1:
        parts = _estimate_by_columns(client, chunks, partial(Scales.of, normalize=True))
        centres = np.concatenate([part.centre for part in parts])
        divisors = np.concatenate([part.divisor for part in parts])
        return Scales(centres, divisors, 1.0)
    # Without normalising, the scale is a power of two and rounds nothing, so about 1,000 evenly spaced rows will do.
    step = 1 + chunks.rows // 1000
    samples = []
    for chunk, first in zip(chunks.futures, chunks.starts[:-1], strict=True):
        # These are the chunk's rows whose numbers among all the rows are multiples of the step.
        rows = slice(-int(first) % step, None, step)
        samples.append(submit(client, _cells, chunk, rows, slice(None)))
    return submit(client, partial(_estimate_from, partial(Scales.of, normalize=False)), samples).result()


def _column_groups(chunks: Chunks) -> list[slice]:
    """Each group has at least two columns, since NumPy sums a lone column in another order than one among others."""
    width = chunks.width
    wanted = len(blocks(width, _CELLS_AT_ONCE // chunks.rows))
    groups = max(1, min(wanted, width // 2))
    return [slice(width * group // groups, width * (group + 1) // groups) for group in range(groups)]


def _estimate_by_columns(client: Client, chunks: Chunks, estimate: Callable[[FloatArray], Estimate]) -> list[Estimate]:
    results = []
    for columns in _column_groups(chunks):
        cells = [submit(client, _cells, chunk, slice(None), columns) for chunk in chunks.futures]
        results.append(submit(client, partial(_estimate_from, estimate), cells).result())
    return results


def _cells(chunk: Chunk, rows: slice, columns: slice) -> FloatArray:
    return np.ascontiguousarray(chunk.batch.points[rows, columns])


def _estimate_from(estimate: Callable[[FloatArray], Estimate], parts: list[FloatArray]) -> Estimate:
    return estimate(np.concatenate(parts))


class _Moments(NamedTuple):
    rows: int
    mean: FloatArray
    scatter: FloatArray


def _moments(chunk: Chunk, origin: FloatArray) -> _Moments:
    """The origin is one of the rows, so that data far from zero loses no digits."""
    offsets = chunk.batch.points - origin.astype(np.float64)
    mean = offsets.mean(axis=0)
    offsets -= mean
    return _Moments(len(offsets), mean, offsets.T @ offsets)


def _merged_moments(parts: list[_Moments]) -> _Moments:
    rows = sum(part.rows for part in parts)
    mean = np.sum([part.rows * part.mean for part in parts], axis=0) / rows
    scatters = [part.scatter + part.rows * np.outer(part.mean - mean, part.mean - mean) for part in parts]
    return _Moments(rows, mean, np.sum(scatters, axis=0))
