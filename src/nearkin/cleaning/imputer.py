"""``TableImputer``, which decides which cells to fill, and shows the donors behind each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, IntArray, State
from nearkin._errors import warn_caller
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import saved_array
from nearkin.base.validation import check_count, check_jobs
from nearkin.cleaning.donors import DonorRule
from nearkin.cleaning.filled_copy import NewCells, column_names, filled_copy, frame_or_array
from nearkin.cleaning.imputation import Category, Estimates, Imputation
from nearkin.cleaning.rows import StoredRows, featured_rows, personal_detail
from nearkin.data.inference import CELL_KINDS
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table, find_column, to_table
from nearkin.linear.covariance import Covariance
from nearkin.storage.pickling import HasState
from nearkin.tabular.validation import TableReading

_FEWEST_LONE_VALUES = 3


class _Gaps(NamedTuple):
    """A table under the fitted names, its clean cells, and the rows to fill in each column that has any."""

    given: Table
    clean: Table
    rows: dict[str, IntArray]


class TableImputer(TableReading, OneToOneFeatureMixin, TransformerMixin, HasState, BaseEstimator):
    """Fill the missing cells of a raw table from the rows most like each, and name those donors.

    A fill is a linear guess from the row's other cells, corrected by donors: the nearest rows that have the column,
    under a distance learned for that column. It lies within the column's range, or is one of its values.

    Ids, names, email addresses, phone numbers and street addresses are never filled, nor is text that seldom repeats.
    Their gaps stay, with a warning. To have such a column filled, give it the type ``"category"``.

    Parameters
    ----------
    n_neighbors : "auto" or int, default="auto"
        The number of donors. ``"auto"`` chooses it for each column, by filling cells that are known.
    id_column, column_types, n_jobs
        As for `TableClassifier`. The id column and those given as ``"id"`` or ``"ignore"`` are not filled.

    Examples
    --------
    >>> import pandas as pd
    >>> from nearkin import TableImputer
    >>> table = pd.DataFrame({"kind": ["cat"] * 3 + ["cow", None, "cow"], "kg": [4, 5, 3, 600, 650, 700]})
    >>> TableImputer().fit_transform(table)["kind"].tolist()
    ['cat', 'cat', 'cat', 'cow', 'cow', 'cow']
    """

    __module__ = "nearkin"

    def __init__(
        self,
        n_neighbors: int | str = "auto",
        *,
        id_column: Any = None,
        column_types: Mapping[Any, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.id_column = id_column
        self.column_types = column_types
        self.n_jobs = n_jobs

    def __sklearn_is_fitted__(self) -> bool:
        return "_imputation" in vars(self)

    def fit(self, X: Data, y: Data | None = None) -> Self:
        """Store the rows as donors. They may have gaps of their own.

        Parameters
        ----------
        X : table
        y : ignored
        """
        k = None if self.n_neighbors == "auto" else check_count("n_neighbors, unless 'auto',", self.n_neighbors)
        check_jobs(self.n_jobs)
        # A constant column is filled like any other, and an id gets its warning only if it has gaps.
        table, types, schema = self._read(X, warn=False)
        declared_ids = [name for name in types.given if schema.kinds[name] == "id" and name != schema.id_column]
        schema = replace(
            schema,
            kinds=schema.kinds | dict.fromkeys(declared_ids, "ignore"),
            kept=[name for name in schema.kept if name not in declared_ids],
            notes=[note for note in schema.notes if note not in types.warnings],
        )
        rows = StoredRows.of(schema, table)
        imputation = Imputation(rows.cells, schema.kinds, k, self.n_jobs)
        level_cells = {}
        for name, variable in imputation.variables.items():
            if isinstance(variable, Category):
                column = table[name] if table[name].written is None else table[name].as_written()
                level_cells[name] = column.values[variable.first_rows]
        self._settle(rows, imputation, level_cells)
        return self

    def transform(self, X: Data) -> Any:
        """A copy of the table with its gaps filled. Its other cells, its types and its index stay as they are.

        A column of integers gets integers. A column that had no value in ``fit`` stays empty, with a warning.

        Parameters
        ----------
        X : table

        Returns
        -------
        table
            A pandas, polars or Arrow table or an array, as given. Dicts and records give a pandas frame.
        """
        if isinstance(X, Table) and X.source is not None:
            # A table from a file comes back as all the file's rows, including those that were set aside.
            new_cells = self._new_cells(X, X.source.cells.columns)
            return filled_copy(X.source.cells, [new.among(X.positions) for new in new_cells])
        given = frame_or_array(X)
        table = to_table(given)
        if not (table.named and self._schema().named):
            return filled_copy(given, self._new_cells(table, list(self._schema().kinds)))
        return filled_copy(given, self._new_cells(table, column_names(given)))

    def explain(self, X: Data) -> Explanation:
        """The donors of each cell that ``transform`` fills.

        Parameters
        ----------
        X : table

        Returns
        -------
        Explanation
            Its frame has a row for each cell and donor: the cell's row as ``query``, its ``column`` and ``fill``; the
            donor's ``id``, ``distance``, ``value`` and ``weight``. For numbers, ``adjusted`` is that value moved to the
            query, and the sum of weight x adjusted is the fill before it is rounded or brought within range.
            ``predictions`` counts each row's fills.
        """
        gaps = self._gaps(X if isinstance(X, Table) else to_table(frame_or_array(X)))
        no_donors = {
            "query": np.empty(0, np.int64),
            "column": np.empty(0, object),
            "fill": np.empty(0, object),
            "id": self._rows.ids[:0],
            "distance": np.empty(0),
            "value": np.empty(0, object),
            "weight": np.empty(0),
            "adjusted": np.empty(0),
        }
        parts = [no_donors, *map(self._donor_columns, self._imputation.estimates(gaps.clean, gaps.rows))]
        order = np.argsort(np.concatenate([part["query"] for part in parts]), kind="stable")
        columns = {name: np.concatenate([part[name] for part in parts])[order] for name in no_donors}

        counts = np.zeros(gaps.clean.rows, np.int64)
        for rows in gaps.rows.values():
            counts[rows] += 1
        titles, note = featured_rows(
            np.flatnonzero(counts), lambda row: f"Row {row}: {counts[row]} filled", "rows with gaps"
        )
        shown = [name for name in columns if name != "adjusted"]
        return Explanation(columns, counts, shown=shown, titles=titles, note=note)

    def _settle(self, rows: StoredRows, imputation: Imputation, level_cells: dict[str, AnyArray]) -> None:
        """``level_cells`` holds each level of each category as the user's table has it, so that it can be copied."""
        schema = rows.schema
        self._rows, self._imputation, self._level_cells = rows, imputation, level_cells
        self._name_features(schema)
        declared = {find_column(name, schema.kinds, schema.named) for name in self.column_types or ()}
        self._why_unfilled = {}
        for name, kind in schema.kinds.items():
            if kind == "ignore" or name == schema.id_column:
                continue
            if kind == "id" or (name not in declared and _identifies(rows.cells[name], kind)):
                self._why_unfilled[name] = "seems to identify its rows, and another row's value would be false"
            elif name not in imputation.variables:
                self._why_unfilled[name] = "has no value to fill from"

    def _schema(self) -> Schema:
        check_is_fitted(self)
        return self._rows.schema

    def _gaps(self, table: Table) -> _Gaps:
        schema = self._schema()
        given = schema.match(table, type(self).__name__)
        levels = {
            name: variable.levels
            for name, variable in self._imputation.variables.items()
            if isinstance(variable, Category) and CELL_KINDS.get(schema.kinds[name]) == "text"
        }
        clean = schema.clean(given, levels=levels, adding=True)
        gaps: dict[str, IntArray] = {}
        for name, column in given.columns.items():
            if name not in schema.kept and name not in self._why_unfilled:
                continue
            is_missing = clean[name].missing if name in schema.kept else column.tidied().missing
            rows = np.flatnonzero(is_missing)
            if name in schema.parsed_from_text:
                # A word among numbers, such as "<5", is a cell that is present.
                rows = np.setdiff1d(rows, column.spelled(schema.spellings[name]).strays(is_missing))
            if len(rows) and name in self._why_unfilled:
                count = "its gap stays" if len(rows) == 1 else f"its {len(rows):,} gaps stay"
                warn_caller(f"Column {name!r} {self._why_unfilled[name]}, so {count} empty.")
            elif len(rows):
                gaps[name] = rows
        return _Gaps(given, clean, gaps)

    def _new_cells(self, table: Table, names: list[str]) -> list[NewCells]:
        """``names`` are the columns of the copy. The fields of a column of records are not among them, and stay."""
        gaps = self._gaps(table)
        parts: dict[str, list[AnyArray]] = {name: [] for name in gaps.rows}
        for estimates in self._imputation.estimates(gaps.clean, gaps.rows):
            variable = self._imputation.variables[estimates.name]
            if isinstance(variable, Category):
                parts[estimates.name].append(self._level_cells[estimates.name][variable.best_levels(estimates.values)])
            else:
                parts[estimates.name].append(variable.cells(estimates.values))

        new_cells = []
        for name, rows in gaps.rows.items():
            if name not in names:
                continue
            spelling = self._schema().spellings.get(name, gaps.given[name].spelling)
            is_valid = ~gaps.clean[name].missing
            new = NewCells(
                position=names.index(name),
                rows=rows,
                cells=Column(name, np.concatenate(parts[name]), spelling=spelling),
                example_row=int(is_valid.argmax()) if is_valid.any() else None,
                known_numbers=None if name in self._level_cells else self._rows.cells[name].values,
            )
            new_cells.append(new)
        return new_cells

    def _donor_columns(self, estimates: Estimates) -> dict[str, AnyArray]:
        """The rows of an explanation, one for each gap and donor."""
        variable, stored = self._imputation.variables[estimates.name], self._rows.cells[estimates.name]
        if isinstance(variable, Category):
            fills = stored.take(variable.first_rows[variable.best_levels(estimates.values)])
        else:
            fills = Column(estimates.name, variable.cells(estimates.values))
        donors, donors_per_gap = estimates.donor_rows.ravel(), estimates.donor_rows.shape[1]
        return {
            "query": np.repeat(estimates.rows, donors_per_gap),
            "column": np.full(len(donors), estimates.name, object),
            "fill": np.repeat(self._rows.shown(fills), donors_per_gap),
            "id": self._rows.ids[donors],
            "distance": estimates.distances.ravel(),
            "value": self._rows.shown(stored)[donors],
            "weight": estimates.weights.ravel(),
            "adjusted": estimates.adjusted.ravel(),
        }

    def _export(self) -> dict[str, Any]:
        """Every column is tuned now, so that the file settles all answers."""
        imputation = self._imputation
        imputation.tune(list(imputation.variables))
        return {
            "rows": self._rows.export(),
            "levels": self._level_cells,
            "n_neighbors": imputation.k,
            "mean": imputation.covariance.mean,
            "covariance": imputation.covariance.matrix,
            "corrections": {
                name: {"weights": rule.column_weights, "n_neighbors": rule.k, "power": rule.power, "mix": rule.mix}
                for name, rule in sorted(imputation.rules.items())
            },
        }

    def _restore(self, state: State) -> None:
        rows = StoredRows.restore(state["rows"])
        imputation = Imputation(rows.cells, rows.schema.kinds, state["n_neighbors"], self.n_jobs)
        width = int(imputation.feature_starts[-1])
        mean, matrix = saved_array(state, "mean", width), saved_array(state, "covariance", width, width)
        imputation.covariance = Covariance(mean, matrix, imputation.feature_starts)
        level_cells = {}
        for name, variable in imputation.variables.items():
            saved = state["corrections"][name]
            imputation.rules[name] = DonorRule(
                column_weights=saved_array(saved, "weights", len(imputation.predictors_of(name)) + 1),
                k=check_count("n_neighbors", saved["n_neighbors"]),
                power=check_count("power", saved["power"], 0),
                mix=saved_array(saved, "mix", 3),
            )
            if isinstance(variable, Category):
                level_cells[name] = np.asarray(state["levels"][name])
                if len(level_cells[name]) != len(variable.levels):
                    raise ValueError(f"The saved levels of column {name!r} do not match its cells.")
        self._settle(rows, imputation, level_cells)


def _identifies(column: Column, kind: str) -> bool:
    """Whether a column says who or what its row is, so that no other row can lend it a value."""
    if personal_detail(column):
        return True
    if kind not in ("category", "text"):
        return False
    # The share of the cells whose value occurs only once is the chance that a gap hides a value that no row has.
    codes = column.distinct[0][~column.missing]
    lone_values = int((np.bincount(codes) == 1).sum())
    return lone_values >= _FEWEST_LONE_VALUES and 2 * lone_values > len(codes)
