"""Numbers as people write them: either decimal mark, thousands groups, currencies, percentages and debits."""

import contextlib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nearkin._arrays import FloatArray

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿]|CHF|EUR|GBP|USD|kr\.?|zł|Kč)"
_GROUP_MARKS = {".": ", '’", ",": ". '’"}


def _pattern(decimal: str) -> re.Pattern[str]:
    group = _GROUP_MARKS[decimal]
    whole = rf"\d+|[1-9]\d?\d?(?:[{group}]\d{{3}})+|[1-9]\d?(?:,\d\d)+[{group[0]}]\d{{3}}"
    return re.compile(
        rf"(?P<before>[-+(]?(?:{_CURRENCY} *[-+(]?)?)"
        rf"(?P<digits>(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?)"
        rf"(?P<after>[-)]? ?(?:{_CURRENCY}|%)?\)?)"
    )


_NUMBERS = {mark: _pattern(mark) for mark in ".,"}
_BARE = {mark: str.maketrans(mark, ".", groups) for mark, groups in _GROUP_MARKS.items()}
_PLAIN_LINES = {
    mark: re.compile(
        rf"(?a)(?:[-+]?(?:[1-9]\d?\d?(?:[{groups[0]}]\d{{3}})++|\d*+)(?:[{mark}]\d*+)?(?:[eE][-+]?\d+)?\n)*+"
    )
    for mark, groups in _GROUP_MARKS.items()
}
_ACCOUNTING_ZERO = re.compile(rf"{_CURRENCY} *-|- *{_CURRENCY}")


def parse_number(text: str, decimal: str = ".") -> float:
    """The number, or NaN if the text is none with that decimal mark. 12% is 12, and (350.00) is -350."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("–", "-")
    if not (found := _NUMBERS[decimal].fullmatch(text)):
        if text.lstrip("+-").lower() in ("inf", "infinity"):
            return np.inf
        return 0.0 if _ACCOUNTING_ZERO.fullmatch(text) else np.nan
    before, digits, after = found.groups()
    signs = [sign for sign in before + after if sign in "+-()"] if before or after else []
    # A minus after bare digits is a school mark, such as 2-.
    if signs not in ([], ["+"], ["-"], ["(", ")"]) or (after == "-" and digits.isdigit()):
        return np.nan
    return float(digits.translate(_BARE[decimal])) * (-1 if signs and signs != ["+"] else 1)


def parse_numbers(texts: Sequence[str], decimal: str) -> FloatArray:
    """As ``parse_number``, but many times quicker where all the texts are digits and marks alone."""
    joined = "\n".join(texts)
    if _PLAIN_LINES[decimal].fullmatch(f"{joined}\n") and joined.count("\n") == len(texts) - 1:
        with contextlib.suppress(ValueError):
            return np.array(joined.translate(_BARE[decimal]).split("\n"), dtype=np.float64)
    return np.array([parse_number(text, decimal) for text in texts], dtype=np.float64)


def is_number(text: str) -> bool:
    """Whether the text is a number with either decimal mark."""
    return not (np.isnan(parse_number(text, ".")) and np.isnan(parse_number(text, ",")))
