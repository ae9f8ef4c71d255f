"""Find the header among a sheet's first rows, below any title."""

import re
from collections import Counter
from collections.abc import Sequence

from nearkin.files.options import MAX_COLUMNS, ReadOptions
from nearkin.files.table import InputError

SAMPLE_ROWS = 200
_DEEPEST_HEADER = 30
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")

Rows = Sequence[Sequence[str]]


def find_header(source: str, sample: Rows, options: ReadOptions) -> int:
    """The position of the header in ``sample``, whose cells are stripped of spaces."""
    if not any(map(any, sample)):
        raise InputError(f"{source} is empty.")
    if options.header_row is not None:
        if not 1 <= options.header_row <= len(sample) or not any(sample[options.header_row - 1]):
            raise InputError(f"{source} has no header in row {options.header_row}, which --header-row names.")
        return options.header_row - 1
    header = _likeliest_header(sample)
    if any(map(any, sample[:header])):
        if all(_NUMBER.fullmatch(cell) for cell in sample[header] if cell):
            raise InputError(
                f"{source}, row {header + 1}: this row is wider than those above it, but holds only numbers. "
                "Give --separator if commas are decimal marks here, or --header-row to say where the header is."
            )
        options.note(f"{source}: taking row {header + 1} as the header; --header-row overrules that.")
    return header


def name_columns(source: str, sample: Rows, header: int) -> dict[int, str]:
    """Names by position. A column without a name gets one, unless it is empty too."""
    names = {
        position: name or f"column_{position + 1}"
        for position, name in enumerate(sample[header])
        if name or any(any(row[position : position + 1]) for row in sample[header + 1 :])
    }
    check_width(source, len(names))
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{source}, row {header + 1}: {count} columns are named {name!r}. Rename them, or give --header-row "
            "if this is not the header."
        )
    return names


def check_width(source: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")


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
    numeric = _numeric_columns(sample[header + 1 :])
    for position in range(header + 1, min(len(sample) - 1, _DEEPEST_HEADER)):
        row = sample[position]
        if not filled[position]:
            continue
        if not numeric or any(column < len(row) and _NUMBER.fullmatch(row[column]) for column in numeric):
            if filled[position] >= usual and filled[position] > filled[header]:
                break
            continue
        set_apart = not filled[position - 1] and filled[position] == filled[header] and position <= header + 10
        cells = [cell for cell in row if cell]
        if (filled[position] > filled[header] or set_apart) and _could_be_names(cells, sample[position + 1 :]):
            header = position
    return header


def _numeric_columns(rows: Rows) -> list[int]:
    rows = [row for row in rows if any(row)][-20:]
    numbers = Counter(column for row in rows for column, cell in enumerate(row) if _NUMBER.fullmatch(cell))
    return [column for column, count in numbers.items() if 3 * count > len(rows)]


def _could_be_names(cells: Sequence[str], below: Rows) -> bool:
    """Names differ from each other, from the marks of a missing cell, and from the values below them."""
    values = {cell for row in below for cell in row} | {"NA", "N/A", "NaN", "?"}
    return len(set(cells)) == len(cells) and values.isdisjoint(cells)
