"""The table models' encoding and attribute weights, as a transformer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin._arrays import AnyArray, Data, Points, State
from nearkin.base.targets import check_same_order
from nearkin.base.validation import check_choice, check_count, check_labels, check_targets
from nearkin.data.inference import holds_classes
from nearkin.data.schema import Schema
from nearkin.encoding.projection import TableProjection
from nearkin.encoding.vectors import Encoding, dense
from nearkin.storage.pickling import HasState
from nearkin.store.labels import Labels
from nearkin.tabular.arguments import TableInput
from nearkin.tabular.examples import TrainingRows
from nearkin.tabular.fitting import weigh_table


class TableEncoder(TableInput, TransformerMixin, HasState, BaseEstimator):
    """Turn a raw table into vectors whose distances are meaningful, so that any model can take it.

    Parameters
    ----------
    attribute_weights, id_column, column_types, random_state, n_jobs
        As for `TableClassifier`. Weights are learned only if ``fit`` is given ``y``.
    metric : {"euclidean", "manhattan", "auto"}, default="euclidean"
        The distance that the next step will use.
    task : {"auto", "classification", "regression"}, default="auto"
        What ``y`` is. ``"auto"`` takes words, booleans and up to 20 distinct whole numbers for classes.
    n_components : int, optional
        Keep only this many principal axes of the weighted vectors. Local polynomials want few.
    sparse_output : bool, default=False
        Give a CSR array with a coordinate per term. Otherwise each text column is reduced to its 32 main axes.

    Attributes
    ----------
    attribute_weights_ : dict
    column_types_ : dict
    notes_ : list of str
    metric_ : str

    Examples
    --------
    >>> from nearkin import TableEncoder
    >>> table = {"size": [1.0, 2.0, None, 4.0], "colour": ["red", "blue", "red", "blue"]}
    >>> TableEncoder().fit(table).get_feature_names_out().tolist()
    ['size', 'size:missing', 'colour=blue', 'colour=red']
    """

    __module__ = "nearkin"

    def __init__(
        self,
        *,
        attribute_weights: Any = "auto",
        id_column: Any = None,
        column_types: Mapping[Any, Any] | None = None,
        metric: str = "euclidean",
        task: str = "auto",
        n_components: int | None = None,
        sparse_output: bool = False,
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.attribute_weights, self.id_column, self.column_types = attribute_weights, id_column, column_types
        self.metric, self.task, self.n_components, self.sparse_output = metric, task, n_components, sparse_output
        self.random_state, self.n_jobs = random_state, n_jobs

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in self.__dict__

    def fit(self, X: Data, y: Data = None) -> Self:
        """Infer the columns' types and fix their scales.

        Parameters
        ----------
        X : table
        y : array of shape (rows,), optional
            Targets from which to learn the columns' weights.
        """
        components = None if self.n_components is None else check_count("n_components", self.n_components)
        check_same_order(X, y)
        table, types, schema = self._read(X)
        targets, options = self._targets(y, table.rows), replace(self._fit_options(schema, False), keep_terms=True)
        table = schema.clean(table, warn=False)
        rows = (
            None
            if targets is None
            else TrainingRows.of(table, schema.kinds, {"targets": targets}, options.random_state)
        )
        encoding = replace(weigh_table(table, types, rows, options)[0].encoding, compact=False)
        self._fitted = schema, encoding, TableProjection.fit(encoding, table, components, keep_terms=self.sparse_output)
        self._name_features(schema)
        return self

    def transform(self, X: Data) -> Points:
        """Vectors of shape (rows, coordinates): float64, with nothing missing.

        Parameters
        ----------
        X : table
            Its columns are matched by name.
        """
        schema, encoding = self._layout()
        points = self._fitted[2].apply(encoding.points(schema.read(X, type(self).__name__, encoding.levels)))
        return sparse.csr_array(points) if self.sparse_output else dense(points)

    def get_feature_names_out(self, input_features: Any = None) -> AnyArray:
        """A name for each coordinate, such as ``age``, ``colour=red`` or ``born:season1``.

        Parameters
        ----------
        input_features : list of str, optional
            The columns given to ``fit``, which are only checked.
        """
        schema, encoding = self._layout()
        if input_features is not None and len(input_features) != len(schema.kinds):
            raise ValueError(f"input_features should have length equal to {len(schema.kinds)}.")
        if input_features is not None and schema.named and list(input_features) != list(schema.kinds):
            raise ValueError("input_features is not equal to feature_names_in_.")
        return np.array(self._fitted[2].names(encoding), dtype=object)

    def _layout(self) -> tuple[Schema, Encoding]:
        check_is_fitted(self)
        return self._fitted[:2]

    def _targets(self, y: Data, rows: int) -> AnyArray | None:
        """Numbers or class codes. Of several outputs, the first is used."""
        task = check_choice("task", self.task, ("auto", "classification", "regression"))
        if y is None:
            return None
        given = np.asarray(y)
        given = column_or_1d(given[:, 0] if given.ndim == 2 else given)
        if task == "regression" or (task == "auto" and not holds_classes(y if hasattr(y, "name") else given)):
            return check_targets(None, given, rows)
        labels = check_labels(self, given, rows)
        return Labels.none(labels).with_rows(labels)[0]

    def _export(self) -> dict[str, Any]:
        schema, encoding = self._layout()
        return {"schema": schema.state(), "encoding": encoding.state(), "projection": self._fitted[2].state()}

    def _restore(self, state: State) -> None:
        schema, encoding = Schema.restored(state["schema"]), Encoding.restored(state["encoding"])
        self._fitted = schema, encoding, TableProjection.restored(state["projection"], encoding)
        self._name_features(schema)
