"""Case-based reasoning on a table: retrieve, reuse, revise, retain."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, IntArray, State
from nearkin.base.explanation import Explanation
from nearkin.base.validation import check_choice, check_count, check_positive
from nearkin.cases.retrieval import ByColumn, Cases, cases_from
from nearkin.cases.reuse import Rule, propose
from nearkin.cases.similarity import read_measure
from nearkin.data.conditions import Where
from nearkin.data.table import LIBRARIES, library_of, native_table, read_column, to_table
from nearkin.search.threads import Lock
from nearkin.storage.pickling import HasState

# Readers need no lock: a change builds a new set of cases and swaps it in.
_changing = Lock()


class CaseBase(HasState):
    """A table of solved cases that answers partial queries, and learns by storing more.

    A case's similarity to a query is the weighted mean of its attributes' similarities, over the attributes that the
    query gives. Each runs from 0 to 1, and a missing cell scores 0.

    Parameters
    ----------
    table : pandas, polars or Arrow table, dict of columns, or list of dicts
        A row per case. It is copied. Results are tables of the same library, or pandas frames.
    id_column : str, optional
        The column that names the cases. By default they are numbered from 0.
    weights : dict, optional
        Non-negative weights by column; the others weigh 1.
    similarities : dict, optional
        By column, one of:

        - ``"linear"``: 1 - abs(difference) / range; the default for numbers, dates and ordered categories.
        - ``"at_least"``, ``"at_most"``: 1 where the value asked for is met, and linear beyond it.
        - ``("linear", scale)`` and the like, to reach 0 at another difference than the range (in days, for dates).
        - ``"equal"``: 1 or 0; the default for categories.
        - ``"text"``: the cosine of the two sets of words; the default for free text.
        - ``{(asked, held): similarity}`` or ``{asked: {held: similarity}}``: a table, symmetric unless both
          directions are given.
        - ``("taxonomy", {parent: [child, {child: [...]}]})``: by the depth of the closest common ancestor.
        - a function ``(asked, held) -> similarity``.
    column_types : dict, optional
        Overrides of the inferred column types, as for :class:`TableClassifier`.

    Examples
    --------
    >>> from nearkin import CaseBase
    >>> flats = CaseBase({"area": [40, 50, 60, 80], "lift": ["no", "yes", "no", "yes"], "rent": [600, 700, 800, 1000]})
    >>> flats.retrieve({"area": 70, "lift": "yes"}, k=2)
       id  similarity  area lift  rent
    0   3       0.875    80  yes  1000
    1   1       0.750    50  yes   700
    >>> round(flats.reuse({"area": 95}, "rent", k=2))
    1150
    >>> flats.retain({"area": 95, "lift": "yes", "rent": 1200})
    4
    """

    __module__ = "nearkin"

    def __init__(
        self,
        table: Data,
        *,
        id_column: Hashable = None,
        weights: Mapping[Any, float] | None = None,
        similarities: ByColumn | None = None,
        column_types: ByColumn | None = None,
    ) -> None:
        read = to_table(table)
        if not read.columns:
            raise ValueError("A case base needs a table with at least one column.")
        self._library = library_of(table)
        measures = {read.find(name): read_measure(name, given) for name, given in _items("similarities", similarities)}
        checked_weights = {
            read.find(name): check_positive(f"The weight of {name!r}", weight, allow_zero=True)
            for name, weight in _items("weights", weights)
        }
        id_name = None if id_column is None else read.find(id_column)
        self._cases = cases_from(read, id_name, column_types, measures, checked_weights)

    @property
    def ids_(self) -> AnyArray:
        """The cases' ids, in the order they were stored."""
        return self._cases.ids.copy()

    @property
    def attribute_weights_(self) -> dict[str, float]:
        """Each column's weight."""
        return {name: attribute.weight for name, attribute in self._cases.attributes.items()}

    @property
    def similarities_(self) -> dict[str, Any]:
        """Each column's similarity, given or inferred, with the scale of the graded ones."""
        return {
            name: (each.measure.kind, each.scale) if each.is_graded and each.scale else each.measure.as_argument()
            for name, each in self._cases.attributes.items()
        }

    def retrieve(self, query: ByColumn, k: int = 5, where: Where = None) -> Any:
        """The cases most similar to a query, best first.

        Parameters
        ----------
        query : dict
            Values for any of the columns. None and NaN count as not given.
        k : int
            The most cases to return.
        where : dict or callable, optional
            Conditions that a case must meet. By column: a value, a list of values, a ``(low, high)`` range with None
            for an open end, or a function of the cell. Or one function that takes a case as a dict.

        Returns
        -------
        table
            ``id``, ``similarity``, then the cases' columns. One whose name is taken gets the prefix ``case_``.
        """
        cases = self._cases
        asked = cases.usable_query(_record("query", query))
        matches = cases.most_similar(asked, check_count("k", k), cases.rows_where(where))
        first = {"id": cases.ids[matches.rows], "similarity": matches.similarity}
        return native_table(_with_cells(first, cases, cases.attributes, matches.rows), self._library)

    def breakdown(self, query: ByColumn, k: int = 5, where: Where = None) -> Any:
        """Why the cases that :meth:`retrieve` returns score as they do.

        Parameters
        ----------
        query, k, where
            As for :meth:`retrieve`.

        Returns
        -------
        table
            A row per case and compared attribute: ``id``, ``attribute``, ``asked``, ``value``, ``similarity``,
            ``weight`` and ``contribution``. A case's contributions sum to its similarity.
        """
        cases = self._cases
        asked = cases.usable_query(_record("query", query))
        matches = cases.most_similar(asked, check_count("k", k), cases.rows_where(where))
        count = len(matches.rows)
        similarities = np.column_stack(list(matches.by_attribute.values())).ravel()
        weights = np.tile(list(matches.weights.values()), count)
        held = [case[name] for case in map(cases.case, matches.rows) for name in asked]
        columns = {
            "id": np.repeat(cases.ids[matches.rows], len(asked)),
            "attribute": np.tile(np.array(list(asked), dtype=object), count),
            "asked": np.tile(_as_one_column(list(asked.values())), count),
            "value": _as_one_column(held),
            "similarity": similarities,
            "weight": weights,
            "contribution": weights * similarities,
        }
        return native_table(columns, self._library)

    def reuse(
        self, query: ByColumn, target: Hashable, k: int = 5, where: Where = None, *, adapt: bool | Rule = True
    ) -> Any:
        """A solution for the query, made from those of the ``k`` most similar cases that have one.

        Cases weigh 1 / (1 - similarity). Numbers are adapted and then averaged; other solutions are put to a vote.

        Parameters
        ----------
        query, k, where
            As for :meth:`retrieve`. A value for ``target`` in the query is left out.
        target : str
            The column that holds the solutions.
        adapt : bool or callable
            True moves each numeric solution by its case's differences from the query, at the rates found among the
            cases around the query. A function ``(query, case) -> solution`` takes the place of that rule.

        Returns
        -------
        float or label
        """
        return propose(self._cases, _record("query", query), target, check_count("k", k), where, adapt).answer

    def explain(
        self, query: ByColumn, target: Hashable, k: int = 5, where: Where = None, *, adapt: bool | Rule = True
    ) -> Explanation:
        """The cases behind the answer of :meth:`reuse`.

        Parameters
        ----------
        query, target, k, where, adapt
            As for :meth:`reuse`.

        Returns
        -------
        Explanation
            ``target`` is each case's adapted solution, and ``distance`` is 1 - similarity. The cases' own solutions
            and compared attributes follow.
        """
        cases = self._cases
        proposal = propose(cases, _record("query", query), target, check_count("k", k), where, adapt)
        rows = proposal.matches.rows
        first = {
            "query": np.zeros(len(rows), np.intp),
            "id": cases.ids[rows],
            "distance": 1 - proposal.matches.similarity,
            "target": proposal.adapted,
            "weight": proposal.weights,
        }
        names = [cases[target].name, *proposal.matches.by_attribute]
        return Explanation(_with_cells(first, cases, names, rows, "contribution"), np.array([proposal.answer]))

    def revise(self, id: Hashable, changes: ByColumn) -> "CaseBase":
        """Correct some cells of a stored case. A refused change leaves all as it was.

        Parameters
        ----------
        id : int or str
            The case.
        changes : dict
            New values by column. None empties a cell.
        """
        with _changing:
            self._cases = self._cases.with_changes(self._cases.row_of(id), _record("changes", changes))
        return self

    def retain(self, case: ByColumn) -> Any:
        """Store a new case, and return its id.

        Parameters
        ----------
        case : dict
            Values by column. Columns that it does not give are missing.
        """
        with _changing:
            self._cases = self._cases.with_case(_record("case", case))
            return self._cases.ids[-1:].tolist()[0]

    def remove(self, ids: Hashable | Iterable[Hashable]) -> "CaseBase":
        """Forget cases. Numbered ids are never used again.

        Parameters
        ----------
        ids : int, str or list of them
        """
        with _changing:
            cases = self._cases
            listed = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
            rows = [cases.row_of(each) for each in listed]
            self._cases = cases.take(np.delete(np.arange(len(cases.ids)), rows))
        return self

    def to_frame(self) -> Any:
        """All the cases, as a table with the columns that the case base was made from."""
        columns = self._cases.table.columns
        return native_table({name: column.shown() for name, column in columns.items()}, self._library)

    def __len__(self) -> int:
        return len(self._cases.ids)

    def __repr__(self) -> str:
        return f"<CaseBase of {len(self):,} cases with {len(self._cases.attributes)} attributes>"

    def _export(self) -> dict[str, Any]:
        return {**self._cases.export(), "library": self._library}

    def _restore(self, state: State) -> None:
        self._library = check_choice("library", state["library"], LIBRARIES)
        self._cases = Cases.restore(state)


def _items(name: str, given: object) -> Iterable[tuple[Any, Any]]:
    return () if given is None else _record(name, given).items()


def _record(name: str, given: object) -> dict[Any, Any]:
    if not isinstance(given, Mapping | pd.Series):
        raise TypeError(f"{name} must be a dict by column name; got a {type(given).__name__}.")
    for column, value in given.items():
        if name != "similarities" and pd.api.types.is_list_like(value):
            raise ValueError(f"{name} must give one value for {column!r}; got {value!r}.")
    return dict(given.items())


def _as_one_column(cells: list[Any]) -> AnyArray:
    """Cells of several columns as one. Reading them as a column would take True and 1 for the same value."""
    has_truths = any(isinstance(cell, bool | np.bool_) for cell in cells)
    return np.fromiter(cells, dtype=object) if has_truths else read_column("cells", cells).values


def _with_cells(
    first: dict[str, AnyArray], cases: Cases, names: Iterable[str], rows: IntArray, *reserved: str
) -> dict[str, AnyArray]:
    """The ``first`` columns of a result, followed by some cases' cells. A name that is taken gets a prefix."""
    columns = dict(first)
    for name in names:
        if name == "id" and cases.id_column == "id":
            continue
        heading = name
        while heading in (*columns, *reserved) or (heading != name and heading in cases.attributes):
            heading = f"case_{heading}"
        columns[heading] = cases[name].column.take(rows).shown()
    return columns
