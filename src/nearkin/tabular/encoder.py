"""The table models' encoding and attribute weights, as a transformer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin.base.fitted import from_state, to_state
from nearkin.base.targets import check_same_order
from nearkin.base.validation import check_choice, check_count, check_labels, check_targets
from nearkin.data.inference import holds_classes
from nearkin.data.schema import Schema
from nearkin.data.table import Table
from nearkin.encoding.text import main_axes
from nearkin.encoding.vectors import Encoding, dense
from nearkin.storage.pickling import HasState
from nearkin.store.labels import Labels
from nearkin.tabular.training import TrainingRows, weigh_columns
from nearkin.tabular.validation import TableInput

_PROJECTION_KEYS = ("kept", "texts", "axes")
_TEXT_AXES = 32
_MOST_ROWS_FOR_AXES = 50_000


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
        targets = self._targets(y, table.rows)
        options = replace(self._fit_options(schema), keep_terms=True, target_scale="linear")
        table = schema.clean(table, warn=False)
        rows = None if targets is None else TrainingRows.of(table, schema.kinds, {"targets": targets}, options)
        encoding = replace(weigh_columns(table, types, rows, options).encoding, compact=False)
        self._fitted = schema, encoding, _Projection.fit(encoding, table, components, keep_terms=self.sparse_output)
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
        return {"schema": schema.export(), "encoding": encoding.export(), "projection": self._fitted[2].export()}

    def _restore(self, state: State) -> None:
        schema, encoding = Schema.restore(state["schema"]), Encoding.restore(state["encoding"])
        self._fitted = schema, encoding, _Projection.restore(state["projection"], encoding)
        self._name_features(schema)


@dataclass(frozen=True)
class _Projection:
    """Makes encoded rows fit for models that want few, dense and varying coordinates.

    It takes the ``kept`` coordinates, and then each text's terms along their main axes. ``texts`` has the position of
    each text's first term, with those axes. The result is projected on ``axes``, if there are any.
    """

    kept: IntArray
    texts: list[tuple[int, FloatArray]]
    axes: FloatArray | None = None

    @classmethod
    def fit(cls, encoding: Encoding, table: Table, components: int | None, keep_terms: bool) -> Self:
        """Coordinates that never vary, such as the one for unseen levels, are dropped."""
        points = encoding.points(table)
        is_kept = dense(points.max(axis=0)) > dense(points.min(axis=0))
        sample = points[:: 1 + table.rows // _MOST_ROWS_FOR_AXES]
        texts = []
        for at, part in enumerate(encoding.parts):
            terms = np.flatnonzero(encoding.owners == at)
            if part.name == "terms" and len(terms):
                is_kept[terms] = keep_terms
                if not keep_terms:
                    texts.append((int(terms[0]), main_axes(sample[:, terms], _TEXT_AXES)))
        if not is_kept.any() and not texts:  # The next step needs at least one coordinate.
            is_kept[0] = True
        projection = cls(np.flatnonzero(is_kept), texts)
        if components is None:
            return projection
        sample = projection.apply(sample)
        centred = sample if sparse.issparse(sample) else sample - sample.mean(axis=0)
        return replace(projection, axes=main_axes(centred, components))

    def apply(self, points: Points) -> Points:
        kept = points[:, self.kept]
        if self.texts:
            topics = [points[:, first : first + len(axes)] @ axes for first, axes in self.texts]
            kept = np.hstack([dense(kept), *topics])
        return kept if self.axes is None else kept @ self.axes

    def names(self, encoding: Encoding) -> list[str]:
        if self.axes is not None:
            return [f"axis{at}" for at in range(self.axes.shape[1])]
        of_coordinates = encoding.coordinate_names() or ["constant"]
        names = [of_coordinates[at] for at in self.kept]
        for first, axes in self.texts:
            column = encoding.codings[encoding.attributes[encoding.owners[first]]].columns[0]
            names += [f"{column}:axis{at}" for at in range(axes.shape[1])]
        return names

    def export(self) -> dict[str, Any]:
        return to_state(self, _PROJECTION_KEYS)

    @classmethod
    def restore(cls, state: State, encoding: Encoding) -> Self:
        projection, width = from_state(cls, state, _PROJECTION_KEYS), max(1, len(encoding.owners))
        spans = [(first, first + len(axes)) for first, axes in projection.texts]
        spans += [(at, at + 1) for at in projection.kept]
        if not all(0 <= first < end <= width for first, end in spans):
            raise ValueError("The encoder's coordinates do not match its columns.")
        return projection
