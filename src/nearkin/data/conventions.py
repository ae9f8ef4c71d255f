"""The two things that a cell may leave open, and that the cells around it can prove: 1,234 and 01/02/2024."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nearkin.data.dates import parse_moment
from nearkin.data.numbers import parse_number

SAMPLE = 500


@dataclass(frozen=True)
class Convention:
    """Two ways to read the texts that match ``shape``. Those that match ``usual[choice]`` are written that way only."""

    name: str
    choices: Mapping[str, str]
    shape: re.Pattern[str]
    usual: Mapping[str, re.Pattern[str]]
    read: Callable[[str, str], object]
    doubt: str

    def proved(self, texts: Sequence[str]) -> str | None:
        """The choice under which more of the first telling texts can be read."""
        first, second = self.choices
        for start in range(0, len(texts), SAMPLE):
            telling = list(filter(self.shape.search, texts[start : start + SAMPLE]))
            if lead := sum((self.read(each, second) is None) - (self.read(each, first) is None) for each in telling):
                return first if lead > 0 else second
        return None

    def customary(self, text: str) -> str | None:
        """The choice that goes with a text's style, as the decimal point does with $8,000."""
        return next((choice for choice, usual in self.usual.items() if usual.match(text)), None)

    def shown(self, texts: Sequence[str]) -> str | None:
        return self.proved(texts) or self.customary(self.first_ambiguous(texts) or "")

    def first_ambiguous(self, texts: Sequence[str]) -> str | None:
        for text in filter(self.shape.search, texts):
            if len({self.read(text, choice) for choice in self.choices} - {None}) == 2:
                return text
        return None


DECIMAL = Convention(
    "decimal",
    {".": "a decimal point", ",": "a decimal comma"},
    re.compile("[.,]"),
    {".": re.compile(r"[-(]?(\$ *|[£¥₹]|€(?=\d+,))[-(]?\d")},
    lambda text, mark: None if math.isnan(number := parse_number(text, mark)) else number,
    "in which the mark could be a decimal one or could group thousands",
)
DATE_ORDER = Convention(
    "date_order",
    {"dmy": "the day first", "mdy": "the month first"},
    re.compile(r"^\d\d?[-/.] ?\d"),
    {"dmy": re.compile(r"\d\d?\.")},
    parse_moment,
    "which could have the day or the month first",
)
