"""Find the table within a sheet of cells: its header, and the rows that are not data.

A row is data unless two independent signs say otherwise, such as the label Total and numbers that are sums. Each row
that is set aside draws a note.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._errors import InputError, quoted, warn_caller
from nearkin.data.dates import looks_like_date, parse_seconds
from nearkin.data.spelling import DECIMAL, Spelling, is_number, parse_number
from nearkin.data.table import Source, unique_names
from nearkin.io.options import ReadOptions, check_width

# The layout is judged by this many rows from the top.
SAMPLE_ROWS = 200
_DEEPEST_HEADER = 30
_MOST_ROWS_OF_UNITS = 3
_LONGEST_FOOTER = 20
# The label of a total is sought in this many columns from the left.
_LABEL_COLUMNS = 3
# A sum of this many numbers is not matched by chance.
_MANY_ADDENDS = 10

COMMENT_MARK = re.compile("#|% |%$|//|```")
# A reading such as <0.1 or 12 kg is data, but a unit such as 1/s is not.
_READING = re.compile(r"[<>~≤≥]? ?[-+]?[.,]?\d[^/^]*")
_UNIT = re.compile(
    r"[(\[].*[)\]]|(?!n/).*[%‰°µμ²³^/$€£].*|deg.*|[kcmn]?(m|g|s|l|Pa|Hz|V|W|Wh|J)[23]?"
    r"|h|min|sec|days?|years?|yr|in|ft|lbs?|mph|ppm|ppb|hPa|bar|USD|EUR|GBP",
    re.IGNORECASE,
)
_SUM_LABEL = (
    r"(?i)(^|\s)((sub-?|sous-)?tota(l|ls|le|al)|(zwischen|gesamt)?summe|(ins)?gesamt|(gesamt)?ergebnis|sum|sum?ma"
    r"|som[ma]e?|razem|итого|всего|overall)(\s|:|$)|^all$|[合总總小][计計]"
)
_MEAN_LABEL = r"(?i)(^|\s)(average|mean|mittelwert|durchschnitt|moyenne|promedio)(\s|:|$)"
_FOOTNOTE = re.compile(r"[*†]+ ?\w.* |(sources?|notes?|quelle)\b[^:]{0,12}:", re.IGNORECASE)

Row = Sequence[str]
Rows = Sequence[Row]

_is_missing = Spelling().is_missing


@dataclass(frozen=True)
class Header:
    """What the first rows of a sheet say about its table."""

    # The name of the column at each position. Columns with neither a title nor a value are left out.
    names: dict[int, str]
    # The header's cells as typed, one for each name. There are none if the table has no header.
    titles: list[str]
    # The table's cells begin below this many rows.
    start: int
    # The rows above the header.
    preamble: Rows
    # The positions of the columns that hold numbers, dates or times.
    measured: set[int]
    # This many of the first rows below the header hold units or further names.
    unit_rows: int
    # The names in the lower of two rows, and the columns that they stand for.
    aliases: dict[str, str]

    def source(self, file: str, cells: pl.DataFrame, first_row: int) -> Source:
        """Describe consecutive rows of the table, the first of which has the given number in the file."""
        unnamed_first = self.titles[:1] == [""] and 0 in self.names
        return Source(
            file,
            cells,
            np.arange(first_row, first_row + cells.height),
            titles=self.titles,
            preamble=self.preamble,
            aliases=self.aliases,
            declared={self.names[0]: Spelling(is_index=True)} if unnamed_first else {},
            header_row=self.start if self.titles else 0,
        )


def find_header(file: str, raw: Rows, options: ReadOptions, may_lack_a_name: bool = False) -> Header:
    """Find the header among the first rows of a sheet: below any title, in one row or two, or not there at all."""
    sample = [[cell.strip() for cell in row] for row in raw]
    if not any(map(any, sample)):
        raise InputError(f"{file} is empty.")
    rows = sample if options.all_rows else _without_opening_comments(sample)
    at, is_header = _first_row(file, sample, rows, options)
    start = at + 1 if is_header else at
    below = rows[start:]
    measured = measured_columns(below)
    if not is_header:
        return Header(_named(file, [""] * _usual_length(below), below), [], start, raw[:at], measured, 0, {})
    titles = list(raw[at])
    top: Row = sample[at]
    if may_lack_a_name and _has_row_names(top, [row for row in below if any(row)]):
        warn_caller(f"{file}: the header is one name short, so the first column is taken for the rows' names.")
        titles, top = ["", *titles], ["", *top]
    # A header may have a second row, of group names above it or of units below it. `lower` is the lower of the two.
    lower: Row = ()
    above = rows[at - 1] if at and options.header_row is None else ()
    has_groups = sum(map(bool, above)) > 1 and (_completes(above, top) or (above[0] and not top[0]))
    if has_groups and not _repeats(_joined(above, top)):
        top, lower = above, top
    unit_rows = 0
    while unit_rows < min(_MOST_ROWS_OF_UNITS, len(below) - 1) and not options.all_rows:
        if not _continues_header(below[unit_rows], top, below[unit_rows + 1 :], measured, options):
            break
        lower, unit_rows = lower or below[unit_rows], unit_rows + 1
        row = start + unit_rows
        warn_caller(f"{file}: taking row {row} for units or the rest of the header; --all-rows overrules that.")
    needs_both = lower and (_repeats(top) or _fills_a_gap(lower, top))
    names = _named(file, _joined(top, lower) if needs_both else top, below[unit_rows:])
    aliases = {
        alias: names[column] for column, alias in enumerate(lower) if column in names and lower.count(alias) == 1
    }
    return Header(names, [_cell(titles, column) for column in names], start, raw[:at], measured, unit_rows, aliases)


def is_measure(cell: str) -> bool:
    """Tell whether a cell holds a number, a date or a time."""
    if not any(map(str.isdigit, cell)):
        return False
    return is_number(cell) or looks_like_date(cell) or not math.isnan(parse_seconds(cell))


def measured_columns(rows: Rows) -> set[int]:
    """Return the positions at which over a third of the last rows hold a number, a date or a time."""
    rows = [row for row in rows if any(row)][-20:]
    counts = Counter(column for row in rows for column, cell in enumerate(row) if is_measure(cell))
    return {column for column, count in counts.items() if 3 * count > len(rows)}


def _without_opening_comments(sample: Rows) -> Rows:
    """Empty the rows that start as a comment does, and that either do not fit the table or lie above its header.

    So "# items,price" stays, as does the header that NumPy writes as a comment.
    """
    is_marked = [bool(row) and bool(COMMENT_MARK.match(row[0])) and not _is_missing(row[0]) for row in sample]
    others = [row for row, marked in zip(sample, is_marked, strict=True) if any(row) and not marked]
    if not others:
        return sample
    length, measured = _usual_length(others), measured_columns(others)
    rows = list(sample)
    for at in np.flatnonzero(is_marked).tolist():
        row = sample[at]
        following = next((each for each in itertools.islice(sample, at + 1, None) if any(each)), [])
        cells_below = [cell for column in measured if not _is_missing(cell := _cell(following, column))]
        is_above_names = bool(cells_below) and not any(map(is_measure, [*cells_below, *row]))
        is_in_a_block = not measured and at > 0 and is_marked[at - 1] and not rows[at - 1]
        if len(row) != length or (length > 1 and not any(row[1:])) or is_above_names or is_in_a_block:
            rows[at] = []
    return rows


def _first_row(file: str, sample: Rows, rows: Rows, options: ReadOptions) -> tuple[int, bool]:
    """Return where the table starts, and whether with a header. ``rows`` is the sample without its comments."""
    if options.header_row == 0:
        return 0, False
    if options.header_row is not None:
        if not (0 < options.header_row <= len(sample) and any(sample[options.header_row - 1])):
            raise InputError(f"{file} has no header in row {options.header_row}, which --header-row names.")
        return options.header_row - 1, True
    at = _likeliest_header(rows)
    row = rows[at]
    below = [each for each in rows[at + 1 :] if any(each) and each != row]
    if _is_data(row, below):
        if at and any(rows[at - 1]) and all(is_measure(cell) for cell in row if cell):
            raise InputError(
                f"{file}, row {at + 1}: this row is wider than those above it, but holds only numbers. Give "
                "--separator if commas are decimal marks here, or --header-row to say where the header is."
            )
        warn_caller(
            f"{file}: row {at + 1} looks like data and not like a header, so the columns are called column_1 and so "
            f"on; --header-row {at + 1} overrules that."
        )
        return at, False
    if any(map(any, sample[:at])):
        warn_caller(f"{file}: taking row {at + 1} as the header; --header-row overrules that.")
    else:
        recurring = [cell for column, cell in enumerate(row) if cell and _recurs(cell, column, below)]
        doubtful = [*filter(is_measure, row), *(recurring if 2 * len(recurring) > len(row) else ())]
        if doubtful:
            name = quoted(doubtful[0])
            warn_caller(f"{file}: taking {name} in row {at + 1} for a column's name; --no-header overrules that.")
    return at, True


def _likeliest_header(rows: Rows) -> int:
    """Return the first row that fills most of the table's width, unless a later one plainly names the numbers."""
    # A header leaves its first cell empty above a saved index.
    filled = [len(row) if len(row) > 1 and all(row[1:]) else sum(map(bool, row)) for row in rows]
    usual = _usual_width(rows)
    header = next(at for at, count in enumerate(filled) if 2 * count > usual)
    measured = measured_columns(rows[header + 1 :])
    for at in range(header + 1, min(len(rows) - 1, _DEEPEST_HEADER)):
        row = rows[at]
        if not any(row):
            continue
        if not measured or any(is_measure(_cell(row, column)) for column in measured):
            if filled[at] >= usual and filled[at] > filled[header]:
                break  # This is a whole row of data, so the header lies above it.
            continue
        # The row has words above the numbers. That makes it the header only if what came before was a poor one.
        is_fuller = filled[at] > filled[header]
        is_set_apart = not filled[at - 1] and filled[at] == filled[header] and at <= header + 10
        fits_better = len(rows[header]) > len(row) == filled[at] == _usual_length(rows[at:])
        if (is_fuller or is_set_apart or fits_better) and _could_be_names(row, rows[at + 1 :]):
            header = at
    return header


def _is_data(row: Row, below: Rows) -> bool:
    """Tell whether a first row is like the rows below it in every cell."""
    measured = measured_columns(below or [row])
    cells = {column: cell for column, cell in enumerate(row) if not _is_missing(cell)}
    measures = {column: cell for column, cell in cells.items() if column in measured}
    words = {column: cell for column, cell in cells.items() if column not in measured and not is_measure(cell)}
    recurring = [cell for column, cell in words.items() if _recurs(cell, column, below)]
    if not measures:
        return len(recurring) == len(cells) > 2
    if not all(map(is_measure, measures.values())):
        return False
    if recurring or not below:
        return bool(recurring) or not _is_axis(list(measures.values()))
    following = [_cell(below[0], column) for column in measures]
    if _is_axis(list(measures.values())) and not _is_axis(following):
        return False
    if not words:
        return True
    # A row such as "drug,1,2,4" is a header if its word is unlike those below it, or if its numbers are sorted or
    # whole while those below are not.
    if any(_style(cell) not in {_style(_cell(other, column)) for other in below} for column, cell in words.items()):
        return False
    direction = _direction(list(measures.values()))
    if len(measures) < 2 or not direction:
        return True
    are_rounder = [
        cell.isdigit() and not any(_cell(other, at).isdigit() for other in below) for at, cell in measures.items()
    ]
    if len(measures) == 2:  # Two numbers are in order by chance, so both must be rounder than those below them.
        return not all(are_rounder)
    is_alone_in_order = all(_direction([_cell(other, at) for at in measures]) != direction for other in below)
    return not (any(are_rounder) or is_alone_in_order)


def _is_axis(cells: Row) -> bool:
    """Tell whether numbers look like the names of columns: positions, years, days or wavelengths."""
    if all(map(looks_like_date, cells)):
        return len(cells) > 1
    if all(re.fullmatch(r"(19|20)\d\d", cell) for cell in cells):
        return len(cells) == 1 or _direction(cells) != 0
    are_positions = len(cells) > 1 and list(cells) == [str(position) for position in range(len(cells))]
    is_even = len(set(np.diff([parse_number(cell) for cell in cells]))) == 1
    return are_positions or (_direction(cells) != 0 and len(cells) >= (4 if is_even else 8))


def _direction(cells: Row) -> int:
    """Return 1 if the numbers rise, -1 if they fall, and otherwise 0."""
    steps = [after - before for before, after in itertools.pairwise(map(parse_number, cells))]
    if all(step > 0 for step in steps):
        return 1
    return -1 if all(step < 0 for step in steps) else 0


def _style(word: str) -> tuple[bool, bool]:
    return word[:1].isupper(), any(map(str.isdigit, word))


def _continues_header(row: Row, top: Row, below: Rows, measured: set[int], options: ReadOptions) -> bool:
    """Tell whether a row holds units or further names. Words above the numbers are one sign, and it takes another."""
    is_missing = Spelling(na=options.na).is_missing
    words = {column: cell for column, cell in enumerate(row) if not is_missing(cell)}
    over_numbers = [cell for column, cell in words.items() if column in measured]
    if not over_numbers or any(_READING.fullmatch(cell) or is_measure(cell) for cell in over_numbers):
        return False
    if any(_recurs(cell, column, below) for column, cell in words.items()):
        return False
    units = [cell for cell in over_numbers if _UNIT.fullmatch(cell)]
    if row[0] and 0 not in measured and not _UNIT.fullmatch(row[0]):
        # The row starts with a name, as the data does, so single letters such as M and L are more likely values.
        units = [cell for cell in units if not (len(cell) == 1 and cell.isalpha())]
    are_units = 2 * len(units) >= len(over_numbers)
    lacks_a_label = not row[0] and 0 not in measured and all(other[0] for other in below[1:] if any(other))
    return are_units or lacks_a_label or (_completes(row, top) and not _repeats(_joined(top, row)))


def _completes(row: Row, names: Row) -> bool:
    """Tell whether a row of words gives the names what they lack, to tell them apart or to be there at all."""
    # The first name is empty above a saved index, and needs nothing.
    is_needed = _repeats(names) or _fills_a_gap(row[1:], names[1:])
    return is_needed and not any(map(is_measure, row))


def _fills_a_gap(row: Row, other: Row) -> bool:
    return any(cell and not beside for cell, beside in zip(row, other, strict=False))


def _joined(top: Row, lower: Row) -> list[str]:
    """Return names such as ``size.width``. A name in the top row spans the empty cells to its right."""
    names, span = [], ""
    for outer, inner in itertools.zip_longest(top, lower, fillvalue=""):
        span = outer or span
        names.append(f"{span}.{inner}" if span and inner and span != inner else outer or inner)
    return names


def _named(file: str, titles: Row, below: Rows) -> dict[int, str]:
    """Return a name for each position. A column without a title gets one, unless it is empty too."""
    positions = [at for at, title in enumerate(titles) if title or any(_cell(row, at) for row in below)]
    check_width(file, len(positions))
    names = [titles[at] or f"column_{at + 1}" for at in positions]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        warn_caller(f"{file}: {count} columns are named {name!r}, so they are called {f'{name}.1'!r} and so on.")
    return dict(zip(positions, unique_names(names), strict=True))


def _could_be_names(row: Row, below: Rows) -> bool:
    """Names differ from each other, from the marks of a missing cell, and from the values below them."""
    values = {cell for other in below for cell in other}
    return not _repeats(row) and not any(cell in values or _is_missing(cell) for cell in row if cell)


def _has_row_names(header: Row, below: Rows) -> bool:
    """R's ``write.table`` starts each row with its name, for which the header has no cell."""
    is_longer = all(len(row) == len(header) + 1 and row[-1] for row in below)
    return len(below) > 1 and is_longer and len({row[0] for row in below}) == len(below)


def _usual_width(rows: Rows) -> int:
    """Return how many cells a full row fills. In a long sample, one row with too many does not count."""
    widths = sorted(sum(map(bool, row)) for row in rows if any(row))
    return widths[len(widths) * 3 // 4] if len(widths) > 4 else widths[-1]


def _usual_length(rows: Rows) -> int:
    """Return the number of cells, filled or not, that most rows have; or else the greatest."""
    lengths = Counter(len(row) for row in rows if any(row))
    length, count = lengths.most_common(1)[0]
    return length if 2 * count > lengths.total() else max(lengths)


def _repeats(names: Row) -> bool:
    return len({name for name in names if name}) < sum(map(bool, names))


def _recurs(cell: str, column: int, below: Rows) -> bool:
    return any(_cell(row, column) == cell for row in below)


def _cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def set_aside_non_data(batches: Iterable[Source], header: Header, options: ReadOptions) -> Iterator[Source]:
    """Drop the empty rows of each batch, and set aside units, comments and repeated headers.

    They are counted in a note after the last batch.
    """
    counts: Counter[str] = Counter()
    first_rows: dict[str, int] = {}
    for batch in batches:
        suspects = _suspects(batch.cells, header)
        empty = _empty_rows(batch.cells, suspects)
        found = {"empty row": batch.row_numbers[empty]}
        if len(empty):
            kept = np.delete(np.arange(batch.cells.height), empty)
            batch = replace(batch, cells=batch.cells[kept], row_numbers=batch.row_numbers[kept])
            suspects = _suspects(batch.cells, header)
        units = np.searchsorted(batch.row_numbers, header.start + header.unit_rows, side="right")
        aside = set(range(units))
        first = next(_columns(batch.cells)).gather(suspects)
        if first.dtype == pl.String and not options.all_rows:
            is_unnamed = header.titles[:1] == [""]
            positions = suspects[(first.is_not_null().to_numpy() | is_unnamed) & (suspects >= units)]
            rows = dict(zip(positions.tolist(), _texts(batch.cells[positions]), strict=True))
            repeats = _repeated_headers(rows, header)
            comments = [at for at, row in rows.items() if is_comment(row, header) and at not in repeats]
            found |= {"repeated header": batch.row_numbers[repeats], "comment": batch.row_numbers[comments]}
            aside.update(repeats, comments)
        for what, numbers in found.items():
            if len(numbers):
                counts[what] += len(numbers)
                first_rows.setdefault(what, numbers[0])
        yield replace(batch, set_aside=sorted(aside))
    for what, count in counts.items():
        plural = "s" if count > 1 else ""
        warn_caller(f"{batch.name}: set aside {count:,} {what}{plural}, first row {first_rows[what]}.")


def is_comment(row: Row, header: Header) -> bool:
    """A comment starts with # and does not fit the table. A colour, a hashtag or "#2 pencil" fits, so it is data."""
    if row[0] == "```":
        return not any(row[1:])
    if not row[0].startswith("#") or _is_missing(row[0]):
        return False
    measures = [cell for position, cell in zip(header.names, row, strict=False) if position in header.measured]
    measures = [cell for cell in measures if not _is_missing(cell)]
    if min(header.names) in header.measured or (measures and not any(map(is_measure, measures))):
        return True
    return len(header.names) > 1 and not any(row[1:]) and re.match(r"#([\s#=-]|$)", row[0]) is not None


def is_filled(column: pl.Series) -> pl.Series:
    column = column.alias("")
    return (column.str.strip_chars() != "").fill_null(False) if column.dtype == pl.String else column.is_not_null()


def _columns(cells: pl.DataFrame) -> Iterator[pl.Series]:
    """Yield the columns without their names, since polars takes a name such as ^a$ for a pattern."""
    return (column.alias("") for column in cells.iter_columns())


def _suspects(cells: pl.DataFrame, header: Header) -> IntArray:
    """Return the few rows whose first cell could be that of an empty row, a comment or the header."""
    is_suspect = pl.nth(0).is_null()
    if cells.dtypes[0] == pl.String:
        title = header.titles[0] if header.titles else ""
        # White space and # sort before the dollar sign.
        is_suspect |= pl.any_horizontal(
            pl.nth(0) < "$", *(pl.nth(0) == each for each in (title, f"\ufeff{title}", "```"))
        )
    return cells.select(is_suspect.arg_true().alias("rows")).to_series().to_numpy().astype(np.intp)


def _empty_rows(cells: pl.DataFrame, suspects: IntArray) -> IntArray:
    for column in _columns(cells):
        if not len(suspects):
            break
        suspects = suspects[~is_filled(column.gather(suspects)).to_numpy()]
    return suspects


def _repeated_headers(rows: dict[int, list[str]], header: Header) -> list[int]:
    """Files that were joined repeat their header. Among words alone, its first title must occur nowhere else."""
    titles = [title.strip() for title in header.titles]
    if not titles or not (header.measured or len(titles) > 1):
        return []
    alike = [at for at, row in rows.items() if row[0].removeprefix("\ufeff") == titles[0]]
    repeats = [at for at in alike if rows[at][1:] == titles[1:]]
    return repeats if header.measured or repeats == alike else []


def _texts(cells: pl.DataFrame) -> list[list[str]]:
    return [["" if cell is None else str(cell).strip() for cell in row] for row in cells.iter_rows()]


def data_rows(source: Source) -> tuple[IntArray, pl.DataFrame]:
    """Return the positions and the cells of the rows that are not set aside."""
    positions = np.arange(source.cells.height)
    if not source.set_aside:
        return positions, source.cells
    positions = np.delete(positions, list(source.set_aside))
    return positions, source.cells[positions]


def with_summaries(source: Source) -> Source:
    """Set aside the rows that only a whole table shows not to be data: footnotes, totals and subtotals."""
    for find, what in ((_footer, "a footer, which fills only the first column"), (_totals, "a row of totals")):
        positions, cells = data_rows(source)
        row_numbers = source.row_numbers[positions] if source.set_aside else source.row_numbers
        found = find(source.name, cells, row_numbers) if cells.height > 1 else []
        if found:
            if find is _totals and len(found) > 1:
                what = f"the first of {len(found):,} rows of totals"
            warn_caller(f"{source.name}, row {row_numbers[found[0]]}: set aside {what}; --all-rows overrules that.")
            source = replace(source, set_aside=sorted([*source.set_aside, *positions[found].tolist()]))
    return source


def _footer(file: str, cells: pl.DataFrame, row_numbers: IntArray) -> list[int]:
    """Find closing rows with only a remark in the first column, which follow a gap or start as footnotes do."""
    rows = _texts(cells.tail(_LONGEST_FOOTER + 1))
    lone = len(list(itertools.takewhile(lambda row: not any(row[1:]), reversed(rows))))
    if lone == len(rows):
        return []
    is_among_measures = 0 in measured_columns(rows[: len(rows) - lone])
    for start in range(cells.height - lone, cells.height):
        remark = rows[start - cells.height][0]
        if is_measure(remark) or _is_missing(remark):
            continue
        if _follows_a_gap(row_numbers, start) or _FOOTNOTE.match(remark) or (is_among_measures and " " in remark):
            return list(range(start, cells.height))
    return []


def _follows_a_gap(row_numbers: IntArray, position: int) -> bool:
    """A gap means nothing in a file that has one after every row."""
    steps = np.diff(row_numbers[max(0, position - _LONGEST_FOOTER) : position + 1])
    return bool(steps[-1] > (np.median(steps[:-1]) if len(steps) > 1 else 1))


def _totals(file: str, cells: pl.DataFrame, row_numbers: IntArray) -> list[int]:
    if cells.height < 3:
        return []
    return _labelled_totals(cells) or ([cells.height - 1] if _ends_in_totals(file, cells, row_numbers) else [])


def _labelled_totals(cells: pl.DataFrame) -> list[int]:
    """Find rows with a word such as Total that hold the sums of all other rows, or of those just above them."""
    # A table with subtotals starts or ends with one, so a long table without any is not searched.
    ends = _texts(cells.head(1)) + _texts(cells.tail(_LONGEST_FOOTER))
    words = {cell for row in ends for cell in row[:_LABEL_COLUMNS]}
    if not any(re.search(label, word) for label in (_SUM_LABEL, _MEAN_LABEL) for word in words):
        return []
    claims_a_mean = _are_labelled(cells, _MEAN_LABEL)
    suspects = np.flatnonzero(_are_labelled(cells, _SUM_LABEL) | claims_a_mean)
    is_lone_and_inside = len(suspects) == 1 and 0 < suspects[0] < cells.height - 1
    if is_lone_and_inside or 2 * len(suspects) > cells.height:
        return []
    # For each suspect row these count its numbers, those that are what its label says, and those that are either a
    # sum or a mean.
    claimed, confirmed, explained = np.zeros((3, len(suspects)), int)
    for column in _columns(cells):
        if any(is_number(row[0]) for row in _texts(column.gather(suspects[[0, -1]]).to_frame())):
            numbers = _numbers(column)
            is_sum, is_mean = _summarise(numbers, suspects)
            claimed += ~np.isnan(numbers[suspects])
            confirmed += np.where(claims_a_mean[suspects], is_mean, is_sum)
            explained += is_sum | is_mean
    # In a short table most of a row's numbers must be explained, since one small sum may be chance. If any suspect
    # fails, the word is a level, such as the quality "average".
    is_beyond_chance = (2 * explained >= claimed) | (
        len(suspects) == 1 and cells.height > _MANY_ADDENDS and not claims_a_mean.any()
    )
    return suspects.tolist() if ((confirmed > 0) & is_beyond_chance).all() else []


def _are_labelled(cells: pl.DataFrame, label: str) -> BoolArray:
    found = np.zeros(cells.height, bool)
    for column in itertools.islice(_columns(cells), _LABEL_COLUMNS):
        if column.dtype == pl.String:
            found |= column.str.contains(label).fill_null(False).to_numpy()
    return found


def _summarise(numbers: FloatArray, suspects: IntArray) -> tuple[BoolArray, BoolArray]:
    """Tell of each suspect whether it is a sum, and whether it is a mean."""
    claims, addends = numbers[suspects], numbers.copy()
    addends[suspects] = np.nan
    running_sum, running_count = np.nancumsum(addends), np.cumsum(~np.isnan(addends))
    total, count = running_sum[-1], running_count[-1]
    is_total = (count > 1) & _agree(total, claims, numbers)
    is_subtotal = (len(suspects) > 1) & _agree(np.diff(running_sum[suspects], prepend=0), claims, numbers)
    # A mean proves less, so it counts only below the table, and not in a column of one value.
    is_below = running_count[suspects] == count
    is_varied = count > 1 and np.nanmin(addends) < np.nanmax(addends)
    return is_total | is_subtotal, is_below & is_varied & _agree(total / max(count, 1), claims, numbers)


def _ends_in_totals(file: str, cells: pl.DataFrame, row_numbers: IntArray) -> bool:
    """Judge a last row that lacks either a known label or the sums. Its place in the table must then be a sign."""
    *above, last = _texts(cells.tail(_LONGEST_FOOTER))
    numeric = [column for column, cell in zip(_columns(cells), last, strict=True) if is_number(cell)]
    is_a_word = not (is_measure(last[0]) or _is_missing(last[0]))
    is_out_of_place = (is_a_word and 0 in measured_columns(above)) or _follows_a_gap(row_numbers, cells.height - 1)
    if is_out_of_place and _are_labelled(cells.tail(1), _SUM_LABEL)[0]:
        return True
    addends = [count for column in numeric if (count := _addends_of_last(column))]
    if 2 * len(addends) <= len(numeric):
        return False
    has_no_name = not last[0] and is_filled(cells.to_series(0)).head(-1).all()
    are_many = min(addends) >= _MANY_ADDENDS
    if is_out_of_place or has_no_name or (are_many and len(addends) > 1):
        return True
    if are_many:
        warn_caller(f"{file}, row {row_numbers[-1]} holds the sum of the rows above it, but has no label. It is kept.")
    return False


def _addends_of_last(column: pl.Series) -> int:
    """Count the numbers of which the column's last is the sum. The count is 0 if it is no sum of three or more."""
    recent = np.abs(_numbers(column.tail(_LONGEST_FOOTER)))
    if len(column) > len(recent) and not recent[-1] > 2 * np.nanmax(recent[:-1], initial=0):
        return 0  # This spares reading most columns whole.
    numbers = _numbers(column)
    addends = np.nan_to_num(numbers[:-1])
    count = int(np.count_nonzero(addends))
    return count if count >= 3 and _agree(addends.sum(), numbers[-1], numbers) else 0


def _agree(computed: FloatArray, claims: FloatArray, numbers: FloatArray) -> BoolArray:
    """A total of fractions may be a little off, since they are shown with fewer digits than were summed."""
    tolerance = 0.005 if np.nansum(numbers % 1) else 0
    return (np.abs(computed - claims) <= tolerance * np.abs(claims)) & (claims != 0)


def _numbers(column: pl.Series) -> FloatArray:
    texts = column.cast(pl.String).fill_null("").str.strip_chars().to_list()
    numbers = Spelling(decimal=DECIMAL.proved(texts)).numbers(texts)
    return np.where(np.isfinite(numbers), numbers, np.nan)
