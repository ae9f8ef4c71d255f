"""Turn the files and words of ``search`` into a search of vectors."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import nearkin
from nearkin._arrays import AnyArray, BoolArray
from nearkin.base.conversion import vectors_of
from nearkin.base.validation import check_finite
from nearkin.cli import terminal
from nearkin.cli.conditions import Term
from nearkin.cli.sheets import conditions
from nearkin.io.options import ReadOptions
from nearkin.io.table import InputError, Sheet, first_true, is_filled, matching_columns
from nearkin.io.values import Interpreter, as_text, holds_objects
from nearkin.io.vectors import read_vectors
from nearkin.search.approximate.goal import RecallGoal
from nearkin.search.approximate.training import MOST_TUNING_QUERIES
from nearkin.search.index import row_blocks
from nearkin.search.threads import blocks

_ENTRIES_PER_BATCH = 2**20
# Beyond this size the stored vectors are searched where they lie.
_LARGE_BYTES = 2**30


class NamedVectors(NamedTuple):
    """``others`` has the rest of the file's columns, and each row's number in messages."""

    vectors: AnyArray
    ids: pl.Series
    others: Sheet


def read_named_vectors(path: Path, column: str | None, id_column: str | None, must_have_ids: bool) -> NamedVectors:
    """``must_have_ids`` refuses a file that lacks the named column."""
    vectors, cells = read_vectors(path, column)
    others = Sheet(str(path), cells, pl.int_range(1, len(vectors) + 1, eager=True))
    with others.locating():
        vectors = vectors_of(vectors, vectors.name) if isinstance(vectors, pl.Series) else vectors
        for span in row_blocks(vectors):
            check_finite(vectors[span], "vectors", first_row=span.start)
    if not (matching_columns(id_column or "id", cells.columns) or (id_column and must_have_ids)):
        return NamedVectors(vectors, others.rows - 1, others)
    ids = cells[name := others.find(id_column or "id")]
    if not (named := is_filled(ids)).all():
        raise InputError(f"{others.place(first_true(~named), name)} is empty, but every row needs an id.")
    return NamedVectors(vectors, as_text(ids) if holds_objects(ids.dtype) else ids, others)


def nearest_vectors(
    stored: NamedVectors, asked: NamedVectors, terms: list[Term], k: int, metric: str, recall: float | None
) -> Iterator[pl.DataFrame]:
    """Batches of results. The input is checked, and the index built, before the first is asked for."""
    vectors, ids, source = stored.vectors, stored.ids, stored.others.source
    if vectors.shape[1] != asked.vectors.shape[1]:
        widths = f"{vectors.shape[1]:,} values each, but those of {asked.others.source} have {asked.vectors.shape[1]:,}"
        raise InputError(f"The vectors of {source} have {widths}.")
    if terms:
        allowed = _meeting(stored.others, terms)
        vectors, ids = vectors[allowed], ids.filter(allowed)
    if len(vectors) < k:
        found = f"--where allows only {len(vectors):,} of the {len(stored.ids):,} rows of {source}"
        raise InputError(f"-k is {k:,}, but {found if terms else f'{source} has only {len(vectors):,} rows'}.")
    # Tuning takes an exact search for some of the queries, and about as long again to build the index.
    is_tuned = recall is not None and RecallGoal(recall, k).target < 1 and len(asked.ids) > 2 * MOST_TUNING_QUERIES
    algorithm = "in_place" if vectors.nbytes > _LARGE_BYTES else "auto"
    model = nearkin.NearestNeighbors(
        n_neighbors=k, metric=metric, algorithm=algorithm, recall=recall if is_tuned else None
    )
    model.fit(vectors, tuning_queries=asked.vectors if is_tuned else None)
    if model.recall_ < 1:
        terminal.note(f"The recall is {model.recall_:.3f} on a sample of the queries.")
    elif recall is not None:
        terminal.note("The search is exact, which is as quick for this job.")

    def batch(span: slice) -> pl.DataFrame:
        with asked.others.locating(span.start):
            distances, rows = model.kneighbors(asked.vectors[span])
        queries, ranks = np.divmod(np.arange(span.start * k, span.stop * k), k)
        columns = asked.ids.gather(queries), ranks + 1, ids.gather(rows.ravel()), distances.ravel()
        return pl.DataFrame(dict(zip(("query", "rank", "id", "distance"), columns, strict=True)))

    return map(batch, blocks(len(asked.ids), _ENTRIES_PER_BATCH // k))


def _meeting(table: Sheet, terms: list[Term]) -> BoolArray:
    """Which rows meet all the conditions. A missing cell meets none."""
    if not table.cells.width:
        raise InputError(f"{table.source} holds only vectors, so --where has no column to test.")
    interpreter = Interpreter(options := ReadOptions(note=terminal.note))
    names = dict.fromkeys(table.find(term.column) for term in terms)
    values = pl.DataFrame([interpreter.read(table, name) for name in names])
    wanted = conditions(terms, Sheet(table.source, values, table.rows), interpreter.spellings, options)
    allowed = np.ones(values.height, dtype=bool)
    for name, condition in wanted.items():
        cells = values[name].alias("")
        cells = cells.cast(pl.String) if isinstance(cells.dtype, pl.Categorical | pl.Enum) else cells
        if isinstance(condition, list):
            tests = [np.any([_holds(cells, "eq", each) for each in condition], axis=0)]
        else:
            tests = [_holds(cells, *pair) for pair in zip(("ge", "le"), condition, strict=True) if pair[1] is not None]
        allowed &= np.all(tests, axis=0)
    return allowed


def _holds(cells: pl.Series, relation: str, value: object) -> BoolArray:
    if value is None:
        return np.zeros(len(cells), dtype=bool)
    return getattr(cells, relation)(value).fill_null(False).to_numpy()
