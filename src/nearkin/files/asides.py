"""Set aside the rows of a sheet that are not data: empty ones, comments, repeated headers, footnotes and totals."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from nearkin._arrays import FloatArray
from nearkin.files.header import Header, is_measure
from nearkin.files.options import ReadOptions
from nearkin.files.table import Sheet, first_true, is_filled
from nearkin.files.values import as_text
from nearkin.tables.columns.conventions import DECIMAL
from nearkin.tables.columns.numbers import is_number
from nearkin.tables.columns.spelling import Spelling

_LONGEST_FOOTER = 20
# Among this many rows, a sum is no coincidence.
_MANY_ADDENDS = 10
_TOTAL = r"(?i)^\s*((grand )?totals?|sum):?\s*$"


def without_asides(batches: Iterable[Sheet], header: Header, options: ReadOptions) -> Iterator[Sheet]:
    """The batches' rows of data. What else they held is counted in a note, after the last of them."""
    found: dict[str, list[int]] = {}
    for batch in batches:
        asides = {"empty row": _empty(batch.cells)}
        if not options.all_rows:
            asides |= {"comment": _comments(batch.cells, header), "repeated header": _headers(batch.cells, header)}
        for what, positions in asides.items():
            if positions:
                found.setdefault(what, [0, batch.rows[positions[0]]])[0] += len(positions)
        if dropped := sorted({position for positions in asides.values() for position in positions}):
            batch = batch.filter(pl.repeat(True, batch.cells.height, eager=True).scatter(dropped, False))
        yield replace(batch, has_header=bool(header.cells), aliases=header.aliases)
    for what, (count, first) in found.items():
        options.note(f"{batch.source}: set aside {count:,} {what}{'s' * (count > 1)}, first row {first}.")


def without_closing_rows(table: Sheet, options: ReadOptions) -> Sheet:
    return _without_totals(_without_footer(table, options), options)


def _empty(cells: pl.DataFrame) -> list[int]:
    filled = pl.repeat(False, cells.height, eager=True)
    for column in cells.iter_columns():
        if (filled := filled | is_filled(column)).all():
            break
    return (~filled).arg_true().to_list()


def _rows_where(cells: pl.DataFrame, pattern: str) -> Iterator[tuple[int, list[str]]]:
    """The positions and stripped cells of the rows whose first cell matches."""
    if cells.dtypes[0] == pl.String:
        positions = cells.to_series(0).alias("").str.contains(pattern).arg_true()
        for position, row in zip(positions, cells[positions].iter_rows(), strict=True):
            yield position, ["" if cell is None else str(cell).strip() for cell in row]


def _comments(cells: pl.DataFrame, header: Header) -> list[int]:
    """A row that starts with # is data all the same if it fits the table, as a colour or a hashtag does."""
    is_missing = Spelling().is_missing

    def is_comment(row: Sequence[str]) -> bool:
        measures = [cell for position, cell in zip(header.names, row, strict=True) if position in header.measured]
        if not all(is_missing(cell) or is_measure(cell) for cell in measures):
            return not is_missing(row[0])
        return row[0] == "```" or (len(row) > 1 and not any(row[1:]) and (" " in row[0] or not row[0].strip("#-=")))

    return [position for position, row in _rows_where(cells, r"^\s*(#|```)") if is_comment(row)]


def _headers(cells: pl.DataFrame, header: Header) -> list[int]:
    """Joined files repeat their header."""
    titles = [header.cells[position] if position < len(header.cells) else "" for position in header.names]
    if not header.cells or not (header.measured or len(titles) > 1):
        return []
    first = f"^\\ufeff?\\s*{pl.escape_regex(titles[0])}\\s*$"
    return [position for position, row in _rows_where(cells, first) if row[1:] == titles[1:]]


def _without_footer(table: Sheet, options: ReadOptions) -> Sheet:
    """Drop closing rows that have a remark in the first column and nothing else."""
    first, *others = table.cells.tail(_LONGEST_FOOTER).iter_columns()
    if len(others) < 2 or first.dtype != pl.String:
        return table
    has_data = functools.reduce(operator.or_, map(is_filled, others))
    if has_data[-1] or not has_data.any():
        return table
    start = table.cells.height - first_true(has_data.reverse())
    options.note(f"{table.place(start)}: set aside a footer, which fills only the first column; --all-rows keeps it.")
    return table.slice(0, start)


def _without_totals(table: Sheet, options: ReadOptions) -> Sheet:
    """Drop a closing row that is called Total or, whatever it is called, has no other word and holds the sums."""
    last = table.cells.height - 1
    closing = {
        column.name: as_text(column.tail(1))[0].strip() for column in table.cells if is_filled(column.tail(1))[0]
    }
    words = [name for name, cell in closing.items() if not (is_number(cell) or Spelling().is_missing(cell))]
    if last < 2 or not closing:
        return table
    label = table.cells[next(iter(closing))].alias("")
    is_named = label.dtype == pl.String and label.str.contains(_TOTAL).arg_true().to_list() == [last]
    # Its label is a word that no other row has, or else is left out.
    is_labelled = (
        len(words) == 1 and (as_text(table.cells[words[0]]) == as_text(table.cells[words[0]].tail(1))[0]).sum() == 1
    )
    is_bare = (
        not words and table.cells.columns[0] not in closing and is_filled(table.cells.to_series(0).head(last)).all()
    )
    numeric = [table.cells[name] for name, cell in closing.items() if is_number(cell)]
    if not (is_named or ((is_labelled or is_bare) and _closes_with_sums(numeric))):
        return table
    options.note(f"{table.place(last)}: set aside a row of totals; --all-rows keeps it.")
    return table.slice(0, last)


def _closes_with_sums(columns: Sequence[pl.Series]) -> bool:
    """Whether most columns end in their sum. In a long table one is enough, since the others may end in a mean."""
    sums = 0
    for column in columns:
        near = np.abs(_numbers(column.tail(2 * _MANY_ADDENDS)))
        if len(column) > len(near) and not near[-1] > np.nanmax(near[:-1], initial=0):
            continue  # That spares reading most columns whole.
        *addends, total = (numbers := _numbers(column))[~np.isnan(numbers)].tolist() or [0.0]
        # Shown with fewer digits than were summed, a total may be a little off.
        tolerance = 0.005 if np.nansum(numbers % 1) else 0
        sums += np.count_nonzero(addends) >= 3 and abs(sum(addends) - total) <= tolerance * abs(total) and total != 0
    return 2 * sums > len(columns) or (sums > 0 and len(columns[0]) > 2 * _MANY_ADDENDS)


def _numbers(column: pl.Series) -> FloatArray:
    texts = as_text(column).alias("").fill_null("").str.strip_chars().to_list()
    return Spelling(decimal=DECIMAL.proved(texts)).numbers(texts)
