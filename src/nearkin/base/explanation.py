"""What ``explain`` returns: the examples, units or terms behind each prediction."""

import copy
import html
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._arrays import AnyArray

if TYPE_CHECKING:
    import pandas as pd

SHOWN_QUERIES = 5
SHOWN_ROWS = 12
_SHOWN_CHARACTERS = 40


class Explanation:
    """The evidence behind predictions: a row per query and neighbour or, for an eager model, per unit or term.

    It prints as a table, renders in a notebook, and gives all its rows through ``to_frame``.

    Attributes
    ----------
    predictions : ndarray of shape (queries,) or (queries, outputs)
        What ``predict`` gives for the same queries.

    Examples
    --------
    >>> from nearkin import KNeighborsRegressor
    >>> model = KNeighborsRegressor(2, weights="distance").fit([[0], [4], [9]], [10, 30, 90])
    >>> model.explain([[1]])
    Query 0: prediction 15
      id  distance  target  weight
       0         1      10    0.75
       1         3      30    0.25
    """

    __module__ = "nearkin"

    # The queries to print, in order, under their titles. By default, the first few under their predictions.
    _titles: dict[int, str] | None = None

    def __init__(
        self, columns: Mapping[str, Any], predictions: Any, *, shown: Sequence[str] | None = None, note: str = ""
    ) -> None:
        # "query" ascends. Only the shown columns are printed, followed by the note.
        self._columns = {name: np.asarray(values) for name, values in columns.items()}
        self._shown = [name for name in shown or columns if name != "query"]
        self._note = note
        self.predictions = np.asarray(predictions)

    def to_frame(self) -> "pd.DataFrame":
        """All rows as a pandas frame. For a lazy model: ``query``, ``id``, ``distance``, ``target`` and ``weight``."""
        import pandas as pd

        return pd.DataFrame(self._columns)

    def _with_targets(self, convert: Callable[[AnyArray], AnyArray]) -> "Explanation":
        """With its predictions and its columns of targets in another form."""
        twin = copy.copy(self)
        names = filter(re.compile(r"(target|adjusted)(_\d+)?").fullmatch, self._columns)
        twin._columns = self._columns | {name: convert(self._columns[name]) for name in names}
        twin.predictions = convert(self.predictions)
        return twin

    def _featuring(self, queries: AnyArray, title: Callable[[int], str], noun: str) -> "Explanation":
        """Print the first of these queries, in place of the first of all."""
        self._titles = {query: title(query) for query in queries[:SHOWN_QUERIES].tolist()}
        more = len(queries) - SHOWN_QUERIES
        rest = f"... and {more:,} more {noun}: see to_frame()." * (more > 0)
        self._note = rest if len(queries) else f"No {noun}."
        return self

    def __repr__(self) -> str:
        sections = []
        for title, rows, rest in self._sections():
            table = [[cell_text(name) for name in self._shown], *rows]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            aligns = [str.rjust if self._is_number(name) else str.ljust for name in self._shown]
            lines = [
                "".join("  " + align(cell, width) for cell, width, align in zip(row, widths, aligns, strict=True))
                for row in (table if rows else [])
            ]
            sections.append("\n".join([title, *map(str.rstrip, lines), *([f"  {rest}"] if rest else [])]))
        return "\n\n".join([*sections, *self._endnotes()])

    def _repr_html_(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

        parts = []
        for title, rows, rest in self._sections():
            parts.append(f"<p><strong>{html.escape(title)}</strong></p>")
            if rows:
                head, body = cells("th", [cell_text(name) for name in self._shown]), (cells("td", row) for row in rows)
                parts.append(f'<table class="dataframe"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>')
            parts.extend([f"<p>{html.escape(rest)}</p>"] if rest else [])
        parts.extend(f"<p>{html.escape(note)}</p>" for note in self._endnotes())
        # The classes keep a notebook from reading text between dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{"".join(parts)}</div>'

    def _is_number(self, name: str) -> bool:
        return self._columns[name].dtype.kind in "iuf"

    def _sections(self) -> list[tuple[str, list[list[str]], str]]:
        """A title, rows of text and a closing line for each of the first queries."""
        sections = []
        for query, title in self._titled().items():
            entries = np.flatnonzero(self._columns["query"] == query)
            shown = self._weightiest(entries)
            rows = [[cell_text(self._columns[name][entry]) for name in self._shown] for entry in shown]
            rest = f"... and {len(entries) - len(shown):,} more" if len(entries) > len(shown) else ""
            sections.append((title, rows, rest if rows else "No stored row is in reach."))
        return sections

    def _titled(self) -> dict[int, str]:
        if self._titles is not None:
            return self._titles
        said = (", ".join(map(cell_text, np.atleast_1d(each))) for each in self.predictions[:SHOWN_QUERIES])
        return {query: f"Query {query}: prediction {words}" for query, words in enumerate(said)}

    def _weightiest(self, entries: AnyArray) -> AnyArray:
        measure = self._columns.get("contribution", self._columns.get("weight"))
        if measure is None:
            return entries[:SHOWN_ROWS]
        return entries[np.sort(np.argsort(-np.abs(measure[entries]), kind="stable")[:SHOWN_ROWS])]

    def _endnotes(self) -> list[str]:
        more = len(self.predictions) - SHOWN_QUERIES if self._titles is None else 0
        return [note for note in (self._note, f"... and {more:,} more queries: see to_frame()." * (more > 0)) if note]


def target_columns(targets: AnyArray, name: str = "target") -> dict[str, AnyArray]:
    """``target``, or ``target_0``, ``target_1``... for several outputs."""
    if targets.ndim == 1 or targets.shape[1] == 1:
        return {name: targets.reshape(-1)}
    return {f"{name}_{output}": values for output, values in enumerate(targets.T)}


def cell_text(value: Any) -> str:
    """Short text in which control characters are spelled out, so that none reaches a terminal."""
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value)[: _SHOWN_CHARACTERS + 1])
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
