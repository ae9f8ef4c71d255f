"""What all of nearkin's pages share: the templates, the escaping of users' text, and the wording of numbers.

Python hands plain text to the templates in ``templates/``, and they escape all of it. No other code writes markup.
"""

import base64
import datetime
import functools
import hashlib
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import nearkin
from nearkin._errors import printable

if TYPE_CHECKING:
    import jinja2

_LONGEST_CELL = 160


class Formatted(str):
    """A number that is already written as text. A table still aligns it as a number."""


@dataclass(frozen=True)
class Grid:
    """A table for a page. The row at ``marked`` is emphasised."""

    headings: Sequence[object]
    rows: Sequence[Sequence[object]]
    marked: int | None = None

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], numbers.Real | Formatted) for row in self.rows)


def cell(value: object, width: int = _LONGEST_CELL) -> str:
    """A cell of a user's table as one short line of text."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if isinstance(value, np.ndarray):
        return f"{value.size:,} numbers"
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:z.5g}"
    if isinstance(value, datetime.datetime | np.datetime64):
        return str(pd.Timestamp(value).round("s")).removesuffix(" 00:00:00")
    text = " ".join(printable(str(value)).split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def rounded(value: float) -> Formatted:
    """A measured quantity, to about three digits."""
    if math.isnan(value):
        return Formatted("–")
    if math.isinf(value):
        return Formatted("unbounded")
    return Formatted(f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}")


def percent(share: float, decimals: int = 1) -> Formatted:
    return Formatted("–" if math.isnan(share) else f"{share:z.{decimals}%}")


def as_level(level: float) -> Formatted:
    """A level of confidence with all its digits, since 99.9% must not be rounded to 100%."""
    return Formatted(f"{100 * level:g}%")


def in_quotes(names: Iterable[object]) -> str:
    """Names as a sentence lists them: “a”, “b” and “c”."""
    *others, last = [f"“{cell(name)}”" for name in names]
    return f"{', '.join(others)} and {last}" if others else last


def whole_page(template: str, **values: object) -> str:
    """A document that needs nothing else. Its security policy lets it fetch nothing, and run only our own script."""
    return _templates().get_template(template).render(is_whole=True, **values)


def notebook_fragment(template: str, **values: object) -> str:
    """The same page as a part of a notebook, whose other output its style does not touch."""
    return _templates().get_template(template).render(is_whole=False, **values)


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("nearkin.pages", "templates")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A subclass of str is markup or a formatted number, and has no control characters left to spell out.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["cell"] = cell
    script = loader.get_source(environment, "answer.js")[0]
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(version=nearkin.__version__, script=script, script_hash=script_hash)
    return environment
