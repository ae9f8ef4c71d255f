"""Find the header among a sheet's first rows: below any title, in one row or two, or not there at all."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nearkin.data.dates import looks_like_date, parse_seconds
from nearkin.data.spelling import Spelling, is_number, parse_number
from nearkin.io.options import MAX_COLUMNS, ReadOptions
from nearkin.io.table import InputError, quoted

SAMPLE_ROWS = 200
_DEEPEST_HEADER = 30
_MOST_ROWS_OF_UNITS = 3
# A reading such as <0.1 or 12 kg, and not a unit such as 1/s.
_READING = re.compile(r"[<>~≤≥]? ?[-+]?[.,]?\d[^/^]*")

Rows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Header:
    """The columns' names by position, and the number of rows above the data. ``cells`` is empty without a header.

    ``measured`` columns hold numbers or times. ``aliases`` are the names in a second row.
    """

    names: dict[int, str]
    rows: int
    cells: Sequence[str]
    measured: set[int]
    aliases: dict[str, str]
    follows_comments: bool


def read_header(source: str, sample: Rows, options: ReadOptions, may_lack_a_name: bool = False) -> Header:
    """The header of ``sample``, whose cells are stripped of spaces."""
    if not any(map(any, sample)):
        raise InputError(f"{source} is empty.")
    has_measures = bool(measured_columns(sample))
    rows = [[] if _is_remark(row, has_measures) else list(row) for row in sample]
    rows = rows if any(map(any, rows)) and not options.all_rows else list(map(list, sample))
    at, is_header = _first_row(source, sample, rows, options)
    measured = measured_columns(rows[at + is_header :])
    commented = any(any(row) and not kept for row, kept in zip(sample[:at], rows, strict=False))
    if not is_header:
        return Header(_named(source, [""] * _usual_length(rows[at:]), rows[at:], at), at, (), measured, {}, commented)
    top, start = _uncommented(sample[at]), at + 1
    if may_lack_a_name and _has_row_names(top, [row for row in rows[start:] if any(row)]):
        options.note(f"{source}: the header is one name short, so the first column is taken for the rows' names.")
        top = ["", *top]
    lower: Sequence[str] = ()
    if at and options.header_row is None and _completes(rows[at - 1], top) and not any(map(is_measure, rows[at - 1])):
        top, lower = rows[at - 1], top
    while start <= at + _MOST_ROWS_OF_UNITS and start + 1 < len(rows) and not options.all_rows:
        is_second = (
            not lower
            and _repeats(top)
            and not _repeats(_joined(top, rows[start]))
            and not any(map(is_measure, rows[start]))
        )
        if not (_holds_units(rows[start], rows[start + 1 :], measured, options) or (is_second and not measured)):
            break
        lower, start = lower or rows[start], start + 1
        options.note(f"{source}: taking row {start} for units or the rest of the header; --all-rows overrules that.")
    spans = any(inner and not outer for outer, inner in itertools.zip_longest(top, lower))
    names = _named(source, _joined(top, lower) if lower and (spans or _repeats(top)) else top, rows[start:], at)
    aliases = {
        alias: names[position] for position, alias in enumerate(lower) if position in names and lower.count(alias) == 1
    }
    return Header(names, start, top, measured, aliases, commented)


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")


def is_measure(cell: str) -> bool:
    """Whether a cell holds a number, a date or a time."""
    return any(map(str.isdigit, cell)) and (
        is_number(cell) or looks_like_date(cell) or not math.isnan(parse_seconds(cell))
    )


def measured_columns(rows: Rows) -> set[int]:
    rows = [row for row in rows if any(row)][-20:]
    counts = Counter(column for row in rows for column, cell in enumerate(row) if is_measure(cell))
    return {column for column, count in counts.items() if 3 * count > len(rows)}


def _is_remark(row: Sequence[str], has_measures: bool) -> bool:
    """Whether a row above the data is a comment, or the fence of a block copied from Markdown.

    Among numbers, a header that only starts like one is found again, since the row below it is plainly data.
    """
    if not row or Spelling().is_missing(row[0]):
        return False
    if has_measures and re.match("#|% |//", row[0]) and not any(map(is_measure, row)):
        return True
    return bool(re.match(r"#([\s#]|$)|```", row[0]) or (re.match(r"#.* ", row[0]) and not any(row[1:])))


def _usual_length(rows: Rows) -> int:
    """The number of cells that most rows have, or else the greatest."""
    lengths = Counter(len(row) for row in rows if any(row))
    length, count = lengths.most_common(1)[0]
    return length if 2 * count > lengths.total() else max(lengths)


def _has_row_names(header: Sequence[str], below: Rows) -> bool:
    """As R's ``write.table`` writes them."""
    is_longer = all(len(row) == len(header) + 1 and row[-1] for row in below)
    return len(below) > 1 and is_longer and len({row[0] for row in below}) == len(below)


def _first_row(source: str, sample: Rows, rows: Rows, options: ReadOptions) -> tuple[int, bool]:
    """Where the table starts, and whether with a header. ``rows`` is the sample without its comments."""
    if options.header_row is not None:
        if options.header_row and not (0 < options.header_row <= len(sample) and any(sample[options.header_row - 1])):
            raise InputError(f"{source} has no header in row {options.header_row}, which --header-row names.")
        return max(options.header_row - 1, 0), options.header_row > 0
    at = _likeliest_header(rows)
    if _is_data(rows[at], [row for row in rows[at + 1 :] if any(row) and row != rows[at]]):
        above = _uncommented(sample[at - 1]) if at else []
        if (at and rows[at - 1]) or len(above) != len(rows[at]) or not all(above):
            if at and any(rows[at - 1]) and all(is_measure(cell) for cell in rows[at] if cell):
                raise InputError(
                    f"{source}, row {at + 1}: this row is wider than those above it, but holds only numbers. Give "
                    "--separator if commas are decimal marks here, or --header-row to say where the header is."
                )
            options.note(
                f"{source}: row {at + 1} looks like data and not like a header, so the columns are called column_1 "
                f"and so on; --header-row {at + 1} overrules that."
            )
            return at, False
        at -= 1  # As NumPy and gnuplot write it: # x y z
    elif any(is_measure(cell) for cell in rows[at]) and not any(map(any, sample[:at])):
        example = quoted(next(filter(is_measure, rows[at])))
        options.note(f"{source}: taking {example} in row {at + 1} for a column's name; --no-header overrules that.")
    if any(map(any, sample[:at])):
        options.note(f"{source}: taking row {at + 1} as the header; --header-row overrules that.")
    return at, True


def _likeliest_header(sample: Rows) -> int:
    filled = [sum(map(bool, row)) for row in sample]
    widths = sorted(count for count in filled if count)
    # One row with too many cells must not make the header look like a title.
    usual = widths[len(widths) * 3 // 4] if len(widths) > 4 else widths[-1]
    header = next(
        position
        for position, row in enumerate(sample)
        if 2 * filled[position] > usual or (len(row) == usual == 2 and row[1] and not row[0])
    )
    # A wide title or a block of export details gives way to a later row that names the numeric columns.
    numeric = measured_columns(sample[header + 1 :])
    for position in range(header + 1, min(len(sample) - 1, _DEEPEST_HEADER)):
        row = sample[position]
        if not filled[position] or (row[0][:1] == "#" and filled[position] != usual):
            continue
        if not numeric or any(column < len(row) and is_measure(row[column]) for column in numeric):
            if filled[position] >= usual and filled[position] > filled[header]:
                break
            continue
        set_apart = not filled[position - 1] and filled[position] == filled[header] and position <= header + 10
        cells = [cell for cell in row if cell]
        fits_better = len(sample[header]) > len(row) == _usual_length(sample[position:]) == filled[position]
        if (filled[position] > filled[header] or set_apart or fits_better) and _could_be_names(
            cells, sample[position + 1 :]
        ):
            header = position
    return header


def _could_be_names(cells: Sequence[str], below: Rows) -> bool:
    """Names differ from each other, from the marks of a missing cell, and from the values below them."""
    values = {cell for row in below for cell in row} | {"NA", "N/A", "NaN", "?"}
    return not _repeats(cells) and values.isdisjoint(cells)


def _is_data(row: Sequence[str], below: Rows) -> bool:
    """Whether a row is like those below it: measures where they have measures, or else words that they have too."""
    is_missing, measured = Spelling().is_missing, measured_columns(below or [row])
    cells = [row[column] for column in sorted(measured) if column < len(row) and not is_missing(row[column])]
    words = [column for column, cell in enumerate(row) if not (column in measured or is_missing(cell))]
    recurring = sum(any(other[column : column + 1] == [row[column]] for other in below) for column in words)
    if not cells:
        return len(words) > 1 and 2 * recurring >= len(words)
    if not all(map(is_measure, cells)):
        return False
    following = [cell for column, cell in enumerate(below[0]) if column in measured] if below else []
    return bool(recurring) or not _is_axis(cells) or _is_axis(following)


def _is_axis(cells: Sequence[str]) -> bool:
    """Whether numbers look like the names of columns: positions, years, days or wavelengths."""
    if cells and all(map(looks_like_date, cells)):
        return len(cells) > 1
    numbers = [parse_number(cell) for cell in cells]
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    is_ordered = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    are_years = all(re.fullmatch(r"(19|20)\d\d", cell) for cell in cells)
    are_positions = len(cells) > 1 and list(cells) == list(map(str, range(len(cells))))
    return (
        bool(cells)
        and is_ordered
        and (are_years or are_positions or len(cells) >= 8 or (len(cells) >= 4 and len(set(steps)) == 1))
    )


def _holds_units(row: Sequence[str], below: Rows, measured: set[int], options: ReadOptions) -> bool:
    """Whether a row has words, and only words, above the numbers. One such word beside a name may be a slip."""
    if re.fullmatch(r"[-=:+]{3,}", "".join(row)) and any(len(cell) > 2 for cell in row):  # A line under the header.
        return True
    is_missing = Spelling(na=options.na).is_missing
    filled = {column: cell for column, cell in enumerate(row) if not is_missing(cell)}
    units = [cell for column, cell in filled.items() if column in measured]
    recurs = any(other[column : column + 1] == [cell] for column, cell in filled.items() for other in below)
    if not units or recurs or any(_READING.fullmatch(cell) or is_measure(cell) for cell in units):
        return False
    return len(units) > 1 or units[0][0] in "([" or len(filled) == 1 < len(row)


def _uncommented(row: Sequence[str]) -> Sequence[str]:
    return [re.sub(r"^#+\s+(?!of )", "", row[0]), *row[1:]] if row else row


def _repeats(names: Sequence[str]) -> bool:
    return len({name for name in names if name}) < sum(map(bool, names))


def _completes(above: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the row above holds what some names lack, to tell them apart or to be there at all."""
    has_gaps = sum(map(bool, above)) > 1 and any(
        outer and not inner for outer, inner in zip(above, names, strict=False)
    )
    return (has_gaps or _repeats(names)) and not _repeats(_joined(above, names))


def _joined(top: Sequence[str], lower: Sequence[str]) -> list[str]:
    """Names such as ``size.width``. A name in the top row spans the empty cells to its right."""
    names, span = [], ""
    for outer, inner in itertools.zip_longest(top, lower, fillvalue=""):
        span = outer or span
        names.append(f"{span}.{inner}" if span and inner and span != inner else outer or inner)
    return names


def _named(source: str, titles: Sequence[str], below: Rows, row: int) -> dict[int, str]:
    """Names by position. A column without a name gets one, unless it is empty too."""
    names = {
        position: name or f"column_{position + 1}"
        for position, name in enumerate(titles)
        if name or any(any(each[position : position + 1]) for each in below)
    }
    check_width(source, len(names))
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{source}, row {row + 1}: {count} columns are named {name!r}. Rename them, or give --header-row or "
            "--no-header if this is not the header."
        )
    return names
