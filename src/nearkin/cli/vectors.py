"""The work of ``index`` and ``search``: read files of vectors, and put them to ``NearestNeighbors``."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import nearkin
from nearkin._arrays import AnyArray
from nearkin._errors import InputError
from nearkin.base.conversion import vectors_of
from nearkin.cli import terminal
from nearkin.cli.conditions import Term, read_where
from nearkin.cli.model import Model
from nearkin.cli.output import series_of
from nearkin.cli.training_data import Roles, named_columns, row_ids
from nearkin.data.reader import Reader
from nearkin.data.table import Source, Table
from nearkin.io.options import ReadOptions
from nearkin.io.reading import format_of, read_file, table_of
from nearkin.io.records import as_text, holds_objects
from nearkin.io.vectors import read_vectors

_RESULTS_PER_BATCH = 2**20
# Stored vectors of more than this size are searched where they lie, without a copy.
_IN_PLACE_BYTES = 2**30
# Building and tuning an approximate index takes as long as an exact search for about this many queries.
_QUERIES_WORTH_AN_INDEX = 2000


class Vectors(NamedTuple):
    """A file's vectors, and a table of whatever else is known about each."""

    vectors: AnyArray
    table: Table

    @classmethod
    def read(cls, path: Path, column: str | None, table_path: Path | None = None) -> "Vectors":
        """The table is the rest of a Parquet file's columns, unless it has a file of its own."""
        vectors, cells = read_vectors(path, column)
        rows = np.arange(len(vectors))
        source = Source(str(path), cells, rows + 1, titles=cells.columns, is_typed=True)
        # A .npy file has no other columns, but its rows still have numbers for messages.
        own = replace(table_of(source, ReadOptions()), rows=len(rows), positions=rows)
        with own.locating():
            matrix = vectors_of(vectors, vectors.name) if isinstance(vectors, pl.Series) else vectors
        if table_path is None:
            return cls(matrix, own)
        table = read_file(table_path, ReadOptions())
        if table.rows != len(matrix):
            raise InputError(f"{table_path} has {table.rows:,} rows, but {path} has {len(matrix):,} vectors.")
        return cls(matrix, table)

    def id_column(self, name: str | None) -> str | None:
        """The column that is named, or else one called id, if there is one."""
        return self.table.find(name or "id") if name or self.table.has("id") else None

    def labels(self, id_column: str | None) -> pl.Series:
        """What the output calls each vector: its id in the file's own type, or else its position."""
        source = self.table.source
        if id_column is None or source is None:
            return pl.int_range(len(self.vectors), eager=True)
        column = self.table[id_column]
        if column.missing.any():
            place = self.table.place(int(column.missing.argmax()), id_column)
            raise InputError(f"{place} is empty, but every row needs an id.")
        cells = source.cells[id_column].gather(self.table.positions)
        return as_text(cells) if holds_objects(cells.dtype) else cells

    def metadata(self, names: Iterable[str]) -> Any:
        """The named columns of the table, or None if there are no names."""
        reader = Reader(self.table)
        columns = {name: reader.read(name) for name in names}
        return Table(columns, self.table.rows) if columns else None


def build_index(stored: Vectors, id_column: str | None, metadata: list[str], **settings: Any) -> Model:
    """A search to save, which holds the ids and the named columns of the table, but none of its other columns."""
    id_column = stored.id_column(id_column)
    columns = stored.metadata(named_columns(stored.table, metadata))
    search = nearkin.NearestNeighbors(**settings)
    with terminal.progress(f"Indexing {terminal.counted(len(stored.vectors), 'vector')}"), stored.table.locating():
        search.fit(stored.vectors, ids=row_ids(stored.table, id_column), metadata=columns)
    return Model(search, Roles(id_column=id_column))


def takes_vectors(model: Model, path: Path) -> bool:
    """Whether rows for this model come as vectors. A search that was fitted to named columns takes a table."""
    is_search = isinstance(model.estimator, nearkin.NearestNeighbors)
    return is_search and not hasattr(model.estimator, "feature_names_in_") and format_of(path) in (None, "parquet")


def add_vectors(model: Model, added: Vectors, id_column: str | None, upsert: bool) -> list[Any]:
    """Store more vectors with their ids and metadata, and return the ids."""
    search = model.final
    id_column = added.id_column(id_column or model.roles.id_column)
    if upsert and id_column is None:
        raise InputError("--upsert finds rows by their ids. Name the column of ids with --id.")
    ids = None if id_column is None else row_ids(added.table, id_column, like=search.ids_)
    metadata = added.metadata(search.metadata_columns_)
    with added.table.locating():
        (search.upsert if upsert else search.add)(added.vectors, ids=ids, metadata=metadata)
    return (search.ids_[-len(added.vectors) :] if ids is None else ids).tolist()


def search_file(
    stored: Vectors,
    queries: Vectors,
    id_column: str | None,
    terms: list[Term],
    k: int,
    metric: str,
    recall: float | None,
) -> Iterator[pl.DataFrame]:
    """Build a search of the stored vectors for these queries alone, and return its batches of results."""
    if terms and not stored.table.columns:
        raise InputError(f"{stored.table.name} holds only vectors, so --where has no column to test. See --table.")
    if recall is not None and not 0 < recall <= 1:
        raise InputError(f"--recall takes a share, above 0 and at most 1; got {recall:g}.")
    labels = stored.labels(stored.id_column(id_column))
    where = read_where(terms, stored.table.columns)
    is_approximate = recall is not None and recall < 1 and len(queries.vectors) > _QUERIES_WORTH_AN_INDEX
    search = nearkin.NearestNeighbors(
        n_neighbors=k,
        metric=metric,
        algorithm="in_place" if stored.vectors.nbytes > _IN_PLACE_BYTES else "auto",
        recall=recall if is_approximate else None,
    )
    rows, width = stored.vectors.shape
    _check_shapes(stored.table.name, rows, width, queries, k)
    with stored.table.locating():
        tuning_queries = queries.vectors if is_approximate else None
        search.fit(stored.vectors, metadata=stored.metadata(where), tuning_queries=tuning_queries)
    if search.recall_ < 1:
        terminal.note(f"The recall is {search.recall_:.3f} on a sample of the queries.")
    elif recall is not None:
        terminal.note("The search is exact, which is as quick for this job.")
    return _results(search, labels, queries, id_column, where, k)


def search_index(
    path: Path, queries: Vectors, id_column: str | None, terms: list[Term], k: int, mmap: bool
) -> Iterator[pl.DataFrame]:
    """Batches of results from a saved search."""
    model = Model.load(path, mmap=mmap)
    search = model.estimator
    if not isinstance(search, nearkin.NearestNeighbors):
        raise InputError(f"{path} holds a {model.name}. search takes vectors, or a file that nearkin index wrote.")
    if terms and not search.metadata_columns_:
        raise InputError(f"{path} holds no metadata, so --where has no column to test. See nearkin index --metadata.")
    _check_shapes(str(path), search.n_samples_fit_, search.n_features_in_, queries, k)
    where = read_where(terms, search.metadata_columns_)
    return _results(search, series_of(search.ids_), queries, id_column or model.roles.id_column, where, k)


def _check_shapes(name: str, rows: int, width: int, queries: Vectors, k: int) -> None:
    if width != queries.vectors.shape[1]:
        raise InputError(
            f"The vectors of {name} have {width:,} values each, but those of {queries.table.name} have "
            f"{queries.vectors.shape[1]:,}."
        )
    if rows < k:
        raise InputError(f"-k is {k:,}, but {name} has only {rows:,} rows.")


def _results(
    search: Any, labels: pl.Series, queries: Vectors, id_column: str | None, where: dict[str, Any], k: int
) -> Iterator[pl.DataFrame]:
    """A row for each query and neighbour. The queries need not have the stored rows' column of ids."""
    has_ids = queries.table.has(id_column or "id")
    query_labels = queries.labels(queries.id_column(id_column) if has_ids else None)
    step = max(1, _RESULTS_PER_BATCH // k)
    for start in range(0, len(queries.vectors), step):
        with queries.table.locating(start):
            distances, rows = search.kneighbors(queries.vectors[start : start + step], k, where=where or None)
        is_found = rows >= 0
        if not is_found.all():
            terminal.note(f"--where allows only {is_found[0].sum():,} of the {len(labels):,} stored rows.")
        query, place = np.nonzero(is_found)
        yield pl.DataFrame(
            {
                "query": query_labels.gather(start + query),
                "rank": place + 1,
                "id": labels.gather(rows[is_found]),
                "distance": distances[is_found],
            }
        )
