"""Set aside the rows that only a whole table shows not to be data: footnotes, totals and subtotals."""

import functools
import operator
import re

import numpy as np
import polars as pl

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.data.reader import DECIMAL
from nearkin.data.spelling import Spelling, is_number
from nearkin.io.header import is_measure
from nearkin.io.options import ReadOptions
from nearkin.io.table import Sheet, first_true, is_filled
from nearkin.io.values import as_text

_LONGEST_FOOTER = 20
# Among this many rows, a sum is no coincidence.
_MANY_ADDENDS = 20
_LABEL_COLUMNS = 3
_SURE_LABEL = r"(?i)^\s*((grand )?totals?|sum):?\s*$"
# These only make a row a suspect, which its numbers must confirm.
_LABEL = (
    r"(?i)(^|\s)((sub-?|sous-)?tota(l|ls|le|al)|(zwischen|gesamt)?summe|(ins)?gesamt|(gesamt)?ergebnis|sum|sum?ma"
    r"|som[ma]e?|razem|итого|всего|average|mean|mittelwert|durchschnitt|moyenne|promedio)"
    r"(\s|:|$)|[合总總小][计計]"
)


def without_summaries(table: Sheet, options: ReadOptions, *, cautious: bool = False) -> Sheet:
    """If ``cautious``, as for rows that are owed an answer, a total needs its label and a footer a gap above it."""
    table = _without_footer(table, options, cautious)
    if table.cells.height < 3:
        return table
    rows = _labelled_totals(table.cells) or [table.cells.height - 1] * (
        not cautious and _closes_with_totals(table.cells)
    )
    if rows:
        count = "a row" if len(rows) == 1 else f"the first of {len(rows):,} rows"
        options.note(f"{table.place(rows[0])}: set aside {count} of totals; --all-rows overrules that.")
    return table.without(rows)


def _without_footer(table: Sheet, options: ReadOptions, needs_gap: bool) -> Sheet:
    """Drop closing rows that have a remark in the first column and nothing else. In doubt, a gap must precede them."""
    first, *others = table.cells.tail(_LONGEST_FOOTER).iter_columns()
    if not others or first.dtype != pl.String:
        return table
    has_data = functools.reduce(operator.or_, map(is_filled, others))
    if not has_data.any() or has_data[-1]:
        return table
    start = table.cells.height - first_true(has_data.reverse())
    could_be_data = needs_gap or len(others) == 1 or is_measure(table.cells[start, 0].strip())
    if could_be_data and table.rows[start] == table.rows[start - 1] + 1:
        return table
    options.note(f"{table.place(start)}: set aside a footer, which fills only the first column; --all-rows keeps it.")
    return table.slice(0, start)


def _labelled_totals(cells: pl.DataFrame) -> list[int]:
    """The rows with a word such as Total that hold the sum or the mean of all others, or of those just above."""
    labels = [column.alias("") for column in cells.get_columns()[:_LABEL_COLUMNS] if column.dtype == pl.String]
    # Matching each distinct word once spares a long column of numbers the costly pattern.
    words = (column.filter(column.str.contains(r"\p{L}{2}")).unique() for column in labels)
    found = [word for each in words for word in each.filter(each.str.contains(_LABEL))]
    if not found:
        return []
    is_suspect = functools.reduce(operator.or_, (column.is_in(found).fill_null(False) for column in labels)).to_numpy()
    suspects = np.flatnonzero(is_suspect)
    is_lone_and_inside = len(suspects) == 1 and 0 < suspects[0] < len(is_suspect) - 1
    if is_lone_and_inside or 2 * len(suspects) > len(is_suspect):
        return []
    # Where one suspect fails, the word is a level, such as a quality of "average", and the others agree by chance.
    lead, agreed = np.zeros((2, len(suspects)), int)
    for column in cells:
        if any(is_number(text.strip()) for text in as_text(column.gather(suspects[[0, -1]])).drop_nulls()):
            agrees = _summarises(numbers := _numbers(column), suspects)
            lead, agreed = lead + 2 * agrees - ~np.isnan(numbers[suspects]), agreed + agrees
    return suspects.tolist() if ((lead >= 0) & (agreed > 0)).all() else []


def _summarises(numbers: FloatArray, suspects: IntArray) -> BoolArray:
    claims, addends = numbers[suspects], numbers.copy()
    addends[suspects] = np.nan
    running = np.cumsum([np.nan_to_num(addends), ~np.isnan(addends)], axis=1)
    is_summary = np.zeros(len(suspects), bool)
    for sums, counts in (np.diff(running[:, suspects], prepend=0), running[:, -1:]):
        is_summary |= (counts > (len(suspects) == 1)) & _agree(sums, claims, numbers)
    # A mean proves less, so it counts only below the table, and not in a column of one value.
    is_below = suspects >= len(numbers) - np.arange(len(suspects), 0, -1)
    is_varied = counts[0] > 1 and np.nanmin(addends) < np.nanmax(addends)
    return is_summary | (is_below & is_varied & _agree(sums / np.maximum(counts, 1), claims, numbers))


def _closes_with_totals(cells: pl.DataFrame) -> bool:
    """Whether the last row is called Total or, whatever it is called, has no other word and holds the sums."""
    last = cells.height - 1
    closing = {column.name: as_text(column.tail(1))[0].strip() for column in cells if is_filled(column.tail(1))[0]}
    words = [name for name, cell in closing.items() if not (is_number(cell) or Spelling().is_missing(cell))]
    if len(words) == 1 or (words and re.match(_SURE_LABEL, closing[words[0]])):
        label = as_text(cells[words[0]]).alias("")
        if (label == label[last]).sum() > 1:
            return False
        if re.match(_SURE_LABEL, closing[words[0]]):
            return True
    elif words or cells.columns[0] in closing or not is_filled(cells.to_series(0).head(last)).all():
        return False
    numeric = [cells[name] for name, cell in closing.items() if is_number(cell)]
    sums = sum(map(_ends_in_sum, numeric))
    # In a long table one column is enough, since the others may end in a mean.
    return 2 * sums > len(numeric) or (sums > 0 and last >= _MANY_ADDENDS)


def _ends_in_sum(column: pl.Series) -> bool:
    near = np.abs(_numbers(column.tail(_MANY_ADDENDS)))
    if len(column) > len(near) and not near[-1] > np.nanmax(near[:-1], initial=0):
        return False  # That spares reading most columns whole.
    numbers = _numbers(column)
    addends = np.nan_to_num(numbers[:-1])
    return bool(np.count_nonzero(addends) >= 3 and _agree(addends.sum(), numbers[-1], numbers))


def _agree(computed: FloatArray, claims: FloatArray, numbers: FloatArray) -> BoolArray:
    """Shown with fewer digits than were summed, a total of fractions may be a little off."""
    tolerance = 0.005 if np.nansum(numbers % 1) else 0
    return (np.abs(computed - claims) <= tolerance * np.abs(claims)) & (claims != 0)


def _numbers(column: pl.Series) -> FloatArray:
    texts = as_text(column).alias("").fill_null("").str.strip_chars().to_list()
    numbers = Spelling(decimal=DECIMAL.proved(texts)).numbers(texts)
    return np.where(np.isfinite(numbers), numbers, np.nan)
