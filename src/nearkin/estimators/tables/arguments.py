"""The arguments that the table models and the table encoder share."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from nearkin._arrays import Data
from nearkin.estimators.base.validation import check_choice, check_jobs, check_positive
from nearkin.tables.columns.inference import ColumnTypes, infer_types
from nearkin.tables.columns.schema import Schema
from nearkin.tables.columns.table import Table, find_column, read_table
from nearkin.tables.encoding.vectors import Encoding
from nearkin.tables.metric_learning.fitting import FitOptions

METRIC_ORDERS = {"manhattan": 1, "euclidean": 2}


class TableInput:
    """Reads raw tables, and shows what was made of their columns."""

    attribute_weights: Any
    id_column: Any
    column_types: Mapping[Any, Any] | None
    metric: str
    random_state: Any
    n_jobs: int | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def column_types_(self) -> dict[str, str]:
        """The type of each column, as inferred or given."""
        return dict(self._layout()[0].kinds)

    @property
    def notes_(self) -> list[str]:
        """Sentences on the columns that were set aside, and on cells that could not be read."""
        return list(self._layout()[0].notes)

    @property
    def attribute_weights_(self) -> dict[str, float]:
        """How much each column matters: at most 1 if learned, and 0 if it is set aside."""
        schema, encoding = self._layout()
        weights = encoding.column_weights(encoding.relevance)
        return {name: weights.get(name, 0.0) for name in schema.kinds if name != schema.id_column}

    @property
    def metric_(self) -> str:
        """``"manhattan"`` or ``"euclidean"``: the distance between encoded rows."""
        return "manhattan" if self._layout()[1].p == 1 else "euclidean"

    def _layout(self) -> tuple[Schema, Encoding]:
        raise NotImplementedError

    def _read(self, X: Data) -> tuple[Table, ColumnTypes, Schema]:
        table = read_table(X)
        if not table.rows or not table.columns:
            shape = (table.rows, len(table.columns))
            lacking = "sample" if not table.rows else "feature"
            raise ValueError(f"Found a table with 0 {lacking}(s) (shape={shape}) while a minimum of 1 is required.")
        id_column = None if self.id_column is None else table.find(self.id_column)
        types = infer_types(table, self.column_types, id_column)
        return table, types, Schema.of(table, types, id_column)

    def _fit_options(self, schema: Schema, linear: bool | None) -> FitOptions:
        check_jobs(self.n_jobs)
        p = METRIC_ORDERS.get(check_choice("metric", self.metric, ("auto", *METRIC_ORDERS)))
        return FitOptions(self._given_weights(schema), p, linear, check_random_state(self.random_state), self.n_jobs)

    def _given_weights(self, schema: Schema) -> dict[str, float] | None:
        given = self.attribute_weights
        if given is None or isinstance(given, str):
            return None if given and check_choice("attribute_weights", given, ("auto", "uniform")) == "auto" else {}
        if not hasattr(given, "items"):
            if isinstance(given, numbers.Number) or len(given) != len(schema.kinds):
                raise ValueError(
                    f"attribute_weights must be 'auto', 'uniform', a dict or a number per column; got {given!r}."
                )
            given = dict(zip(schema.kinds, given, strict=True))
        weights = {
            find_column(name, schema.kinds, schema.named): check_positive(
                f"attribute_weights[{name!r}]", weight, allow_zero=True
            )
            for name, weight in given.items()
        }
        if schema.used and not any(weights.get(name, 1.0) for name in schema.used):
            raise ValueError("attribute_weights gives every usable column the weight 0.")
        return weights

    def _name_features(self, schema: Schema) -> None:
        self.n_features_in_ = len(schema.kinds)
        vars(self).pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array(list(schema.kinds), dtype=object)
