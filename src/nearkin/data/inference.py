"""Decide how each column is to be compared, and whether a target holds classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nearkin._arrays import Data, FloatArray
from nearkin._errors import RowError, warn_caller
from nearkin.data.reader import AmbiguousCell, Reader, infer_kind
from nearkin.data.spelling import Kind, Spelling
from nearkin.data.table import EXACT_INTEGERS, Column, Table, label_of, suggestion, to_table

# This says what the cells of each type of column are read as.
CELL_KINDS: dict[str, Kind] = {
    "number": "number",
    "boolean": "boolean",
    "category": "text",
    "ordered": "text",
    "date": "date",
    "text": "text",
    "vector": "vector",
    "latitude": "number",
    "longitude": "number",
}
USED_KINDS = tuple(CELL_KINDS)
SET_ASIDE_KINDS = ("id", "constant", "ignore")
MOST_NUMBERED_CLASSES = 20

LATITUDE_WORDS = {"lat", "latitude"}
LONGITUDE_WORDS = {"lon", "lng", "long", "longitude"}
# A name that ends in one of these names an id.
_ID_WORDS = {"id", "uuid", "guid", "key", "serial", "rowid", "sku", "ssn", "phone"}
# A name that ends in one of these, as acct_no does, only suggests an id: octane_number is a measurement.
_NUMBERING_WORDS = {"no", "nr", "num", "number", "code", "ref", "seq"}
# These suggest an id only as the whole name.
_COUNTER_NAMES = {"", "index", "idx", "row", "line", "obs", "level 0", "rownames", "row names"}
# These are the names that pandas gives to a saved index.
_SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_POSTCODE_WORDS = {"zip", "zipcode", "postcode", "postal"}
_TIME_WORDS = {"t", "time", "year", "quarter", "month", "week", "day", "hour", "minute", "second", "age", "step"}
_TEXT_WORDS = {"text", "comment", "description", "review", "message", "note", "doc", "document", "summary"}
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# In scripts without spaces, each character counts as a word.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{UNSPACED}]|[^\\s{UNSPACED}]+")

# A column identifies rows if more than this share of its cells are distinct. Below it, the repeats carry information.
_NEARLY_ALL = 0.9
# With fewer rows than this, it means nothing that values are distinct or in order.
_FEWEST_IDS = 12
# Measurements that are whole numbers seldom stay distinct over this many rows.
_MANY_ROWS = 100
# A table shorter than this may well be sorted by a measurement, so order alone does not suggest an id there.
_ROWS_IN_ORDER = 20
# The length of a column's phrases is averaged over about this many cells.
_CELLS_TO_JUDGE = 2000


@dataclass
class ColumnTypes:
    """What was inferred or given about the columns of a table."""

    kinds: dict[str, str] = field(default_factory=dict)
    # The levels of each ordered category, lowest first.
    orders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The pairs of a latitude and a longitude.
    places: list[tuple[str, str]] = field(default_factory=list)
    # Sentences for the user. They are saved with a model and outlive its rows, so they quote no cell.
    notes: list[str] = field(default_factory=list)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    # The columns that count as categories because they mix a few whole numbers with a word, such as 1, 2 and "more".
    numbered_categories: set[str] = field(default_factory=set)
    # The columns whose types the user gave.
    given: set[str] = field(default_factory=set)
    # The notes on columns that are left out or in doubt, which a fit raises as warnings too.
    warnings: list[str] = field(default_factory=list)


def infer_types(table: Table, overrides: Mapping[Any, Any] | None = None, id_column: str | None = None) -> ColumnTypes:
    """Infer the kinds of a table's columns. An override is a kind, or an ordered category's levels, lowest first."""
    if overrides is not None and not isinstance(overrides, Mapping):
        raise ValueError(f"column_types must be a dict from column names to types; got {overrides!r}.")
    given = {table.find(name): kind for name, kind in (overrides or {}).items()}
    if id_column is not None:
        given[id_column] = "id"
    types = ColumnTypes(given=set(given))
    reader = Reader(table)
    settled = dict(table.columns)
    with table.locating():
        for name, column in table.columns.items():
            kind = None
            if name in given:
                kind = _given_kind(column, given[name], types)
            elif _is_constant(column):
                kind = "constant"
            if kind not in SET_ASIDE_KINDS:
                column = settled[name] = _settled(column, CELL_KINDS.get(kind or ""), reader)
                if column.spelling.kind not in ("text", "vector"):
                    _note_strays(column, reader, types)
            types.kinds[name] = kind or _kind_of(column, table.named, name in reader.numbered_categories, types)
    types.spellings, types.numbered_categories = reader.spellings, reader.numbered_categories
    if not set(types.kinds.values()) & set(USED_KINDS):
        # With nothing else to go by, a column that looks like an id must be meant as a predictor.
        for name, kind in types.kinds.items():
            if kind == "id" and name not in given:
                types.kinds[name] = "number" if types.spellings[name].kind == "number" else "category"
    table = replace(table, columns=settled)
    _pair_places(table, list(given), types)
    warnings = (_warning_about(table, name, kind) for name, kind in types.kinds.items() if name not in given)
    types.warnings = [warning for warning in warnings if warning]
    types.notes += types.warnings
    return types


def holds_classes(y: Data | Column) -> bool:
    """Tell whether a target holds classes: words, truth values, categoricals, or a few whole numbers that repeat."""
    if not isinstance(y, Column):
        if not hasattr(y, "name"):
            values = np.asarray(y)
            y = values.reshape(len(values), -1)
        y = next(iter(to_table(y).columns.values()))
    kind = y.spelling.kind or infer_kind(y).kind
    if kind != "number":
        return kind in ("text", "boolean")
    cells = y.distinct[1]
    if words := [cell.strip() for cell in cells if isinstance(cell, str)]:
        return all(map(str.isdigit, words))  # Digits that were kept as text name something, but $8,000 is an amount.
    # Beyond two classes, there must be three rows to a class on average.
    n_present = int((~y.missing).sum())
    most_classes = min(MOST_NUMBERED_CLASSES, max(2, n_present // 3))
    return len(cells) <= most_classes and all(cell % 1 == 0 for cell in cells)


def name_words(name: str) -> list[str]:
    """Split a name such as InvoiceNo or acct_no into its words, in lower case."""
    return [word.lower() for word in _NAME_WORD.findall(name)]


def names_an_id(name: str) -> bool:
    """Tell whether a column's name says outright that it is an id."""
    words = name_words(name)
    return bool(words) and (words[-1] in _ID_WORDS or words[0] in ("id", "unnamed"))


def _settled(column: Column, kind: Kind | None, reader: Reader) -> Column:
    """Decide the column's ``Spelling``: what its cells are read as, and with which decimal mark, date order and so on.

    An ambiguous cell is an error in a file or under a given kind. Otherwise it makes the column text.
    """
    try:
        return reader.settle(column, kind)
    except AmbiguousCell as error:
        if kind is not None or reader.table.source is not None:
            raise
        warn_caller(f"{error} Until then, the column is read as categories.")
        return reader.settle(column, "text")


def _is_constant(column: Column) -> bool:
    if column.missing.any() or not len(column.values):
        return bool(column.missing.all())
    return bool((column.values == column.values[0]).all())


def _given_kind(column: Column, kind: Any, types: ColumnTypes) -> str:
    """Check a type that the user gave, and record the levels of an ordered one."""
    if isinstance(kind, list | tuple):
        types.orders[column.name] = checked_levels(column, kind)
        return "ordered"
    kinds = USED_KINDS + SET_ASIDE_KINDS
    if kind not in kinds:
        raise ValueError(
            f"The type of column {column.name!r} must be a list of ordered levels or one of {', '.join(kinds)}; "
            f"got {kind!r}.{suggestion(str(kind), kinds)}"
        )
    if kind == "ordered":
        types.orders[column.name] = column.order or _numeric_levels(column)
    return str(kind)


def checked_levels(column: Column, levels: list[Any] | tuple[Any, ...]) -> tuple[str, ...]:
    """Return the labels of an ordered category's levels, if none repeats and the column holds no other."""
    order = tuple(map(label_of, levels))
    if len(set(order)) < len(order):
        raise ValueError(f"The levels given for column {column.name!r} repeat: {list(levels)}.")
    codes, labels = (column if column.written is None else column.as_written()).labels()
    for code, label in enumerate(labels):
        if label not in order and column.spelling.word(label) is not None:
            raise RowError("", (codes == code).argmax(), column.name, f" holds {label!r}, not one of {list(levels)}.")
    return order


def _numeric_levels(column: Column) -> tuple[str, ...]:
    column = column if column.written is None else column.as_written()
    if len(column.strays(np.isnan(column.numbers(strict=False)))):
        raise ValueError(f"Give the levels of column {column.name!r} in order, such as ['low', 'mid', 'high'].")
    numbers = column.spelling.numbers(column.texts).tolist()
    levels = [(number, text) for number, text in zip(numbers, column.texts, strict=True) if not np.isnan(number)]
    return tuple(text for _, text in sorted(levels))


def _note_strays(column: Column, reader: Reader, types: ColumnTypes) -> None:
    """Warn of words among numbers or dates. In a file, or among dates that the user declared, they are an error."""
    is_declared_date = column.spelling.kind == "date" and column.name in types.given
    values = reader.quantities(column, lenient=not is_declared_date)
    if len(rows := column.strays(np.isnan(values))):
        where = f"{len(rows)} cells, from row {rows[0]} on" if len(rows) > 1 else f"row {rows[0]}"
        types.notes.append(
            f"Column {column.name!r} holds no {column.spelling.kind} in {where}, which counts as missing."
        )


def _kind_of(column: Column, named: bool, has_codes: bool, types: ColumnTypes) -> str:
    kind = column.spelling.kind
    if column.order is not None:
        types.orders[column.name] = column.order
        return "ordered"
    if column.categorical or has_codes:
        distinct = len(column.distinct[1])
        all_differ = distinct == (~column.missing).sum()
        return "id" if all_differ and distinct >= _FEWEST_IDS else "category"
    if kind == "number":
        return _kind_of_numbers(column) if named else "number"
    if kind == "text":
        return _kind_of_words(column.tidied())
    return "number" if kind in ("time", "duration") else str(kind)


def _kind_of_numbers(column: Column) -> str:
    """Numbers are measurements unless their name, or the file, says that they label something."""
    values = _whole_numbers(column)
    if values is None:
        return "number"
    if (column.spelling.is_index and not _names_a_time(column.name)) or _SAVED_INDEX.fullmatch(column.name):
        return "id"
    if _POSTCODE_WORDS.intersection(name_words(column.name)) and not names_an_id(column.name):
        return "category"
    distinct = len(np.unique(values))
    # Long integers that a float cannot tell apart would be altered by being compared as numbers.
    are_merged = False
    if np.abs(values).max() >= EXACT_INTEGERS:
        codes, _ = column.distinct
        is_number = ~np.isnan(column.numbers(strict=False))
        distinct_as_written = len(np.unique(codes[is_number]))
        are_merged = distinct_as_written > distinct
        distinct = distinct_as_written
    if names_an_id(column.name) or _is_numbering(column.name, values, distinct) or are_merged:
        return "id" if distinct > _NEARLY_ALL * len(values) else "category"
    return "number"


def _is_numbering(name: str, values: FloatArray, distinct: int) -> bool:
    """Tell whether a name that only suggests an id is borne out by the values."""
    words = name_words(name)
    if _names_a_time(name) or distinct < _FEWEST_IDS:
        return False
    last = words[-1] if words else ""
    is_distinct = distinct > _NEARLY_ALL * len(values)
    is_counter = " ".join(words) in _COUNTER_NAMES and name.isascii()
    if is_counter or last in _NUMBERING_WORDS or "id" in words:
        if is_distinct:
            return _is_in_order(values) or _is_dense(values) or len(values) >= _MANY_ROWS
        # An invoice number repeats on each of the invoice's few lines, but it rises down the table.
        rows_per_value = len(values) / distinct
        return not is_counter and rows_per_value < 10 and _is_in_order(values)
    # In custid or invoiceno the ending is less sure still, since paid and kimono have it too.
    return last.endswith(("id", "no")) and is_distinct and _is_dense(values)


def _kind_of_words(column: Column) -> str:
    """Words are text if they are varied phrases, ids if nearly all differ, and otherwise categories."""
    present = np.flatnonzero(~column.missing)
    if not len(present):
        return "constant"
    distinct = len(column.distinct[1])
    nearly_all_differ = distinct > _NEARLY_ALL * len(present)
    if names_an_id(column.name):
        return "id" if nearly_all_differ else "category"
    sample = column.take(present[:: max(1, len(present) // _CELLS_TO_JUDGE)])
    mean_words = np.mean([len(_WORD.findall(text)) for text in sample.texts])
    is_varied = distinct > len(present) / 2
    has_text_name = any(word.rstrip("s") in _TEXT_WORDS for word in name_words(column.name))
    # The longer the phrases are, the fewer distinct ones it takes to call them text.
    if mean_words >= 6 or (mean_words >= 4 and distinct >= 4) or (mean_words >= 3 and (is_varied or distinct > 30)):
        return "text"
    if mean_words >= 1.5 and (has_text_name or (is_varied and distinct >= _FEWEST_IDS)):
        return "text"
    return "id" if nearly_all_differ and distinct >= _FEWEST_IDS else "category"


def _warning_about(table: Table, name: str, kind: str) -> str | None:
    """Return a sentence on a column that is left out, or that is used although it may be an id."""
    overrule = "--type" if table.source else "column_types"
    if kind == "id":
        return f"Column {name!r} is set aside: it looks like an id. {overrule} overrules that."
    if kind == "constant":
        return (
            f"Column {name!r} is set aside: it {'is empty' if table[name].missing.all() else 'holds a single value'}."
        )
    if kind != "number" or not table.named or table.rows < _FEWEST_IDS or len(table.columns) < 2 or _names_a_time(name):
        return None
    values = _whole_numbers(table[name])
    if values is None or len(values) < table.rows:
        return None
    is_in_order = _is_in_order(values)
    if is_in_order:
        looks_like_id = _is_dense(values) or table.rows >= _ROWS_IN_ORDER
    else:
        looks_like_id = _is_dense(values) and table.rows >= _MANY_ROWS
    if not looks_like_id or len(np.unique(values)) <= _NEARLY_ALL * table.rows:
        return None
    sign = "its distinct whole numbers are in the order of the rows" if is_in_order else "it numbers the rows"
    remedy = "leave it out with --id or --ignore" if table.source else "give it the type 'id' in column_types"
    return f"Column {name!r} is used as a measurement, but {sign}. If it is an id, {remedy}."


def _whole_numbers(column: Column) -> FloatArray | None:
    """Return the cells that are present, if there are some and all are whole numbers."""
    if column.spelling.kind != "number":
        return None
    values = column.numbers(strict=False)
    values = values[~np.isnan(values)]
    return values if len(values) and (values == np.round(values)).all() else None


def _is_in_order(values: FloatArray) -> bool:
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_dense(values: FloatArray) -> bool:
    """Tell whether the values fill over half of their range, as row numbers do even in a training fold."""
    return bool(values.max() - values.min() < 2 * len(values))


def _names_a_time(name: str) -> bool:
    return any(word.removesuffix("s") in _TIME_WORDS for word in name_words(name))


def _pair_places(table: Table, given: list[str], types: ColumnTypes) -> None:
    """Pair the coordinates that the user declared, in order, and then those whose names and ranges say so."""
    latitudes = [name for name in given if types.kinds[name] == "latitude"]
    longitudes = [name for name in given if types.kinds[name] == "longitude"]
    if len(latitudes) != len(longitudes):
        raise ValueError(f"Each latitude needs a longitude; got latitudes {latitudes} and longitudes {longitudes}.")
    types.places += zip(latitudes, longitudes, strict=True)

    def candidates(words: set[str], limit: float) -> dict[tuple[str, ...], str]:
        """Key each likely column by the rest of its name, so that pickup_lat goes with pickup_lon."""
        return {
            tuple(word for word in name_words(name) if word not in words): name
            for name, kind in types.kinds.items()
            if kind == "number" and name not in given and words.intersection(name_words(name))
            if not (np.abs(table[name].numbers(strict=False)) > limit).any()
        }

    likely_longitudes = candidates(LONGITUDE_WORDS, 360)
    for rest, latitude in candidates(LATITUDE_WORDS, 90).items():
        if rest in likely_longitudes:
            longitude = likely_longitudes[rest]
            types.kinds[latitude], types.kinds[longitude] = "latitude", "longitude"
            types.places.append((latitude, longitude))
