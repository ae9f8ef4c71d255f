"""``near_duplicates`` and ``match_rows``, which turn the probabilities of pairs into groups and into matches."""

import numbers
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import InputError, RowError, listed, warn_caller
from nearkin.base.copies import first_copies, row_digests
from nearkin.base.validation import check_count, check_jobs
from nearkin.cleaning.comparison import comparison_of, exact_codes
from nearkin.cleaning.linkage import Linkage, Pairs, link_one_table, link_two_tables
from nearkin.cleaning.rows import cell_words, personal_detail, python_cells, row_ids
from nearkin.data.inference import CELL_KINDS, infer_types, names_an_id
from nearkin.data.reader import Reader
from nearkin.data.table import Column, Table, library_of, matching_columns, native_table, to_table
from nearkin.search.neighborhoods import ranges
from nearkin.search.threads import blocks

_SERIAL_NUMBER = re.compile(r"(\D*)(\d{1,15})")
_LARGEST_GROUP = 500  # Every pair within a group is checked, so a group has at most this many distinct rows.
_ROWS_CHECKED_AT_ONCE = 20_000
_SHOWN_CHARACTERS = 60


def near_duplicates(
    table: Data,
    *,
    id_column: Any = None,
    column_types: Mapping[Any, Any] | None = None,
    threshold: float = 0.5,
    max_differences: int | None = None,
    n_jobs: int | None = None,
) -> Any:
    """Group the rows of a table that describe the same thing, despite typos, gaps and other ways of writing it.

    It needs no labels: how much each column's agreement says is learned from the table. Exact copies are always
    joined, and no group holds two rows that clearly differ. Columns that number the rows are not compared.

    Parameters
    ----------
    table : table
    id_column : str, optional
        The column that names the rows.
    column_types : dict, optional
        As for `TableClassifier`. Give ``"ignore"`` for a column that may differ freely, such as a time of entry.
    threshold : float, default=0.5
        The least probability at which two rows are joined.
    max_differences : int, optional
        Join only rows that differ in at most this many cells; 0 finds exact copies.
    n_jobs : int, optional
        As for `TableClassifier`.

    Returns
    -------
    table
        In the library of ``table``, or pandas. A row for each row that has a copy: its ``group``, counted from 0;
        its ``id``, by default its position; the ``probability`` that it is a copy of the likeliest other row of its
        group; and how it ``differs`` from the first row of its group.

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
    _check_threshold(threshold)
    if max_differences is not None:
        check_count("max_differences", max_differences, 0)
    given = to_table(table)
    ids = row_ids(given, id_column)
    typed, keys = _typed_columns(given, id_column, column_types or {})
    columns = [column for name, column in typed.items() if name not in keys]
    if not columns and (given.rows > 1 or not given.columns):
        raise ValueError("The table has no columns to compare, other than ids. Name one in column_types.")
    columns = [column for column in columns if not column.missing.all()]
    _warn_of_ids([name for name in typed if name in keys], given)

    labels, probabilities = _duplicate_labels(columns, given.rows, threshold, max_differences, n_jobs)
    members = np.flatnonzero(np.bincount(labels)[labels] > 1)
    leaders, groups = first_copies(labels[members])
    order = np.argsort(groups, kind="stable")
    rows, first_rows = members[order], members[leaders[groups[order]]]
    result = {
        "group": groups[order],
        "id": ids[rows],
        "probability": probabilities[rows],
        "differs": _differences(columns, rows, first_rows),
    }
    return native_table(result, library_of(table))


def match_rows(
    left: Data,
    right: Data,
    *,
    one_to_one: bool = True,
    threshold: float = 0.5,
    id_column: Any = None,
    column_types: Mapping[Any, Any] | None = None,
    n_jobs: int | None = None,
) -> Any:
    """Find the rows of two tables that describe the same thing, by the columns that have the same name in both.

    It needs no labels: how much each column's agreement says is learned from the tables.

    Parameters
    ----------
    left, right : table
    one_to_one : bool, default=True
        Whether a row has one match at most. If either table may hold a thing twice, give ``False``.
    threshold : float, default=0.5
        The least probability of a match that is listed.
    id_column : str or pair of str, optional
        The column that names the rows of both tables, or one column for each.
    column_types : dict, optional
        As for `TableClassifier`, by the names in ``left``. Give ``"ignore"`` for a column that is not to be compared.
    n_jobs : int, optional
        As for `TableClassifier`.

    Returns
    -------
    table
        In the library of ``left``, or pandas. A row for each match, in the order of ``left``: the ids of its ``left``
        and ``right`` rows, by default their positions; its ``probability``; and how the left row ``differs``.

    Examples
    --------
    >>> from nearkin import match_rows
    >>> ours = {"name": ["Ada Byron", "Alan Turing", "Grace Hopper"], "city": ["London", "Wilmslow", "Arlington"]}
    >>> theirs = {"name": ["Hopper, Grace", "Emmy Noether", "Ada Bryon"], "city": ["Arlington", "Erlangen", "London"]}
    >>> match_rows(ours, theirs)[["left", "right"]].to_numpy().tolist()
    [[0, 2], [2, 0]]
    """
    check_jobs(n_jobs)
    _check_threshold(threshold)
    ours, theirs = to_table(left), to_table(right)
    our_id, their_id = id_column if isinstance(id_column, tuple | list) else (id_column, id_column)
    our_ids, their_ids = row_ids(ours, our_id), row_ids(theirs, their_id)
    columns = _stacked_columns(ours, theirs, our_id, their_id, column_types or {})

    first: IntArray = np.empty(0, np.int64)
    second: IntArray = np.empty(0, np.int64)
    probabilities = np.empty(0)
    if columns:
        linkage = link_two_tables([comparison_of(column) for column in columns], ours.rows, one_to_one, n_jobs)
        pairs, chosen = linkage.candidates, _likeliest_first(linkage.log_odds, threshold)
        if one_to_one:
            chosen = chosen[_greedy_one_to_one(pairs.first[chosen], pairs.second[chosen])]
        chosen = np.sort(chosen)
        first, second = pairs.first[chosen], pairs.second[chosen]
        probabilities = expit(linkage.log_odds[chosen])
    result = {
        "left": our_ids[first],
        "right": their_ids[second - ours.rows],
        "probability": probabilities,
        "differs": _differences(columns, first, second),
    }
    return native_table(result, library_of(left))


def _check_threshold(threshold: Any) -> None:
    if not (isinstance(threshold, numbers.Real) and 0 < float(threshold) <= 1):
        raise ValueError(f"threshold must be a probability above 0 and at most 1; got {threshold!r}.")


def _warn_of_ids(names: list[str], table: Table) -> None:
    overrule = "--type" if table.source else "column_types"
    for name in names:
        warn_caller(f"Column {name!r} is not compared: it looks like an id. {overrule} overrules that.")


def _typed_columns(table: Table, id_column: Any, column_types: Mapping[Any, Any]) -> tuple[dict[str, Column], set[str]]:
    """The columns that the user has not set aside, and the names of those among them that only label the rows."""
    if not isinstance(column_types, Mapping):
        raise ValueError(f"column_types must be a dict from column names to types; got {column_types!r}.")
    declared = infer_types(table.select(column_types), column_types).kinds if table.rows else {}
    if id_column is not None:
        declared[table.find(id_column)] = "id"
    reader = Reader(table, quiet=True)
    columns = {}
    for name in table.columns:
        if name not in declared:
            try:
                columns[name] = reader.read(name)
            except (RowError, InputError):
                # A mistyped date or number is just what a copy may have, so such a column is compared as text.
                columns[name] = reader.read(name, "text")
        elif declared[name] in CELL_KINDS:
            columns[name] = reader.read(name, CELL_KINDS[declared[name]])

    # Text is declared as such here, so that it is not read a second time.
    texts = {name: "category" for name, column in columns.items() if column.is_text}
    kinds = infer_types(Table(columns, table.rows, table.named), texts).kinds
    keys = set()
    for name, column in columns.items():
        if name in declared or personal_detail(column):
            continue
        is_distinct = column.is_text and len(column.distinct[1]) > 0.9 * table.rows
        if kinds[name] == "id" or (is_distinct and (names_an_id(name) or _is_serial(column))):
            keys.add(name)
    return columns, keys


def _is_serial(column: Column) -> bool:
    """Whether the cells count up with few gaps, perhaps after a prefix, as R1, R2 and R3 do."""
    prefixes, counts = set(), []
    for label in column.labels()[1]:
        if not (parts := _SERIAL_NUMBER.fullmatch(label)):
            return False
        prefixes.add(parts[1])
        counts.append(int(parts[2]))
    return len(prefixes) == 1 and max(counts) - min(counts) < 2 * len(counts)


def _stacked_columns(
    left: Table, right: Table, left_id: Any, right_id: Any, column_types: Mapping[Any, Any]
) -> list[Column]:
    """The columns to compare, each with the left table's cells above the right one's."""
    if left.named != right.named or (not left.named and len(left.columns) != len(right.columns)):
        raise ValueError("Columns are matched by name, so give two tables with names, or two arrays of equal width.")
    candidates = {name: matching_columns(name, right.columns) for name in left.columns}
    partners = {name: found[0] for name, found in candidates.items() if len(found) == 1}
    ours, our_keys = _typed_columns(left, left_id, column_types)
    our_types = {left.find(name): kind for name, kind in column_types.items()}
    their_types = {partners[name]: kind for name, kind in our_types.items() if name in partners}
    theirs, their_keys = _typed_columns(right, right_id, their_types)

    shared = [name for name in ours if partners.get(name) in theirs]
    keys = [name for name in shared if name in our_keys or partners[name] in their_keys]
    own_keys = [name for name in keys if not _is_common_key(ours[name], theirs[partners[name]])]
    _warn_of_ids(own_keys, left)
    shared = [name for name in shared if name not in own_keys]
    if not shared:
        raise ValueError(
            "The tables have no column to compare: columns are matched by name, and ids are left out. "
            f"The left one has {listed(left.columns)}, and the right one {listed(right.columns)}."
        )
    pairs = [(ours[name], theirs[partners[name]]) for name in shared]
    return [_stacked(upper, lower) for upper, lower in pairs if not (upper.missing.all() or lower.missing.all())]


def _is_common_key(ours: Column, theirs: Column) -> bool:
    """A product code that both tables use is the best of evidence, but each table numbers its own rows."""
    return not (_is_serial(ours) or _is_serial(theirs) or set(ours.labels()[1]).isdisjoint(theirs.labels()[1]))


def _stacked(upper: Column, lower: Column) -> Column:
    """One column above the other. If they hold different kinds of cells, both become text."""
    has_same_shape = upper.values.shape[1:] == lower.values.shape[1:]
    if upper.spelling.kind == lower.spelling.kind and upper.is_text == lower.is_text and has_same_shape:
        return replace(upper, values=np.concatenate([upper.values, lower.values]))
    cells = [*python_cells(upper), *python_cells(lower)]
    return Column(upper.name, np.array([None if cell is None else cell_words(cell) for cell in cells], dtype=object))


def _duplicate_labels(
    columns: Sequence[Column], rows: int, threshold: float, max_differences: int | None, n_jobs: int | None
) -> tuple[IntArray, FloatArray]:
    """For each row, a label that its copies share, and the probability of its best link to one of them."""
    if not columns:
        return np.zeros(rows, np.int64), np.ones(rows)
    codes = np.column_stack([exact_codes(column) for column in columns])
    distinct_rows, places = first_copies(row_digests(codes))
    labels: IntArray = np.arange(len(distinct_rows))
    probabilities: FloatArray = np.zeros(len(distinct_rows))
    if len(distinct_rows) > 1 and max_differences != 0:
        linkage = link_one_table([comparison_of(column.take(distinct_rows)) for column in columns], n_jobs)
        labels, probabilities = _Grouping(linkage, threshold, codes[distinct_rows], max_differences).groups()
    has_exact_copy = np.bincount(places) > 1
    return labels[places], np.where(has_exact_copy, 1.0, probabilities)[places]


class _Grouping:
    """Joins rows along the likeliest pairs first, unless two rows that must stay apart would come into one group."""

    def __init__(self, linkage: Linkage, threshold: float, codes: IntArray, max_differences: int | None) -> None:
        self._model, self._candidates, log_odds = linkage
        self._threshold = threshold
        self._codes = codes
        self._max_differences = max_differences
        # Rows that differ only in case, accents or punctuation are as good as exact copies.
        is_same = np.ones(len(log_odds), bool)
        for each in self._model.comparisons:
            is_same &= each.codes[self._candidates.first] == each.codes[self._candidates.second]
        self._log_odds = np.where(is_same, np.inf, log_odds)

    def groups(self) -> tuple[IntArray, FloatArray]:
        """A label for each row, and the probability of its best link within its group."""
        chosen = _likeliest_first(self._log_odds, self._threshold)
        links = np.column_stack([self._candidates.first[chosen], self._candidates.second[chosen]])
        labels = self._joined(links, self._to_keep_apart(self._candidates, self._log_odds))

        # A chain may have brought together rows that were never compared. We compare them now, and split their groups.
        apart: list[IntArray] = [np.empty((0, 2), np.int64)]
        order = np.argsort(labels, kind="stable")
        later_members = np.searchsorted(labels[order], labels[order], side="right") - np.arange(len(order)) - 1
        for span in blocks(len(order), _ROWS_CHECKED_AT_ONCE):
            places = np.arange(span.start, span.stop)
            # Each row is paired with every later member of its group.
            first = np.repeat(order[span], later_members[span])
            second = order[ranges(places + 1, later_members[span])]
            pairs = Pairs.compared(self._model.comparisons, first, second)
            apart.append(self._to_keep_apart(pairs, self._model.log_odds(pairs)))
        labels = self._joined(links[labels[links[:, 0]] == labels[links[:, 1]]], np.concatenate(apart))

        probabilities = np.zeros(len(labels))
        is_within = labels[links[:, 0]] == labels[links[:, 1]]
        np.maximum.at(probabilities, links[is_within], expit(self._log_odds[chosen[is_within], None]))
        return labels, probabilities

    def _to_keep_apart(self, pairs: Pairs, log_odds: FloatArray) -> IntArray:
        is_apart = self._model.clearly_differ(pairs) & (expit(log_odds) < self._threshold)
        if self._max_differences is not None:
            differences = sum(codes[pairs.first] != codes[pairs.second] for codes in self._codes.T)
            is_apart |= differences > self._max_differences
        return np.column_stack([pairs.first[is_apart], pairs.second[is_apart]])

    def _joined(self, links: IntArray, apart: IntArray) -> IntArray:
        """Kruskal's algorithm over the ``links``, in their order. No group gets both rows of a pair in ``apart``."""
        labels = list(range(len(self._codes)))
        members = {row: [row] for row in np.unique(links).tolist()}
        barred: defaultdict[int, set[int]] = defaultdict(set)
        for first, second in apart[np.isin(apart, links).all(axis=1)].tolist():
            barred[first].add(second)
            barred[second].add(first)

        for first, second in links.tolist():
            larger, smaller = labels[first], labels[second]
            if larger == smaller:
                continue
            if len(members[larger]) < len(members[smaller]):
                larger, smaller = smaller, larger
            is_too_large = len(members[larger]) + len(members[smaller]) > _LARGEST_GROUP
            if is_too_large or not barred[larger].isdisjoint(members[smaller]):
                continue
            for row in members[smaller]:
                labels[row] = larger
            members[larger] += members.pop(smaller)
            barred[larger] |= barred.pop(smaller, set())
        return np.array(labels)


def _likeliest_first(log_odds: FloatArray, threshold: float) -> IntArray:
    """The positions of the pairs that reach the threshold."""
    likely = np.flatnonzero(expit(log_odds) >= threshold)
    return likely[np.argsort(-log_odds[likely], kind="stable")]


def _greedy_one_to_one(first: IntArray, second: IntArray) -> BoolArray:
    """Go through pairs in order, and keep each one whose rows are both still free."""
    taken: set[int] = set()
    is_kept = np.zeros(len(first), bool)
    for at, pair in enumerate(zip(first.tolist(), second.tolist(), strict=True)):
        if taken.isdisjoint(pair):
            taken.update(pair)
            is_kept[at] = True
    return is_kept


def _differences(columns: Sequence[Column], rows: IntArray, other_rows: IntArray) -> AnyArray:
    """For each pair of rows, the cells that differ, in words."""
    phrases: list[list[str]] = [[] for _ in rows]
    for column in columns:
        codes = exact_codes(column)
        differing = np.flatnonzero(codes[rows] != codes[other_rows])
        cells = python_cells(column.take(rows[differing]))
        other_cells = python_cells(column.take(other_rows[differing]))
        for at, cell, other_cell in zip(differing.tolist(), cells, other_cells, strict=True):
            phrases[at].append(f"{column.name}: {_quoted(cell)} vs {_quoted(other_cell)}")
    return np.array(["; ".join(each) for each in phrases], dtype=object)


def _quoted(cell: Any) -> str:
    if cell is None:
        return "missing"
    text = cell_words(cell)
    if len(text) > _SHOWN_CHARACTERS:
        text = text[: _SHOWN_CHARACTERS - 3] + "..."
    return repr(text) if isinstance(cell, str) else text
