"""What ``explain`` returns: the examples, units or terms behind each prediction, as a frame, as text and as HTML."""

import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray
from nearkin._atomic import replacing
from nearkin._errors import warn_caller

if TYPE_CHECKING:
    import pandas as pd

    from nearkin.pages.answer import PageOptions, Sheet

SHOWN_QUERIES = 5
SHOWN_ROWS = 12
_SHOWN_CHARACTERS = 40
_QUERIES_ON_A_PAGE = 100
_TARGET_HEADING = re.compile(r"(target|adjusted)(_\d+)?")


class Section(NamedTuple):
    """What is printed for one query: a title, a table of cells that are already text, and closing remarks."""

    title: str
    headings: list[str]
    is_numeric: list[bool]
    rows: list[list[str]]
    remarks: list[str]

    def to_text(self) -> str:
        lines = [self.title]
        if self.rows:
            table = [self.headings, *self.rows]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            for row in table:
                cells = zip(row, widths, self.is_numeric, strict=True)
                padded = [cell.rjust(width) if is_number else cell.ljust(width) for cell, width, is_number in cells]
                lines.append(("  " + "  ".join(padded)).rstrip())
        lines += [f"  {remark}" for remark in self.remarks]
        return "\n".join(lines)


class Explanation:
    """The evidence behind predictions: a row per query and neighbour or, for an eager model, per unit or term.

    It prints as a table, gives all its rows through ``to_frame``, and becomes a page in a notebook or by ``to_html``.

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

    # A pickle holds the attributes that `__init__` sets, under these names. Most older ones have no titles.
    _titles: Mapping[int, str] | None = None

    def __init__(
        self,
        columns: Mapping[str, Any],
        predictions: Any,
        *,
        shown: Sequence[str] | None = None,
        titles: Mapping[int, str] | None = None,
        note: str = "",
    ) -> None:
        # The column "query" must ascend. Only the `shown` columns are printed, and the `note` follows them. `titles`
        # says which queries to print, in order, and what to call them. By default they are the first few.
        self._columns = {name: np.asarray(values) for name, values in columns.items()}
        self._shown = [name for name in shown or columns if name != "query"]
        self._titles = titles
        self._note = note
        self.predictions = np.asarray(predictions)

    def to_frame(self) -> "pd.DataFrame":
        """All rows as a pandas frame. For a lazy model: ``query``, ``id``, ``distance``, ``target`` and ``weight``."""
        import pandas as pd

        return pd.DataFrame(self._columns)

    def to_text(self, *, first_query: int = 0, full_view: str = "to_frame()") -> str:
        """The printed form, which shows the first five queries and the twelve weightiest rows of each.

        Parameters
        ----------
        first_query : int, default=0
            The number to give the first query, if the queries are part of a longer table.
        full_view : str, default="to_frame()"
            Where the text sends a reader for the rows and columns that it leaves out.
        """
        sections = [section.to_text() for section in self._sections(first_query)]
        return "\n\n".join(sections + self._endnotes(full_view))

    def __repr__(self) -> str:
        return self.to_text()

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        target: str | Sequence[str] | None = None,
        names: Sequence[object] | None = None,
        level: float = 0.9,
        of: Any = None,
        show_ids: bool = True,
    ) -> None:
        """Write one self-contained web page that shows the answer and what it rests on, and prints on A4.

        Several queries get a chooser. The page holds the first 100 of them, and a warning says if there are more.

        Parameters
        ----------
        path : str or path-like
            An existing file is replaced whole or not at all.
        target : str or list of str, optional
            What to call the target, or each of several. A table model knows the name that ``y`` had.
        names : sequence, optional
            What to call each query. By default, its position or its label in the index of the queries' frame.
        level : float, default=0.9
            The level of a table model's interval or prediction set.
        of : label, optional
            The class whose probability a table model's effects and what-if controls are about. By default it is the
            class of ``with_threshold``, or the second of two classes, or else the predicted class.
        show_ids : bool, default=True
            Whether to name the comparables. Otherwise they are only numbered.
        """
        from nearkin.pages.html import whole_page

        if names is not None and len(names) != len(self.predictions):
            raise ValueError(f"names must have one for each of the {len(self.predictions)} queries; got {len(names)}.")
        content = self._page(_QUERIES_ON_A_PAGE, target, names, level, of, show_ids)
        with replacing(path) as draft:
            draft.write_text(whole_page("answer.html", **content), encoding="utf-8", errors="replace")
        if self._titles is None and len(self.predictions) > _QUERIES_ON_A_PAGE:
            count = len(self.predictions)
            warn_caller(f"The page holds only the first {_QUERIES_ON_A_PAGE} of {count:,} queries.", UserWarning)

    def _repr_html_(self) -> str:
        from nearkin.pages.html import notebook_fragment

        return notebook_fragment("answer.html", **self._page(SHOWN_QUERIES, None, None, 0.9, None, True))

    def _page(
        self, most: int, target: Any, names: Sequence[object] | None, level: float, of: Any, show_ids: bool
    ) -> dict[str, Any]:
        """The values that the page's template needs, for at most so many queries."""
        # The page needs pandas, which a model on plain numbers should not have to load.
        from nearkin.pages.answer import PageOptions

        count = len(self.predictions)
        queries = list(range(min(count, most)) if self._titles is None else self._titles)
        called = [self._query_name(query) if names is None else str(list(names)[query]) for query in queries]
        notes = [self._note] if self._note else []
        if self._titles is None and count > most:
            notes.append(f"These are the first {most} of {count:,} queries.")
        sheets = self._sheets(queries, PageOptions(target, called, level, of, show_ids))
        return {"sheets": sheets, "notes": notes}

    def _query_name(self, query: int) -> str:
        return f"Query {query}"

    def _sheets(self, queries: list[int], options: "PageOptions") -> list["Sheet"]:
        from nearkin.pages.answer import plain_sheet

        frame, sheets = self.to_frame(), []
        for query, name in zip(queries, options.names, strict=True):
            # An explanation with titles of its own, such as of odd rows, is not about a prediction.
            section = self._section(query, "" if self._titles is None else self._titles[query])
            answer = self.predictions[query] if self._titles is None else None
            sheets.append(plain_sheet(section, frame[frame["query"] == query], name, answer, options))
        return sheets

    def _with_targets(self, convert: Callable[[AnyArray], AnyArray]) -> Self:
        """A copy whose predictions and columns of targets are in another form, such as dates."""
        twin = copy.copy(self)
        converted = {name: convert(values) for name, values in self._columns.items() if _TARGET_HEADING.fullmatch(name)}
        twin._columns = self._columns | converted
        twin.predictions = convert(self.predictions)
        return twin

    def _sections(self, first_query: int) -> list[Section]:
        titles = self._titles
        if titles is None:
            titles = {query: self._title(query, first_query) for query in self._first_queries()}
        return [self._section(query, title) for query, title in titles.items()]

    def _section(self, query: int, title: str) -> Section:
        entries = np.flatnonzero(self._columns["query"] == query)
        shown = self._weightiest(entries)
        rows = [[cell_text(self._columns[name][entry]) for name in self._shown] for entry in shown]
        remarks = []
        if not rows:
            remarks.append("No stored row is in reach.")
        elif len(entries) > len(shown):
            remarks.append(f"... and {len(entries) - len(shown):,} more")
        is_numeric = [self._columns[name].dtype.kind in "iuf" for name in self._shown]
        return Section(title, [cell_text(name) for name in self._shown], is_numeric, rows, remarks)

    def _first_queries(self) -> range:
        return range(min(len(self.predictions), SHOWN_QUERIES))

    def _title(self, query: int, first_query: int) -> str:
        outputs = ", ".join(map(cell_text, np.atleast_1d(self.predictions[query])))
        return f"Query {first_query + query}: prediction {outputs}"

    def _weightiest(self, entries: AnyArray) -> AnyArray:
        """Those of one query's entries that are printed, in their own order."""
        measure = self._columns.get("contribution", self._columns.get("weight"))
        if measure is None:
            return entries[:SHOWN_ROWS]
        largest = np.argsort(-np.abs(measure[entries]), kind="stable")[:SHOWN_ROWS]
        return entries[np.sort(largest)]

    def _endnotes(self, full_view: str) -> list[str]:
        notes = [self._note] if self._note else []
        unprinted = len(self.predictions) - SHOWN_QUERIES
        if self._titles is None and unprinted > 0:
            notes.append(f"... and {unprinted:,} more queries: see {full_view}.")
        return notes


def target_columns(targets: AnyArray, name: str = "target") -> dict[str, AnyArray]:
    """The column ``target`` or, for several outputs, ``target_0``, ``target_1`` and so on."""
    if targets.ndim == 1 or targets.shape[1] == 1:
        return {name: targets.reshape(-1)}
    return {f"{name}_{output}": values for output, values in enumerate(targets.T)}


def cell_text(value: Any) -> str:
    """A value as short text. Control characters are spelled out, so that none reaches a terminal."""
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    start = str(value)[: _SHOWN_CHARACTERS + 1]
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in start)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
