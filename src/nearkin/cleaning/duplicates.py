"""``near_duplicates``."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, IntArray
from nearkin.base.copies import first_copies, row_digests
from nearkin.base.validation import check_count, check_jobs
from nearkin.cases.state import library_of, native_table
from nearkin.cleaning.linkage import duplicate_groups
from nearkin.cleaning.rows import StoredRows, spelled_cell
from nearkin.data.inference import infer_types, names_an_id
from nearkin.data.schema import Schema
from nearkin.data.table import Column, to_table

_SERIAL = re.compile(r"(\D*)(\d{1,15})(?:\.0)?")
_SHOWN_CHARACTERS = 60


def near_duplicates(
    table: Data,
    *,
    id_column: Any = None,
    column_types: Mapping[Any, Any] | None = None,
    max_differences: int | None = None,
    n_jobs: int | None = None,
) -> Data:
    """Group the rows that are copies of each other but for typos, roundings and missing cells.

    Two rows are joined if no column contradicts it, and they agree too well for chance. Exact copies always are.
    Columns that number the rows or are named as ids are not compared. Time grows as n log n.

    Parameters
    ----------
    table : table
    id_column : str, optional
        The column that names the rows.
    column_types : dict, optional
        As for `TableClassifier`. Give ``"ignore"`` for a column that may differ freely, such as a time of entry.
    max_differences : int, optional
        Join only rows that differ in at most this many cells; 0 finds exact copies.
    n_jobs : int, optional
        As for `TableClassifier`.

    Returns
    -------
    table
        In the library of ``table``, or pandas. A row for each row that has a copy: its ``group``, counted from 0;
        its ``id``, by default its position; and how it ``differs`` from the first row of its group.

    Examples
    --------
    >>> from nearkin import near_duplicates
    >>> people = {
    ...     "name": ["Ada Byron", "Alan Turing", "Ada Bryon", "Grace Hopper"],
    ...     "born": [1815, 1912, None, 1906],
    ...     "height": [1.652, 1.78, 1.65, 1.68],
    ... }
    >>> found = near_duplicates(people)
    >>> found["id"].tolist()
    [0, 2]
    >>> print(found["differs"][1])
    name: 'Ada Bryon' vs 'Ada Byron'; born: missing vs 1815; height: 1.65 vs 1.652
    """
    check_jobs(n_jobs)
    most = None if max_differences is None else check_count("max_differences", max_differences, 0)
    rows = _compared_rows(table, id_column, column_types)
    columns = [_comparable(rows.cells[name]) for name in rows.schema.used]
    columns = [column for column in columns if not column.missing.all()]
    labels = duplicate_groups(columns, most, n_jobs) if columns else np.zeros(len(rows.ids), np.int64)
    members = np.flatnonzero(np.bincount(labels)[labels] > 1)
    firsts, groups = first_copies(labels[members])
    order = np.argsort(groups, kind="stable")
    differs = _differences(rows, columns, members[order], members[firsts[groups[order]]])
    return native_table({"group": groups[order], "id": rows.ids[members[order]], "differs": differs}, library_of(table))


def _compared_rows(given: Data, id_column: Any, column_types: Mapping[Any, Any] | None) -> StoredRows:
    """A column of distinct words, such as addresses, is no use to a model but tells copies best. It is kept."""
    table = to_table(given)
    if not table.columns:
        raise ValueError("The table has no columns to compare.")
    id_column = None if id_column is None else table.find(id_column)
    types = infer_types(table, column_types, id_column)
    declared = {id_column, *map(table.find, column_types or {})}
    for name in types.kinds.keys() - declared:
        if _is_key(table[name], types.kinds[name]):
            types.kinds[name] = "id"
        elif types.kinds[name] == "id":
            types.kinds[name] = "category"
    schema = Schema.of(table, types, id_column)
    if table.rows and not schema.used and "constant" not in types.kinds.values():
        raise ValueError("The table has no columns to compare, other than ids. Name one in column_types.")
    return StoredRows.of(schema, table)


def _is_key(column: Column, kind: str) -> bool:
    """Whether a column only names or counts the rows, so that copies differ in it."""
    if kind != "id" or names_an_id(column.name) or not column.is_text:
        return kind == "id"
    serials = [_SERIAL.fullmatch(text) for text in column.texts]
    numbers = [int(each[2]) for each in serials if each and serials[0] and each[1] == serials[0][1]]
    return len(numbers) == len(column.values) and max(numbers) - min(numbers) < 2 * len(numbers)


def _comparable(column: Column) -> Column:
    """Vectors match only if they are equal."""
    if column.values.ndim == 1:
        return column
    digests = np.array([f"{each:x}" for each in row_digests(column.values).tolist()], object)
    digests[column.missing] = None
    return replace(column, values=digests)


def _differences(rows: StoredRows, columns: list[Column], members: IntArray, firsts: IntArray) -> AnyArray:
    phrases: list[list[str]] = [[] for _ in members]
    for column in columns:
        which = np.flatnonzero(column.distinct[0][members] != column.distinct[0][firsts])
        own, theirs = (rows.shown(rows.cells[column.name].take(each[which])) for each in (members, firsts))
        for at, cell, first in zip(which.tolist(), own, theirs, strict=True):
            phrases[at].append(f"{column.name}: {_spelled(cell)} vs {_spelled(first)}")
    return np.array(["; ".join(each) for each in phrases], dtype=object)


def _spelled(cell: Any) -> str:
    if cell is None:
        return "missing"
    text = spelled_cell(cell)
    text = text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
    return repr(text) if isinstance(cell, str) else text
