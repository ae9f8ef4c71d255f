"""The arguments that the table models and the table encoder share."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from nearkin._arrays import Data
from nearkin.base.validation import check_choice, check_jobs, check_positive
from nearkin.data.inference import ColumnTypes, infer_types
from nearkin.data.schema import Schema
from nearkin.data.table import Table, find_column, to_table
from nearkin.encoding.vectors import Encoding
from nearkin.tabular.training import FitOptions

METRIC_ORDERS = {"manhattan": 1, "euclidean": 2}
_OTHER_COLUMNS = "*"


class TableReading:
    """Reads raw tables, and shows what was made of their columns."""

    id_column: Any
    column_types: Mapping[Any, Any] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def column_types_(self) -> dict[str, str]:
        """The type of each column, as inferred or given."""
        return dict(self._schema().kinds)

    @property
    def notes_(self) -> list[str]:
        """Sentences on the columns that were set aside, and on cells that could not be read."""
        return list(self._schema().notes)

    def _schema(self) -> Schema:
        raise NotImplementedError

    def _read(
        self, X: Data, default_types: Mapping[str, str] | None = None, *, warn: bool = True
    ) -> tuple[Table, ColumnTypes, Schema]:
        """The table of a fit and its types. The user's ``column_types`` overrule the ``default_types``."""
        table = to_table(X)
        if not table.rows or not table.columns:
            shape = (table.rows, len(table.columns))
            lacking = "sample" if not table.rows else "feature"
            raise ValueError(f"Found a table with 0 {lacking}(s) (shape={shape}) while a minimum of 1 is required.")
        id_column = None if self.id_column is None else table.find(self.id_column)
        overrides = self.column_types
        if default_types and isinstance(overrides, Mapping | None):
            overrides = {**default_types, **(overrides or {})}
        types = infer_types(table, overrides, id_column)
        return table, types, Schema.of(table, types, id_column, warn=warn)

    def _name_features(self, schema: Schema) -> None:
        self.n_features_in_ = len(schema.kinds)
        vars(self).pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array(list(schema.kinds), dtype=object)


class TableInput(TableReading):
    """Weighs the columns too."""

    attribute_weights: Any
    metric: str
    random_state: Any
    n_jobs: int | None

    @property
    def attribute_weights_(self) -> dict[str, float]:
        """How much each column matters: at most 1 if learned, and 0 if it is set aside."""
        schema, weights = self._schema(), self._importances()
        return {name: weights.get(name, 0.0) for name in schema.kinds if name != schema.id_column}

    @property
    def metric_(self) -> str:
        """``"manhattan"`` or ``"euclidean"``: the distance between encoded rows."""
        return "manhattan" if self._layout()[1].p == 1 else "euclidean"

    def _layout(self) -> tuple[Schema, Encoding]:
        raise NotImplementedError

    def _schema(self) -> Schema:
        return self._layout()[0]

    def _importances(self) -> dict[str, float]:
        return self._layout()[1].column_weights()

    def _fit_options(self, schema: Schema, linear: bool | None) -> FitOptions:
        check_jobs(self.n_jobs)
        p = METRIC_ORDERS.get(check_choice("metric", self.metric, ("auto", *METRIC_ORDERS)))
        given, learned = self._given_weights(schema)
        return FitOptions(given, p, linear, check_random_state(self.random_state), self.n_jobs, learned)

    def _given_weights(self, schema: Schema) -> tuple[dict[str, float] | None, frozenset[str]]:
        """The weights that are given, and the columns beside them whose weights are to be learned."""
        given = self.attribute_weights
        if given is None or isinstance(given, str):
            is_learned = given and check_choice("attribute_weights", given, ("auto", "uniform")) == "auto"
            return None if is_learned else {}, frozenset()
        if not hasattr(given, "items"):
            if isinstance(given, numbers.Number) or len(given) != len(schema.kinds):
                raise ValueError(
                    f"attribute_weights must be 'auto', 'uniform', a dict or a number per column; got {given!r}."
                )
            given = dict(zip(schema.kinds, given, strict=True))
        given = dict(given.items())
        rest = given.pop(_OTHER_COLUMNS, 1.0) if _OTHER_COLUMNS not in schema.kinds else 1.0
        named = {find_column(name, schema.kinds, schema.named): weight for name, weight in given.items()}
        named = dict.fromkeys(schema.used, rest) | named
        learned = frozenset(name for name, weight in named.items() if isinstance(weight, str) and weight == "auto")
        weights = {
            name: check_positive(f"attribute_weights[{name!r}], unless 'auto',", weight, allow_zero=True)
            for name, weight in named.items()
            if name not in learned
        }
        if schema.used and not any(weights.get(name, 1.0) for name in schema.used):
            raise ValueError("attribute_weights gives every usable column the weight 0.")
        return weights, learned
