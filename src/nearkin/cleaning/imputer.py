"""``TableImputer``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import AnyArray, Data, IntArray, State
from nearkin._errors import warn_caller
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import saved_array
from nearkin.base.validation import check_count, check_jobs
from nearkin.cleaning.correction import Correction
from nearkin.cleaning.features import LevelFeatures
from nearkin.cleaning.imputation import Fill, Imputation
from nearkin.cleaning.patching import Patch, as_table, patched
from nearkin.cleaning.rows import StoredRows
from nearkin.data.inference import CELL_KINDS
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table, to_table
from nearkin.linear.covariance import Covariance
from nearkin.storage.pickling import HasState
from nearkin.tabular.arguments import TableReading

_FRAME = {
    "query": np.int64,
    "column": object,
    "fill": object,
    "id": None,
    "distance": np.float64,
    "value": object,
    "weight": np.float64,
    "adjusted": np.float64,
}


class TableImputer(TableReading, OneToOneFeatureMixin, TransformerMixin, HasState, BaseEstimator):
    """Fill the missing cells of a raw table from the rows most like each, and name those donors.

    A fill is a linear guess from the row's other cells, corrected by donors: the nearest rows that have the column,
    under a distance learned for that column. It lies within the column's range, or is one of its values.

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
        self.n_neighbors, self.id_column, self.column_types, self.n_jobs = n_neighbors, id_column, column_types, n_jobs

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def fit(self, X: Data, y: Data = None) -> Self:
        """Store the rows as donors. They may have gaps of their own.

        Parameters
        ----------
        X : table
        y : ignored
        """
        k = None if self.n_neighbors == "auto" else check_count("n_neighbors, unless 'auto',", self.n_neighbors)
        check_jobs(self.n_jobs)
        table, _, schema = self._read(X)
        given = {table.find(name) for name, kind in (self.column_types or {}).items() if kind == "id"}
        # A column that only looks like an id is filled like any other.
        kinds, notes = (
            schema.kinds | dict.fromkeys(given, "ignore"),
            [each for each in schema.notes if "aside" not in each],
        )
        rows = StoredRows.of(replace(schema, kinds=kinds, notes=notes), table)
        imputation = Imputation(rows.cells, kinds, k, self.n_jobs)
        levels = {name: each for name, each in imputation.columns.items() if isinstance(each, LevelFeatures)}
        self._fitted = rows, imputation, {name: table[name].values[each.examples] for name, each in levels.items()}
        self._name_features(schema)
        return self

    def transform(self, X: Data) -> Data:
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
        table = as_table(X)
        return patched(table, self._patches(to_table(table)))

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
        _, table, gaps = self._gaps(to_table(as_table(X)))
        stored, imputation, _ = self._fitted
        parts = [{name: np.empty(0, kind or stored.ids.dtype) for name, kind in _FRAME.items()}]
        parts += map(self._donors_of, imputation.fills(table, gaps))
        order = np.argsort(np.concatenate([part["query"] for part in parts]), kind="stable")
        columns = {name: np.concatenate([part.pop(name) for part in parts])[order] for name in _FRAME}
        counts = np.bincount(np.concatenate([np.empty(0, np.int64), *gaps.values()]), minlength=table.rows)
        return Explanation(columns, counts, shown=list(_FRAME)[:-1])._featuring(
            np.flatnonzero(counts), lambda row: f"Row {row}: {counts[row]} filled", "rows with gaps"
        )

    def _schema(self) -> Schema:
        check_is_fitted(self)
        return self._fitted[0].schema

    def _gaps(self, given: Table) -> tuple[Table, Table, dict[str, IntArray]]:
        """The table under the fitted names, its clean cells, and the rows to fill in each column that has any."""
        schema, imputation = self._schema(), self._fitted[1]
        raw = schema.match(given, type(self).__name__)
        worded = (
            name for name in schema.used if CELL_KINDS[schema.kinds[name]] == "text" and name in imputation.columns
        )
        levels = {name: imputation.columns[name].levels for name in worded}  # type: ignore[union-attr]
        table = schema.clean(raw, levels=levels, adding=True)
        gaps: dict[str, IntArray] = {}
        for name in (name for name in schema.kept if name in raw.columns):
            rows = np.flatnonzero(table[name].missing)
            if name in schema.typed:  # A word among numbers, such as "<5", is a cell that is present.
                rows = np.setdiff1d(rows, raw[name].spelled(schema.spellings[name]).strays(table[name].missing))
            if len(rows) and name not in imputation.columns:
                warn_caller(f"Column {name!r} has no value to fill its gaps from, so they stay.")
            elif len(rows):
                gaps[name] = rows
        return raw, table, gaps

    def _patches(self, given: Table) -> list[Patch]:
        raw, table, gaps = self._gaps(given)
        schema, imputation, as_given = self._schema(), *self._fitted[1:]
        cells: dict[str, list[AnyArray]] = {name: [] for name in gaps}
        for fill in imputation.fills(table, gaps):
            features = imputation.columns[fill.name]
            is_level = isinstance(features, LevelFeatures)
            cells[fill.name].append(
                as_given[fill.name][features.chosen(fill.fills)] if is_level else features.chosen(fill.fills)
            )
        patches = []
        for name, rows in gaps.items():
            column = Column(name, np.concatenate(cells[name]), spelling=schema.spellings.get(name, raw[name].spelling))
            known = None if name in as_given else self._fitted[0].cells[name].values
            patches.append(Patch(list(raw.columns).index(name), rows, column, known))
        return patches

    def _donors_of(self, fill: Fill) -> dict[str, AnyArray]:
        stored, features = self._fitted[0], self._fitted[1].columns[fill.name]
        column, chosen, size = stored.cells[fill.name], features.chosen(fill.fills), fill.shares.nnz // len(fill.rows)
        donors, adjusted = fill.donors[fill.shares.indices], np.full(fill.shares.nnz, np.nan)
        if isinstance(features, LevelFeatures):
            filled = column.take(features.examples[chosen])
        else:
            filled = Column(fill.name, chosen)
            adjusted = adjusted if features.is_date or fill.moved is None else features.numbers(fill.moved)
        return {
            "query": np.repeat(fill.rows, size),
            "column": np.full(len(donors), fill.name, object),
            "fill": np.repeat(stored.shown(filled), size),
            "id": stored.ids[donors],
            "distance": fill.distances,
            "value": stored.shown(column)[donors],
            "weight": fill.shares.data,
            "adjusted": adjusted,
        }

    def _export(self) -> dict[str, Any]:
        """Every column is tuned now, so that the file settles all answers."""
        rows, imputation, as_given = self._fitted
        imputation.tune(list(imputation.columns))
        return {
            "rows": rows.state(),
            "levels": as_given,
            "n_neighbors": imputation.k,
            "mean": imputation.covariance.mean,
            "covariance": imputation.covariance.matrix,
            "corrections": {
                name: {"weights": each.weights, "n_neighbors": each.k, "power": each.power, "mix": each.mix}
                for name, each in sorted(imputation.corrections.items())
            },
        }

    def _restore(self, state: State) -> None:
        rows = StoredRows.restored(state["rows"])
        imputation, as_given = Imputation(rows.cells, rows.schema.kinds, state["n_neighbors"], self.n_jobs), {}
        width = int(imputation.cuts[-1])
        moments = saved_array(state, "mean", width), saved_array(state, "covariance", width, width)
        imputation.covariance = Covariance(*moments, imputation.cuts)
        for name, features in imputation.columns.items():
            saved = state["corrections"][name]
            weights, k = saved_array(saved, "weights", len(imputation.compared(name)) + 1), saved["n_neighbors"]
            shape = check_count("n_neighbors", k), check_count("power", saved["power"], 0)
            imputation.corrections[name] = Correction(weights, *shape, saved_array(saved, "mix", 3))
            if isinstance(features, LevelFeatures):
                as_given[name] = np.asarray(state["levels"][name])[np.arange(len(features.levels))]
        self._fitted = rows, imputation, as_given
        self._name_features(rows.schema)
