"""Tell from a column's text whether it holds numbers, dates, times, truth values, vectors or words."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin.data.column import Column
from nearkin.data.conventions import DECIMAL, SAMPLE
from nearkin.data.dates import LAP, looks_like_date, parse_moment, parse_seconds
from nearkin.data.numbers import is_number
from nearkin.data.spelling import Kind, parse_vector

# A leading zero, or more digits than a number keeps.
CODE = re.compile(r"^(0[0-9]+|-?[0-9]{20,})$")
_DECORATED_NUMBER = re.compile(r"[(\[<>~]?\s?-?[0-9][0-9.,]*\s?[^0-9]{0,8}")
_FEW_CODES = 10
_KINDS_OF_DTYPES: dict[str, Kind] = {"b": "boolean", "M": "date"}


class Verdict(NamedTuple):
    """A kind. Where the column only just failed to be numbers or dates, ``culprit`` is a cell that made it fail."""

    kind: Kind
    culprit: str | None = None
    reason: str = ""
    # A few whole numbers and a word, such as 4, 6, 8 or rotary cylinders. Any sample of them may look numeric.
    has_codes: bool = False


def infer_kind(column: Column) -> Verdict:
    if column.values.ndim == 2 or column.categorical:
        return Verdict("text" if column.categorical else "vector")
    if not column.is_text:
        return Verdict(_KINDS_OF_DTYPES.get(column.values.dtype.kind, "number"))
    codes, is_missing = column.distinct[0][~column.missing], column.spelling.is_missing
    spread = [column.texts[code] for code in codes[:: max(1, len(codes) // SAMPLE)].tolist()]
    sample = [text for text in spread if not is_missing(text)] or [
        each for each in column.texts if not is_missing(each)
    ]
    if not sample:
        return Verdict("text")
    if all(text.lower() in ("true", "false") or is_missing(text) for text in column.texts):
        return Verdict("boolean")
    if all(map(parse_vector, sample)):
        odd = next((text for text in sample if text.count(",") != sample[0].count(",")), None)
        return Verdict("vector") if odd is None else Verdict("text", odd, "a list of another length than the first")
    if 2 * sum(map(bool, map(re.compile(r"\d").search, sample))) < len(sample):
        return Verdict("text")
    if 2 * sum(map(is_number, sample)) >= len(sample):
        return _among_numbers(column)
    return _among_times(sample) or _among_dates(sample)


def _among_numbers(column: Column) -> Verdict:
    texts, spelling = column.texts, column.spelling
    numbers = replace(spelling, decimal=spelling.decimal or DECIMAL.proved(texts)).numbers(texts)
    counts, unread = np.bincount(column.distinct[0][~column.missing]), np.flatnonzero(np.isnan(numbers)).tolist()
    gaps = {at for at in unread if spelling.is_missing(texts[at])}
    words = [at for at in unread if at not in gaps and not is_number(texts[at])]
    filled, values = counts.sum() - counts[list(gaps)].sum(), len(texts) - len(unread)
    is_whole = np.array_equal(numbers, np.round(numbers), equal_nan=True)
    if coded := [at for at, text in enumerate(texts) if CODE.match(text)] if is_whole else []:
        lengths = {len(text) for at, text in enumerate(texts) if at not in gaps}
        if len(lengths) == 1 or 20 * counts[coded].sum() >= filled or max(lengths) >= 20:
            return Verdict("text", texts[coded[0]], "a code")
    has_codes = bool(words and is_whole and values <= _FEW_CODES and filled - counts[words].sum() >= 5 * values)
    if not has_codes and _are_slips([texts[at] for at in words for _ in range(counts[at])], filled):
        return Verdict("number")
    return Verdict("text", texts[words[0]], "not a number", has_codes)


def _among_times(sample: Sequence[str]) -> Verdict | None:
    spans = {text: seconds for text in sample if not math.isnan(seconds := parse_seconds(text))}
    if not _are_slips([text for text in sample if text not in spans], len(sample)):
        return None
    has_laps, short = any(map(LAP.fullmatch, spans)), [text for text in spans if re.fullmatch(r"\d+:\d\d", text)]
    has_seconds = any(text.count(":") == 2 for text in spans)
    if doubtful := [text for text in short if has_laps or (has_seconds and 25 <= int(text[:-3]) < 60)]:
        return Verdict("text", doubtful[0], "which could be hours or minutes")
    is_clock = not has_laps and all(
        0 <= each < 86_400 and not re.search("day|^P", text) for text, each in spans.items()
    )
    return Verdict("time" if is_clock else "duration")


def _among_dates(sample: Sequence[str]) -> Verdict:
    undated = [text for text in sample if not looks_like_date(text)]
    unread = [text for text in undated if not parse_moment(text)]
    # A month that does not exist, such as 2012-13, shows the others to be seasons.
    if _are_slips(undated, len(sample)) or (
        not any(re.search(r"\d", text) for text in unread) and _are_slips(unread, len(sample))
    ):
        return Verdict("date")
    if 2 * len(unread) < len(sample) or all(looks_like_date(text[:10]) and len(text) < 40 for text in unread):
        return Verdict("text", unread[0], "not a date")
    decorated = [text for text in sample if _DECORATED_NUMBER.fullmatch(text)]
    if len(decorated) >= 0.9 * len(sample) and len(set(decorated)) > _FEW_CODES:
        return Verdict("text", next(text for text in sample if not is_number(text)), "not a bare number")
    return Verdict("text")


def _are_slips(others: Sequence[str], total: int) -> bool:
    """Whether the cells that do not fit are strays: under a tenth of all, or a minority that repeats one word."""
    return 10 * len(others) <= total or (len(set(others)) == 1 and 2 * len(others) <= total)
